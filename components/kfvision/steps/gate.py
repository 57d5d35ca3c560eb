"""Decides whether a model is to become the champion. It changes nothing in the registry."""

import time

from kfvision.data.prepared.manifest import Dataset
from kfvision.gate.evidence import Candidate
from kfvision.gate.verdict import decide, write_verdict
from kfvision.recipe.schema import Recipe
from kfvision.registry.client import connect
from kfvision.registry.versions import Registry
from kfvision.steps import StepResult


def gate(recipe: Recipe, bundle_uri: str, dataset_uri: str, scores_uri: str) -> StepResult:
    started = time.monotonic()
    candidate = Candidate(recipe.name, recipe.gate, bundle_uri, dataset_uri, scores_uri, recipe.decide.precision)
    workspace = Dataset.open(candidate.dataset_uri).workspace
    with connect(workspace) as client:
        verdict = decide(candidate, Registry(client, candidate.name))
    return StepResult(
        write_verdict(workspace, candidate, verdict, time.monotonic() - started), {"gate": verdict.summary}
    )
