"""The job's nodes, from the variables that ModelArts sets."""

import itertools
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any, NamedTuple

from kfvision.errors import InputError, KfvisionError, Stopped, error_of
from kfvision.launch.heartbeat import cause_of_failure
from kfvision.launch.local import LocalGroup
from kfvision.launch.torchrun import Torchrun
from kfvision.storage import Store
from kfvision.training.checkpoint_files import (
    DamagedCheckpoint,
    delete_checkpoints,
    key_of,
    read_checkpoint,
    saved_steps,
)
from kfvision.training.training_folder import Failure, Report, TrainingFolder

log = logging.getLogger(__name__)


class Topology(NamedTuple):
    nodes: int
    node: int
    workers_per_node: int
    first_host: str
    port: int

    @classmethod
    def from_environment(cls, port: int) -> "Topology":
        nodes, workers = max(1, _number("MA_NUM_HOSTS", "1")), max(1, _number("MA_NUM_GPUS", "0"))
        if nodes == 1:  # then the others mean nothing
            return cls(1, 0, workers, "127.0.0.1", port)
        index, host = _number("VC_TASK_INDEX", ""), os.environ.get("VC_WORKER_HOSTS", "").partition(",")[0].strip()
        if not host or index >= nodes:
            raise InputError(f"MA_NUM_HOSTS is {nodes}. Set VC_WORKER_HOSTS, and VC_TASK_INDEX to less than that.")
        return cls(nodes, index, workers, host, port)

    def torchrun_options(self) -> list[str]:
        place = [f"--nnodes={self.nodes}", f"--node-rank={self.node}"]
        return [*place, f"--master-addr={self.first_host}", f"--master-port={self.port + 1}"]


def _number(name: str, default: str) -> int:
    if not (text := os.environ.get(name, "").strip() or default).isdecimal():
        raise InputError(f"{name} is '{text}'. Set it to a whole number, as ModelArts does.")
    return int(text)


# MERGED: What the nodes' launchers say to each other, through a key-value store on the first node.

_JOINING_S = 3600  # nodes finish fetching their input at different times
_CHUNK_BYTES = 4 * 2**20  # the store takes no value of more than 8 MiB


class Link:
    def __init__(self, topology: Topology) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self._where, is_first = f"{topology.first_host}:{topology.port}", topology.node == 0
        if not is_first:
            _wait_for_port(topology.first_host, topology.port)
        with self._explaining():
            self._store = TCPStore(
                topology.first_host, topology.port, None, is_first, timedelta(minutes=5), wait_for_workers=False
            )

    def say(self, key: str, value: dict[str, Any]) -> None:
        with self._explaining():
            self._store.set(key, json.dumps(value))

    def hear(self, key: str) -> dict[str, Any]:
        """Empty until something is said."""
        with self._explaining():
            return dict(json.loads(self._store.get(key))) if self._store.check([key]) else {}

    def send_file(self, store: Store, key: str) -> int:
        """Gives the number of chunks."""
        offsets = range(0, store.entry(key).size, _CHUNK_BYTES)
        for number, offset in enumerate(offsets):
            with self._explaining():
                self._store.set(f"chunk/{number}", bytes(store.read_range(key, offset, _CHUNK_BYTES)))  # type: ignore[arg-type]
        return len(offsets)

    def receive_file(self, store: Store, key: str, chunks: int) -> None:
        with store.writing(key) as path, path.open("wb") as file, self._explaining():
            file.writelines(self._store.get(f"chunk/{number}") for number in range(chunks))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise KfvisionError(f"The first node's launcher, at {self._where}, fails: {cause}. See its log.") from None


def _wait_for_port(host: str, port: int) -> None:
    """torch's own waiting takes no signal."""
    log.info(f"Waiting for the first node, at {host}:{port}.")
    deadline = time.monotonic() + _JOINING_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), timeout=5):
            return
        time.sleep(1)
    raise KfvisionError(f"The first node has not come up at {host}:{port} in an hour. See its log.")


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
