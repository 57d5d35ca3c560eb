"""Label files or lists may split the same images in several ways. Together they leave little to train on."""

import re
from collections.abc import Hashable, Mapping, Set

from kfvision.data.labels.nearby import excluding
from kfvision.errors import InputError, printable

TRAINVAL = re.compile(r"train[-_]?val", re.IGNORECASE)

_SPLIT_WORD = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
_OFFERED = 5


def check_are_no_folds(sides: Mapping[tuple[str, str], Set[Hashable]], where: str) -> None:
    """`sides` has the samples of each file and split. A fold holds out samples that another trains on."""
    trains = {name: own for (name, split), own in sides.items() if split == "train" and not TRAINVAL.search(name)}
    held = {name: own for (name, split), own in sides.items() if split != "train"}
    clashes = {train: {name for name in held if not held[name].isdisjoint(trains[train])} for train in trains}
    disputed = set[str]().union(*clashes.values())
    folds = [train for train in trains if clashes[train] and clashes[train] != disputed]
    if len(folds) < 2:
        return
    message = f"In {where}, the same images are split in {len(folds)} ways. Say which counts:"
    for fold in folds[:_OFFERED]:
        others = set(map(_without_split, folds)) - {_without_split(fold)}
        their_own = {name for name in held if _without_split(name) in others}
        message += f"\n  {fold}: {excluding(sorted({*folds, *their_own, *clashes[fold]} - {fold}))}"
    raise InputError(printable(message))


def _without_split(name: str) -> str:
    """What train_2.json and val_2.json have in common."""
    return _SPLIT_WORD.sub("", name)
