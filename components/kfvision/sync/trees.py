"""Lists both sides, copies what differs, and then deletes what the source lacks."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kfvision import progress
from kfvision.errors import InputError, printable
from kfvision.identity import content_id
from kfvision.storage import Entry, Store, open_store
from kfvision.storage.folder import FolderStore
from kfvision.storage.parallel import in_order
from kfvision.sync.ends import End, FileFault
from kfvision.sync.folder_end import FolderEnd
from kfvision.sync.index import Index
from kfvision.sync.selection import is_plain, selector
from kfvision.sync.transfer import Outcome, Pending, Transfer

_THREADS = 16
_NAMED_FAULTS = 10


@dataclass
class SyncResult:
    """In a dry run, what would be done."""

    copied: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    unchanged: int = 0
    bytes: int = 0
    unverified: int = 0  # of the copied: their server has no checksum to compare with


def sync(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    delete: bool = False,
    dry_run: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> SyncResult:
    """Make the target hold the source's files. Each is a local path, or an s3:// or obs:// address."""
    is_selected = selector(*([one] if isinstance(one, str) else one for one in (include, exclude)))
    origin, goal = open_store(os.fspath(source)), open_store(os.fspath(target))
    pair_id = content_id(origin.uri, goal.uri)
    sender, receiver = _end(origin, pair_id), _end(goal, pair_id)
    with Index.open(pair_id, read_only=dry_run) as index:
        if listed := sender.list(as_target=False):
            _check_folders(origin, goal)
            wanted = {key: entry for key, entry in listed.items() if is_selected(key)}
            present = receiver.list(as_target=True)
            if not wanted:
                raise InputError(f"No file in {origin.uri} is left by the patterns to include and exclude. Check them.")
        else:
            entry, goal, key = _one_file(origin, goal, os.fspath(target).endswith("/"), delete)
            sender, receiver, wanted = _end(origin.parent(), pair_id), _end(goal, pair_id), {key: entry}
            present = {key: goal.entry(key)} if goal.exists(key) else {}
        if goal.is_local and not dry_run:
            _make_folder(goal.local_path(""))

        extra = {key: entry for key, entry in present.items() if delete and key not in wanted and is_selected(key)}
        extra = {key: entry for key, entry in sorted(extra.items()) if is_plain(key)}
        result = SyncResult(deleted=[printable(key) for key in extra])
        for key in [] if dry_run else _in_the_way(extra, wanted):
            receiver.delete(extra.pop(key))
        transfer = Transfer(sender, receiver, index, dry_run, not (origin.is_local and goal.is_local))
        _copy(transfer, wanted, present, result, origin.uri)
        if not dry_run:
            drafts = [
                one for key, one in present.items() if isinstance(receiver, FolderEnd) and receiver.is_own_draft(key)
            ]
            for _ in in_order(receiver.delete, [*drafts, *extra.values()], 1 if goal.is_local else _THREADS):
                pass
            for key in extra:
                index.forget(key)
    return result


def copy_parallel(src_url: str, dst_url: str, file_list: Sequence[str] | None = None, **_: object) -> None:
    """In place of `moxing.file.copy_parallel`. Its options for threads and processes are passed over."""
    if file_list is None:
        sync(src_url, dst_url)
    for name in file_list or ():
        if not is_plain(name):
            raise InputError(f"file_list has '{name}'. Give paths below the source folder.")
        sync(open_store(src_url).uri_of(name), open_store(dst_url).uri_of(name))


def _end(store: Store, pair_id: str) -> End:
    if isinstance(store, FolderStore):
        return FolderEnd(store, pair_id)
    from kfvision.storage.s3 import S3Store
    from kfvision.sync.bucket_end import BucketEnd

    assert isinstance(store, S3Store)
    return BucketEnd(store)


def _check_folders(origin: Store, goal: Store) -> None:
    ours, theirs = (f"{os.path.realpath(one.uri) if one.is_local else one.uri}/" for one in (origin, goal))
    if ours.startswith(theirs) or theirs.startswith(ours):
        raise InputError(f"Of {origin.uri} and {goal.uri}, one lies in the other. Give two separate folders.")


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {path} cannot be made: {error.strerror}. Give another target.") from None


def _one_file(origin: Store, goal: Store, goal_is_folder: bool, delete: bool) -> tuple[Entry, Store, str]:
    """The source's entry, and the target's folder and key."""
    if not origin.parent().exists(origin.name):
        raise InputError(f"{origin.uri} does not exist or holds no files. Check it. Nothing was copied or deleted.")
    if delete:
        raise InputError(
            f"{origin.uri} is one file, so there is nothing to delete by. Give its folder, or no --delete."
        )
    entry = origin.parent().entry(origin.name)
    return (entry, goal, origin.name) if goal_is_folder or goal.is_folder() else (entry, goal.parent(), goal.name)


def _in_the_way(extra: dict[str, Entry], wanted: dict[str, Entry]) -> list[str]:
    """Where a file has become a folder, or the reverse."""

    def parents(key: str) -> Iterator[str]:
        while key := key.rpartition("/")[0]:
            yield key

    folders = {parent for key in wanted for parent in parents(key)} if extra else set()
    return [key for key in extra if key in folders or any(parent in wanted for parent in parents(key))]


def _copy(
    transfer: Transfer, wanted: dict[str, Entry], present: dict[str, Entry], result: SyncResult, where: str
) -> None:
    pending = [
        Pending(entry, key, present.get(key))
        for key, entry in sorted(wanted.items())
        if key not in present
        or not entry.signature
        or transfer.index.get(key) != (entry.signature, present[key].signature)
    ]
    result.unchanged, faults = len(wanted) - len(pending), []
    for one, outcome in _settle_all(transfer, pending):
        if isinstance(outcome, FileFault):
            faults.append(f"\n  {one.entry.key}: {outcome}.")
        elif outcome == "vanished":
            progress.note(f"{printable(one.entry.key)} was deleted before it could be copied.")
        elif outcome == "unchanged":
            result.unchanged += 1
        else:
            result.copied.append(printable(one.key))
            result.bytes += one.entry.size
            result.unverified += outcome == "unverified"
    if faults:
        raise InputError(
            f"{len(faults):,} of the {len(wanted):,} files in {where} cannot be copied. The others are done, and "
            f"deleting was put off.{''.join(faults[:_NAMED_FAULTS])}"
        )


def _settle_all(transfer: Transfer, pending: list[Pending]) -> Iterator[tuple[Pending, Outcome]]:
    small, large = [one for one in pending if not one.is_large], [one for one in pending if one.is_large]
    if small:
        with progress.Bar("Syncing", len(small), "files") as bar:
            outcomes = in_order(transfer.settle, small, _THREADS if transfer.has_bucket else 2, ahead=64 * _THREADS)
            for one, outcome in zip(small, outcomes, strict=True):
                bar.advance()
                yield one, outcome
    if large:
        with progress.Bar("Syncing large files", sum(one.entry.size >> 20 for one in large), "MiB") as bar:
            done = 0
            for one in large:
                yield one, transfer.settle(one, lambda count: bar.advance(count >> 20))
                bar.move_to(done := done + (one.entry.size >> 20))
