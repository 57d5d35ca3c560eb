"""A challenger and the champion, side by side on the same test samples."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from kfvision.release.bootstrap import Paired, paired_bootstrap
from kfvision.tasks.figures import finite_figures
from kfvision.tasks.protocol import Task

FEWEST_OF_A_NEW_CLASS = 3


@dataclass(frozen=True)
class Comparison:
    metric: str
    confidence: float
    samples: int  # of the classes that both know
    paired: Paired | None  # None without samples
    classes: dict[str, dict[str, float]]  # `samples`, `challenger` and `champion`, on those samples
    new_classes: dict[str, float | None]  # None with too few test samples
    lost_classes: list[str]  # the champion knows them, and the challenger does not

    def to_json(self) -> dict[str, Any]:
        record = asdict(self)
        paired = record.pop("paired")
        return record | {
            name: finite_figures(one._asdict()) for name, one in (paired._asdict() if paired else {}).items()
        }


def compare(
    task: Task,
    challenger: pa.Table,
    champion: pa.Table,
    trained_keys: Set[bytes],
    known: tuple[Set[str], Set[str]],
    classes_of: Mapping[bytes, Sequence[str]],
    confidence: float,
) -> Comparison:
    """`known` are the two models' classes. Samples that either trained on would flatter it, and are left out."""
    new_classes = known[0] - known[1]
    fair = (set(challenger["key"].to_pylist()) & set(champion["key"].to_pylist())) - trained_keys
    shared = {key for key in fair if new_classes.isdisjoint(classes_of[key])}
    ours, theirs = (_rows(scores, shared) for scores in (challenger, champion))
    our_classes, their_classes = _by_class(task, ours), _by_class(task, theirs)
    classes = {
        name: {"samples": samples, "challenger": our_classes[name][0], "champion": value}
        for name, (value, samples) in their_classes.items()
        if name in our_classes
    }
    with_new = _by_class(task, _rows(challenger, fair)) if new_classes else {}
    judged = {name: value for name, (value, samples) in with_new.items() if samples >= FEWEST_OF_A_NEW_CLASS}
    return Comparison(
        task.main_metric,
        confidence,
        len(shared),
        paired_bootstrap(task, ours, theirs, confidence) if shared else None,
        classes,
        {name: judged.get(name) for name in sorted(new_classes)},
        sorted(known[1] - known[0]),
    )


def _rows(scores: pa.Table, keys: Set[bytes]) -> pa.Table:
    chosen = scores.filter(pa.array([key in keys for key in scores["key"].to_pylist()], pa.bool_())).sort_by("key")
    return chosen.drop_columns([name for name in ("path", "prediction") if name in chosen.column_names])


def _by_class(task: Task, scores: pa.Table) -> dict[str, tuple[float, int]]:
    """Each one's figure and samples."""
    metric = task.class_metric or task.main_metric
    figures = {name: finite_figures(one) for name, one in (task.class_metrics(scores) if len(scores) else {}).items()}
    return {name: (one[metric], int(one.get("samples", len(scores)))) for name, one in figures.items() if metric in one}
