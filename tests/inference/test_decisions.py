"""Calibration and thresholds: against known probabilities, and from a run to each way of predicting."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest

from file_damage import flip
from helpers import SMALL_NET, tiny_task, write_shapes
from kfvision import api
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.inference import held_out
from kfvision.inference.bundle import Bundle
from kfvision.inference.decision import Calibration, Decision
from kfvision.inference.predictions import Seen
from kfvision.inference.predictor import Predictor
from kfvision.registry.client import connect
from kfvision.registry.versions import Registry
from kfvision.release.serving import ServedModel
from kfvision.storage import open_store
from release_steps import run_steps
from tiny_tasks import TINY_TASKS, untrained


def chance_of_being_right(scores):
    return expit(0.6 * logit(scores) + 0.3)  # a model that is too sure of itself


def drawn(seed, count):
    random = np.random.default_rng(seed)
    scores = expit(random.normal(4, 3, count))
    return scores, random.random(count) < chance_of_being_right(scores)


def fitted(scores, is_right):
    return Calibration.fit(list(zip(scores, is_right, strict=True)), len(scores), len(scores))


def test_confidence_is_the_chance_of_being_right():
    calibration, scores = fitted(*drawn(0, 20_000)), np.array([0.2, 0.5, 0.9, 0.999])
    assert [calibration.confidence(one) for one in scores] == pytest.approx(chance_of_being_right(scores), abs=0.02)
    assert len(calibration.curve) <= 1000 and calibration.curve[-1].accepted == 20_000


@pytest.mark.parametrize("is_right", [[True] * 4, [False] * 4, [True, True, False, False]])
def test_confidence_stays_uncertain_and_in_order_on_a_few_samples(is_right):
    calibration = fitted([0.0, 0.4, 0.9, 1.0], is_right)
    confidences = [calibration.confidence(score) for score in (0, 0.5, 1)]
    assert confidences == sorted(confidences) and confidences[0] > 0.1 and confidences[-1] < 0.9


def test_the_threshold_is_the_lowest_that_the_exact_binomial_test_accepts():
    scores, is_right = drawn(1, 300)
    scores = scores.round(2)  # with ties
    tests = {one: binomtest(is_right[scores >= one].sum(), (scores >= one).sum(), 0.9, "greater") for one in scores}
    assert fitted(scores, is_right).reaching(0.9).threshold == min(one for one in tests if tests[one].pvalue <= 0.05)


def test_the_true_precision_is_reached_nine_times_in_ten():
    population, _ = drawn(999, 50_000)
    thresholds = [fitted(*drawn(seed, 300)).reaching(0.92).threshold for seed in range(100)]
    precisions = [chance_of_being_right(population[population >= one]).mean() for one in thresholds if one]
    assert len(precisions) > 80 and np.mean(np.array(precisions) >= 0.92) >= 0.9 and np.mean(precisions) < 0.97


def test_too_few_samples_reach_nothing():
    scores = np.linspace(0.5, 1, 59)
    assert fitted(scores, [True] * 59).reaching(0.95).threshold == 0.5  # 0.95 ** 59 is just under 0.05
    unreached = fitted(scores[1:], [True] * 58).reaching(0.95)
    assert unreached.threshold is None and "nothing is accepted" in unreached.note


def test_a_large_group_counts_as_one_sample():
    def answer(group, predicted):
        return held_out._HeldOut(b"", "a", "val", group), Seen(
            json.dumps({"label": predicted, "score": 0.9}), None, None
        )

    lone = [answer(number, "a" if number < 160 else "b") for number in range(200)]
    calibration = held_out._calibrated(tiny_task(), lone + [answer("one film", "a")] * 800)
    assert calibration.curve == [pytest.approx((0.9, 201, 161))] and calibration.reaching(0.92).threshold is None
    assert calibration.confidence(0.9) == pytest.approx(0.8, abs=0.01)


def test_a_detector_keeps_the_boxes_below_its_default_threshold(tmp_path):
    untrained("detect", tmp_path)
    bundle = Bundle(open_store(str(tmp_path)))
    here, there, crowd = [0, 0, 10, 10], [50, 50, 60, 60], [100, 100, 200, 200]
    label = {
        "objects": [
            {"label": "a", "box": here},
            {"label": "b", "box": there},
            {"label": "a", "box": crowd, "crowd": True},
        ]
    }
    found = [
        ("a", 0.9, here),
        ("a", 0.8, [110, 110, 120, 120]),
        ("a", 0.25, here),
        ("b", 0.2, there),
        ("a", 0.1, there),
    ]
    prediction = {"boxes": [{"label": name, "score": score, "box": box} for name, score, box in found]}
    judged = bundle.task.judge(prediction, label)
    assert sorted(judged) == [(0.1, False), (0.2, True), (0.25, False), (0.9, True)]
    Calibration.fit(judged, 2, 1).write(bundle.store)
    assert [one["accepted"] for one in Decision.of(bundle).apply(prediction)["boxes"]] == [True] * 4 + [False]
    assert bundle.task.describe(prediction) == "3 a, 1 b"


def test_a_task_without_scores_refuses_the_key_before_training(tmp_path):
    data = TINY_TASKS["keypoints"].write(tmp_path / "data")
    with pytest.raises(InputError, match=r"decide\.precision is set, but the task 'keypoints'"):
        run_steps(TINY_TASKS["keypoints"].task("decide.precision=0.9"), data, tmp_path / "ws")


def test_a_version_follows_the_key_without_training_and_every_way_of_predicting_agrees(tmp_path):
    data, workspace = write_shapes(tmp_path / "data", 40), tmp_path / "ws"
    files = sorted(data.glob("*/1.png"))

    def run(*overrides):
        return run_steps(tiny_task(SMALL_NET, "data.val_share=0.3", "gate.policy=always", *overrides), data, workspace)

    def answers():
        with api.load_model("models:/digits/1", workspace=workspace) as model:
            return [{key: one[key] for key in one if key != "path"} for one in model.predict(files)]

    first = run()
    assert first["decision"] is None and all("confidence" in one and "accepted" not in one for one in answers())
    bundle = Bundle(open_store(first["training"]["bundle"]))
    dataset = Dataset.open(str(workspace / "datasets" / first["dataset"]["id"]))
    val = list(dataset.originals("val"))
    with Predictor(bundle) as predictor:
        served = list(predictor.predict((data / one.path).read_bytes() for one in val))
    last = Calibration.read(bundle.store).curve[-1]
    assert last.accepted == first["dataset"]["splits"]["val"]
    assert last.right == sum(one["label"] == sample.label for one, sample in zip(served, val, strict=True))
    assert last.score == pytest.approx(min(one["score"] for one in served), abs=1e-5)

    unreached = run("decide.precision=0.999")
    assert unreached["decision"]["threshold"] is None and not any(one["accepted"] for one in answers())

    flip(bundle.store.local_path("calibration.json"), 200, 0)  # the run makes it again
    reached = run("decide.precision=0.2")
    threshold, expected = reached["decision"]["threshold"], answers()
    assert not reached["trained"] and reached["model"] == {"name": "digits", "version": 1, "reused": True}
    assert [one["accepted"] for one in expected] == [one["score"] >= threshold for one in expected]
    api.predict("models:/digits/1", data=data, output=tmp_path / "out.jsonl", workspace=workspace)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert all(row["accepted"] == (row["score"] >= threshold) for row in rows) and any(row["accepted"] for row in rows)
    with connect(dataset.workspace) as client:
        registry = Registry(client, "digits")
        assert float(registry.champion().tags["decide.threshold"]) == threshold
        with registry.bundle(registry.champion()) as stored:
            assert ServedModel(stored).predict({"image": files}) == expected

    assert run()["decision"] is None and all("accepted" not in one for one in answers())
