"""Executes a plan with DALI: on the GPU where there is one, on its CPU operators otherwise.

The loading processes put a batch's inputs together. DALI's own threads decode it, in the worker.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from kfvision.data.loading.batch import to_device
from kfvision.data.loading.feed import DaliFailed
from kfvision.data.loading.plan import View
from kfvision.data.loading.processes import Carried, Carrier, StoredImage
from kfvision.data.loading.torch_loader import stack_padded
from kfvision.data.prepared.decoding import dali_filter
from kfvision.data.prepared.stored_form import raw_pixels
from kfvision.recipe.schema import Interpolation

_SAME = (1, 0, 0), (0, 1, 0)
_PIXELS_FOR_A_THREAD = 250_000  # in each batch. Even beside a GPU, the threads do part of the decoding


class _Inputs(NamedTuple):
    content: Carried  # the files, or the crops of raw pixels, end to end
    spans: list[tuple[int, int]]  # each view's part of it
    values: dict[str, NDArray[Any]]  # the pipeline's other inputs, with a row for each view
    has_warps: bool
    pixels: int  # as stored


class DaliLoader:
    depth = 2

    def __init__(self, is_raw: bool, interpolation: Interpolation, device: torch.device, most_threads: int) -> None:
        self._is_raw, self._interpolation, self._device = is_raw, interpolation, device
        self._most_threads = most_threads
        self._pipeline: Any = None
        self._capacity, self._warps, self._has_worked = 0, False, False

    def pack(self, images: Sequence[StoredImage], carrier: Carrier) -> _Inputs | None:
        views = [view for image in images for view in image.views]
        if not views:
            return None
        parts, spans, end = list[NDArray[np.uint8]](), list[tuple[int, int]](), 0
        for file, size, own in images:
            if self._is_raw:
                crops = (view.crop for view in own)
                found = [(raw_pixels(file, size)[y : y + h, x : x + w].ravel(), 1) for y, x, h, w in crops]
            else:
                found = [(np.frombuffer(file, np.uint8), len(own))]
            for part, uses in found:
                parts.append(part)
                spans += [(end, end + len(part))] * uses
                end += len(part)
        crops_yxhw = np.array([view.crop for view in views], np.int32)
        start, stop = np.array([_corners(view) for view in views], np.float32).swapaxes(0, 1).copy()
        values = {
            "crop_start": crops_yxhw[:, :2].copy(),
            "crop_size": crops_yxhw[:, 2:].copy(),
            "sizes": np.array([view.size_before_warp for view in views], np.float32),
            "start": start,
            "end": stop,
            "warps": np.array([view.warp.to_input if view.warp else _SAME for view in views], np.float32),
            "warped_sizes": np.array([view.size for view in views], np.float32),
        }
        pixels = sum(math.prod(image.size) * len(image.views) for image in images)
        content = carrier.carry(torch.from_numpy(np.concatenate(parts)))
        return _Inputs(content, spans, values, any(view.warp for view in views), pixels)

    def start(self, packed: _Inputs | None) -> Callable[[], Tensor]:
        if packed is None:
            return partial(to_device, stack_padded([]), self._device)
        content = np.asarray(packed.content)
        files = [content[start:end] for start, end in packed.spans]
        if self._is_raw:
            sizes = packed.values["crop_size"].tolist()
            files = [file.reshape(*size, 3) for file, size in zip(files, sizes, strict=True)]
        inputs: dict[str, Any] = {"files": files, **packed.values}
        with self._blaming_dali_at_first():
            lacks_room = len(files) > self._capacity
            if lacks_room or (packed.has_warps and not self._warps):
                if lacks_room:
                    self._capacity = max(len(files), 2 * self._capacity)
                self._warps |= packed.has_warps
                self._build(min(self._most_threads, len(files), math.ceil(packed.pixels / _PIXELS_FOR_A_THREAD)))
                self._prime({name: values[:1] for name, values in inputs.items()})
            self._feed(inputs)
            self._pipeline.schedule_run()
        return partial(self._take, self._pipeline, files)

    @contextmanager
    def _blaming_dali_at_first(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self._has_worked:
                raise
            raise DaliFailed(" ".join(str(error).split())) from error

    def _feed(self, inputs: dict[str, Any]) -> None:
        unused = ["crop_start", "crop_size"] if self._is_raw else []
        if not self._warps:
            unused += ["warps", "warped_sizes"]
        for name, values in inputs.items():
            if name not in unused:
                self._pipeline.feed_input(name, values)

    def _prime(self, inputs: dict[str, Any]) -> None:
        """A pipeline's first run is `depth` runs. After these, each batch that is fed is one run."""
        for _ in range(self.depth):
            self._feed(inputs)
        self._pipeline.schedule_run()
        for _ in range(self.depth):
            self._pipeline.share_outputs()
            self._pipeline.release_outputs()

    def _take(self, pipeline: Any, files: object) -> Tensor:
        """DALI reads `files` where they lie, so they are held until here. Only the loading thread waits."""
        with self._blaming_dali_at_first():
            images = pipeline.share_outputs()[0].as_tensor()
        batch = torch.empty(images.shape(), dtype=torch.uint8, device=self._device)
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        feed_ndarray(images, batch, cuda_stream=stream)
        if stream:
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # DALI reuses its buffer from here on
        pipeline.release_outputs()
        self._has_worked = True
        return batch.permute(0, 3, 1, 2)

    def _build(self, threads: int) -> None:
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()  # DALI has a pool of its own, and cannot use what torch keeps in reserve
        device_id = (self._device.index or 0) if on_gpu else None
        self._pipeline = Pipeline(self._capacity, threads, device_id=device_id, prefetch_queue_depth=self.depth)
        with self._pipeline:
            images = fn.external_source(name="files", layout="HWC" if self._is_raw else None, no_copy=True)
            if self._is_raw:
                images = images.gpu() if on_gpu else images
            else:
                images = fn.decoders.image_slice(
                    images,
                    *(fn.external_source(name=name) for name in ("crop_start", "crop_size")),
                    device="mixed" if on_gpu else "cpu",
                    axes=[0, 1],
                    normalized_anchor=False,
                    normalized_shape=False,
                )
            images = fn.resize(
                images,
                size=fn.external_source(name="sizes"),
                roi_start=fn.external_source(name="start"),
                roi_end=fn.external_source(name="end"),
                interp_type=dali_filter(self._interpolation),
            )
            if self._warps:
                matrices, sizes = fn.external_source(name="warps"), fn.external_source(name="warped_sizes")
                images = fn.warp_affine(images, matrix=matrices, size=sizes, fill_value=0)
            self._pipeline.set_outputs(fn.pad(images, axes=[0, 1]))
        self._pipeline.build()


def _corners(view: View) -> tuple[tuple[float, float], tuple[float, float]]:
    """The window's (y, x) corners within the crop. DALI mirrors when they are swapped, so one resize does it all."""
    top, left, height, width = view.window or (0, 0, *view.resize)
    y_scale, x_scale = view.crop.height / view.resize[0], view.crop.width / view.resize[1]
    first_x, last_x = (left + width, left) if view.flip else (left, left + width)
    return (top * y_scale, first_x * x_scale), ((top + height) * y_scale, last_x * x_scale)
