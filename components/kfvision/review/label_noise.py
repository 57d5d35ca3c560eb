"""Turns a head's scores into the chance that a label is wrong.

Labels are taken to be true, but for a share that was drawn by lot. That share, how the lot favours common classes, and
the calibration of the scores are those under which the labels are likeliest.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from kfvision.review.heads import Matrix


class _Values(NamedTuple):
    logit_share: Any  # of the labels that were drawn by lot
    lot_power: Any  # 1: the lot goes by the classes' shares. 0: all are alike
    log_slope: Any
    intercept: Any
    prior_weight: Any  # of a class's share, which the head's scores give too much or too little weight
    own_log_slopes: Any  # the same score proves more in a class that is easy to tell
    own_intercepts: Any


# Where the features tell nothing, any share of wrong labels fits. The pull to the usual values keeps it small.
_USUAL, _SPREADS = _Values(-3.5, 1, 1.5, 0, 0, 0, 0), _Values(1, 0.4, 2, 3, 1, 0.25, 0.5)
_LOWEST, _HIGHEST = _Values(-9, 0, -3, -10, -1, -2, -5), _Values(-0.5, 1, 4, 10, 2, 2, 5)
_SHARED = 5


class LabelNoise:
    """`scores` and `given` have a column for each class. `shares` are those of the rows that have each."""

    def __init__(self, shares: Matrix, has_one_class: bool) -> None:
        self._has_one_class, self._prior = has_one_class, np.log(shares) if has_one_class else special.logit(shares)
        self._values = self._unpacked(self._packed(_USUAL))

    def fit(self, scores: Matrix, given: Matrix) -> None:
        usual, spreads = self._packed(_USUAL), self._packed(_SPREADS)

        def loss(packed: Matrix) -> tuple[float, Matrix]:
            self._values, pull = self._unpacked(packed), (packed - usual) / spreads
            log_likelihood, gradient = self._log_likelihood(scores, given)
            return float(pull @ pull / 2 - log_likelihood), pull / spreads - self._packed(gradient)

        bounds = optimize.Bounds(self._packed(_LOWEST), self._packed(_HIGHEST))
        self._values = self._unpacked(optimize.minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=bounds).x)

    def chances(self, scores: Matrix, given: NDArray[Any]) -> tuple[Matrix, Matrix]:
        """That each class is true, by the scores alone. And that the label is wrong: in all, or for each class."""
        true = self._true(self._scaled(scores))
        is_right, by_lot = self._of_label(true, given), self._share * self._of_label(self._lot, given)
        return true, by_lot * (1 - is_right) / ((1 - self._share) * is_right + by_lot)

    def _log_likelihood(self, scores: Matrix, given: Matrix) -> tuple[float, _Values]:
        """With its gradient."""
        scaled = self._scaled(scores)
        true = self._true(scaled)
        kept, drawn = (1 - self._share) * self._of_label(true, given), self._share * self._of_label(self._lot, given)
        is_drawn = drawn / (kept + drawn)
        by_logit = (1 - is_drawn) * (given - true)
        slopes, intercepts = (by_logit * scaled).sum(0), by_logit.sum(0)
        of_lot = (is_drawn - self._share).sum(), (is_drawn * (given - self._lot)).sum(0) @ self._prior
        gradient = _Values(*of_lot, slopes.sum(), intercepts.sum(), intercepts @ self._prior, slopes, intercepts)
        return float(np.log(kept + drawn).sum()), gradient

    @property
    def _share(self) -> float:
        return float(special.expit(self._values.logit_share))

    @property
    def _lot(self) -> Matrix:
        return self._as_chances(self._values.lot_power * self._prior)

    def _scaled(self, scores: Matrix) -> Matrix:
        return np.asarray((2 * scores - 1) * np.exp(self._values.log_slope + self._values.own_log_slopes))

    def _true(self, scaled: Matrix) -> Matrix:
        values = self._values
        return self._as_chances(scaled + (values.intercept + values.prior_weight * self._prior + values.own_intercepts))

    def _as_chances(self, logits: Matrix) -> Matrix:
        return np.asarray(special.softmax(logits, -1) if self._has_one_class else special.expit(logits))

    def _of_label(self, chances: Matrix, given: NDArray[Any]) -> Matrix:
        if self._has_one_class:
            return np.asarray((chances * given).sum(1, keepdims=True))
        return np.where(given, chances, 1 - chances)

    def _packed(self, values: _Values) -> Matrix:
        return np.concatenate([values[:_SHARED], *(np.broadcast_to(own, len(self._prior)) for own in values[_SHARED:])])

    def _unpacked(self, packed: Matrix) -> _Values:
        return _Values(*packed[:_SHARED], *packed[_SHARED:].reshape(2, -1))
