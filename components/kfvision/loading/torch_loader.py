"""Executes a plan with libjpeg-turbo and torch's resize."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import simplejpeg
import torch
from torch import Tensor

from kfvision.datasets.manifest import Split
from kfvision.datasets.pixels import raw_pixels
from kfvision.images import read_image
from kfvision.loading.plan import Planned
from kfvision.loading.views import cut_view, stack_padded
from kfvision.recipe.schema import Interpolation


class TorchLoader:
    def __init__(self, split: Split, interpolation: Interpolation, threads: int) -> None:
        self._split, self._interpolation = split, interpolation
        # Decoding and resizing release the GIL, so threads do what DataLoader needs processes and /dev/shm for.
        self._map = ThreadPoolExecutor(threads).map if threads > 1 else map

    def load(self, planned: Sequence[Planned]) -> Tensor:
        files = self._split.read(row for row, _ in planned)
        return stack_padded([view for views in self._map(self._views, planned, files) for view in views])

    def _views(self, planned: Planned, file: bytearray) -> list[Tensor]:
        if self._split.is_raw:
            pixels = raw_pixels(file, planned.row.sample.size)
        elif file.startswith(b"\xff\xd8"):
            pixels = simplejpeg.decode_jpeg(file)  # Pillow's pixels, in three fifths of its time
        else:
            pixels = read_image(bytes(file))
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        return [cut_view(image, view, self._interpolation) for view in planned.plan.views]
