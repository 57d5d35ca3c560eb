"""Each file that kfvision writes in a workspace and gc may delete: its name, and what proves that it is ours.

A name alone proves nothing, since a workspace may be a folder in which its user also keeps datasets/ or reports/.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from kfvision.data.prepared.shards import CATALOG, ORIGINALS, OUTDATED
from kfvision.gc import proofs
from kfvision.gc.proofs import File, Folder, Proof, ignoring_bad_content, is_empty, is_record, is_table
from kfvision.inference.predictions import OWNER
from kfvision.registry.versions import REGISTERED
from kfvision.storage import Store
from kfvision.storage.listing import check_links_lead_somewhere
from kfvision.storage.parallel import read_each
from kfvision.workspace import ALIVE, ENDED, Workspace

DAY_S = 24 * 3600

_ID = "[0-9a-f]{20}"
_UUID = "[0-9a-f]{32}"
_TIME = r"\d{8}T\d{6}"


@dataclass(frozen=True)
class Kind:
    path: str  # in the workspace
    results: str  # the pattern of its results' folders; empty if its files lie in `path` itself
    files: Mapping[str, Proof]  # by pattern, in the order of deletion: a file goes before those that its proof reads
    subfolders: str = ""
    is_in_place: Callable[[Folder], bool] = lambda _: True  # false for a copy that a person has given another id

    def place_of(self, key: str) -> int | None:
        return next((at for at, pattern in enumerate(self.files) if re.fullmatch(pattern, key)), None)

    def ours(self, folder: Folder, among: Iterable[str] | None = None) -> list[str]:
        """The files that gc may delete. One behind a link may belong to another workspace, and so is left out."""
        keys = [key for key in (folder.files if among is None else among) if not folder.files[key].is_linked]
        if not keys or not self.is_in_place(folder):
            return []
        answers = read_each(folder.store, partial(self.is_proven, folder), keys)
        proven = [key for key, is_proven in zip(keys, answers, strict=True) if is_proven]
        return proven if any(folder.files[key].size for key in proven) else []  # anyone may have made an empty file

    def is_proven(self, folder: Folder, key: str) -> bool:
        with ignoring_bad_content():
            return any(proof(folder, key) for pattern, proof in self.files.items() if re.fullmatch(pattern, key))
        return False


def training_ids(folder: Folder) -> set[str]:
    """Those that its sound records give. The folder's own name is the only one, unless it is a copy."""
    ids = (
        folder.text("job.json", "training", "id"),
        folder.text("result.json", "training", "id"),
        folder.text("bundle/bundle.json", "bundle", "lineage", "training_id"),
    )
    return set(filter(None, ids))


# The record that marks a result as finished comes first, so that a killed gc leaves none that seems whole.
SNAPSHOTS = Kind(
    "snapshots",
    _TIME + "-[0-9a-f]{8}",
    {
        r"(snapshot|dataset|run|part-\d+)\.json": is_record("snapshot"),
        r"(unchanged|pending-\d+|read-\d+)\.parquet": is_table("snapshot"),
        ALIVE: is_empty,
        ENDED: is_empty,
    },
)
SOURCES = Kind(
    "sources",
    _ID,
    {
        r"archive\.json": is_record("archive-index"),
        r"blob-\d+": proofs.is_archive_blob,
        r"members\.parquet": is_table("archive-index"),
        rf"{_UUID}\.parquet": is_table("source-index"),
        rf"copies-{_ID}\.json": is_record("known-copies"),
    },
)
DATASETS = Kind(
    "datasets",
    _ID,
    {r"dataset\.json": is_record("dataset"), ALIVE: is_empty, r"manifest\.parquet": is_table("dataset")},
    is_in_place=lambda folder: folder.text("dataset.json", "dataset", "id") in (None, folder.name),
)
POOLS = Kind(
    "shards",
    f"{_ID}|{ORIGINALS}",
    {
        re.escape(CATALOG): is_table("shard-catalog"),
        re.escape(OUTDATED): is_empty,
        rf"{_ID}\.tar": proofs.is_shard,
        rf"{_ID}\.parquet": proofs.is_shard_index,
        rf"{_ID}\.suspect": is_empty,
    },
)
TRAININGS = Kind(
    "trainings",
    _ID,
    {
        r"result\.json": is_record("training"),
        rf"checkpoints/(step-\d+\.safetensors|\.{_UUID}\.partial|\.tmp\w{{6}})": proofs.is_checkpoint,
        r"bundle/reference\.parquet": is_table("drift-reference"),
        r"bundle/calibration\.json": is_record("calibration"),
        r"bundle/weights\.safetensors": proofs.is_bundle_weights,
        r"(bundle/)?trained_keys\.safetensors": proofs.is_trained_keys,
        r"(choices|status|benchmark|curves/\d{12}|cluster/order|cluster/gave-up-[\w-]+)\.json": is_record("training"),
        r"limits\.json": is_record("training"),
        r"ranks/\d+\.json": proofs.is_heartbeat,
        r"profile/rank-\d+\.json": proofs.is_profile,
        r"tensorboard/(all|rank-\d+)/events\.out\.tfevents\.[^/]+": proofs.is_tensorboard_log,
        rf"{ALIVE}|{REGISTERED}{_ID}|mlflow-owed|workers\.log|lock(/{_UUID})?|cluster/ended/\d+/[\w-]+": is_empty,
        r"bundle/bundle\.json": is_record("bundle"),
        r"job\.json": is_record("training"),
    },
    subfolders=r"bundle|checkpoints|curves|ranks|profile|tensorboard(/all|/rank-\d+)?|cluster(/ended(/\d+)?)?",
    is_in_place=lambda folder: folder.name in training_ids(folder),
)
WEIGHT_COPIES = Kind(
    "weights/copies",
    "[0-9a-f]{64}",
    {
        r"fingerprints\.parquet": (
            lambda folder, key: bool(proofs.copied_weights(folder)) and is_table("version-samples")(folder, key)
        ),
        r"weights\.safetensors|trained_keys\.safetensors|bundle\.json": (
            lambda folder, key: key in proofs.copied_weights(folder)
        ),
    },
)
RESOLVED_WEIGHTS = Kind("weights/resolved", "", {rf"{_ID}\.json": is_record("starting-point")})
FEATURES = Kind("features", _ID, {rf"{_ID}\.parquet": is_table("features"), ALIVE: is_empty})
PREDICTIONS = Kind(
    "predictions",
    _ID,
    {rf"{_ID}\.parquet": is_table("predictions"), ALIVE: is_empty, re.escape(OWNER): is_record("predictions")},
    is_in_place=lambda folder: folder.text(OWNER, "predictions", "id") == folder.name,
)
PLANS = Kind("plans", _TIME + "-[0-9a-f]{8}", {r"(plan|table|part-\d+)\.json": is_record("prediction-plan")})
EVALUATIONS = Kind(
    "evaluations", _ID, {r"scores\.json": is_record("scores"), ALIVE: is_empty, r"scores\.parquet": is_table("scores")}
)
VERDICTS = Kind("verdicts", _ID, {r"verdict\.json": is_record("verdict")})
REPORTS = Kind("reports", _ID, {r"report\.html": proofs.is_report, ALIVE: is_empty})
PREVIEWS = Kind("previews", _ID, {r"preview\.html": proofs.is_preview, ALIVE: is_empty})
PAGES = Kind("pages", _ID, {r"page\.html": proofs.is_page, ALIVE: is_empty})
LOGS = Kind("logs", "", {rf"{_TIME}-\d+\.log": proofs.is_pipeline_log})
RECIPES = Kind("recipes", "", {rf"{_ID}\.yaml": proofs.is_recipe})


def storage_time(workspace: Workspace) -> float:
    """Now, by the clock that dates the workspace's files. This machine's own may be off."""
    clock = workspace.store.child(f".clock-{uuid.uuid4().hex}")
    clock.write("now", b"")
    try:
        return max(file.modified_at for file in clock.walk_dated())
    finally:
        clock.delete("now")
        if clock.is_local:
            with suppress(OSError):
                clock.local_path("").rmdir()


class Inventory:
    """Lists the files in a workspace that have names of ours, with their ages."""

    def __init__(self, workspace: Workspace, now: float) -> None:
        self.workspace, self._now = workspace, now

    def results(self, kind: Kind) -> list[Folder]:
        """For a kind whose files lie side by side, each file is a result."""
        parent = self.workspace.store.child(kind.path)
        listed = self._list_folder(parent, kind) if parent.is_local else self._list_bucket(parent, kind)
        if not kind.results:
            return [Folder(parent, {key: file}) for key, file in sorted(listed)]
        grouped: dict[str, dict[str, File]] = defaultdict(dict)
        for key, file in sorted(listed):
            name, _, rest = key.partition("/")
            grouped[name][rest] = file
        return [Folder(parent.child(name), files) for name, files in grouped.items()]

    def _list_bucket(self, parent: Store, kind: Kind) -> Iterator[tuple[str, File]]:
        for key, size, modified_at in parent.walk_dated():
            if _has_our_name(key, kind):
                yield key, File(size, max(0, self._now - modified_at), is_linked=False)

    def _list_folder(self, parent: Store, kind: Kind) -> Iterator[tuple[str, File]]:
        """It follows links, since a result that was moved to another disk still needs what it needed."""
        our_folders = f"({kind.results})(/({kind.subfolders}))?"
        unlinked = self.workspace.store.local_path("").resolve() / kind.path
        entries = list(parent.walk(lambda key, _: not re.fullmatch(our_folders, key)))
        moved = [f"{kind.path}/{entry.key}" for entry in entries if re.fullmatch(our_folders, entry.key)]
        check_links_lead_somewhere(self.workspace.store, [kind.path, *moved])
        for key, size, _ in entries:
            if not _has_our_name(key, kind):
                continue
            path = parent.local_path(key)
            try:
                age_s = max(0, self._now - path.stat().st_mtime)
            except OSError:  # it has just gone, or is a link that leads nowhere
                continue
            yield key, File(size, age_s, is_linked=path.resolve() != unlinked / key)


def _has_our_name(key: str, kind: Kind) -> bool:
    if not kind.results:
        return kind.place_of(key) is not None
    name, _, rest = key.partition("/")
    return bool(re.fullmatch(kind.results, name)) and kind.place_of(rest) is not None
