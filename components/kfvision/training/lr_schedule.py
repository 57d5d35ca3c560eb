"""The LR schedule. The rate follows from the step and the history, so a resumed run has nothing of it to restore.

To add a schedule, give it a case in `LrSchedule._factor`. Then add its name to `OWN_SCHEDULES` and to the description
of `schedule.name`, in recipe/schema.py.
"""

import math
from collections.abc import Sequence

import torch
from torch.optim import lr_scheduler

from kfvision.errors import InputError
from kfvision.recipe.schema import OWN_SCHEDULES
from kfvision.training.intervals import Intervals
from kfvision.training.optimizer import OPTION_ERRORS, call_with_options, find_class
from kfvision.training.selection import ModelSelection, Validated


class LrSchedule:
    def __init__(self, intervals: Intervals, selection: ModelSelection) -> None:
        self._section = section = intervals.recipe.schedule
        self._peak, self._steps = intervals.recipe.optimizer.lr, intervals.steps
        lengths = [length for length in (intervals.steps_in(section.warmup_epochs), section.warmup_steps) if length]
        self._warmup = min(*lengths, self._steps // 2) if lengths else 0
        self._milestones = [intervals.steps_in(milestone, section.unit) for milestone in section.milestones]
        is_torchs = section.name not in OWN_SCHEDULES and self._steps > 0
        self._torch = _TorchSchedule(intervals, selection) if is_torchs else None

    def lr(self, step: int, validations: Sequence[Validated] = ()) -> float:
        """Steps count from 1, and may not go back."""
        rate = self._torch.lr(step, validations) if self._torch else self._peak * self._factor(step)
        if step <= self._warmup:
            rate *= self._section.warmup_from + (1 - self._section.warmup_from) * step / self._warmup
        return rate

    def _factor(self, step: int) -> float:
        """The share of optimizer.lr at this step, before the warm-up is applied."""
        done, length = max(0, step - 1 - self._warmup), self._steps - self._warmup  # in steps, after the warm-up
        match self._section.name:
            case "cosine":
                return (1 + math.cos(math.pi * done / length)) / 2
            case "linear":
                return 1 - done / length
            case "constant":
                return 1
            case "step":
                return self._section.gamma ** sum(step > milestone for milestone in self._milestones)
        raise NotImplementedError(f"The schedule '{self._section.name}' has no case here.")


def check_whole_schedule(intervals: Intervals, selection: ModelSelection, last_step: int | None = None) -> None:
    """torch's schedulers meet some of their faults only on the way."""
    name = intervals.recipe.schedule.name
    if name in OWN_SCHEDULES:
        return
    schedule = LrSchedule(intervals, selection)
    for step in range(1, min(intervals.steps, last_step or intervals.steps) + 1):
        try:
            rate = schedule.lr(step)
            if not 0 <= rate < math.inf:
                raise ValueError(f"the rate becomes {rate:g}")
        except OPTION_ERRORS as error:
            raise InputError(f"{name} fails at step {step:,}: {error}. Check schedule.options.") from error


class _TorchSchedule:
    """One of torch's schedulers, on an optimizer that trains nothing. On resuming, it is played up to the step."""

    def __init__(self, intervals: Intervals, selection: ModelSelection) -> None:
        section, peak = intervals.recipe.schedule, intervals.recipe.optimizer.lr
        self._intervals, self._selection, self._unit, self._ticks = intervals, selection, section.unit, 0
        self._optimizer = torch.optim.SGD([torch.zeros(1)], peak)
        kind = find_class(lr_scheduler, lr_scheduler.LRScheduler, section.name, "schedule.name", also=OWN_SCHEDULES)
        if section.options.get("cycle_momentum"):
            raise InputError("schedule.options.cycle_momentum: a schedule sets only the rate. Set it to false.")
        milestones = section.options.get("milestones", [])
        if not isinstance(milestones, list) or not all(type(milestone) is int for milestone in milestones):
            raise InputError(
                f"schedule.options.milestones is {milestones!r}, but it must be a list of whole numbers. "
                "For fractions, use schedule.name=step."
            )
        ticks = intervals.whole_periods(intervals.steps - 1, unit=section.unit) + 1
        offered: dict[str, object] = {"T_max": ticks, "total_steps": ticks, "max_lr": peak, "cycle_momentum": False}
        if kind is lr_scheduler.PolynomialLR:  # to the other schedulers, total_iters is the length of a warm-up
            offered["total_iters"] = ticks
        self._follows_val = kind is lr_scheduler.ReduceLROnPlateau
        self._sign = -1 if selection.metric.startswith("-") else 1
        if self._follows_val:
            offered["mode"] = "max" if self._sign > 0 else "min"
        self._scheduler = call_with_options(kind, self._optimizer, offered, section.options, "schedule.options")
        self._optimizer.step()  # torch warns of a scheduler that is stepped first

    def lr(self, step: int, validations: Sequence[Validated]) -> float:
        if self._follows_val:
            for one in self._selection.scores(validations[self._ticks :]):
                self._scheduler.step(self._sign * one.score)
            self._ticks = len(validations)
        else:
            while self._ticks < self._intervals.whole_periods(step - 1, unit=self._unit):
                self._scheduler.step()
                self._ticks += 1
        return float(self._optimizer.param_groups[0]["lr"])
