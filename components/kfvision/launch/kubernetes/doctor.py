"""Checks what a run will need, and gives the remedy for each failure."""

import os
import uuid
from collections.abc import Callable
from typing import NamedTuple

from kfvision.errors import InputError, KfvisionError
from kfvision.launch.kubernetes.api_server import EVENTS, LOCAL_QUEUES, NETWORK_POLICIES, PODS
from kfvision.launch.kubernetes.manifests import JobRequest, choose_kind, operator_of
from kfvision.launch.kubernetes.site import Site
from kfvision.registry.artifacts import check_artifacts, folder_of
from kfvision.registry.client import connect, outside_uri, registry_apart, shown, tracking_uri
from kfvision.registry.database import sqlite_file
from kfvision.storage import Store, open_store
from kfvision.workspace import Workspace

_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


class Diagnosis(NamedTuple):
    name: str
    ok: bool
    message: str


def diagnose(name: str, check: Callable[[], str]) -> Diagnosis:
    try:
        return Diagnosis(name, True, check())
    except KfvisionError as error:
        return Diagnosis(name, False, str(error))


def be_impatient() -> None:
    """For a process that does nothing but check. MLflow takes these settings only from the environment."""
    os.environ.update(_IMPATIENT)


def run_checks(
    site: Site | None,
    workspace: str,
    data: str,
    nodes: int = 1,
    gpus_per_node: int = 1,
    name: str = "",
    grace_s: float = 0,
) -> list[Diagnosis]:
    """With a model's name, its experiment is checked; without, the one that a new model would get."""
    checks = [diagnose("job", lambda: check_job(site, nodes, gpus_per_node, grace_s))] if site else []
    checks.append(diagnose("workspace", lambda: _workspace(site, workspace)))
    if data:
        checks.append(diagnose("data", lambda: _data(site, data)))
    return [*checks, diagnose("mlflow", lambda: _mlflow(site, workspace, name))]


def check_job(site: Site, nodes: int, gpus_per_node: int, grace_s: float) -> str:
    kind = choose_kind(site, JobRequest("check", nodes, gpus_per_node, grace_s, site.image, site.owner))
    rights = [(verb, kind.resource, "") for verb in ("get", "list", "delete")]
    rights += [("list", PODS, ""), ("get", PODS, "log"), ("list", EVENTS, "")]
    if site.settings.network_policy:
        rights.append(("create", NETWORK_POLICIES, ""))
    lacking = [right for right in rights if not site.api.allows(*right)]
    if lacking:
        listed = ", ".join(f"{verb} {resource.plural}/{part}".rstrip("/") for verb, resource, part in lacking)
        raise InputError(f"This account may not {listed}. Add it to the chart's rbac.serviceAccounts.")
    queue = site.settings.queue
    if queue and not any(site.api.get(version, queue) for version in LOCAL_QUEUES):
        raise InputError(f"There is no LocalQueue '{queue}', so the job would never start. Check training.queue.")
    return f"A {kind.name} can be created, watched and deleted, with {operator_of(site.api, kind)}."


def _workspace(site: Site | None, uri: str) -> str:
    if not uri:
        raise InputError("There is no workspace. Set the chart's workspace, or give one, such as s3://BUCKET/kfvision.")
    store, content = check_shared(site, uri).child(".check"), uuid.uuid4().hex
    store.write(content, content.encode())
    try:
        is_listed = any(entry.key == content for entry in store.walk())
        if not is_listed or store.read(content) != content.encode():
            raise KfvisionError(f"{uri} does not give back what was just written to it. Use another server.")
    finally:
        store.delete(content)
    return f"{uri} can be written, listed and read."


def _data(site: Site | None, uri: str) -> str:
    store = check_shared(site, uri)
    if not store.is_folder() and not store.parent().exists(store.name):
        raise InputError(f"The data {uri} does not exist. Give a folder, an archive or a label file.")
    return f"{uri} can be listed."


def _mlflow(site: Site | None, workspace_uri: str, name: str) -> str:
    workspace = Workspace(open_store(workspace_uri or "."))
    uri, state = tracking_uri(workspace), "There is no server, so runs go into SQLite in the workspace."
    if outside_uri(workspace):
        if file := sqlite_file(uri):
            check_shared(site, str(file))
        with connect(workspace) as client:
            client.search_registered_models(max_results=1)  # /health also answers hosts that the server refuses
        state = f"{shown(uri)} answers."
    root = check_artifacts(workspace, name)
    if registry := registry_apart():
        if file := sqlite_file(registry):
            check_shared(site, str(file))
        state += f" The registry at {shown(registry)} answers."
    folder = folder_of(root)
    if folder and sqlite_file(uri):
        check_shared(site, str(folder))
    place = "the server's own store" if root.startswith("mlflow-artifacts:") else shown(folder or root)
    return f"{state} Models can be stored in {place}."


def check_shared(site: Site | None, uri: str) -> Store:
    """A step's own disk goes with its pod."""
    store = open_store(uri)
    if site and store.is_local:
        mounts = site.settings.pod_template["spec"]["containers"][0].get("volumeMounts", ())
        own = {volume["name"] for volume in site.settings.pod_template["spec"]["volumes"] if "emptyDir" in volume}
        shared = [mount["mountPath"].rstrip("/") for mount in mounts if mount["name"] not in own]
        if not any(f"{store.uri}/".startswith(f"{path}/") for path in shared):
            raise InputError(f"{uri} is on no volume that the pods share. Give s3://…, or add to the chart's claims.")
    return store
