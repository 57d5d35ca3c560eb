"""A zip or tar file, read as if it were a folder."""

import errno
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import pyarrow as pa

from kfvision import progress
from kfvision.datasets.archive_index import PLAIN, Member, check_expansion, list_members
from kfvision.errors import SourceChanged
from kfvision.storage import Entry, Store, open_file
from kfvision.storage.formats import Damaged, read_record, read_table, write_record, write_table

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field
_USUAL_HEADER_BYTES = 1024


class Archive:
    def __init__(self, scratch: Store) -> None:
        record = read_record(scratch, "archive.json", "archive-index")
        self.scratch, self.uri = scratch, record["uri"]
        self._store, name = open_file(self.uri)
        self._entry, self.is_local = Entry(name, record["size"], record["signature"]), self._store.is_local
        keys, *columns = read_table(scratch, "members.parquet", "archive-index").to_pydict().values()
        self._members = dict(zip(map(os.fsdecode, keys), map(Member, *columns), strict=True))

    @classmethod
    def index(cls, store: Store, entry: Entry, scratch: Store) -> "Archive":
        """`scratch` belongs to this version of the archive, which is listed again only if its index is damaged."""
        try:
            archive = cls(scratch)
        except Damaged:  # or not there yet
            _write_index(store, entry, scratch)
            archive = cls(scratch)
        check_expansion(archive.uri, entry.size, archive._members.values())
        return archive

    def uri_of(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def exists(self, key: str) -> bool:
        return key in self._members

    def entries(self) -> Iterator[Entry]:
        return (Entry(key, member.size, f"{member.size}:{member.crc32}") for key, member in self._members.items())

    def entries_in(self, folder: str) -> list[Entry]:
        return self._by_folder.get(folder, [])

    @cached_property
    def _by_folder(self) -> dict[str, list[Entry]]:
        folders: dict[str, list[Entry]] = {}
        for entry in self.entries():
            folders.setdefault(entry.key.rpartition("/")[0], []).append(entry)
        return folders

    def read(self, key: str) -> bytes:
        if key not in self._members:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.uri_of(key))
        member = self._members[key]
        with suppress(zlib.error, struct.error, FileNotFoundError):
            if zlib.crc32(content := self._unpack(member, member.size)) == member.crc32:
                return content
        if not self._store.exists(self._entry.key) or self._store.entry(self._entry.key) != self._entry:
            raise SourceChanged(self.uri)
        if member.blob:  # our own unpacked copy is at fault, so the sample must not be quarantined
            self.scratch.delete("archive.json")
            raise Damaged(f"{self.scratch.uri_of(member.blob)} is damaged or missing. Run again: it is unpacked anew.")
        raise OSError(errno.EBADMSG, "it is damaged in the archive")

    def read_listed(self, entry: Entry) -> bytes:
        return self.read(entry.key)

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        with suppress(zlib.error, struct.error):
            return bytearray(self._unpack(self._members[key], offset + length)[offset:])
        return bytearray()

    def _unpack(self, member: Member, most: int) -> bytes:
        store, key = (self.scratch, member.blob) if member.blob else (self._store, self._entry.key)
        if member.method == PLAIN:
            return bytes(store.read_range(key, member.offset, min(member.length, most)))
        length = min(member.length, 2 * most + _USUAL_HEADER_BYTES)
        head = store.read_range(key, member.offset, _USUAL_HEADER_BYTES + length)
        start = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(head))
        packed = head[start : start + length]
        if len(packed) < length:
            packed = store.read_range(key, member.offset + start, length)
        if member.method == zipfile.ZIP_STORED or not most:
            return bytes(packed[:most])
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, most)


def _write_index(store: Store, entry: Entry, scratch: Store) -> None:
    progress.note(f"Listing {entry.key}.")
    members = list_members(store, entry, scratch)
    if not store.exists(entry.key) or store.entry(entry.key) != entry:
        raise SourceChanged(store.uri_of(entry.key))
    columns = {name: [member[at] for member in members.values()] for at, name in enumerate(Member._fields)}
    table = pa.table({"key": [os.fsencode(key) for key in members], **columns})
    write_table(scratch, "members.parquet", "archive-index", table)
    record = {"uri": store.uri_of(entry.key), "size": entry.size, "signature": entry.signature}
    write_record(scratch, "archive.json", "archive-index", record)
