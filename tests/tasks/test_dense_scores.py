"""Images with more objects than COCO's cap on detections."""

import numpy as np
import pytest

from kfvision.tasks import load_task
from kfvision.tasks.keypoints.skeleton import COCO_SIGMAS
from kfvision.tasks.objects import average_precision
from simulated_coco import by_pycocotools, in_our_form, scores_of, simulate

DETECT, KEYPOINTS = load_task("detect"), load_task("keypoints")


def in_rows(count, label="a"):
    corners = [(number % 60 * 50, number // 60 * 50) for number in range(count)]
    return [{"label": label, "box": [x, y, x + 40, y + 40]} for x, y in corners]


def answer(objects, score=0.5):
    return [one | {"score": score} for one in objects]


@pytest.mark.parametrize("count", [100, 101, 300, 3000])
def test_a_perfect_answer_scores_1_however_many_boxes_there_are(count):
    objects = in_rows(count) + in_rows(3, "b")
    scores = scores_of(DETECT, [({"boxes": answer(objects)}, {"objects": objects})])
    figures = DETECT.metrics(scores)
    assert [figures[name] for name in ("ap", "ap50", "ap75", "ap_medium", "ar_medium")] == [1] * 5
    assert figures["ar100"] == pytest.approx((100 / count + 1) / 2)
    assert DETECT.class_metrics(scores)["a"]["ap"] == DETECT.sample_quality(scores)[0] == 1
    assert DETECT.resampled(scores, np.array([[2]], np.uint8), "ap") == [1]


@pytest.mark.parametrize("count", [20, 21, 150])
def test_a_perfect_answer_scores_1_however_many_persons_there_are(count):
    objects = [
        one | {"joints": {name: [*one["box"][:2], 2, sigma] for name, sigma in COCO_SIGMAS.items()}, "area": 1600}
        for one in in_rows(count)
    ]
    figures = KEYPOINTS.metrics(scores_of(KEYPOINTS, [({"persons": answer(objects)}, {"objects": objects})]))
    assert [figures[name] for name in ("ap", "ap50", "ar", "ar75", "ar_medium")] == [1] * 5


@pytest.mark.parametrize(("count", "cap"), [(100, 100), (150, 300)])
def test_more_guesses_do_not_raise_the_cap_and_neither_does_a_crowd(count, cap):
    objects, far = in_rows(count), {"label": "a", "box": [9000, 9000, 9040, 9040]}
    label = {"objects": [*objects, {"label": "a", "box": [5000, 5000, 6000, 6000], "crowd": True}]}
    for false_ones, recall in ((cap - count, 1), (cap - count // 2, 0.5), (cap, 0)):
        boxes = answer([far] * false_ones, 0.9) + answer(objects)
        assert DETECT.metrics(scores_of(DETECT, [({"boxes": boxes}, label)]))["ar_medium"] == recall


@pytest.mark.parametrize(("task", "kind"), [(DETECT, "bbox"), (KEYPOINTS, "keypoints")], ids=["bbox", "keypoints"])
def test_matching_in_parts_gives_the_figures_of_pycocotools(task, kind, monkeypatch):
    monkeypatch.setattr(average_precision, "_OVERLAPS_AT_ONCE", 50)
    content, found = simulate(6, 10, 2, 40, kind == "keypoints")
    ours = task.metrics(scores_of(task, in_our_form(content, found)))
    assert np.nan_to_num(list(ours.values()), nan=-1) == pytest.approx(by_pycocotools(content, found, kind), abs=1e-6)
