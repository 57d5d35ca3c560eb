"""A user's own task or model, named as `package.module:name`."""

import ast
import hashlib
import inspect
import os
import re
import struct
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from kfvision.errors import InputError

_REMEDY = "It must be installed, on PYTHONPATH, or in the current folder."

# The hash of the source that each of the user's modules was imported from.
_imported_from: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) is not None


def resolve(path: str, key: str) -> Any:
    _search_current_folder()
    _check_is_unchanged(path)
    try:
        return resolve_name(path)
    except Exception as error:  # importing runs the user's code, which may raise anything
        remedy = _REMEDY if isinstance(error, ModuleNotFoundError) else "Correct the name or the module."
        raise InputError(f"{key} is '{path}', which cannot be imported: {error!r}. {remedy}") from error
    finally:
        for module, file in _imported_modules(path):
            if module not in _imported_from and file.is_file():
                _imported_from[module] = _sha256(file)


def source_roots(paths: Iterable[str]) -> list[Path]:
    """The file of each path's top-level module, or the folders of its top-level package."""
    _search_current_folder()
    roots: set[str] = set()
    for path in paths:
        _check_is_unchanged(path)
        spec = _spec_of(_top_level(path))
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
            digest.update(bytes(file.relative_to(root.parent)) + _sha256(file))
    return digest.hexdigest() if roots else None


@contextmanager
def restoring_search_path() -> Iterator[None]:
    """For a process that is not ours. Looking for the user's code adds the current folder to `sys.path`."""
    folder = str(Path.cwd())
    was_searched = folder in sys.path
    try:
        yield
    finally:
        if not was_searched and folder in sys.path:
            sys.path.remove(folder)


def _search_current_folder() -> None:
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's timm.py is not timm


def _check_is_unchanged(path: str) -> None:
    """Workers and the registered model get the files as they are now, while this process would run the old code."""
    for module, imported_file in _imported_modules(path):
        if module not in _imported_from and imported_file.is_file() and not _looks_changed(module, imported_file):
            _imported_from[module] = _sha256(imported_file)
        file = _file_found_now(module, imported_file)
        if file.is_file() and _imported_from.get(module) != _sha256(file):
            raise InputError(
                f"{file} has changed since it was imported, so this process holds its old code. "
                "Restart Python (in a notebook, restart the kernel), and run again."
            )


def _file_found_now(module: ModuleType, imported_file: Path) -> Path:
    """It is another one if MLflow has imported the module from the copy that a registered model carries."""
    package, *inside = module.__name__.split(".")
    spec = _spec_of(package)
    if not spec or not spec.submodule_search_locations:
        return Path(spec.origin) if spec and spec.origin and not inside else imported_file
    stem = Path(next(iter(spec.submodule_search_locations)), *inside)
    file = stem / "__init__.py" if imported_file.name == "__init__.py" else stem.with_suffix(".py")
    return file if file.is_file() else imported_file


def _spec_of(package: str) -> ModuleSpec | None:
    """As a new worker would find it. `find_spec` alone would answer with what this process has imported."""
    return PathFinder.find_spec(package) or find_spec(package)


def _looks_changed(module: ModuleType, file: Path) -> bool:
    """For a module that the user imported before we could hash it. Python keeps no copy of the source that it read."""
    if file.is_relative_to(sysconfig.get_path("purelib")):
        return False
    if type(module.__loader__) is not SourceFileLoader:  # an import hook, such as pytest's, may rewrite the code
        return False
    # Importing wrote a .pyc, with the time and the size of the source (PEP 552).
    cached = Path(getattr(module.__spec__, "cached", None) or "")
    if cached.is_file() and not sys.dont_write_bytecode and os.access(cached.parent, os.W_OK):
        flags, mtime, size = struct.unpack_from("<4xIII", cached.read_bytes())
        if flags == 0 and (mtime, size) != (int(file.stat().st_mtime), file.stat().st_size):
            return True
    # There may be none, or another process may have written it anew, so what the module holds is compared too.
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:
        return True
    compiled = set(_code_in(compile(tree, file, "exec", dont_inherit=True)))
    classes = [one for one in vars(module).values() if inspect.isclass(one)]
    members = [member for holder in (module, *classes) for member in vars(holder).values()]
    functions = [one.__code__ for one in members if inspect.isfunction(one) and one.__code__.co_filename == str(file)]
    constants_differ = any(vars(module).get(name, value) != value for name, value in _constants_in(tree))
    return constants_differ or not compiled.issuperset(functions)


def _constants_in(tree: ast.Module) -> Iterator[tuple[str, object]]:
    """The names that the module sets once, and to a number or a text."""
    stored = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if value is not None and stored.count(name) == 1:
                yield name, value


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)


def _imported_modules(path: str) -> Iterator[tuple[ModuleType, Path]]:
    """Those of the path's top-level package that this process holds, each with its source file."""
    package = _top_level(path)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            file = Path(getattr(module, "__file__", None) or "")
            if file.suffix == ".py":
                yield module, file


def _top_level(path: str) -> str:
    package = re.split("[.:]", path)[0]
    if package == "__main__":
        raise InputError(
            f"'{path}' is defined in a notebook or in the running script, which the workers cannot import. "
            "Move it into a file such as my_code.py, and name it as my_code:NAME."
        )
    return package


def _sha256(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).digest()
