"""Checkpoints with generated weights, in the names and the containers of the published models' authors."""

import json
import math
import zlib

import numpy as np
import timm
import torch
from torch import nn

from helpers import SHARED_DATA

PUBLISHED = SHARED_DATA.parent / "findings/published"
TINY_FASTPOSE = {"model.name": "test_resnet", "data.size": 64, "data.width": 64}


def published(path):
    return json.loads((PUBLISHED / f"{path}.json").read_text())


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def picture(name, shape):
    """The golden files' input, as uint8."""
    random, (*leading, height, width) = _random(name), shape
    blocks = random.randint(0, 192, (*leading, math.ceil(height / 16), math.ceil(width / 16)))
    coarse = blocks.repeat(16, -1).repeat(16, -2)[..., :height, :width]
    return torch.tensor(coarse + random.randint(0, 64, shape), dtype=torch.uint8)


def generated(key, shape, gains):
    """The golden files' rule."""
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    values = _random(key).uniform(-1, 1, shape)
    if key.endswith("running_var"):
        values = 1 + 0.5 * values
    elif len(shape) > 1:
        values *= math.sqrt(3 / math.prod(shape[1:]))
    else:
        values = 1 + 0.25 * values if key.endswith("weight") else 0.1 * values
    return torch.tensor(values * math.prod(gain for end, gain in gains.items() if key.endswith(end))).float()


def golden_state(name):
    golden = published(f"golden/{name}")
    shapes = published("keys/" + name.replace("fastpose-resnet", "fastpose-se-resnet"))["keys"]
    if name == "fastpose-resnet50":
        shapes = {key: shape for key, shape in shapes.items() if ".se." not in key}
    if name.startswith("salience"):
        shapes["transformer.tgt_embed.weight"] = [30, 256]
    return {key: generated(golden["aliases"].get(key, key), shape, golden["gains"]) for key, shape in shapes.items()}


def save_as_glore(state, path):
    """As torch 1.0 saved it: from under DDP, with no counters, and not as a zip."""
    state = {f"module.{key}": tensor for key, tensor in state.items() if "num_batches" not in key}
    torch.save({"epoch": 0, "state_dict": state}, path, _use_new_zipfile_serialization=False)
    return path


def with_class_names(state, names):
    return state | {"_classes_": torch.tensor([point for name in names for point in (*map(ord, name), -1)])}


class TinyFastPose(nn.Module):
    """The published network without its gates, on a tiny trunk, and under AlphaPose's names."""

    def __init__(self, joints=17):
        super().__init__()
        self.preact = timm.create_model("test_resnet", num_classes=0, global_pool="")
        width = self.preact.num_features
        self.duc1, self.duc2 = (
            nn.ModuleDict({"conv": nn.Conv2d(one, 2 * one, 3, padding=1, bias=False), "bn": nn.BatchNorm2d(2 * one)})
            for one in (width // 4, width // 8)
        )
        self.conv_out = nn.Conv2d(width // 16, joints, 3, padding=1)
        self.load_state_dict({key: generated(key, one.shape, {}) for key, one in self.state_dict().items()})
        self.eval()

    def forward(self, crops):
        maps = nn.functional.pixel_shuffle(self.preact(crops), 2)
        for duc in (self.duc1, self.duc2):
            maps = nn.functional.pixel_shuffle(duc["bn"](duc["conv"](maps)).relu(), 2)
        return self.conv_out(maps)
