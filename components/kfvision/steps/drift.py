"""Compares new files with the reference that a model carries, writes a page, and tells the webhook of a drift."""

import hashlib
import heapq
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kfvision.errors import InputError, printable, saying_how_to_resume
from kfvision.inference.batch import UnlabelledFiles
from kfvision.inference.bundle import REFERENCE, Bundle
from kfvision.inference.decision import Decision
from kfvision.inference.held_out import describe_held_out
from kfvision.inference.leakage import dataset_of
from kfvision.inference.predictions import Seen
from kfvision.inference.reference import MOST_SAMPLES, Sightings
from kfvision.recipe.settings import Overrides
from kfvision.registry.versions import open_model, parse_reference
from kfvision.reports.gallery import Gallery, Table, write_gallery
from kfvision.review.cards import predicted_card
from kfvision.review.drift import DEFAULT_LEVEL, LEAST_LEVEL, Finding, compare, distances
from kfvision.steps import StepResult
from kfvision.storage import Entry, open_store
from kfvision.system import webhook

_LEAST_ALIKE = 24
_STUCK = 10  # so many identical files are no stray copies but a frozen or covered camera, and each counts
_FEW = 50  # samples, on either side


class NoReference(InputError):
    """The model has nothing to compare with. A damaged reference is another error."""


def drift(
    model: str, data: str, workspace_uri: str, overrides: Overrides = (), level: float = DEFAULT_LEVEL, run_id: str = ""
) -> StepResult:
    """`level` is the rate of false alarms. `run_id` is the pipeline engine's."""
    check_level(level)
    with saying_how_to_resume("the same command"), open_model(model, workspace_uri) as bundle:
        described = _bundle_with_reference(bundle, model, workspace_uri)
        reference = Sightings.read(described.store)
        files = UnlabelledFiles(bundle, data, workspace_uri, overrides)
        outcome = files.predict(heapq.nsmallest(MOST_SAMPLES, files.entries, key=_lot))
        if len(files.entries) <= MOST_SAMPLES or len(outcome.errors) > len(outcome.questions):
            files.check_few_are_bad(outcome)  # else chance could take the sample's share over a limit that all meet
        seen = {question.key: one for question, one in sorted(files.answers(outcome), key=lambda pair: pair[0])}
        entries = {question.key: entry for entry, question in sorted(outcome.questions.items(), reverse=True)}

        new, copies = Sightings.of(described, seen), Counter(one.key for one in outcome.questions.values())
        counted = [row for row, key in enumerate(new.keys) for _ in range(copies[key] if copies[key] >= _STUCK else 1)]
        findings = compare(reference, new.take(counted), bundle.trained_keys())
        farthest = heapq.nlargest(_LEAST_ALIKE, zip(distances(reference, new).tolist(), new.keys, strict=True))
        result: dict[str, Any] = {
            "drifted": findings[0].p_value <= level,
            "p_value": findings[0].p_value,
            "level": level,
            "samples": len(counted),
            "files": len(files.entries),
            "failed": len(outcome.errors),
            "reference_samples": len(reference.keys),
            "tests": [one._asdict() for one in findings],
            "least_alike": [{"path": printable(entries[key].key), "distance": round(far, 4)} for far, key in farthest],
        }
        result["text"] = _headline(result, findings[0])
        result["page"] = _write_page(files, model, result, [(entries[key], seen[key], far) for far, key in farthest])
    if result["drifted"]:
        where, facts = printable(files.source.store.uri), {key: result[key] for key in ("p_value", "samples", "page")}
        name = parse_reference(model)[0] if model.startswith("models:") else bundle.task.recipe.name
        text = f"{model} on {where}: {result['text']}"
        webhook.notify("drift", text, model=name, data=where, **facts, run=run_id)
    return StepResult(result["page"], {"drift": result})


def check_level(level: float) -> None:
    if not LEAST_LEVEL <= level <= 0.5:
        raise InputError(f"--level is {level:g}. Give a rate of false alarms from {LEAST_LEVEL} to 0.5, such as 0.01.")


def _bundle_with_reference(bundle: Bundle, model: str, workspace_uri: str) -> Bundle:
    """The bundle that holds the model's reference: this one, or else its training's, which gets one if need be."""
    if bundle.store.exists(REFERENCE):
        return bundle
    if (extra := bundle.task.extra_input) and not extra.is_optional:
        raise NoReference(
            f"{model} needs each file's {extra.name}, which drift lacks. Set is_optional if it can do without."
        )
    if dataset := dataset_of(bundle, open_store(workspace_uri)):
        own = dataset.workspace.training(bundle.lineage["training_id"]).child("bundle")
        if own.exists("bundle.json") and (trained := Bundle(own)).weights_sha256 == bundle.weights_sha256:
            describe_held_out(trained, dataset)
            if own.exists(REFERENCE):
                return trained
    raise NoReference(
        f"{model} has no reference from held-out data, which drift compares with. "
        "Give the --workspace that trained it. If it was imported, train it on your own data first."
    )


def _lot(entry: Entry) -> bytes:
    """A random choice that changes little as files arrive, so that its predictions can be reused."""
    return hashlib.sha256(os.fsencode(entry.key)).digest()


def _headline(result: Mapping[str, Any], strongest: Finding) -> str:
    odds = f"(p = {result['p_value']:.2g}, level {result['level']:g})"
    if result["drifted"]:
        cause = "The model's features differ." if strongest.test == "features" else strongest.detail
        return f"The data has drifted {odds}. {cause}"
    doubt = f" With under {_FEW} samples on one side, even a large change can go unseen." * _are_few(result)
    return f"No drift was found {odds}.{doubt}"


def _are_few(result: Mapping[str, Any]) -> bool:
    return bool(min(result["samples"], result["reference_samples"]) < _FEW)


def _write_page(
    files: UnlabelledFiles, model: str, result: Mapping[str, Any], farthest: Sequence[tuple[Entry, Seen, float]]
) -> str:
    decision, medium = Decision.of(files.bundle), files.bundle.task.medium
    compared = (
        f"{result['samples']:,} of the {result['files']:,} {medium.plural} in {printable(files.source.store.uri)} were "
        f"compared with {result['reference_samples']:,} that were held out when {model} was trained."
    )
    advice = "A drift need not make the model worse. To find out, label some of these files and evaluate it on them."
    rows = [(one["test"], f"{one['p_value']:.2g}", one["detail"]) for one in result["tests"]]
    gallery = Gallery(
        title="Drift",
        headline=result["text"],
        tone="bad" if result["drifted"] else "doubtful" if _are_few(result) else "good",
        paragraphs=[compared, *([advice] if result["drifted"] else [])],
        table=Table(("test", "p", "the largest difference"), rows),
        heading="Least like the model's own data",
        cards=[predicted_card(files, decision, entry, seen, f"distance {far:.2f}") for entry, seen, far in farthest],
    )
    return write_gallery(files.workspace, gallery)
