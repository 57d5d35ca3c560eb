"""Versions that are registered without a run of the pipeline, among them the one that release 0.1.0 packaged."""

import json
import tarfile
import uuid
from typing import NamedTuple

from kfvision.inference.bundle import Bundle
from kfvision.registry.runs import TrainingRun
from kfvision.registry.versions import BUNDLE_IN_MODEL
from kfvision.storage import open_store
from kfvision.workspace import Workspace
from stored_workspace import STORED


class FirstRelease(NamedTuple):
    model: object  # the MLflow model's folder
    workspace: Workspace
    photo: bytes
    prediction: dict  # of that photo, by that release


def unpack_first_release(folder):
    for name in ("workspace.tar.xz", "mlflow-model.tar.xz"):
        with tarfile.open(STORED / "0.1.0" / name) as archive:
            archive.extractall(folder, filter="data")
    stored = json.loads((folder / "answers.json").read_text())["predictions"][0]
    workspace = Workspace(open_store(str(folder / "workspace")))
    return FirstRelease(folder / "model", workspace, (folder / stored["path"]).read_bytes(), stored)


def add_version(registry, workspace, model, **tags):
    run = TrainingRun(registry.client, workspace, registry.name, training := uuid.uuid4().hex)
    bundle = Bundle(open_store(str(model / BUNDLE_IN_MODEL)))
    tags |= {"training": training, "weights_sha256": bundle.weights_sha256}
    return registry.add_version(run.log_model(model), run.id, tags)
