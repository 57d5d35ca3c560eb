"""Whether new pictures are like a model's held-out ones: by predicted classes, plain traits, and its features."""

from collections import Counter
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfvision.inference.reference import Sightings
from kfvision.media.traits import TRAITS
from kfvision.review.two_samples import differing_column, differing_ranks, directions, maximum_mean_discrepancy

DEFAULT_LEVEL, LEAST_LEVEL = 0.05, 0.001

_MOST_CLASSES = 200  # the commonest; a rarer one cannot show a change among so few samples
# How the level is shared out. A change in a class's share has the least evidence, so its test gets the most.
_SHARES = {"classes": 2, "traits": 1, "features": 1}


class Finding(NamedTuple):
    test: str
    p_value: float  # raised for the number of tests, so that each can be held against the level
    detail: str  # the largest difference, for a person


def compare(reference: Sightings, new: Sightings, met: Set[bytes] = frozenset()) -> list[Finding]:
    """The strongest first. `met` has the keys that the model trained on, whose features would differ for that alone."""
    found = {"traits": _traits(reference, new)}
    if names := [name for name, _ in _count(reference, new).most_common(_MOST_CLASSES)]:
        found["classes"] = _classes(reference, new, names)
    if unmet := [row for row, key in enumerate(new.keys) if key not in met]:
        found["features"] = (
            maximum_mean_discrepancy(reference.features, new.features[unmet]),
            "Features have no names: see the pictures that are least alike.",
        )
    whole = sum(_SHARES[test] for test in found)
    findings = (Finding(test, min(1, p * whole / _SHARES[test]), detail) for test, (p, detail) in found.items())
    return sorted(findings, key=lambda one: one.p_value)


def distances(reference: Sightings, new: Sightings) -> NDArray[np.float32]:
    """From each new sample to its nearest in the reference: 0 is the same, and 1 is unrelated."""
    centre = reference.features.mean(0, dtype=np.float32)
    likeness = directions(new.features, centre) @ directions(reference.features, centre).T
    return np.asarray((1 - likeness.max(1)).clip(min=0))


def _count(*sides: Sightings) -> Counter[str]:
    return Counter(name for side in sides for names in side.classes for name in names)


def _classes(reference: Sightings, new: Sightings, names: list[str]) -> tuple[float, str]:
    def counts(side: Sightings) -> NDArray[Any]:
        return np.array([[own[name] for name in names] for own in map(Counter, side.classes)])

    before, now = counts(reference), counts(new)
    p_value, column = differing_column(before, now)
    rates = (f"{100 * side[:, column].mean():.0f}" for side in (now, before))
    return p_value, "'{}' is predicted {} times in 100 samples, and was {} times.".format(names[column], *rates)


def _traits(reference: Sightings, new: Sightings) -> tuple[float, str]:
    p_value, column = differing_ranks(reference.traits, new.traits)
    now, before = (np.median(side.traits[:, column]) for side in (new, reference))
    return p_value, f"The median {TRAITS[column]} is {now:.3g}, and was {before:.3g}."
