"""The lint rule on private names refuses each way of using one."""

import os
import subprocess

import pytest

from helpers import KFVISION, REPOSITORY


def lint(folder, code):
    (folder / "package").mkdir()
    (folder / "package/__init__.py").write_text(f"{code}\n")
    settings = os.environ | {"RUFF": str(KFVISION.with_name("ruff")), "RUFF_NO_CACHE": "true"}
    return subprocess.run([REPOSITORY / ".ci/private-names", folder], env=settings, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("from mlflow.store.db.utils import (\n    _initialize_tables,\n)\n_initialize_tables()", "_initialize_tables"),
        ("from torch.utils._python_dispatch import Mode\nMode()", "_python_dispatch"),
        ("from torch._C import Graph\ndef draw(graph: Graph): ...", "_C"),
        ("import torch._dynamo", "_dynamo"),
        ("def ask(client):\n    return client._healthz_api.get()", "_healthz_api"),
        ("import atexit\natexit._clear = print", "_clear"),
        ('import atexit\ngetattr(atexit, "_clear", None)', "_clear"),
        ('from importlib import import_module\nimport_module("torch._dynamo")', "_dynamo"),
        ("from unittest.mock import patch", "unittest.mock"),
        ("from pytest import MonkeyPatch", "pytest"),
    ],
)
def test_a_private_name_or_a_patch_is_refused(tmp_path, code, named):
    done = lint(tmp_path, code)
    assert done.returncode == 1 and named in done.stdout


def test_a_module_may_use_its_own_private_names(tmp_path):
    code = "from os import path\n_LIMIT = 1\nclass One:\n    def size(self):\n        return self._size or _LIMIT"
    assert lint(tmp_path, code).returncode == 0
