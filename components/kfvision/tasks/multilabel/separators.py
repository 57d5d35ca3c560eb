"""Parts the text of a table's cell into its classes."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

from kfvision.errors import InputError, option

_PUNCTUATION = ";|,"
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def is_list(cell: str) -> bool:
    """As JSON, Python, NumPy or PostgreSQL writes one. `(a) b (c)` is none."""
    return bool(re.fullmatch(r"\[.*\]|\{.*\}|\((\s*['\"].*|[\d, ]*)\)", cell, re.DOTALL))


def items_of_list(cell: str, where: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        items = json.loads(cell, parse_int=str, parse_float=str)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    inner = cell[1:-1].strip()
    if inner.startswith(("\u2018", "\u201c")):
        inner = inner.translate(_STRAIGHT_QUOTES)
    if not re.search(r"""[\[\]{}"]|(^|,)\s*'""", inner):
        return re.split(r"[\s,]+" if re.fullmatch(r"[\d\s.,]*", inner) else ",", inner)
    if not _QUOTED.sub("", inner).strip(", \n"):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in _QUOTED.findall(inner)]
    raise InputError(f'{where} has {cell!r:.60}, which is no list of classes. Write one such as ["cat", "dog"].')


def split(cell: str, separator: str) -> list[str]:
    return [cell] if separator == "none" else cell.split(None if separator == " " else separator)


def find_separator(cells: Collection[str], has_several_cells: bool, where: str) -> str:
    """`has_several_cells` if some file's classes come in several rows or columns, which need no separator."""
    fitting = [mark for mark in _PUNCTUATION if any(mark in cell for cell in cells)]
    if len(fitting) == 1 and not has_several_cells:
        return fitting[0]
    if not fitting:
        if has_several_cells or all(len(cell.split()) < 2 for cell in cells):
            return "none"
        if _are_words_classes([cell.split() for cell in cells]):
            return " "
    offers = ""
    for separator in [*(fitting or " "), "none"]:
        telling = [cell for cell in cells if separator in cell or separator == "none"]
        example = min(telling, key=lambda cell: (-sum(mark in cell for mark in fitting or " "), len(cell), cell))
        classes = " + ".join(f"'{name.strip()}'" for name in split(example, separator))
        offers += f"\n  {classes:.100}: {option('data.label_separator', name_of(separator))}"
    raise InputError(f"In {where}, the cells of classes can be read in more than one way. Say which:{offers}")


def name_of(separator: str) -> str:
    return {" ": "space", "\t": "tab"}.get(separator, separator)


def _are_words_classes(cells: list[list[str]]) -> bool:
    """Numbers are, and so are names that have _ for a space. Other words must combine freely, as `hot dog` does not."""
    words = {word for cell in cells for word in cell}
    if all(map(str.isdecimal, words)) or any("_" in word for cell in cells if len(cell) > 1 for word in cell):
        return True
    before, after = defaultdict(set), defaultdict(set)
    for cell in cells:
        for first, second in pairwise(["", *cell, ""]):
            after[first].add(second)
            before[second].add(first)
    is_tied = any(len(side[word]) == 1 and "" not in side[word] for word in words for side in (before, after))
    return not is_tied and len(set(map(len, cells))) > 1
