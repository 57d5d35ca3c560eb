"""The installed package runs outside the checkout. Its dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys

import pytest

from helpers import REPOSITORY, environment_without_kfvision, kfvision_json, options
from tiny_tasks import TINY_TASKS

pytestmark = pytest.mark.packaging


def call(*words, **keywords):
    return subprocess.run(words, check=True, capture_output=True, text=True, **keywords).stdout


def wheel(folder):
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=REPOSITORY)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree as it is, committed or not."""
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m."]):
        call("git", *words, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_it_runs_digits_from_outside_the_checkout(source, tmp_path):
    python = environment_without_kfvision(tmp_path / "my venv")
    install = "install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    call(python, "-m", "pip", *install, source(tmp_path / "source"))
    assert "my venv" in call(python, "-c", "import kfvision; print(kfvision.__file__)", cwd=tmp_path)
    result = kfvision_json("run", "digits", program=python.with_name("kfvision"), cwd=tmp_path)
    assert result["metrics"]["top1"] >= 0.96 and result["model"]["version"] == 1


@pytest.fixture(scope="module", params=[wheel, git_url])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    python = environment_without_kfvision(folder / "venv")
    install = "install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    call(python, "-m", "pip", *install, request.param(folder / "source"))
    assert str(folder) in call(python, "-c", "import kfvision; print(kfvision.__file__)", cwd=folder)
    return python.with_name("kfvision")


@pytest.mark.long
@pytest.mark.pretrained
@pytest.mark.parametrize("task", TINY_TASKS)
def test_it_runs_a_small_recipe_from_outside_the_checkout(installed, task, tmp_path):
    data = TINY_TASKS[task].write(tmp_path / "data")
    briefly = options("train.max_steps=2", "train.batch_size=4", "gate.policy=always")
    result = kfvision_json("run", f"{task}-small", "--data", data, *briefly, program=installed, cwd=tmp_path)
    assert result["model"] == {"name": f"{task}-small", "version": 1, "reused": False}
    assert result["training"]["steps"] == 2 and result["gate"]["promoted"]
