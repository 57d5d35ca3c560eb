"""The nodes of a ModelArts job. The first leads the training, and the others follow its orders."""

import itertools
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Any, NamedTuple

from kfvision.errors import InputError, KfvisionError, Stopped, error_of
from kfvision.launch.heartbeat import (
    Failure,
    Heartbeat,
    cause_of_failure,
    clear_heartbeats,
    read_heartbeats,
    write_heartbeat,
)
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
from kfvision.training.training_folder import Job, TrainingFolder

log = logging.getLogger(__name__)

_JOINING_S = 3600  # nodes finish fetching their input at different times
_CHUNK_BYTES = 4 * 2**20  # the store takes no value of more than 8 MiB
_POLL_S = 0.5
_SILENT_S = 120  # then a node counts as lost
_PREPARING_S = 24 * 3600
_FOLLOWING_S = 10  # for the other nodes to end by themselves, and say why


class Topology(NamedTuple):
    nodes: int
    node: int
    workers_per_node: int
    first_host: str
    port: int

    @classmethod
    def from_environment(cls, port: int) -> "Topology":
        nodes, workers = (
            max(1, _number_from_environment("MA_NUM_HOSTS", "1")),
            max(1, _number_from_environment("MA_NUM_GPUS", "0")),
        )
        if nodes == 1:  # then the others mean nothing
            return cls(1, 0, workers, "127.0.0.1", port)
        index, host = (
            _number_from_environment("VC_TASK_INDEX", ""),
            os.environ.get("VC_WORKER_HOSTS", "").partition(",")[0].strip(),
        )
        if not host or index >= nodes:
            raise InputError(f"MA_NUM_HOSTS is {nodes}. Set VC_WORKER_HOSTS, and VC_TASK_INDEX to less than that.")
        return cls(nodes, index, workers, host, port)

    def torchrun_options(self) -> list[str]:
        place = [f"--nnodes={self.nodes}", f"--node-rank={self.node}"]
        return [*place, f"--master-addr={self.first_host}", f"--master-port={self.port + 1}"]


class Link:
    """What the nodes' launchers say to each other, through a key-value store on the first node."""

    def __init__(self, topology: Topology) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self.attempts = itertools.count(1)  # over a time budget's trial and the training together
        self._where, is_first = f"{topology.first_host}:{topology.port}", topology.node == 0
        if not is_first:
            _wait_for_port(topology.first_host, topology.port)
        with self._explaining():
            self._store = TCPStore(
                topology.first_host, topology.port, None, is_first, timedelta(minutes=5), wait_for_workers=False
            )

    def put(self, key: str, value: dict[str, Any]) -> None:
        with self._explaining():
            self._store.set(key, json.dumps(value))

    def get(self, key: str) -> dict[str, Any]:
        """Empty until something is put there."""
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


class NodesGroup(LocalGroup):
    """The workers of all nodes, as the first node's launcher sees them."""

    def __init__(self, folder: TrainingFolder, topology: Topology, link: Link, grace_s: float) -> None:
        super().__init__(folder, topology.workers_per_node, grace_s)
        self._topology, self._link, self._attempt = topology, link, 0
        self._heard: dict[int, tuple[int, float]] = {}

    def start(self) -> int:
        self._attempt, job = next(self._link.attempts), self._folder.read_job()
        self._link.put("job", asdict(job))
        self._link.put("order", {"attempt": self._attempt, "training": job.id, "checkpoint": self._send_checkpoint()})
        self._heard = {}
        return super().start() * self._topology.nodes

    def has_ended(self) -> bool:
        has_ended = super().has_ended()
        self._relay()
        return has_ended or any(heartbeat.failure for heartbeat in read_heartbeats(self._folder))

    def end(self, hangs: bool) -> None:
        deadline = time.monotonic() + (0 if hangs else _FOLLOWING_S)
        while time.monotonic() < deadline:
            ours_have_ended, theirs_have_ended = super().has_ended(), self._relay()
            if ours_have_ended and theirs_have_ended:
                break
            time.sleep(0.1)
        self._link.put("order", {})
        super().end(hangs)

    def cause(self, hang: Failure | None) -> Failure:
        workers = self._workers * self._topology.nodes
        return super().cause(hang or cause_of_failure(read_heartbeats(self._folder), workers))

    def evidence(self) -> str:
        return "The first node's workers.log is with the results. The other nodes' workers write to their own logs."

    def _rendezvous(self) -> tuple[list[str], dict[str, str]]:
        return self._topology.torchrun_options(), {}

    def _send_checkpoint(self) -> tuple[str, int] | None:
        """The one that this node's workers will resume from."""
        for step in reversed(saved_steps(self._folder.checkpoints)):
            try:
                read_checkpoint(self._folder.checkpoints, key_of(step))
            except DamagedCheckpoint:
                continue
            return key_of(step), self._link.send_file(self._folder.checkpoints, key_of(step))
        return None

    def _relay(self) -> bool:
        """Puts the others' heartbeats beside ours. Gives whether all their workers have ended."""
        ended = 0
        for node in range(1, self._topology.nodes):
            state = self._link.get(f"node/{node}")
            _raise_if_failed(state, node)
            if state["beat"] != self._heard.get(node, (None,))[0]:
                self._heard[node] = state["beat"], time.monotonic()
            elif time.monotonic() - self._heard[node][1] > _SILENT_S:
                raise KfvisionError(f"Node {node} has stopped answering. The job's next start goes on from here.")
            if state["attempt"] == self._attempt:
                ended += state["has_ended"]
                for heartbeat in state["heartbeats"]:
                    write_heartbeat(self._folder, Heartbeat.from_json(heartbeat))
        return ended == self._topology.nodes - 1


def wait_for_followers(link: Link, topology: Topology, training_id: str) -> None:
    deadline = time.monotonic() + _PREPARING_S
    for node in range(1, topology.nodes):
        if not link.get(f"node/{node}"):
            log.info("Waiting for node %s to prepare the data.", node)
        while not (state := link.get(f"node/{node}")):
            if link.get(f"gone/{node}") and not link.get(f"node/{node}"):
                raise KfvisionError(f"Node {node} was stopped while it prepared the data. Start the job again.")
            if time.monotonic() > deadline:
                raise KfvisionError(f"Node {node} has not prepared the data in a day. See its log.")
            time.sleep(0.5)
        _raise_if_failed(state, node)
        if state["training"] != training_id:
            raise InputError(
                f"Nodes 0 and {node} have different data, recipes or weights. Run again with them at rest."
            )


def dismiss_followers(link: Link, topology: Topology, error: BaseException | None) -> None:
    """The store ends with this process, so they get a moment to hear it."""
    link.put("order", {"end": True, "error": error and str(error), "exit_status": getattr(error, "exit_status", 1)})
    deadline = time.monotonic() + _FOLLOWING_S
    while time.monotonic() < deadline and not all(link.get(f"gone/{node}") for node in range(1, topology.nodes)):
        time.sleep(0.1)


def follow(folder: TrainingFolder, topology: Topology, link: Link, grace_s: float) -> None:
    """On a node other than the first: run torchrun for each attempt, and pass the workers' heartbeats on."""
    torchrun: Torchrun | None = None
    attempt, beats = 0, itertools.count()
    try:
        while True:
            has_ended = torchrun is None or torchrun.has_ended(0)
            state = {
                "attempt": attempt,
                "has_ended": has_ended,
                "heartbeats": list(map(asdict, read_heartbeats(folder))),
            }
            link.put(f"node/{topology.node}", {"training": folder.store.name, "beat": next(beats), **state})
            order = link.get("order")
            if order.get("end"):
                _raise_what_ended_the_job(order)
                return
            if torchrun and order.get("attempt") != attempt:
                torchrun.end(grace_s=0)
            if order and order["attempt"] != attempt:
                if order["training"] != folder.store.name:  # only the first node knows what a time budget came to
                    folder = TrainingFolder(folder.workspace.training(order["training"]))
                    folder.write_job(Job.from_json(link.get("job")))
                attempt, torchrun = order["attempt"], _start_attempt(folder, topology, link, order)
            time.sleep(_POLL_S)
    except Stopped:
        if torchrun:
            torchrun.end(grace_s)
        raise
    finally:
        if torchrun:
            torchrun.end(grace_s=0)


def _number_from_environment(name: str, default: str) -> int:
    text = os.environ.get(name, "").strip() or default
    if not text.isdecimal():
        raise InputError(f"{name} is '{text}'. Set it to a whole number, as ModelArts does.")
    return int(text)


def _wait_for_port(host: str, port: int) -> None:
    """torch's own waiting takes no signal."""
    log.info("Waiting for the first node, at %s:%s.", host, port)
    deadline = time.monotonic() + _JOINING_S
    while time.monotonic() < deadline:
        try:
            with socket.create_connection((host, port), timeout=5):
                return
        except OSError:
            time.sleep(1)
    raise KfvisionError(f"The first node has not come up at {host}:{port} in an hour. See its log.")


def _start_attempt(folder: TrainingFolder, topology: Topology, link: Link, order: dict[str, Any]) -> Torchrun:
    log.info("Attempt %s: node %s of %s.", order["attempt"], topology.node, topology.nodes)
    clear_heartbeats(folder)
    delete_checkpoints(folder.checkpoints)
    if order["checkpoint"]:
        link.receive_file(folder.checkpoints, *order["checkpoint"])
    return Torchrun(folder, topology.workers_per_node, topology.torchrun_options())


def _raise_what_ended_the_job(order: dict[str, Any]) -> None:
    if order["exit_status"] > 128:
        raise Stopped(order["exit_status"] - 128)
    if order["error"] is not None:
        raise error_of(order["exit_status"], f"The first node failed: {order['error']}")


def _raise_if_failed(state: dict[str, object], node: int) -> None:
    if "error" in state:
        raise KfvisionError(f"Node {node} failed: {state['error']}")
