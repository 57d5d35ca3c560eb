"""The baselines of detection, keypoints and layout: right where the labels never vary, and poor where they do."""

import numpy as np
import pytest

from kfvision.data.prepared.samples import Sample
from kfvision.tasks import load_task
from kfvision.tasks.keypoints.skeleton import COCO_SIGMAS
from simulated_coco import scores_of
from synthetic_rooms import plan

POSE = np.random.default_rng(0).random((len(COCO_SIGMAS), 2))


def boxes(random, size, varies):
    places = [("dial", 0.1, 0.2), ("dial", 0.6, 0.2), ("lamp", 0.3, 0.7)]
    corners = [(name, random.uniform(0, 0.8, 2) if varies else np.array([x, y])) for name, x, y in places]
    return {"objects": [{"label": name, "box": [*at * size[::-1], *(at + 0.2) * size[::-1]]} for name, at in corners]}


def poses(random, size, varies):
    corner, sides = random.uniform(0, 100, 2), random.uniform(40, 100, 2)
    places = corner + (random.random(POSE.shape) if varies else POSE) * sides
    joints = {name: [*at, 2, COCO_SIGMAS[name]] for name, at in zip(COCO_SIGMAS, places.tolist(), strict=True)}
    return {"objects": [{"label": "person", "box": [*corner, *corner + sides], "joints": joints}]}


def room(random, size, varies):
    floor, ratio = plan(int(random.integers(1000)) if varies else 4)
    return {"floor": floor.tolist(), "ratio": ratio}


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize(("name", "labelled"), [("detect", boxes), ("keypoints", poses), ("layout", room)])
def test_a_baseline_scores_what_the_labels_alone_give_away(name, labelled, varies):
    task, random = load_task(name), np.random.default_rng(1)
    sizes = [tuple(size) for size in random.integers(200, 900, (60, 2)).tolist()]
    samples = [Sample(labelled(random, size, varies), (64, 64), size) for size in sizes]
    predict = task.baseline(samples[:40])
    pairs = [(predict(one._replace(label=None, extra=task.extra_of(one.label))), one.label) for one in samples[40:]]
    figure = task.metrics(scores_of(task, pairs))[task.main_metric]
    assert figure < 0.6 if varies else figure > 0.98
