"""From per-sample scores to a decision, with no model and no registry."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import bootstrap, t

from helpers import tiny_task
from kfvision.errors import InputError
from kfvision.gate import evidence
from kfvision.gate.bootstrap import paired_bootstrap
from kfvision.gate.evidence import ChangeCounts, ClassChanges, DataChanges, compare
from kfvision.gate.policy import against_baseline, against_champion
from kfvision.tasks import load_task
from kfvision.training.selection import ModelSelection
from simulated_scores import hits_table, simulated_groups, simulated_pair

UNCHANGED = DataChanges(ChangeCounts(), 100, {})


@pytest.mark.slow
def test_of_a_thousand_pairs_of_equally_good_models_at_most_sixty_pass_for_better():
    task, random = tiny_task(), np.random.default_rng(0)
    promoted = sum(paired_bootstrap(task, *simulated_pair(random, 500, 0), 0.95).gain.low > 0 for _ in range(1000))
    assert 20 <= promoted <= 60


def share_promoted(sizes, gain, pairs):
    task, random = tiny_task(), np.random.default_rng(0)
    drawn = (simulated_groups(random, sizes, gain) for _ in range(pairs))
    return np.mean([paired_bootstrap(task, ours, theirs, 0.95, groups).gain.low > 0 for ours, theirs, groups in drawn])


@pytest.mark.parametrize("sizes", [[10] * 100, [50] * 20, [300, 200] + [5] * 20], ids=["100", "20", "uneven"])
def test_large_groups_do_not_make_equal_models_pass_for_better(sizes):
    assert share_promoted(sizes, 0, 300) <= 0.07


@pytest.mark.long
@pytest.mark.parametrize("groups", [20, 100])
@pytest.mark.parametrize("size", [1, 10, 50])
def test_with_any_groups_at_most_seventy_of_a_thousand_equal_models_pass_for_better(groups, size):
    assert share_promoted([size] * groups, 0, 1000) <= 0.07


def test_a_gain_of_ten_points_on_a_hundred_groups_is_mostly_promoted():
    assert share_promoted([10] * 100, 0.1, 100) >= 0.5


def test_few_groups_get_students_interval_and_under_five_get_none():
    task, means = tiny_task(), np.random.default_rng(0).normal(0.5, 0.05, 8)
    groups = np.repeat(np.arange(8), 30)
    ours, theirs = hits_table(means[groups]), hits_table(np.zeros(240))
    expected = t.interval(0.9, 7, means.mean(), means.std(ddof=1) / np.sqrt(8))
    assert paired_bootstrap(task, ours, theirs, 0.95, groups.tolist()).gain[1:] == pytest.approx(expected, abs=0.003)
    assert paired_bootstrap(task, ours, theirs, 0.95, (groups // 2).tolist()).gain[1:] == (-np.inf, np.inf)


@pytest.mark.parametrize("way", ["hits", "many values", "any metric"])
def test_the_bounds_are_scipys(way):
    task, random = tiny_task(), np.random.default_rng(1)
    ours, theirs = (table["top1"].to_numpy().astype(float) for table in simulated_pair(random, 2000, 0.02))
    ours *= random.uniform(0.9, 1, 2000) if way == "many values" else 1
    if way == "any metric":
        task.mean_metrics, task.metrics = (), lambda scores: {"top1": scores["top1"].to_numpy().mean()}
    paired = paired_bootstrap(task, *(pa.table({"top1": one, "top5": one}) for one in (ours, theirs)), 0.95)
    for interval, values in zip(paired, (ours, theirs, ours - theirs), strict=True):
        expected = bootstrap((values,), np.mean, n_resamples=4000, confidence_level=0.9, method="percentile", rng=0)
        assert interval == pytest.approx((values.mean(), *expected.confidence_interval), abs=0.002)


def compared(task, labels, ours, theirs, trained=(), new="", lost="", group_size=1):
    """Each is a string with a class's letter for each sample."""

    def scores(guesses, left_out):
        rows = [
            task.score({"label": guess, "score": 1.0, "top5": []}, label) | {"key": number.to_bytes(2)}
            for number, (label, guess) in enumerate(zip(labels, guesses, strict=True))
        ]
        return pa.Table.from_pylist(rows).filter([number not in left_out for number in range(len(rows))])

    tests = {at.to_bytes(2): evidence.Tested([label], at // group_size) for at, label in enumerate(labels)}
    shuffled, both = scores(theirs, trained), set(labels) - set(new)
    shuffled = shuffled.take(np.random.default_rng(0).permutation(len(shuffled)))
    return compare(task, scores(ours, ()), shuffled, (both | set(new), both | set(lost)), tests)


def decision(labels, ours, theirs, *overrides, changes=UNCHANGED, **facts):
    task = tiny_task(*overrides)
    return "{}: {}".format(
        *against_champion(task.recipe.gate, compared(task, labels, ours, theirs, **facts), changes, 1)
    )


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


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ("cccc" + missing()[4:] + "c" * 25, "promoted: .* 0.9600 .* On all test samples the gain is at least"),
        ("cbbb" + missing()[4:] + "c" * 25, "rejected: .* worse by more"),
        ("c" * 20 + missing()[20:] + "c" * 25, "rejected: .* worse by more"),
    ],
    ids=["a few taken for it", "mistakes among the old", "no better as a whole"],
)
def test_a_new_class_may_draw_old_samples_only_if_the_whole_is_better(ours, expected):
    assert re.match(expected, decision(LABELS + "c" * 25, ours, missing() + "a" * 25, new="c"))


def test_an_old_class_is_compared_on_the_same_images_when_a_new_one_shares_some():
    task, a, new = load_task("detect"), {"label": "a", "box": [0, 0, 9, 9]}, {"label": "new", "box": [20, 20, 29, 29]}
    images = [([a], [a])] * 20 + [([new], [a, new])] * 20  # both miss the 'a' beside a 'new'

    def scores(known):
        found = ({"boxes": [box | {"score": 0.9} for box in boxes if box["label"] in known]} for boxes, _ in images)
        rows = (task.score(one, {"objects": objects}) for one, (_, objects) in zip(found, images, strict=True))
        return pa.Table.from_pylist([row | {"key": bytes([number])} for number, row in enumerate(rows)])

    known = {"a", "new"}, {"a"}
    tests = {
        bytes([number]): evidence.Tested(task.classes_in({"objects": objects}), number)
        for number, (_, objects) in enumerate(images)
    }
    comparison = compare(task, *map(scores, known), known, tests)
    assert comparison.classes == {"a": {"samples": 20, "groups": 20, "challenger": 1, "champion": 1}}
    assert comparison.new_classes == {"new": 1}


def with_class(before=(80, 20), now=(80, 20), shared=100, relabelled=0, gone=0):
    sizes = (Counter(train=train, test=test) for train, test in (before, now))
    return DataChanges(ChangeCounts(shared_tests=1000), 5000, {"a": ClassChanges(*sizes, shared, relabelled, gone)})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (DataChanges(ChangeCounts(shared_tests=100, relabelled_tests=2), 100, {}), "promoted"),
        (DataChanges(ChangeCounts(shared_tests=100, relabelled_tests=3), 100, {}), "held: 3 of 100 test samples have"),
        (with_class(relabelled=51), "held: 51 of 100 samples that were 'a'"),
        (None, "held: The champion's labels cannot be compared"),
        (DataChanges(ChangeCounts(), 0, {}), "held: Too few of the champion's samples are found"),
        (with_class(shared=2, gone=98), "held: Too few of the champion's samples of 'a' are found"),
        (with_class(shared=2), "promoted"),  # two images with many objects
        (with_class(shared=2, relabelled=2), "held: 2 of 2 samples that were 'a'"),
        (with_class(now=(40, 10)), "promoted"),
        (with_class(now=(2, 3)), "held: 'a' has lost most of its samples: 5 are left of the 100"),
        (with_class(now=(35, 20)), "held: 'a' has lost most of its training samples"),
        (with_class(now=(80, 2)), "held: 'a' has lost most of its test samples"),
    ],
)
def test_changed_labels_and_lost_data_are_for_a_person(changes, expected):
    assert re.match(expected, decision(LABELS, missing(), missing(10), changes=changes))


@pytest.mark.parametrize(
    ("rare", "found", "others", "overrides", "expected"),
    [
        (3, 0, "", [], "rejected: .* 'c' falls from 1.000 to 0.000 .* collapsed"),
        (12, 3, "", [], "rejected: .* collapsed"),
        (12, 7, "", [], "promoted"),
        (2, 0, "", [], "promoted"),
        (3, 0, "defghijklmnopqrstuvw", [], "held: .* But 'c' falls from 1.000 to 0"),
        (12, 0, "", ["gate.max_class_drop=1"], "promoted"),
    ],
)
def test_a_gain_does_not_excuse_the_collapse_of_one_class(rare, found, others, overrides, expected):
    ours = missing() + ("c" * found).ljust(rare, "a") + others
    theirs = missing(15, 15) + "c" * rare + others
    assert re.match(expected, decision(LABELS + "c" * rare + others, ours, theirs, *overrides))


def test_a_group_counts_as_one_sample():
    assert re.match("held: .* 100 .* in 10 groups", decision(LABELS, missing(), missing(10), group_size=10))
    assert re.match("rejected: .* in 20 groups.* too few", decision(LABELS, missing(), missing(10), group_size=5))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("", "rejected: top1"), ("macro_recall", "promoted: macro_recall is 0.8750"), ("-top1", "promoted: top1")],
)
def test_the_gate_compares_the_metric_that_it_is_given(metric, expected):
    labels, ours, theirs = "a" * 200 + "b" * 20, "a" * 150 + "b" * 70, "a" * 216 + "b" * 4
    assert re.match(expected, decision(labels, ours, theirs, f"gate.metric='{metric}'"))


def test_for_an_error_lower_is_better():
    task = load_task("layout", ["gate.metric=rmse"])
    small, large = (pa.table({"rmse": np.linspace(start, 2, 30)}) for start in (0, 1))
    assert (
        paired_bootstrap(task, small, large, 0.95).gain.low > 0 > paired_bootstrap(task, large, small, 0.95).gain.high
    )


def test_an_error_cannot_select_the_worst_step():
    with pytest.raises(InputError, match="Write -rmse"):
        ModelSelection(load_task("layout", ["select.metric=rmse"]))
    assert ModelSelection(load_task("layout", ["select.metric=-rmse"])).metric == "-rmse"


@pytest.mark.parametrize(("found", "expected"), [(0, "held: .* no better"), (1, "held: .* chance"), (20, "promoted")])
def test_a_first_model_must_beat_the_commonest_class(found, expected):
    labels, ours = "a" * 247 + "b" * 29, ("b" * found).rjust(276, "a")
    assert re.match(expected, "{}: {}".format(*against_baseline(compared(tiny_task(), labels, ours, "a" * 276))))
