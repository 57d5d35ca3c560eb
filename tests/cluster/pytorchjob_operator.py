"""PyTorchJob as training operator 1.9 runs it, but for the init container that makes workers wait for a Master."""

import copy

from cluster.job_status import condition, is_dns_label, now, seconds_since, set_condition

PREFIX = "training.kubeflow.org/"
PORT_NAME, DEFAULT_PORT = "pytorchjob-port", 23456


def reconcile(api, job):
    status = copy.deepcopy(job.get("status", {}))
    if condition(status, "Succeeded") or condition(status, "Failed"):
        clean_up(api, job)
        return
    try:
        advance(api, job, status)
    finally:
        api.set_status(job, status)


def advance(api, job, status):
    if problem := webhook_refusal(job):
        mark(job, status, "Failed", problem, reason="FailedValidation")
        return
    mark(job, status, "Created", "is created")
    policy, pods = job["spec"].get("runPolicy", {}), api.owned("Pod", job)
    if policy.get("suspend"):
        remove(api, job, keep=())
        stop_running(status, "Suspended")
        mark(job, status, "Suspended", "is suspended")
        status["replicaStatuses"] = {}
        status.pop("startTime", None)
        return
    if condition(status, "Suspended"):
        mark(job, status, "Suspended", "is resumed", reason="Resumed", value="False")
    status.setdefault("startTime", now())

    if "backoffLimit" in policy and restarts(pods) >= max(policy["backoffLimit"], 1):
        mark(job, status, "Failed", "has failed because it has reached the specified backoff limit")
    elif seconds_since(status["startTime"]) >= policy.get("activeDeadlineSeconds", float("inf")):
        mark(job, status, "Failed", "has failed because it was active longer than specified deadline")
    else:
        judge(job, status, pods)
        if "completionTime" not in status:
            supply(api, job, pods)


def webhook_refusal(job):
    spec = job["spec"]
    roles = spec["pytorchReplicaSpecs"]
    if not is_dns_label(job["metadata"]["name"]):
        return "is refused: metadata.name must be a DNS-1035 label"
    if "elasticPolicy" in spec and "Worker" not in roles:
        return "is refused: elasticPolicy needs a Worker"
    if "nprocPerNode" in spec and "nProcPerNode" in spec.get("elasticPolicy", {}):
        return "is refused: elasticPolicy.nProcPerNode must not be set beside nprocPerNode"
    for role, replica in roles.items():
        containers = replica.get("template", {}).get("spec", {}).get("containers", [])
        if role not in ("Master", "Worker"):
            return f"is refused: the replica type {role} is neither Master nor Worker"
        if count(job, role) < 1 or (role == "Master" and count(job, role) != 1):
            return f"is refused: {role} cannot have {count(job, role)} replicas"
        if not any(container["name"] == "pytorch" for container in containers):
            return f"is refused: {role} has no container named pytorch"
        if not all(container.get("image") for container in containers):
            return f"is refused: a container of {role} has no image"
    return None


def mark(job, status, kind, what, reason=None, value="True"):
    if kind in ("Succeeded", "Failed"):
        stop_running(status, kind)
        status["completionTime"] = now()
    if opposite := {"Running": "Restarting", "Restarting": "Running"}.get(kind):
        status["conditions"] = [item for item in status["conditions"] if item["type"] != opposite]
    set_condition(status, kind, f"PyTorchJob{reason or kind}", f"PyTorchJob {job['metadata']['name']} {what}.", value)


def stop_running(status, reason):
    if running := condition(status, "Running"):
        set_condition(status, "Running", f"PyTorchJob{reason}", running["message"], "False")


def count(job, role):
    roles = job["spec"]["pytorchReplicaSpecs"]
    return roles[role].get("replicas", 1) if role in roles else 0


def restarts(pods):
    running = [pod["status"] for pod in pods.values() if pod["status"]["phase"] == "Running"]
    return sum(
        container["restartCount"]
        for status in running
        for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    )


def state(pod):
    if pod["status"]["phase"] == "Running":
        return "failed" if "deletionTimestamp" in pod["metadata"] else "active"
    return pod["status"]["phase"].lower()


def may_retry(replica, pod):
    policy = replica.get("restartPolicy", "OnFailure")
    if policy != "ExitCode":
        return policy != "Never"
    states = [item["state"] for item in pod["status"].get("containerStatuses", []) if item["name"] == "pytorch"]
    return all(item["terminated"]["exitCode"] >= 128 for item in states if "terminated" in item)


def judge(job, status, pods):
    counts, failures = {}, []
    for role, replica in job["spec"]["pytorchReplicaSpecs"].items():
        own = [pod for pod in pods.values() if pod["metadata"]["labels"][PREFIX + "replica-type"] == role.lower()]
        states = [state(pod) for pod in own]
        counts[role] = {name: states.count(name) for name in ("active", "succeeded", "failed") if name in states}
        failures += [(role, may_retry(replica, pod)) for pod in own if state(pod) == "failed"]
    status["replicaStatuses"] = counts

    leader = "Master" if "Master" in counts else "Worker"
    needed = 1 if "elasticPolicy" in job["spec"] else count(job, leader)
    if counts[leader].get("succeeded", 0) >= needed:
        mark(job, status, "Succeeded", "is successfully completed")
    elif final := [role for role, retry in failures if not retry]:
        mark(job, status, "Failed", f"is failed because {len(final)} {final[0]} replica(s) failed")
    elif failures:
        mark(job, status, "Restarting", f"is restarting because {len(failures)} {failures[0][0]} replica(s) failed")
    elif counts[leader].get("active"):
        mark(job, status, "Running", "is running")


def supply(api, job, pods):
    services, wanted = api.owned("Service", job), set()
    for role in job["spec"]["pytorchReplicaSpecs"]:
        for index in range(count(job, role)):
            name = f"{job['metadata']['name']}-{role.lower()}-{index}"
            wanted.add(name)
            labels = {
                PREFIX + "job-name": job["metadata"]["name"],
                PREFIX + "operator-name": "pytorchjob-controller",
                PREFIX + "replica-type": role.lower(),
                PREFIX + "replica-index": str(index),
            }
            if name not in pods:
                api.create("Pod", job, pod_for(job, role, index, name, labels))
            if name not in services:
                spec = {
                    "clusterIP": "None",
                    "selector": labels,
                    "ports": [{"name": PORT_NAME, "port": port(job, role)}],
                }
                api.create("Service", job, {"metadata": {"name": name, "labels": labels}, "spec": spec})
    for name, pod in pods.items():
        if name not in wanted or pod["status"]["phase"] == "Failed":
            api.delete("Pod", pod)


def port(job, role):
    containers = job["spec"]["pytorchReplicaSpecs"][role]["template"]["spec"]["containers"]
    ports = next(container for container in containers if container["name"] == "pytorch").get("ports", [])
    return next((entry["containerPort"] for entry in ports if entry.get("name") == PORT_NAME), DEFAULT_PORT)


def pod_for(job, role, index, name, labels):
    replica = job["spec"]["pytorchReplicaSpecs"][role]
    pod = copy.deepcopy(replica["template"])
    metadata = pod.setdefault("metadata", {})
    metadata.update(name=name, labels=metadata.get("labels", {}) | labels)
    if role == "Master" or (index == 0 and not count(job, "Master")):
        metadata["labels"][PREFIX + "job-role"] = "master"
    pod["spec"]["restartPolicy"] = replica.get("restartPolicy", "OnFailure").replace("ExitCode", "Never")
    added = [{"name": key, "value": str(value)} for key, value in environment(job, role, index).items()]
    for container in pod["spec"]["containers"]:
        container["env"] = container.get("env", []) + added
    return pod


def environment(job, role, index):
    name, nodes = job["metadata"]["name"], count(job, "Master") + count(job, "Worker")
    elastic = job["spec"].get("elasticPolicy")
    processes = str(job["spec"].get("nprocPerNode") or (elastic or {}).get("nProcPerNode", "auto"))
    env = {"PYTHONUNBUFFERED": 1, "PET_NPROC_PER_NODE": processes, "PET_NNODES": nodes}
    if count(job, "Master"):
        env["MASTER_ADDR"] = env["PET_MASTER_ADDR"] = f"{name}-master-0"
        env["MASTER_PORT"] = env["PET_MASTER_PORT"] = port(job, "Master")
        env["RANK"] = env["PET_NODE_RANK"] = index + (role == "Worker")
        env["WORLD_SIZE"] = nodes * (int(processes) if processes.isdigit() else 1)
    if elastic is not None:
        least = elastic.get("minReplicas", elastic.get("maxReplicas", count(job, "Worker")))
        host = elastic.get("rdzvHost", f"{name}-worker-0")
        optional = {
            "PET_RDZV_ID": elastic.get("rdzvId"),
            "PET_RDZV_CONF": ",".join(f"{item['key']}={item['value']}" for item in elastic.get("rdzvConf", [])) or None,
            "PET_MAX_RESTARTS": elastic.get("maxRestarts"),
            "PET_STANDALONE": "" if elastic.get("standalone") else None,
        }
        env |= {
            "PET_NNODES": f"{least}:{elastic.get('maxReplicas', least)}",
            "PET_RDZV_ENDPOINT": f"{host}:{elastic.get('rdzvPort', port(job, 'Worker'))}",
            "PET_RDZV_BACKEND": elastic.get("rdzvBackend", "c10d"),
            **{key: value for key, value in optional.items() if value is not None},
        }
    return env


def clean_up(api, job):
    policy = job["spec"].get("runPolicy", {})
    if policy.get("cleanPodPolicy", "None") != "None":
        remove(api, job, keep=("Succeeded", "Failed") if policy["cleanPodPolicy"] == "Running" else ())
    if seconds_since(job["status"].get("completionTime", now())) >= policy.get("ttlSecondsAfterFinished", float("inf")):
        api.delete("PyTorchJob", job)


def remove(api, job, keep):
    """Removes the pods whose phase is not in `keep`, and their Services."""
    pods = api.owned("Pod", job)
    kept = {name for name, pod in pods.items() if pod["status"]["phase"] in keep}
    for kind, items in ("Pod", pods), ("Service", api.owned("Service", job)):
        for name in items.keys() - kept:
            api.delete(kind, items[name])
