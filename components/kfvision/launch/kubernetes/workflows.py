"""Reads the Argo Workflow of a run, whether KFP made it or not."""

import base64
import gzip
import json
import re
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from kfvision.launch.kubernetes.api_server import Object

PIPELINE, PREDICT_PIPELINE = "kfvision", "kfvision-predict"  # in KFP, and as Argo's templates
COMPLETED_LABEL = "workflows.argoproj.io/completed"
NOTICE_LABEL = "kfvision.io/notice"  # "due" while the watchdog owes the webhook a word if the run fails, then "settled"

_RUN_ID_LABEL = "pipeline/runid"
# KFP's nodes end in `.train-driver` or `.train.executor`, and a retry adds its number.
_STEP_IN_NODE_NAME = re.compile(r"([\w-]+?)(-driver)?(\(\d+\))?(\.executor(\(\d+\))?)?$")
_STEP_IN_LOOP = {PIPELINE: "prepare", PREDICT_PIPELINE: "predict-part"}


class Try(NamedTuple):
    """One pod of a step, or the wish for one."""

    node_id: str
    step: str
    phase: str
    message: str
    started_at: datetime
    changed_at: datetime  # its end, or else its start
    is_retried: bool


def is_ours(workflow: Object) -> bool:
    """A user's own pipeline is not, whatever components it has: nobody knows how long its steps may wait."""
    return _our_pipeline(workflow) is not None


def _our_pipeline(workflow: Object) -> str | None:
    spec = workflow["spec"]
    arguments = ((template.get("container") or {}).get("args") or () for template in spec.get("templates") or ())
    names = [value for words in arguments for option, value in pairwise(words) if option == "--pipeline_name"]
    names.append(spec.get("workflowTemplateRef", {}).get("name"))
    return next((name for name in (PIPELINE, PREDICT_PIPELINE) if name in names), None)


def parameters_of(workflow: Object) -> Object:
    """KFP keeps a run's in the arguments of its first driver."""
    spec = workflow["spec"]
    tasks = [task for template in spec.get("templates", ()) for task in template.get("dag", {}).get("tasks", ())]
    for task in tasks:
        if task["name"] == "root-driver":
            typed: Object = json.loads(_arguments_of(task).get("runtime-config", "{}")).get("parameterValues", {})
            return typed
    return _arguments_of(spec)


def _arguments_of(holder: Object) -> Object:
    return {one["name"]: one.get("value", "") for one in holder.get("arguments", {}).get("parameters", ())}


def is_watched(workflow: Object) -> bool:
    return bool(workflow["metadata"].get("labels", {}).get(NOTICE_LABEL) == "due")


def is_terminated(workflow: Object) -> bool:
    """KFP sets the deadline to 0, and Argo's own commands set `shutdown`."""
    return workflow["spec"].get("activeDeadlineSeconds") == 0 or bool(workflow["spec"].get("shutdown"))


def has_ended(workflow: Object) -> bool:
    return workflow.get("status", {}).get("phase") in ("Succeeded", "Failed", "Error")


def is_kfps(workflow: Object) -> bool:
    return _RUN_ID_LABEL in workflow["metadata"].get("labels", {})


def run_id(labels: Object, workflow_name: str) -> str:
    """KFP's, or else the name of Argo's Workflow."""
    return str(labels.get(_RUN_ID_LABEL) or workflow_name)


def tries(workflow: Object) -> list[Try]:
    """The earliest comes first."""
    status = workflow.get("status", {})
    packed = status.get("compressedNodes")  # Argo's form for a large graph
    nodes = json.loads(gzip.decompress(base64.b64decode(packed))) if packed else status.get("nodes", {})
    pods = [node for node in nodes.values() if node["type"] == "Pod" and node.get("startedAt")]
    names, pipeline = {node["name"] for node in pods}, _our_pipeline(workflow) or PIPELINE
    found = [
        Try(
            node["id"],
            _step_of(node["name"], pipeline),
            node.get("phase", ""),
            node.get("message", ""),
            datetime.fromisoformat(node["startedAt"]),
            datetime.fromisoformat(node.get("finishedAt") or node["startedAt"]),
            is_retried=_next_try(node["name"]) in names,
        )
        for node in pods
    ]
    return sorted(found, key=lambda one: one.started_at)


def _step_of(node_name: str, pipeline: str) -> str:
    found = _STEP_IN_NODE_NAME.search(node_name)
    step = found[1] if found else node_name
    if step in ("iteration", "iteration-item"):
        return _STEP_IN_LOOP[pipeline]
    return "cleanup" if step == "onExit" else step


def _next_try(node_name: str) -> str | None:
    numbered = re.fullmatch(r"(.*)\((\d+)\)", node_name)
    return f"{numbered[1]}({int(numbered[2]) + 1})" if numbered else None
