"""`submit`."""

import json
import logging
import shlex
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from kfvision.errors import InputError, KfvisionError, Stopped, Unavailable
from kfvision.gate.limits import check_floors_are_metrics
from kfvision.gate.policy import HEADLINES
from kfvision.recipe.layers import builtin_recipes
from kfvision.registry.client import connect, server_uri
from kfvision.registry.versions import Registry, Version, promote_command
from kfvision.storage import BUCKET_SCHEMES, open_store
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace
from kfvision_pipelines.cli import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.request import Request
from kfvision_pipelines.kfp_server import RUN_ENDS, Server, about, pipeline_to_run
from kfvision_pipelines.parameters import escaped

log = logging.getLogger("kfvision")

_POLL_S = 5
_PATIENCE_S = 600  # with a server that does not answer


def submit(
    request: Request, server: Server, experiment: str, image: str, wait: bool, asks_verdict: bool = False
) -> tuple[dict[str, Any], str]:
    if asks_verdict and not server_uri():
        raise InputError("--require-promotion reads the verdict from MLflow. Set MLFLOW_TRACKING_URI to the cluster's.")
    address = server.address()
    name, parameters = checked_parameters(request)
    title = f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
    with server.connect() as (client, namespace), pipeline_to_run(client, namespace, image) as pipeline:
        experiment_id = client.create_experiment(experiment, namespace=namespace).experiment_id
        run_id = client.run_pipeline(experiment_id, title, params=escaped(parameters), **pipeline).run_id
        has_pages = about(client).has_pages
    url = f"{address}/#/runs/details/{run_id}" if has_pages else f"{address}/apis/v2beta1/runs/{run_id}"
    shown = url if has_pages else f"'{title}' in the Kubeflow UI, with the id {run_id}"
    state, wait = "PENDING", wait or asks_verdict
    if wait:
        log.info(f"Submitted the run {shown}")
        state = _wait(server, run_id, shown)
    result: dict[str, Any] = {"run": {"id": run_id, "url": url, "state": state}}
    if not asks_verdict:
        return result, f"{'Succeeded' if wait else 'Submitted'}: {shown}"
    version, promoted = _version_of_run(name, run_id)
    text = f"{'Promoted' if promoted else 'Not promoted'}: {shown}"
    if not promoted and version.tags.get("gate.outcome") == "held":
        command = promote_command(name, version.number)
        text += f"\n{HEADLINES['held']} {version.tags['gate.reason']}\nTo make it the champion: {command}"
    return result | {"gate": {"promoted": promoted}}, text


def checked_parameters(request: Request) -> tuple[str, dict[str, Any]]:
    """The model's name, and the pipeline's parameters."""
    from kfvision.training.preflight import check_parts

    task = request.checked_task()
    parameters = _parameters(request, task)
    check_floors_are_metrics(task)
    check_parts(task)
    return task.recipe.name, parameters


def _parameters(request: Request, task: Task) -> dict[str, Any]:
    if not request.data and not task.recipe.data.example:
        raise InputError("No data is given, and this recipe brings none. Name it: --data s3://BUCKET/FOLDER")
    pretrained = task.recipe.model.pretrained
    weights = pretrained if isinstance(pretrained, str) and pretrained.endswith(".safetensors") else ""
    for option, uri in (("--data", request.data), ("--workspace", request.workspace), ("model.pretrained", weights)):
        if uri and not uri.startswith((*BUCKET_SCHEMES, "/")):
            raise InputError(f"{option} is '{uri}', which pods cannot read. Give s3://…, or a path on a chart's claim.")
    is_in_reach = request.recipe in builtin_recipes() or request.recipe.startswith(BUCKET_SCHEMES)
    overrides = [*request.overrides, *request.same_attempt(task)]
    # A file on this machine travels as its text.
    own_text = json.dumps(task.recipe.model_dump(mode="json", exclude_defaults=True), ensure_ascii=False)
    return {
        "data": request.data or "",
        "recipe": request.recipe if is_in_reach else own_text,
        "workspace": request.workspace,
        "name": request.name,
        "overrides": shlex.join(overrides) if is_in_reach else "",
        "nodes": request.nodes,
        "gpus_per_node": request.procs,
    }


def _version_of_run(name: str, run_id: str) -> tuple[Version, bool]:
    """With whether it is the champion."""
    with connect(Workspace(open_store(DEFAULT_WORKSPACE))) as client:
        registry = Registry(client, name)
        if not (versions := registry.tagged("run", run_id) or registry.tagged("last_run", run_id)):
            raise KfvisionError(f"MLflow has no version from the run {run_id}. Check that MLFLOW_TRACKING_URI is its.")
        champion = registry.champion()
    return versions[0], champion is not None and champion.number == versions[0].number


def _wait(server: Server, run_id: str, shown: str) -> str:
    state, heard_at = "", time.monotonic()
    try:
        while state not in RUN_ENDS:
            time.sleep(_POLL_S if state else 0.5)
            try:
                with server.connect() as (client, _):
                    run = client.get_run(run_id)
            except Unavailable:
                if time.monotonic() - heard_at > _PATIENCE_S:
                    raise
                continue
            if (now := run.state or "PENDING") != state:
                log.info(f"The run is {now}.")
            state, heard_at = now, time.monotonic()
    except Stopped as stop:
        stop.args = (f"Stopped waiting. The run goes on: {shown}",)
        raise
    if state != "SUCCEEDED":
        details = (run.run_details and run.run_details.task_details) or ()
        steps = _failed_steps(details)
        raise KfvisionError(f"The run ended as {state}{steps and f', in: {steps}'}. The steps' logs say why: {shown}")
    return state


def _failed_steps(nodes: Iterable[Any]) -> str:
    """KFP lists all of Argo's nodes: groups, tries such as `train(0)`, and each step's driver and executor."""
    from kfvision_pipelines.components import COMPONENTS

    failed = {node.display_name.removesuffix("-driver") for node in nodes if node.state == "FAILED"}
    return ", ".join(step for step in COMPONENTS if step in failed)
