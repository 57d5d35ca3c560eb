"""The job's nodes, from the variables that ModelArts sets."""

import os
from typing import NamedTuple

from kfvision.errors import InputError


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
