"""From labels and features to the chance that each label is wrong, and what it should be."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from kfvision.review.heads import Matrix, left_out_scores
from kfvision.review.label_noise import LabelNoise
from kfvision.tasks.reviewer import Reviewer

LIKELY = 0.5
LEAST_EXAMPLES = 2  # of a class, outside a row's own group. With fewer, a right label would look wrong too

_CELLS_AT_ONCE = 500_000  # rows times classes
_LEAST_FITTED_ROWS = 2000


class Doubts(NamedTuple):
    chances: Matrix  # that each row's label is wrong; NaN where it cannot be judged
    suggested: list[list[str]]  # each row's classes, if it is
    agreement: float  # of the head with the labels that can be judged: accuracy, or for several classes micro F1
    baseline: float  # that of giving each row the commonest label
    rare_classes: list[str]  # some of their labels cannot be judged

    def weighed(self, factors: Sequence[float]) -> "Doubts":
        """With each row's odds multiplied by its factor."""
        wrong = self.chances * np.array(factors)
        return self._replace(chances=wrong / (wrong + 1 - self.chances))


def find_doubts(
    features: Matrix,
    labels: Sequence[Sequence[str]],
    groups: NDArray[np.integer[Any]],
    reviewer: type[Reviewer] = Reviewer,
) -> Doubts | None:
    """None if there is too little to compare any label with."""
    classes, has_one_class = sorted({name for label in labels for name in label}), reviewer.has_one_class
    targets = _targets(labels, classes)
    unjudged = _unjudged(targets, groups)
    judged = np.flatnonzero(unjudged.sum(1) == 0) if has_one_class else np.arange(len(labels))
    if len(np.unique((targets - unjudged).nonzero()[1])) < 1 + has_one_class:
        return None
    scores = left_out_scores(features, targets, groups, reviewer.head_penalty)
    at_once = max(_LEAST_FITTED_ROWS, _CELLS_AT_ONCE // len(classes))
    some = np.random.default_rng(0).permutation(judged)[:at_once]
    noise = LabelNoise((targets.sum(0) + 0.5) / (len(labels) + 1), has_one_class)
    noise.fit(scores[some], targets[some].toarray())

    chances, suggested = np.full(len(labels), np.nan), [list(label) for label in labels]
    shared = guessed = 0
    for rows in np.split(judged, range(at_once, len(judged), at_once)):
        given = targets[rows].toarray() > 0
        true, wrong = noise.chances(scores[rows], given)
        if has_one_class:
            guesses, instead = _best(true), _best(np.where(given, -1, true))
        else:
            wrong[unjudged[rows].nonzero()] = -1
            guesses, instead = true > LIKELY, given ^ (_best(wrong) | (wrong > LIKELY))
        chances[rows] = np.where(wrong.max(1) < 0, np.nan, wrong.max(1))
        shared, guessed = shared + int((guesses & given).sum()), guessed + int(guesses.sum())
        for row, own in zip(rows, instead, strict=True):
            suggested[row] = [classes[at] for at in np.flatnonzero(own)]
    agreement = 2 * shared / (guessed + targets[judged].sum())
    rare = [classes[at] for at in np.unique(unjudged.nonzero()[1])]
    return Doubts(chances, suggested, float(agreement), _baseline([labels[row] for row in judged.tolist()]), rare)


def _targets(labels: Sequence[Sequence[str]], classes: Sequence[str]) -> sparse.csr_array:
    columns = {name: at for at, name in enumerate(classes)}
    places = np.array([(row, columns[name]) for row, label in enumerate(labels) for name in set(label)], int)
    return sparse.csr_array((np.ones(len(places)), places.reshape(-1, 2).T), (len(labels), len(classes)))


def _unjudged(targets: sparse.csr_array, groups: NDArray[np.integer[Any]]) -> sparse.csr_array:
    """Those of the targets whose class has too few examples in other groups."""
    rows, columns = targets.nonzero()
    pairs = groups[rows].astype(np.int64) * targets.shape[1] + columns
    _, places, in_group = np.unique(pairs, return_inverse=True, return_counts=True)
    is_rare = targets.sum(0)[columns] - in_group[places] < LEAST_EXAMPLES
    return sparse.csr_array((np.ones(is_rare.sum()), (rows[is_rare], columns[is_rare])), targets.shape)


def _best(values: Matrix) -> NDArray[np.bool_]:
    is_best: NDArray[np.bool_] = np.arange(values.shape[1]) == values.argmax(1)[:, None]
    return is_best


def _baseline(labels: Sequence[Sequence[str]]) -> float:
    (commonest, _), *_ = Counter(frozenset(label) for label in labels if label).most_common(1)
    return (
        2 * sum(len(commonest.intersection(one)) for one in labels) / sum(len(commonest) + len(one) for one in labels)
    )
