"""DALI's part in preparation: decode and resize on its CPU operators, so that prepare needs no GPU."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from kfvision.media.images import Pixels
from kfvision.recipe.schema import Interpolation

DALI_FILTERS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}


class DaliShrinker:
    def __init__(self, batch_size: int, threads: int, interpolation: Interpolation) -> None:
        self._batch_size, self._threads, self._interpolation = batch_size, threads, interpolation
        self._pipeline = self._build()

    def shrink(self, files: Sequence[bytes], sizes: Sequence[tuple[int, int]]) -> list[Pixels] | None:
        """The images as they are stored, not yet turned upright; None if DALI refuses any of them."""
        try:
            with _native_messages_dropped():
                self._pipeline.feed_input("files", [np.frombuffer(content, np.uint8) for content in files])
                self._pipeline.feed_input("sizes", np.array(sizes, np.float32))
                (images,) = self._pipeline.run()
        except (RuntimeError, ValueError):
            self._pipeline = self._build()  # DALI declares a pipeline invalid after any error
            return None
        return [np.array(images[index]) for index in range(len(files))]

    def _build(self) -> Any:
        pipeline = Pipeline(self._batch_size, self._threads, device_id=None, prefetch_queue_depth=1)
        with pipeline:
            images = fn.decoders.image(fn.external_source(name="files"), adjust_orientation=False)
            sizes = fn.external_source(name="sizes")
            pipeline.set_outputs(fn.resize(images, size=sizes, interp_type=DALI_FILTERS[self._interpolation]))
        pipeline.build()
        return pipeline


@contextmanager
def _native_messages_dropped() -> Iterator[None]:
    """The codecs complain straight to standard error and name no file; the quarantine list does that."""
    sys.stderr.flush()
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)
