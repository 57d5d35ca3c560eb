"""Does for a run what its own pods cannot: `python -m kfvision.launch.kubernetes.watchdog`.

Neither KFP nor Kubernetes ends a step that is never scheduled. A step that is killed can tell nobody. And after
"Terminate", KFP leaves the train step under a second, and may skip the exit task.
"""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from kfvision.errors import KfvisionError
from kfvision.launch.kubernetes import workflows
from kfvision.launch.kubernetes.api_server import EVENTS, PODS, WORKFLOWS, Api, Object
from kfvision.launch.kubernetes.manifests import OWNER_LABEL, list_jobs
from kfvision.launch.kubernetes.site import Site
from kfvision.launch.kubernetes.workflows import COMPLETED_LABEL, NOTICE_LABEL, Try
from kfvision.system import webhook

log = logging.getLogger("kfvision.watchdog")  # __name__ is "__main__" here

_ROUND_S = 10
_EXIT_TASK_S = 300  # for the exit task of a run that was ended, which may be as stuck as the step was
_NEWS_S = 3600  # of a run that it never saw running, it tells only for so long
_CAUSE_ANNOTATION = "kfvision.io/stopped-because"


def _make_round(site: Site, known_as_others: set[str]) -> set[str]:
    """Gives the uids of other pipelines' runs, to spare reading them again. All else is kept on the Workflows."""
    with _logging_errors():
        _delete_jobs_of_ended_runs(site)
    selectors = f"{COMPLETED_LABEL}!=true", f"{COMPLETED_LABEL}=true,{NOTICE_LABEL}!=settled"
    listed = {
        one["uid"]: one["name"] for by in selectors for one in site.api.list_metadata(WORKFLOWS, labelSelector=by)
    }
    others = known_as_others & listed.keys()
    for uid in listed.keys() - others:
        with _logging_errors():
            workflow = site.api.get(WORKFLOWS, listed[uid])
            if not workflow or not workflows.is_ours(workflow):
                others.add(uid)
            elif workflow["metadata"].get("labels", {}).get(COMPLETED_LABEL) == "true":
                _settle(site, workflow)
            elif not workflows.has_ended(workflow):
                _watch(site, workflow)
    return others


def _delete_jobs_of_ended_runs(site: Site) -> None:
    for kind, job in list_jobs(site, OWNER_LABEL):
        owners = [one for one in job["metadata"].get("ownerReferences", ()) if one["kind"] == "Workflow"]
        workflow = site.api.get(WORKFLOWS, owners[0]["name"]) if owners else None
        if workflow and (workflows.is_terminated(workflow) or workflows.has_ended(workflow)):
            site.api.delete(kind.resource, job)
            log.info("Deleted the %s %s, whose run has ended.", kind.name, job["metadata"]["name"])


def _watch(site: Site, workflow: Object) -> None:
    name, timeout_s = workflow["metadata"]["name"], site.settings.step_start_timeout_seconds
    if not workflows.is_watched(workflow):  # new, or retried by a person
        changes = {"labels": {NOTICE_LABEL: "due"}, "annotations": {_CAUSE_ANNOTATION: None}}
        site.api.patch(WORKFLOWS, name, {"metadata": changes})
    if workflows.is_terminated(workflow):
        if _stuck_try(workflow, min(timeout_s, _EXIT_TASK_S)):
            site.api.patch(WORKFLOWS, name, {"spec": {"shutdown": "Terminate"}})
    elif cause := _why_to_stop(site, workflow):
        # Each as its own "Terminate" does, which is what its "Retry" undoes.
        end = {"activeDeadlineSeconds": 0} if workflows.is_kfps(workflow) else {"shutdown": "Terminate"}
        site.api.patch(WORKFLOWS, name, {"metadata": {"annotations": {_CAUSE_ANNOTATION: cause}}, "spec": end})
        log.info("Stopped the run %s. %s", name, cause)


def _why_to_stop(site: Site, workflow: Object) -> str | None:
    settings = site.settings
    if stuck := _stuck_try(workflow, settings.step_start_timeout_seconds):
        return (
            f"The step {stuck.step} did not start in {settings.step_start_timeout_seconds} s (the chart's "
            f"steps.startTimeoutSeconds): {_why_it_waits(site, workflow['metadata']['name'], stuck)}"
        )
    # KFP gives its drivers no deadline, and a lost node enforces none.
    for one in workflows.tries(workflow):
        deadline_s = settings.step_deadline_seconds + (settings.deadline_seconds if one.step == "train" else 0)
        if one.phase == "Running" and _seconds_since(one.started_at) > deadline_s + settings.step_start_timeout_seconds:
            return f"The step {one.step} has not ended at its deadline of {deadline_s} s. Check its pod and its node."
    return None


def _stuck_try(workflow: Object, timeout_s: float) -> Try | None:
    """Parts that take turns under a quota wait for long, but their run moves on."""
    tries = workflows.tries(workflow)
    waiting = [one for one in tries if one.phase == "Pending"]
    if not waiting or any(one.phase == "Running" for one in tries):
        return None
    return waiting[0] if _seconds_since(max(one.changed_at for one in tries)) > timeout_s else None


def _seconds_since(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()


def _why_it_waits(site: Site, workflow: str, waiting: Try) -> str:
    """Argo knows why a pod is not made, scheduled or pulled. Only an event says that a volume does not mount."""
    causes = [waiting.message or "Argo gives no cause"]
    for pod in site.api.list(PODS, labelSelector=f"workflows.argoproj.io/workflow={workflow}"):
        if pod["metadata"].get("annotations", {}).get("workflows.argoproj.io/node-id") == waiting.node_id:
            events = site.api.list(EVENTS, fieldSelector=f"type=Warning,involvedObject.uid={pod['metadata']['uid']}")
            causes += [event["message"] for event in events[-1:] if event.get("message", "") not in waiting.message]
            if any(volume["name"] == "kfp-workspace" for volume in pod["spec"].get("volumes", ())):
                causes.append("KFP takes /kfp-workspace in a parameter for a volume. Use `kfvision submit`")
    return " ".join(f"{cause.strip().rstrip('.')}." for cause in causes)


def _settle(site: Site, workflow: Object) -> None:
    name, failure = workflow["metadata"]["name"], _failure_of(workflow)
    if failure:
        site.set_environment(may_lack=True)  # now, as it may have changed; a missing Secret may be what failed
        log.info("The run %s failed. %s", name, failure)
        webhook.notify("failed", failure, run=workflows.run_id(workflow["metadata"].get("labels", {}), name))
    site.api.patch(WORKFLOWS, name, {"metadata": {"labels": {NOTICE_LABEL: "settled"}}})


def _failure_of(workflow: Object) -> str:
    """Empty if the run succeeded, a person ended it, or it has been told of."""
    status, is_watched = workflow["status"], workflows.is_watched(workflow)
    if cause := workflow["metadata"].get("annotations", {}).get(_CAUSE_ANNOTATION):
        return str(cause)
    if status["phase"] == "Succeeded" or workflows.is_terminated(workflow):
        return ""
    ended_at = datetime.fromisoformat(status.get("finishedAt") or workflow["metadata"]["creationTimestamp"])
    if not is_watched and _seconds_since(ended_at) > _NEWS_S:
        return ""
    for one in workflows.tries(workflow):
        if one.phase in ("Failed", "Error") and not one.is_retried:
            _, _, own_words = one.message.partition("): error: ")  # as in "main: Error (exit code 1): error: ..."
            has_told = own_words and not is_watched
            return "" if has_told else f"The step {one.step} failed: {own_words or one.message}"
    return f"The run failed: {status.get('message', 'Argo gives no cause.')}"


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except KfvisionError as error:
        log.warning("%s Trying again.", error)
    except Exception:  # one odd Workflow must not leave the others unwatched
        log.exception("An unexpected error. Going on.")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process has no default action
    api = Api()
    others: set[str] = set()
    log.info("Watching kfvision's runs in the namespace '%s'.", api.namespace)
    while True:
        with _logging_errors():
            if api.serves(WORKFLOWS):
                others = _make_round(Site.read(api), others)
        time.sleep(_ROUND_S)


if __name__ == "__main__":
    main()
