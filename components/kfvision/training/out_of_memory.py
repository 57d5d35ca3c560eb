"""Recognises each library's out-of-memory error, and works out how many samples to try next."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from kfvision.data.loading.feed import DaliFailed
from kfvision.training.activity import FEATURES, SAVING, VALIDATING
from kfvision.training.auto_settings import micro_batch_size
from kfvision.training.training_folder import STEP, VALIDATION

if TYPE_CHECKING:
    from kfvision.training.run import Run

# Only torch's allocators on a device raise OutOfMemoryError. The others raise a RuntimeError.
_WORDS = re.compile(
    r"out of memory"  # CUDA's runtime and driver, NCCL, MPS and Ascend
    r"|can't allocate (\d+ bytes|memory)|CUDA allocation failed"  # DALI, and torch on a CPU
    r"|_STATUS_\w*ALLOC\w*_FAIL",  # cuBLAS, cuDNN and nvJPEG
    re.IGNORECASE,
)


class TooManySamples(Exception):
    """Memory ran out with so many at a time, in a step or in a validation."""

    def __init__(self, part: str, samples: int, fewest: int) -> None:
        where = "a validation" if part == VALIDATION else "a step"
        noun = "samples" if samples > 1 else "sample"
        super().__init__(f"ran out of memory in {where}, with {samples} {noun} at a time")
        self.smaller = {part: (samples + 1) // 2} if samples > fewest else {}


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    says_so = isinstance(error, RuntimeError) and _WORDS.search(str(error)) is not None
    return says_so or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


@contextmanager
def counting_samples_if_memory_runs_out(run: "Run") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        train, workers, phase = run.task.recipe.train, run.world.size, run.world.activity.phase
        if not is_out_of_memory(error) or phase == SAVING:
            raise
        if phase in (VALIDATING, FEATURES):
            raise TooManySamples(VALIDATION, run.settings.val_batch_size, 1) from error
        if isinstance(error, DaliFailed) or run.needs_probe:  # smaller micro-batches would not leave more room
            raise
        fewest = micro_batch_size(train, workers, train.batch_size // workers)  # 2 where the shares are uneven
        raise TooManySamples(STEP, micro_batch_size(train, workers, run.settings.micro_batches), fewest) from error
