"""Executes a plan with torchvision's decoders and torch's resize."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torchvision.io import decode_image

from kfvision.datasets.manifest import Split
from kfvision.loading.plan import Planned
from kfvision.loading.views import cut_view, stack_padded
from kfvision.recipe.schema import Interpolation


class TorchLoader:
    def __init__(self, split: Split, interpolation: Interpolation, threads: int) -> None:
        self._split, self._interpolation = split, interpolation
        # Decoding and resizing release the GIL, so threads do what DataLoader needs processes and /dev/shm for.
        self._map = ThreadPoolExecutor(threads).map if threads > 1 else map

    def load(self, planned: Sequence[Planned]) -> Tensor:
        return stack_padded([view for views in self._map(self._views, planned) for view in views])

    def _views(self, planned: Planned) -> list[Tensor]:
        file = torch.frombuffer(self._split.read(planned.row), dtype=torch.uint8)
        if self._split.is_raw:
            height, width = planned.row.sample.size
            image = file[-height * width * 3 :].view(height, width, 3).permute(2, 0, 1)
        else:
            image = decode_image(file)
        return [cut_view(image, view, self._interpolation) for view in planned.plan.views]
