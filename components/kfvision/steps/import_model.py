"""Makes an original author's checkpoint a bundle and a version. It moves no alias, since no gate has judged it."""

import hashlib
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save

from kfvision import __version__
from kfvision.errors import InputError, printable
from kfvision.identity import content_id
from kfvision.importing.conversion import Fitted, fit
from kfvision.importing.from_hub import fit_from_hub
from kfvision.importing.pickled import read_tensors
from kfvision.inference.bundle import RECORD, WEIGHTS, Bundle
from kfvision.inference.weights import weights_sha256, write_bundle
from kfvision.models.hub_checkpoint import is_hub_detector
from kfvision.recipe.settings import Overrides
from kfvision.registry.origin import imported_tags
from kfvision.registry.packaging import save_model
from kfvision.registry.promotion import locked_registry
from kfvision.registry.runs import TrainingRun
from kfvision.registry.versions import Registry, Version
from kfvision.steps.register import explaining_full_disks
from kfvision.storage import Store, open_file
from kfvision.storage.records import Damaged
from kfvision.system import user_code
from kfvision.system.text import decode
from kfvision.tasks import load_task, task_from_record
from kfvision.tasks.original import NO_CLASS
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)


def import_model(
    recipe: str, file: str, workspace_uri: str, name: str = "", overrides: Overrides = (), classes: str = ""
) -> dict[str, Any]:
    """Gives the JSON output. `classes` is a file that names the rows of the checkpoint's head."""

    def task_with(keys: Mapping[str, Any]) -> Task:
        if isinstance(overrides, Mapping):
            return load_task(recipe, {**keys, **overrides}, name)
        return load_task(recipe, [*_as_overrides(keys), *overrides], name)

    task_with({})  # a wrong recipe is named before a large file is read
    names = _read_names(classes) if classes else None
    if is_hub_detector(file):
        source, workspace = file, Workspace.create(workspace_uri)
        fitted, sha256 = fit_from_hub(file, task_with, names, workspace.weights())
    else:
        store, key = open_file(file)
        source = printable(store.uri_of(key))
        if not store.exists(key):
            raise InputError(f"{source} is not a file. Download the authors' checkpoint, and give its path.")
        with store.reading(key) as path:
            sha256 = _sha256_of(path, source)
            fitted = fit(read_tensors(path, source), source, task_with, names)
        workspace = Workspace.create(workspace_uri)
    facts = {"original": fitted.title, "source": source, "sha256": sha256, "licence": fitted.licence}
    if fitted.allows_commerce is False:
        log.warning("The licence of %s bars commercial use, also of models that are trained from it.", fitted.title)

    result: dict[str, Any] = {"model": None, "bundle": None}
    if fitted.is_whole:
        bundle = _store_bundle(fitted, facts, workspace)
        model = _register(bundle, fitted.task.recipe.name, workspace)
        result, start = {"model": model, "bundle": bundle.store.uri}, "models:/{name}/{version}".format(**model)
    else:
        folder = workspace.imported(content_id(sha256))
        folder.write(WEIGHTS, save(fitted.tensors))
        start = folder.uri_of(WEIGHTS)
    uses = {
        "allows_commerce": fitted.allows_commerce,
        "classes": list(fitted.classes) if fitted.is_whole else [],
        "start_with": {"model.pretrained": start, **fitted.network_keys},
    }
    return result | {"imported": facts | uses}


def _sha256_of(path: Path, shown_as: str) -> str:
    try:
        with path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{shown_as} cannot be read: {error.strerror}. Check the file.") from error


def _as_overrides(keys: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]


def _read_names(uri: str) -> list[str]:
    store, key = open_file(uri)
    if not store.exists(key):
        raise InputError(f"--classes {uri} does not exist. Give a text file with one class name in each line.")
    names = [line.strip() for line in decode(store.read(key), uri).splitlines() if line.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name != NO_CLASS]:
        raise InputError(f"--classes {uri} names '{repeated[0]}' twice. Give each row a name of its own.")
    return names


def _store_bundle(fitted: Fitted, facts: Mapping[str, Any], workspace: Workspace) -> Bundle:
    record, classes = fitted.task.recipe.model_dump(mode="json"), list(fitted.classes)
    record["model"] |= fitted.task.method(classes).resolve_model()
    recipe = task_from_record(record).recipe
    data_keys = recipe.data.model_dump(mode="json", exclude_defaults=True)  # a training has these in its dataset's id
    import_id = content_id("import", weights_sha256(fitted.tensors), classes, recipe.result_keys(), data_keys)
    store = workspace.imported(import_id)
    if bundle := _whole_bundle(store):
        return bundle
    lineage = {
        "training_id": import_id,  # the registry knows a version by it
        "imported": {**facts, "network_keys": fitted.network_keys},
        "code_sha256": user_code.source_sha256(recipe.import_paths()),
        "kfvision_version": __version__,
    }
    no_keys = np.zeros((0, 32), np.uint8)
    return write_bundle(store, fitted.tensors, record, classes, no_keys, lineage)


def _whole_bundle(store: Store) -> Bundle | None:
    if store.exists(RECORD):
        with suppress(Damaged):
            bundle = Bundle(store)
            bundle.verify()
            return bundle
    return None


def _register(bundle: Bundle, name: str, workspace: Workspace) -> dict[str, Any]:
    with locked_registry(workspace, name) as registry:
        earlier = registry.version_of(bundle.lineage["training_id"])
        with explaining_full_disks(workspace, kept="bundle"):
            version = earlier or _add_version(bundle, registry, workspace)
        with registry.bundle(version):  # which checks the stored files
            return {"name": name, "version": version.number, "reused": earlier is not None}


def _add_version(bundle: Bundle, registry: Registry, workspace: Workspace) -> Version:
    log.info(f"Registering a new version of '{registry.name}'.")
    lineage, recipe = bundle.lineage, bundle.recipe | {"name": registry.name}
    run = TrainingRun(registry.client, workspace, registry.name, lineage["training_id"])
    run.log_recipe(recipe)
    run.log_documents({"recipe.yaml": recipe})
    run.set_status("FINISHED")
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        source = run.log_model(save_model(bundle, None, Path(scratch)))
    tags = {
        "training": lineage["training_id"],
        "imported": lineage["imported"]["sha256"],
        "recipe": f"runs:/{run.id}/recipe.yaml",
        **imported_tags(lineage),
        "weights_sha256": bundle.weights_sha256,
        "version": lineage["kfvision_version"],
    }
    return registry.add_version(source, run.id, tags)
