"""Executes a plan with DALI: on the GPU where there is one, on its CPU operators otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from kfvision.datasets.dali_decoding import DALI_FILTERS
from kfvision.datasets.pixels import raw_pixels
from kfvision.datasets.samples import Split
from kfvision.loading.pictures import Picture, read_pictures
from kfvision.loading.plan import Planned, View
from kfvision.loading.views import stack_padded
from kfvision.recipe.schema import Interpolation

_SAME = (1, 0, 0), (0, 1, 0)


class DaliLoader:
    def __init__(self, split: Split, interpolation: Interpolation, threads: int, device: torch.device) -> None:
        self._split, self._interpolation, self._threads, self._device = split, interpolation, threads, device
        self._pipeline: Any = None
        self._capacity, self._warps = 0, False

    def load(self, planned: Sequence[Planned]) -> Tensor:
        views = [view for _, plan in planned for view in plan.views]
        if not views:
            return stack_padded([])
        warps = self._warps or any(view.warp for view in views)
        if len(views) > self._capacity or warps != self._warps:
            self._capacity, self._warps = max(self._capacity, len(views)), warps
            self._pipeline = self._build()
        inputs: dict[str, Any] = {"sizes": np.array([view.size_before_warp for view in views], np.float32)}
        if warps:
            inputs["warps"] = np.array([view.warp.to_input if view.warp else _SAME for view in views], np.float32)
            inputs["warped_sizes"] = np.array([view.size for view in views], np.float32)
        inputs["start"], inputs["end"] = np.array([_corners(view) for view in views], np.float32).swapaxes(0, 1).copy()
        files = [array for one in read_pictures(self._split, planned) for array in [_array(one)] * len(one.views)]
        if self._split.is_raw:
            crops = (view.crop for view in views)
            inputs["files"] = [
                file[y : y + h, x : x + w].copy() for file, (y, x, h, w) in zip(files, crops, strict=True)
            ]
        else:
            crops_yxhw = np.array([view.crop for view in views], np.int32)
            inputs |= {"files": files, "crop_start": crops_yxhw[:, :2].copy(), "crop_size": crops_yxhw[:, 2:].copy()}
        for name, values in inputs.items():
            self._pipeline.feed_input(name, values)
        images = self._pipeline.run()[0].as_tensor()

        batch = torch.empty(images.shape(), dtype=torch.uint8, device=self._device)
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        feed_ndarray(images, batch, cuda_stream=stream)
        if stream:
            stream.synchronize()  # DALI may reuse its buffer in the next run. Only the loading thread waits here.
        return batch.permute(0, 3, 1, 2)

    def _build(self) -> Any:
        on_gpu = self._device.type == "cuda"
        device_id = (self._device.index or 0) if on_gpu else None
        pipeline = Pipeline(self._capacity, self._threads, device_id=device_id, prefetch_queue_depth=1)
        with pipeline:
            if self._split.is_raw:
                images = fn.external_source(name="files", layout="HWC")
                images = images.gpu() if on_gpu else images
            else:
                images = fn.decoders.image_slice(
                    *(fn.external_source(name=name) for name in ("files", "crop_start", "crop_size")),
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
                interp_type=DALI_FILTERS[self._interpolation],
            )
            if self._warps:
                matrices, sizes = fn.external_source(name="warps"), fn.external_source(name="warped_sizes")
                images = fn.warp_affine(images, matrix=matrices, size=sizes, fill_value=0)
            pipeline.set_outputs(fn.pad(images, axes=[0, 1]))
        pipeline.build()
        return pipeline


def _array(picture: Picture) -> np.ndarray:
    return raw_pixels(picture.file, picture.raw_size) if picture.raw_size else np.frombuffer(picture.file, np.uint8)


def _corners(view: View) -> tuple[tuple[float, float], tuple[float, float]]:
    """The window's (y, x) corners within the crop. DALI mirrors when they are swapped, so one resize does it all."""
    top, left, height, width = view.window or (0, 0, *view.resize)
    y_scale, x_scale = view.crop.height / view.resize[0], view.crop.width / view.resize[1]
    first_x, last_x = (left + width, left) if view.flip else (left, left + width)
    return (top * y_scale, first_x * x_scale), ((top + height) * y_scale, last_x * x_scale)
