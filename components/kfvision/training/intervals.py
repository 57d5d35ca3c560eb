"""A training's length, and at which steps things are due. All of it follows from the step alone."""

import math
from dataclasses import dataclass

from kfvision.recipe.schema import Recipe

_LEAST_AUTO_STEPS = 50
_DIGITS = 6  # 0.1 * 30 epochs must be 3, and not a hair more


@dataclass(frozen=True)
class Intervals:
    recipe: Recipe
    samples: int  # in the training split

    @property
    def steps(self) -> int:
        epochs = self.recipe.train.epochs
        steps = max(1, self.steps_in(1 if epochs == "auto" else epochs)) if epochs else 0
        return min(steps, self.recipe.train.max_steps or steps)

    def steps_in(self, count: float, unit: str = "epochs") -> int:
        return math.ceil(round(count * self._steps_per(unit), _DIGITS))

    def whole_periods(self, step: int, length: float = 1, unit: str = "epochs") -> int:
        """How many periods of this length are complete after `step`."""
        return math.floor(round(step / (length * self._steps_per(unit)), _DIGITS))

    def validates(self, step: int) -> bool:
        section = self.recipe.validation
        return self._is_due(step, section.every_steps, None if section.every_steps else section.every_epochs)

    def saves(self, step: int) -> bool:
        return self._is_due(step, self.recipe.checkpoint.every_steps, self.recipe.checkpoint.every_epochs)

    def logs(self, step: int) -> bool:
        return self._is_due(step, self.recipe.log.every_steps, None)

    def count_validations(self, after: int, last: int) -> int:
        """Those after the step `after`, in a training that ends with `last`."""
        section = self.recipe.validation
        return self._count_due(after, last, section.every_steps, None if section.every_steps else section.every_epochs)

    def count_saves(self, after: int, last: int) -> int:
        """One that is due both by steps and by epochs counts twice."""
        return self._count_due(after, last, self.recipe.checkpoint.every_steps, self.recipe.checkpoint.every_epochs)

    def _count_due(self, after: int, last: int, steps: int | None, epochs: float | None) -> int:
        by_steps = (last - 1) // steps - after // steps if steps else 0
        by_epochs = self.whole_periods(last - 1, epochs) - self.whole_periods(after, epochs) if epochs else 0
        return min(by_steps + by_epochs + 1, last - after)

    def _is_due(self, step: int, steps: int | None, epochs: float | None) -> bool:
        by_steps = steps is not None and step % steps == 0
        by_epochs = epochs is not None and self.whole_periods(step, epochs) > self.whole_periods(step - 1, epochs)
        return step > 0 and (by_steps or by_epochs or step == self.steps)

    def _steps_per(self, unit: str) -> float:
        train = self.recipe.train
        epoch = self.samples * train.epoch_share
        if train.epochs == "auto":
            epoch = max(epoch, _LEAST_AUTO_STEPS * train.batch_size)
        return {"epochs": epoch, "steps": train.batch_size, "samples": 1}[unit] / train.batch_size
