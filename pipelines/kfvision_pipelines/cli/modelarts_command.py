"""`modelarts`."""

import logging
import os
import re
import tempfile
from typing import Any, NamedTuple

from kfvision.errors import InputError
from kfvision.modelarts.job import run_node
from kfvision.modelarts.nodes import Topology
from kfvision.tasks import load_task
from kfvision_pipelines.cli import summary

log = logging.getLogger("kfvision")

_SCRATCH_DISK = "/cache"


class Request(NamedTuple):
    data_url: str
    train_url: str
    weights_url: str
    recipe: str
    name: str
    overrides: list[str]
    workspace: str
    port: int
    other_words: list[str]


def run(request: Request) -> tuple[dict[str, Any], str]:
    for option, value in (("--data_url", request.data_url), ("--train_url", request.train_url)):
        if not value.strip():
            raise InputError(f"{option} is empty. Give a folder, or obs://BUCKET/FOLDER.")
    recipe, overrides = _read_other_words(request.other_words)
    task = load_task(recipe or request.recipe, [*overrides, *request.overrides], request.name)
    topology = Topology.from_environment(request.port)
    disk = _SCRATCH_DISK if os.access(_SCRATCH_DISK, os.W_OK) else tempfile.gettempdir()
    # All nodes get one command, and may get one mount.
    workspace = (request.workspace or f"{disk}/kfvision-{os.getuid()}") + f"/node-{topology.node}"
    result = run_node(task, topology, request.data_url, request.train_url, workspace, request.weights_url)
    return result, summary.closing(result, [])


def _read_other_words(words: list[str]) -> tuple[str, list[str]]:
    """A recipe, and overrides. ModelArts passes hyperparameters as --NAME=VALUE or --NAME VALUE, and adds its own."""
    recipe, overrides, rest = "", [], list(words)
    while rest:
        word = rest.pop(0)
        if option := re.fullmatch(r"--([^=]+)(?:=(.*))?", word, re.DOTALL):
            takes_next = option[2] is None and rest and not rest[0].startswith("--")
            value = rest.pop(0) if takes_next else option[2]
            if "." not in option[1]:
                log.info(f"Ignored the option --{option[1]}.")
            elif value is None:
                raise InputError(f"--{option[1]} has no value. Write --{option[1]}=VALUE.")
            else:
                overrides.append(f"{option[1]}={value}")
        elif recipe or re.match(r"-|[\w.]+=", word):
            raise InputError(f"'{word}' is not understood. Set a recipe key as --train.epochs=5.")
        else:
            recipe = word
    return recipe, overrides
