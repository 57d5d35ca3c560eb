"""For each task, generated data and the least recipe that still has all of its parts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from helpers import TINY, write_shapes
from kfvision.inference.weights import write_bundle
from kfvision.storage import open_store
from kfvision.tasks import load_task
from synthetic_boxes import write_scenes
from synthetic_keypoints import write_figures
from synthetic_rooms import write_rooms
from synthetic_tags import write_tagged
from synthetic_videos import write_motions

TRUNK = "model.name=test_resnet", "model.pretrained=false"
SHARED = (
    *("data.test_share=0.2", "data.val_share=0.2", "train.precision=fp32", "train.batch_size=4", "train.epochs=99"),
    *("train.max_steps=8", "validation.every_steps=4", "checkpoint.every_steps=2", "select.step=last"),
    *("schedule.warmup_steps=0", "schedule.warmup_epochs=0"),
)


class Tiny(NamedTuple):
    recipe: str
    own_settings: tuple[str, ...]
    write: Callable
    prediction_key: str
    without_noise: tuple[str, ...] = ()  # turns off what depends on how a batch is divided

    @property
    def settings(self):
        return *self.own_settings, *SHARED

    def task(self, *overrides):
        return load_task(self.recipe, [*self.settings, *overrides])


TINY_TASKS = {
    "classify": Tiny("digits", tuple(TINY), lambda folder: write_shapes(folder, 10), "label"),
    "multilabel": Tiny(
        "multilabel-small",
        (*TRUNK, "model.trained_stages=null", "data.size=32", "augment.size_share=1", "optimizer.lr=0.005"),
        lambda folder: write_tagged(folder, 30),
        "labels",
    ),
    "detect": Tiny(
        "detect-small",
        (
            *(
                *TRUNK,
                "model.backbone_bn=true",
                "model.width=64",
                "model.heads=2",
                "model.hidden=32",
                "model.queries=12",
            ),
            *(
                "model.attending=10",
                "model.detections=20",
                "data.size=96",
                "loss.denoising=6",
                "augment.keep_aspect=false",
            ),
        ),
        lambda folder: write_scenes(folder, 30),
        "boxes",
    ),
    "keypoints": Tiny(
        "keypoints-small",
        (*TRUNK, "data.size=64", "data.width=64"),
        lambda folder: write_figures(folder, 30),
        "persons",
    ),
    "video": Tiny(
        "video-small",
        (
            "model.options.width=4",
            "model.options.blocks=[1,1,1,1]",
            "model.dropout=0",
            "data.size=64",
            "data.clip_frames=4",
            "augment.hls=[9,9,9]",
            "augment.noise=9",
        ),
        lambda folder: write_motions(folder, 7, count=24, side=48),
        "label",
    ),
    "layout": Tiny(
        "layout-small", (*TRUNK, "model.heads=2", "data.size=64"), lambda folder: write_rooms(folder, 30, 96), "corners"
    ),
}


def untrained(name, folder, *overrides):
    """A bundle with the classes a and b, and random weights."""
    task, classes, keys = TINY_TASKS[name].task(*overrides), ["a", "b"], np.zeros((0, 32), np.uint8)
    weights = task.method(classes).build_model().state_dict()
    return write_bundle(open_store(str(folder)), weights, task.recipe.model_dump(mode="json"), classes, keys, {})
