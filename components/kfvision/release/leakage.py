"""Which of the samples that a model is scored on it has met in training. They would flatter it."""

from collections.abc import Hashable, Mapping, Set
from typing import NamedTuple

from kfvision.datasets.copies import find_copies
from kfvision.datasets.manifest import Dataset
from kfvision.datasets.pictures import Picture, stored_pictures
from kfvision.release.bundle import Bundle
from kfvision.release.version_samples import pictures_of
from kfvision.workspace import Workspace


class Leaked(NamedTuple):
    trained_on: Set[bytes]  # by the model or an ancestor: the very file, or a confirmed copy
    unconfirmed: Set[bytes]  # like a training picture whose pixels are not at hand


def leaked_among(
    bundle: Bundle, group_of: Mapping[bytes, Hashable], pictures: Mapping[bytes, Picture], workspace: Workspace | None
) -> Leaked:
    """`group_of` has each sample's group, or else its own key. A group of which it trained on one is not new to it."""
    trained = bundle.trained_keys()
    same = trained.intersection(group_of)
    others = {key: picture for key, picture in pictures.items() if key not in same}
    at_hand = {key: pictures[key] for key in same if key in pictures}
    copies = find_copies(others, pictures_of(bundle, trained - at_hand.keys(), workspace) | at_hand)
    met = {group_of[key] for key in same | copies.confirmed.keys() if key in group_of}
    trained_on = {key for key, group in group_of.items() if group in met}
    return Leaked(trained_on, copies.unconfirmed - trained_on)


def leaked_in_test(bundle: Bundle, dataset: Dataset) -> Leaked:
    tests = dataset.labels()
    rows = zip(*(tests[name].to_pylist() for name in ("key", "split", "group")), strict=True)
    group_of = {key: group or key for key, split, group in rows if split == "test"}
    pictures = stored_pictures(dataset.workspace, group_of.keys(), dataset.form.id)
    return leaked_among(bundle, group_of, pictures, dataset.workspace)
