"""The steps from a training to a version, in this process."""

import sys
from unittest.mock import patch

from helpers import tiny_task, train_here
from kfvision.data.prepared.manifest import Dataset
from kfvision.launch.spec import describe_job
from kfvision.registry import package_probe, packaging
from kfvision.registry.client import connect
from kfvision.steps import register as registering
from kfvision.steps.commit import commit
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.steps.train import train

GOOD, POOR = ("train.epochs=10",), ("train.max_steps=1",)
FORCED = *POOR, "gate.policy=always"  # a poor first champion


def register(*arguments):
    """With the package loaded in this process, which saves the seconds that a fresh one takes to import torch."""

    def probe_here(*files):
        with patch.object(sys, "path", list(sys.path)):
            package_probe.answer(*files)

    with patch.object(packaging, "run_probe", probe_here):
        return registering.register(*arguments)


def verdict_on(dataset, name, *overrides):
    task = tiny_task(*overrides, name=name)
    bundle = train_here(task, dataset).folder.bundle.uri
    return gate(task.recipe, bundle, dataset.store.uri, evaluate(bundle, dataset.store.uri, task.recipe).uri).uri


def release(dataset, name, *overrides):
    summary = register(verdict_on(dataset, name, *overrides)).summary
    return summary["model"]["version"], summary["gate"]["promoted"]


def champion_and_count(dataset, name):
    with connect(dataset.workspace) as client:
        versions = client.search_model_versions(f"name = '{name}'")
        return int(client.get_model_version_by_alias(name, "champion").version), len(versions)


def run_steps(task, data, workspace, run_id="", registers=True, register=register):
    """All steps, and their JSON. The loop runs in this process, so the train step finds its result."""
    listed = snapshot(task, str(data), str(workspace))
    for part in listed.parts:
        prepare(part)
    dataset = Dataset.open((committed := commit(listed.uri)).uri)
    had_result = dataset.workspace.training(describe_job(task, dataset).id).exists("result.json")
    if not had_result:
        train_here(task, dataset)
    model = train(task, dataset.store.uri)
    scores = evaluate(model.uri, dataset.store.uri, task.recipe)
    verdict = gate(task.recipe, model.uri, dataset.store.uri, scores.uri)
    result = committed.summary | model.summary | scores.summary | {"trained": not had_result}
    return result | register(verdict.uri, listed.uri, run_id).summary if registers else (verdict.uri, listed.uri)
