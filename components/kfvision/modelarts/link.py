"""What the nodes' launchers say to each other, through a key-value store on the first node."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from kfvision import progress
from kfvision.errors import KfvisionError
from kfvision.modelarts.topology import Topology
from kfvision.storage import Store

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
    progress.note(f"Waiting for the first node, at {host}:{port}.")
    deadline = time.monotonic() + _JOINING_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), timeout=5):
            return
        time.sleep(1)
    raise KfvisionError(f"The first node has not come up at {host}:{port} in an hour. See its log.")
