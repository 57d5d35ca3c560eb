"""A class's name must be text. A folder's name need not be, and an export of such a name is no better."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable

from kfvision.datasets.source import Found, Label
from kfvision.errors import InputError, printable

_NO_CHARACTER = re.compile("[\ud800-\udfff]")  # what Python puts for a name's bytes that are not UTF-8


def check_class_names(found: Found, classes_in: Callable[[Label], Iterable[str]], where: str) -> None:
    for file in found.files:
        if name := next(filter(_NO_CHARACTER.search, classes_in(file.label)), None):
            is_folder = name in unicodedata.normalize("NFC", posixpath.dirname(file.entry.key)).split("/")
            remedy = (
                "Rename its folder in UTF-8; if it is in an archive, unpack that first."
                if is_folder
                else f"Correct it in {found.layout}, which has {name!a}."
            )
            raise InputError(f"In {where}, the class of {printable(file.entry.key)} is not UTF-8 text. {remedy}")
