"""Cuts views with torch. The torch loader and prediction share this."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from kfvision.loading.plan import Region, View
from kfvision.recipe.schema import Interpolation


def cut_view(image: Tensor, view: View, interpolation: Interpolation) -> Tensor:
    """uint8 (3, height, width) in and out. With antialiasing, torch's uint8 resize follows Pillow's."""
    image = _region(image, view.crop)
    if image.shape[1:] != view.resize:
        image = interpolate(image[None], view.resize, mode=interpolation, antialias=True)[0]
    if view.window:
        image = _region(image, view.window)
    return image.flip(-1) if view.flip else image


def stack_padded(images: Sequence[Tensor]) -> Tensor:
    if all(image.shape == images[0].shape for image in images):
        return torch.stack(list(images))
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    batch = torch.zeros(len(images), 3, height, width, dtype=torch.uint8)
    for place, image in zip(batch, images, strict=True):
        place[:, : image.shape[1], : image.shape[2]] = image
    return batch


def _region(image: Tensor, region: Region) -> Tensor:
    top, left, height, width = region
    return image[:, top : top + height, left : left + width]
