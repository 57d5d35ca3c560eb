"""The review's heads never see a group's own labels, and its scores mean what they say."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge

from kfvision.review import heads
from kfvision.review.doubts import find_doubts
from kfvision.review.heads import left_out_scores
from kfvision.review.label_noise import LabelNoise
from kfvision.tasks.multilabel.reviewer import TagReviewer


def clusters(random, sizes, spread=1.0, width=16):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    return random.normal(size=(len(sizes), width))[classes] * 2 + spread * random.normal(
        size=(len(classes), width)
    ), classes


def one_hot(classes, count):
    return sparse.csr_array(np.eye(count)[classes])


def doubts_of(features, classes):
    return find_doubts(features, [[f"c{one}"] for one in classes], np.arange(len(classes)))


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_are_those_of_fitting_anew_without_each_group(seed, monkeypatch):
    monkeypatch.setattr(heads, "_ROWS_AT_ONCE", 16)
    random = np.random.default_rng(seed)
    features, classes = clusters(random, [25, 15, 10], spread=3)
    groups, targets = random.integers(0, 25, len(classes)), np.eye(3)[classes]
    distances = cdist(features, features, "sqeuclidean")
    kernel, expected = np.exp(-distances / distances.mean()) + 1, np.zeros_like(targets)
    for own in (groups == group for group in set(groups)):
        head = KernelRidge(alpha=0.2, kernel="precomputed").fit(kernel[~own][:, ~own], targets[~own])
        expected[own] = head.predict(kernel[own][:, ~own])
    np.testing.assert_allclose(left_out_scores(features, one_hot(classes, 3), groups, 0.2), expected, atol=0.01)


@pytest.mark.parametrize("size", [1, 5, 40])
def test_a_groups_labels_have_no_say_in_its_scores(size, monkeypatch):
    monkeypatch.setattr(heads, "_LANDMARKS", 20)
    monkeypatch.setattr(heads, "_ROWS_AT_ONCE", 32)
    random = np.random.default_rng(size)
    features, classes = clusters(random, [50, 50, 50])
    groups, own = np.arange(1, 151), random.permutation(150)[:size]
    groups[own], changed = 70_000, classes.copy()
    changed[own] = (changed[own] + 1) % 3
    before, after = (left_out_scores(features, one_hot(one, 3), groups, 0.2) for one in (classes, changed))
    np.testing.assert_allclose(after[own], before[own], atol=1e-5)
    assert np.abs(after - before).max() > 0.01


def test_changed_digits_come_first_and_are_counted():
    features, digits = (one[:800] for one in load_digits(return_X_y=True))
    random, given = np.random.default_rng(0), digits.copy()
    changed = random.permutation(800)[:40]
    given[changed] = (given[changed] + random.integers(1, 10, 40)) % 10
    doubts = doubts_of(features, given)
    found = np.intersect1d(np.argsort(-doubts.chances)[:40], changed)
    assert len(found) >= 36
    assert 34 <= (doubts.chances > 0.5).sum() <= 46
    assert np.mean([doubts.suggested[at] == [f"c{digits[at]}"] for at in found]) > 0.9
    assert doubts.agreement == pytest.approx(0.94, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [[100, 100], [250, 30, 6]])
def test_features_that_tell_nothing_accuse_no_label(sizes, seed):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    doubts = doubts_of(np.random.default_rng(seed).normal(size=(len(classes), 32)), classes)
    assert doubts.chances.max() < 0.5
    assert doubts.agreement < doubts.baseline + 0.1


@pytest.mark.parametrize("seed", range(3))
def test_right_labels_of_rare_classes_are_not_accused(seed):
    features, classes = clusters(np.random.default_rng(seed), [150, 150, 4, 2, 1])
    doubts = doubts_of(features, classes)
    assert doubts.rare_classes == ["c3", "c4"]
    assert np.isnan(doubts.chances).tolist() == (classes >= 3).tolist()
    assert np.nanmax(doubts.chances) < 0.5


def test_missing_and_wrong_tags_are_found():
    random, names = np.random.default_rng(0), np.array(["a", "b", "c", "d"])
    true = random.random((300, 4)) < [0.5, 0.3, 0.1, 0.1]
    features, given = true @ random.normal(size=(4, 24)) + 0.5 * random.normal(size=(300, 24)), true.copy()
    given[np.arange(12), np.arange(12) % 4] ^= True
    labels = [names[row].tolist() for row in given]
    labels[20].append("once")
    doubts = find_doubts(features, labels, np.arange(300), TagReviewer)
    assert set(np.argsort(-doubts.chances)[:12]) == set(range(12))
    assert doubts.suggested[:12] == [names[row].tolist() for row in true[:12]]
    assert doubts.rare_classes == ["once"]


@pytest.mark.parametrize("has_one_class", [True, False])
def test_the_chances_are_calibrated_where_classes_are_unevenly_easy(has_one_class):
    random, shares = np.random.default_rng(0), np.array([0.5, 0.3, 0.2])

    def draw():
        return (
            np.eye(3)[random.choice(3, 6000, p=shares)] if has_one_class else 1.0 * (random.random((6000, 3)) < shares)
        )

    true = draw()
    given = np.where(random.random((6000, 1 if has_one_class else 3)) < 0.1, draw(), true)
    scores, noise = true + random.normal(size=true.shape) * [0.4, 0.3, 0.2], LabelNoise(shares, has_one_class)
    noise.fit(scores, given)
    chances = noise.chances(scores, given)[1]
    is_wrong = (given != true).any(1, keepdims=True) if has_one_class else given != true
    for band in chances < 0.2, (chances >= 0.2) & (chances < 0.8), chances >= 0.8:
        assert chances[band].mean() == pytest.approx(is_wrong[band].mean(), abs=3 * np.sqrt(0.25 / band.sum()))


def test_identical_features_give_finite_scores():
    assert doubts_of(np.ones((20, 4), np.float16), np.arange(20) % 2).chances.max() < 0.5
