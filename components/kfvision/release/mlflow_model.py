"""Wraps a bundle as an MLflow model that carries this package's code, so it serves where kfvision is not installed."""

import shutil
from importlib.metadata import version
from pathlib import Path

import kfvision
from kfvision.release.bundle import FILES, Bundle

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
)


def save_model(bundle: Bundle, scratch: Path) -> Path:
    """Write the model somewhere in the empty folder `scratch`, and give its path."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import ColSpec, Schema

    code, data, model = scratch / "kfvision", scratch / "bundle", scratch / "model"
    shutil.copytree(Path(kfvision.__file__).parent, code, ignore=shutil.ignore_patterns("__pycache__"))
    data.mkdir()
    for key in FILES:
        shutil.copyfile(bundle.store.local_path(key), data / key)
    save_model(
        str(model),
        loader_module="kfvision.release.serving",
        data_path=str(data),
        code_paths=[str(code)],
        signature=ModelSignature(Schema([ColSpec("binary", "image")])),
        # A local version such as +cpu is on no public index.
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS],
    )
    return model
