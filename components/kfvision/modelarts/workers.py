"""The workers of all nodes, as the first node's launcher sees them."""

import itertools
import logging
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from kfvision.errors import InputError, KfvisionError, Stopped, error_of
from kfvision.launch.health import cause_of_failure
from kfvision.launch.local import LocalGroup
from kfvision.launch.torchrun import Torchrun
from kfvision.modelarts.nodes import Link, Topology
from kfvision.training.checkpoint_files import (
    DamagedCheckpoint,
    delete_checkpoints,
    key_of,
    read_checkpoint,
    saved_steps,
)
from kfvision.training.folder import Failure, Report, TrainingFolder

log = logging.getLogger(__name__)


# MERGED: A node other than the first: it runs torchrun for each attempt, and passes its workers' reports on.

_POLL_S = 0.5


def follow(folder: TrainingFolder, topology: Topology, link: Link, grace_s: float) -> None:
    torchrun: Torchrun | None = None
    attempt, beats = 0, itertools.count()
    try:
        while True:
            has_ended = torchrun is None or torchrun.has_ended(0)
            state = {"attempt": attempt, "has_ended": has_ended, "reports": list(map(asdict, folder.read_reports()))}
            link.say(f"node/{topology.node}", {"training": folder.store.name, "beat": next(beats), **state})
            if (order := link.hear("order")).get("end"):
                return _leave(order)
            if torchrun and order.get("attempt") != attempt:
                torchrun.end(grace_s=0)
            if order and order["attempt"] != attempt:
                attempt, torchrun = order["attempt"], _start(folder, topology, link, order)
            time.sleep(_POLL_S)
    except Stopped:
        if torchrun:
            torchrun.end(grace_s)
        raise
    finally:
        if torchrun:
            torchrun.end(grace_s=0)


def _start(folder: TrainingFolder, topology: Topology, link: Link, order: dict[str, Any]) -> Torchrun:
    log.info(f"Attempt {order['attempt']}: node {topology.node} of {topology.nodes}.")
    folder.clear_reports()
    delete_checkpoints(folder.checkpoints)
    if order["checkpoint"]:
        link.receive_file(folder.checkpoints, *order["checkpoint"])
    return Torchrun(folder, topology.workers_per_node, topology.torchrun_options())


def _leave(order: dict[str, Any]) -> None:
    if order["exit_status"] > 128:
        raise Stopped(order["exit_status"] - 128)
    if order["error"] is not None:
        raise error_of(order["exit_status"], f"The first node failed: {order['error']}")


# MERGED: (the main part)

_SILENT_S = 120
_PREPARING_S = 24 * 3600
_FOLLOWING_S = 10  # for the other nodes to end by themselves, and say why


def wait_for_followers(link: Link, topology: Topology, training_id: str) -> None:
    deadline = time.monotonic() + _PREPARING_S
    for node in range(1, topology.nodes):
        if not link.hear(f"node/{node}"):
            log.info(f"Waiting for node {node} to prepare the data.")
        while not (word := link.hear(f"node/{node}")):
            if link.hear(f"gone/{node}") and not link.hear(f"node/{node}"):
                raise KfvisionError(f"Node {node} was stopped while it prepared the data. Start the job again.")
            if time.monotonic() > deadline:
                raise KfvisionError(f"Node {node} has not prepared the data in a day. See its log.")
            time.sleep(0.5)
        _check(word, node)
        if word["training"] != training_id:
            raise InputError(
                f"Nodes 0 and {node} have different data, recipes or weights. Run again with them at rest."
            )


def dismiss_followers(link: Link, topology: Topology, error: BaseException | None) -> None:
    """The store ends with this process, so they get a moment to hear it."""
    link.say("order", {"end": True, "error": error and str(error), "exit_status": getattr(error, "exit_status", 1)})
    deadline = time.monotonic() + _FOLLOWING_S
    while time.monotonic() < deadline and not all(link.hear(f"gone/{node}") for node in range(1, topology.nodes)):
        time.sleep(0.1)


class NodesGroup(LocalGroup):
    def __init__(self, folder: TrainingFolder, topology: Topology, link: Link, grace_s: float) -> None:
        super().__init__(folder, topology.workers_per_node, grace_s)
        self._topology, self._link, self._attempt = topology, link, 0
        self._heard: dict[int, tuple[int, float]] = {}

    def start(self) -> int:
        self._attempt += 1
        self._link.say("order", {"attempt": self._attempt, "checkpoint": self._send_checkpoint()})
        self._heard = {}
        return super().start() * self._topology.nodes

    def has_ended(self) -> bool:
        has_ended = super().has_ended()
        self._relay()
        return has_ended or any(report.failure for report in self._folder.read_reports())

    def end(self, hangs: bool) -> None:
        deadline = time.monotonic() + (0 if hangs else _FOLLOWING_S)
        while time.monotonic() < deadline and not (super().has_ended() & self._relay()):
            time.sleep(0.1)
        self._link.say("order", {})
        super().end(hangs)

    def cause(self, hang: Failure | None) -> Failure:
        workers = self._workers * self._topology.nodes
        return super().cause(hang or cause_of_failure(self._folder.read_reports(), workers))

    def evidence(self) -> str:
        return "The first node's workers.log is with the results. The other nodes' workers write to their own logs."

    def _rendezvous(self) -> tuple[list[str], dict[str, str]]:
        return self._topology.torchrun_options(), {}

    def _send_checkpoint(self) -> tuple[str, int] | None:
        """The one that this node's workers will resume from."""
        for step in reversed(saved_steps(self._folder.checkpoints)):
            with suppress(DamagedCheckpoint):
                read_checkpoint(self._folder.checkpoints, key_of(step))
                return key_of(step), self._link.send_file(self._folder.checkpoints, key_of(step))
        return None

    def _relay(self) -> bool:
        """Puts the others' reports beside ours. Gives whether all their workers have ended."""
        ended = 0
        for node in range(1, self._topology.nodes):
            word = self._link.hear(f"node/{node}")
            _check(word, node)
            if word["beat"] != self._heard.get(node, (None,))[0]:
                self._heard[node] = word["beat"], time.monotonic()
            elif time.monotonic() - self._heard[node][1] > _SILENT_S:
                raise KfvisionError(f"Node {node} has stopped answering. The job's next start goes on from here.")
            if word["attempt"] == self._attempt:
                ended += word["has_ended"]
                for report in word["reports"]:
                    self._folder.write_report(Report.from_json(report))
        return ended == self._topology.nodes - 1


def _check(word: dict[str, object], node: int) -> None:
    if "error" in word:
        raise KfvisionError(f"Node {node} failed: {word['error']}")
