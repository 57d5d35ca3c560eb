"""Scores a model: on a prepared dataset's test split, or on all of a folder."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kfvision import progress
from kfvision.datasets.manifest import Dataset
from kfvision.datasets.settling import BadLabel, Settler, SourceImage, describe_findings
from kfvision.datasets.source import Found, Source, check_bad_share, list_source, read_file
from kfvision.errors import InputError, printable
from kfvision.images import UnreadableImage, upright_header
from kfvision.release.bundle import Bundle
from kfvision.release.given_boxes import FindBoxes
from kfvision.release.registry import open_model
from kfvision.release.scoring import ToScore, read_scores, score_files, score_test_split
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


def evaluate_folder(
    bundle: Bundle, data: str, reader: Task, boxes: tuple[str, FindBoxes] | None = None
) -> dict[str, Any]:
    """Every labelled file counts, whatever its split, and copies too. `reader` has the settings for the data.

    `boxes` are where other boxes than the labelled ones come from, in words and as a function.
    """
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        source = list_source(data, open_store(scratch).child, reader.medium)
        return _score_source(bundle, source, reader, boxes)


def _score_source(bundle: Bundle, source: Source, reader: Task, boxes: tuple[str, FindBoxes] | None) -> dict[str, Any]:
    found = reader.find_files(source)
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
    settler, refused = Settler(reader.settle_label), dict(found.missing)
    files = _settled(source, found, settler, refused)
    scores = score_files(bundle, files, len(found.files), "Evaluating", boxes[1] if boxes else None)
    scores.unreadable.extend({"path": path, "reason": reason} for path, reason in refused.items())
    total = len(found.files) + len(found.missing)
    check_bad_share(scores.unreadable, total, reader.recipe.data.max_bad, source.store.uri)
    for line in describe_findings(settler.findings):
        progress.note(line)
    return scores.summary(bundle, *boxes[:1] if boxes else ())


def _settled(source: Source, found: Found, settler: Settler, refused: dict[str, str]) -> Iterator[ToScore]:
    for entry, label, *_ in found.files:
        path, content = printable(entry.key), read_file(source.store, entry)
        if isinstance(content, bytes):
            with suppress(UnreadableImage):  # the model will say so
                label = settler.settle(label, SourceImage(*upright_header(content)), path)
        if isinstance(label, BadLabel):
            refused[path] = str(label)
        else:
            yield None, label, path, content
