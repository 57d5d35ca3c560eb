"""Finds, on a CPU, the calls that would make the host wait for a GPU. Every tensor counts as one on the device."""

import sys
import traceback
from collections import Counter
from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import kfvision

_PACKAGE = f"{kfvision.__path__[0]}/"
_TO_THE_HOST = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__", "nms"}
_MAKERS = {"tensor", "as_tensor", "asarray"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_CHECKS_ONLY_ON_A_CPU = "one_hot"


class Watch:
    def __init__(self):
        self.waits, self.kernels, self.is_paused = Counter(), set(), False

    def note(self):
        if not self.is_paused:
            callers = (one.name for one in reversed(traceback.extract_stack()) if one.filename.startswith(_PACKAGE))
            self.waits[next(callers, "elsewhere")] += 1


@contextmanager
def watching():
    """Gives the waits by the function of kfvision that they are in, and the names of all kernels."""
    with _Calls(watch := Watch()), _Kernels(watch):
        yield watch


class _Calls(TorchFunctionMode):
    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        waits = name in _TO_THE_HOST or name == "cpu" or _sends_from_the_host(name, arguments, keywords)
        if waits:
            self._watch.note()
        self._watch.is_paused = waits or name == _CHECKS_ONLY_ON_A_CPU
        try:
            return function(*arguments, **keywords)
        finally:
            self._watch.is_paused = False


def _sends_from_the_host(name, arguments, keywords):
    if name in ("__getitem__", "__setitem__"):
        index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        return any(isinstance(part, list | np.ndarray) for part in index)
    if name == "to":
        names_a_device = any(isinstance(one, torch.device | str) for one in (*arguments, *keywords.values()))
        is_torchs = sys._getframe(2).f_globals["__name__"].startswith("torch.")  # its clipping moves what is there
        return names_a_device and not is_torchs and not keywords.get("non_blocking")
    return name == "new_tensor" or (name in _MAKERS and "device" in keywords)


class _Kernels(TorchDispatchMode):
    """It also sees inside torch's own functions, and the backward pass."""

    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, kernel, types, arguments=(), keywords=None):
        self._watch.kernels.add(name := kernel.overloadpacket.__name__)
        if name in _INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in arguments[1]):
                self._watch.note()
        elif _READS_VALUES & set(kernel.tags):
            self._watch.note()
        return kernel(*arguments, **keywords or {})
