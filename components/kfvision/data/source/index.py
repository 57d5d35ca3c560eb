"""The key of each source file as last read, so that an unchanged file is not read again.

Prepare only adds small files to it as it goes. So a killed one has lost little, and a small change writes little.
Files of labels are in it too, without a key, so that a listing which lacks one is noticed.
"""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence

import pyarrow as pa

from kfvision.data.source.files import LABEL_SUFFIXES
from kfvision.identity import content_id
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.storage.records import Damaged, read_table, write_table
from kfvision.workspace import Workspace

_SCHEMA = pa.schema([("path", pa.large_binary()), ("signature", pa.large_string()), ("key", pa.binary(32))])
_PIECE = re.compile(r"[0-9a-f]{32}\.parquet")
_MOST_FILES = 4
_MOST_GONE = 10  # each is asked for at every look, until the index is rewritten without it


def source_id(source_uri: str) -> str:
    return content_id(source_uri)


class SourceIndex:
    def __init__(self, workspace: Workspace, source_uri: str) -> None:
        self._store = workspace.source(source_id(source_uri))

    def add(self, keys: Iterable[tuple[Entry, bytes | None]]) -> None:
        rows = [(os.fsencode(entry.key), entry.signature, key) for entry, key in keys]
        if rows:
            table = pa.table([list(column) for column in zip(*rows, strict=True)], schema=_SCHEMA)
            write_table(self._store, f"{uuid.uuid4().hex}.parquet", "source-index", table)

    def keys_of(
        self, entries: Sequence[Entry], check_are_gone: Callable[[Collection[str]], None]
    ) -> dict[Entry, bytes]:
        """The keys of those entries that are known. The index is rewritten once it is mostly stale, or in many pieces.

        Before that, `check_are_gone` gets the paths that it knows and `entries` lacks.
        """
        listed, found, rows = {entry.key: entry for entry in entries}, {}, 0
        known: set[str] = set()
        pieces = self._read_pieces()
        for table in pieces.values():
            rows += len(table)
            for batch in table.select(_SCHEMA.names).to_batches(2**16):
                for path, signature, key in zip(*batch.to_pydict().values(), strict=True):
                    known.add(os.fsdecode(path))
                    entry = listed.get(os.fsdecode(path))
                    if key and entry and entry.signature == signature:
                        found[entry] = key
        unlisted = known - listed.keys()
        check_are_gone(unlisted)
        labels = [(entry, None) for entry in entries if entry.key.lower().endswith(LABEL_SUFFIXES)]
        if rows > 2 * len(entries) or len(unlisted) > _MOST_GONE or len(pieces) > _MOST_FILES:
            self.add([*found.items(), *labels])
            for name in pieces:  # any other file may be a user's
                self._store.delete(name)
        else:
            self.add(row for row in labels if row[0].key not in known)
        return found

    def _read_pieces(self) -> dict[str, pa.Table]:
        """The sound ones. If another run rewrites the index meanwhile, its new piece is read too."""
        tables: dict[str, pa.Table | None] = {}
        while True:
            names = [one.key for one in self._store.walk() if _PIECE.fullmatch(one.key) and one.key not in tables]
            read = read_each(self._store, self._read, names)
            tables.update(zip(names, read, strict=True))
            if all(table is not None for table in read):
                return {name: table for name, table in tables.items() if table is not None}

    def _read(self, name: str) -> pa.Table | None:
        try:
            return read_table(self._store, name, "source-index")
        except Damaged:  # or gone. At worst, files are read again
            return None
