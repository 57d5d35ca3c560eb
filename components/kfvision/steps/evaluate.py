"""Scores a model: on a prepared dataset's test split, or on all of a folder."""

import tempfile
from typing import Any

from kfvision import progress
from kfvision.datasets.manifest import Dataset
from kfvision.datasets.source import Found, Source, check_bad_share, list_source, read_file
from kfvision.errors import InputError, printable
from kfvision.release.bundle import Bundle
from kfvision.release.registry import open_model
from kfvision.release.scoring import read_scores, score_files, score_test_split
from kfvision.steps import StepResult
from kfvision.storage import open_store
from kfvision.tasks.protocol import Task


def evaluate(model: str, dataset_uri: str) -> StepResult:
    dataset = Dataset.open(dataset_uri)
    with open_model(model, dataset.workspace.store.uri) as bundle:
        store = score_test_split(bundle, dataset, "Evaluating")
    scores = read_scores(store)
    for file in scores.unreadable[:5]:
        progress.note(f"Not scored: {file['path']}: {file['reason']}")
    return StepResult(store.uri, scores.summary(bundle))


def evaluate_folder(bundle: Bundle, data: str, reader: Task) -> dict[str, Any]:
    """Every labelled file counts, whatever its split, and copies too. `reader` has the settings for the data."""
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        source = list_source(data, open_store(scratch).child)
        return _score_source(bundle, source, reader.find_files(source), reader.recipe.data.max_bad)


def _score_source(bundle: Bundle, source: Source, found: Found, max_bad: float) -> dict[str, Any]:
    present = {name for file in found.files for name in bundle.task.classes_in(file.label)}
    unknown = sorted(present.difference(bundle.classes))
    if present and len(unknown) == len(present):
        raise InputError(
            f"The model knows none of the classes in {printable(source.store.uri)} ({', '.join(unknown[:5])}). "
            f"Name them as the model does ({', '.join(bundle.classes[:5])})."
        )
    if unknown:
        found.notes.append(
            f"The model does not know these classes, so they count as misses: {', '.join(unknown[:10])}."
        )
    for note in found.notes:
        progress.note(note)
    files = ((None, label, printable(entry.key), read_file(source.store, entry)) for entry, label, *_ in found.files)
    scores = score_files(bundle, files, len(found.files), "Evaluating")
    scores.unreadable.extend({"path": path, "reason": reason} for path, reason in found.missing.items())
    check_bad_share(scores.unreadable, len(found.files) + len(found.missing), max_bad, source.store.uri)
    return scores.summary(bundle)
