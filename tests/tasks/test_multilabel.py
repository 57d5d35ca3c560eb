"""Multi-label classification's figures, thresholds and views."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from safetensors.torch import save_file
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

from helpers import COLOURS, prepared, start_run, train_here
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.inference.weights import read_weights
from kfvision.tasks.multilabel.method import thresholds_of
from synthetic_tags import write_tagged
from tiny_tasks import TINY_TASKS

TINY = TINY_TASKS["multilabel"]
NAMES = np.array(["absent", "common", "rare", "tied", "unknown"])


def simulated(count=60):
    """The truths, the scores and their table. The model lacks the last class, and no sample has the first."""
    random = np.random.default_rng(0)
    truths = random.random((count, 5)) < [0, 0.6, 0, 0.4, 0.2]
    truths[:2, 2] = True
    scores = (0.3 * truths + 0.6 * random.random((count, 5))).astype(np.float32).astype(float)
    scores[:, 3], scores[:, 4] = scores[:, 3].round(1), 0
    task, rows = TINY.task(), []
    for truth, own in zip(truths, scores, strict=True):
        labels = [{"label": name} for name in NAMES[own >= 0.5].tolist()]
        prediction = {"labels": labels, "scores": dict(zip(NAMES[:4].tolist(), own[:4].tolist(), strict=True))}
        rows.append(task.score(prediction, NAMES[truth].tolist()))
    return truths, scores, pa.Table.from_pylist(rows)


def by_scikit_learn(truths, scores):
    truths, scores = truths[:, truths.any(0)], scores[:, truths.any(0)]
    return {
        "map": average_precision_score(truths, scores),
        "macro_f1": f1_score(truths, scores >= 0.5, average="macro"),
    }


def test_the_figures_are_scikit_learns():
    (truths, scores, table), task = simulated(), TINY.task()
    assert task.metrics(table) == pytest.approx(by_scikit_learn(truths, scores))
    figures = task.class_metrics(table)
    assert list(figures) == NAMES[1:].tolist()
    assert [one["ap"] for one in figures.values()] == pytest.approx(
        average_precision_score(truths[:, 1:], scores[:, 1:], average=None)
    )
    assert np.isnan(task.metrics(table.filter(pa.array(~truths.any(1))))["map"])


@pytest.mark.parametrize("metric", ["map", "macro_f1"])
def test_resampling_is_that_of_repeated_rows(metric, monkeypatch):
    monkeypatch.setattr("kfvision.tasks.multilabel.metrics._RESAMPLES_AT_ONCE", 4)
    truths, scores, table = simulated()
    weights = np.random.default_rng(1).multinomial(60, [1 / 60] * 60, 10).astype(np.uint8)
    weights[0, :2] = 0  # without the rare class
    expected = [by_scikit_learn(truths.repeat(one, 0), scores.repeat(one, 0))[metric] for one in weights]
    assert TINY.task().resampled(table, weights, metric) == pytest.approx(expected)


def test_a_threshold_has_the_best_f1_unless_val_has_too_few_samples_for_it():
    (truths, scores, table), method = simulated(), TINY.task().method(NAMES[:4].tolist())
    method.calibrate(model := method.build_model(), table)
    thresholds = thresholds_of(model).tolist()
    assert (thresholds[0], thresholds[2]) == (0.5, 0.5)
    for at in (1, 3):
        precision, recall, _ = precision_recall_curve(truths[:, at], scores[:, at])
        best = (2 * precision * recall / (precision + recall)).max()
        assert f1_score(truths[:, at], scores[:, at] >= thresholds[at]) == pytest.approx(best)


def test_balance_lets_the_positives_of_a_rare_class_count_more():
    method = TINY.task().method(["a", "b"])
    method.balance([["a"]] * 8 + [["a", "b"], []])
    losses = [method.probe().loss(torch.zeros(1, 2), method.probe().targets([one])) for one in ([], ["a"], ["b"])]
    assert losses == pytest.approx(np.log(2) * np.array([2, 2, 4]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A probe, and then a few steps with an EMA."""
    folder = tmp_path_factory.mktemp("multilabel")
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), weights := folder / "trunk.safetensors")
    keys = f"model.pretrained={weights}", "data.val_share=0.3", "data.encoding=raw", "train.max_steps=2"
    keys += ("data.stored_size=48",)  # the source's own, so that validation and prediction see the same pixels
    task = TINY.task(*keys, "model.freeze_bn=true", "ema.decay=0.5", "select.weights=ema", "optimizer.lr=0.0001")
    dataset, _ = prepared(task, write_tagged(folder / "data", 80), folder / "ws")
    return train_here(task, dataset), folder


def test_the_bundle_answers_with_the_thresholds_that_are_best_on_val(trained):
    run, folder = trained
    paths, labels = run.dataset.paths("val", run.val_rows), list(run.dataset.labels_of("val"))
    with Predictor(Bundle(run.folder.bundle)) as predictor:
        predictions = list(predictor.predict((folder / "data" / path).read_bytes() for path in paths))
    assert run.history.validations[0]["metrics"]["raw"]["map"] > 0.8  # the probe's
    for name in COLOURS:
        truth, scores = [name in label for label in labels], np.array([one["scores"][name] for one in predictions])
        said = [any(one["label"] == name for one in prediction["labels"]) for prediction in predictions]
        assert f1_score(truth, said) == pytest.approx(max(f1_score(truth, scores >= one) for one in scores))
    assert all(one["labels"] == sorted(one["labels"], key=lambda own: -own["score"]) for one in predictions)


def test_a_model_with_other_classes_takes_the_heads_rows_but_no_thresholds(trained):
    first, folder = trained
    earlier = read_weights(Bundle(first.folder.bundle))
    assert (earlier["fc.label_thresholds"] != 0.5).all()
    task = TINY.task(f"model.pretrained={first.folder.bundle.uri}", "data.drop_classes=blue", "data.val_share=0")
    task = type(task)(task.recipe.with_train(max_steps=1))
    dataset, _ = prepared(task, folder / "data", folder / "ws")
    run = start_run(task, dataset)
    assert run.learner.model.fc.bias.equal(earlier["fc.bias"][1:])
    run.close()
    assert read_weights(Bundle(train_here(task, dataset).folder.bundle))["fc.label_thresholds"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("size", [(100, 100), (40, 400), (300, 1)])
def test_prediction_sees_the_whole_image_and_training_nearly_all(trained, size):
    method, sample = trained[0].method, trained[0].train_split.rows([0])[0].sample._replace(size=size)
    assert method.plan_inference(sample).views[0][:2] == ((0, 0, *size), (32, 32))
    for seed in range(50):
        top, left, height, width = method.plan_training(sample, Random(seed)).views[0][0]
        assert top + height <= size[0] and left + width <= size[1] and height * width >= 0.78 * size[0] * size[1]


def test_two_devices_agree_if_only_rounding_crosses_a_threshold():
    def said(score, is_over):
        return {"labels": [{"label": "a", "score": score}] * is_over, "scores": {"a": score}}

    agree = TINY.task().agree
    assert agree(said(0.501, True), said(0.499, False))
    assert not agree(said(0.5, True), said(0.5, False)) and not agree(said(0.9, True), said(0.6, True))
