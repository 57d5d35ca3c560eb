"""What a user does with a cluster from outside it: check it, compile for it, and start runs, now or on a schedule."""

import json
import logging
import os
import shlex
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from kfvision import DEFAULT_WORKSPACE
from kfvision.errors import InputError, KfvisionError, Stopped, Unavailable
from kfvision.gate.policy import HEADLINES, check_floors_are_metrics
from kfvision.launch.kubernetes.api_server import Api
from kfvision.launch.kubernetes.doctor import Diagnosis, be_impatient, diagnose, run_checks
from kfvision.launch.kubernetes.site import Site, default_workspace
from kfvision.launch.spec import count_workers
from kfvision.models.hub_checkpoint import folder_of
from kfvision.recipe.settings import builtin_recipes
from kfvision.registry.client import connect, server_uri
from kfvision.registry.versions import Registry, Version, promote_command
from kfvision.storage import BUCKET_SCHEMES, open_store
from kfvision.storage.retries import retry_deadline
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace
from kfvision_pipelines.kfp_server import RUN_ENDS, Server, about, as_non_root, check_release, pipeline_to_run
from kfvision_pipelines.parameters import escaped
from kfvision_pipelines.schedules import Schedules, describe, five_fields

log = logging.getLogger("kfvision")

_POLL_S = 5
_PATIENCE_S = 600  # with a server that does not answer


class RunRequest(NamedTuple):
    recipe: str
    data: str | None
    workspace: str
    name: str
    overrides: list[str]
    nodes: int = 1
    procs: int = 1


def check_cluster(namespace: str, account: str, workspace: str, data: str, host: str, token: str) -> list[Diagnosis]:
    site: Site | None = None

    def read_chart() -> str:
        nonlocal site
        site = Site.read(Api(namespace, account))
        site.set_environment()
        return f"It is installed in the namespace '{site.api.namespace}'."

    def read_kfp() -> str:
        with Server(host, site.api.namespace if site else namespace, token).connect() as (client, _):
            return check_release(about(client).release)

    checks = [diagnose("chart", read_chart)]
    if host or os.environ.get("KF_PIPELINES_ENDPOINT"):
        checks.append(diagnose("kfp", read_kfp))
    be_impatient()
    workspace = workspace or default_workspace(site)
    if site or workspace:
        with retry_deadline(seconds=2):
            checks += run_checks(site, workspace, data)
    return checks


def compile_for(target: str, image: str, cron: str, data: str, recipe: str, non_root: bool) -> list[dict[str, Any]]:
    """The pipeline's YAML documents, for Kubeflow or for plain Argo."""
    if target not in ("kfp", "argo"):
        raise InputError(f"--target is '{target}'. Give kfp or argo.")
    if target == "kfp" and (cron or data or recipe):
        raise InputError("--cron, --data and --recipe are for the CronWorkflow. Add --target argo, or leave them out.")
    cron = cron and five_fields(cron)
    if cron and not data:
        raise InputError("--cron needs the data to train on. Give --data s3://BUCKET/FOLDER.")
    from kfvision_pipelines import argo
    from kfvision_pipelines.components import IMAGE
    from kfvision_pipelines.pipeline import compile_pipeline

    compiled = compile_pipeline(image or IMAGE)
    if target == "kfp":
        return [compiled.pipelineSpec, as_non_root(compiled.platformSpec) if non_root else compiled.platformSpec]
    parameters = {"data": data} | ({"recipe": recipe} if recipe else {})
    return [argo.workflow_template(compiled), argo.cron_workflow(cron, escaped(parameters))]


def submit(
    request: RunRequest, server: Server, experiment: str, image: str, wait: bool, asks_verdict: bool = False
) -> tuple[dict[str, Any], str]:
    if asks_verdict and not server_uri():
        raise InputError("--require-promotion reads the verdict from MLflow. Set MLFLOW_TRACKING_URI to the cluster's.")
    address = server.address()
    name, parameters = _checked_parameters(request)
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


def create_schedule(
    request: RunRequest, cron: str, server: Server, experiment: str, image: str
) -> list[dict[str, Any]]:
    cron = five_fields(cron)
    server.address()  # a missing --host is named before the recipe's slow checks
    name, parameters = _checked_parameters(request)
    with server.connect() as (client, namespace), pipeline_to_run(client, namespace, image) as pipeline:
        return [describe(Schedules(client, namespace).set(name, cron, parameters, pipeline, experiment))]


def list_schedules(server: Server) -> list[dict[str, Any]]:
    with server.connect() as connection:
        return [describe(one) for one in Schedules(*connection).all()]


def switch_schedule(name: str, server: Server, enabled: bool) -> list[dict[str, Any]]:
    with server.connect() as (client, namespace):
        schedules = Schedules(client, namespace)
        switch = client.enable_recurring_run if enabled else client.disable_recurring_run
        switch(schedules.existing(name)[-1].recurring_run_id)
        return [describe(one) for one in schedules.named(name)]


def delete_schedule(name: str, server: Server) -> None:
    with server.connect() as connection:
        schedules = Schedules(*connection)
        if schedules.delete(schedules.existing(name)):
            raise KfvisionError(
                f"The schedule '{name}' is only paused: this KFP would end its run with it. Delete it after that run."
            )


def _checked_parameters(request: RunRequest) -> tuple[str, dict[str, Any]]:
    """The model's name, and the pipeline's parameters."""
    from kfvision.launch.preflight import check_parts
    from kfvision.pipeline import check_data_is_not_empty

    check_data_is_not_empty(request.data)
    task = load_task(request.recipe, request.overrides, request.name)
    count_workers(task, request.nodes, request.procs)
    parameters = _parameters(request, task)
    check_floors_are_metrics(task)
    if task.is_pinned:  # else the run's first step looks the model up, with the cluster's workspace
        check_parts(task)
    return task.recipe.name, parameters


def _parameters(request: RunRequest, task: Task) -> dict[str, Any]:
    if not request.data and not task.recipe.data.example:
        raise InputError("No data is given, and this recipe brings none. Name it: --data s3://BUCKET/FOLDER")
    pretrained = task.recipe.model.pretrained
    weights = pretrained if isinstance(pretrained, str) and pretrained.endswith(".safetensors") else ""
    places = {"--data": request.data, "--workspace": request.workspace, "model.pretrained": weights}
    for option, uri in (places | {"model.name": folder_of(task.recipe.model.name)}).items():
        if uri and not uri.startswith((*BUCKET_SCHEMES, "/")):
            raise InputError(f"{option} is '{uri}', which pods cannot read. Give s3://…, or a path on a chart's claim.")
    is_in_reach = request.recipe in builtin_recipes() or request.recipe.startswith(BUCKET_SCHEMES)
    # A file on this machine travels as its text.
    own_text = json.dumps(task.recipe.model_dump(mode="json", exclude_defaults=True), ensure_ascii=False)
    return {
        "data": request.data or "",
        "recipe": request.recipe if is_in_reach else own_text,
        "workspace": request.workspace,
        "name": request.name,
        "overrides": shlex.join(request.overrides) if is_in_reach else "",
        "nodes": request.nodes,
        "gpus_per_node": request.procs,
    }


def _version_of_run(name: str, run_id: str) -> tuple[Version, bool]:
    """With whether it is the champion."""
    with connect(Workspace(open_store(DEFAULT_WORKSPACE))) as client:
        registry = Registry(client, name)
        if not (versions := registry.tagged("run", run_id) or registry.tagged("last_run", run_id)):
            remedy = "Check that MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI are as on its cluster."
            raise KfvisionError(f"MLflow has no version from the run {run_id}. {remedy}")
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
