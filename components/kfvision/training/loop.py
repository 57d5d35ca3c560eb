"""The training loop. The order on this page is the order at run time."""

from collections.abc import Callable

from kfvision.training.run import Run


def train(run: Run, should_stop: Callable[[], bool]) -> bool:
    """Train from the step after the last checkpoint. False if a stop came first; its step is then saved."""
    recipe, journal = run.task.recipe, run.journal
    steps = range(journal.history.step + 1, run.job.steps + 1)

    for step, (batch, row_numbers) in zip(steps, run.batches(steps), strict=True):
        agreed = run.world.agree(should_stop(), run.method.counts(batch), row_numbers, run.slots, run.order.batch_size)
        if agreed.stop:
            run.save_checkpoint()
            return False

        lr = run.schedule.lr(step)
        losses = run.learner.step(step, batch, agreed.counts, lr)
        journal.record_step(run.train_split.keys[agreed.row_numbers].tobytes(), losses, lr)

        if step % recipe.log.every_steps == 0:
            journal.record_losses()
        if step % recipe.checkpoint.every_steps == 0 or step == run.job.steps:
            run.save_checkpoint()  # first, so that a failed validation loses no work
        if run.ends_epoch(step) and step < run.job.steps:
            run.validate(should_stop)

    run.validate(should_stop)
    return not any(run.world.gather(should_stop()))
