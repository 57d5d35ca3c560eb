"""A user's own model, which can also bring a fault on its worker. The variable FAULT holds it as JSON:

    {"in": "step" | "validation" | "save", "at": N, "rank": R, "do": ..., "once": PATH}

At the N-th time in that place, the worker kills, freezes or hangs itself, sleeps, or signals its launcher. The place
"save" wraps the folder store, and so stands in for slow storage.

The options `room` and `val_room` stand in for a small GPU: with more samples, the last worker runs out of memory.
"""

import contextlib
import json
import os
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from kfvision.storage.folder import FolderStore

_FAULT = json.loads(os.environ.get("FAULT", "null"))
_WORKERS = int(os.environ.get("WORLD_SIZE", 1))
_visits = Counter()


class _Scales(nn.Embedding):
    """Not offsets: a sum hands one gradient to both terms, and DDP divides a sparse one in place."""

    def forward(self, logits):
        return logits * super().forward(torch.zeros(len(logits), dtype=torch.long))


def build(num_classes, norm="batch", dropout=0.0, spare=False, mask=False, sparse=False, room=None, val_room=None):
    def block(inputs, outputs):
        normalise = nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(2, outputs)
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, bias=False), normalise, nn.Tanh())

    model = nn.Sequential()
    model.stem, model.body = block(3, 8), block(8, 16)
    model.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout))
    model.head = nn.Linear(16, num_classes)
    if spare:
        model.spare = nn.Parameter(model.head.bias.detach().clone())
    if sparse:
        model.scales = _Scales(2, num_classes, sparse=True)
    if mask:
        model.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
    model.register_forward_pre_hook(_before_forward)
    model.register_forward_pre_hook(partial(_check_room, room, val_room))
    return model


def _check_room(room, val_room, model, inputs):
    most, is_last = room if model.training else val_room, os.environ.get("RANK") == str(_WORKERS - 1)
    if most is not None and len(inputs[0]) > most and is_last and "AMPLE_MEMORY" not in os.environ:
        if inputs[0].is_cuda:
            torch.empty(2**45, dtype=torch.uint8, device=inputs[0].device)
        raise torch.OutOfMemoryError("CUDA out of memory.")


def _before_forward(model, _):
    _visit("step" if model.training else "validation")
    time.sleep(float(os.environ.get("FORWARD_SECONDS", 0)))
    if "SLOW_WHILE" in os.environ and Path(os.environ["SLOW_WHILE"]).exists():
        time.sleep(0.4)


def _visit(place):
    _visits[place] += 1
    if not _FAULT or (_FAULT["in"], str(_FAULT.get("rank", 0))) != (place, os.environ.get("RANK")):
        return
    if _visits[place] != _FAULT["at"] or ("once" in _FAULT and Path(_FAULT["once"]).exists()):
        return
    if "once" in _FAULT:
        Path(_FAULT["once"]).touch()
    if _FAULT["do"] == "raise":
        raise ValueError("a fault in the model")
    if _FAULT["do"] == "put":  # which is not deterministic on any device
        torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))
    if _FAULT["do"] == "allocate":
        torch.empty(2**60, dtype=torch.uint8)
    if _FAULT["do"] in ("SIGKILL", "SIGSTOP", "SIGTERM"):
        launcher = _FAULT.get("launcher") and int(Path(_FAULT["launcher"]).read_text())
        os.kill(launcher or os.getpid(), signal.Signals[_FAULT["do"]])
    time.sleep(_FAULT.get("seconds", 0))


@contextlib.contextmanager
def _writing(store, key, real=FolderStore.writing):
    with real(store, key) as path:
        yield path
        if store.name == "checkpoints":
            _visit("save")


def _count_update(*_):
    with Path(os.environ["UPDATES"]).open("a") as file:
        file.write(".")


if _FAULT:
    FolderStore.writing = _writing
if "UPDATES" in os.environ and os.environ.get("RANK") == "0":
    register_optimizer_step_post_hook(_count_update)
