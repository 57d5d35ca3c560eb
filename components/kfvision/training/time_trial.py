"""What the workers do in the trial of a time budget: they time steps, a validation and a save, and keep no weights."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from kfvision.data.loading.feed import StepInput
from kfvision.errors import Stopped
from kfvision.training.loop import take_step
from kfvision.training.out_of_memory import counting_samples_if_memory_runs_out
from kfvision.training.pace import Pace, unsteady_steps
from kfvision.training.run import Run

_STEPS_SHARE, _MOST_STEPS_S = 0.05, 60  # of the budget, for the steady steps
_VALIDATION_SHARE, _MOST_VALIDATION_S = 0.02, 20
_LEAST_ROUNDS, _LEAST_BATCHES = 3, 3
_ROUND_S = 0.25  # only a round's end waits for the device, so quick steps are timed several at once
_OUTLIER = 3  # times the median. Such a round has compiled something


def time_training(run: Run, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
    """Gives the trial's result, or None if a stop came first."""
    with closing(run):
        try:
            with counting_samples_if_memory_runs_out(run):
                run.start_loading()
                return _time_parts(run, should_stop)
        except Stopped:
            return None


def _time_parts(run: Run, should_stop: Callable[[], bool]) -> dict[str, Any]:
    """`spared_s` is the time of all that the training itself does not repeat, or repeats at its pace."""
    budget_s, started = 60 * (run.task.recipe.train.time_budget_minutes or 0), time.perf_counter()
    if run.needs_probe:
        run.fit_probe(should_stop)
    features_s = run.probing.computing_s if run.probing else 0.0
    result = {"id": run.job.id, "first_step": run.history.step, "probe": run.history.probe, "features_s": features_s}
    if run.history.step == run.job.steps or (run.probing and _seconds_since(started, run) >= budget_s):
        return result | {"pace": None, "spared_s": features_s}

    step_s = _time_steps(run, should_stop, min(budget_s * _STEPS_SHARE, _MOST_STEPS_S))
    steps_s = step_s * (run.history.step - run.resumed_from_step)
    validation_s, validated_s = _time_validation(
        run, should_stop, min(budget_s * _VALIDATION_SHARE, _MOST_VALIDATION_S)
    )
    pace = Pace(step_s, validation_s, _time_checkpoint(run))
    return result | {"pace": asdict(pace), "spared_s": features_s + steps_s + validated_s}


def _seconds_since(started: float, run: Run) -> float:
    """By the first worker's clock, so that all decide alike."""
    return run.world.gather(time.perf_counter() - started)[0]


def _time_steps(run: Run, should_stop: Callable[[], bool], allowed_s: float) -> float:
    rounds: list[tuple[int, float]] = []  # the steps of each, and their seconds
    steady, size = rounds[:], 1
    while left := run.job.steps - run.history.step:
        steps, started = min(size, left), time.perf_counter()
        for _ in range(steps):
            take_step(run, should_stop)
        run.record_losses()
        rounds.append((steps, _seconds_since(started, run)))
        steady = rounds[unsteady_steps(run.task.recipe) :]
        if len(steady) >= _LEAST_ROUNDS and sum(seconds for _, seconds in steady) >= allowed_s:
            break
        if steady and rounds[-1][1] < _ROUND_S:
            size *= 2
    return mean_step_s(steady or rounds[-1:])


def mean_step_s(rounds: list[tuple[int, float]]) -> float:
    """A mean, since a task's steps may differ in size. It leaves out the rounds that are far slower than most."""
    usual = statistics.median_low(seconds / steps for steps, seconds in rounds)
    kept = [(steps, seconds) for steps, seconds in rounds if seconds / steps <= _OUTLIER * usual]
    return sum(seconds for _, seconds in kept) / sum(steps for steps, _ in kept)


def _time_validation(run: Run, should_stop: Callable[[], bool], allowed_s: float) -> tuple[float, float]:
    """Gives the seconds of a whole one, and those that were spent here on validating."""
    validation, started = run.validation, time.perf_counter()
    batches = _FirstBatches(validation.feed, allowed_s)
    # A stop is left to the end, since with a count of 1 the other workers would not hear of it.
    replace(validation, feed=batches, count=min(validation.count, 1)).run(lambda: False)
    before_s, spent_s = batches.started - started, batches.ended - started
    whole_s = before_s + batches.seconds_for(sum(map(len, run.val_plan.batches)))
    if all(run.world.gather(batches.is_whole and spent_s < allowed_s)):  # so there is time to measure all of it
        started = time.perf_counter()
        validation.run(should_stop)
        whole_s = time.perf_counter() - started
        spent_s += whole_s
    times, stops = zip(*run.world.gather((whole_s, should_stop())), strict=True)
    if any(stops):
        raise Stopped
    return max(times), spent_s


class _FirstBatches:
    """A feed's batches, for as long as there is time."""

    def __init__(self, feed: Iterable[StepInput], allowed_s: float) -> None:
        self._feed, self._allowed_s = feed, allowed_s
        self._marks: list[tuple[int, float]] = []  # after each batch: the samples so far, and the time
        self.started = self.ended = 0.0
        self.is_whole = False

    def __iter__(self) -> Iterator[StepInput]:
        self.started = self.ended = time.perf_counter()
        samples = 0
        for inputs in self._feed:
            yield inputs
            samples, self.ended = samples + len(inputs.row_numbers), time.perf_counter()
            self._marks.append((samples, self.ended))
            if len(self._marks) >= _LEAST_BATCHES and self.ended - self._marks[0][1] >= self._allowed_s:
                return
        self.is_whole = True

    def seconds_for(self, samples: int) -> float:
        """The first batch is not steady, so it counts only if there is no other."""
        if len(self._marks) < 2:
            return self.ended - self.started
        (first, since), (last, until) = self._marks[0], self._marks[-1]
        return samples * (until - since) / (last - first)


def _time_checkpoint(run: Run) -> float:
    """A checkpoint is written in the background, which takes time from the steps only on a CPU."""
    started = time.perf_counter()
    run.save_checkpoint()
    if run.world.device.type == "cpu":
        run.checkpoints.wait()
    return time.perf_counter() - started
