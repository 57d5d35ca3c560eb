"""Fetches a version that has just been stored, loads it as a server does, and compares it with what was evaluated."""

import base64
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from kfvision.datasets.manifest import Dataset
from kfvision.errors import KfvisionError, without_secrets
from kfvision.release import package_probe
from kfvision.release.registry import Registry, Version
from kfvision.release.scoring import Scores
from kfvision.tasks.protocol import Task

FAILED_CHECK = "failed_check"  # a tag, which keeps `promote` from making that version the champion

_SAMPLES = 8
_TOLERANCE = 2e-3  # evaluation may have run on another kind of device
_PATIENCE_S = 1800


def check_package(task: Task, registry: Registry, version: Version, dataset: Dataset, scores: Scores) -> None:
    if fault := _fault_of(task, registry, version, dataset, scores):
        registry.tag(version, {FAILED_CHECK: fault})
        raise KfvisionError(
            f"Version {version.number} of '{registry.name}' {fault}\n"
            "It was not promoted. Check MLflow's artifact store, delete that version, and run again."
        )
    registry.untag(version, FAILED_CHECK)


def _fault_of(task: Task, registry: Registry, version: Version, dataset: Dataset, scores: Scores) -> str | None:
    rows = scores.table.slice(0, _SAMPLES).to_pydict()
    expected = dict(zip(rows["key"], map(json.loads, rows["prediction"]), strict=True))
    originals = list(dataset.test_originals(expected))
    request = {task.medium.noun: [base64.b64encode(original.content).decode() for original in originals]}
    if task.takes_boxes:
        request["boxes"] = [json.dumps(task.boxes_of(original.label)) for original in originals]
    with registry.download(version) as model:
        request_file, answer_file = (Path(model).with_name(name) for name in ("request.json", "answer.json"))
        request_file.write_text(json.dumps(request), "utf-8")
        if cause := run_probe(model, str(request_file), str(answer_file)):
            return f"does not load from MLflow: {without_secrets(cause)[:300]}"
        served = json.loads(answer_file.read_bytes())
    pairs = [(one, expected[original.key]) for one, original in zip(served, originals, strict=True)]
    verdicts = [task.agree(*pair) for pair in pairs]
    by_numbers = [pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict is None]
    changed = verdicts.count(False) + sum(_names(ours) != _names(theirs) for ours, theirs in by_numbers)
    if not all(_are_close(*pair) for pair in by_numbers) or changed > (len(pairs) > 1):
        return "does not predict what was evaluated."
    return None


def run_probe(model: str, request_file: str, answer_file: str) -> str | None:
    """Gives the cause if it fails. It runs in another folder, so that a user's code must be in the package too."""
    command = [sys.executable, "-P", package_probe.__file__, model, request_file, answer_file]
    try:
        done = subprocess.run(command, cwd=Path(model).parent, capture_output=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {_PATIENCE_S} s"
    last_lines = done.stderr.decode(errors="backslashreplace").strip().splitlines()[-1:]
    return f"{''.join(last_lines)} (exit status {done.returncode})" if done.returncode else None


def _are_close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_are_close(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_are_close, ours, theirs))
    return not isinstance(theirs, float) or math.isclose(ours, theirs, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _names(prediction: dict[str, Any]) -> list[str]:
    """A near tie may swap them in one sample."""
    return [value for value in prediction.values() if isinstance(value, str)]
