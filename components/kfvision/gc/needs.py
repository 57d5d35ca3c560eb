"""What finished models, recent runs and unfinished runs need. Where a record does not say, they may need anything."""

import sqlite3
import tempfile
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from kfvision.data.source.index import source_id
from kfvision.errors import InputError, KfvisionError
from kfvision.gc.kinds import DAY_S, SNAPSHOTS, TRAININGS, Kind, training_ids
from kfvision.gc.proofs import Folder
from kfvision.identity import content_id
from kfvision.registry.client import (
    check_has_somewhere_to_track,
    connect_to,
    has_registry,
    outside_uri,
    registry_apart,
    server_uri,
)
from kfvision.registry.database import DATABASE, sqlite_uri
from kfvision.registry.listing import our_versions
from kfvision.registry.versions import REGISTERED, as_version
from kfvision.storage.listing import check_are_gone
from kfvision.workspace import ALIVE, ENDED, Workspace

_SILENT_RUN_S = DAY_S  # a run that never said that it ended counts as dead after so long a silence
_SILENT_TRAINING_S = 3600


@dataclass
class Needs:
    snapshots: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    datasets: set[str] = field(default_factory=set)
    trainings: set[str] = field(default_factory=set)
    checkpoints: set[str] = field(default_factory=set)  # the trainings that keep theirs
    starting_weights: set[str] = field(default_factory=set)
    versions: set[str] = field(default_factory=set)  # the trainings that are registered, from any workspace
    unregistered: list[Folder] = field(default_factory=list)  # finished trainings that stay until they are named
    unfinished: list[str] = field(default_factory=list)
    is_preparing: bool = False  # such a run may come to use any shard or dataset
    unreadable: list[str] = field(default_factory=list)  # records that would have named a dataset or weights


def find_needs(
    workspace: Workspace, snapshots: list[Folder], trainings: list[Folder], keep_s: float, named: set[str]
) -> Needs:
    """The registry is asked last, so a run that ends meanwhile is seen either as unfinished or as registered.

    `named` are the trainings that the user wants gone. One that must stay is an error.
    """
    needs = Needs()
    snapshots = [folder for folder in snapshots if _shows_our_work(folder, SNAPSHOTS)]
    trainings = [folder for folder in trainings if _marks(folder) or _shows_our_work(folder, TRAININGS)]
    in_use = _add_runs(needs, snapshots, trainings, keep_s)
    running = {folder.name for folder in trainings if _is_running(folder)}
    needs.unfinished += [f"trainings/{name}" for name in sorted(running)]
    registered = registered_trainings(workspace)
    needs.datasets.update(registered.values())
    needs.versions = registered.keys() | {folder.name for folder in trainings if _marks(folder)}

    unknown = named - {folder.name for folder in trainings}
    if unknown:
        raise InputError(
            f"--training {min(unknown)}: there is no such training in {workspace.store.uri}. "
            "`kfvision gc --dry-run` lists those that can be freed."
        )
    for folder in trainings:
        is_in_use = folder.name in running or bool(_datasets_of(folder) & in_use)
        if folder.name in named:
            _check_may_go(folder, folder.name in registered, is_in_use or needs.is_preparing)
            continue
        has_version = folder.name in registered or bool(_marks(folder))
        if is_in_use or folder.age_s < keep_s:
            needs.checkpoints.add(folder.name)
        elif not has_version and not _has_model(folder):
            check_are_gone(folder.store, ("result.json", "bundle/bundle.json"), folder.files)
            continue
        _add_training(needs, folder)
        if _has_model(folder) and not has_version and not is_in_use and TRAININGS.is_in_place(folder):
            needs.unregistered.append(folder)
    return needs


def features_in_use(trainings: list[Folder]) -> tuple[set[str], list[str]]:
    """Those of the last training with each model's name and settings, since the next one will want them.

    Earlier ones differ if the starting weights have changed, as a champion's do each night. Also gives the results
    that cannot be read, and so may name any features.
    """
    by_settings, unreadable = defaultdict(list), []
    for folder in trainings:
        recipe = (folder.record("job.json", "training") or {}).get("recipe", {})
        result = folder.record("result.json", "training")
        if features := folder.text("result.json", "training", "probe", "features"):
            assert result
            settings = [*map(recipe.get, ("name", "task", "model", "data")), *map(result.get, ("loader", "precision"))]
            by_settings[content_id(settings)].append((folder.age_s, features))
        elif result is None and _has_model(folder) and recipe.get("model", {}).get("probe"):
            unreadable.append(folder.store.uri_of("result.json"))
    newest = ((min(uses)[0], uses) for uses in by_settings.values())
    return {features for least, uses in newest for age_s, features in uses if age_s == least}, unreadable


def registered_trainings(workspace: Workspace) -> dict[str, str]:
    """The dataset of each training that the registry shows, over all models. It writes nothing.

    The registry may show too few, so gc also goes by the trainings' own marks.
    """
    check_has_somewhere_to_track(workspace)
    uri = server_uri() if registry_apart() else outside_uri(workspace)
    if uri:
        return _trainings_in_registry(uri)
    if not has_registry(workspace):
        return {}
    # Connecting would mend the paths in the database of a workspace that has been moved, so a copy is asked.
    database = workspace.mlflow().local_path(DATABASE)
    with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
        copy = Path(folder, DATABASE)
        try:
            _copy_database(database, copy)
            return _trainings_in_registry(sqlite_uri(copy))
        except (sqlite3.Error, KfvisionError) as error:
            raise KfvisionError(f"{database} cannot be read: {error.__cause__ or error}. Restore it.") from error


def _copy_database(source: Path, target: Path) -> None:
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", timeout=60, uri=True)) as original,
        closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)


def _trainings_in_registry(uri: str) -> dict[str, str]:
    with connect_to(uri) as client:
        return {tags["training"]: tags.get("dataset", "") for _, tags in map(as_version, our_versions(client))}


def _add_runs(needs: Needs, snapshots: list[Folder], trainings: list[Folder], keep_s: float) -> set[str]:
    """Gives the datasets of the unfinished ones."""
    in_use: set[str] = set()
    trained_lately = {name for folder in trainings if folder.age_s < _SILENT_RUN_S for name in _datasets_of(folder)}
    for folder in snapshots:
        dataset = folder.text("dataset.json", "snapshot", "id")
        earlier = folder.text("run.json", "snapshot", "retrain", "earlier_dataset")  # a run that skips goes on with it
        datasets = set(filter(None, (dataset, earlier)))
        is_unfinished = not folder.has_mark(ENDED) and (folder.age_s < _SILENT_RUN_S or dataset in trained_lately)
        if is_unfinished:
            needs.unfinished.append(f"snapshots/{folder.name}")
            needs.is_preparing |= dataset is None
            in_use |= datasets
        elif folder.age_s >= keep_s:
            continue
        needs.snapshots.add(folder.name)
        needs.datasets |= datasets
        if dataset is None and "dataset.json" in folder.files:
            needs.unreadable.append(folder.store.uri_of("dataset.json"))
        source, archive = (folder.text("snapshot.json", "snapshot", name) for name in ("source", "archive"))
        needs.sources.update(filter(None, (source and source_id(source), archive)))
        if source is None and "snapshot.json" in folder.files:
            needs.unreadable.append(folder.store.uri_of("snapshot.json"))
    return in_use


def _add_training(needs: Needs, folder: Folder) -> None:
    needs.trainings.add(folder.name)
    needs.datasets |= _datasets_of(folder)
    start = folder.text("job.json", "training", "start", "key")
    if start:
        needs.starting_weights.add(start.rpartition("/")[0])
    has_begun = "job.json" in folder.files or _has_model(folder) or _marks(folder)
    is_copy = training_ids(folder) and not TRAININGS.is_in_place(folder)
    if has_begun and not is_copy and folder.text("job.json", "training", "dataset_id") is None:
        needs.unreadable.append(folder.store.uri_of("job.json"))


def _check_may_go(folder: Folder, is_registered: bool, is_in_use: bool) -> None:
    subject = f"--training {folder.name}:"
    if is_registered:
        raise InputError(f"{subject} it is a registered version. To free it, first delete that version in MLflow.")
    marks = _marks(folder)
    if marks:
        raise InputError(
            f"{subject} it was registered, and this registry does not show its version. The registry may be another "
            "one, or have been reset, or hide the version from you. If the version was deleted for good, delete "
            f"{' and '.join(map(folder.store.uri_of, marks))} and run this again."
        )
    if is_in_use:
        raise KfvisionError(f"{subject} an unfinished run may use it. Run this again when that run has ended.")
    if not _has_model(folder):
        raise InputError(f"{subject} it is not finished. Leave the option out: it goes once it is --keep-days old.")
    if not TRAININGS.ours(folder, among=[key for key in folder.files if key.endswith(".json")]):
        raise InputError(
            f"{subject} {folder.store.uri} is damaged, a copy, or behind a link, so gc cannot tell that it may go. "
            "Delete it yourself."
        )


def _shows_our_work(folder: Folder, kind: Kind) -> bool:
    """A user's folder with a name like ours needs nothing, and holds nothing up."""
    records = (key for key in folder.files if key.endswith(".json"))
    return folder.has_mark(ALIVE) or any(kind.is_proven(folder, key) for key in records)


def _marks(training: Folder) -> list[str]:
    return [key for key in training.files if key.startswith(REGISTERED) and training.has_mark(key)]


def _has_model(training: Folder) -> bool:
    """Even a part of one, or a damaged one."""
    return any(key == "result.json" or key.startswith("bundle/") for key in training.files)


def _is_running(training: Folder) -> bool:
    if training.age_s >= _SILENT_TRAINING_S or "status.json" not in training.files:
        return False
    state = training.text("status.json", "training", "state")
    return state in ("starting", "running") or (state is None and training.record("result.json", "training") is None)


def _datasets_of(training: Folder) -> set[str]:
    """One, unless a record is damaged."""
    by_job = training.text("job.json", "training", "dataset_id")
    by_bundle = training.text("bundle/bundle.json", "bundle", "lineage", "dataset_id")
    return set(filter(None, (by_job, by_bundle)))
