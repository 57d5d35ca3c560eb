"""A task's figures as they can be stored."""

import math
from collections.abc import Mapping


def finite_figures(figures: Mapping[str, float]) -> dict[str, float]:
    """Plain numbers, not NumPy's. A NaN, such as the AP of an absent class, is left out."""
    return {
        name: value if type(value) is int else float(value) for name, value in figures.items() if math.isfinite(value)
    }
