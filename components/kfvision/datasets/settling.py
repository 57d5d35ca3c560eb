"""Labels meet their images: some can be checked and put in pixels only once the image has been decoded."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.datasets.source import Label


class SourceImage(NamedTuple):
    height: int  # upright
    width: int
    orientation: int  # the EXIF tag that made it so; 0 if it is not known


class BadLabel(Exception):
    """The message is the reason, fit for the quarantine list. `finding` is what the audit counts it as."""

    def __init__(self, reason: str, finding: str | None = None) -> None:
        super().__init__(reason)
        self.finding = finding


SettleLabel = Callable[[Label, SourceImage, Counter[str]], Label]


@dataclass
class Settler:
    settle_label: SettleLabel
    findings: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's `count` and first `example`

    def settle(self, label: Label, image: SourceImage, path: str) -> Label | BadLabel:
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
