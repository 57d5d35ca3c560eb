"""Cuts views with torch. The torch loader and prediction share this."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from kfvision.loading.plan import Region, View, Warp
from kfvision.recipe.schema import Interpolation


def cut_view(image: Tensor, view: View, interpolation: Interpolation) -> Tensor:
    """uint8 (3, height, width) in and out. With antialiasing, torch's uint8 resize follows Pillow's."""
    images = _region(image[None], view.crop)
    if images.shape[2:] != view.resize:
        # With each pixel's channels side by side, the resize and the flip take their vectorised paths.
        images = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        images = interpolate(images, view.resize, mode=interpolation, antialias=True)
    if view.window:
        images = _region(images, view.window)
    images = images.flip(-1) if view.flip else images
    return (_warped(images, view.warp) if view.warp else images)[0]


def stack_padded(images: Sequence[Tensor]) -> Tensor:
    """The batch is channels-last, as the images are."""
    height, width = (max(image.shape[axis] for image in images) if images else 1 for axis in (1, 2))
    batch = torch.empty(len(images), 3, height, width, dtype=torch.uint8, memory_format=torch.channels_last)
    if any(image.shape != batch.shape[1:] for image in images):
        batch.zero_()
    for place, image in zip(batch, images, strict=True):
        place[:, : image.shape[1], : image.shape[2]] = image
    return batch


def join_padded(batches: Sequence[Tensor], pins: bool) -> Tensor:
    """With `pins`, in memory from which a GPU copies by itself."""
    if len({batch.shape[1:] for batch in batches}) > 1:
        return stack_padded([image for batch in batches for image in batch])
    shape = sum(map(len, batches)), *batches[0].shape[2:], 3
    joined = torch.empty(shape, dtype=torch.uint8, pin_memory=pins)
    return torch.cat([batch.permute(0, 2, 3, 1) for batch in batches], out=joined).permute(0, 3, 1, 2)


def _warped(images: Tensor, warp: Warp) -> Tensor:
    matrix = torch.tensor(warp.to_input) * (2 / torch.tensor([[images.shape[3]], [images.shape[2]]]))
    ys, xs = (torch.arange(side) + 0.5 for side in warp.size)
    places = xs[:, None] * matrix[:, 0] + (ys[:, None, None] * matrix[:, 1] + matrix[:, 2] - 1)
    return grid_sample(images.float(), places[None], align_corners=False).round_().to(torch.uint8)


def _region(image: Tensor, region: Region) -> Tensor:
    top, left, height, width = region
    return image[..., top : top + height, left : left + width]
