"""Joins several label files by class name. Each speaks of the classes that it uses, and says nothing of others."""

from collections import defaultdict
from collections.abc import Sequence

from kfvision.data.labels.folds import check_are_no_folds
from kfvision.data.labels.joining import join
from kfvision.data.source.files import Label, LabelledFile
from kfvision.errors import printable
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import Object

_Part = tuple[str, LabelledFile]  # with the label file that it is from

_SAME_PIXELS, _SAME_SHARE = 1.01, 0.002  # exports round differently


def join_by_class(parts: Sequence[_Part], where: str, notes: list[str]) -> list[LabelledFile]:
    """An export of one job often lists the other jobs' images too, so an image with no object yields to one with."""
    classes: dict[str, set[str]] = defaultdict(set)
    by_image: dict[Entry, list[_Part]] = defaultdict(list)
    sides: dict[tuple[str, str], set[tuple[Entry, str]]] = defaultdict(set)
    for origin, file in parts:
        shown = {one["label"] for one in file.label["objects"]}
        classes[origin] |= shown
        by_image[file.entry].append((origin, file))
        if file.given_split:  # the files of one class may split the images in a way of their own
            sides[origin, file.given_split].update((file.entry, name) for name in shown)
    check_are_no_folds(sides, where)
    completed, overruled = list[_Part](), []
    for image, said in by_image.items():
        full = [(origin, file) for origin, file in said if file.label["objects"]]
        if len(said) == 1 or not full:
            completed += said
            continue
        shown = {one["label"] for _, file in full for one in file.label["objects"]}
        if any(not file.label["objects"] and classes[origin] & shown for origin, file in said):
            overruled.append(image.key)
        split = next((file.given_split for _, file in (*full, *said) if file.given_split), None)
        for origin, file in full:
            label = _completed(file.label, classes[origin], [other.label for _, other in full])
            completed.append((origin, file._replace(label=label, given_split=file.given_split or split)))
    if overruled:
        notes.append(
            f"Kept the objects of images that another label file leaves empty: {len(overruled):,}, "
            f"such as {printable(overruled[0])}."
        )
    return join(completed, where, _difference)


def _completed(label: Label, own_classes: set[str], others: Sequence[Label]) -> Label:
    """With the objects of the classes that only the others use. The same box under another name is not one of them."""
    objects, classes = list(label["objects"]), set(own_classes)
    for other in others:
        new = [one for one in other["objects"] if one["label"] not in classes]
        objects += [one for one in new if not any(_places(one) == _places(own) for own in objects)]
        classes.update(one["label"] for one in new)
    return label | {"objects": objects}


def _difference(first: Label, second: Label) -> tuple[str, str] | None:
    if first == second:
        return None
    sizes = [label.get("size", (0, 0)) for label in (first, second)]
    if all(map(all, sizes)) and sizes[0] != sizes[1]:
        return "a size of {:g}x{:g}".format(*sizes[0]), "one of {:g}x{:g}".format(*sizes[1])
    most = _SAME_SHARE if first.get("relative") else _SAME_PIXELS

    def is_like(one: Object, other: Object) -> bool:
        ours, theirs = _places(one), _places(other)
        is_comparable = one["label"] == other["label"] and len(ours) == len(theirs)
        return is_comparable and all(abs(a - b) <= most for a, b in zip(ours, theirs, strict=True))

    only = [
        [_described(one) for one in ours["objects"] if not any(is_like(one, other) for other in theirs["objects"])]
        for ours, theirs in ((first, second), (second, first))
    ]
    first_has, second_has = (objects[0] if objects else "no such object" for objects in only)
    return (first_has, second_has) if any(only) else None


def _places(one: Object) -> list[float]:
    return [*one.get("box", ()), *(value for _, at in sorted(one.get("joints", {}).items()) for value in at[:2])]


def _described(one: Object) -> str:
    return f"a '{one['label']}' at [{', '.join(f'{value:g}' for value in _places(one)[:12])}]"
