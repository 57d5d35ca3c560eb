"""Bytes to a model's input. It happens last, so that batches stay uint8 until they are on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalisation:
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = mean, std
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        """From levels of 0 to 255, as (..., 3, height, width), to float. A float32 input is overwritten."""
        if images.device not in self._constants:
            mean, std = (torch.tensor(values, device=images.device).view(3, 1, 1) for values in (self.mean, self.std))
            self._constants[images.device] = 1 / (255 * std), -mean / std
        scale, shift = self._constants[images.device]
        return images.float().mul_(scale).add_(shift)
