"""What runs in a component's process: one function for each component, with that component's inputs and outputs.

Users copy the components' YAML, whose source calls these functions by name and with keywords. So a name here never
changes, and a new argument has a default.

The steps are imported inside the functions. Each pod then loads only its own step's libraries, and only once the
chart's settings, which some of them read when they are imported, are in the environment.
"""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kfvision.errors import InputError, KfvisionError, Stopped, printable, stop_on_signals, without_secrets
from kfvision.launch.kubernetes.api_server import Api, is_in_pod
from kfvision.launch.kubernetes.site import Site, default_workspace
from kfvision.launch.kubernetes.workflows import is_watched
from kfvision.recipe.settings import split_overrides
from kfvision.system import webhook
from kfvision.system.machine import tune_garbage_collector
from kfvision_pipelines.parameters import as_parameter, as_typed, from_parameter

if TYPE_CHECKING:
    from kfp import dsl

    from kfvision.steps import StepResult
    from kfvision.tasks.protocol import Task

_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_BYTES = 3000  # of the 4,096 that the kubelet keeps
_COUNTS = "predicted", "reused", "failed"
_OF_DRIFT = "drifted", "p_value", "samples"
_PLUGIN_CONFIG = "KFP_MLFLOW_CONFIG"  # in every step's pod, where KFP's MLflow plugin is on
_PLUGIN_LOGINS = {
    "bearer": ["MLFLOW_TRACKING_TOKEN"],
    "basic-auth": ["MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"],
}


def snapshot(
    *, data: str, recipe: str, workspace: str, name: str, overrides: str, max_parts: int, nodes: int, gpus_per_node: int
) -> tuple[str, str, list[str]]:
    with step() as site:
        from kfvision.steps.check import check_site
        from kfvision.steps.snapshot import snapshot

        if site:
            data, recipe, workspace, overrides = as_typed(
                site.workflow(), data=data, recipe=recipe, workspace=workspace, overrides=overrides
            )
            data, workspace = data.strip(), workspace.strip()  # a form keeps pasted spaces
        task = _task_of(recipe, overrides, name)
        data, workspace = from_parameter(data), workspace_of(workspace, site)
        if site:
            check_site(site, task, data, workspace, int(nodes), int(gpus_per_node))
            max_parts, per_part = int(max_parts) or site.settings.max_parts, site.settings.files_per_part
            # KFP's UI shows a loop of no parts as running for ever.
            result = snapshot(task, data, workspace, max_parts, files_per_part=per_part, min_parts=1)
        else:
            result = snapshot(task, data, workspace, int(max_parts))
        return as_parameter(result.uri), as_parameter(result.recipe_uri), [as_parameter(one) for one in result.parts]


def prepare(*, part: str) -> None:
    with step():
        from kfvision.steps.prepare import prepare

        prepare(from_parameter(part))


def commit(*, snapshot: str) -> str:
    with step():
        from kfvision.steps.commit import commit

        return _hand_on(commit(from_parameter(snapshot)))


def commit_and_show(*, snapshot: str, preview: "dsl.HTML") -> str:
    with step():
        from kfvision.steps.commit import commit

        result = commit(from_parameter(snapshot))
        _show_page(result.summary["preview"], preview)
        return _hand_on(result)


def train(*, recipe: str, dataset: str, nodes: int, gpus_per_node: int) -> str:
    with step() as site:
        from kfvision.steps.train import train

        return _hand_on(train(_task_of(recipe), from_parameter(dataset), int(nodes), int(gpus_per_node), site))


def place(*, model: str, dataset: str, gpus_per_node: int) -> tuple[Any, ...]:
    with step() as site:
        if not site:
            return "", "", {}, {}
        from kfvision.steps.place import place

        return tuple(place(site, from_parameter(model), from_parameter(dataset), int(gpus_per_node)))


def evaluate(*, model: str, dataset: str, recipe: str) -> str:
    with step():
        from kfvision.steps.evaluate import evaluate

        gates_recipe = _task_of(recipe).recipe if recipe else None
        return _hand_on(evaluate(from_parameter(model), from_parameter(dataset), gates_recipe))


def gate(*, recipe: str, model: str, dataset: str, scores: str) -> str:
    with step():
        from kfvision.steps.gate import gate

        model, dataset, scores = from_parameter(model), from_parameter(dataset), from_parameter(scores)
        return _hand_on(gate(_task_of(recipe).recipe, model, dataset, scores))


def register(
    *,
    verdict: str,
    snapshot: str,
    metrics: "dsl.Metrics",
    confusion_matrix: "dsl.ClassificationMetrics",
    report: "dsl.HTML",
) -> str:
    with step() as site:
        from kfvision.steps.register import register

        verdict = from_parameter(verdict)
        result = register(verdict, from_parameter(snapshot), site.run_id if site else "")
        _show_in_ui(verdict, result, metrics, confusion_matrix, report)
        return _hand_on(result)


def deploy(*, model: str, recipe: str, dataset: str) -> str:
    with step() as site:
        if recipe and _task_of(recipe).recipe.deploy.target == "none":
            sys.stderr.write("Nothing is deployed, since deploy.target is not kserve.\n")
            return ""
        from kfvision.steps.deploy import deploy, deploy_after_run
        from kfvision.storage import open_store
        from kfvision.workspace import Workspace

        model, dataset = _addresses(model, dataset)
        workspace = Workspace.holding(open_store(dataset)).store.uri if dataset else ""
        act = deploy_after_run if model.startswith("models:/") else deploy
        return _hand_on(act(site or Site.read(Api()), model, workspace))


def cleanup() -> None:
    with step() as site:
        if site:
            from kfvision.steps.cleanup import cleanup

            cleanup(site)


def sync(*, source: str, target: str, delete: bool, include: str, exclude: str) -> str:
    with step():
        from kfvision.steps.sync import sync

        return _hand_on(sync(from_parameter(source.strip()), from_parameter(target.strip()), delete, include, exclude))


def plan_prediction(
    *,
    model: str,
    data: str,
    output: str,
    if_exists: str,
    workspace: str,
    overrides: str,
    boxes: str,
    detector: str,
    drift_level: float,
    parts: int,
    gpus_per_part: int,
) -> tuple[str, str, list[str]]:
    with step() as site:
        from kfvision.steps.predict_plan import plan_prediction

        run = site.workflow() if site else None
        model, data, output, boxes, detector = _addresses(
            *as_typed(run, model=model, data=data, output=output, boxes=boxes, detector=detector)
        )
        workspace, overrides = as_typed(run, workspace=workspace, overrides=overrides)
        plan = plan_prediction(
            model,
            data,
            output,
            workspace_of(workspace.strip(), site),
            split_overrides(overrides),
            boxes,
            detector,
            if_exists.strip(),
            drift_level,
            int(parts),
            int(gpus_per_part),
            site,
        )
        uris = plan.part_uris(least=1 if site else 0)  # KFP's UI shows a loop of no parts as running for ever
        return as_parameter(plan.store.uri), as_parameter(plan.model), [as_parameter(one) for one in uris]


def place_part(*, part: str) -> tuple[Any, ...]:
    with step() as site:
        if not site:
            return "", "", {}, {}
        from kfvision.steps.place import placement
        from kfvision.steps.predict_plan import Plan

        return tuple(placement(site, Plan.open_part(from_parameter(part))[0].wants_gpu))


def predict_part(*, part: str) -> None:
    with step():
        from kfvision.steps.follow_plan import predict_part
        from kfvision.steps.predict_plan import Plan

        predict_part(*Plan.open_part(from_parameter(part)))


def write_predictions(*, plan: str, counts: "dsl.Metrics") -> str:
    with step():
        from kfvision.steps.follow_plan import write_table
        from kfvision.steps.predict_plan import Plan

        result = write_table(Plan.open(from_parameter(plan)))
        _show_numbers(result.summary["batch"], _COUNTS, counts)
        return _hand_on(result)


def check_drift(*, plan: str, metrics: "dsl.Metrics", page: "dsl.HTML") -> None:
    with step() as site:
        from kfvision.steps.follow_plan import check_drift
        from kfvision.steps.predict_plan import Plan

        result = check_drift(Plan.open(from_parameter(plan)), site.run_id if site else "")
        if found := result.summary["drift"]:
            _show_numbers(found, _OF_DRIFT, metrics)
        _show_page(result.uri, page)
        _hand_on(result)


def predict(
    *,
    model: str,
    data: str,
    output: str,
    counts: "dsl.Metrics",
    if_exists: str,
    workspace: str,
    overrides: str,
    boxes: str,
    detector: str,
) -> str:
    with step() as site:
        from kfvision.launch.kubernetes.doctor import check_shared
        from kfvision.steps.predict import predict
        from kfvision.steps.predict_plan import dated, table_address

        model, data, output, boxes, detector = _addresses(model, data, output, boxes, detector)
        now = datetime.now(UTC)
        data, output = dated(data, now), table_address(output, if_exists.strip(), now)
        check_shared(site, output)
        made = predict(model, data, output, workspace_of(workspace, site), split_overrides(overrides), boxes, detector)
        _show_numbers(made.summary["batch"], _COUNTS, counts)
        return _hand_on(made)


def drift(
    *,
    model: str,
    data: str,
    metrics: "dsl.Metrics",
    page: "dsl.HTML",
    result: "dsl.Artifact",
    level: float,
    workspace: str,
    overrides: str,
) -> bool:
    with step() as site:
        from kfvision.steps.drift import drift
        from kfvision.steps.predict_plan import dated

        model, data = _addresses(model, data)
        data, run_id = dated(data, datetime.now(UTC)), site.run_id if site else ""
        made = drift(model, data, workspace_of(workspace, site), split_overrides(overrides), level, run_id)
        _show_numbers(made.summary["drift"], _OF_DRIFT, metrics)
        _show_page(made.uri, page)
        _hand_on(made, result)
        return bool(made.summary["drift"]["drifted"])


def review(
    *, model: str, data: str, page: "dsl.HTML", result: "dsl.Artifact", count: int, workspace: str, overrides: str
) -> None:
    with step() as site:
        from kfvision.steps.review import review

        model, data = _addresses(model, data)
        made = review(model, data, workspace_of(workspace, site), split_overrides(overrides), int(count) or None)
        _show_page(made.uri, page)
        _hand_on(made, result)


def suggest(
    *,
    model: str,
    data: str,
    count: int,
    output: str,
    page: "dsl.HTML",
    result: "dsl.Artifact",
    url: str,
    workspace: str,
    overrides: str,
    boxes: str,
    detector: str,
) -> str:
    with step() as site:
        from kfvision.launch.kubernetes.doctor import check_shared
        from kfvision.steps.predict_plan import dated
        from kfvision.steps.suggest import suggest

        model, data, output, boxes, detector = _addresses(model, data, output, boxes, detector)
        now = datetime.now(UTC)
        data, output = dated(data, now), dated(output, now)
        check_shared(site, output)
        workspace, keys = workspace_of(workspace, site), split_overrides(overrides)
        made = suggest(model, data, int(count), output, workspace, keys, boxes, detector, url.strip())
        _show_page(made.summary["round"]["page"], page)
        return _hand_on(made, result)


def models(*, result: "dsl.Artifact", name: str, workspace: str) -> None:
    with step() as site:
        from kfvision.steps.versions import models

        _hand_on(models(name.strip(), workspace_of(workspace, site)), result)


def compare(*, first: str, second: str, result: "dsl.Artifact", data: str, workspace: str, overrides: str) -> str:
    with step() as site:
        from kfvision.steps.versions import compare

        first, second, data = _addresses(first, second, data)
        made = compare(first, second, workspace_of(workspace, site), data or None, split_overrides(overrides))
        _hand_on(made, result)
        return str(made.summary["comparison"]["outcome"])


@contextmanager
def step() -> Iterator[Site | None]:
    """In a pod, take on the chart's settings. Anywhere, end an explained failure with its message alone."""
    tune_garbage_collector()
    site = None
    try:
        with stop_on_signals():
            site = _set_up_pod() if is_in_pod() else None
            yield site
    except (Exception, Stopped) as error:
        if not isinstance(error, Stopped):
            _tell_of(str(error) if isinstance(error, KfvisionError) else f"{type(error).__name__}. See its log.", site)
        if not isinstance(error, KfvisionError | Stopped):
            raise
        sys.stderr.write(f"error: {printable(str(error))}\n")
        raise SystemExit(error.exit_status) from None


def workspace_of(parameter: str, site: Site | None) -> str:
    workspace = from_parameter(parameter) or default_workspace(site)
    if not workspace:
        default = "the chart sets none" if site else "KFVISION_WORKSPACE is not set"
        raise InputError(
            f"workspace is empty, and {default}. Give s3://BUCKET/FOLDER or a folder that all steps share."
        )
    return workspace


def take_on_environment(site: Site) -> None:
    """Set the chart's variables, in place of those of KFP's MLflow plugin.

    The plugin keeps runs of its own, on a server of its own choice, and must not steer ours. Only the variables that it
    has set are dropped, so what the image or a PodDefault sets still holds. KFP's launcher is another process, and
    keeps them all.
    """
    try:
        config = dict(json.loads(os.environ.pop(_PLUGIN_CONFIG, "") or "{}"))
    except (TypeError, ValueError):
        raise KfvisionError(f"{_PLUGIN_CONFIG} is no JSON object. Only KFP's MLflow plugin may set it.") from None
    # The plugin sets a login for the launcher, whatever `injectUserEnvVars` says.
    names = list(_PLUGIN_LOGINS.get(config.get("authType", ""), []))
    if config.get("injectUserEnvVars"):
        names += ["MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACKING_URI"]
        if config.get("workspacesEnabled"):
            names.append("MLFLOW_WORKSPACE")
        if config.get("authType") == "kubernetes":
            names.append("MLFLOW_TRACKING_AUTH")
    for name in names:
        os.environ.pop(name, None)
    site.set_environment()


def _set_up_pod() -> Site:
    logging.getLogger().setLevel(logging.WARNING)  # KFP's executor turns on every library's chatter
    for handler in logging.getLogger("kfvision").handlers:
        handler.setFormatter(logging.Formatter(_LOG_FORMAT))
    site = Site.read(Api())
    take_on_environment(site)
    site.keep_to_requests()
    return site


def _tell_of(cause: str, site: Site | None) -> None:
    """Argo copies a container's last words into the Workflow, where the watchdog finds them if the run fails."""
    if is_in_pod():
        with suppress(OSError):
            _TERMINATION_LOG.write_bytes(f"error: {without_secrets(printable(cause))}".encode()[:_TERMINATION_BYTES])
    workflow = site.workflow() if site else None
    if not (workflow and is_watched(workflow)):
        webhook.notify("failed", f"A step failed: {cause}", run=site.run_id if site else "")


def _task_of(recipe: str, overrides: str = "", name: str = "") -> "Task":
    from kfvision.tasks import load_task

    return load_task(from_parameter(recipe), split_overrides(overrides), name.strip())


def _addresses(*parameters: str) -> list[str]:
    return [from_parameter(one.strip()) for one in parameters]  # a form keeps pasted spaces


def _hand_on(result: "StepResult", artifact: "dsl.Artifact | None" = None) -> str:
    """Report the step's summary, and give its output. A summary may be too long for a parameter, but not for a file."""
    text = json.dumps(result.summary) + "\n"
    sys.stderr.write(text)
    if artifact:
        Path(artifact.path).write_text(text)
    return as_parameter(result.uri)


def _show_in_ui(
    verdict_uri: str,
    result: "StepResult",
    metrics: "dsl.Metrics",
    matrix: "dsl.ClassificationMetrics",
    report: "dsl.HTML",
) -> None:
    """Fill in the artifacts that the Kubeflow UI shows of a run."""
    from kfvision.gate.verdict import read_verdict
    from kfvision.inference.bundle import Bundle
    from kfvision.inference.scoring import figures_of, read_scores
    from kfvision.reports.page import confusion_matrix
    from kfvision.storage import open_store
    from kfvision.tasks.protocol import finite_figures, is_telling

    candidate = read_verdict(verdict_uri)[0]
    bundle, scores = Bundle(open_store(candidate.bundle_uri)), read_scores(open_store(candidate.scores_uri)).unseen
    outcome = {"version": result.summary["model"]["version"], "promoted": result.summary["gate"]["promoted"]}
    figures = figures_of(bundle.task, scores)["metrics"]
    shown = {name: value for name, value in figures.items() if is_telling(name, len(bundle.classes))}
    for name, value in finite_figures(shown | outcome).items():
        metrics.log_metric(name, value)
    if pairs := bundle.task.confusions(scores):
        matrix.log_confusion_matrix(*confusion_matrix(pairs))
    _show_page(result.summary["report"], report)


def _show_numbers(summary: Mapping[str, Any], names: Sequence[str], metrics: "dsl.Metrics") -> None:
    for name in names:
        metrics.log_metric(name, float(summary[name]))


def _show_page(uri: str, artifact: "dsl.HTML") -> None:
    from kfvision.storage import open_file

    store, key = open_file(uri)
    Path(artifact.path).write_bytes(store.read(key))
