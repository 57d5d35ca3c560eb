"""What `classify-probe` sees in real photos, for the benchmarks that draw many times from them.

They take minutes to compute. Set BENCH_WORKSPACE to a folder, and each benchmark finds what an earlier one has stored.
"""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from commands import FLOWERS
from kfvision import api
from kfvision.inference.batch import UnlabelledFiles
from kfvision.inference.bundle import Bundle
from kfvision.storage import open_store
from kfvision.training.linear_head import HeadFit, Labelled

TRASHNET = FLOWERS.with_name("trashnet")


class Photos(NamedTuple):
    """One row for each distinct file in some class folders."""

    paths: list[str]
    keys: list[bytes]
    classes: list[str]
    labels: np.ndarray  # places in `classes`
    features: np.ndarray
    traits: np.ndarray


@cache
def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def workspace() -> Path:
    return Path(os.environ.get("BENCH_WORKSPACE") or scratch().name)


@cache
def probe() -> Bundle:
    """Its backbone is the published one, so its features have met no label."""
    result = api.train("classify-probe", data=TRASHNET, workspace=workspace(), name="trash")
    return Bundle(open_store(result.training.bundle))


@cache
def photos_in(folder: Path) -> Photos:
    files = UnlabelledFiles(probe(), str(folder), str(workspace()))
    outcome = files.predict(files.entries)
    seen = dict(files.answers(outcome))
    paths = {question: entry.key for entry, question in sorted(outcome.questions.items())}
    classes, labels = np.unique([path.partition("/")[0] for path in paths.values()], return_inverse=True)
    features, traits = zip(*((seen[one].features, seen[one].traits) for one in paths), strict=True)
    keys = [one.key for one in paths]
    return Photos(list(paths.values()), keys, classes.tolist(), labels, np.array(features, "f4"), np.array(traits))


def fit_probe(photos: Photos, train: np.ndarray, val: np.ndarray):
    """The product's own fit, on these rows. Gives a function from features to probabilities."""
    parts = (
        Labelled(torch.from_numpy(photos.features[at]), torch.from_numpy(photos.labels[at])) for at in (train, val)
    )
    fit = HeadFit(
        next(parts),
        len(photos.classes),
        lambda logits, targets: cross_entropy(logits, targets, reduction="sum"),
        torch.device("cpu"),
        lambda: None,
    )
    head = fit.best_on(next(parts))
    return lambda features: (torch.from_numpy(features) @ head.weight.T + head.bias).softmax(1).numpy()
