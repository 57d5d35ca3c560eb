"""An elastic, Worker-only PyTorchJob, as the Training Operator 1.9 runs it."""

import copy

from cluster.job_status import condition, now, seconds_since, set_condition

PREFIX = "training.kubeflow.org/"


def reconcile(api, job):
    status, pods = copy.deepcopy(job.get("status", {})), api.owned("Pod", job)
    policy = job["spec"]["runPolicy"]
    if condition(status, "Succeeded"):
        for pod in pods.values():
            if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                api.delete("Pod", pod)
        if seconds_since(status["completionTime"]) >= policy["ttlSecondsAfterFinished"]:
            api.delete("PyTorchJob", job)
    elif policy.get("suspend"):
        for pod in pods.values():
            api.delete("Pod", pod)
    elif any(pod["status"]["phase"] == "Succeeded" for pod in pods.values()):  # one is enough for an elastic job
        set_condition(status, "Succeeded", "PyTorchJobSucceeded", "It is successfully completed.")
        api.set_status(job, status | {"completionTime": now()})
    else:
        supply(api, job, pods)


def supply(api, job, pods):
    for index in range(job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"]):
        name = f"{job['metadata']['name']}-worker-{index}"
        if name not in pods:
            api.create("Pod", job, pod_for(job, name))
        elif pods[name]["status"]["phase"] == "Failed":
            api.delete("Pod", pods[name])


def pod_for(job, name):
    replica, elastic = job["spec"]["pytorchReplicaSpecs"]["Worker"], job["spec"]["elasticPolicy"]
    pod = copy.deepcopy(replica["template"])
    pod["metadata"]["name"] = name
    pod["metadata"]["labels"][PREFIX + "job-name"] = job["metadata"]["name"]
    pod["spec"]["restartPolicy"] = replica["restartPolicy"]
    injected = {
        "PYTHONUNBUFFERED": "1",
        "PET_NPROC_PER_NODE": job["spec"]["nprocPerNode"],
        "PET_NNODES": f"{elastic['minReplicas']}:{elastic['maxReplicas']}",
        "PET_RDZV_ENDPOINT": f"{job['metadata']['name']}-worker-0:{elastic['rdzvPort']}",
        "PET_RDZV_BACKEND": elastic["rdzvBackend"],
    }
    for container in pod["spec"]["containers"]:
        container["env"] = container.get("env", []) + [{"name": key, "value": value} for key, value in injected.items()]
    return pod
