"""A training's workers as the pods of a job. This waits for pods, orders each attempt, and notes lost pods."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from kfvision.errors import KfvisionError, Stopped, Unavailable, error_of
from kfvision.launch.heartbeat import Failure, cause_of_failure, clear_heartbeats, read_heartbeats
from kfvision.launch.kubernetes.manifests import JobRequest
from kfvision.launch.kubernetes.rendezvous import Rendezvous, WorkerPod
from kfvision.launch.kubernetes.resources import DISK
from kfvision.launch.kubernetes.site import Site
from kfvision.launch.kubernetes.training_job import ClusterJob, as_member, is_leaving, why_it_ended, why_it_waits
from kfvision.storage import Store
from kfvision.storage.records import read_record, write_record
from kfvision.training.training_folder import TrainingFolder

log = logging.getLogger(__name__)

_PODS_POLL_S = 1
_WAIT_FOR_ALL_S = 30  # before an elastic job starts with fewer
_SLOW_AFTER_S = 20  # then the pods' events are logged too
_POLL_S = 1.5
_FOLLOWING_S = 10  # for the other nodes to end by themselves, and say why
_KILLING_S = 15  # for a pod to kill its workers, and report that
_SETTLING_S = 30  # with no new pod, before a group grows to less than its full size


class ClusterGroup:
    """A `supervisor.Group`. The operator keeps the pods running, and this decides which of them train."""

    def __init__(self, folder: TrainingFolder, site: Site, request: JobRequest) -> None:
        self._folder, self._site, self._settings, self._request = folder, site, site.settings, request
        self._job, self._rendezvous = ClusterJob(site, request), Rendezvous(folder.store)
        self._order = self._rendezvous.read()
        self._ordering, self._closing = threading.Lock(), threading.Event()
        self._heartbeat = threading.Thread(target=copy_context().run, args=[self._keep_beating], daemon=True)
        self._has_let_go = False
        self._pod_losses: dict[WorkerPod, str] = {}
        self._evidence = ""
        self._ready_since = (0, time.monotonic())

    def __enter__(self) -> "ClusterGroup":
        self._heartbeat.start()
        try:
            self._job.create_or_attach()
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, *_: object) -> None:
        self._closing.set()
        self._let_go(error)

    def _let_go(self, error: BaseException | None) -> None:
        """The job stays if the step's retry may attach to it. Should none come, the run's end deletes it."""
        if self._has_let_go:
            return
        self._has_let_go = True
        if isinstance(error, Unavailable) or (isinstance(error, Stopped) and self._site.is_losing_its_pod()):
            return
        try:
            self._job.delete()
        except KfvisionError as failure:
            log.warning("The %s is left to end by itself. %s", self._job, failure)

    def start(self) -> int:
        self._job.refresh()
        order = self._order
        if order.stop_within_s is not None or not order.members or set(order.members) - set(_ready_members(self._job)):
            self._stop(within_s=0)
            nodes = range(self._request.min_nodes(self._settings), self._request.nodes + 1)
            members = wait_for_pods(self._job, nodes, self._settings.start_timeout_seconds, self._is_unfinished)
            clear_heartbeats(self._folder)
            self._write_order(attempt=order.attempt + 1, members=members, stop_within_s=None)
        self._pod_losses = {}
        if self._order.members:
            log.info("%s pods run, with worker 0 in %s.", len(self._order.members), self._order.members[0].name)
        return self._workers

    def has_ended(self) -> bool:
        time.sleep(_POLL_S)
        if len(self._running()) < max(1, len(self._order.members)):
            return True
        self._job.check_is_alive()
        if self._should_grow():
            self._pod_losses[self._order.members[0]] = "More pods have come."
            self._stop(within_s=self._request.grace_s)
            return True
        return False

    def end(self, hangs: bool) -> None:
        self._wait_for_all(0 if hangs else _FOLLOWING_S)
        self._stop(within_s=0)

    def abandon(self, reason: BaseException) -> None:
        """Deleting the job signals its pods. They save after this step has ended, so it cannot vouch for that."""
        if isinstance(reason, Stopped):
            self._let_go(reason)  # at once: KFP's launcher dies of the signal, and this container within a second
            reason.say("The checkpoints that the workers have written are kept")

    def cause(self, hang: Failure | None) -> Failure:
        losses = " ".join(dict.fromkeys(self._pod_losses.values()))
        if self._folder.has_stopped():
            step = self._folder.last_saved_step()
            return Failure(f"{losses or 'A worker got a signal.'} Step {step:,} is saved.", may_pass=True)
        heartbeats = read_heartbeats(self._folder)
        failure = hang or cause_of_failure(heartbeats, self._workers)
        at_fault = [one.rank // self._request.workers_per_node for one in heartbeats if one.failure == failure]
        member = next(iter(self._pod_losses), None) or self._order.members[at_fault[0] if at_fault else 0]
        now = as_member(self._job.pods.get(member.uid, {}), self._job.kind.container)
        self._evidence = self._job.last_lines(member.name, previous=now not in (None, member))
        if failure.may_pass and losses:
            return replace(failure, message=losses)
        return replace(failure, message=f"In pod {member.name}: {failure.message}") if at_fault else failure

    def evidence(self) -> str:
        return self._evidence or "The pod has gone, with its log."

    @property
    def _workers(self) -> int:
        return len(self._order.members) * self._request.workers_per_node

    def _should_grow(self) -> bool:
        """Pods often come one by one, and each restart costs a save."""
        ready = min(len(_ready_members(self._job)), self._request.nodes)
        if ready != self._ready_since[0]:
            self._ready_since = ready, time.monotonic()
        has_settled = ready == self._request.nodes or time.monotonic() - self._ready_since[1] > _SETTLING_S
        return ready > len(self._order.members) and has_settled

    def _is_unfinished(self) -> bool:
        if self._folder.read_result() is not None:
            return False
        self._folder.set_state("starting")
        return True

    def _running(self) -> list[WorkerPod]:
        """The members whose workers may still run. It notes why each of the others was lost."""
        self._job.refresh()
        ended, container, running = self._rendezvous.ended(self._order.attempt), self._job.kind.container, []
        for member in self._order.members:
            pod = self._job.pods.get(member.uid)
            is_there = pod is not None and as_member(pod, container) == member
            why = why_it_ended(pod, container) if pod and not is_there else None
            if why:
                self._pod_losses.setdefault(member, why)
            elif pod is None or is_leaving(pod):
                self._pod_losses.setdefault(member, f"Pod {member.name} was deleted or evicted.")
            if is_there and member.uid not in ended:
                running.append(member)
        if self._order.members and self._order.members[0].uid in self._job.pods and not self._job.api_failure:
            self._job.stream_log(self._order.members[0].name)
        return running

    def _stop(self, within_s: float) -> None:
        if self._order.members and self._order.stop_within_s is None:
            self._write_order(stop_within_s=within_s)
            self._wait_for_all(within_s + _KILLING_S)

    def _wait_for_all(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._running():
            time.sleep(_POLL_S / 3)

    def _write_order(self, **changes: Any) -> None:
        with self._ordering:
            self._order = replace(self._order, beat=uuid.uuid4().hex, **changes)
            self._rendezvous.write(self._order)

    def _keep_beating(self) -> None:
        while not self._closing.wait(min(10, self._settings.orphan_after_seconds / 10)):
            with suppress(KfvisionError):
                self._write_order()


def wait_for_pods(
    job: ClusterJob, nodes: range, timeout_s: float, is_needed: Callable[[], bool]
) -> tuple[WorkerPod, ...]:
    """As many pods as `nodes` allows; none if they cease to be needed. Time in a queue does not count."""
    since, said = time.monotonic(), set[str]()
    while is_needed():
        job.refresh()
        if job.has_succeeded:  # its pods gave up on an absent launcher
            job.create_or_attach()
            continue
        job.check_is_alive()
        if job.is_queued:
            since = time.monotonic()
        members, waited_s = _ready_members(job), time.monotonic() - since
        enough = nodes[0] if waited_s >= min(_WAIT_FOR_ALL_S, timeout_s) else nodes[-1]
        if len(members) >= enough and job.api_failure is None:
            return members[: nodes[-1]]

        obstacles = _obstacles(job, is_slow=waited_s >= min(_SLOW_AFTER_S, timeout_s))
        # Not at once: a node with room may be on its way, or about to fall free. Steps may not list nodes.
        of_disk = [obstacle for obstacle in obstacles if DISK in obstacle]
        patience_s = timeout_s / 2 if any(map(is_surely_the_disk, of_disk)) else timeout_s
        if of_disk and waited_s > patience_s and job.can_do_with_less_disk:
            job.ask_for_less_disk()
            since, said = time.monotonic(), set()
            continue
        if waited_s > timeout_s:
            raise KfvisionError(
                f"After {timeout_s:g} s (the chart's training.startTimeoutSeconds), {len(members)} of the {nodes[-1]} "
                f"pods of the {job} run.\n" + "\n".join([*obstacles, *_last_lines(job)])
            )
        for obstacle in obstacles:
            gist = obstacle.partition(":")[0]
            if gist not in said:
                said.add(gist)
                log.info("%s", obstacle)
        time.sleep(_PODS_POLL_S)
    return ()


@contextmanager
def giving_up_once(training: Store, site: Site) -> Iterator[None]:
    """KFP retries a step whatever its error. A training that has given up is not started again by such a retry."""
    key = f"cluster/gave-up-{site.owner['uid'] if site.owner else 'alone'}.json"
    if site.is_a_retry and training.exists(key):
        record = read_record(training, key, "training")
        raise error_of(record["exit_status"], record["message"])
    training.delete(key)  # a person who retries the run starts at 0 again
    try:
        yield
    except KfvisionError as error:
        if not isinstance(error, Unavailable):
            with suppress(KfvisionError):
                write_record(training, key, "training", {"message": str(error), "exit_status": error.exit_status})
        raise


def is_surely_the_disk(obstacle: str) -> bool:
    """The scheduler counts all nodes. Those with small disks may have no GPUs, while the right ones are only busy."""
    nodes = {name.rstrip("."): int(count) for count, name in re.findall(r"(\d+) Insufficient ([^\s,]+)", obstacle)}
    return nodes.pop(DISK, 1) > max(nodes.values(), default=0)


def _ready_members(job: ClusterJob) -> tuple[WorkerPod, ...]:
    members = (as_member(pod, job.kind.container) for pod in job.pods.values() if not is_leaving(pod))
    return tuple(sorted(member for member in members if member))


def _obstacles(job: ClusterJob, is_slow: bool) -> list[str]:
    if job.api_failure:
        return [job.api_failure]
    if job.is_queued:
        return [
            f"The {job} is suspended, and waits for its queue. `kubectl describe workloads` says why. If the quota "
            f"never has {job.requests} for each pod, lower the chart's worker.perGpu or worker.cacheGb."
        ]
    reasons = {pod["metadata"]["name"]: why_it_waits(pod, job.kind.container) for pod in job.pods.values()}
    found = [reason for reason in reasons.values() if reason]
    if is_slow:
        found += [f"{name} has the event {event}" for name, event in job.warnings().items() if not reasons.get(name)]
        if not job.pods:
            found.append(f"The {job} has no pods. Check that its operator runs, and the namespace's quota.")
    return found[:10]


def _last_lines(job: ClusterJob) -> list[str]:
    crashed = (pod for pod in job.pods.values() if why_it_ended(pod, job.kind.container))
    return [job.last_lines(pod["metadata"]["name"], previous=False) for pod in crashed][:1]
