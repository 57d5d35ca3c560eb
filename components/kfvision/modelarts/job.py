"""What each node of the job does."""

import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from kfvision import pipeline
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, KfvisionError
from kfvision.launch.accelerators import own_device
from kfvision.launch.budget import Budget
from kfvision.launch.local import WORKERS_LOG
from kfvision.launch.spec import count_workers, describe_job
from kfvision.launch.starting_weights import needs_hub
from kfvision.modelarts.nodes import Link, NodesGroup, Topology, dismiss_followers, follow, wait_for_followers
from kfvision.modelarts.outbox import Outbox
from kfvision.models.hub import NotFetched
from kfvision.registry.client import server_uri
from kfvision.steps import StepResult
from kfvision.steps.train import Outside, train
from kfvision.storage import Store, open_store
from kfvision.storage.sync import sync
from kfvision.tasks.protocol import Task
from kfvision.training.training_folder import TrainingFolder
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)


_SCRATCH_DISK = "/cache"


def run_node(
    task: Task, topology: Topology, data: str, output_uri: str, workspace: str = "", weights_uri: str = ""
) -> dict[str, Any]:
    """Gives the JSON output, which on the other nodes has only the dataset."""
    for option, value in (("--data_url", data), ("--train_url", output_uri)):
        if not value.strip():
            raise InputError(f"{option} is empty. Give a folder, or obs://BUCKET/FOLDER.")
    disk = _SCRATCH_DISK if os.access(_SCRATCH_DISK, os.W_OK) else tempfile.gettempdir()
    # All nodes get one command, and may get one mount.
    workspace = (workspace or f"{disk}/kfvision-{os.getuid()}") + f"/node-{topology.node}"
    count_workers(task, topology.nodes, topology.workers_per_node)
    if task.recipe.deploy.target != "none":
        raise InputError("A ModelArts job cannot deploy. Set deploy.target=none, and run `kfvision deploy` after it.")
    if not open_store(workspace).is_local:
        raise InputError(f"--workspace is {workspace}. Give a folder on the node's own disk, such as /cache/kfvision.")
    output, weights = open_store(output_uri), open_store(weights_uri or output_uri)
    _check_has_keys(open_store(data), output, weights)
    link = Link(topology) if topology.nodes > 1 else None
    if link and topology.node:
        return _follow(task, topology, link, data, workspace, weights)

    with ExitStack() as using_dataset:
        with ExitStack() as leading:
            if link:
                leading.push(lambda _, error, __: dismiss_followers(link, topology, error))
            _check_can_write(output)
            prepared, folder = using_dataset.enter_context(_prepared(task, topology, data, workspace, weights))
            _warn_of_a_fresh_start(output)
            model = _lead(task, topology, link, prepared.dataset.uri, folder, output)
        return _publish(task, prepared, model, output)


def read_hyperparameters(words: list[str]) -> tuple[str, list[str]]:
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


def _lead(
    task: Task, topology: Topology, link: Link | None, dataset_uri: str, folder: TrainingFolder, output: Store
) -> StepResult:
    if link:
        wait_for_followers(link, topology, folder.store.name)
    group_for = (lambda folder: NodesGroup(folder, topology, link, task.recipe.faults.grace_s)) if link else None
    trainings = output.child("trainings")
    outside = Outside(output.child("budgets"), lambda folder: Outbox(folder, trainings.child(folder.store.name)))
    try:
        return train(task, dataset_uri, topology.nodes, topology.workers_per_node, group_for=group_for, outside=outside)
    except KfvisionError:
        if task.recipe.train.time_budget_minutes and folder.store.exists(WORKERS_LOG):  # of a trial that failed
            with suppress(KfvisionError):
                trainings.child(folder.store.name).write(WORKERS_LOG, folder.store.read(WORKERS_LOG))
        raise


def _follow(task: Task, topology: Topology, link: Link, data: str, workspace: str, weights: Store) -> dict[str, Any]:
    try:
        with _prepared(task, topology, data, workspace, weights) as (prepared, folder):
            follow(folder, topology, link, task.recipe.faults.grace_s)
    except Exception as error:
        with suppress(KfvisionError):
            link.put(f"node/{topology.node}", {"error": str(error)})
        raise
    finally:
        with suppress(KfvisionError):
            link.put(f"gone/{topology.node}", {"gone": True})
    return prepared.dataset.summary


def _publish(task: Task, prepared: pipeline.Prepared, model: StepResult, output: Store) -> dict[str, Any]:
    output.delete("result.json")  # an earlier job's would vouch for a model that is being replaced
    sync(model.uri, output.uri_of("model"))
    # A registry on this node's disk would end with the job.
    result = pipeline.score_and_register(task, prepared, model, registers=bool(server_uri()))
    result["training"]["bundle"] = output.uri_of("model")
    if "report" in result:
        sync(result["report"], output.uri_of("report.html"))
        result["report"] = output.uri_of("report.html")
    output.write("result.json", json.dumps(result, indent=1).encode())
    return result


@contextmanager
def _prepared(
    task: Task, topology: Topology, data: str, workspace: str, weights: Store
) -> Iterator[tuple[pipeline.Prepared, TrainingFolder]]:
    """Results are named by their content, so all nodes arrive at one training, or at one time budget's trial."""
    # Before the data, which may take hours.
    own_device(task.recipe.train.device, 0, topology.workers_per_node, topology.nodes * topology.workers_per_node)
    with _fetched_weights(task, weights, open_store(workspace)), pipeline.prepared(task, data, workspace) as prepared:
        dataset = Dataset.open(prepared.dataset.uri)
        has_budget = task.recipe.train.time_budget_minutes
        job = Budget(task, dataset).trial_job() if has_budget else describe_job(task, dataset)
        folder = TrainingFolder(dataset.workspace.training(job.id))
        folder.write_job(job)
        yield prepared, folder


@contextmanager
def _fetched_weights(task: Task, source: Store, workspace: Store) -> Iterator[None]:
    """Brings the weights that `kfvision fetch` stored to this node, which has no internet and a new disk in every job.

    If the block fails for want of them, its error says to put them into `source`, and not on this node.
    """
    theirs, ours = Workspace(source).weights(), Workspace(workspace).weights()
    if (needs_hub(task) or not task.is_pinned) and theirs.is_folder():
        sync(theirs.uri, ours.uri, exclude=("/copies", "/resolved"))  # those belong to that workspace's trainings
    try:
        yield
    except NotFetched as error:
        folder = f"{source.uri} is a folder of this job, so give `fetch` the OBS folder that ModelArts copies to it."
        hint = f" {folder} For an output, also set Predownload to Yes." if source.is_local else ""
        raise NotFetched(error.repository, error.cause, source.uri, hint, error.what) from error


def _check_has_keys(*stores: Store) -> None:
    """ModelArts sets OBS's address, and no keys. A public bucket or a profile needs none, so the bucket is asked."""
    if os.environ.get("OBS_ACCESS_KEY_ID") or os.environ.get("AWS_ACCESS_KEY_ID"):
        return
    for store in (one for one in stores if not one.is_local):
        try:
            store.is_folder()
        except InputError as error:
            raise InputError(
                f"{error}\nModelArts gives a job no keys. Add OBS_ACCESS_KEY_ID and OBS_SECRET_ACCESS_KEY to its "
                f"environment variables, or make {store.uri} one of its inputs or outputs, which need none."
            ) from error


def _warn_of_a_fresh_start(output: Store) -> None:
    """A job cannot tell its first start from one whose output ModelArts has not brought back."""
    if output.is_local and "MA_JOB_DIR" in os.environ and not output.child("trainings").is_folder():
        log.info(
            f"{output.uri} holds no earlier training, so this one starts at step 0. For a restarted job to go on from "
            "its checkpoints, set this output's Predownload to Yes, or give --train_url as obs://."
        )


def _check_can_write(output: Store) -> None:
    output.write(key := f".check-{uuid.uuid4().hex}", b"")
    output.read(key)
    output.delete(key)
