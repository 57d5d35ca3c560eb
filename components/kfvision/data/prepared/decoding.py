"""Decodes and shrinks source files in parallel: by DALI where it can, by Pillow otherwise."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from kfvision.data.prepared.stored_form import StoredForm
from kfvision.media.images import (
    Pixels,
    UnreadableImage,
    exif_orientation,
    open_header,
    pixels_in,
    read_oriented,
    room_for,
    turn_upright,
)
from kfvision.recipe.schema import Interpolation

_PILLOW_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_DALI_BATCH = 64
_DALI_BATCH_PIXELS = 150_000_000  # a batch is decoded at full size before it is shrunk
_PNG_CHUNKS_THAT_MAY_ROTATE = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_CODEC_MESSAGE = re.compile(
    rb"(?m)(\x1b\[0;3\dm\[(ERROR|WARNING)\] |^(libpng |Corrupt JPEG|Premature end of JPEG|\[ ?(WARN|ERROR):\d)).*\n"
)
_REDIRECTING = threading.Lock()


class Shrunk(NamedTuple):
    pixels: Pixels
    source_size: tuple[int, int]  # upright height and width
    orientation: int


class _Header(NamedTuple):
    position: int
    height: int
    width: int
    orientation: int


class ImageDecoder:
    def __init__(self, form: StoredForm, threads: Executor, thread_count: int) -> None:
        self._form, self._threads, self._filter = form, threads, _PILLOW_FILTERS[form.interpolation]
        self._dali = _DaliShrinker(thread_count, form.interpolation) if form.decoder == "dali" else None

    def shrink(self, files: Sequence[bytes]) -> list[Shrunk | UnreadableImage]:
        results: dict[int, Shrunk | UnreadableImage] = {}
        if self._dali:
            for batch in _dali_batches(files):
                results |= self._shrink_with_dali(files, batch)
        # Pillow takes the rest, and has the last word on what DALI refused: its errors say what is wrong.
        rest = [position for position in range(len(files)) if position not in results]
        results.update(zip(rest, self._threads.map(self._shrink_with_pillow, [files[i] for i in rest]), strict=True))
        return [results[position] for position in range(len(files))]

    def _shrink_with_dali(self, files: Sequence[bytes], batch: list[_Header]) -> dict[int, Shrunk]:
        assert self._dali
        sizes = [self._form.size_for(header.height, header.width) for header in batch]
        images = self._dali.shrink([files[header.position] for header in batch], sizes)
        if images is None:  # one bad file loses the batch and is not named, so halve until it stands alone
            if len(batch) == 1:
                return {}
            half = len(batch) // 2
            return self._shrink_with_dali(files, batch[:half]) | self._shrink_with_dali(files, batch[half:])
        return {
            position: _upright(pixels, height, width, orientation)
            for (position, height, width, orientation), pixels in zip(batch, images, strict=True)
        }

    def _shrink_with_pillow(self, content: bytes) -> Shrunk | UnreadableImage:
        shrunk = self._shrink_draft(content) if self._form.decoder == "draft" else None
        if shrunk:
            return shrunk
        try:
            with room_for(pixels_in(content)):
                return self._shrink_whole(content)
        except UnreadableImage as error:
            return error.detached()

    def _shrink_whole(self, content: bytes) -> Shrunk:
        pixels, orientation = read_oriented(content)
        source_size = pixels.shape[0], pixels.shape[1]
        height, width = self._form.size_for(*source_size)
        image = Image.fromarray(pixels).resize((width, height), self._filter)
        return Shrunk(np.asarray(image), source_size, orientation)

    def _shrink_draft(self, content: bytes) -> Shrunk | None:
        """None for all but a sound RGB JPEG of more than one block."""
        try:
            image = open_header(content)
            if image.format not in ("JPEG", "MPO") or image.mode != "RGB" or min(image.size) <= 8:
                return None
            height, width = self._form.size_for(image.height, image.width)
            # libjpeg has vector code only for these. Its other eighths are slower than not scaling at all.
            divisor = max(one for one in (1, 2, 4, 8) if one * height <= image.height and one * width <= image.width)
            least = {"min_height": -(-image.height // divisor), "min_width": -(-image.width // divisor)}
            # A progressive file is held whole, at whatever scale it is decoded.
            with room_for(image.height * image.width // (1 if "progressive" in image.info else divisor**2)):
                draft = simplejpeg.decode_jpeg(content, "RGBX", **least)
        except (UnreadableImage, ValueError):  # a full decoding will say what is wrong
            return None
        # libjpeg scales by eighths and rounds up, so the picture may end inside the last pixel.
        scale = (
            min(8 * side // whole for side, whole in zip(draft.shape, (image.height, image.width), strict=False)) / 8
        )
        extent = 0, 0, min(image.width * scale, draft.shape[1]), min(image.height * scale, draft.shape[0])
        shrunk = Image.frombuffer("RGBX", draft.shape[1::-1], draft).resize((width, height), self._filter, extent)
        pixels = np.frombuffer(shrunk.tobytes("raw", "RGB"), np.uint8).reshape(height, width, 3)
        return _upright(pixels, image.height, image.width, exif_orientation(image))


def dali_filter(interpolation: Interpolation) -> Any:
    from nvidia.dali import types

    return {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}[interpolation]


class _DaliShrinker:
    """It uses DALI's CPU operators, so that prepare needs no GPU."""

    def __init__(self, threads: int, interpolation: Interpolation) -> None:
        self._threads, self._interpolation = threads, interpolation
        self._pipeline = self._build()

    def shrink(self, files: Sequence[bytes], sizes: Sequence[tuple[int, int]]) -> list[Pixels] | None:
        """The images as they are stored, not yet turned upright; None if DALI refuses any of them."""
        try:
            self._pipeline.feed_input("files", [np.frombuffer(content, np.uint8) for content in files])
            self._pipeline.feed_input("sizes", np.array(sizes, np.float32))
            with _codec_messages_dropped():
                (images,) = self._pipeline.run()
        except (RuntimeError, ValueError):
            self._pipeline = self._build()  # DALI declares a pipeline invalid after any error
            return None
        return [np.array(images[index]) for index in range(len(files))]

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn

        pipeline = Pipeline(_DALI_BATCH, self._threads, device_id=None, prefetch_queue_depth=1)
        with pipeline:
            images = fn.decoders.image(fn.external_source(name="files"), adjust_orientation=False)
            sizes = fn.external_source(name="sizes")
            pipeline.set_outputs(fn.resize(images, size=sizes, interp_type=dali_filter(self._interpolation)))
        pipeline.build()
        return pipeline


def _upright(pixels: Pixels, height: int, width: int, orientation: int) -> Shrunk:
    """The height and width are the source's, as it is stored."""
    source_size = (width, height) if orientation >= 5 else (height, width)
    return Shrunk(turn_upright(pixels, orientation), source_size, orientation)


def _dali_batches(files: Sequence[bytes]) -> list[list[_Header]]:
    batches: list[list[_Header]] = []
    pixels = 0
    for position, content in enumerate(files):
        header = _header_if_plain(position, content)
        if header is None:
            continue
        pixels += header.height * header.width
        if not batches or len(batches[-1]) == _DALI_BATCH or pixels > _DALI_BATCH_PIXELS:
            batches.append([])
            pixels = header.height * header.width
        batches[-1].append(header)
    return batches


def _header_if_plain(position: int, content: bytes) -> _Header | None:
    """DALI gets only the files for which it gives the pixels of `read_image`, which serving uses."""
    try:
        image = open_header(content)
    except UnreadableImage:
        return None
    if image.mode not in ("RGB", "L") or image.has_transparency_data:
        return None
    if image.format in ("JPEG", "MPO"):
        return _Header(position, image.height, image.width, exif_orientation(image))
    if image.format == "PNG" and not any(chunk in content for chunk in _PNG_CHUNKS_THAT_MAY_ROTATE):
        return _Header(position, image.height, image.width, 1)
    return None


@contextmanager
def _codec_messages_dropped() -> Iterator[None]:
    """DALI's codecs complain straight to standard error and name no file, which the quarantine list does.

    Whatever else is written there meanwhile, as by the caller's other threads, is passed on afterwards.
    """
    with _REDIRECTING, tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as standard_error:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(standard_error.fileno(), 2)
            held.seek(0)
            standard_error.write(_CODEC_MESSAGE.sub(b"", held.read()))
