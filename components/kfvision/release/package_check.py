"""Fetches a version that has just been stored, loads it as a server does, and compares it with what was evaluated."""

import json
import math
import sys
from typing import Any

from kfvision.datasets.manifest import Dataset
from kfvision.errors import KfvisionError, without_secrets
from kfvision.release.registry import Registry, Version
from kfvision.release.scoring import Scores
from kfvision.tasks.protocol import Task

_SAMPLES = 8
_TOLERANCE = 2e-3  # evaluation may have run on another kind of device


def check_package(task: Task, registry: Registry, version: Version, dataset: Dataset, scores: Scores) -> None:
    import pandas as pd
    from mlflow.pyfunc import load_model

    rows = scores.table.slice(0, _SAMPLES).to_pydict()
    expected = dict(zip(rows["key"], map(json.loads, rows["prediction"]), strict=True))
    originals, search_path = list(dataset.test_originals(expected)), list(sys.path)
    label = f"Version {version.number} of '{registry.name}'"
    remedy = "It was not promoted. Check MLflow's artifact store, delete that version, and run again."
    try:
        with registry.download(version) as path:
            request = pd.DataFrame({task.medium.noun: [original.content for original in originals]})
            if task.takes_boxes:
                request["boxes"] = [json.dumps(task.boxes_of(original.label)) for original in originals]
            served: Any = load_model(path, suppress_warnings=True).predict(request)
    except Exception as error:  # MLflow passes on those of each artifact store
        cause = without_secrets(str(error))[:300]
        raise KfvisionError(f"{label} does not load from MLflow: {cause}\n{remedy}") from None
    finally:
        sys.path[:] = search_path
    pairs = [(one, expected[original.key]) for one, original in zip(served, originals, strict=True)]
    verdicts = [task.agree(*pair) for pair in pairs]
    by_numbers = [pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict is None]
    changed = verdicts.count(False) + sum(_names(ours) != _names(theirs) for ours, theirs in by_numbers)
    if not all(_are_close(*pair) for pair in by_numbers) or changed > (len(pairs) > 1):
        raise KfvisionError(f"{label} does not predict what was evaluated. {remedy}")


def _are_close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_are_close(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_are_close, ours, theirs))
    return not isinstance(theirs, float) or math.isclose(ours, theirs, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _names(prediction: dict[str, Any]) -> list[str]:
    """A near tie may swap them in one sample."""
    return [value for value in prediction.values() if isinstance(value, str)]
