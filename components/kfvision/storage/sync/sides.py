"""What a sync needs of its source and of its target, and how it checks a copy."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from kfvision.storage import Entry
from kfvision.storage.parallel import Part
from kfvision.storage.sync.journal import Journal

SHA256_MARK = "kfvision-sha256"  # in an object's metadata


class FileFault(Exception):
    """One file cannot be copied, and the others can. The message has the cause and the remedy."""


class FileChanged(Exception):
    """The file is no longer as it was listed."""


class ChecksumMismatch(Exception):
    def __init__(self, sha256: str) -> None:
        self.sha256 = sha256


class Checksums(NamedTuple):
    """What a file's content must hash to, as far as its side knows."""

    sha256: str = ""
    etag: str = ""  # only a hint: servers make it from MD5s, and do not promise to
    part_bytes: int = 0  # of a multipart ETag

    @classmethod
    def from_answer(cls, answer: Mapping[str, Any]) -> "Checksums":
        sha256, etag = answer["Metadata"].get(SHA256_MARK, ""), answer["ETag"].strip('"').lower()
        is_encrypted = answer.get("ServerSideEncryption", "AES256") != "AES256"
        # A plain MD5 counts beside our own hash, which is stale if another tool has rewritten the object.
        is_usable = re.fullmatch(r"[0-9a-f]{32}" + ("" if sha256 else r"(-\d+)?"), etag) and not is_encrypted
        return cls(sha256, etag if is_usable else "")


class Side(Protocol):
    def list(self, as_target: bool) -> dict[str, Entry]: ...

    def entry(self, key: str) -> Entry: ...

    def read(self, entry: Entry, again: bool) -> tuple[bytes, Checksums]:
        """A small file, maybe again after its content did not match."""

    def read_part(self, entry: Entry, offset: int, length: int) -> Part: ...

    def expected(self, entry: Entry) -> Checksums: ...

    def sha256(self, entry: Entry, trusts_mark: bool = False) -> str:
        """The mark is the hash in an object's metadata, which some tools keep when they rewrite the object."""

    def md5(self, entry: Entry) -> str:
        """A bucket gives the ETag, which need not be an MD5. So only a match says anything."""

    def write(self, key: str, content: bytes, sha256: str) -> str:
        """Gives the new signature."""

    def write_large(self, key: str, source: "Side", entry: Entry, large: "LargeCopy") -> str:
        """It goes on from an earlier try, and gives the file its name only once `large.finish` has passed."""

    def flush(self, keys: Iterable[str]) -> None:
        """After this, these files outlast a power cut under their names."""

    def delete(self, entry: Entry) -> None: ...


class Verifier:
    """Checks a copy against its checksums. It is fed the content in order."""

    def __init__(self, expected: Checksums, earlier_read: str = "") -> None:
        self._expected, self._earlier_read = expected, earlier_read
        self._sha256, self._parts, self._in_part = hashlib.sha256(), [hashlib.md5(usedforsecurity=False)], 0

    def update(self, content: Part) -> None:
        self._sha256.update(content)
        rest, part_bytes = memoryview(content), self._expected.part_bytes
        while rest and self._expected.etag:
            if part_bytes and self._in_part == part_bytes:
                self._parts.append(hashlib.md5(usedforsecurity=False))
                self._in_part = 0
            taken = rest[: part_bytes - self._in_part] if part_bytes else rest
            self._parts[-1].update(taken)
            self._in_part, rest = self._in_part + len(taken), rest[len(taken) :]

    @property
    def sha256(self) -> str:
        return self._sha256.hexdigest()

    def finish(self) -> bool:
        """Whether a checksum vouches for the content. Against an ETag, two reads that agree have the last word."""
        sha256, etag, _ = self._expected
        if sha256 == self.sha256 or (etag and etag == self._etag()):
            return True
        if sha256 or (etag and self._earlier_read != self.sha256):
            raise ChecksumMismatch(self.sha256)
        return False

    def _etag(self) -> str:
        if "-" not in self._expected.etag:
            return self._parts[0].hexdigest()
        joined = b"".join(part.digest() for part in self._parts)
        return f"{hashlib.md5(joined, usedforsecurity=False).hexdigest()}-{len(self._parts)}"


class LargeCopy:
    """One try at copying a large file."""

    def __init__(
        self, expected: Checksums, verifier: Verifier, journal: Journal, advance: Callable[[int], None]
    ) -> None:
        self.sha256, self.journal, self.is_verified = expected.sha256, journal, False
        self._verifier, self._advance = verifier, advance

    def on_part(self, content: Part) -> None:
        self._verifier.update(content)
        self._advance(len(content))

    def finish(self) -> None:
        self.is_verified = self._verifier.finish()
