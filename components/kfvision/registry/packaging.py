"""Wraps a bundle as an MLflow model, and checks that the stored model predicts what was evaluated.

The model carries this package's code, so it serves where kfvision is not installed.
"""

import base64
import json
import shutil
import subprocess
import sys
import warnings
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import TYPE_CHECKING

import kfvision
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import KfvisionError, without_secrets
from kfvision.inference.agreement import SAMPLE_COUNT, answers_as_evaluated
from kfvision.inference.bundle import FILES, Bundle
from kfvision.inference.decision import without_decision
from kfvision.inference.leakage import write_samples
from kfvision.inference.scoring import Scores
from kfvision.registry import package_probe
from kfvision.registry.versions import Registry, Version
from kfvision.storage import open_store
from kfvision.system import user_code
from kfvision.tasks.protocol import Task

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

FAILED_CHECK = "failed_check"  # a tag, which keeps `promote` from making that version the champion
REQUIREMENTS = (
    "mlflow",
    "numpy",
    "pillow",
    "pyarrow",
    "pydantic",
    "pyyaml",
    "safetensors",
    "timm",
    "torch",
    "torchvision",
    "webencodings",
)

_PATIENCE_S = 1800


def save_model(bundle: Bundle, dataset: Dataset | None, scratch: Path) -> Path:
    """Write the model somewhere in the empty folder `scratch`, and give its path. An import has no dataset."""
    from mlflow.pyfunc import save_model

    code, data, model = scratch / "kfvision", scratch / "bundle", scratch / "model"
    shutil.copytree(Path(kfvision.__file__).parent, code, ignore=shutil.ignore_patterns("__pycache__"))
    data.mkdir()
    for key in FILES:
        (data / key).write_bytes(bundle.store.read(key))
    if dataset is not None:
        write_samples(open_store(str(data)), bundle, dataset)
    own_code, own_requirements = _user_code(bundle, scratch / "own")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")  # it would be one of the user's files
        save_model(
            str(model),
            loader_module="kfvision.release.serving",
            data_path=str(data),
            code_paths=[str(code), *own_code],
            signature=signature_of(bundle.task),
            # A local version such as +cpu is on no public index.
            pip_requirements=[
                f"{name}=={version(name).partition('+')[0]}"
                for name in sorted({*REQUIREMENTS, *bundle.task.requirements, *own_requirements})
            ],
        )
    return model


def signature_of(task: Task) -> "ModelSignature":
    """Each row's answer is a JSON object. Its keys are not named: they depend on the task's code, which may be a
    user's, and on a threshold that can be set after the model is stored.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Map, Schema

    extra = [ColSpec("string", task.extra_input.name, required=False)] if task.extra_input else []
    return ModelSignature(Schema([ColSpec("binary", task.medium.noun), *extra]), Schema([ColSpec(Map(AnyType()))]))


def check_package(task: Task, registry: Registry, version: Version, dataset: Dataset, scores: Scores) -> None:
    """Fetch a version that has just been stored, load it as a server does, and compare it with its scores."""
    if fault := _fault_of(task, registry, version, dataset, scores):
        registry.tag(version, {FAILED_CHECK: fault})
        raise KfvisionError(
            f"Version {version.number} of '{registry.name}' {fault}\n"
            "It was not promoted. Check MLflow's artifact store, delete that version, and run again."
        )
    registry.untag(version, FAILED_CHECK)


def _fault_of(task: Task, registry: Registry, version: Version, dataset: Dataset, scores: Scores) -> str | None:
    rows = scores.table.slice(0, SAMPLE_COUNT).to_pydict()
    expected = dict(zip(rows["key"], rows["prediction"], strict=True))
    originals = list(dataset.test_originals(expected))
    request = {task.medium.noun: [base64.b64encode(original.content).decode() for original in originals]}
    if task.extra_input:
        request[task.extra_input.name] = [json.dumps(task.extra_of(original.label)) for original in originals]
    with registry.download(version) as model:
        request_file, answer_file = (Path(model).with_name(name) for name in ("request.json", "answer.json"))
        request_file.write_text(json.dumps(request), "utf-8")
        if cause := run_probe(model, str(request_file), str(answer_file)):
            return f"does not load from MLflow: {without_secrets(cause)[:300]}"
        served = [without_decision(task, one) for one in json.loads(answer_file.read_bytes())]
    if not answers_as_evaluated(task, served, [expected[original.key] for original in originals]):
        return "does not predict what was evaluated."
    return None


def run_probe(model: str, request_file: str, answer_file: str) -> str | None:
    """Gives the cause if it fails. It runs in another folder, so that a user's code must be in the package too."""
    command = [sys.executable, "-P", package_probe.__file__, model, request_file, answer_file]
    try:
        # In a session of its own, or a notebook's interrupt of another cell would count as the model's failure.
        done = subprocess.run(
            command, cwd=Path(model).parent, capture_output=True, timeout=_PATIENCE_S, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {_PATIENCE_S} s"
    last_lines = done.stderr.decode(errors="backslashreplace").strip().splitlines()[-1:]
    return f"{''.join(last_lines)} (exit status {done.returncode})" if done.returncode else None


def _user_code(bundle: Bundle, folder: Path) -> tuple[list[str], list[str]]:
    """Copies of the user's source files, and the names of installed packages, which are required instead."""
    copies, requirements = set(), []
    for root in user_code.source_roots(bundle.task.recipe.import_paths()):
        if root.parent.name in ("site-packages", "dist-packages"):
            requirements += packages_distributions().get(root.stem, [])
            continue
        for file in user_code.source_files(root):
            target = folder / file.relative_to(root.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            copies.add(str(folder / root.name))
    return sorted(copies), requirements
