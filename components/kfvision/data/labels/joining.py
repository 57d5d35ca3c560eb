"""Joins what several label files say of the same images."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from kfvision.data.labels.nearby import excluding
from kfvision.data.source.files import Label, LabelledFile
from kfvision.errors import InputError, printable
from kfvision.storage import Entry


def join(
    parts: Iterable[tuple[str, LabelledFile]], where: str, difference: Callable[[Label, Label], tuple[str, str] | None]
) -> list[LabelledFile]:
    """`parts` are the files, each after the key of the label file that labels it. The first label of an image is kept.

    `difference` words two labels for a person if they disagree. An image that is given two splits stays in both, and
    one that a label file labels twice keeps both labels: the audit deals with those as it does with copies.
    """
    said: dict[Entry, list[tuple[str, LabelledFile]]] = defaultdict(list)
    for origin, file in parts:
        said[file.entry].append((origin, file))
    joined, disagreements = [], []
    for (origin, first), *others in said.values():
        if not others:
            joined.append(first)
            continue
        for other_origin, other in others:
            if other_origin != origin and (labels := difference(first.label, other.label)):
                disagreements.append((first.entry.key, origin, other_origin, *labels))
                break
        files = [first, *(file for _, file in others)]
        labels_of_first = [first.label]
        for other_origin, other in others:
            if other_origin == origin and other.label not in labels_of_first:
                labels_of_first.append(other.label)
        splits: list[str | None] = list(dict.fromkeys(file.given_split for file in files if file.given_split))
        group = next((file.group for file in files if file.group), None)
        joined += [
            LabelledFile(first.entry, label, split, group) for label in labels_of_first for split in splits or [None]
        ]
    if disagreements:
        image, first_origin, other_origin, ours, theirs = disagreements[0]
        count = sum(one[1:3] == (first_origin, other_origin) for one in disagreements)
        raise InputError(
            printable(
                f"In {where}, {first_origin} and {other_origin} disagree on {count:,} of their files. For {image}, the "
                f"first has {ours} and the second {theirs}. Correct them, or leave one out:"
                f"\n  {excluding([first_origin])}\n  {excluding([other_origin])}"
            )
        )
    return joined
