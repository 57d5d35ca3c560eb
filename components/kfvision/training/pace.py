"""How long a training's parts take, and so how long its steps will, or how many fit into a time."""

from bisect import bisect_right
from dataclasses import dataclass

from kfvision.recipe.schema import Recipe
from kfvision.training.intervals import Intervals

_FORECAST_AFTER_STEPS, _FORECAST_AFTER_S = 3, 1.0


@dataclass(frozen=True)
class Pace:
    step_s: float
    validation_s: float
    checkpoint_s: float = 0.0  # for which a save holds up the steps

    def seconds(self, intervals: Intervals, after: int, last: int) -> float:
        """Of the steps after `after`, in a training that ends with `last`."""
        validations, saves = intervals.count_validations(after, last), intervals.count_saves(after, last)
        return (last - after) * self.step_s + validations * self.validation_s + saves * self.checkpoint_s

    def last_step_within(self, seconds: float, intervals: Intervals, after: int) -> int:
        """It may lie beyond the recipe's own end. It is `after` if not even one step fits."""
        candidates = range(after + 1, after + int(seconds / self.step_s) + 1)
        return after + bisect_right(candidates, seconds, key=lambda last: self.seconds(intervals, after, last))


def unsteady_steps(recipe: Recipe) -> int:
    """A worker's first steps are slower: they allocate memory, tune kernels and compile."""
    return 5 if recipe.train.compile else 2


def describe_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} hours"


class Forecast:
    """Says once, after the first steady steps, how long the rest will take."""

    def __init__(self, intervals: Intervals, val_samples: int, trained_share: float) -> None:
        recipe = intervals.recipe
        self._intervals, self._to_skip = intervals, unsteady_steps(recipe)
        self._steps, self._seconds = 0, 0.0
        # No validation may have run yet. It is forward passes, and a step adds two more for the layers that it trains.
        batches = val_samples / recipe.train.batch_size + recipe.train.precise_bn_batches
        self._validation_in_steps = batches * (2 if recipe.ema.decay else 1) / (1 + 2 * trained_share)
        self.note = ""

    def record_step(self, step: int, seconds: float) -> None:
        if self._to_skip:
            self._to_skip -= 1
            return
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        last = self._intervals.steps
        has_seen_enough = self._seconds >= _FORECAST_AFTER_S or self._steps >= last / 4
        if not self.note and self._steps >= _FORECAST_AFTER_STEPS and has_seen_enough and step < last:
            self.note = self._describe(step, last, self._seconds / self._steps)

    def _describe(self, step: int, last: int, step_s: float) -> str:
        seconds = Pace(step_s, step_s * self._validation_in_steps).seconds(self._intervals, step, last)
        count = self._intervals.count_validations(step, last) if self._validation_in_steps else 0
        validations = f", with {count:,} validation{'s' * (count > 1)}" if count else ""
        unless = ", unless it stops early" if self._intervals.recipe.early_stop.patience else ""
        return f"The rest of the training will take about {describe_duration(seconds)}{validations}{unless}."
