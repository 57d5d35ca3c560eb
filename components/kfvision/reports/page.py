"""Renders the report: one HTML file that loads nothing from elsewhere."""

import base64
import heapq
import io
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.gate.bootstrap import gate_metric
from kfvision.gate.policy import HEADLINES
from kfvision.gate.side_by_side import describe_setting
from kfvision.inference.decision import Calibration
from kfvision.reports.actions import class_figure, weakest_first
from kfvision.reports.charts import precision_charts, training_charts
from kfvision.reports.rendering import template
from kfvision.storage.records import read_record
from kfvision.tasks.protocol import Task, is_telling
from kfvision.training.metrics import Point

_LEADING = 4  # figures
_SHOWN_CLASSES = 20
_THUMBNAILS, _THUMBNAIL_SIDE = 12, 512


class Thumbnail(NamedTuple):
    path: str
    classes: str
    caption: str
    jpeg_base64: str


class _Figure(NamedTuple):
    name: str
    value: float
    baseline: float | None


def render_report(
    summary: Mapping[str, Any],
    task: Task,
    pictures: Sequence[Thumbnail],
    curves: Sequence[Point],
    confusions: list[tuple[str, str]],
    times: Mapping[str, float],
    calibration: Calibration | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
) -> str:
    """`summary` has the parts of `kfvision run --json`, and `settings` those that differ from the champion's."""
    per_class, decision = summary["per_class"], summary["decision"] or {}
    leading, others = _figures(task, summary)
    marks = decision.get("threshold"), decision.get("precision")
    return template("report.html.j2").render(
        summary,
        headline=HEADLINES[summary["gate"]["outcome"]],
        leading_figures=leading,
        other_figures=others,
        settings=settings and [(key, *map(describe_setting, one.values())) for key, one in settings.items()],
        class_figure=class_figure(task),
        classes=[(name, per_class[name]) for name in weakest_first(task, per_class)],
        gains=_gains(task, summary),
        pictures=pictures,
        curves=training_charts(curves, len(summary["dataset"]["classes"]), summary["training"]["selected"]["step"]),
        calibration=calibration,
        precision_charts=precision_charts(calibration, *marks) if calibration else [],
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


def _figures(task: Task, summary: Mapping[str, Any]) -> tuple[list[_Figure], list[_Figure]]:
    """Those that lead the page, and the others. The macro figures lead, since they show a weak small class."""
    classes, baseline, of_classes = len(summary["dataset"]["classes"]), summary["baseline"] or {}, class_figure(task)
    metrics = {name: value for name, value in summary["metrics"].items() if is_telling(name, classes)}
    values = [one[of_classes] for one in summary["per_class"].values() if of_classes in one]
    is_averaged = task.class_metric in metrics or any(name.startswith("macro_") for name in metrics)
    if values and not is_averaged:  # a task of the user's own
        metrics[f"macro_{of_classes}"] = fmean(values)
    macro = [name for name in metrics if name.startswith("macro_")]
    order = [
        name for name in dict.fromkeys([gate_metric(task)[0], task.main_metric, *macro, *metrics]) if name in metrics
    ]
    figures = [_Figure(name, metrics[name], baseline.get(name)) for name in order]
    return figures[:_LEADING], figures[_LEADING:]


def _gains(task: Task, summary: Mapping[str, Any]) -> dict[str, float]:
    """Of each class on the champion, the largest loss first. Above 0 is better."""
    compared = (summary["gate"]["comparison"] or {}).get("classes", {})
    sign = -1 if class_figure(task) in task.lower_is_better else 1
    gains = {name: sign * (one["challenger"] - one["champion"]) or 0.0 for name, one in compared.items()}
    return dict(sorted(gains.items(), key=lambda item: item[1]))
