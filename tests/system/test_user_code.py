"""A process that holds older code than the files do must not go on."""

import importlib
import os
import shutil
import sys

import pytest

from kfvision.errors import InputError
from kfvision.system import user_code

SOURCE = "WIDTH = 8\n\ndef build():\n    return WIDTH * 2\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("from mine.nets import build")
    (tmp_path / "mine/nets.py").write_text(SOURCE)
    os.utime(tmp_path / "mine/nets.py", (1e9, 1e9))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield tmp_path / "mine/nets.py"
    for name in ("mine", "mine.nets"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("imported_by", "old", "new"),
    [
        ("us", "8", "9"),
        ("the user", "8", "9"),
        ("the user, with no .pyc", "* 2", "* 3"),
        ("the user, with no .pyc", "8", "9"),
    ],
)
def test_a_change_after_the_import_asks_for_a_restart(file, monkeypatch, imported_by, old, new):
    monkeypatch.setattr(sys, "dont_write_bytecode", "no .pyc" in imported_by)
    if imported_by == "us":
        assert user_code.resolve("mine:build", "model.name")() == 16
    else:
        importlib.import_module("mine")
    file.write_text(SOURCE.replace(old, new))
    for call in (
        lambda: user_code.resolve("mine:build", "model.name"),
        lambda: user_code.source_sha256(["mine:build"]),
    ):
        with pytest.raises(InputError, match=r"nets\.py has changed since it was imported.*Restart"):
            call()


@pytest.mark.parametrize("writes_pyc", [True, False])
def test_a_file_that_is_saved_again_unchanged_passes(file, monkeypatch, writes_pyc):
    monkeypatch.setattr(sys, "dont_write_bytecode", not writes_pyc)
    importlib.import_module("mine")
    assert user_code.resolve("mine:build", "model.name")() == 16
    file.write_text(SOURCE)
    assert user_code.resolve("mine:build", "model.name")() == 16


@pytest.mark.parametrize("differs", [True, False])
def test_code_that_mlflow_imported_from_a_models_copy_must_equal_the_users(file, tmp_path, differs):
    copy = shutil.copytree(file.parent, tmp_path / "model/code/mine").parent
    sys.path.insert(0, str(copy))
    user_code.resolve("mine:build", "model.name")
    sys.path.remove(str(copy))
    if differs:
        file.write_text(SOURCE.replace("8", "9"))
        with pytest.raises(InputError, match=f"{file} has changed"):
            user_code.source_sha256(["mine:build"])
    else:
        assert user_code.source_roots(["mine:build"]) == [file.parent]


def test_the_current_folder_is_searched_and_then_left_out_of_the_path(tmp_path, monkeypatch):
    (tmp_path / "here_only.py").write_text("build = 1")
    monkeypatch.chdir(tmp_path)
    before = list(sys.path)
    with user_code.restoring_search_path():
        assert user_code.resolve("here_only:build", "model.name") == 1
    assert sys.path == before
