"""The installed package runs outside the checkout. Its dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys

import pytest

from support import REPOSITORY, environment_without_kfvision, kfvision_json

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
