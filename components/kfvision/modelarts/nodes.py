"""The job's nodes, from the variables that ModelArts sets."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

from kfvision.errors import InputError, KfvisionError
from kfvision.storage import Store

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
