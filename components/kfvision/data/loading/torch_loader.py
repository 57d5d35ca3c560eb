"""Executes a plan with libjpeg-turbo and torch's resize, in the loading processes. Prediction shares the cutting."""

import io
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from kfvision.data.loading.batch import to_device
from kfvision.data.loading.plan import Region, View, Warp
from kfvision.data.loading.processes import Carried, Carrier, StoredImage
from kfvision.data.prepared.stored_form import raw_pixels
from kfvision.media.images import Pixels
from kfvision.recipe.schema import Interpolation


class TorchLoader:
    depth = 1

    def __init__(self, is_raw: bool, interpolation: Interpolation, device: torch.device) -> None:
        from simplejpeg import decode_jpeg  # a served model has this module, but not that library

        self._decode_jpeg = decode_jpeg
        self._is_raw, self._interpolation, self._device = is_raw, interpolation, device

    def pack(self, images: Sequence[StoredImage], carrier: Carrier) -> Carried:
        cut = []
        for file, size, views in images:
            if self._is_raw:
                pixels = raw_pixels(file, size)
            elif file.startswith(b"\xff\xd8"):
                pixels = self._decode_jpeg(file)  # Pillow's pixels, in three fifths of its time
            else:
                pixels = np.array(Image.open(io.BytesIO(file), formats=["PNG"]))  # prepare wrote it as upright RGB
            cut += [cut_view(pixels, view, self._interpolation) for view in views]
        return carrier.carry(stack_padded(cut).permute(0, 2, 3, 1))

    def start(self, packed: Carried) -> Callable[[], Tensor]:
        return partial(to_device, torch.as_tensor(packed).permute(0, 3, 1, 2), self._device)


def cut_view(pixels: Pixels, view: View, interpolation: Interpolation) -> Pixels:
    """With antialiasing, torch's uint8 resize follows Pillow's. NumPy slices in a tenth of torch's time."""
    pixels = _region(pixels, view.crop)
    if pixels.shape[:2] != view.resize:
        pixels = _as_pixels(interpolate(_as_batch(pixels), view.resize, mode=interpolation, antialias=True))
    if view.window:
        pixels = _region(pixels, view.window)
    if view.flip:
        pixels = _as_pixels(_as_batch(pixels).flip(-1))
    return _as_pixels(_warped(_as_batch(pixels), view.warp)) if view.warp else pixels


def stack_padded(images: Sequence[Pixels]) -> Tensor:
    """uint8 (images, 3, height, width), channels-last as the images are."""
    height, width = (max(image.shape[axis] for image in images) if images else 1 for axis in (0, 1))
    batch = torch.empty(len(images), height, width, 3, dtype=torch.uint8)
    if any(image.shape[:2] != (height, width) for image in images):
        batch.zero_()
    for place, image in zip(batch.numpy(), images, strict=True):
        place[: image.shape[0], : image.shape[1]] = image
    return batch.permute(0, 3, 1, 2)


def _warped(images: Tensor, warp: Warp) -> Tensor:
    matrix = torch.tensor(warp.to_input) * (2 / torch.tensor([[images.shape[3]], [images.shape[2]]]))
    ys, xs = (torch.arange(side) + 0.5 for side in warp.size)
    places = xs[:, None] * matrix[:, 0] + (ys[:, None, None] * matrix[:, 1] + matrix[:, 2] - 1)
    warped = grid_sample(images.float(), places[None], align_corners=False)
    return warped.round_().to(torch.uint8, memory_format=torch.channels_last)


def _region(pixels: Pixels, region: Region) -> Pixels:
    top, left, height, width = region
    return pixels[top : top + height, left : left + width]


def _as_batch(pixels: Pixels) -> Tensor:
    """With each pixel's channels side by side, the resize and the flip take their vectorised paths."""
    return torch.from_numpy(np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))


def _as_pixels(batch: Tensor) -> Pixels:
    return batch.numpy()[0].transpose(1, 2, 0)  # type: ignore[no-any-return]
