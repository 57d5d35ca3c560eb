"""Ends prepare: audits the files of a snapshot, and writes the dataset's manifest and its preview."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kfvision.data.labels.validation import describe_findings
from kfvision.data.prepared.audit import Audit, KeptSample, KnownCopies, select_samples
from kfvision.data.prepared.manifest import Dataset, dataset_id, write_dataset
from kfvision.data.prepared.shards import Stored
from kfvision.data.prepared.snapshot import PoolContents, Snapshot
from kfvision.data.source.bad_share import check_bad_share
from kfvision.data.source.files import Label
from kfvision.data.source.splits import SPLITS
from kfvision.errors import InputError, printable
from kfvision.gate.retraining import weigh_changes
from kfvision.reports.preview import write_preview
from kfvision.steps import StepResult
from kfvision.storage.records import Damaged, read_record, write_record
from kfvision.tasks import task_from_record
from kfvision.tasks.protocol import Task
from kfvision.tasks.split_refusals import Selection, check_splits, note_lost_classes
from kfvision.tasks.split_statistics import count_groups, count_negatives, describe_groups, describe_splits
from kfvision.workspace import end_run

log = logging.getLogger(__name__)

_ADVISED_ON = 2000  # samples at most


def commit(snapshot_uri: str) -> StepResult:
    snapshot = Snapshot.open(snapshot_uri)
    if not snapshot.store.exists("dataset.json"):
        try:
            dataset, preview = _commit(snapshot)
        except InputError:
            end_run(snapshot_uri)
            raise
        run = {"retrain": _weigh_changes(snapshot, dataset["id"]), "preview": preview, "prepared_at": time.time()}
        write_record(snapshot.store, "run.json", "snapshot", run)
        write_record(snapshot.store, "dataset.json", "snapshot", dataset)
        snapshot.delete_file_lists()
        log.info("Preview of the samples and their labels: %s", printable(preview))
    summary = snapshot.read_summary()
    retrain = summary.get("retrain")
    used = retrain["earlier_dataset"] if retrain and retrain["skipped"] else summary["dataset"]["id"]
    return StepResult(snapshot.workspace.dataset(used).uri, summary)


def _weigh_changes(snapshot: Snapshot, dataset_id: str) -> dict[str, Any] | None:
    recipe, dataset = task_from_record(snapshot.recipe).recipe, Dataset(snapshot.workspace.dataset(dataset_id))
    try:
        retrain = weigh_changes(recipe, dataset)
    except Damaged:  # the earlier data is gone, so its dataset cannot be made again
        log.warning("What the last training used is damaged, so retrain.min_changed skips nothing this time.")
        return None
    if retrain and retrain["skipped"] and retrain["changed"]:
        log.info("Skipping: {changed:,} samples changed, and retrain.min_changed is {min_changed:,}.".format(**retrain))
    return retrain


def _commit(snapshot: Snapshot) -> tuple[dict[str, Any], str]:
    """Gives the summary, and the preview's URI."""
    task, workspace, parts = task_from_record(snapshot.recipe), snapshot.workspace, range(snapshot.parts)
    decoded = sum(read_record(snapshot.store, f"part-{part}.json", "snapshot")["decoded"] for part in parts)
    files = [file for name in ("unchanged", *(f"read-{part}" for part in parts)) for file in snapshot.read_files(name)]

    held = PoolContents.of(snapshot, files)
    held.check_are_complete(files)
    pixels, originals = held.pixels.find(held.refusals.keys()), held.originals.find(held.copied)
    copies, rule = KnownCopies(snapshot, pixels), snapshot.split_rule
    samples, audit = select_samples(files, pixels, rule, task.merge_labels, task.settle_label, copies.sets_among)
    paths = (file.entry.key for file, *_ in files)
    check_bad_share(audit.quarantined, len(files), paths, task.recipe.data, snapshot.source_uri)
    _report(audit)
    selection = Selection(task, rule, files, samples, audit, printable(snapshot.source_uri))
    check_splits(selection)
    facts = describe_splits(task, samples)
    notes = [*note_lost_classes(selection), *describe_groups(task, samples, rule)]
    notes += task.advise(_some_labels(samples, pixels))
    for note in notes:
        log.warning("%s", note)
    defined = snapshot.facts.get("defined", {})
    facts |= {"id": dataset_id(task.recipe.task, snapshot.form, samples, defined), "task": task.recipe.task}
    facts |= {"defined": defined}
    write_dataset(workspace.dataset(facts["id"]), facts, snapshot.form, samples, pixels, originals)
    summary = {**facts, "processed": decoded, **asdict(audit), **snapshot.facts}
    summary |= {"notes": [*summary["notes"], *notes], "given_splits": [one for one in SPLITS if one in rule.given]}
    summary |= {"groups": count_groups(samples), "negatives": count_negatives(task, samples)}
    return summary, write_preview(snapshot, _with_defined(task, defined), summary, samples, pixels)


def _some_labels(
    samples: Sequence[KeptSample], pixels: Mapping[bytes, Stored | str]
) -> Iterator[tuple[Label, tuple[int, int]]]:
    for sample in samples[:: 1 + len(samples) // _ADVISED_ON]:
        stored = pixels[sample.key]
        assert isinstance(stored, Stored)
        yield sample.label, (stored.sizes.source_height, stored.sizes.source_width)


def _with_defined(task: Task, defined: dict[str, Any]) -> Task:
    """The task as training will have it, with the keys that the labels set, such as the limbs."""
    return type(task)(task.recipe.model_copy(update={"data": task.recipe.data.model_copy(update=defined)}))


def _report(audit: Audit) -> None:
    for line in describe_findings(audit.annotations):
        log.warning("%s", line)
    for file in audit.quarantined[:5]:
        log.warning("Quarantined %s: %s", file["path"], file["reason"])
    if len(audit.quarantined) > 5:
        log.warning("Quarantined %d more; --json lists them.", len(audit.quarantined) - 5)
    left_out = {leak["path"] for leak in audit.leaks}
    for what, pairs in (
        ("Left out copies of val or test samples", [leak for leak in audit.leaks if "group" not in leak]),
        ("Left out files whose group is also in val or test", [leak for leak in audit.leaks if "group" in leak]),
        (
            "Kept, though they are copies of samples with another label",
            [one for one in audit.near_duplicates if not one["same_label"] and one["path"] not in left_out],
        ),
    ):
        if pairs:
            log.warning("%s: %s, such as %s (%s).", what, f"{len(pairs):,}", pairs[0]["path"], pairs[0]["same_as"])
    if audit.conflicts:
        paths = " and ".join(dict.fromkeys(audit.conflicts[0]["paths"][:2]))
        log.warning("Left out pictures that have different labels: %d, such as %s.", len(audit.conflicts), paths)
