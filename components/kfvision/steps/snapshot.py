"""Checks the recipe, lists the data, and works out what prepare has to do."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from kfvision.data.prepared.snapshot import PoolContents, Snapshot, SnapshotFile
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.archives import Archive
from kfvision.data.source.bad_share import check_missing_share
from kfvision.data.source.examples import EXAMPLES
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.data.source.index import SourceIndex
from kfvision.data.source.splits import SplitRule
from kfvision.errors import BucketGone, InputError, SourceChanged, Unavailable, printable
from kfvision.identity import content_id
from kfvision.launch.spec import check_early
from kfvision.launch.trials import try_before_decoding
from kfvision.registry.artifacts import check_artifacts
from kfvision.registry.client import check_has_somewhere_to_track
from kfvision.storage import Entry, Store, open_store
from kfvision.system.machine import has_dali
from kfvision.tasks.protocol import Task
from kfvision.tasks.reading import read_labels
from kfvision.workspace import Workspace, end_run

log = logging.getLogger(__name__)

FILES_PER_PART = 20_000  # a pod takes longer to start than fewer files take to prepare

_PAUSES_S = (1, 5)
T = TypeVar("T")


class SnapshotResult(NamedTuple):
    uri: str
    recipe_uri: str  # the recipe with nothing left to extend or override
    parts: list[str]  # it may be empty when the workspace holds everything


def snapshot(
    task: Task,
    data: str,
    workspace_uri: str,
    max_parts: int = 1,
    for_training: bool = True,
    files_per_part: int = FILES_PER_PART,
    min_parts: int = 0,
) -> SnapshotResult:
    form = _stored_form(task)
    if for_training:
        check_has_somewhere_to_track(Workspace(open_store(workspace_uri)))
    data = data or _write_example(task, workspace_uri)
    store = Snapshot.new_store(Workspace(open_store(workspace_uri)))
    workspace: Workspace | None = None

    def claimed() -> Workspace:
        """The workspace is made as late as can be, so that wrong data leaves none behind."""
        nonlocal workspace
        if workspace is None:
            workspace = Workspace.create(workspace_uri)
            workspace.claim(store)
        return workspace

    def look() -> tuple[Snapshot, Found, list[SnapshotFile], list[SnapshotFile]]:
        source, found = _find_files(task, data, lambda archive_id: claimed().source(archive_id))
        claimed()
        if for_training:
            check_early(task, claimed())
        taken = _describe(task, form, store, source, found)
        unchanged, pending = _sort_out(taken, source, found)
        if pending and for_training:
            try_before_decoding(task, claimed(), found, taken.split_rule)
        if pending:
            source.check_is_unchanged(found)
        return taken, found, unchanged, pending

    try:
        taken, found, unchanged, pending = _until_steady(look)
        if for_training:
            _check_models_can_be_stored(claimed(), task.recipe.name)
    except BaseException:
        if workspace:
            end_run(store.uri)
        raise
    parts = max(min_parts, min(max(1, max_parts), math.ceil(len(pending) / files_per_part)))
    taken.write_files("unchanged", unchanged)
    for part in range(parts):
        taken.write_files(f"pending-{part}", pending[len(pending) * part // parts : len(pending) * (part + 1) // parts])
    taken = replace(taken, parts=parts, data_uri=open_store(data).uri)
    taken.save()

    changed = f"{len(pending):,} new or changed" if pending else "none changed, so there is nothing to decode"
    log.info(f"Found {len(found.files):,} {task.medium.plural} in {found.layout}: {changed}.")
    for note in found.notes:
        log.warning("%s", note)
    return SnapshotResult(taken.store.uri, _store_recipe(task, claimed()), taken.part_uris())


def _until_steady(look: Callable[[], T]) -> T:
    for pause_s in _PAUSES_S:
        with suppress(SourceChanged):
            return look()
        log.info("The data changed while it was listed. Listing it again.")
        time.sleep(pause_s)
    return look()


def _check_models_can_be_stored(workspace: Workspace, name: str) -> None:
    try:
        check_artifacts(workspace, name)
    except BucketGone:
        raise
    except Unavailable:  # training needs no MLflow, and the register step refuses a wrong place too
        log.warning("MLflow does not answer, so where it keeps models is checked when this one is registered.")


def _describe(task: Task, form: StoredForm, store: Store, source: Source, found: Found) -> Snapshot:
    given = frozenset(file.given_split for file in found.files if file.given_split)
    rule = SplitRule(given, task.recipe.data.val_share, task.recipe.data.test_share)
    ignored = source.hidden + len(source.entries) - len({file.entry.key for file in found.files})
    facts = {"layout": found.layout, "ignored": ignored, "notes": found.notes, "defined": found.defined}
    archive = source.store.scratch.name if isinstance(source.store, Archive) else None
    return Snapshot(store, source.store.uri, archive, task.recipe.model_dump(mode="json"), form, rule, 0, facts)


def _sort_out(taken: Snapshot, source: Source, found: Found) -> tuple[list[SnapshotFile], list[SnapshotFile]]:
    """The files that need no reading, and those that do."""
    keys = SourceIndex(taken.workspace, taken.source_uri).keys_of(source.entries, source.check_are_gone)
    files = [SnapshotFile(file, keys.get(file.entry)) for file in found.files]
    held = PoolContents.of(taken, files)
    unchanged = [
        SnapshotFile(LabelledFile(Entry(path, 0, ""), None, None), refusal=why) for path, why in found.missing.items()
    ]
    pending = []
    for file, key, _ in files:
        if key and held.is_complete(key, file):
            unchanged.append(SnapshotFile(file._replace(entry=Entry(file.entry.key, 0, "")), key))  # a shorter list
        else:
            pending.append(SnapshotFile(file))
    return unchanged, pending


def _stored_form(task: Task) -> StoredForm:
    settings = task.recipe.data
    for key, value in (("data.loader", settings.loader), ("data.decoder", settings.decoder)):
        if value == "dali" and not has_dali():
            raise InputError(f"{key} is 'dali', but DALI is not installed (it runs on Linux only). Set {key}=auto.")
    return task.stored_form(with_dali=has_dali())


def _write_example(task: Task, workspace_uri: str) -> str:
    example = task.recipe.data.example
    if example is None:
        raise InputError("No data is given, and this recipe brings none. Name the folder of labelled files: --data DIR")
    store = Workspace.create(workspace_uri).example(example)
    EXAMPLES[example](store)
    return store.uri


def _find_files(task: Task, data: str, scratch: Callable[[str], Store]) -> tuple[Source, Found]:
    source, found = read_labels(task, data, scratch)
    where = printable(source.store.uri)
    check_missing_share(source, found, task.recipe.data)
    for_training = [file for file in found.files if file.given_split in (None, "train")]
    if not for_training:
        raise InputError(
            f"{where} has val or test {task.medium.plural}, but none to train on. Add a train folder beside them."
        )
    task.check_classes(sorted({name for file in for_training for name in task.classes_in(file.label)}), where)
    return source, found


def _store_recipe(task: Task, workspace: Workspace) -> str:
    key = f"{content_id(task.recipe.model_dump(mode='json'))}.yaml"
    store, content = workspace.recipes(), task.recipe.to_yaml().encode()
    if not store.exists(key) or store.read(key) != content:
        store.write(key, content)
    return store.uri_of(key)
