"""`modelarts`."""

import os
import re
import tempfile
from typing import Any, NamedTuple

from kfvision import progress
from kfvision.errors import InputError
from kfvision.modelarts.job import run_node
from kfvision.modelarts.topology import Topology
from kfvision.tasks import load_task
from kfvision_pipelines.cli import summary

_SCRATCH_DISK = "/cache"


class Request(NamedTuple):
    data_url: str
    train_url: str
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
    recipe, words = request.recipe, request.other_words
    if words and not words[0].startswith("-"):
        recipe, *words = words
    task = load_task(recipe, [*_recipe_keys_among(words), *request.overrides], request.name)
    topology = Topology.from_environment(request.port)
    disk = _SCRATCH_DISK if os.access(_SCRATCH_DISK, os.W_OK) else tempfile.gettempdir()
    workspace = request.workspace or f"{disk}/kfvision-{os.getuid()}-node-{topology.node}"
    result = run_node(task, topology, request.data_url, request.train_url, workspace)
    return result, summary.closing(result, [])


def _recipe_keys_among(words: list[str]) -> list[str]:
    """ModelArts passes each hyperparameter as --NAME=VALUE or --NAME VALUE, and adds some of its own."""
    overrides = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if option := re.fullmatch(r"--([^=]+)(?:=(.*))?", word, re.DOTALL):
            if "." in option[1]:
                overrides.append(f"{option[1]}={following if option[2] is None else option[2]}")
            else:
                progress.note(f"Ignored the option --{option[1]}.")
    return overrides
