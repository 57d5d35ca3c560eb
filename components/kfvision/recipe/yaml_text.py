"""Reads YAML as people save it. Every scalar stays text until the schema gives it a type.

YAML's own guesses misread recipes: `1e-3` is a string to it, `010` is eight, and `no` is false even as a name.
"""

from typing import Any

import yaml

from kfvision.errors import InputError
from kfvision.system.text import decode

MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 32
# Aliases can blow a small file up. What a file spells out is bounded by its size.
_MOST_REPEATED_VALUES = 10_000
_MOST_REPEATED_CHARACTERS = 2**20
_NULLS = ("", "~", "null", "Null", "NULL")


def parse_document(content: bytes, origin: str) -> dict[str, Any]:
    if len(content) > MAX_RECIPE_BYTES:
        raise InputError(f"{origin} is larger than a recipe may be (1 MiB). Check that it is the right file.")
    document = parse_value(tidied(decode(content, origin)), origin)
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
    except RecursionError:
        raise _too_deep(origin) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: an escape that is no character
        raise InputError(f"{origin} is not YAML text. Check that it is the right file, saved as UTF-8.") from error


def tidied(text: str) -> str:
    # No-break spaces come with text copied from a web page; tabs at the end of a line upset YAML.
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())


def _too_deep(origin: str) -> InputError:
    return InputError(
        f"{origin} is not YAML text that can be read: it nests more than {MAX_DEPTH} levels deep. "
        "Check that it is the right file."
    )


class _Converter:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._seen: set[yaml.Node] = set()
        self._repeated_values = self._repeated_characters = 0

    def convert(self, node: yaml.Node, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep(self._origin)
        if node in self._seen:
            self._count_repeat(node)
        self._seen.add(node)
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                line = key_node.start_mark.line + 1
                raise InputError(f"{self._origin}, line {line}: a key is a list or a mapping. Put it in quotes.")
            key = str(self.convert(key_node, depth + 1))
            if key in mapping:
                line = key_node.start_mark.line + 1
                raise InputError(f"{self._origin}, line {line}: '{key}' is given twice. Keep one, or merge the two.")
            mapping[key] = self.convert(value_node, depth + 1)
        return mapping

    def _count_repeat(self, node: yaml.Node) -> None:
        self._repeated_values += 1
        self._repeated_characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._repeated_values > _MOST_REPEATED_VALUES or self._repeated_characters > _MOST_REPEATED_CHARACTERS:
            raise InputError(
                f"{self._origin}: its aliases repeat more than {_MOST_REPEATED_VALUES:,} values or "
                f"{_MOST_REPEATED_CHARACTERS:,} characters. Write the values out, or remove the aliases."
            )
