"""Renders the report: one HTML file that loads nothing from elsewhere."""

import base64
import heapq
import io
import json
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.gate.policy import HEADLINES
from kfvision.reports.rendering import template
from kfvision.storage.records import read_record
from kfvision.tasks.protocol import Task, is_telling
from kfvision.training.metrics import Point

_MOST_POINTS, _MOST_CURVES = 300, 6
_SHOWN_CLASSES = 20
_THUMBNAILS, _THUMBNAIL_SIDE = 12, 512


class Thumbnail(NamedTuple):
    path: str
    classes: str
    caption: str
    jpeg_base64: str


def render_report(
    summary: Mapping[str, Any],
    pictures: Sequence[Thumbnail],
    curves: Sequence[Point],
    confusions: list[tuple[str, str]],
    times: Mapping[str, float],
) -> str:
    """`summary` has the parts of `kfvision run --json`."""
    classes = len(summary["dataset"]["classes"])
    return template("report.html.j2").render(
        summary,
        metrics={name: value for name, value in summary["metrics"].items() if is_telling(name, classes)},
        headline=HEADLINES[summary["gate"]["outcome"]],
        classes=_weakest_first(summary["per_class"], (summary["gate"]["comparison"] or {}).get("classes", {})),
        pictures=pictures,
        curves=_drawn_curves(curves, classes),
        matrix=confusion_matrix(confusions) if confusions else None,
        times=times,
    )


def worst_samples(task: Task, scores: pa.Table, dataset: Dataset) -> list[Thumbnail]:
    """The test samples that scored worst, as the task draws them. A faultless one is not shown."""
    qualities = ((merit, row) for row, merit in enumerate(task.sample_quality(scores)))
    rows = [row for merit, row in heapq.nsmallest(_THUMBNAILS, qualities) if merit != 1]
    worst = scores.select(["key", "path", "prediction"]).take(pa.array(rows, pa.int64())).to_pylist()
    originals = {original.key: original for original in dataset.test_originals({row["key"] for row in worst})}
    pictures = []
    for row in worst:
        original, prediction, file = originals[row["key"]], json.loads(row["prediction"]), io.BytesIO()
        image = task.picture(original.content, prediction, original.label)
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(file, "JPEG", quality=85)
        classes = ", ".join(sorted(set(task.classes_in(original.label))))
        pictures.append(
            Thumbnail(row["path"], classes, task.describe(prediction), base64.b64encode(file.getvalue()).decode())
        )
    return pictures


def where_time_went(
    snapshot: Snapshot | None,
    training: Mapping[str, Any],
    batch_size: int,
    curves: Sequence[Point],
    later_steps: Mapping[str, float],
) -> dict[str, float]:
    """In seconds. A result that was reused counts with the time that it took to make."""
    stepping = training["steps"] * batch_size / max(training["samples_per_second"], 0.05)
    waiting = stepping * fmean([one["data_wait_share"] for one in curves if "data_wait_share" in one] or [0])
    probing = {"Features and probe": probe["seconds"]} if (probe := training.get("probe")) else {}
    times = {**probing, "Training steps": stepping - waiting, "Waiting for data in them": waiting, **later_steps}
    if snapshot is None:
        return times
    prepared_at = read_record(snapshot.store, "run.json", "snapshot")["prepared_at"]
    rest = max(0, time.time() - prepared_at - sum(times.values()))
    preparing = max(0, prepared_at - snapshot.started_at)
    return {"Listing and preparing": preparing, **times, "Queueing, starting, validating, saving": rest}


def confusion_matrix(pairs: list[tuple[str, str]]) -> tuple[list[str], list[list[int]]]:
    """Rows are true classes. Of many classes, those with the most errors are shown and the rest are joined."""
    errors = Counter(name for pair in pairs if pair[0] != pair[1] for name in pair)
    names = sorted({name for pair in pairs for name in pair})
    shown = sorted(sorted(names, key=lambda name: -errors[name])[:_SHOWN_CLASSES])
    places = {name: place for place, name in enumerate(shown)}
    counts = Counter((places.get(true, len(shown)), places.get(guess, len(shown))) for true, guess in pairs)
    labels = [*shown, "(all others)"] if len(names) > len(shown) else shown
    return labels, [[counts[row, column] for column in range(len(labels))] for row in range(len(labels))]


class _Curve(NamedTuple):
    name: str
    points: str  # of an SVG line, in a box of 100 by 100
    low: float
    high: float
    last_step: int


def _drawn_curves(points: Sequence[Point], classes: int) -> list[_Curve]:
    logged = dict.fromkeys(name for point in points for name in point if name.startswith("val_"))
    names = [name for name in logged if "samples" not in name and is_telling(name, classes)]
    curves = (_curve(name, points) for name in ["loss", *names][:_MOST_CURVES])
    return [curve for curve in curves if curve]


def _curve(name: str, points: Sequence[Point]) -> _Curve | None:
    series = [(point["step"], point[name]) for point in points if name in point]
    if len(series) < 2:
        return None
    width = math.ceil(len(series) / _MOST_POINTS)
    runs = (series[at : at + width] for at in range(0, len(series), width))
    means = [(run[-1][0], fmean(value for _, value in run)) for run in runs]
    low, high, last = min(value for _, value in means), max(value for _, value in means), series[-1][0]
    line = (f"{100 * step / last:.1f},{100 * (high - value) / (high - low or 1):.1f}" for step, value in means)
    return _Curve(name, " ".join(line), low, high, int(last))


def _weakest_first(
    per_class: Mapping[str, Mapping[str, float]], compared: Mapping[str, Mapping[str, float]]
) -> list[tuple[str, Mapping[str, float], float | None]]:
    """Each class's name, figures and gain on the champion. The largest losses lead, and then the lowest figures."""
    gains = {name: one["challenger"] - one["champion"] for name, one in compared.items()}

    def weakness(name: str) -> tuple[float, float]:
        shares = [value for value in per_class[name].values() if isinstance(value, float)]
        return min(gains.get(name, 0), 0), min(shares, default=0)

    return [(name, per_class[name], gains.get(name)) for name in sorted(per_class, key=weakness)]
