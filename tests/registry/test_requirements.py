"""A served model has only the packages that it lists, and those that they require."""

import subprocess
import sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import texture
from kfvision.registry.packaging import REQUIREMENTS
from tiny_tasks import untrained

PREDICT = """
import pathlib, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from kfvision.release.serving import _load_pyfunc
for bundle in sys.argv[3:]:
    print(*_load_pyfunc(bundle).predict({"image": [pathlib.Path(sys.argv[2]).read_bytes()]})[0])
"""


def with_their_requirements(names):
    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            try:
                own = map(Requirement, requires(name) or ())
            except PackageNotFoundError:
                continue
            waiting += [one.name for one in own if not one.marker or one.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_models_predict_with_no_other_package(tmp_path):
    listed = with_their_requirements(REQUIREMENTS) | {"kfvision", "optree"}  # torch finds optree by its metadata
    absent = [
        module
        for module, packages in packages_distributions().items()
        if module.isidentifier() and module not in sys.stdlib_module_names | {"__pycache__"}
        if listed.isdisjoint(map(canonicalize_name, packages))
    ]
    assert {"boto3", "simplejpeg", "transformers"} <= set(absent)
    texture(0).save(tmp_path / "new.jpg")
    bundles = [untrained(name, tmp_path / name).store.uri for name in ("classify", "multilabel", "detect")]
    command = [sys.executable, "-c", PREDICT, " ".join(absent), tmp_path / "new.jpg", *bundles]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["label", "labels", "boxes"]
