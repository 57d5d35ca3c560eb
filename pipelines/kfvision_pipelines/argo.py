"""The compiled pipeline as Argo objects. Whatever it cannot translate is refused, and never dropped."""

from collections.abc import Collection, Mapping
from typing import Any

from kfvision.errors import KfvisionError
from kfvision.launch.kubernetes.workflows import PIPELINE
from kfvision_pipelines.argo_step import OUTPUTS
from kfvision_pipelines.pipeline import Compiled

Spec = dict[str, Any]

ACCOUNT = "kfvision-steps"  # the chart makes it

_EXIT_TRIGGER = {"strategy": "ALL_UPSTREAM_TASKS_COMPLETED"}
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}


def workflow_template(compiled: Compiled) -> Spec:
    root = compiled.pipelineSpec["root"]
    _only(compiled.pipelineSpec, "the pipeline", "components deploymentSpec pipelineInfo root schemaVersion sdkVersion")
    _only(compiled.platformSpec.get("platforms", {}), "the platforms", "kubernetes")
    templates = _Templates(compiled)
    tasks = dict(root["dag"]["tasks"])
    exits = {name: tasks.pop(name) for name in list(tasks) if tasks[name].get("triggerPolicy") == _EXIT_TRIGGER}
    templates.add("pipeline", root | {"dag": root["dag"] | {"tasks": tasks}})
    spec = {
        "entrypoint": "pipeline",
        "arguments": {"parameters": _parameters(root, "value")},
        "serviceAccountName": ACCOUNT,
        "podMetadata": {"labels": {"sidecar.istio.io/inject": "false"}},
        # The uid is for Argo's own containers too.
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "tmp", "emptyDir": {}}],
        # A failed run keeps its pods, and so its logs, for as long as it stays.
        "ttlStrategy": {"secondsAfterCompletion": 7 * 24 * 3600},
        "podGC": {"strategy": "OnWorkflowSuccess", "deleteDelayDuration": "24h"},
    }
    for name, task in exits.items():
        if len(exits) > 1 or set(task["dependentTasks"]) != tasks.keys() or "inputs" in task:
            raise _unknown(f"the exit task '{name}'", "inputs, or a part of the pipeline outside its handler")
        bare = {key: value for key, value in task.items() if key not in ("triggerPolicy", "dependentTasks")}
        spec["onExit"] = templates.task(name, bare, {})["template"]
    spec["templates"] = list(templates.made.values())
    return {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "WorkflowTemplate",
        "metadata": {"name": compiled.pipelineSpec["pipelineInfo"]["name"]},
        "spec": spec,
    }


def cron_workflow(cron: str, parameters: Mapping[str, str]) -> Spec:
    """Without a schedule, it is suspended."""
    arguments = [{"name": name, "value": value} for name, value in parameters.items()]
    spec = {
        "schedules": [cron or "0 2 * * *"],
        "timezone": "UTC",
        "suspend": not cron,
        "concurrencyPolicy": "Forbid",
        "workflowSpec": {"workflowTemplateRef": {"name": PIPELINE}, "arguments": {"parameters": arguments}},
    }
    return {"apiVersion": "argoproj.io/v1alpha1", "kind": "CronWorkflow", "metadata": {"name": PIPELINE}, "spec": spec}


class _Templates:
    def __init__(self, compiled: Compiled) -> None:
        self._components = compiled.pipelineSpec["components"]
        self._executors = compiled.pipelineSpec["deploymentSpec"]["executors"]
        platform = compiled.platformSpec.get("platforms", {}).get("kubernetes", {})
        _only(platform, "the Kubernetes settings", "deploymentSpec")
        self._pod_settings = platform.get("deploymentSpec", {}).get("executors", {})
        self.made: dict[str, Spec] = {}

    def add(self, name: str, component: Spec, retry: Spec | None = None) -> None:
        where = f"'{name}'"
        _only(component.get("inputDefinitions", {}), f"the inputs of {where}", "parameters")
        inputs = _parameters(component, "default")
        template: Spec = {"name": name, "inputs": {"parameters": inputs}}
        self.made[name] = template
        if "dag" in component:
            _only(component | ({"retryPolicy": retry} if retry else {}), where, "dag inputDefinitions")
            _only(component["dag"], where, "tasks")
            given = {one["name"]: f"{{{{inputs.parameters.{one['name']}}}}}" for one in inputs}
            tasks = component["dag"]["tasks"]
            template["dag"] = {"tasks": [self.task(task, tasks[task], given) for task in sorted(tasks)]}
        else:
            _only(component, where, "executorLabel inputDefinitions outputDefinitions")
            template |= self._step(name, component, retry)

    def task(self, name: str, task: Spec, given: Mapping[str, str]) -> Spec:
        where = f"the task '{name}'"
        _only(task, where, "cachingOptions componentRef dependentTasks inputs parameterIterator retryPolicy taskInfo")
        _only(task.get("cachingOptions", {}), where, "")
        _only(task.get("inputs", {}), where, "parameters")
        template = task["componentRef"]["name"].removeprefix("comp-")
        self.add(template, self._components[task["componentRef"]["name"]], task.get("retryPolicy"))
        inputs = task.get("inputs", {}).get("parameters", {})
        values = {input_name: _value(source, given, where) for input_name, source in sorted(inputs.items())}
        made: Spec = {"name": name, "template": template, "dependencies": task.get("dependentTasks", [])}
        if loop := task.get("parameterIterator"):
            _only(loop["items"], f"the loop of {where}", "inputParameter")
            made["withParam"] = values[loop["items"]["inputParameter"]]
            values[loop["itemInput"]] = "{{item}}"
        return made | {"arguments": {"parameters": [{"name": key, "value": value} for key, value in values.items()]}}

    def _step(self, name: str, component: Spec, retry: Spec | None) -> Spec:
        executor = self._executors[component["executorLabel"]]
        pod = self._pod_settings.get(component["executorLabel"], {})
        _only(executor, f"'{name}'", "container")
        _only(executor["container"], f"the container of '{name}'", "args command image")
        _only(pod, f"the pod of '{name}'", "activeDeadlineSeconds podMetadata")
        arguments = executor["container"]["args"]
        function = arguments[arguments.index("--function_to_execute") + 1]
        # Each value is one argument, and meets no shell.
        inputs = [f"{one['name']}={{{{inputs.parameters.{one['name']}}}}}" for one in _parameters(component, "default")]
        outputs = sorted(component.get("outputDefinitions", {}).get("parameters", {}))
        container = {
            "image": executor["container"]["image"],
            "command": ["python3", "-m", "kfvision_pipelines.argo_step", function],
            "args": inputs,
            # A host name is cut at 63 characters.
            "env": [{"name": "KFP_POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
            "securityContext": _RESTRICTED,
            "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        }
        step: Spec = {
            "container": container,
            "outputs": {"parameters": [{"name": one, "valueFrom": {"path": f"{OUTPUTS}/{one}"}} for one in outputs]},
        }
        if "activeDeadlineSeconds" in pod:
            step["activeDeadlineSeconds"] = int(pod["activeDeadlineSeconds"])
        if "podMetadata" in pod:
            step["metadata"] = pod["podMetadata"]
        if retry:
            _only(retry, f"the retries of '{name}'", "backoffDuration backoffFactor backoffMaxDuration maxRetryCount")
            backoff = {"duration": retry["backoffDuration"], "factor": int(retry["backoffFactor"])}
            step["retryStrategy"] = {
                "limit": retry["maxRetryCount"],
                "retryPolicy": "Always",
                "backoff": backoff | {"maxDuration": retry["backoffMaxDuration"]},
            }
        return step


def _parameters(component: Spec, default_key: str) -> list[Spec]:
    parameters = []
    for name, one in sorted(component.get("inputDefinitions", {}).get("parameters", {}).items()):
        _only([one["parameterType"]], f"the parameter '{name}'", "STRING NUMBER_INTEGER NUMBER_DOUBLE LIST")
        parameters.append({"name": name} | ({default_key: _text(one["defaultValue"])} if "defaultValue" in one else {}))
    return parameters


def _value(source: Spec, given: Mapping[str, str], where: str) -> str:
    match source:
        case {"componentInputParameter": name} if len(source) == 1:
            return given[name]
        case {"taskOutputParameter": {"producerTask": producer, "outputParameterKey": key}} if len(source) == 1:
            return f"{{{{tasks.{producer}.outputs.parameters.{key}}}}}"
        case {"runtimeValue": {"constant": str() | float() as constant}} if "{{" not in str(constant):
            return _text(constant)
    raise _unknown(f"an input of {where}", str(source))


def _text(value: str | float) -> str:
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _only(present: Collection[str], where: str, known: str) -> None:
    """Refuse any key that is not among the words of `known`."""
    if unknown := sorted(set(present) - set(known.split())):
        raise _unknown(where, ", ".join(unknown))


def _unknown(where: str, what: str) -> KfvisionError:
    return KfvisionError(f"The export to Argo does not know this, in {where}: {what}. Add it to {__name__}.")
