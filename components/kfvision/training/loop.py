"""The training loop. The order on this page is the order at run time."""

import time
from collections.abc import Callable
from contextlib import closing

from kfvision.errors import Stopped
from kfvision.training.out_of_memory import counting_samples_if_memory_runs_out
from kfvision.training.run import Run


def train(run: Run, should_stop: Callable[[], bool]) -> bool:
    """Go on from the last checkpoint. False if a stop came before the end; either way, the last step is saved."""
    with closing(run):
        try:
            with counting_samples_if_memory_runs_out(run):
                run.start_loading()
                _take_steps(run, should_stop)
            finished = True
        except Stopped:  # all workers raise it at the same step
            finished = False
        run.save_checkpoint()
    return finished


def _take_steps(run: Run, should_stop: Callable[[], bool]) -> None:
    history, intervals = run.history, run.intervals
    if run.needs_probe:
        run.fit_probe(should_stop)
        run.save_checkpoint()
    while True:
        # At the top, so that a resumed run makes up for a validation that was cut short.
        if intervals.validates(history.step) and not history.is_validated:
            run.validate(should_stop)
            if history.step in run.selection.best_steps(history.validations):
                run.save_checkpoint()
        if history.step == intervals.steps or run.selection.has_stalled(history.validations):
            return

        run.profiler.before(history.step + 1)
        is_save_overdue = take_step(run, should_stop)
        if intervals.saves(history.step) or is_save_overdue:
            run.save_checkpoint()  # before the validation, so that a failed one loses no work


def take_step(run: Run, should_stop: Callable[[], bool]) -> bool:
    """Gives whether a checkpoint is due by the clock."""
    history, started = run.history, time.perf_counter()
    step = history.step + 1
    inputs, waited_s = run.next_inputs()
    agreed = run.agree(inputs, should_stop())
    if agreed.stop:
        raise Stopped

    lr = run.lr_schedule.lr(step, history.validations)
    losses = run.learner.step(step, inputs.micro_batches, agreed.counts, lr)
    history.record_step(run.train_split.keys[agreed.row_numbers].tobytes())
    run.metrics.record_step(losses, lr, waited_s, inputs.slowest_stage)

    if run.intervals.logs(step):
        run.record_losses()
    run.forecast.record_step(step, time.perf_counter() - started)
    return agreed.save
