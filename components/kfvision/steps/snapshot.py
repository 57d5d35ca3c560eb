"""Checks the recipe, lists the data, and works out what prepare has to do."""

import math
from dataclasses import replace
from typing import NamedTuple

from kfvision import progress
from kfvision.datasets.examples import EXAMPLES
from kfvision.datasets.ingest import Holdings
from kfvision.datasets.pixels import StoredForm
from kfvision.datasets.snapshot import Snapshot, SnapshotFile, SourceIndex
from kfvision.datasets.source import Found, Source, list_source
from kfvision.datasets.splits import SplitRule
from kfvision.errors import InputError, printable
from kfvision.identity import content_id
from kfvision.launch.starting_point import check_early
from kfvision.machine import has_dali
from kfvision.storage import open_store
from kfvision.tasks.protocol import Task
from kfvision.tracking.client import check_has_somewhere_to_track
from kfvision.workspace import Workspace

FILES_PER_PART = 20_000  # a pod takes longer to start than fewer files take to prepare


class SnapshotResult(NamedTuple):
    uri: str
    recipe_uri: str  # the recipe with nothing left to extend or override
    parts: list[str]  # empty when the workspace holds everything


def snapshot(
    task: Task,
    data: str,
    workspace_uri: str,
    max_parts: int = 1,
    for_training: bool = True,
    files_per_part: int = FILES_PER_PART,
) -> SnapshotResult:
    form = _stored_form(task)
    if for_training:
        check_has_somewhere_to_track(Workspace(open_store(workspace_uri)))
    source, found = _find_files(task, data or _write_example(task, workspace_uri))
    workspace = Workspace.create(workspace_uri)
    if for_training:
        check_early(task, workspace)

    settings = task.recipe.data
    given = frozenset(file.given_split for file in found.files if file.given_split)
    facts = {"layout": found.layout, "ignored": source.hidden + len(source.entries) - len(found.files)}
    rule = SplitRule(given, settings.val_share, settings.test_share)
    taken = Snapshot(
        Snapshot.new_store(workspace), source.store, task.recipe.model_dump(mode="json"), form, rule, 0, facts
    )

    known_keys, held = SourceIndex(workspace, source.store).read(), Holdings(taken)
    unchanged, pending = [], []
    for file in found.files:
        key = known_keys.get((file.entry.key, file.entry.signature))
        if key and held.is_complete(key, file.given_split):
            unchanged.append(SnapshotFile(file, key))
        else:
            pending.append(SnapshotFile(file))
    parts = min(max(1, max_parts), math.ceil(len(pending) / files_per_part))
    taken.write_files("unchanged", unchanged)
    for part in range(parts):
        taken.write_files(f"pending-{part}", pending[len(pending) * part // parts : len(pending) * (part + 1) // parts])
    taken = replace(taken, parts=parts)
    taken.save()

    changed = f"{len(pending):,} new or changed" if pending else "none changed, so there is nothing to decode"
    progress.note(f"Found {len(found.files):,} images in {found.layout}: {changed}.")
    for note in found.notes:
        progress.note(note)
    return SnapshotResult(taken.store.uri, _store_recipe(task, workspace), taken.part_uris())


def _stored_form(task: Task) -> StoredForm:
    settings = task.recipe.data
    for key, value in (("data.loader", settings.loader), ("data.decoder", settings.decoder)):
        if value == "dali" and not has_dali():
            raise InputError(f"{key} is 'dali', but DALI is not installed (it runs on Linux only). Set {key}=auto.")
    use_dali = settings.decoder != "pillow" and has_dali()
    return StoredForm(*task.stored_sides(), settings.interpolation, settings.encoding, "dali" if use_dali else "pillow")


def _write_example(task: Task, workspace_uri: str) -> str:
    example = task.recipe.data.example
    if example is None:
        raise InputError("No data is given, and this recipe brings none. Name the folder of labelled files: --data DIR")
    store = Workspace.create(workspace_uri).example(example)
    EXAMPLES[example](store)
    return store.uri


def _find_files(task: Task, data: str) -> tuple[Source, Found]:
    source = list_source(data)
    found, where = task.find_files(source), printable(source.store.uri)
    for_training = [file for file in found.files if file.given_split in (None, "train")]
    if not for_training:
        raise InputError(f"{where} has val or test images, but none to train on. Add a train folder beside them.")
    task.check_classes(sorted({name for file in for_training for name in task.classes_in(file.label)}), where)
    return source, found


def _store_recipe(task: Task, workspace: Workspace) -> str:
    key = f"{content_id(task.recipe.model_dump(mode='json'))}.yaml"
    if not workspace.recipes().exists(key):
        workspace.recipes().write(key, task.recipe.to_yaml().encode())
    return workspace.recipes().uri_of(key)
