"""Label validation. Some labels can be checked and put in pixels only once their image has been decoded."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.data.source.files import Found, Label
from kfvision.errors import InputError, printable

_NO_CHARACTER = re.compile("[\ud800-\udfff]")  # what Python puts for a name's bytes that are not UTF-8


class SourceImage(NamedTuple):
    height: int  # upright
    width: int
    orientation: int  # the EXIF tag that made it so; 0 if it is not known


class BadLabel(Exception):
    """The message is the reason, fit for the quarantine list. `finding` is what the audit counts it as."""

    def __init__(self, reason: str, finding: str | None = None) -> None:
        super().__init__(reason)
        self.finding = finding


ValidateLabel = Callable[[Label, SourceImage, Counter[str]], Label]


@dataclass
class LabelValidator:
    """Calls a task's `settle_label`, and counts what it finds for the audit."""

    settle_label: ValidateLabel
    findings: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's `count` and first `example`

    def validate(self, label: Label, image: SourceImage, path: str) -> Label | BadLabel:
        found: Counter[str] = Counter()
        try:
            label = self.settle_label(label, image, found)
        except BadLabel as error:
            label, found = error, Counter([error.finding] if error.finding else [])
        for name, count in found.items():
            if count:
                self.findings.setdefault(name, {"count": 0, "example": path})["count"] += count
        return label


def describe_findings(findings: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f"{name.replace('_', ' ').capitalize()}: {one['count']:,}, such as in {one['example']}."
        for name, one in findings.items()
    ]


def class_name(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\xa0", " "))


def check_class_names(found: Found, classes_in: Callable[[Label], Iterable[str]], where: str) -> None:
    """A class's name must be text. A folder's name need not be, and an export of such a name is no better."""
    for file in found.files:
        name = next(filter(_NO_CHARACTER.search, classes_in(file.label)), None)
        if name:
            is_folder = name in unicodedata.normalize("NFC", posixpath.dirname(file.entry.key)).split("/")
            remedy = (
                "Rename its folder in UTF-8; if it is in an archive, unpack that first."
                if is_folder
                else f"Correct it in {found.layout}, which has {name!a}."
            )
            raise InputError(f"In {where}, the class of {printable(file.entry.key)} is not UTF-8 text. {remedy}")
