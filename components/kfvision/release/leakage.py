"""Which of the samples that a model is scored on it has met in training. They would flatter it."""

from collections.abc import Collection, Mapping, Set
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
    bundle: Bundle, keys: Collection[bytes], pictures: Mapping[bytes, Picture], workspace: Workspace | None
) -> Leaked:
    trained = bundle.trained_keys()
    same = trained.intersection(keys)
    others = {key: picture for key, picture in pictures.items() if key not in same}
    at_hand = {key: pictures[key] for key in same if key in pictures}
    copies = find_copies(others, pictures_of(bundle, trained - at_hand.keys(), workspace) | at_hand)
    return Leaked(same | copies.confirmed.keys(), copies.unconfirmed)


def leaked_in_test(bundle: Bundle, dataset: Dataset) -> Leaked:
    """A group of which it trained on one sample is no longer new to it."""
    tests = dataset.labels()
    rows = zip(*(tests[name].to_pylist() for name in ("key", "split", "group")), strict=True)
    group_of = {key: group or key for key, split, group in rows if split == "test"}
    pictures = stored_pictures(dataset.workspace, group_of.keys(), dataset.form.id)
    leaked = leaked_among(bundle, group_of.keys(), pictures, dataset.workspace)
    met = {group_of[key] for key in leaked.trained_on}
    trained_on = {key for key, group in group_of.items() if group in met}
    return Leaked(trained_on, leaked.unconfirmed - trained_on)
