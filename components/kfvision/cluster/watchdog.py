"""Does for a run what its own pods cannot: `python -m kfvision.cluster.watchdog`.

Neither KFP nor Kubernetes ends a step that is never scheduled. A step that is killed can tell nobody. And after
"Terminate", KFP leaves the train step under a second, and may skip the exit task.
"""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from kfvision import progress, webhook
from kfvision.cluster import workflows
from kfvision.cluster.api import EVENTS, PODS, WORKFLOWS, Api, Object
from kfvision.cluster.manifests import OWNER_LABEL
from kfvision.cluster.operators import list_jobs
from kfvision.cluster.site import Site
from kfvision.cluster.workflows import COMPLETED_LABEL, NOTICE_LABEL, Try
from kfvision.errors import KfvisionError

_ROUND_S = 10
_CAUSE_ANNOTATION = "kfvision.io/stopped-because"


def make_round(site: Site) -> None:
    """All that it remembers is on the Workflows, so a new watchdog goes on where the last one ended."""
    with _going_on():
        _delete_jobs_of_ended_runs(site)
    for workflow in site.api.list(WORKFLOWS, labelSelector=f"{COMPLETED_LABEL}!=true"):
        if workflows.is_ours(workflow):
            with _going_on():
                _watch(site, workflow)
    for workflow in site.api.list(WORKFLOWS, labelSelector=f"{COMPLETED_LABEL}=true,{NOTICE_LABEL}=due"):
        with _going_on():
            _settle(site, workflow)


def _delete_jobs_of_ended_runs(site: Site) -> None:
    for kind, job in list_jobs(site, OWNER_LABEL):
        owners = [one for one in job["metadata"].get("ownerReferences", ()) if one["kind"] == "Workflow"]
        workflow = site.api.get(WORKFLOWS, owners[0]["name"]) if owners else None
        if workflow and (workflows.is_terminated(workflow) or workflows.has_ended(workflow)):
            site.api.delete(kind.resource, job)
            progress.note(f"Deleted the {kind.name} {job['metadata']['name']}, whose run has ended.")


def _watch(site: Site, workflow: Object) -> None:
    name, timeout_s = workflow["metadata"]["name"], site.settings.step_start_timeout_seconds
    if not workflows.is_watched(workflow):  # new, or retried by a person
        changes = {"labels": {NOTICE_LABEL: "due"}, "annotations": {_CAUSE_ANNOTATION: None}}
        site.api.patch(WORKFLOWS, name, {"metadata": changes})
    waiting = [one for one in workflows.tries(workflow) if one.phase == "Pending"]
    if not waiting or (datetime.now(UTC) - waiting[0].started_at).total_seconds() <= timeout_s:
        return
    if workflow["spec"].get("shutdown") == "Terminate":
        return
    cause = (
        f"The step {waiting[0].step} did not start in {timeout_s} s (the chart's steps.startTimeoutSeconds): "
        f"{_why_it_waits(site, name, waiting[0])}"
    )
    # Not a deadline of 0, as KFP's is: that would wait for the exit task, which may be as stuck.
    changes = {"metadata": {"annotations": {_CAUSE_ANNOTATION: cause}}, "spec": {"shutdown": "Terminate"}}
    site.api.patch(WORKFLOWS, name, changes)
    progress.note(f"Stopped the run {name}. {cause}")


def _why_it_waits(site: Site, workflow: str, waiting: Try) -> str:
    """Argo knows why a pod is not made, scheduled or pulled. Only an event says that a volume does not mount."""
    causes = [waiting.message or "Argo gives no cause"]
    for pod in site.api.list(PODS, labelSelector=f"workflows.argoproj.io/workflow={workflow}"):
        if pod["metadata"].get("annotations", {}).get("workflows.argoproj.io/node-id") == waiting.node_id:
            events = site.api.list(EVENTS, fieldSelector=f"type=Warning,involvedObject.uid={pod['metadata']['uid']}")
            causes += [event["message"] for event in events[-1:] if event["message"] not in waiting.message]
            if any(volume["name"] == "kfp-workspace" for volume in pod["spec"].get("volumes", ())):
                causes.append("KFP takes /kfp-workspace in a parameter for a volume. Use `kfvision submit`")
    return " ".join(f"{cause.strip().rstrip('.')}." for cause in causes)


def _settle(site: Site, workflow: Object) -> None:
    if failure := _failure_of(workflow):
        site.set_environment()  # now, as the webhook's address may have changed
        progress.note(f"The run {workflow['metadata']['name']} failed. {failure}")
        webhook.notify("failed", failure, run=workflows.run_id(workflow))
    site.api.patch(WORKFLOWS, workflow["metadata"]["name"], {"metadata": {"labels": {NOTICE_LABEL: "settled"}}})


def _failure_of(workflow: Object) -> str:
    """Empty if the run succeeded, or a person ended it."""
    if cause := workflow["metadata"].get("annotations", {}).get(_CAUSE_ANNOTATION):
        return str(cause)
    if workflow["status"]["phase"] == "Succeeded" or workflows.is_terminated(workflow):
        return ""
    for one in workflows.tries(workflow):
        if one.phase in ("Failed", "Error") and not one.is_retried:
            _, _, own_words = one.message.partition("): error: ")  # as in "main: Error (exit code 1): error: ..."
            return f"The step {one.step} failed: {own_words or one.message}"
    return f"The run failed: {workflow['status'].get('message', 'Argo gives no cause.')}"


@contextmanager
def _going_on() -> Iterator[None]:
    try:
        yield
    except KfvisionError as error:
        progress.note(f"{error} Trying again.")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process has no default action
    api = Api()
    progress.note(f"Watching kfvision's runs in the namespace '{api.namespace}'.")
    while True:
        with _going_on():
            if api.serves(WORKFLOWS):
                make_round(Site.read(api))
        time.sleep(_ROUND_S)


if __name__ == "__main__":
    main()
