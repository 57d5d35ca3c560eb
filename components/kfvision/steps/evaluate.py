"""Scores a model on a prepared dataset's test split, and calibrates it on val."""

import logging

from kfvision.data.prepared.manifest import Dataset
from kfvision.gate.evidence import Candidate
from kfvision.gate.verdict import score_rivals
from kfvision.inference.held_out import describe_held_out
from kfvision.inference.scoring import read_scores, score_test_split
from kfvision.recipe.schema import Recipe
from kfvision.registry.versions import open_model
from kfvision.steps import StepResult

log = logging.getLogger(__name__)


def evaluate(model: str, dataset_uri: str, recipe: Recipe | None = None) -> StepResult:
    """It also scores the gate's rivals. `recipe` is the one that the gate will get; by default, the model's own."""
    dataset = Dataset.open(dataset_uri)
    with open_model(model, dataset.workspace.store.uri) as bundle:
        store = score_test_split(bundle, dataset, "Evaluating")
        describe_held_out(bundle, dataset)
    scores = read_scores(store)
    for file in scores.unreadable[:5]:
        log.info(f"Not scored: {file['path']}: {file['reason']}")
    if left_out := len(scores.table) - len(scores.unseen):
        log.info(f"Left out of the scores: {left_out:,} test samples that the model has met in training.")
    if not model.startswith("models:"):  # the gate takes only a bundle
        recipe = recipe or bundle.task.recipe
        score_rivals(Candidate(recipe.name, recipe.gate, model, dataset_uri, store.uri), bundle, dataset)
    return StepResult(store.uri, scores.summary(bundle))
