"""From per-sample scores to a decision, with no model and no registry."""

import re

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import bootstrap

from kfvision.datasets.changes import Changes
from kfvision.release.bootstrap import paired_bootstrap
from kfvision.release.comparison import compare
from kfvision.release.policy import judge
from kfvision.tasks import load_task
from simulated_scores import simulated_pair
from support import tiny_task


def test_of_a_thousand_pairs_of_equally_good_models_at_most_sixty_pass_for_better():
    task, random = tiny_task(), np.random.default_rng(0)
    promoted = sum(paired_bootstrap(task, *simulated_pair(random, 500, 0), 0.95).gain.low > 0 for _ in range(1000))
    assert 20 <= promoted <= 60


@pytest.mark.parametrize("way", ["hits", "many values", "any metric"])
def test_the_bounds_are_scipys(way):
    task, random = tiny_task(), np.random.default_rng(1)
    ours, theirs = (table["top1"].to_numpy().astype(float) for table in simulated_pair(random, 2000, 0.02))
    ours *= random.uniform(0.9, 1, 2000) if way == "many values" else 1
    task.mean_metrics = () if way == "any metric" else task.mean_metrics
    paired = paired_bootstrap(task, *(pa.table({"top1": one, "top5": one}) for one in (ours, theirs)), 0.95)
    for interval, values in zip(paired, (ours, theirs, ours - theirs), strict=True):
        expected = bootstrap((values,), np.mean, n_resamples=4000, confidence_level=0.9, method="percentile", rng=0)
        assert interval == pytest.approx((values.mean(), *expected.confidence_interval), abs=0.002)


def decision(labels, ours, theirs, *overrides, trained=(), new="", lost="", changes=Changes()):  # noqa: B008
    """Each is a string with a class's letter for each sample."""
    task = tiny_task(*overrides)

    def scores(guesses):
        rows = [
            task.score({"label": guess, "score": 1.0, "top5": []}, label)
            for label, guess in zip(labels, guesses, strict=True)
        ]
        return pa.Table.from_pylist([row | {"key": bytes([number])} for number, row in enumerate(rows)])

    classes = {bytes([number]): [label] for number, label in enumerate(labels)}
    left_out, gate = {bytes([number]) for number in trained}, task.recipe.gate
    shuffled = scores(theirs).take(np.random.default_rng(0).permutation(len(labels)))
    comparison = compare(
        task, scores(ours), shuffled, left_out, (set("ab" + new), set("ab" + lost)), classes, gate.confidence
    )
    return "{}: {}".format(*judge(gate, comparison, changes, 1))


LABELS = "a" * 50 + "b" * 50


def missing(a=0, b=0):
    return "b" * a + "a" * (50 - a) + "a" * b + "b" * (50 - b)


@pytest.mark.parametrize(
    ("ours", "theirs", "overrides", "expected"),
    [
        (missing(), missing(10), [], "promoted: top1 is 1.0000 against the champion's 0.9000"),
        (missing(3), missing(0, 5), [], "rejected: .* too few to tell that gain from chance"),
        (missing(3), missing(0, 5), ["gate.confidence=0.6"], "promoted: "),
        (missing(5), missing(0, 5), [], "rejected: .* no better"),
        (missing(7), missing(0, 5), ["gate.policy=not_worse"], "promoted: .* within gate.margin"),
        (missing(8), missing(0, 5), ["gate.policy=not_worse"], "rejected: .* worse by more"),
        (missing(6), missing(0, 30), ["gate.max_class_drop=0.1"], "rejected: .* 'a' falls from 1.000 to 0.880"),
        (missing(5), missing(0, 30), ["gate.max_class_drop=0.1"], "promoted: "),
        (missing(), missing(30), ["gate.min_samples=101"], "held: There are too few test samples to decide: 100"),
    ],
)
def test_policies(ours, theirs, overrides, expected):
    assert re.match(expected, decision(LABELS, ours, theirs, *overrides))


def test_a_model_that_has_lost_a_class_is_held_however_well_it_scores():
    assert decision(LABELS, missing(), missing(10), lost="c").startswith(
        "held: It lacks classes that the champion knows: 'c'"
    )


def test_samples_that_either_trained_on_are_left_out():
    assert re.match("rejected: .* same 90 test", decision(LABELS, missing(), missing(10), trained=range(10)))
    assert decision(LABELS, missing(), missing(10), trained=range(100)).startswith("held: There are too few")


@pytest.mark.parametrize(
    ("ours", "new", "expected"),
    [
        (missing(2) + "ccaa", "c", "promoted: .* same 100 test .* adds 'c'"),
        (missing(3) + "cccc", "c", "rejected: .* worse by more"),
        (missing() + "caaa", "c", "rejected: .* new class 'c' scores 0.250"),
        (missing() + "cccc", "cd", "held: .* 'd' has under 3 test samples"),
    ],
)
def test_a_new_class_must_reach_its_floor_and_cost_the_others_little(ours, new, expected):
    assert re.match(expected, decision(LABELS + "cccc", ours, missing() + "aaaa", new=new))


def test_an_old_class_is_compared_on_the_same_images_when_a_new_one_shares_some():
    task, a, new = load_task("detect"), {"label": "a", "box": [0, 0, 9, 9]}, {"label": "new", "box": [20, 20, 29, 29]}
    images = [([a], [a])] * 20 + [([new], [a, new])] * 20  # both miss the 'a' beside a 'new'

    def scores(known):
        found = ({"boxes": [box | {"score": 0.9} for box in boxes if box["label"] in known]} for boxes, _ in images)
        rows = (task.score(one, {"objects": objects}) for one, (_, objects) in zip(found, images, strict=True))
        return pa.Table.from_pylist([row | {"key": bytes([number])} for number, row in enumerate(rows)])

    known = {"a", "new"}, {"a"}
    classes = {bytes([number]): task.classes_in({"objects": objects}) for number, (_, objects) in enumerate(images)}
    comparison = compare(task, *map(scores, known), set(), known, classes, 0.95)
    assert comparison.classes == {"a": {"samples": 20, "challenger": 1, "champion": 1}}
    assert comparison.new_classes == {"new": 1}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (Changes(shared_tests=100, relabelled_tests=2), "promoted"),
        (Changes(shared_tests=100, relabelled_tests=3), "held: 3 of 100 test samples have another label"),
        (None, "promoted: .* labels were not compared"),
    ],
)
def test_changed_test_labels_are_for_a_person(changes, expected):
    assert re.match(expected, decision(LABELS, missing(), missing(10), changes=changes))
