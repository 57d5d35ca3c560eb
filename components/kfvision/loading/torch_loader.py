"""Executes a plan with libjpeg-turbo and torch's resize."""

import math
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context, parent_process
from multiprocessing.util import Finalize

import simplejpeg
import torch
from torch import Tensor

from kfvision.datasets.pixels import raw_pixels
from kfvision.datasets.samples import Split
from kfvision.images import read_image
from kfvision.loading.pictures import Picture, read_pictures
from kfvision.loading.plan import Planned
from kfvision.loading.views import cut_view, join_padded, stack_padded
from kfvision.recipe.schema import Interpolation

_LEAST_SHARE = 8  # fewer samples are not worth the way to another process


class TorchLoader:
    """Threads will not do for a GPU. They fight its launcher for the GIL, and gave a third of a DataLoader's speed."""

    def __init__(self, split: Split, interpolation: Interpolation, processes: int, pins: bool = False) -> None:
        self._split, self._load, self._processes, self._pins = split, partial(_load, interpolation), processes, pins
        self._pool = _pool(processes) if processes > 1 else None

    def load(self, planned: Sequence[Planned]) -> Tensor:
        pictures = read_pictures(self._split, planned)
        if self._pool is None:
            return self._load(pictures)
        share = max(_LEAST_SHARE, math.ceil(len(pictures) / self._processes))
        shares = (pictures[at : at + share] for at in range(0, len(pictures), share))
        return join_padded(list(self._pool.map(self._load, shares)), self._pins)


def _load(interpolation: Interpolation, pictures: Sequence[Picture]) -> Tensor:
    cut = []
    for file, raw_size, views in pictures:
        if raw_size:
            pixels = raw_pixels(file, raw_size)
        elif file.startswith(b"\xff\xd8"):
            pixels = simplejpeg.decode_jpeg(file)  # Pillow's pixels, in three fifths of its time
        else:
            pixels = read_image(bytes(file))
        cut += [cut_view(pixels, view, interpolation) for view in views]
    return stack_padded(cut)


@cache
def _pool(processes: int) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(processes, get_context("fork"), initializer=_become_helper)
    # A worker waits for its children before Python's own exit handlers end them.
    Finalize(None, pool.shutdown, exitpriority=100)
    pool.submit(int).result()  # it forks now, and not from the thread that loads ahead
    return pool


def _become_helper() -> None:
    """It leaves its worker's process group, so that a step can be finished after a signal, and ends with the worker."""

    def end_with_worker() -> None:
        if worker := parent_process():
            worker.join()
            os._exit(0)

    torch.set_num_threads(1)
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its helpers with it when one has died
    threading.Thread(target=end_with_worker, daemon=True).start()
