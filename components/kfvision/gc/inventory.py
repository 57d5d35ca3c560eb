"""The results in a workspace, with their files and ages."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from kfvision.storage import Store
from kfvision.storage.formats import read_record
from kfvision.storage.store import Dated
from kfvision.workspace import Workspace

DAY_S = 24 * 3600

# A workspace may be a folder in which its user also keeps datasets/, logs/ or reports/.
_OUR_NAME = re.compile(r"[0-9a-f]{20}(\.yaml|\.json)?|[0-9a-f]{64}|\d{8}T\d{6}-([0-9a-f]{8}|\d+\.log)|originals")


@dataclass(frozen=True)
class Item:
    parent: Store
    name: str
    files: dict[str, Dated]  # by their keys in `parent`
    age_s: float  # of the newest

    @property
    def store(self) -> Store:
        return self.parent.child(self.name)

    def has(self, key: str) -> bool:
        return f"{self.name}/{key}" in self.files

    def record(self, key: str, kind: str) -> dict[str, Any]:
        return read_record(self.store, key, kind) if self.has(key) else {}


class Inventory:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, clock = workspace, workspace.store.child(".clock")
        clock.write("now", b"")  # this machine's own may be off
        self._now = max(file.modified_at for file in clock.walk_dated())
        clock.delete("now")

    def age_s(self, file: Dated) -> float:
        return max(0, self._now - file.modified_at)

    def items(self, folder: str) -> list[Item]:
        parent = self.workspace.store.child(folder)
        grouped: dict[str, dict[str, Dated]] = defaultdict(dict)
        for file in parent.walk_dated():
            grouped[file.key.partition("/")[0]][file.key] = file
        return [
            Item(parent, name, files, min(map(self.age_s, files.values())))
            for name, files in sorted(grouped.items())
            if _OUR_NAME.fullmatch(name)
        ]
