"""Gives numbered classes the names in a classes.txt beside the label file."""

import posixpath
import re

from kfvision.datasets.source import Found, Source
from kfvision.tasks.classify.columns import class_name

CLASS_LISTS = ("classes.txt", "class_names.txt", "classnames.txt", "labels.txt", "synsets.txt")


def name_classes(found: Found, source: Source, label_file: str) -> None:
    """Only if there is no doubt which line a number means."""
    labels = {file.label for file in found.files}
    keys = (posixpath.join(posixpath.dirname(label_file), name) for name in CLASS_LISTS)
    key = next((key for key in keys if key != label_file and source.store.exists(key)), None)
    if key is None or not labels or not all(label.isdecimal() and len(label) < 9 for label in labels):
        return
    lines = [line.strip() for line in source.read_text(key).strip().splitlines()]
    lines = [line for line in lines if not re.match(r"#(\s|$)", line)]
    if names := _names_by_number(lines, set(map(int, labels))):
        found.notes.append(f"The classes are named by {key}: {min(names)} is '{names[min(names)]}'.")
        found.files = [file._replace(label=names[int(file.label)]) for file in found.files]
    else:
        found.notes.append(
            f"The classes stay numbers: they do not fit the {len(lines):,} lines of {key} in just one way. "
            "Put each line's number before it."
        )


def _names_by_number(lines: list[str], numbers: set[int]) -> dict[int, str]:
    numbered = [one for line in lines if (one := re.fullmatch(r"(\d{1,8})(?:\s*[,;:]\s*|\s+)(.+)", line))]
    if len(numbered) == len(lines):
        ways = [{int(one[1]): one[2] for one in numbered}]
    else:
        # With one line to spare, the first may as well be a heading.
        has_spare = numbers == set(range(len(lines) - 1))
        ways = [] if has_spare else [dict(enumerate(lines, first)) for first in (0, 1)]
    fitting = [{number: class_name(name) for number, name in way.items()} for way in ways if numbers <= way.keys()]
    return fitting[0] if len(fitting) == 1 and len(set(fitting[0].values()) - {""}) == len(lines) else {}
