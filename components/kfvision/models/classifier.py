"""A network that takes bytes, so that batches stay uint8 until they are on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        mean_rgb, std_rgb = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
        self.register_buffer("scale", 1 / (255 * std_rgb))
        self.register_buffer("shift", -mean_rgb / std_rgb)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 (batch, 3, height, width) to (batch, classes) logits."""
        logits: Tensor = self.network(images.float().mul_(self.scale).add_(self.shift))
        return logits
