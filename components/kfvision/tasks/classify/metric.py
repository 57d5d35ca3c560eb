"""Top-1, top-5 and per-class figures, from one row of scores for each sample."""

from collections import Counter
from typing import Any

import pyarrow as pa

from kfvision.tasks.protocol import Prediction


def score(prediction: Prediction, label: str) -> dict[str, Any]:
    """Classes are matched by name, so a class that the model does not know counts as a miss."""
    return {
        "label": label,
        "predicted": prediction["label"],
        "score": prediction["score"],
        "top1": prediction["label"] == label,
        "top5": any(guess["label"] == label for guess in prediction["top5"]),
    }


def metrics(scores: pa.Table) -> dict[str, float]:
    return {name: float(scores[name].to_numpy().mean()) for name in ("top1", "top5")}


def merits(scores: pa.Table) -> list[float]:
    """The surer a mistake, the worse."""
    rows = zip(scores["top1"].to_pylist(), scores["score"].to_pylist(), strict=True)
    return [1 if is_right else -score for is_right, score in rows]


def confusions(scores: pa.Table) -> list[tuple[str, str]]:
    return list(zip(scores["label"].to_pylist(), scores["predicted"].to_pylist(), strict=True))


def class_metrics(scores: pa.Table) -> dict[str, dict[str, float]]:
    labels, guesses = scores["label"].to_pylist(), scores["predicted"].to_pylist()
    present, guessed = Counter(labels), Counter(guesses)
    hits = Counter(label for label, guess in zip(labels, guesses, strict=True) if label == guess)
    return {
        name: {
            "samples": present[name],
            "precision": hits[name] / guessed[name] if guessed[name] else 0.0,
            "recall": hits[name] / present[name],
            "f1": 2 * hits[name] / (present[name] + guessed[name]),
        }
        for name in sorted(present)
    }
