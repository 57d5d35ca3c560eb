"""Gives numbered classes the names that a list beside their label file has for them."""

import posixpath
import re

from kfvision.data.labels.validation import class_name
from kfvision.data.source.files import LabelledFile, Source
from kfvision.errors import printable

CLASS_LISTS = ("classes.txt", "class_names.txt", "classnames.txt", "labels.txt", "synsets.txt")


def with_class_names(files: list[LabelledFile], source: Source, list_key: str, notes: list[str]) -> list[LabelledFile]:
    """Only if there is no doubt which line of the list a number means."""
    labels = {file.label for file in files} - {""}
    if not labels or not all(label.isdecimal() and len(label) < 9 for label in labels):
        return files
    lines = [line.strip() for line in source.read_text(list_key).strip().splitlines()]
    lines = [line for line in lines if not re.match(r"#(\s|$)", line)]
    names = _names_by_number(lines, set(map(int, labels)))
    if not names:
        notes.append(
            f"The classes stay numbers: they do not fit the {len(lines):,} lines of {printable(list_key)} in just one "
            "way. Put each line's number before it."
        )
        return files
    notes.append(f"The classes are named by {printable(list_key)}: {min(names)} is '{names[min(names)]}'.")
    return [file._replace(label=file.label and names[int(file.label)]) for file in files]


def class_list_of(label_file: str, others: set[str]) -> str | None:
    """The one among these keys that lies beside the label file."""
    beside = (posixpath.join(posixpath.dirname(label_file), name) for name in CLASS_LISTS)
    return next((key for key in beside if key in others), None)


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
