"""The types of a recipe's values."""

import math
import re
import unicodedata
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from kfvision.system.text import encoding_named

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOT_IN_ID = object()

T = TypeVar("T")
# Declares a key, or a whole section, that a training's id leaves out: it changes no weights, or the dataset's id
# already holds its effect. Any other key enters the id.
NotInId = Annotated[T, _NOT_IN_ID]


class Section(BaseModel):
    # Defaults are validated too: ids hash the values, and a default of 30 must be the 30.0 that is read back.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), validate_default=True
    )

    @classmethod
    def keys_not_in_id(cls) -> dict[str, Any]:
        """In the form of pydantic's `exclude`. A key keeps its declaration where a subclass defines it again."""
        keys: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            definitions = (base.model_fields.get(name) for base in cls.__mro__ if issubclass(base, Section))
            if any(one and _NOT_IN_ID in one.metadata for one in definitions):
                keys[name] = True
            elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                keys[name] = field.annotation.keys_not_in_id()
        return keys


def is_mark(character: str) -> bool:
    """Accents, and the vowel signs of many scripts, which are part of a word but not of `\\w`."""
    return unicodedata.category(character).startswith("M")


def _check_model_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w. -]{0,126}\w)?", "".join("a" if is_mark(letter) else letter for letter in name)):
        raise ValueError(
            "a model's name has up to 128 letters, digits, spaces, '.', '_' and '-', with no punctuation at its ends"
        )
    return name


def _check_text_encoding(name: str) -> str:
    try:
        encoding_named(name)
    except LookupError:
        raise ValueError(
            "it must be an encoding such as cp1250, cp1252, mac_roman, shift_jis or utf-16le. "
            "Save a file in UTF-32 as UTF-8"
        ) from None
    return name


def as_list(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _truth_or_text(value: Any) -> Any:
    if not isinstance(value, bool | str) or value == "":
        raise ValueError("it must be true, false, or where the weights are")
    return (_TRUTHS | {"1": True, "0": False}).get(value.lower(), value) if isinstance(value, str) else value


def _typed_by_looks(value: Any) -> Any:
    """No schema knows these values, so text that spells a number or a truth becomes one."""
    if isinstance(value, dict):
        return {key: _typed_by_looks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed_by_looks(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?\d+", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) and math.isfinite(float(value)):
        return float(value)
    return _TRUTHS.get(value.lower(), value)


Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=8, le=8192)]
ModelName = Annotated[str, AfterValidator(_check_model_name)]
TextEncoding = Annotated[str, AfterValidator(_check_text_encoding)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
TruthOrText = Annotated[bool | str, BeforeValidator(_truth_or_text)]
Options = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: _typed_by_looks(value) or {})]
