"""Which files are chosen, and how unsure each task's predictions count as."""

import tracemalloc
from random import Random

import numpy as np
import pytest

from kfvision.review.choosing import Candidate, choose
from tiny_tasks import TINY_TASKS


def keys(chosen):
    return [one.key for one in chosen]


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_distinct_and_does_not_depend_on_the_order(seed):
    random = np.random.default_rng(seed)
    size, count = random.integers(1, 200), int(random.integers(1, 30))
    pool = [  # with many ties, equal features, and some that have none
        Candidate(random.integers(3) / 2, random.bytes(32), random.integers(2, size=3 * (at % 7 > 0)).astype("f2"))
        for at in range(size)
    ]
    chosen = keys(choose(pool, count))
    assert len(set(chosen)) == len(chosen) == min(count, size)
    Random(seed).shuffle(pool)
    assert keys(choose(iter(pool), count)) == chosen


def test_one_of_each_doubtful_scene_is_chosen_and_nothing_sure():
    random, pool = np.random.default_rng(0), []
    for scene, uncertainty in enumerate([0.99, 0.9, 0.8, 0.7, 0.01, 0.01]):
        centre = random.normal(size=32)
        pool += [Candidate(uncertainty, bytes([scene, at]), centre + random.normal(0, 0.01, 32)) for at in range(3)]
    assert sorted(key[0] for key in keys(choose(pool, 4))) == [0, 1, 2, 3]


def test_a_large_pool_is_not_held_in_memory():
    random = np.random.default_rng(0)
    tracemalloc.start()
    try:
        chosen = choose((Candidate(random.random(), b"%d" % at, random.random(1000)) for at in range(10_000)), 5)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4e6  # of 80e6
    assert min(one.uncertainty for one in chosen) > 0.99


def guesses(*scores):
    return {"top5": [{"score": one} for one in scores]}


def boxes(*confidences):
    return {"boxes": [{"score": 0.5, "confidence": one} for one in confidences]}


def poses(*scores):
    persons = [{"label": "a", "box": [at, 0, 9, 9], "joints": {"nose": [1, 2, one]}} for at, one in enumerate(scores)]
    return {"persons": persons}


@pytest.mark.parametrize(
    ("name", "from_the_surest"),
    [
        ("classify", [guesses(1.0), guesses(0.4, 0.1, 0.1), guesses(0.5, 0.45)]),
        ("multilabel", [{"scores": {"a": one, "b": 0.99}} for one in (0.02, 0.8, 0.45)]),
        ("detect", [boxes(), boxes(0.99, *[0.01] * 300), boxes(0.5), boxes(0.4, 0.6)]),
        ("keypoints", [poses(), poses(0.8, 0.9), poses(1.1, 0.4)]),
    ],
)
def test_uncertainty_rises_with_doubt(name, from_the_surest):
    prelabeller = TINY_TASKS[name].task().prelabeller()
    scores = [prelabeller.uncertainty(one, None) for one in from_the_surest]
    assert scores == sorted(set(scores))
    assert 0 <= scores[0] < scores[-1] <= 1


def test_a_pose_in_a_detectors_unlikely_box_neither_counts_nor_is_filled_in():
    prelabeller = TINY_TASKS["keypoints"].task().prelabeller()
    given = [{"box": [0, 0, 9, 9], "score": 0.9}, {"box": [1, 0, 9, 9], "score": 0.12}]
    assert prelabeller.uncertainty(poses(0.75, 0.1), given) == 0.25
    assert prelabeller.marks(poses(0.75, 0.1), given) == [("a", [0, 0, 9, 9], {"nose": [1, 2]})]
