"""TrainJob as Trainer 2.3 and JobSet 0.12 run it. No JobSet is made: the TrainJob owns the Job and the Service."""

import copy
import math
import re

from kubernetes.utils import parse_quantity

from cluster.job_status import condition, is_dns_label, seconds_since, set_condition

PREFIX = "jobset.sigs.k8s.io/"
ATTEMPT = PREFIX + "restart-attempt"
RESERVED = {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"}
MERGE_KEYS = {"volumeMounts": "mountPath"} | dict.fromkeys(
    ["replicatedJobs", "containers", "initContainers", "env", "volumes", "imagePullSecrets", "schedulingGates"], "name"
)
PORT = 29500


class Refused(Exception):
    """By a webhook, in a real cluster."""


def reconcile(api, job):
    status = copy.deepcopy(job.get("status", {}))
    if condition(status, "Complete") or condition(status, "Failed"):
        if (condition(status, "Failed") or {}).get("reason") == "DeadlineExceeded":
            for kind in "Job", "Service":
                for item in api.owned(kind, job).values():
                    api.delete(kind, item)
        return
    try:
        advance(api, job, status)
    except Refused as refusal:
        set_condition(status, "Failed", "FailedValidation", str(refusal))
    api.set_status(job, status)


def advance(api, job, status):
    name, suspend = job["metadata"]["name"], job["spec"].get("suspend", False)
    wanted, failure_policy = plan(api, job)
    if suspend:
        set_condition(status, "Suspended", "Suspended", "TrainJob is suspended")
    elif condition(status, "Suspended"):
        set_condition(status, "Suspended", "Resumed", "TrainJob is resumed", "False")
    resumed = condition(status, "Suspended", "False")
    start = resumed["lastTransitionTime"] if resumed else job["metadata"]["creationTimestamp"]
    if not suspend and seconds_since(start) >= (job["spec"].get("activeDeadlineSeconds") or math.inf):
        set_condition(status, "Failed", "DeadlineExceeded", "TrainJob exceeded its active deadline")
        return

    # The Service outlives the Jobs, so it holds the counts that a JobSet has in its status.
    service = api.owned("Service", job).get(name)
    if not service:
        metadata = {"name": name, "annotations": {ATTEMPT: "0", "counted-restarts": "0"}}
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {PREFIX + "jobset-name": name}}
        api.create("Service", job, {"metadata": metadata, "spec": spec})
        return
    counts = service["metadata"]["annotations"]
    child = api.owned("Job", job).get(f"{name}-node-0")
    status["jobsStatus"] = [jobs_status(child)]
    if not child:
        api.create("Job", job, labelled(wanted, job, counts[ATTEMPT]))
    elif child["metadata"]["labels"][ATTEMPT] != counts[ATTEMPT]:
        api.delete("Job", child, "Foreground")
    elif condition(child["status"], "Complete"):
        set_condition(status, "Complete", "AllJobsCompleted", "jobset completed successfully")
    elif failure := condition(child["status"], "Failed"):
        action = failure_action(failure_policy, failure)
        counted = int(counts["counted-restarts"]) + (action == "RestartJobSet")
        first = f"(first failed job: {name}-node-0)"
        if failure_policy is None:
            set_condition(status, "Failed", "FailedJobs", f"jobset failed due to one or more job failures {first}")
        elif action == "FailJobSet":
            message = f"applying FailJobSet failure policy action {first}"
            set_condition(status, "Failed", "FailJobSetFailurePolicyAction", message)
        elif counted > failure_policy.get("maxRestarts", 0):
            message = f"jobset failed due to reaching max number of restarts {first}"
            set_condition(status, "Failed", "ReachedMaxRestarts", message)
        else:
            annotations = {ATTEMPT: str(int(counts[ATTEMPT]) + 1), "counted-restarts": str(counted)}
            api.patch("Service", name, {"metadata": {"annotations": annotations}})
    elif child["spec"]["suspend"] != suspend:
        api.patch("Job", f"{name}-node-0", {"spec": {"suspend": suspend}})


def failure_action(policy, failure):
    for rule in (policy or {}).get("rules", []):
        reasons = rule.get("onJobFailureReasons") or [failure["reason"]]
        patterns = rule.get("onJobFailureMessagePatterns") or [""]
        if failure["reason"] in reasons and any(re.search(pattern, failure["message"]) for pattern in patterns):
            return rule["action"]
    return "RestartJobSet"


def jobs_status(child):
    """These count Jobs, not pods."""
    counts = dict.fromkeys(["ready", "succeeded", "failed", "active", "suspended"], 0)
    if child:
        status = child["status"]
        counts["succeeded"] = int(bool(condition(status, "Complete")))
        counts["failed"] = int(bool(condition(status, "Failed")))
        if not counts["succeeded"] and not counts["failed"]:
            counts["ready"] = int(status.get("ready", 0) + status.get("succeeded", 0) >= child["spec"]["completions"])
            counts["active"] = int(status.get("active", 0) > 0)
            counts["suspended"] = int(child["spec"]["suspend"])
    return {"name": "node", **counts}


def merged(base, patch, field=""):
    """A strategic merge, for the fields that a runtime patch may have."""
    if isinstance(base, dict):
        return base | {key: merged(base.get(key), value, key) for key, value in patch.items()}
    if isinstance(base, list) and (key := MERGE_KEYS.get(field)):
        return list(merged({item[key]: item for item in base}, {item[key]: item for item in patch}).values())
    return copy.deepcopy(patch)


def named(items, name, what):
    for item in items:
        if item["name"] == name:
            return item
    raise Refused(f"the runtime has no {what} named {name}")


def check_patch(template, patch):
    for replicated in patch.get("spec", {}).get("replicatedJobs", []):
        original = named(template["spec"]["replicatedJobs"], replicated["name"], "replicated job")
        pod = replicated.get("template", {}).get("spec", {}).get("template", {}).get("spec", {})
        for field in "containers", "initContainers":
            for container in pod.get(field, []):
                named(original["template"]["spec"]["template"]["spec"].get(field, []), container["name"], "container")
                if container["name"] == "node" and "env" in container:
                    raise Refused("runtimePatches must not set env for the container node: use trainer.env")


def plan(api, job):
    """The Job, and the JobSet's failure policy."""
    name, spec = job["metadata"]["name"], job["spec"]
    reference, trainer = spec["runtimeRef"], spec.get("trainer", {})
    if not (runtime := api.get(reference["kind"], reference["name"])):
        raise Refused(f"{reference['kind']} {reference['name']} must be created before the TrainJob")
    template, policy = runtime["spec"]["template"], runtime["spec"].get("mlPolicy", {})
    for entry in spec.get("runtimePatches", []):
        patch = entry.get("trainingRuntimeSpec", {}).get("template", {})
        check_patch(template, patch)
        template = merged(template, patch)

    child = named(template["spec"]["replicatedJobs"], "node", "replicated job")["template"]
    if child.get("metadata", {}).get("labels", {}).get("trainer.kubeflow.org/trainjob-ancestor-step") != "trainer":
        raise Refused("the runtime's job node lacks the label trainer.kubeflow.org/trainjob-ancestor-step: trainer")
    nodes = trainer.get("numNodes", policy.get("numNodes", 1))
    if not is_dns_label(f"{name}-node-0-{nodes - 1}-abcde"):
        raise Refused("the pods' names would not be DNS-1035 labels of at most 63 characters")
    pod = child["spec"]["template"]["spec"]
    container = named(pod["containers"], "node", "container")
    container.update({field: trainer[field] for field in ("image", "command", "args") if field in trainer})
    if "resourcesPerNode" in trainer:
        container["resources"] = merged(container.get("resources"), trainer["resourcesPerNode"])
    env = trainer.get("env", [])
    if "torch" in policy and "trainer" in spec:
        if reserved := RESERVED & {entry["name"] for entry in env}:
            raise Refused(f"trainer.env must not have reserved names: {', '.join(sorted(reserved))}")
        env = env + torch_environment(name, nodes, trainer.get("numProcPerNode") or default_processes(container))
        if all(entry["containerPort"] != PORT for entry in container.setdefault("ports", [])):
            container["ports"].append({"containerPort": PORT})
    container["env"] = list({entry["name"]: entry for entry in container.get("env", []) + env}.values())
    pod.setdefault("restartPolicy", "OnFailure")
    pod["subdomain"] = name
    child["spec"].update(completionMode="Indexed", completions=nodes, parallelism=nodes, suspend=spec.get("suspend"))
    return child, template["spec"].get("failurePolicy")


def default_processes(container):
    resources = container.get("resources", {})
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    if any("gpu" in name and parse_quantity(amount) for name, amount in amounts.items()):
        return "auto"
    return max(1, math.ceil(parse_quantity(amounts.get("cpu", 1))))


def torch_environment(name, nodes, processes):
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    return [
        {"name": "PET_NNODES", "value": str(nodes)},
        {"name": "PET_NPROC_PER_NODE", "value": str(processes)},
        {"name": "PET_NODE_RANK", "valueFrom": index},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": str(PORT)},
    ]


def labelled(child, job, attempt):
    name = job["metadata"]["name"]
    labels = {
        PREFIX + "jobset-name": name,
        PREFIX + "replicatedjob-name": "node",
        PREFIX + "replicatedjob-replicas": "1",
        PREFIX + "job-index": "0",
        ATTEMPT: attempt,
    }
    both = {"labels": labels, "annotations": labels}
    return merged(child, {"metadata": {"name": f"{name}-node-0", **both}, "spec": {"template": {"metadata": both}}})
