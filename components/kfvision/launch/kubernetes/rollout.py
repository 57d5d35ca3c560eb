"""Takes an endpoint to a new manifest, and back to the former one if its pods do not become ready.

KServe calls an InferenceService ready for as long as any pod answers, also an old one. So this looks at the pods.
"""

import logging
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from tenacity import retry, retry_if_exception, stop_after_attempt

from kfvision.errors import InputError, KfvisionError, error_of, without_secrets
from kfvision.launch.kubernetes.api_server import EVENTS, PODS, Object, Refused
from kfvision.launch.kubernetes.endpoint import REVISION, VERSION, Endpoint, annotation
from kfvision.launch.kubernetes.training_job import is_leaving

log = logging.getLogger(__name__)

_POLL_S = 1
_MOST_FAILURES = 3  # of a kind that may pass, such as an outage of MLflow
_LEAVING_S = 30  # for old pods to finish their requests. One on a lost node never goes

_again_on_conflict = retry(
    retry=retry_if_exception(lambda error: isinstance(error, Refused) and error.status == HTTPStatus.CONFLICT),
    stop=stop_after_attempt(10),
    reraise=True,
)


class Overtaken(Exception):
    """Someone else has changed the endpoint or the champion meanwhile."""


class Rollout:
    def __init__(self, endpoint: Endpoint, wanted: Object, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` is asked all along, so that a version that is rolled back meanwhile goes no further."""
        self._is_wanted = is_wanted
        self._endpoint, self._wanted, self._revision = endpoint, wanted, annotation(wanted, REVISION)
        pods = self._pods()
        self._seen_ends = {end.get("containerID") for _, end in _bad_ends(pods)}  # their cause may be mended by now
        self._failures = 0
        self.versions_before = _ready_versions(pods)

    def run(self) -> str:
        """Gives the address, once only new pods take requests."""
        former = self._apply()
        try:
            return self._wait()
        except KfvisionError as error:
            outcome = self._go_back(former)
            what = f"Version {annotation(self._wanted, VERSION)} of '{self._endpoint.model}' was not deployed."
            raise error_of(error.exit_status, f"{what} {error}\n{outcome}") from None

    @_again_on_conflict
    def _apply(self) -> Object | None:
        present = self._endpoint.read()
        if not self._is_wanted():
            raise Overtaken
        if annotation(present, REVISION) != self._revision:
            self._endpoint.apply(self._wanted, present)
            log.info(f"Set {self._endpoint} to version {annotation(self._wanted, VERSION)}. Waiting for its pods.")
        return present

    @_again_on_conflict
    def _go_back(self, former: Object | None) -> str:
        """Only to a manifest whose pods answer. Kubernetes keeps the old pods either way."""
        ready, present = list(filter(_is_ready, self._pods())), self._endpoint.read()
        if not ready:
            return "No version answers."
        is_ours = annotation(present, REVISION) == self._revision != annotation(former, REVISION)
        if former and is_ours and any(annotation(pod, REVISION) == annotation(former, REVISION) for pod in ready):
            self._endpoint.apply(former, present)
            return f"Version {annotation(former, VERSION)} goes on answering."
        return f"Version {' and '.join(sorted(_ready_versions(ready)))} goes on answering."

    def _wait(self) -> str:
        deadline, done_at, said = time.monotonic() + self._endpoint.start_timeout_s, None, ""
        while True:
            service, pods = self._endpoint.read(), self._pods()
            if not service or annotation(service, REVISION) != self._revision or not self._is_wanted():
                raise Overtaken
            new = [pod for pod in pods if annotation(pod, REVISION) == self._revision and not is_leaving(pod)]
            old = [pod for pod in pods if annotation(pod, REVISION) != self._revision]
            url = service.get("status", {}).get("address", {}).get("url")
            if url and any(map(_is_ready, new)) and all(map(is_leaving, old)):
                done_at = done_at or time.monotonic()
                if not old or time.monotonic() > done_at + _LEAVING_S:
                    return str(url)
            else:
                self._check_ends(new)
                if (obstacle := _obstacle(new)) and obstacle != said:
                    log.info(said := obstacle)
                if time.monotonic() > deadline:
                    raise KfvisionError(
                        f"Its pods were not ready in {self._endpoint.start_timeout_s} s (the chart's "
                        f"serving.startTimeoutSeconds). {obstacle or self._last_warning(service, new)}"
                    )
            time.sleep(_POLL_S)

    def _check_ends(self, pods: list[Object]) -> None:
        for pod, end in _bad_ends([pod for pod in pods if not _is_ready(pod)]):
            if end.get("containerID") not in self._seen_ends:
                self._seen_ends.add(end.get("containerID"))
                self._failures += 1
                if end["exitCode"] == InputError.exit_status or self._failures >= _MOST_FAILURES * len(pods):
                    raise error_of(end["exitCode"], _cause_of(pod, end))
                log.info("%s It starts again.", _cause_of(pod, end))

    def _last_warning(self, service: Object, pods: list[Object]) -> str:
        """Only an event says that a volume does not mount, and only a condition that a quota admits no pod."""
        for pod in pods:
            selector = f"type=Warning,involvedObject.uid={pod['metadata']['uid']}"
            if events := self._endpoint.api.list(EVENTS, fieldSelector=selector):
                return f"Pod {pod['metadata']['name']}: {events[-1].get('message')}"
        conditions = service.get("status", {}).get("conditions", ())
        causes = [one["message"] for one in conditions if one["status"] != "True" and one.get("message")]
        return next(iter(causes), f"See `kubectl describe inferenceservice {self._endpoint.name}`, and KServe's log.")

    def _pods(self) -> list[Object]:
        """Without those that an eviction or a node's shutdown has ended, which stay listed."""
        phases = "status.phase!=Failed,status.phase!=Succeeded"
        selector = f"serving.kserve.io/inferenceservice={self._endpoint.name}"
        return self._endpoint.api.list(PODS, labelSelector=selector, fieldSelector=phases)


def _is_ready(pod: Object) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    return not is_leaving(pod) and any((one["type"], one["status"]) == ("Ready", "True") for one in conditions)


def _ready_versions(pods: list[Object]) -> set[str]:
    return {annotation(pod, VERSION) for pod in pods if _is_ready(pod)}


def _containers(pod: Object) -> list[Object]:
    return [one for key in ("initContainerStatuses", "containerStatuses") for one in pod.get("status", {}).get(key, ())]


def _bad_ends(pods: list[Object]) -> Iterator[tuple[str, Object]]:
    for pod in pods:
        for container in _containers(pod):
            end = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
            if end and end["exitCode"]:
                yield pod["metadata"]["name"], end


def _cause_of(pod: str, end: Object) -> str:
    """The kubelet keeps the last lines of a failed container's log."""
    if end.get("reason") == "OOMKilled":
        return f"Pod {pod} ran out of memory (OOMKilled). Raise the memory in the chart's serving.resources."
    said = without_secrets(end.get("message", "")).strip()
    _, is_ours, message = f"\n{said}".rpartition("\nerror: ")
    last_line = said.rpartition("\n")[2]
    return message if is_ours else f"Pod {pod} ended with exit status {end['exitCode']}. {last_line}".rstrip()


def _obstacle(pods: list[Object]) -> str:
    """Empty for pods that are merely on their way."""
    for pod in pods:
        name = pod["metadata"]["name"]
        for one in pod.get("status", {}).get("conditions", ()):
            if (one["type"], one["status"]) == ("PodScheduled", "False"):
                return (
                    f"Pod {name} cannot be scheduled: {one.get('message', '').strip().rstrip('.')}. A new pod needs "
                    "room beside the old one. Check the chart's serving.resources."
                )
        for container in _containers(pod):
            waiting = container.get("state", {}).get("waiting", {})
            if waiting.get("message") and waiting.get("reason") != "CrashLoopBackOff":
                return f"Pod {name} cannot start: {waiting['message']}"
    return ""
