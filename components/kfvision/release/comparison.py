"""A challenger and a rival, side by side on the same test samples."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.release.bootstrap import Interval, Paired, gate_metric, paired_bootstrap
from kfvision.tasks.figures import finite_figures
from kfvision.tasks.protocol import Task

FEWEST_OF_A_CLASS = 3


class Tested(NamedTuple):
    """What a comparison needs to know of a test sample."""

    classes: Sequence[str]
    group: Hashable  # its own key, if it is in none


class NewClassGain(NamedTuple):
    """The two sides of a new class, for which some old samples are taken."""

    overall: Interval  # the gain on all test samples, those of the new classes too
    among_old: float  # the gain on the old samples that were not taken for a new class


@dataclass(frozen=True)
class Comparison:
    metric: str
    confidence: float
    samples: int  # of the classes that both know
    groups: int  # of those samples
    paired: Paired | None  # None without samples
    classes: dict[str, dict[str, float]]  # `samples`, `groups`, `challenger` and `champion`, on those samples
    new_classes: dict[str, float | None]  # None with too few test samples
    lost_classes: list[str]  # the rival knows them, and the challenger does not
    unconfirmed: int = 0  # left out, since they look like training pictures that are not at hand
    new_class_gain: NewClassGain | None = None

    def to_json(self) -> dict[str, Any]:
        record = asdict(self)
        paired = record.pop("paired")
        del record["new_class_gain"]
        return record | {
            name: finite_figures(one._asdict()) for name, one in (paired._asdict() if paired else {}).items()
        }


def compare(
    task: Task, challenger: pa.Table, rival: pa.Table, known: tuple[Set[str], Set[str]], tests: Mapping[bytes, Tested]
) -> Comparison:
    """On the samples that both tables have. `known` are the two models' classes, and `task` has the gate's keys."""
    new_classes, confidence = known[0] - known[1], task.recipe.gate.confidence
    fair = set(challenger["key"].to_pylist()) & set(rival["key"].to_pylist())
    shared = {key for key in fair if new_classes.isdisjoint(tests[key].classes)}
    ours, theirs = (_rows(scores, shared) for scores in (challenger, rival))
    groups, class_groups = [tests[key].group for key in ours["key"].to_pylist()], _groups_by_class(tests, shared)
    our_classes, their_classes = _by_class(task, ours), _by_class(task, theirs)
    classes = {
        name: {"samples": samples, "groups": class_groups[name], "challenger": our_classes[name][0], "champion": value}
        for name, (value, samples) in their_classes.items()
        if name in our_classes
    }
    with_new = _by_class(task, _rows(challenger, fair)) if new_classes else {}
    judged = {name: value for name, (value, samples) in with_new.items() if samples >= FEWEST_OF_A_CLASS}
    return Comparison(
        gate_metric(task)[0],
        confidence,
        len(shared),
        len(set(groups)),
        paired_bootstrap(task, ours, theirs, confidence, groups) if shared else None,
        classes,
        {name: judged.get(name) for name in sorted(new_classes)},
        sorted(known[1] - known[0]),
        new_class_gain=_new_class_gain(task, _rows(challenger, fair), _rows(rival, fair), new_classes, tests)
        if with_new
        else None,
    )


def _new_class_gain(
    task: Task, ours: pa.Table, theirs: pa.Table, new_classes: Set[str], tests: Mapping[bytes, Tested]
) -> NewClassGain | None:
    """Only where a sample has one class, so that a new class competes with the old ones."""
    pairs, confidence = task.confusions(ours), task.recipe.gate.confidence
    is_old = [new_classes.isdisjoint(pair) for pair in pairs]
    if len(pairs) != len(ours) or not any(is_old):
        return None
    groups = [tests[key].group for key in ours["key"].to_pylist()]
    metric, sign = gate_metric(task)
    our_figure, their_figure = (task.metrics(scores.filter(is_old))[metric] for scores in (ours, theirs))
    return NewClassGain(
        paired_bootstrap(task, ours, theirs, confidence, groups).gain, sign * (our_figure - their_figure)
    )


def _rows(scores: pa.Table, keys: Set[bytes]) -> pa.Table:
    chosen = scores.filter(pa.array([key in keys for key in scores["key"].to_pylist()], pa.bool_())).sort_by("key")
    return chosen.drop_columns([name for name in ("path", "prediction") if name in chosen.column_names])


def _groups_by_class(tests: Mapping[bytes, Tested], keys: Set[bytes]) -> Counter[str]:
    return Counter(name for name, _ in {(name, tests[key].group) for key in keys for name in tests[key].classes})


def _by_class(task: Task, scores: pa.Table) -> dict[str, tuple[float, int]]:
    """Each one's figure and samples."""
    metric = task.class_metric or task.main_metric
    figures = {name: finite_figures(one) for name, one in (task.class_metrics(scores) if len(scores) else {}).items()}
    return {name: (one[metric], int(one.get("samples", len(scores)))) for name, one in figures.items() if metric in one}
