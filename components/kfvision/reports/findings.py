"""What the report's advice measures of a model, beyond its metrics."""

import json
import statistics
from contextlib import suppress
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from kfvision.data.prepared.manifest import Dataset
from kfvision.gate.evidence import Evidence
from kfvision.gate.policy import samples_needed
from kfvision.gate.verdict import Verdict
from kfvision.tasks.protocol import Task

_MOST_JUDGED = 2000  # samples. They are in the order of their hashes, so these are a random part
_LEAST_SURE = 0.5


class Findings(NamedTuple):
    scores_id: str  # of the scores that they are about
    baseline: dict[str, float] | None  # its metrics on the same samples
    groups: int  # among the test samples, where one in no group counts as a group
    suspects: int  # the samples with a confident mistake
    judged: int  # the samples that those are among
    compared: int | None = None  # the samples or groups on which the gate could not decide
    needed: int | None = None  # how many that would take

    @classmethod
    def measure(cls, scores_id: str, evidence: Evidence, dataset: Dataset, verdict: Verdict) -> Self:
        task, scores = evidence.task, evidence.scores.unseen
        groups = len({evidence.tests[key].group for key in scores["key"].to_pylist()})
        some = scores.slice(0, _MOST_JUDGED)
        suspects = _count_suspects(task, some, dataset) if task.makes_claims else 0
        return cls(scores_id, evidence.baseline_metrics(), groups, suspects, len(some), *_undecided(task, verdict))

    @classmethod
    def from_tag(cls, text: str, scores_id: str) -> Self | None:
        with suppress(ValueError, TypeError):
            findings = cls(**json.loads(text))
            return findings if findings.scores_id == scores_id else None
        return None

    def as_tag(self) -> str:
        return json.dumps(self._asdict())


def _count_suspects(task: Task, scores: pa.Table, dataset: Dataset) -> int:
    """A mistake is confident if it outscores half of the right answers.

    A fixed score would not do: wrong labels lower all scores, and the calibrated ones most of all.
    """
    tests = dataset.labels().filter(pc.field("split") == "test")
    labels = dict(zip(tests["key"].to_pylist(), tests["label"].to_pylist(), strict=True))
    rows = zip(scores["key"].to_pylist(), scores["prediction"].to_pylist(), strict=True)
    judged = [task.judge(json.loads(prediction), json.loads(labels[key])) for key, prediction in rows]
    right = [score for claims in judged for score, is_right in claims if is_right]
    if not right:
        return 0
    least = max(_LEAST_SURE, statistics.median(right))
    return sum(any(score >= least and not is_right for score, is_right in claims) for claims in judged)


def _undecided(task: Task, verdict: Verdict) -> tuple[int | None, int | None]:
    comparison, gate = verdict.comparison, task.recipe.gate
    if verdict.promoted or not comparison:
        return None, None
    if comparison["groups"] < gate.min_samples:
        return comparison["groups"], gate.min_samples
    gain = comparison.get("gain", {})
    if gate.policy != "not_worse" and not comparison["new_classes"] and gain.get("low", 1) <= 0 < gain["value"]:
        return comparison["samples"], samples_needed(comparison["samples"], gain["value"], gain["low"])
    return None, None
