"""Executes a plan with DALI: on the GPU where there is one, on its CPU operators otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from kfvision.datasets.dali_decoding import DALI_FILTERS
from kfvision.datasets.manifest import Row, Split
from kfvision.loading.plan import Planned
from kfvision.recipe.schema import Interpolation

_REGION = {"axes": [0, 1], "normalized_anchor": False, "normalized_shape": False}


class DaliLoader:
    def __init__(self, split: Split, interpolation: Interpolation, threads: int, device: torch.device) -> None:
        self._split, self._interpolation, self._threads, self._device = split, interpolation, threads, device
        self._pipeline: Any = None
        self._capacity = 0

    def load(self, planned: Sequence[Planned]) -> Tensor:
        views = [view for _, plan in planned for view in plan.views]
        if len(views) > self._capacity:
            self._capacity = len(views)
            self._pipeline = self._build()
        crops = np.array([view.crop for view in views], np.int32)
        windows = np.array([view.window or (0, 0, *view.resize) for view in views], np.int32)
        inputs = {
            "files": [file for row, plan in planned for file in [self._file(row)] * len(plan.views)],
            "crop_start": crops[:, :2].copy(),
            "crop_size": crops[:, 2:].copy(),
            "resize": np.array([view.resize for view in views], np.float32),
            "window_start": windows[:, :2].copy(),
            "window_size": windows[:, 2:].copy(),
            "flip": np.array([view.flip for view in views], np.int32),
        }
        for name, values in inputs.items():
            self._pipeline.feed_input(name, values)
        images = self._pipeline.run()[0].as_tensor()

        batch = torch.empty(images.shape(), dtype=torch.uint8, device=self._device)
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        feed_ndarray(images, batch, cuda_stream=stream)
        if stream:
            stream.synchronize()  # DALI may reuse its buffer in the next run. Only the loading thread waits here.
        return batch.permute(0, 3, 1, 2)

    def _file(self, row: Row) -> np.ndarray:
        file = np.frombuffer(self._split.read(row), np.uint8)
        height, width = row.sample.size
        return file[-height * width * 3 :].reshape(height, width, 3) if self._split.is_raw else file

    def _build(self) -> Any:
        on_gpu = self._device.type == "cuda"
        device_id = (self._device.index or 0) if on_gpu else None
        pipeline = Pipeline(self._capacity, self._threads, device_id=device_id, prefetch_queue_depth=1)
        with pipeline:
            crop = fn.external_source(name="crop_start"), fn.external_source(name="crop_size")
            if self._split.is_raw:
                images = fn.slice(fn.external_source(name="files", layout="HWC"), *crop, **_REGION)
                images = images.gpu() if on_gpu else images
            else:
                files = fn.external_source(name="files")
                images = fn.decoders.image_slice(files, *crop, device="mixed" if on_gpu else "cpu", **_REGION)
            interpolation = DALI_FILTERS[self._interpolation]
            images = fn.resize(images, size=fn.external_source(name="resize"), interp_type=interpolation)
            window = fn.external_source(name="window_start"), fn.external_source(name="window_size")
            images = fn.slice(images, *window, dtype=types.UINT8, **_REGION)
            images = fn.flip(images, horizontal=fn.external_source(name="flip"))
            pipeline.set_outputs(fn.pad(images, axes=[0, 1]))
        pipeline.build()
        return pipeline
