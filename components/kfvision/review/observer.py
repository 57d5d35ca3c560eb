"""Finds a network that has met none of the user's labels. A trained one remembers them, the wrong ones too."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kfvision.errors import InputError
from kfvision.inference.bundle import WEIGHTS, Bundle
from kfvision.models.hub import NotFetched
from kfvision.storage import Store
from kfvision.tasks.protocol import Task
from kfvision.tasks.reviewer import Reviewer
from kfvision.training.training_folder import COPIES, StartingWeights, is_whole

log = logging.getLogger(__name__)

FindWeights = Callable[[Task], StartingWeights | None]

_CLASSES = ("a", "b")  # its head is never read


class Observer(NamedTuple):
    bundle: Bundle
    sees: str  # for a person
    is_pretrained: bool


def find_observer(model: Bundle, reviewer: Reviewer, find: FindWeights, weights: Store, scratch: Store) -> Observer:
    """`find` gives a task's starting weights, in `weights`. A new bundle is written to `scratch`."""
    if not reviewer.has_boxes and _has_untouched_features(model):
        return Observer(model, f"the frozen features of {model.task.recipe.model.name}", True)
    for pretrained in dict.fromkeys([reviewer.pretrained, True] if reviewer.pretrained else []):
        task = reviewer.observer(pretrained)
        try:
            start = _as_in_training(model, task, find, weights) if isinstance(pretrained, str) else find(task)
            if start and not _has_met_labels(start, weights):
                bundle = _untrained(task, start, weights, model, scratch)
                return Observer(bundle, f"the frozen features of {start.source}", True)
        except NotFetched as error:
            remedy = f"kfvision fetch hf-hub:{error.repository}"
            log.warning("The weights of %s cannot be fetched. For a better review, run `%s`.", error.repository, remedy)
        except InputError as error:
            log.warning("The review cannot use these weights: %s.", str(error).partition(". ")[0])
    task, sees = reviewer.without_weights()
    return Observer(_untrained(task, None, weights, model, scratch), sees, False)


def _as_in_training(model: Bundle, task: Task, find: FindWeights, weights: Store) -> StartingWeights | None:
    """A file may have moved since, or have been replaced by weights that were trained on these labels."""
    if not (recorded := model.lineage.get("starting_weights")):
        return find(task)
    copy = StartingWeights("file", f"{COPIES}{recorded['sha256']}/{WEIGHTS}", recorded["sha256"], recorded["source"])
    start = copy if is_whole(copy, weights) else find(task)
    return start if start and start.sha256 == recorded["sha256"] else None


def _has_untouched_features(model: Bundle) -> bool:
    """An imported model, or a probe on published weights. Their stored predictions hold the features."""
    recipe, start = model.task.recipe, model.lineage.get("starting_weights") or {}
    is_probe = recipe.has_probe() and not recipe.train.epochs and start.get("source") == recipe.model.name
    return is_probe or "imported" in model.lineage


def _has_met_labels(start: StartingWeights, weights: Store) -> bool:
    from kfvision.training.fine_tuning import inherited_keys

    return bool(len(inherited_keys(start, weights)))


def _untrained(task: Task, start: StartingWeights | None, weights: Store, model: Bundle, scratch: Store) -> Bundle:
    """It is the same each time, and so finds the features that it has stored."""
    import torch

    from kfvision.inference.weights import write_bundle
    from kfvision.system.user_code import source_sha256
    from kfvision.training.fine_tuning import load_starting_weights

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        method = task.method(_CLASSES)
        network = method.build_model()
        if start:
            load_starting_weights(task, method, network, start, weights)
    # With the model's training as their owner, gc keeps the features for as long as the version.
    lineage = {
        "training_id": model.lineage.get("training_id"),
        "code_sha256": source_sha256(task.recipe.import_paths()),
    }
    recipe, no_keys = task.recipe.model_dump(mode="json"), np.zeros((0, 32), np.uint8)
    bundle = write_bundle(scratch, network.state_dict(), recipe, _CLASSES, no_keys, lineage)
    bundle.task = task  # it may be of a class that no recipe names
    return bundle
