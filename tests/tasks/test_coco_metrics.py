"""AP and AR against pycocotools."""

import numpy as np
import pytest

from kfvision.gate.bootstrap import paired_bootstrap
from kfvision.tasks import load_task
from simulated_coco import by_pycocotools, in_our_form, scores_of, simulate

DETECT, KEYPOINTS = load_task("detect"), load_task("keypoints")
KINDS = pytest.mark.parametrize(
    ("task", "kind"), [(DETECT, "bbox"), (KEYPOINTS, "keypoints")], ids=["bbox", "keypoints"]
)
ONE_BOX = {"objects": [{"label": "a", "box": [0, 0, 10, 10]}]}


@KINDS
@pytest.mark.parametrize(
    ("seed", "images", "classes", "detections"), [(0, 25, 4, 30), (1, 40, 2, 12), (2, 5, 1, 130), (3, 2, 6, 9)]
)
def test_every_figure_is_that_of_pycocotools(task, kind, seed, images, classes, detections):
    content, found = simulate(seed, images, classes, detections, kind == "keypoints")
    ours = task.metrics(scores_of(task, in_our_form(content, found)))
    assert np.nan_to_num(list(ours.values()), nan=-1) == pytest.approx(by_pycocotools(content, found, kind), abs=1e-6)


@KINDS
@pytest.mark.parametrize("weight_type", [np.uint8, np.uint32])
def test_a_weighted_resample_has_the_ap_of_the_repeated_images(task, kind, weight_type):
    content, found = simulate(4, 20, 3, 15, kind == "keypoints")
    random = np.random.RandomState(0)
    found = [one | {"score": random.rand()} for one in found]  # the order of ties is arbitrary in a resample
    scores, weights = (
        scores_of(task, in_our_form(content, found)),
        random.multinomial(20, [1 / 20] * 20, 6).astype(weight_type),
    )
    figures = np.array([task.resampled(scores, weights, metric) for metric in ("ap", "ap50", "ap75")])
    for counts, quick in zip(weights, figures.T, strict=True):
        drawn = list(enumerate(np.arange(20).repeat(counts).tolist()))
        truths, guesses = (
            [one | {"image_id": copy} for copy, image in drawn for one in listed if one["image_id"] == image]
            for listed in (content["annotations"], found)
        )
        resample = content | {"annotations": [one | {"id": number} for number, one in enumerate(truths, 1)]}
        assert quick == pytest.approx(by_pycocotools(resample, guesses, kind)[:3], abs=1e-6)


def test_a_model_that_finds_nothing_scores_0_and_loses_the_comparison():
    perfect, blind = (
        scores_of(DETECT, [({"boxes": boxes}, ONE_BOX)] * 5) for boxes in ([ONE_BOX["objects"][0] | {"score": 0.5}], [])
    )
    assert (DETECT.metrics(perfect)["ap"], DETECT.metrics(blind)["ap"]) == (1, 0)
    assert paired_bootstrap(DETECT, blind, perfect, 0.95).gain == (-1, -1, -1)
    label = {"objects": [ONE_BOX["objects"][0] | {"joints": {"nose": [1, 1, 2, 0.026]}}]}
    assert KEYPOINTS.metrics(scores_of(KEYPOINTS, [({"persons": []}, label)]))["ap"] == 0


def test_a_difficult_object_is_neither_a_hit_nor_a_miss():
    hard = {"label": "a", "box": [50, 50, 60, 60], "difficult": True}
    label, easy = {"objects": [*ONE_BOX["objects"], hard]}, ONE_BOX["objects"][0] | {"score": 0.5}
    for boxes in ([easy], [easy, hard | {"score": 0.9}]):
        assert DETECT.metrics(scores_of(DETECT, [({"boxes": boxes}, label)]))["ap"] == 1
