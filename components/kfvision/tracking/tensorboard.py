"""Scalars for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path


class Board:
    def __init__(self, folder: Path, step: int) -> None:
        """What an earlier attempt wrote after `step` is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
