"""Reads YAML as people save it. Every scalar stays text until the schema gives it a type.

YAML's own guesses misread recipes: `1e-3` is a string to it, `010` is eight, and `no` is false even as a name.
"""

import codecs
from typing import Any

import yaml

from kfvision.errors import InputError

MAX_RECIPE_BYTES = 2**20
_MAX_VALUES = 10_000  # aliases can blow a small file up
_NULLS = ("", "~", "null", "Null", "NULL")


def parse_document(content: bytes, origin: str) -> dict[str, Any]:
    if len(content) > MAX_RECIPE_BYTES:
        raise InputError(f"{origin} is larger than a recipe may be (1 MiB). Check that it is the right file.")
    document = parse_value(_decode(content), origin)
    if not isinstance(document, dict):
        raise InputError(f"{origin} holds no 'key: value' lines. A recipe starts, for instance, 'extends: classify'.")
    return document


def parse_value(text: str, origin: str) -> Any:
    try:
        node = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if node is None else _Converter(origin).convert(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check its indents and quotes."
        raise InputError(f"{origin}{line}: not valid YAML ({error.problem}). {remedy}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin} is not YAML text. Check that it is the right file, saved as UTF-8.") from error


def _decode(content: bytes) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        # In an unknown encoding, comments do no harm; any other such character is refused by the schema.
        text = content.decode("utf-8", "replace")
    # No-break spaces come with text copied from a web page; tabs at the end of a line upset YAML.
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())


class _Converter:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._values = 0

    def convert(self, node: yaml.Node) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise InputError(f"{self._origin} holds more than {_MAX_VALUES:,} values. Check that it is a recipe.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item) for item in node.value]
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.convert(key_node))
            if key in mapping:
                line = key_node.start_mark.line + 1
                raise InputError(f"{self._origin}, line {line}: '{key}' is given twice. Keep one, or merge the two.")
            mapping[key] = self.convert(value_node)
        return mapping
