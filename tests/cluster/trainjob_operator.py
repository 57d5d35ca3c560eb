"""A TrainJob of the chart's runtime, as Trainer and JobSet run it. No JobSet is made: the TrainJob owns the Job."""

import copy

from cluster.job_status import condition, set_condition


def reconcile(api, job):
    status, name = copy.deepcopy(job.get("status", {})), f"{job['metadata']['name']}-node-0"
    if condition(status, "Complete"):
        return
    child, suspend = api.owned("Job", job).get(name), job["spec"].get("suspend", False)
    if not child:
        api.create("Job", job, job_for(api, job, name))
    elif condition(child["status"], "Complete"):
        set_condition(status, "Complete", "AllJobsCompleted", "jobset completed successfully")
        api.set_status(job, status)
    elif condition(child["status"], "Failed"):
        api.delete("Job", child, "Foreground")  # a restart of the JobSet
    elif child["spec"]["suspend"] != suspend:
        api.patch("Job", name, {"spec": {"suspend": suspend}})


def job_for(api, job, name):
    reference, trainer, jobset = job["spec"]["runtimeRef"], job["spec"]["trainer"], job["metadata"]["name"]
    (replicated,) = api.get(reference["kind"], reference["name"])["spec"]["template"]["spec"]["replicatedJobs"]
    spec, nodes = replicated["template"]["spec"], trainer["numNodes"]
    spec.update(completionMode="Indexed", completions=nodes, parallelism=nodes, suspend=job["spec"].get("suspend"))
    spec["template"]["metadata"]["labels"]["jobset.sigs.k8s.io/jobset-name"] = jobset
    container = spec["template"]["spec"]["containers"][0]
    container.update({field: trainer[field] for field in ("image", "command", "args")})
    container["resources"] = trainer["resourcesPerNode"]
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    container["env"] += [
        *trainer["env"],
        {"name": "PET_NNODES", "value": str(nodes)},
        {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
        {"name": "PET_NODE_RANK", "valueFrom": index},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-0.{jobset}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    return {"metadata": {"name": name}, "spec": spec}
