"""A user's own task or model, named as `package.module:name`."""

import hashlib
import re
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from kfvision.errors import InputError

_REMEDY = "It must be installed, on PYTHONPATH, or in the current folder."


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) is not None


def resolve(path: str, key: str) -> Any:
    _search_current_folder()
    try:
        return resolve_name(path)
    except Exception as error:  # importing runs the user's code, which may raise anything
        remedy = _REMEDY if isinstance(error, ModuleNotFoundError) else "Correct the name or the module."
        raise InputError(f"{key} is '{path}', which cannot be imported: {error!r}. {remedy}") from error


def source_roots(paths: Iterable[str]) -> list[Path]:
    """The file of each path's top-level module, or the folders of its top-level package."""
    _search_current_folder()
    roots: set[str] = set()
    for path in paths:
        spec = find_spec(re.split("[.:]", path)[0])
        if spec is None:
            raise InputError(f"The code '{path}' cannot be found. {_REMEDY}")
        roots.update(spec.submodule_search_locations or [spec.origin or ""])
    return sorted(map(Path, roots), key=lambda root: (root.name, root))


def source_files(root: Path) -> list[Path]:
    """Without hidden folders, where editors keep copies."""
    if not root.is_dir():
        return [root] if root.is_file() else []
    return sorted(path for path in root.rglob("*.py") if "/." not in f"/{path.relative_to(root)}")


def source_sha256(paths: Iterable[str]) -> str | None:
    digest, roots = hashlib.sha256(), source_roots(paths)
    for root in roots:
        for file in source_files(root):
            content = file.read_bytes().replace(b"\r\n", b"\n")
            digest.update(bytes(file.relative_to(root.parent)) + hashlib.sha256(content).digest())
    return digest.hexdigest() if roots else None


def _search_current_folder() -> None:
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)  # last, so that a user's timm.py is not timm
