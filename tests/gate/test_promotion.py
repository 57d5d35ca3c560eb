"""Limits, people's decisions, the webhook and the retraining policy, on real MLflow."""

import json
import os
import shutil
from pathlib import Path

import pytest
import requests

from helpers import SMALL_NET, kfvision, prepared, tiny_task, write_shapes
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, KfvisionError
from kfvision.gate.verdict import read_verdict
from kfvision.gc.collect import collect
from kfvision.inference.bundle import Bundle
from kfvision.launch.spec import describe_job
from kfvision.registry.client import connect
from kfvision.registry.overrule import promote, rollback
from kfvision.registry.versions import Registry
from kfvision.steps import register as registering
from kfvision.steps.snapshot import snapshot
from kfvision.storage import open_store
from kfvision_pipelines import runtime
from release_steps import FORCED, GOOD, POOR, champion_and_count, register, release, run_steps, verdict_on
from webhook_receiver import receiving_posts


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return str(tmp_path_factory.mktemp("promotion"))


@pytest.fixture(scope="module")
def dataset(shapes, workspace):
    return prepared(tiny_task(), shapes, workspace)[0]


@pytest.fixture
def heard(monkeypatch):
    """Gives a function that returns the webhook's posts so far."""
    with receiving_posts("127.0.0.1") as (address, posts):
        monkeypatch.setenv("KFVISION_WEBHOOK_URL", f"{address}/hunter2")
        yield lambda: [json.loads(line) for line in posts.read_bytes().splitlines()]


def find(dataset, name, **which):
    with connect(dataset.workspace) as client:
        return Registry(client, name).find(**which)


def test_each_limit_keeps_even_a_first_model_out(dataset, shapes, workspace):
    limits = "gate.floors={top1: 0.99}", "gate.max_size_mb=0.001", "gate.max_latency_ms=0.001"
    verdict = register(verdict_on(dataset, "limited", *POOR, *limits)).summary["gate"]
    assert verdict["outcome"] == "rejected" and all(limit.partition("=")[0] in verdict["reason"] for limit in limits)
    assert not find(dataset, "limited", alias="champion") and find(dataset, "limited", alias="challenger").number == 1
    limits = "gate.floors={top1: 0.01}", "gate.max_size_mb=100", "gate.max_latency_ms=60000"
    assert release(dataset, "limited", *FORCED, *limits) == (1, True) and not find(
        dataset, "limited", alias="challenger"
    )
    for key, value in (("gate.floors", "{f1: 0.5}"), ("gate.metric", "f1")):
        with pytest.raises(InputError, match=f"{key} names 'f1', but the metrics are: top1, top5, macro_recall"):
            snapshot(tiny_task(f"{key}={value}"), str(shapes), workspace)


@pytest.mark.slow
def test_a_person_promotes_and_rolls_back_and_no_run_on_that_data_undoes_it(dataset, workspace, heard):
    assert release(dataset, "m", *POOR, "gate.policy=manual") == (1, False)
    promote("models:/m@challenger", workspace, "ops", "the first")
    with pytest.raises(InputError, match="no earlier champion"):
        rollback("m", workspace)
    assert release(dataset, "m", *GOOD) == (2, True)
    said = kfvision("rollback", "m", "--reason", "it's $slow", "--by", "ops", "--workspace", workspace).stdout
    assert "version 1 is the champion, in place of 2" in said

    assert release(dataset, "m", *GOOD, "gate.policy=always") == (2, False)
    verdict = register(verdict_on(dataset, "m", *GOOD, "train.seed=1")).summary["gate"]
    assert verdict["outcome"] == "held" and "rolled back by ops: it's $slow" in verdict["reason"]
    assert champion_and_count(dataset, "m") == (1, 3)
    assert find(dataset, "m", number="1").tags.items() >= {"promoted.by": "ops", "promoted.why": "the first"}.items()

    promote("models:/m/3", workspace)
    assert rollback("models:/m@champion", workspace, 2).model == {
        "name": "m",
        "version": 2,
        "replaced": 3,
    }
    events = [
        ("held", 1),
        ("promoted", 1),
        ("promoted", 2),
        ("rolled_back", 1),
        ("held", 3),
        ("promoted", 3),
        ("rolled_back", 2),
    ]
    assert [(body["event"], body["version"]) for body in heard()] == events


def test_a_failure_is_told_and_a_webhook_that_fails_keeps_its_address_secret(heard, tmp_path, monkeypatch, capsys):
    kfvision("run", "digits", "--data", tmp_path / "typo", "--workspace", tmp_path / "ws", status=2)
    monkeypatch.setenv("KFVISION_WEBHOOK_URL", os.environ["KFVISION_WEBHOOK_URL"] + "/gone")
    with pytest.raises(ZeroDivisionError), runtime.step():
        _ = 1 / 0
    assert [body["event"] for body in heard()] == ["failed"] * 2 and "typo does not exist" in heard()[0]["text"]
    assert "answers 404" in (said := capsys.readouterr().err) and "hunter2" not in said


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("other", "does not predict what"),
        ("code", "does not load from MLflow: SyntaxError"),
        pytest.param("weights", "does not load", marks=pytest.mark.faults),
        pytest.param("no code", "lacks its own copy", marks=pytest.mark.faults),
    ],
)
def test_a_package_that_is_broken_or_is_another_model_is_not_promoted(dataset, monkeypatch, damage, expected):
    other = read_verdict(verdict_on(dataset, damage, *POOR))[0].bundle_uri
    save_model = registering.save_model

    def save_wrongly(bundle, *arguments):
        path = save_model(Bundle(open_store(other)) if damage == "other" else bundle, *arguments)
        if damage == "weights":
            (path / "data/bundle/weights.safetensors").unlink()
        elif damage == "code":
            (path / "code/kfvision/__init__.py").write_text("cut sho rt")
        elif damage == "no code":
            shutil.rmtree(path / "code/kfvision")
        return path

    monkeypatch.setattr(registering, "save_model", save_wrongly)
    with pytest.raises(KfvisionError, match=expected):
        (register if damage == "other" else registering.register)(verdict_on(dataset, damage, *GOOD))
    with pytest.raises(InputError, match=expected):
        promote(f"models:/{damage}/1", dataset.workspace.store.uri)
    assert not find(dataset, damage, alias="champion")


def test_a_champion_that_another_workspace_puts_there_at_the_last_moment_is_met(dataset, monkeypatch):
    release(dataset, "late", *GOOD, "gate.policy=manual")

    def meanwhile(_task, registry, *_):
        registry.set_alias("champion", registry.find(number="1"))

    monkeypatch.setattr(registering, "check_package", meanwhile)
    assert release(dataset, "late", *POOR) == (2, False) and champion_and_count(dataset, "late") == (1, 2)


def test_small_changes_add_up_until_they_are_worth_a_training_from_the_champion(shapes, workspace, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    task = tiny_task(SMALL_NET, "retrain.min_changed=5", "retrain.start=champion", *GOOD, name="nightly")
    first = run_steps(task, data, workspace)
    assert run_steps(task, data, workspace)["model"] == first["model"] | {"reused": True}
    write_shapes(data, 1, first_seed=100)
    skipped = run_steps(task, data, workspace)
    assert (skipped["retrain"]["changed"], skipped["training"]["id"]) == (3, first["training"]["id"])
    assert skipped["model"] == first["model"] | {"reused": True}
    assert "Skipped.</b> 3 samples changed" in Path(skipped["report"]).read_text()

    (data / "red/0.png").unlink()
    (data / "red/1.png").rename(data / "blue/moved.png")
    trained = run_steps(task, data, workspace, run_id="run-7")
    assert [trained["gate"]["changes"][kind] for kind in ("added", "removed", "relabelled")] == [3, 1, 1]
    tags = find(Dataset.open(f"{workspace}/datasets/{first['dataset']['id']}"), "nightly", number="2").tags
    assert tags["starting_weights.licence"] == "unknown"
    assert tags["starting_weights"].startswith("models:/nightly/1") and (tags["source"], tags["run"]) == (
        str(data),
        "run-7",
    )
    assert "3 added, 1 removed, 1 relabelled" in Path(trained["report"]).read_text()
    other = tiny_task("retrain.start=champion", name="nightly")
    assert describe_job(other, prepared(other, data, workspace)[0]).start is None


def test_a_run_that_was_gated_before_a_rollback_does_not_undo_it(dataset, workspace):
    release(dataset, "flying", *FORCED)
    in_flight = verdict_on(dataset, "flying", *GOOD, "train.seed=1")
    release(dataset, "flying", *GOOD)
    rollback("flying", workspace)
    assert register(in_flight).summary["gate"]["outcome"] == "held" and champion_and_count(dataset, "flying") == (1, 3)


@pytest.mark.parametrize("again", ["the step", "the whole run"])
def test_a_retry_after_the_alias_has_moved_keeps_the_evidence(dataset, monkeypatch, again):
    release(dataset, again, *FORCED)
    verdict = verdict_on(dataset, again, *GOOD)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(registering, "render_report", None)
        register(verdict)
    verdict = verdict if again == "the step" else verdict_on(dataset, again, *GOOD)
    assert "Against the champion" in Path(register(verdict).summary["report"]).read_text()
    assert "The gain is at least" in find(dataset, again, alias="champion").tags["gate.reason"]


def test_samples_that_the_champion_trained_on_are_left_out_when_they_move_into_test(dataset, shapes, workspace):
    release(dataset, "moved", *FORCED)
    wider = prepared(tiny_task("data.test_share=0.5"), shapes, workspace)[0]
    comparison = read_verdict(verdict_on(wider, "moved", *POOR))[1].comparison
    assert comparison["samples"] == dataset.split_sizes["test"] < wider.split_sizes["test"]


def test_gc_leaves_a_nightly_run_nothing_to_do_again(shapes, tmp_path):
    task = tiny_task(SMALL_NET, "retrain.start=champion")
    run_steps(task, shapes, tmp_path)
    for path in tmp_path.rglob("*"):
        os.utime(path, (path.stat().st_mtime - 30 * 86400,) * 2)
    run_steps(task, shapes, tmp_path)
    assert collect(str(tmp_path), 14).freed.keys().isdisjoint({"evaluations", "reports"})
    assert not run_steps(task, shapes, tmp_path)["trained"]


def test_a_refused_upload_shows_no_password(dataset):
    with pytest.raises(KfvisionError, match="413") as raised, connect(dataset.workspace):
        raise requests.HTTPError("413 for url: http://user:hunter2@127.0.0.1/")
    assert "user:h" not in str(raised.value)
