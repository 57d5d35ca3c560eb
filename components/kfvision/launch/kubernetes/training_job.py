"""One training's job on the API server: it is created or found, watched and deleted, and its pods' states are read."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from kfvision.errors import KfvisionError
from kfvision.launch.kubernetes.api_server import EVENTS, NETWORK_POLICIES, PODS, Object, Refused, Resource
from kfvision.launch.kubernetes.manifests import DIGEST_ANNOTATION, JobRequest, choose_kind, condition, worker_resources
from kfvision.launch.kubernetes.rendezvous import WorkerPod
from kfvision.launch.kubernetes.resources import DISK, SMALL_CACHE_GB
from kfvision.launch.kubernetes.site import Site

log = logging.getLogger(__name__)

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_ON_THEIR_WAY = ("ContainerCreating", "PodInitializing")
_MORE_MEMORY = "Raise the chart's worker.resources.limits.memory, or train.accumulate."
_TO_BE_SCHEDULED = (
    "Ask for fewer nodes or GPUs, or check the chart's worker.perGpu, cacheGb, resources, nodeSelector and tolerations."
)
_POLL_S = 1
_MISSING_FOR_S = 15  # an API server that has just started answers 404 until it has read its CRDs
_LAST_LINES = "20"


class ClusterJob:
    def __init__(self, site: Site, request: JobRequest) -> None:
        self._api, self._start_timeout_s = site.api, site.settings.start_timeout_seconds
        self._is_isolated, self._deadline_s = site.settings.network_policy, site.settings.deadline_seconds
        self.kind, self.name = choose_kind(site, request), request.name
        self._settings, self._request = site.settings, request
        self._smaller_request = replace(request, shards_gb=min(request.shards_gb, SMALL_CACHE_GB))
        self._object: Object = {}
        self._missing_since: float | None = None
        self._streamed_through: dict[str, str] = {}
        self.pods: dict[str, Object] = {}  # by uid, as last seen
        self.api_failure: str | None = None

    def __str__(self) -> str:
        return f"{self.kind.name} {self._api.namespace}/{self.name}"

    @property
    def requests(self) -> str:
        """Those of each pod, for a person."""
        requests = worker_resources(self._request, self._settings)[0]["requests"]
        names = {"cpu": "CPUs", "memory": "of memory", DISK: "of disk"}
        return ", ".join(f"{requests[name]} {words}" for name, words in names.items() if name in requests)

    @property
    def can_do_with_less_disk(self) -> bool:
        return self._digest(self._request) != self._digest(self._smaller_request)

    def ask_for_less_disk(self) -> None:
        """A job's resources cannot be changed, so another takes its place."""
        log.warning(
            "The pods get no disk with room for all %s GiB of shards. They now cache %s GiB, and read the rest from"
            " the workspace in each epoch, which may be slower. Set the chart's worker.cacheGb to what your nodes "
            "can spare, and later runs start at once with that.",
            f"{self._request.shards_gb:,.0f}",
            SMALL_CACHE_GB,
        )
        self._request = self._smaller_request
        self.create_or_attach()

    def _digest(self, request: JobRequest) -> str:
        return str(self.kind.manifest(request, self._settings)["metadata"]["annotations"][DIGEST_ANNOTATION])

    def create_or_attach(self) -> None:
        """Workers open no port before their first order, so a policy that follows the job comes in time."""
        self._create_or_attach()
        if self._is_isolated:
            self._create(NETWORK_POLICIES, self.kind.network_policy(self._object))

    def _create(self, resource: Resource, manifest: Object) -> Object | None:
        """None if it is there already."""
        try:
            return self._api.create(resource, manifest)
        except Refused as error:
            if error.status != 409:
                raise
            return None

    def _create_or_attach(self) -> None:
        """A job that has ended, or is another run's, gives way. Its workers save as they go, and are waited for."""
        self._object, deadline = {}, time.monotonic() + self._start_timeout_s
        while True:
            found = self._api.get(self.kind.resource, self.name)
            if not found and all(map(_is_lost, self._list_pods())):
                break
            if found and "deletionTimestamp" not in found["metadata"]:
                # An earlier try of this step may have had to ask for less.
                ours = {self._digest(request): request for request in (self._smaller_request, self._request)}
                request = ours.get(found["metadata"].get("annotations", {}).get(DIGEST_ANNOTATION))
                if request and not condition(found, "Succeeded", "Complete", "Failed"):
                    self._object, self._request = found, request
                    log.info("Attached to the %s.", self)
                    return
                log.info("Replacing an earlier %s.", self)
                self._api.delete(self.kind.resource, found)
            if time.monotonic() > deadline:
                raise KfvisionError(f"An earlier {self} does not go away. Look for a pod of it that stays Terminating.")
            time.sleep(_POLL_S)
        if created := self._create(self.kind.resource, self.kind.manifest(self._request, self._settings)):
            self._object = created
            log.info("Created the %s. Each pod asks for %s.", self, self.requests)
        else:  # by our own request, whose answer was lost
            self._create_or_attach()

    def delete(self) -> None:
        if ours := self._object or self._api.get(self.kind.resource, self.name):
            self._api.delete(self.kind.resource, ours)

    def _list_pods(self) -> list[Object]:
        return self._api.list(PODS, labelSelector=f"{self.kind.pod_label}={self.name}")

    def refresh(self) -> None:
        """While the API server is away, the last view stands: the workers do not need it."""
        try:
            found = self._api.get(self.kind.resource, self.name)
            pods = self._list_pods()
        except KfvisionError as error:
            if self.api_failure is None:
                log.warning("%s Still trying.", error)
            self.api_failure, self._missing_since = str(error), None
            return
        if found and self._object and found["metadata"]["uid"] != self._object["metadata"]["uid"]:
            found = None  # a successor, and another launcher's
        self.pods, self.api_failure = {pod["metadata"]["uid"]: pod for pod in pods}, None
        self._object = found or self._object
        self._missing_since = None if found else self._missing_since or time.monotonic()

    def check_is_alive(self) -> None:
        if failed := condition(self._object, "Failed"):
            raise KfvisionError(
                f"The {self} failed ({failed.get('reason')}): {failed.get('message')}\n"
                "Its limits are the chart's training.deadlineSeconds and maxPodRestarts. A new run goes on from here."
            )
        if self._active_s > self._deadline_s:  # a TrainJob has no deadline of its own before Trainer 2.2
            raise KfvisionError(
                f"The {self} has run for the {self._deadline_s} s of the chart's training.deadlineSeconds. "
                "A new run goes on from here."
            )
        is_missing = self._missing_since is not None and time.monotonic() - self._missing_since > _MISSING_FOR_S
        if is_missing or "deletionTimestamp" in self._object.get("metadata", {}):
            raise KfvisionError(f"The {self} was deleted. A new run goes on from its last checkpoint.")

    @property
    def _active_s(self) -> float:
        """Since it was made, or last left its queue."""
        conditions = self._object.get("status", {}).get("conditions", ())
        if not self._object or self.is_queued or condition(self._object, "Suspended"):
            return 0
        resumed = [one["lastTransitionTime"] for one in conditions if one["type"] == "Suspended"]
        since = max([self._object["metadata"]["creationTimestamp"], *resumed])
        return (datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds()

    @property
    def has_succeeded(self) -> bool:
        return condition(self._object, "Succeeded", "Complete") is not None

    @property
    def is_queued(self) -> bool:
        spec = self._object.get("spec", {})
        return bool(spec.get("suspend") or spec.get("runPolicy", {}).get("suspend"))

    def warnings(self) -> dict[str, str]:
        """The events of the job and its pods, by the object's name."""
        try:
            events = self._api.list(EVENTS, fieldSelector="type=Warning")
        except KfvisionError:
            return {}
        created_at = self._object.get("metadata", {}).get("creationTimestamp", "")
        return {
            event["involvedObject"]["name"]: f"{event['reason']}: {event['message']}"
            for event in sorted(events, key=_time_of)
            if event["involvedObject"].get("name", "").startswith(self.name) and _time_of(event) >= created_at
        }

    def stream_log(self, pod: str) -> None:
        """Each call asks for what is new, so there is no connection to lose."""
        through = self._streamed_through.get(pod, "")
        since = {"sinceTime": through} if through else {"tailLines": _LAST_LINES}
        with suppress(KfvisionError):
            for line in self._api.log(pod, container=self.kind.container, timestamps="true", **since).split("\n"):
                stamp, _, text = line.partition(" ")
                if stamp[:1].isdigit() and stamp > through:
                    log.info("[%s] %s", pod, text)
                    self._streamed_through[pod] = stamp

    def last_lines(self, pod: str, previous: bool) -> str:
        options = {"container": self.kind.container, "tailLines": _LAST_LINES, "previous": str(previous).lower()}
        try:
            text = self._api.log(pod, **options).rstrip()
        except KfvisionError:
            return ""
        return f"The last lines of {pod}:\n{text}" if text else ""


def as_member(pod: Object, container: str) -> WorkerPod | None:
    """None unless its container runs."""
    status = _status_of(pod, container)
    if "running" not in status.get("state", {}) or not pod["status"].get("podIP") or _is_lost(pod):
        return None
    return WorkerPod(pod["status"]["podIP"], pod["metadata"]["name"], pod["metadata"]["uid"], status["restartCount"])


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def why_it_waits(pod: Object, container: str) -> str | None:
    """None for a pod that is merely on its way."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for one in status.get("conditions", ()):
        if (one["type"], one["status"]) == ("PodScheduled", "False"):
            return f"Pod {name} cannot be scheduled: {_sentence(one)} {_TO_BE_SCHEDULED}"
    for one in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = one.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _PULL_FAILURES:
            return (
                f"Pod {name} cannot pull {one['image']}: {_sentence(waiting)} Check the chart's image and pullSecrets."
            )
        if waiting.get("reason") not in (None, "CrashLoopBackOff", *_ON_THEIR_WAY):
            return f"Pod {name} cannot start: {_sentence(waiting)}"
    return None if as_member(pod, container) else why_it_ended(pod, container)


def why_it_ended(pod: Object, container: str) -> str | None:
    """Of its latest container that failed."""
    name, status = pod["metadata"]["name"], _status_of(pod, container)
    if _is_lost(pod):
        return (
            f"Pod {name} is on the node {pod['spec']['nodeName']}, which has stopped answering. "
            "It is replaced once that node is back, deleted, or tainted node.kubernetes.io/out-of-service."
        )
    if pod.get("status", {}).get("reason"):
        return f"Pod {name} ended as {pod['status']['reason']}: {_sentence(pod['status'])}"
    end = status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated")
    if end and end.get("reason") == "OOMKilled":
        return f"Pod {name} ran out of memory (OOMKilled). {_MORE_MEMORY}"
    if end and end["exitCode"] and not is_leaving(pod):
        return f"Pod {name} ended with exit status {end['exitCode']}."
    return None


def _is_lost(pod: Object) -> bool:
    """A silent node leaves its containers' states as they were. The control plane only takes Ready away."""
    conditions = {one["type"]: one for one in pod.get("status", {}).get("conditions", ())}
    ready, containers = conditions.get("Ready", {}), conditions.get("ContainersReady", {})
    is_gated = ready.get("reason") == "ReadinessGatesNotReady"
    return containers.get("status") == "True" and ready.get("status") != "True" and not is_gated


def _status_of(pod: Object, container: str) -> Object:
    return next((one for one in pod.get("status", {}).get("containerStatuses", ()) if one["name"] == container), {})


def _sentence(state: Object) -> str:
    return f"{(state.get('message') or state.get('reason', '')).strip().rstrip('.')}."


def _time_of(event: Object) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
