"""What the gate measures: a candidate beside a rival on the same test samples, and how their data differs."""

import json
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kfvision.data.duplicates.pictures import stored_pictures
from kfvision.data.duplicates.search import find_copies
from kfvision.data.prepared.manifest import Dataset
from kfvision.gate.bootstrap import Interval, Paired, gate_metric, paired_bootstrap
from kfvision.identity import content_id
from kfvision.inference.bundle import WEIGHTS, Bundle
from kfvision.inference.leakage import pictures_of, read_samples, samples_of
from kfvision.inference.scoring import figures_of, read_scores, score_test_split
from kfvision.recipe.schema import GateSection
from kfvision.registry.versions import Registry, Version
from kfvision.storage import Store, open_store
from kfvision.tasks.protocol import Task, finite_figures

FEWEST_OF_A_CLASS = 3
FEWEST_TO_FIT = 20  # among fewer test samples the commonest answer is chance, so a baseline must not know it

_BASELINE_SAMPLES = 5000
_WARM_CALLS, _TIMED_CALLS = 3, 15


@dataclass(frozen=True)
class Candidate:
    name: str
    gate: GateSection
    bundle_uri: str
    dataset_uri: str
    scores_uri: str
    precision: float | None = None  # decide.precision, which the gate only hands on

    @property
    def settings_id(self) -> str:
        return content_id(self.gate.model_dump(mode="json", exclude_defaults=True))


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
        del record["paired"], record["new_class_gain"]
        if self.paired:
            record |= {name: finite_figures(one._asdict()) for name, one in self.paired._asdict().items()}
        return record


class ChangeCounts(NamedTuple):
    added: int = 0
    removed: int = 0
    relabelled: int = 0
    moved: int = 0  # to another split
    shared_tests: int = 0  # in today's test split, and anywhere in the earlier dataset
    relabelled_tests: int = 0


@dataclass
class ClassChanges:
    before: Counter[str] = field(default_factory=Counter)  # by split
    now: Counter[str] = field(default_factory=Counter)
    shared: int = 0  # the samples that had this class, and are still there
    relabelled: int = 0  # those of them that no longer have it
    gone: int = 0  # the samples that had this class, and are not found


class DataChanges(NamedTuple):
    """What has changed in the data since an earlier version's, as a whole and class by class."""

    counts: ChangeCounts
    shared: int  # in any split
    classes: dict[str, ClassChanges]
    had_data: bool = True  # an imported version had none, so no label can have changed


class _Sample(NamedTuple):
    label: bytes
    classes: tuple[str, ...]
    split: str


class Evidence:
    """The measurements of one candidate. Each is taken only when it is asked for."""

    def __init__(self, candidate: Candidate) -> None:
        self.bundle = Bundle(open_store(candidate.bundle_uri))
        self._dataset = Dataset.open(candidate.dataset_uri)
        self.scores = read_scores(open_store(candidate.scores_uri))
        # The bundle's recipe has the gate's keys of the day when it was trained.
        self.task = type(self.bundle.task)(self.bundle.task.recipe.model_copy(update={"gate": candidate.gate}))

    @cached_property
    def metrics(self) -> Mapping[str, float]:
        return dict(self.scores.summary(self.bundle)["metrics"])

    @cached_property
    def tests(self) -> dict[bytes, Tested]:
        return tests_of(self.task, self._dataset)

    def size_mib(self) -> float:
        return self.bundle.store.entry(WEIGHTS).size / 2**20

    def latency_ms(self) -> float:
        """The median time to predict on one file."""
        from kfvision.inference.predictor import Predictor

        files = [original.content for original in self._dataset.first_test_originals(_TIMED_CALLS)]
        seconds = []
        with Predictor(self.bundle) as predictor:
            for content in [files[0]] * _WARM_CALLS + files:
                started = time.perf_counter()
                list(predictor.predict([content]))
                seconds.append(time.perf_counter() - started)
        return 1000 * statistics.median(seconds[_WARM_CALLS:])

    def against_baseline(self, fitted_on: str) -> Comparison | None:
        """The baseline never looks at a picture, and is fitted to the labels of that split. A task may have none."""
        baseline, classes = _baseline_scores(self.task, self._dataset, fitted_on), set(self.bundle.classes)
        if baseline is None:
            return None
        return compare(self.task, self.scores.unseen, baseline, (classes, classes), self.tests)

    def baseline_metrics(self) -> dict[str, float] | None:
        """On the samples that `metrics` has, of the last baseline that a first model must beat."""
        fitted_on = "test" if self._dataset.split_sizes["test"] >= FEWEST_TO_FIT else "train"
        baseline = _baseline_scores(self.task, self._dataset, fitted_on)
        if baseline is None:
            return None
        return figures_of(self.task, rows_of(baseline, set(self.scores.unseen["key"].to_pylist())))["metrics"] or None

    def against_version(self, registry: Registry, version: Version) -> tuple[Comparison, DataChanges | None]:
        with registry.bundle(version) as rival:
            theirs = read_scores(score_version(version, rival, self._dataset))
            changes = changes_since(rival, self._dataset)
        known = set(self.bundle.classes), set(rival.classes)
        comparison = compare(self.task, self.scores.unseen, theirs.unseen, known, self.tests)
        unconfirmed = self.scores.leaked.unconfirmed | theirs.leaked.unconfirmed
        return replace(comparison, unconfirmed=len(unconfirmed)), changes


def score_version(version: Version, bundle: Bundle, dataset: Dataset) -> Store:
    return score_test_split(bundle, dataset, f"Scoring version {version.number}")


def tests_of(task: Task, dataset: Dataset) -> dict[bytes, Tested]:
    rows = dataset.labels().filter(pc.field("split") == "test").to_pylist()
    return {row["key"]: Tested(task.classes_in(json.loads(row["label"])), row["group"] or row["key"]) for row in rows}


def compare(
    task: Task, challenger: pa.Table, rival: pa.Table, known: tuple[Set[str], Set[str]], tests: Mapping[bytes, Tested]
) -> Comparison:
    """On the samples that both tables have. `known` are the two models' classes, and `task` has the gate's keys."""
    our_known, their_known = known
    new_classes, confidence = our_known - their_known, task.recipe.gate.confidence
    fair = set(challenger["key"].to_pylist()) & set(rival["key"].to_pylist())
    shared = {key for key in fair if new_classes.isdisjoint(tests[key].classes)}
    ours, theirs = (rows_of(scores, shared) for scores in (challenger, rival))
    groups = [tests[key].group for key in ours["key"].to_pylist()]
    class_groups = _groups_by_class(tests, shared)
    our_classes, their_classes = _by_class(task, ours), _by_class(task, theirs)
    classes = {
        name: {"samples": samples, "groups": class_groups[name], "challenger": our_classes[name][0], "champion": value}
        for name, (value, samples) in their_classes.items()
        if name in our_classes
    }
    with_new = _by_class(task, rows_of(challenger, fair)) if new_classes else {}
    judged = {name: value for name, (value, samples) in with_new.items() if samples >= FEWEST_OF_A_CLASS}
    new_class_gain = None
    if with_new:
        new_class_gain = _new_class_gain(task, rows_of(challenger, fair), rows_of(rival, fair), new_classes, tests)
    return Comparison(
        gate_metric(task)[0],
        confidence,
        len(shared),
        len(set(groups)),
        paired_bootstrap(task, ours, theirs, confidence, groups) if shared else None,
        classes,
        {name: judged.get(name) for name in sorted(new_classes)},
        sorted(their_known - our_known),
        new_class_gain=new_class_gain,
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


def rows_of(scores: pa.Table, keys: Set[bytes]) -> pa.Table:
    chosen = scores.filter(pa.array([key in keys for key in scores["key"].to_pylist()], pa.bool_())).sort_by("key")
    return chosen.drop_columns([name for name in ("path", "prediction", "label_json") if name in chosen.column_names])


def _groups_by_class(tests: Mapping[bytes, Tested], keys: Set[bytes]) -> Counter[str]:
    return Counter(name for name, _ in {(name, tests[key].group) for key in keys for name in tests[key].classes})


def _by_class(task: Task, scores: pa.Table) -> dict[str, tuple[float, int]]:
    """Each one's figure and samples."""
    if not len(scores):
        return {}
    metric = task.class_metric or task.main_metric
    figures = {name: finite_figures(one) for name, one in task.class_metrics(scores).items()}
    return {name: (one[metric], int(one.get("samples", len(scores)))) for name, one in figures.items() if metric in one}


def _baseline_scores(task: Task, dataset: Dataset, fitted_on: str) -> pa.Table | None:
    known, split = dataset.splits(fitted_on, "test")
    some = known.rows(range(min(len(known), _BASELINE_SAMPLES)))  # in the order of their hashes, so a random part
    predict = task.baseline([row.sample for row in some])
    if predict is None:
        return None
    rows = []
    for key, (_, sample, _) in zip(split.keys, split.rows(range(len(split))), strict=True):
        prediction = predict(sample._replace(label=None, extra=task.extra_of(sample.label)))
        rows.append(task.score(prediction, sample.label) | {"key": key.tobytes()})
    return pa.Table.from_pylist(rows)


def changes_since(earlier: Bundle, dataset: Dataset) -> DataChanges | None:
    """None if the earlier labels are not to be had. A file that was saved again is the sample that it was."""
    if "imported" in earlier.lineage:
        return DataChanges(ChangeCounts(), 0, {}, had_data=False)
    kept = read_samples(earlier, dataset)
    if kept is None:
        return None

    def copies_among(new: Set[bytes], gone: Set[bytes]) -> Mapping[bytes, list[bytes]]:
        newcomers = stored_pictures(dataset.workspace, new, dataset.form.id)
        return find_copies(newcomers, pictures_of(earlier, gone, dataset.workspace)).confirmed

    return changes_between(kept, samples_of(earlier.task, dataset), copies_among)


def changes_between(
    earlier: pa.Table,
    later: pa.Table,
    copies_among: Callable[[Set[bytes], Set[bytes]], Mapping[bytes, list[bytes]]] | None = None,
) -> DataChanges:
    """Of two tables of samples. `copies_among` gives, for each new key, the gone ones that it is a copy of."""
    before, now = _samples_by_key(earlier), _samples_by_key(later)
    earlier_key = {key: key for key in now.keys() & before.keys()}
    gone, new = before.keys() - now.keys(), now.keys() - before.keys()
    if gone and new and copies_among:
        earlier_key |= {key: _most_alike(now[key], twins, before) for key, twins in copies_among(new, gone).items()}

    classes: dict[str, ClassChanges] = defaultdict(ClassChanges)
    for row in before.values():
        for name in row.classes:
            classes[name].before[row.split] += 1
    for row in now.values():
        for name in row.classes:
            classes[name].now[row.split] += 1

    tally: Counter[str] = Counter()
    for key, old_key in earlier_key.items():
        was, row = before[old_key], now[key]
        # A copy may be of another size, which changes the positions in its label.
        is_relabelled = was.label != row.label if key == old_key else was.classes != row.classes
        tally["relabelled"] += is_relabelled
        tally["moved"] += not is_relabelled and was.split != row.split
        tally["shared_tests"] += row.split == "test"
        tally["relabelled_tests"] += row.split == "test" and is_relabelled
        for name in set(was.classes):
            classes[name].shared += 1
            classes[name].relabelled += name not in row.classes
    removed = before.keys() - earlier_key.values()
    for key in removed:
        for name in set(before[key].classes):
            classes[name].gone += 1
    counts = ChangeCounts(added=len(now) - len(earlier_key), removed=len(removed), **tally)
    return DataChanges(counts, len(earlier_key), dict(sorted(classes.items())))


def _most_alike(row: _Sample, twins: list[bytes], before: dict[bytes, _Sample]) -> bytes:
    return min(twins, key=lambda twin: (before[twin].classes != row.classes, twin))


def _samples_by_key(samples: pa.Table) -> dict[bytes, _Sample]:
    names = lru_cache(maxsize=2**16)(lambda text: tuple(json.loads(text)))
    columns = (samples[name].to_pylist() for name in ("key", "label", "classes", "split"))
    return {key: _Sample(label, names(classes), split) for key, label, classes, split in zip(*columns, strict=True)}
