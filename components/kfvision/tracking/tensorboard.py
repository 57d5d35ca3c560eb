"""Scalars for TensorBoard."""

from collections.abc import Mapping

from kfvision.storage import Store
from kfvision.storage.mirror import Mirror


class Board:
    def __init__(self, store: Store, step: int) -> None:
        """What an earlier attempt wrote after `step` is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._mirror = Mirror(store)
        self._writer = SummaryWriter(str(self._mirror.folder), purge_step=step + 1, flush_secs=10)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def send(self) -> None:
        self._mirror.send()

    def close(self) -> None:
        self._writer.close()
        self._mirror.close()
