"""Lists the files in a workspace that have names of ours, with their ages."""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from kfvision.gc.folder import File, Folder
from kfvision.gc.kinds import Kind
from kfvision.storage import Store
from kfvision.storage.unlisted import check_links_lead_somewhere
from kfvision.workspace import Workspace

DAY_S = 24 * 3600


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
