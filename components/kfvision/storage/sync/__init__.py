"""Copies what differs between any two of a folder, S3 and OBS.

A sync lists both sides, copies what differs, and only then deletes what is gone from the source.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kfvision.errors import InputError, KfvisionError, Stopped, printable
from kfvision.identity import content_id
from kfvision.storage import Entry, Store, open_store
from kfvision.storage.folder import FolderStore
from kfvision.storage.listing import check_are_gone
from kfvision.storage.parallel import read_each
from kfvision.storage.store import folders_above
from kfvision.storage.sync.folder_side import FolderSide
from kfvision.storage.sync.journal import Journal
from kfvision.storage.sync.sides import FileFault, Side
from kfvision.storage.sync.transfer import KeyFilter, PendingFile, Transfer, is_plain, transfer_all
from kfvision.system.machine import cache_folder

log = logging.getLogger(__name__)

_NAMED_FAULTS = 10


@dataclass
class SyncResult:
    """In a dry run, what would be done."""

    copied: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)  # from the source, after it was listed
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
    try:
        return _sync(os.fspath(source), os.fspath(target), KeyFilter(include, exclude), delete, dry_run)
    except Stopped as stop:  # any other interrupt keeps as much, but has no message to add to
        if not dry_run:
            stop.say(f"{printable(os.fspath(target))} keeps the files that were copied so far")
        raise


def copy_parallel(src_url: str, dst_url: str, file_list: Sequence[str] | None = None, **_: object) -> None:
    """In place of `moxing.file.copy_parallel`. Its options for threads and processes are passed over."""
    if file_list is None:
        sync(src_url, dst_url)
    elif file_list:
        _sync(src_url, dst_url, KeyFilter(only=file_list))


def _sync(source: str, target: str, key_filter: KeyFilter, delete: bool = False, dry_run: bool = False) -> SyncResult:
    origin, goal = open_store(source), open_store(target)
    pair_id = content_id(origin.uri, goal.uri)
    side = partial(_side, pair_id=pair_id, key_filter=key_filter)
    sender, receiver = side(origin), side(goal)
    with Journal.open(pair_id, read_only=dry_run) as journal:
        listed = sender.list(as_target=False)
        if listed:
            _check_apart(origin, goal)
            missing = key_filter.only - listed.keys()
            if missing:
                raise InputError(
                    f"file_list has '{min(missing)}', and {origin.uri} has no such file. Give paths below it."
                )
            wanted = {key: entry for key, entry in listed.items() if key_filter.has(key)}
            present = receiver.list(as_target=True)
            if not wanted:
                raise InputError(f"No file in {origin.uri} is left by the patterns to include and exclude. Check them.")
        else:
            entry, goal, key = _one_file(origin, goal, target.endswith("/"), delete)
            sender, receiver, wanted = side(origin.parent()), side(goal), {key: entry}
            present = {key: goal.entry(key)} if goal.exists(key) else {}
        if goal.is_local and not dry_run:
            _make_folder(goal.local_path(""))

        # SeaweedFS lists a backslash as a slash, and such a copy must not be taken for a file that the source lacks.
        respelled = set() if goal.is_local else {key.replace("\\", "/") for key in wanted if "\\" in key}
        unlisted = _unlisted(origin, key_filter, present.keys() - wanted.keys() - respelled)
        extra = {key: present[key] for key in unlisted} if delete else {}
        # Without `delete` too, a file that an earlier sync copied can show that the listing is short.
        doubted = list(extra) if delete else [key for key in unlisted if journal.get(key)[0]]
        if extra:
            _check_links(origin, goal, wanted)
        result = SyncResult(deleted=[printable(key) for key in extra])
        cleared = [] if dry_run else _in_the_way(extra, {key for key, entry in wanted.items() if entry.signature})
        if cleared:
            check_are_gone(origin, doubted, listed)
            receiver.flush(key for key in wanted if key in present and present[key].signature)
        for key in cleared:
            receiver.delete(extra.pop(key))
        transfer = Transfer(sender, receiver, journal, dry_run, not (origin.is_local and goal.is_local))
        _copy(transfer, wanted, present, result, origin.uri)
        check_are_gone(origin, doubted, listed)
        if result.vanished:  # the listing no longer says what the source lacks
            result.deleted, extra = [printable(key) for key in cleared], {}
        if not dry_run:
            drafts = [
                one for key, one in present.items() if isinstance(receiver, FolderSide) and receiver.is_own_draft(key)
            ]
            if extra:  # also what an earlier sync copied: it may be the new name of a file that now goes
                receiver.flush(wanted)
            read_each(goal, receiver.delete, [*drafts, *extra.values()])
            for key in doubted:
                journal.forget(key)
    return result


def _side(store: Store, pair_id: str, key_filter: KeyFilter) -> Side:
    if isinstance(store, FolderStore):
        return FolderSide(store, pair_id, key_filter.is_excluded)
    from kfvision.storage.s3 import S3Store  # boto3 is slow to load
    from kfvision.storage.sync.bucket_side import BucketSide

    assert isinstance(store, S3Store)
    return BucketSide(store)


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


def _unlisted(origin: Store, key_filter: KeyFilter, only_in_target: set[str]) -> list[str]:
    """Those that the source's listing would have shown. It never goes into the cache."""
    cache = str(cache_folder())
    keys = (key for key in only_in_target if key_filter.has(key) and is_plain(key))
    return sorted(key for key in keys if cache not in map(origin.uri_of, folders_above(key)))


def _in_the_way(extra: dict[str, Entry], wanted: set[str]) -> list[str]:
    """Where a file has become a folder, or the reverse."""
    folders = {parent for key in wanted for parent in folders_above(key)} if extra else set()
    return [key for key in extra if key in folders or any(parent in wanted for parent in folders_above(key))]


def _copy(
    transfer: Transfer, wanted: dict[str, Entry], present: dict[str, Entry], result: SyncResult, where: str
) -> None:
    pending = [
        PendingFile(entry, key, present.get(key))
        for key, entry in sorted(wanted.items())
        if key not in present
        or not entry.signature
        or transfer.journal.get(key) != (entry.signature, present[key].signature)
    ]
    result.unchanged, faults = len(wanted) - len(pending), []
    for one, outcome in transfer_all(transfer, pending):
        if isinstance(outcome, FileFault):
            faults.append(f"\n  {one.entry.key}: {outcome}.")
        elif outcome == "vanished":
            result.vanished.append(printable(one.entry.key))
        elif outcome == "unchanged":
            result.unchanged += 1
        else:
            result.copied.append(printable(one.key))
            result.bytes += one.entry.size
            result.unverified += outcome == "unverified"
    result.copied.sort()
    if len(result.vanished) == len(wanted):
        raise KfvisionError(f"All files in {where} went away after they were listed. Check it, and sync again.")
    if result.vanished:
        log.warning(
            "Files gone before they were copied: %s, such as %s.", f"{len(result.vanished):,}", result.vanished[0]
        )
    if faults:
        raise InputError(
            f"{len(faults):,} of the {len(wanted):,} files in {where} cannot be copied. The others are done, and "
            f"deleting was put off.{''.join(faults[:_NAMED_FAULTS])}"
        )


def _check_apart(origin: Store, goal: Store) -> None:
    """Refuses a source and a target of which one lies in the other, under whatever names."""
    ours, theirs = _place(origin), _place(goal)
    if ours.startswith(theirs) or theirs.startswith(ours):
        raise InputError(f"Of {origin.uri} and {goal.uri}, one lies in the other. Give two separate folders.")


def _check_links(origin: Store, goal: Store, keys: Iterable[str]) -> None:
    """Refuses a link from the source into the target, since deleting would take what it leads to."""
    if not (origin.is_local and goal.is_local):
        return
    theirs = _place(goal)
    for key in keys:
        if os.path.realpath(origin.uri_of(key)).startswith(theirs):
            raise InputError(
                f"{printable(origin.uri_of(key))} leads by a link into {goal.uri}. Exclude it, or give no --delete."
            )


def _place(store: Store) -> str:
    if store.is_local:
        return f"{os.path.realpath(store.uri)}/"
    from kfvision.storage.s3 import S3Store

    assert isinstance(store, S3Store)
    bucket, prefix = store.address("")
    return f"{bucket.client.url}/{prefix}"  # s3:// and obs:// can be one server
