"""Wraps a bundle as an MLflow model that carries this package's code, so it serves where kfvision is not installed."""

import shutil
from importlib.metadata import packages_distributions, version
from pathlib import Path

import kfvision
from kfvision import user_code
from kfvision.datasets.manifest import Dataset
from kfvision.release.bundle import FILES, Bundle
from kfvision.release.version_samples import write_samples
from kfvision.storage import open_store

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


def save_model(bundle: Bundle, dataset: Dataset, scratch: Path) -> Path:
    """Write the model somewhere in the empty folder `scratch`, and give its path."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import ColSpec, Schema

    code, data, model = scratch / "kfvision", scratch / "bundle", scratch / "model"
    shutil.copytree(Path(kfvision.__file__).parent, code, ignore=shutil.ignore_patterns("__pycache__"))
    data.mkdir()
    for key in FILES:
        (data / key).write_bytes(bundle.store.read(key))
    write_samples(open_store(str(data)), bundle, dataset)
    own_code, own_requirements = _user_code(bundle, scratch / "own")
    boxes = [ColSpec("string", "boxes", required=False)] if bundle.task.takes_boxes else []
    save_model(
        str(model),
        loader_module="kfvision.release.serving",
        data_path=str(data),
        code_paths=[str(code), *own_code],
        signature=ModelSignature(Schema([ColSpec("binary", bundle.task.medium.noun), *boxes])),
        # A local version such as +cpu is on no public index.
        pip_requirements=[
            f"{name}=={version(name).partition('+')[0]}"
            for name in sorted({*REQUIREMENTS, *bundle.task.requirements, *own_requirements})
        ],
    )
    return model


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
