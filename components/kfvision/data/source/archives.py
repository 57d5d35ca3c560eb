"""A zip or tar file, read as if it were a folder.

It is listed once, so that each member can be read by one ranged request. No member's name ever becomes a path.
"""

import bz2
import errno
import gzip
import io
import logging
import lzma
import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, Any, NamedTuple, cast

import pyarrow as pa

from kfvision.errors import InputError, SourceChanged
from kfvision.media.images import MAX_FILE_BYTES
from kfvision.storage import Entry, Store, open_file
from kfvision.storage.ranged_file import RangedFile
from kfvision.storage.records import Damaged, read_record, read_table, write_record, write_table
from kfvision.system.text import Undecodable, decode

log = logging.getLogger(__name__)

MAX_EXPANSION = 100
MAX_MEMBERS = 20_000_000
_PLAIN = -1  # a member's method, beside zip's own

_ALWAYS_ALLOWED_BYTES = 256 * 2**20
_UNICODE_PATH = 0x7075  # an extra field of zip
_BLOB_BYTES = 64 * 2**20
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field
_USUAL_HEADER_BYTES = 1024


class _ArchiveMember(NamedTuple):
    blob: str  # empty: it lies in the archive itself
    offset: int
    length: int
    method: int
    size: int
    crc32: int


class _Limits(NamedTuple):
    uri: str
    archive_bytes: int

    def check(self, unpacked_bytes: int, members: int = 0) -> None:
        if unpacked_bytes > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * self.archive_bytes):
            raise self.refusal(f"unpacks to more than the limit of {MAX_EXPANSION} times its size")
        if members > MAX_MEMBERS:
            raise self.refusal(f"has more than the limit of {MAX_MEMBERS:,} members")

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.uri} {cause}. Unpack it, and give the folder.")


class Archive:
    def __init__(self, scratch: Store) -> None:
        record = read_record(scratch, "archive.json", "archive-index")
        self.scratch, self.uri = scratch, record["uri"]
        self._store, name = open_file(self.uri)
        self._entry, self.is_local = Entry(name, record["size"], record["signature"]), self._store.is_local
        keys, *columns = read_table(scratch, "members.parquet", "archive-index").to_pydict().values()
        self._members = dict(zip(map(os.fsdecode, keys), map(_ArchiveMember, *columns), strict=True))

    @classmethod
    def index(cls, store: Store, entry: Entry, scratch: Store) -> "Archive":
        """`scratch` belongs to this version of the archive, which is listed again only if its index is damaged."""
        try:
            archive = cls(scratch)
        except Damaged:  # or not there yet
            _write_index(store, entry, scratch)
            archive = cls(scratch)
        # Each member is read for itself, so a link counts as much as the file that it leads to.
        members = archive._members.values()
        _Limits(archive.uri, entry.size).check(sum(member.size for member in members), len(members))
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
            content = self._unpack(member, member.size)
            if zlib.crc32(content) == member.crc32:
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
        try:
            return bytearray(self._unpack(self._members[key], offset + length)[offset:])
        except (zlib.error, struct.error):  # a whole read will say that it is damaged
            return bytearray()

    def _unpack(self, member: _ArchiveMember, most: int) -> bytes:
        store, key = (self.scratch, member.blob) if member.blob else (self._store, self._entry.key)
        if member.method == _PLAIN:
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


def is_archive(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06", *_DECOMPRESSORS)) or head[257:262] == b"ustar"


def _write_index(store: Store, entry: Entry, scratch: Store) -> None:
    log.info("Listing %s.", entry.key)
    members = _list_members(store, entry, scratch)
    if not store.exists(entry.key) or store.entry(entry.key) != entry:
        raise SourceChanged(store.uri_of(entry.key))
    columns = {name: [member[at] for member in members.values()] for at, name in enumerate(_ArchiveMember._fields)}
    table = pa.table({"key": [os.fsencode(key) for key in members], **columns})
    write_table(scratch, "members.parquet", "archive-index", table)
    record = {"uri": store.uri_of(entry.key), "size": entry.size, "signature": entry.signature}
    write_record(scratch, "archive.json", "archive-index", record)


def _list_members(store: Store, entry: Entry, scratch: Store) -> dict[str, _ArchiveMember]:
    """A compressed tar cannot be read from its middle, so its members are copied into blobs in `scratch`."""
    file, limits = io.BufferedReader(RangedFile(store, entry), 8 * 2**20), _Limits(store.uri_of(entry.key), entry.size)
    head = file.peek(8)
    try:
        if head.startswith(b"PK") and head[257:262] != b"ustar":
            return _list_zip(file, limits)
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        return _list_tar(_TarStream(opener(file) if opener else file, limits), limits, scratch if opener else None)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError) as error:
        raise InputError(f"{limits.uri} is no whole zip or tar file ({error}). Copy it again.") from None


def _list_zip(file: IO[bytes], limits: _Limits) -> dict[str, _ArchiveMember]:
    try:
        infos = zipfile.ZipFile(file).infolist()
    except NotImplementedError as error:
        raise limits.refusal(f"cannot be read ({error})") from None
    except UnicodeDecodeError as error:
        raise _unstated_code_page(error.object, limits) from None
    limits.check(sum(info.file_size for info in infos), len(infos))
    members = {}
    for info in infos:
        name = _name_in_zip(info, limits)
        if name.endswith(("/", "\\")):
            continue
        if info.flag_bits & 1:
            raise limits.refusal("has a password")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise limits.refusal("is compressed by another method than Deflate")
        members[_key(name.replace("\\", "/"))] = _ArchiveMember(
            "", info.header_offset, info.compress_size, info.compress_type, info.file_size, info.CRC
        )
    return members


def _name_in_zip(info: zipfile.ZipInfo, limits: _Limits) -> str:
    """Names are UTF-8, with or without the flag that says so: macOS and Linux leave it out."""
    if info.flag_bits & 0x800:
        return info.filename
    raw = info.orig_filename.encode("cp437")  # undoes zipfile's own reading
    try:
        return decode(_unicode_path(info.extra, raw) or raw, limits.uri)
    except Undecodable:
        raise _unstated_code_page(raw, limits) from None


def _unstated_code_page(name: bytes, limits: _Limits) -> InputError:
    return limits.refusal(f"has names in a code page that it does not state, such as {ascii(name)[1:]}")


def _unicode_path(extra: bytes, raw_name: bytes) -> bytes | None:
    """The field in which a zip states a name again, as UTF-8. zipfile reads it only from Python 3.12 on."""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == _UNICODE_PATH and extra[5:9] == zlib.crc32(raw_name).to_bytes(4, "little"):
            return extra[9 : 4 + length]
        extra = extra[4 + length :]
    return None


def _list_tar(stream: "_TarStream", limits: _Limits, scratch: Store | None) -> dict[str, _ArchiveMember]:
    members: dict[str, _ArchiveMember] = {}
    links: dict[str, str] = {}
    blob, blobs, total = bytearray(), 0, 0
    with tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8") as tar:
        for info in iter(tar.next, None):
            tar.members.clear()  # type: ignore[attr-defined]  # or it would keep each header, of perhaps millions
            key, total = _key(info.name), total + info.size
            limits.check(total, len(members) + len(links))
            if info.islnk() or info.issym():
                links[key] = _key(posixpath.join(posixpath.dirname(key) if info.issym() else "", info.linkname))
            elif info.issparse():
                raise limits.refusal(f"holds the sparse file {key}")
            elif info.isfile():
                file = tar.extractfile(info) if info.size <= MAX_FILE_BYTES else None
                content = file.read() if file else b""
                place = (f"blob-{blobs}", len(blob)) if scratch else ("", info.offset_data)
                members[key] = _ArchiveMember(*place, len(content), _PLAIN, info.size, zlib.crc32(content))
                if scratch:
                    blob += content
                if scratch and len(blob) >= _BLOB_BYTES:
                    scratch.write(f"blob-{blobs}", bytes(blob))
                    blob, blobs = bytearray(), blobs + 1
    if stream.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile takes a missing or damaged header for the end too
        raise tarfile.ReadError("a header is missing or damaged")
    while stream.read(2**20):  # the compression's own checksum comes last
        pass
    if scratch:
        scratch.write(f"blob-{blobs}", bytes(blob))
    for key, target in links.items():
        if target not in members and not posixpath.basename(key).startswith("."):
            raise limits.refusal(f"has the link {key}, which leads to no file in it")
    return members | {key: members[target] for key, target in links.items() if target in members}


def _key(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")[1:]


class _TarStream:
    """A tar's unpacked bytes for tarfile, which reads them in order. They count towards the limit as they pass."""

    def __init__(self, file: IO[bytes], limits: _Limits) -> None:
        self._file, self._limits, self._at = file, limits, 0
        self.last_read = b""

    def tell(self) -> int:
        return self._at

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        if offset < self._at:
            raise tarfile.ReadError("a member has a negative size")
        for _ in self._parts(offset - self._at):
            pass

    def read(self, size: int) -> bytes:
        self.last_read = b"".join(self._parts(size))
        return self.last_read

    def _parts(self, size: int) -> Iterator[bytes]:
        """A header may state any size, so no more is asked for at once than the limit can stop."""
        end = self._at + size
        while self._at < end:
            part = self._file.read(min(end - self._at, 2**20))
            if not part:
                return
            self._at += len(part)
            self._limits.check(self._at)
            yield part
