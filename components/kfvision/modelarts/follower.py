"""A node other than the first: it runs torchrun for each attempt, and passes its workers' reports on."""

import itertools
import time
from dataclasses import asdict
from typing import Any

from kfvision import progress
from kfvision.errors import Stopped, error_of
from kfvision.modelarts.link import Link
from kfvision.modelarts.topology import Topology
from kfvision.training.agent import Agent
from kfvision.training.checkpoint_files import delete_checkpoints
from kfvision.training.folder import TrainingFolder

_POLL_S = 0.5


def follow(folder: TrainingFolder, topology: Topology, link: Link, grace_s: float) -> None:
    agent: Agent | None = None
    attempt, beats = 0, itertools.count()
    try:
        while True:
            has_ended = agent is None or agent.has_ended(0)
            state = {"attempt": attempt, "has_ended": has_ended, "reports": list(map(asdict, folder.read_reports()))}
            link.say(f"node/{topology.node}", {"training": folder.store.name, "beat": next(beats), **state})
            if (order := link.hear("order")).get("end"):
                return _leave(order)
            if agent and order.get("attempt") != attempt:
                agent.end(grace_s=0)
            if order and order["attempt"] != attempt:
                attempt, agent = order["attempt"], _start(folder, topology, link, order)
            time.sleep(_POLL_S)
    except Stopped:
        if agent:
            agent.end(grace_s)
        raise
    finally:
        if agent:
            agent.end(grace_s=0)


def _start(folder: TrainingFolder, topology: Topology, link: Link, order: dict[str, Any]) -> Agent:
    progress.note(f"Attempt {order['attempt']}: node {topology.node} of {topology.nodes}.")
    folder.clear_reports()
    delete_checkpoints(folder.checkpoints)
    if order["checkpoint"]:
        link.receive_file(folder.checkpoints, *order["checkpoint"])
    agent = Agent(topology.workers_per_node, {})
    agent.start(folder.store.uri, topology.torchrun_options())
    return agent


def _leave(order: dict[str, Any]) -> None:
    if order["exit_status"] > 128:
        raise Stopped(order["exit_status"] - 128)
    if order["error"] is not None:
        raise error_of(order["exit_status"], f"The first node failed: {order['error']}")
