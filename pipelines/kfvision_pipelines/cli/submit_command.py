"""`submit`."""

import json
import shlex
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kfvision import progress
from kfvision.errors import InputError, KfvisionError, Stopped, Unavailable
from kfvision.recipe.layers import builtin_recipes
from kfvision.storage import BUCKET_SCHEMES
from kfvision.tasks.protocol import Task
from kfvision_pipelines.cli.pipeline_commands import Request
from kfvision_pipelines.kfp_server import PIPELINE, Server

_POLL_S = 5
_PATIENCE_S = 600  # with a server that does not answer
_ENDS = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


def submit(request: Request, server: Server, experiment: str, image: str, wait: bool) -> tuple[dict[str, Any], str]:
    from kfvision.training.preflight import check_parts

    address, task = server.address, request.checked_task()
    parameters = _parameters(request, task)
    check_parts(task)
    title = f"{task.recipe.name} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
    with server.connect() as (client, namespace), tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        pipeline = _compiled(image, Path(scratch)) if image else _uploaded(client, namespace)
        experiment_id = client.create_experiment(experiment, namespace=namespace).experiment_id
        run_id = client.run_pipeline(experiment_id, title, params=parameters, **pipeline).run_id
    url = f"{address}/#/runs/details/{run_id}"
    state = "PENDING"
    if wait:
        progress.note(f"Submitted the run {url}")
        state = _wait(server, run_id, url)
    return {"run": {"id": run_id, "url": url, "state": state}}, f"{'Succeeded' if wait else 'Submitted'}: {url}"


def _parameters(request: Request, task: Task) -> dict[str, Any]:
    if not request.data and not task.recipe.data.example:
        raise InputError("No data is given, and this recipe brings none. Name it: --data s3://BUCKET/FOLDER")
    pretrained = task.recipe.model.pretrained
    weights = pretrained if isinstance(pretrained, str) and pretrained.endswith(".safetensors") else ""
    for option, uri in (("--data", request.data), ("--workspace", request.workspace), ("model.pretrained", weights)):
        if uri and not uri.startswith((*BUCKET_SCHEMES, "/")):
            raise InputError(f"{option} is '{uri}', which pods cannot read. Give s3://…, or a path on a chart's claim.")
    is_in_reach = request.recipe in builtin_recipes() or request.recipe.startswith(BUCKET_SCHEMES)
    overrides = [*request.overrides, *([f"train.attempt={task.recipe.train.attempt}"] if request.fresh else [])]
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


def _compiled(image: str, scratch: Path) -> dict[str, str]:
    from kfvision_pipelines.compiling import as_yaml, compile_pipeline

    (scratch / "pipeline.yaml").write_text(as_yaml(*compile_pipeline(image)))
    return {"pipeline_package_path": str(scratch / "pipeline.yaml")}


def _uploaded(client: Any, namespace: str | None) -> dict[str, str]:
    """The chart's, which knows the site's image and volumes."""
    pipeline_id = client.get_pipeline_id(PIPELINE, namespace)
    listed = pipeline_id and client.list_pipeline_versions(pipeline_id, page_size=1, sort_by="created_at desc")
    if not listed or not listed.pipeline_versions:
        raise InputError(f"The server has no pipeline '{PIPELINE}'. Install the chart, or give --image to send one.")
    return {"pipeline_id": pipeline_id, "version_id": listed.pipeline_versions[0].pipeline_version_id}


def _wait(server: Server, run_id: str, url: str) -> str:
    state, heard_at = "", time.monotonic()
    try:
        while state not in _ENDS:
            time.sleep(_POLL_S if state else 0.5)
            try:
                with server.connect() as (client, _):
                    run = client.get_run(run_id)
            except Unavailable:
                if time.monotonic() - heard_at > _PATIENCE_S:
                    raise
                continue
            if (now := run.state or "PENDING") != state:
                progress.note(f"The run is {now}.")
            state, heard_at = now, time.monotonic()
    except Stopped as stop:
        stop.args = (f"Stopped waiting. The run goes on: {url}",)
        raise
    if state != "SUCCEEDED":
        details = (run.run_details and run.run_details.task_details) or ()
        steps = ", ".join(sorted({task.display_name for task in details if task.state == "FAILED"}))
        raise KfvisionError(f"The run ended as {state}{steps and f', in: {steps}'}. The steps' logs say why: {url}")
    return state
