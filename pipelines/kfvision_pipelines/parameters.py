"""Keeps the text of a parameter as it was typed, though KFP, Argo and the kubelet each rewrite some."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from kfvision.errors import printable
from kfvision.launch.kubernetes import workflows
from kfvision.launch.kubernetes.api_server import Object
from kfvision.recipe.settings import split_overrides
from kfvision.storage import BUCKET_SCHEMES

_QUOTED = "+quoted"  # after a bucket's scheme, it means that the address has percent escapes
# kfp.local replaces "python3", KFP mounts a volume for "kfp-workspace", Argo fills in {{x}}, and the kubelet $$ and
# $(X). This matches the first character of each.
_REWRITTEN = re.compile(r"p(?=ython3)|k(?=fp-workspace)|\{(?=\{)|\$(?=[$(])")


def as_parameter(uri: str) -> str:
    """An address that would be rewritten, or that is not UTF-8, travels with percent escapes."""
    if not uri.startswith(("/", *BUCKET_SCHEMES)) or not (_REWRITTEN.search(uri) or printable(uri) != uri):
        return uri
    if uri.startswith(BUCKET_SCHEMES):
        scheme, path = uri.split("://", 1)
        scheme += _QUOTED
    else:
        scheme, path = "file", uri
    return f"{scheme}://" + _REWRITTEN.sub(lambda first: f"%{ord(first[0]):02X}", quote(os.fsencode(path)))


def from_parameter(text: str) -> str:
    """Undo `as_parameter` for a bucket. The library itself reads the escapes of a file:// address."""
    scheme, _, path = text.partition(f"{_QUOTED}://")
    return f"{scheme}://{unquote(path)}" if path and f"{scheme.lower()}://" in BUCKET_SCHEMES else text


def escaped(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The pipeline's parameters, each spelled so that it arrives with its meaning."""
    addresses = dict.fromkeys(("data", "workspace", "model", "output", "boxes", "detector"), as_parameter)
    spellings = addresses | {"recipe": _escaped_recipe, "overrides": _escaped_overrides}
    return {name: spellings[name](value) if name in spellings else value for name, value in parameters.items()}


def as_typed(workflow: Object | None, **received: str) -> list[str]:
    """The pipeline's parameters as they were typed. The kubelet changes $$ and $(X) in each pod on their way."""
    typed = workflows.parameters_of(workflow) if workflow and workflows.is_ours(workflow) else {}
    return [typed[name] if re.search(r"\$[$(]", typed.get(name, "")) else value for name, value in received.items()]


def _escaped_recipe(recipe: str) -> str:
    if not recipe.startswith('{"'):
        return as_parameter(recipe)
    return _REWRITTEN.sub(lambda first: f"\\u{ord(first[0]):04x}", recipe)  # in JSON, they occur only in strings


def _escaped_overrides(overrides: str) -> str:
    """To a shell's rules, two single quotes are nothing, in or out of single quotes."""
    if not _REWRITTEN.search(overrides):
        return overrides
    return _REWRITTEN.sub(lambda first: f"{first[0]}''", shlex.join(split_overrides(overrides)))
