"""The advice that follows from a run's numbers."""

import json
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from helpers import tiny_task
from kfvision.data.source.splits import SplitRule
from kfvision.gate.verdict import Verdict
from kfvision.inference.scoring import figures_of
from kfvision.reports.actions import Advisor, weakest_first
from kfvision.reports.findings import Findings
from kfvision.tasks import load_task
from kfvision.tasks.classify.task import Classify
from kfvision.tasks.protocol import Task

SOUND = {"cat": (400, 60, 57), "dog": (400, 60, 56), "owl": (400, 60, 58)}


def advisor(classes=SOUND, *overrides, curves=(), findings=(), **parts):
    """Each class has so many samples in train, in test, and right. Its other test samples are taken for a cat."""
    task = tiny_task(*overrides)
    pairs = [
        (name, name if at < right else "dog" if name == "cat" else "cat")
        for name, (_, tests, right) in classes.items()
        for at in range(tests)
    ]
    rows = [task.score({"label": guess, "score": 1.0, "top5": []}, name) for name, guess in pairs]
    dataset = {
        "class_splits": {name: {"train": train, "test": tests} for name, (train, tests, _) in classes.items()},
        "splits": {"train": sum(train for train, *_ in classes.values()), "test": len(pairs)},
        **{key: [] for key in ("conflicts", "near_duplicates", "quarantined")},
    }
    summary = figures_of(task, pa.Table.from_pylist(rows)) | {
        "dataset": dataset | parts.pop("dataset", {}),
        "evaluation": {"samples": len(pairs)},
        "training": {"steps": 90, "stopped_early": False, "val_metrics": {"samples": 200}},
        "model": {"name": "my pets", "version": 2},
        "decision": None,
        "gate": {"promoted": False},
    }
    found = Findings("id", {"top1": 0.34}, len(pairs), 0, len(pairs))._replace(**dict(findings))
    snapshot = SimpleNamespace(
        recipe=task.recipe.model_dump(mode="json"),
        data_uri="/it's/$here.csv",
        split_rule=SplitRule(frozenset(), 0.1, 0.2),
    )
    return Advisor(task, summary | parts, found, pairs, curves, "/my work", snapshot)


def kinds(advice):
    return [action.kind for action in advice.actions()]


def test_a_sound_run_gets_no_advice_and_one_miss_in_a_small_class_is_chance():
    for classes in (SOUND, SOUND | {"emu": (400, 4, 3)}):
        assert (advisor(classes).warnings(), advisor(classes).actions()) == ([], [])


def test_classes_at_zero_are_warned_of_and_only_the_scarce_ones_are_said_to_need_data():
    advice = advisor(SOUND | {"emu": (8, 5, 0), "yak\n": (12, 4, 0), "fox": (400, 60, 30)}, "train.balance=none")
    assert advice.warnings() == ["recall is 0 for 2 of 6 classes: 'emu', 'yak\\n'."]
    scarce, lagging = advice.actions()
    assert "'emu' (recall 0.00, 8 in train)" in scarce.text and "fox" not in scarce.text
    assert "train.balance=classes" in scarce.text
    assert shlex.split(scarce.command)[:3] == ["kfvision", "suggest", "models:/my pets/2"]
    assert lagging.kind == "weak_classes" and "'fox' is most often taken for 'cat', 30 times" in lagging.text


def test_a_model_that_only_guesses_is_not_trusted_on_labels_and_three_actions_are_the_most():
    guess = {"cat": (400, 80, 80), "dog": (20, 2, 0), "owl": (400, 8, 0)}
    decision = {"precision": 0.9, "threshold": None, "note": "No threshold reaches it."}
    bad = {"quarantined": [{"path": "a.jpg", "reason": "empty"}] * 50}
    advice = advisor(guess, findings={"baseline": {"top1": 80 / 90}, "suspects": 10}, decision=decision, dataset=bad)
    assert kinds(advice) == ["no_better_than_baseline", "more_data", "no_threshold"] and len(advice.warnings()) == 3
    assert kinds(advisor(dataset=bad)) == ["bad_files"]


def test_the_review_command_reads_the_data_as_the_run_did_and_is_given_only_where_the_task_has_one():
    advice = advisor(SOUND, "data.delimiter=;", "data.path_column=my file", findings={"suspects": 4})
    (action,) = advice.actions()
    words = shlex.split(action.command)
    assert words[:5] == ["kfvision", "review", "models:/my pets/2", "--data", "/it's/$here.csv"]
    assert words[-2:] == ["--workspace", "/my work"] and "4 of 180" in action.text
    data = load_task("digits", words[6:-2:2]).recipe.data
    assert (data.delimiter, data.path_column) == (";", "my file")

    class Own(Classify):
        reviewer = Task.reviewer

    assert replace(advice, task=Own(advice.task.recipe)).actions()[0].command is None


def test_an_undecided_comparison_says_how_many_files_to_label():
    (action,) = advisor(findings={"compared": 180, "needed": 500}).actions()
    assert action.kind == "small_test" and "about 1,600 more" in action.text
    assert "180 samples in 25 groups can be off by up to 0.20" in advisor(findings={"groups": 25}).actions()[0].text


@pytest.mark.parametrize(
    ("values", "overrides", "key"),
    [
        ((0.5, 0.7, 0.8), (), "train.epochs"),
        ((0.5, 0.7, 0.8), ("train.max_steps=90",), "train.max_steps"),
        ((0.5, 0.8, 0.805), (), None),
        ((0.9, 0.7, 0.8), (), None),
    ],
)
def test_it_advises_a_longer_training_only_while_val_still_rises(values, overrides, key):
    curves = [{"step": step, "val_top1": value} for step, value in zip((30, 60, 90), values, strict=True)]
    actions = advisor(SOUND, *overrides, curves=curves).actions()
    assert [action.text.split()[-1] for action in actions] == ([f"{key}."] if key else [])


def test_a_class_figure_that_is_an_error_is_sorted_from_the_highest_and_is_not_taken_for_a_share():
    class Own(Classify):
        class_metric, lower_is_better = "error", ("error",)

    advice = advisor(per_class={"a": {"error": 0.0}, "b": {}, "c": {"error": 0.7}})
    advice = replace(advice, task=Own(advice.task.recipe))
    assert weakest_first(advice.task, advice.summary["per_class"]) == ["c", "a", "b"] and not advice.warnings()


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_are_suspected_however_unsure_the_model_is_and_honest_mistakes_are_not(seed):
    def suspects(wrong_labels):
        random, task = np.random.default_rng(seed), tiny_task()
        keys = [bytes([at]) for at in range(250)]
        scores = np.append(random.uniform(0.55, 0.7, 225), random.uniform(0.5, 0.56, 25))
        labels = ["dog" if at < wrong_labels or at >= 225 else "cat" for at in range(250)]
        table = pa.table({"key": keys, "prediction": [json.dumps({"label": "cat", "score": one}) for one in scores]})
        known = pa.table({"key": keys, "label": list(map(json.dumps, labels)), "split": ["test"] * 250})
        evidence = SimpleNamespace(
            task=task,
            scores=SimpleNamespace(unseen=table),
            tests={key: SimpleNamespace(group=key) for key in keys},
            baseline_metrics=lambda: None,
        )
        return Findings.measure(
            "id", evidence, SimpleNamespace(labels=lambda: known), Verdict("held", "", None)
        ).suspects

    assert suspects(0) == 0 and 10 <= suspects(40) <= 30
