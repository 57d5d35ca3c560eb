"""Reads source files and stores what the pools lack."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from kfvision.data.duplicates.fingerprints import fingerprint
from kfvision.data.prepared.decoding import ImageDecoder, Shrunk
from kfvision.data.prepared.shards import ORIGINALS, Geometry, ShardWriter
from kfvision.data.prepared.snapshot import PoolContents, Snapshot, SnapshotFile
from kfvision.data.prepared.stored_form import store_video
from kfvision.data.source.files import LabelledFile, read_file
from kfvision.data.source.index import SourceIndex
from kfvision.identity import sample_key
from kfvision.media.images import UnreadableImage
from kfvision.storage.parallel import CONNECTIONS
from kfvision.system.machine import usable_cores
from kfvision.workspace import mark_in_use

_SAVE_EVERY_S = 15  # what a kill can cost
_CHUNK_FILES = 128
_CHUNK_BYTES = 256 * 2**20
_Encoded = tuple[str, bytes, Geometry, bytes | None]  # a suffix, the content, its sizes and its fingerprint


class Ingest:
    def __init__(self, snapshot: Snapshot, count: int) -> None:
        self._snapshot, self._source = snapshot, snapshot.open_source()
        self._held = PoolContents.for_unread(snapshot, count)
        self._decoded_keys: set[bytes] = set()
        self._copied_keys: set[bytes] = set()
        self._threads = ThreadPoolExecutor(usable_cores())

    @property
    def decoded(self) -> int:
        return len(self._decoded_keys)

    def run(self, files: Sequence[LabelledFile], advance: Callable[[int], None]) -> list[SnapshotFile]:
        workspace, results, saved, saved_at = self._snapshot.workspace, [], 0, time.monotonic()
        index = SourceIndex(workspace, self._snapshot.source_uri)
        with (
            ShardWriter(workspace.shards(self._snapshot.form.id)) as pixels,
            ShardWriter(workspace.shards(ORIGINALS)) as originals,
            self._threads,
            ThreadPoolExecutor(usable_cores() if self._source.is_local else CONNECTIONS) as readers,
        ):

            def save(news: list[SnapshotFile]) -> None:
                pixels.flush()
                originals.flush()
                index.add((file.entry, key) for file, key, _ in news if key)
                mark_in_use(self._snapshot.store)

            try:
                for chunk in _chunks(files):
                    read = list(readers.map(self._read, chunk))
                    self._store_pixels({file.key: content for file, content in read if file.key}, pixels)
                    self._store_originals(read, originals)
                    results += [file for file, _ in read]
                    if time.monotonic() - saved_at > _SAVE_EVERY_S:
                        save(results[saved:])
                        saved, saved_at = len(results), time.monotonic()
                    advance(len(chunk))
            finally:
                save(results[saved:])
        self._held.pixels.save_new(pixels.written)
        self._held.originals.save_new(originals.written)
        return results

    @cached_property
    def _decoder(self) -> ImageDecoder:  # not built when every file turns out to be a renamed one
        return ImageDecoder(self._snapshot.form, self._threads, usable_cores())

    def _read(self, file: LabelledFile) -> tuple[SnapshotFile, bytes]:
        content = read_file(self._source, file.entry)
        if isinstance(content, UnreadableImage):
            return SnapshotFile(file, refusal=str(content)), b""
        return SnapshotFile(file, sample_key(content)), content

    def _store_pixels(self, contents: dict[bytes, bytes], writer: ShardWriter) -> None:
        keys = [key for key in contents if key not in self._held.refusals and key not in self._decoded_keys]
        if not keys:
            return
        self._decoded_keys.update(keys)
        files = [contents[key] for key in keys]
        if self._snapshot.form.is_video:
            results = self._threads.map(self._encode_video, files)
        else:
            results = self._threads.map(self._encode_image, self._decoder.shrink(files))
        for key, result in zip(keys, results, strict=True):
            if isinstance(result, UnreadableImage):
                self._held.refusals[key] = str(result)
                writer.refuse(key, str(result))
            else:
                writer.add(key, *result)

    def _encode_image(self, image: Shrunk | UnreadableImage) -> _Encoded | UnreadableImage:
        if isinstance(image, UnreadableImage):
            return image
        geometry = Geometry(image.pixels.shape[0], image.pixels.shape[1], *image.source_size, image.orientation)
        return *self._snapshot.form.encode(image.pixels), geometry, fingerprint(image.pixels)

    def _encode_video(self, content: bytes) -> _Encoded | UnreadableImage:
        try:
            return "clip", *store_video(content, self._snapshot.form)
        except UnreadableImage as error:
            return error.detached()

    def _store_originals(self, read: list[tuple[SnapshotFile, bytes]], writer: ShardWriter) -> None:
        for (file, key, _), content in read:
            if key and key not in self._copied_keys and self._held.lacks_original(key, file):
                self._copied_keys.add(key)
                writer.add(key, "bin", content)


def _chunks(files: Sequence[LabelledFile]) -> Iterator[list[LabelledFile]]:
    chunk: list[LabelledFile] = []
    size = 0
    for file in files:
        chunk.append(file)
        size += file.entry.size
        if len(chunk) == _CHUNK_FILES or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
