"""A task's figures, of which some may not exist and are NaN."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def mean_of_known(values: Iterable[Any]) -> float:
    """Of numbers or arrays, without the NaNs. NaN if there is nothing else."""
    every = np.array(list(values), float)
    return float(np.nanmean(every)) if np.isfinite(every).any() else math.nan


def is_telling(metric: str, classes: int) -> bool:
    """The top five of five classes always hold the right one, so people are not shown that figure."""
    top = re.fullmatch(r"(?:\w+_)?top(\d+)", metric)
    return not (top and 1 < classes <= int(top[1]))


def finite_figures(figures: Mapping[str, float]) -> dict[str, float]:
    """Plain numbers, not NumPy's. A NaN, such as the AP of an absent class, is left out."""
    return {
        name: value if type(value) is int else float(value) for name, value in figures.items() if math.isfinite(value)
    }
