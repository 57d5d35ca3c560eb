"""Copies a version into a folder for the server: `python -m kfvision.server.fetching MODEL SHA256 FOLDER [WORKSPACE]`.

It is the first container of an endpoint's pod. So the server, which reads callers' files, holds no login for MLflow.
"""

import json
import shutil
import sys
from pathlib import Path

from kfvision.errors import InputError, KfvisionError, Stopped, printable, stop_on_signals
from kfvision.inference.bundle import Bundle
from kfvision.registry.check_samples import bundle_to_serve
from kfvision.registry.client import connect
from kfvision.registry.versions import Registry, parse_reference, workspace_with_registry
from kfvision.system.ca_bundle import trust_private_ca

_LABEL = "version.json"


def fetch(model: str, weights_sha256: str, folder: str, workspace_uri: str = ".") -> None:
    name, _, number = parse_reference(model)
    with connect(workspace_with_registry(model, workspace_uri)) as client:
        registry = Registry(client, name)
        version = registry.find(number=number)
        if not version or version.tags.get("weights_sha256") != weights_sha256:
            raise InputError(
                f"The chart's MLflow has {'other weights as' if version else 'no'} {model}. Deploy from that "
                "registry: set MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI as the chart's mlflow does."
            )
        with bundle_to_serve(registry, version) as bundle:
            for file in Path(bundle.store.uri).iterdir():
                shutil.move(file, Path(folder, file.name))
    Path(folder, _LABEL).write_text(json.dumps({"name": name, "version": version.number}))


def name_and_version(bundle: Bundle) -> tuple[str, int | None]:
    """Of a bundle in a folder, which has a version only if it was fetched."""
    if not bundle.store.exists(_LABEL):
        return bundle.task.recipe.name, None
    label = json.loads(bundle.store.read(_LABEL))
    return label["name"], label["version"]


if __name__ == "__main__":
    trust_private_ca()
    try:
        with stop_on_signals():
            fetch(*sys.argv[1:])
    except (KfvisionError, Stopped) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
