"""The evaluate step scores what the gate compares with, so that the gate runs no model."""

import shutil

import pytest

from helpers import SMALL_NET, free_port, prepared, tiny_task, train_here, write_shapes
from kfvision.inference import predictor
from kfvision.inference.scoring import read_scores
from kfvision.registry.client import connect
from kfvision.registry.promotion import rollback_hold
from kfvision.registry.versions import Registry
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.storage import open_store
from release_steps import register

LENIENT = "gate.policy=not_worse", "gate.margin=1", "gate.max_class_drop=1", "gate.min_samples=1"
NEW = [3, 3]  # the new model is loaded for test, and again for val


def trained(dataset, steps, *overrides, name="pets"):
    task = tiny_task(SMALL_NET, f"train.max_steps={steps}", *overrides, name=name)
    return task.recipe, train_here(task, dataset).folder.bundle.uri, dataset.store.uri


def evaluated(recipe, bundle, dataset):
    return recipe, bundle, dataset, evaluate(bundle, dataset, recipe).uri


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Version 2 is the champion, and version 1 its anchor."""
    folder = tmp_path_factory.mktemp("rivals")
    dataset = prepared(tiny_task(), write_shapes(folder / "data", 10), folder / "ws")[0]
    for steps, policy in ((1, ["gate.policy=always"]), (2, LENIENT)):
        assert register(gate(*evaluated(*trained(dataset, steps, *policy))).uri).summary["gate"]["promoted"]
    return folder


@pytest.fixture
def grown(history, tmp_path):
    """A dataset that neither version has met."""
    shutil.copytree(history, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("code"))
    return prepared(tiny_task(), write_shapes(tmp_path / "data", 2, first_seed=10), tmp_path / "ws")[0]


@pytest.fixture
def loaded(monkeypatch):
    """The steps for which each model that is loaded was trained, which here is also its version."""
    steps, load = [], predictor.load_module

    def counted(bundle, method):
        steps.append(bundle.task.recipe.train.max_steps)
        return load(bundle, method)

    monkeypatch.setattr(predictor, "load_module", counted)
    return steps


@pytest.mark.parametrize("has_recipe", [True, False])
def test_evaluate_scores_the_champion_and_its_anchor_and_the_gate_runs_no_model(grown, loaded, has_recipe):
    recipe, bundle, dataset = trained(grown, 3, *LENIENT, name="other" if has_recipe else "pets")
    recipe = recipe.model_copy(update={"name": "pets"})
    scores = evaluate(bundle, dataset, recipe if has_recipe else None)
    assert loaded == [*NEW, 2, 1]
    verdict = gate(recipe, bundle, dataset, scores.uri).summary["gate"]
    assert loaded == [*NEW, 2, 1] and (verdict["outcome"], verdict["champion"], verdict["anchor"]) == ("promoted", 2, 1)


def test_no_version_is_fetched_where_the_gate_will_compare_with_none(grown, history, loaded, monkeypatch):
    monkeypatch.setattr(Registry, "download", lambda *_: pytest.fail("fetched"))
    evaluated(*trained(grown, 3, "gate.policy=always"))
    earlier = grown.sibling(next(history.glob("ws/datasets/*")).name)
    evaluated(*trained(earlier, 2, *LENIENT))  # an unchanged night
    assert loaded == NEW


def test_the_gate_meets_the_champion_of_its_own_moment(grown, loaded):
    def make_champion(number):
        with connect(grown.workspace) as client:
            client.set_registered_model_alias("pets", "champion", number)

    make_champion("1")
    arguments = evaluated(*trained(grown, 3, *LENIENT))
    make_champion("2")
    assert loaded == [*NEW, 1]
    assert gate(*arguments).summary["gate"]["champion"] == 2 and loaded == [*NEW, 1, 2]


@pytest.mark.parametrize("trouble", ["damaged champion", "failing champion", "no MLflow"])
def test_trouble_with_a_rival_leaves_the_models_own_scores(grown, trouble, loaded, monkeypatch, capsys):
    recipe, bundle, dataset = trained(grown, 3, *LENIENT)
    if trouble == "no MLflow":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    elif trouble == "damaged champion":
        for path in grown.workspace.mlflow().local_path("").rglob("weights.safetensors"):
            path.write_bytes(b"")
    else:
        load = predictor.load_module
        monkeypatch.setattr(
            predictor, "load_module", lambda one, how: 1 / 0 if one.task.recipe.train.max_steps == 2 else load(one, how)
        )
    scores = evaluate(bundle, dataset, recipe)
    assert len(read_scores(open_store(scores.uri)).table) == grown.split_sizes["test"]
    assert loaded == ([*NEW, 1] if trouble == "failing champion" else NEW)
    assert "the gate will try" in (said := capsys.readouterr().err) and "hunter2" not in said
    if trouble == "damaged champion":
        assert gate(recipe, bundle, dataset, scores.uri).summary["gate"]["outcome"] == "held"


def test_the_look_for_a_rollback_fetches_no_version_from_before_the_champion(grown):
    with connect(grown.workspace) as client:
        registry, fetched, search = Registry(client, "pets"), [], client.search_model_versions
        client.search_model_versions = lambda *given, **more: fetched.extend(page := search(*given, **more)) or page
        assert rollback_hold(registry, registry.champion()) is None and not fetched
        assert "Version 2 was the champion" in rollback_hold(registry, registry.get(number="1"))
