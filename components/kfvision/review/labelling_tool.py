"""What a labelling tool is given, whichever tool it is."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple
from xml.etree import ElementTree

from kfvision.errors import InputError
from kfvision.media import Medium
from kfvision.storage import Store
from kfvision.tasks.prelabeller import Mark, Prelabeller

NOT_IN_XML = "\0-\x1f\x7f\ud800-\udfff\ufffe\uffff"


class Filled(NamedTuple):
    """A chosen file, with the model's answer."""

    name: str  # of its copy
    size: tuple[int, int]  # the width and height of an upright image
    marks: list[Mark]  # all within the image
    uncertainty: float


class LabellingTool(ABC):
    """Making one raises InputError if the tool cannot hold this model's answers."""

    name: ClassVar[str]  # its value of `data.format`
    title: ClassVar[str]

    def __init__(self, prelabeller: Prelabeller, classes: Sequence[str]) -> None:
        self.kind, self.joints, self.limbs = prelabeller.kind, prelabeller.joints, prelabeller.limbs
        self.medium: Medium = prelabeller.task.medium
        self.classes = list(dict.fromkeys(classes)) if self.kind else []
        for name in (*self.classes, *self.joints):
            if re.search(f"[{NOT_IN_XML}]", name):
                raise InputError(
                    f"{self.title} cannot hold the name {name!a}, which has a control character. "
                    "Rename it in the data, and train again."
                )

    @staticmethod
    @abstractmethod
    def is_untouched(content: bytes) -> bool:
        """Whether `write` made this, and it holds nothing that a person has labelled."""

    @abstractmethod
    def settings(self) -> bytes:
        """What the tool must be told of the classes."""

    @abstractmethod
    def write(self, files: Sequence[Filled], copies: Store, url: str) -> bytes:
        """Gives what the tool imports. `url` is where the tool finds the `copies`, if the user has said so."""

    @abstractmethod
    def steps(self, output: str, settings: str, copies: Store, url: str) -> list[str]:
        """What a person does in the tool. `settings` is empty if there are none."""


def xml_of(root: ElementTree.Element) -> bytes:
    ElementTree.indent(root)
    return f"{ElementTree.tostring(root, 'unicode')}\n".encode()
