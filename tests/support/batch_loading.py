"""Short ways to a split's stored files and batches."""

from contextlib import closing

import torch

from kfvision.data.loading.feed import Feed, Loading
from kfvision.data.loading.plan import MicroBatchPlan, PlannedSample, Region, SamplePlan, View
from kfvision.data.loading.processes import StepReads
from kfvision.data.prepared.shard_reader import ShardReader

CPU = torch.device("cpu")


def stored_files(split, rows=None, reader=None):
    reader, rows = reader or ShardReader(split.pool), split.rows(range(len(split))) if rows is None else rows
    return [reading.result() for reading in [reader.start(row.position) for row in rows]]


def stored_frames(split, row, numbers):
    views = tuple(View(Region(0, 0, 1, 1), (1, 1), frame=number) for number in numbers)
    (images,) = StepReads(
        split, ShardReader(split.pool), [MicroBatchPlan([PlannedSample(row, SamplePlan(views, {}))])]
    ).wait()
    return [image.file for image in images]


def load_all(split, plans, loader="torch", processes=0, device=CPU):
    """One step's inputs for each list of planned samples."""
    loading = Loading(loader, "bilinear", device, processes, cores=2)
    with closing(Feed(split, lambda number: [MicroBatchPlan(plans[number])], range(len(plans)), loading)) as feed:
        return list(feed)


def load_batch(split, planned, loader="torch"):
    return load_all(split, [planned], loader)[0].micro_batches[0]


def step_inputs(run, steps):
    """The micro-batches and the row numbers of each of these steps."""
    with closing(Feed(run.train_split, run.step_plan, steps, run.loading)) as feed:
        return [inputs[:2] for inputs in feed]
