"""Checkpoints: tensors as safetensors, then the JSON record that names them and so makes them count."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from kfvision.errors import InputError
from kfvision.release.tensors import host_tensors, is_finite
from kfvision.storage import Store
from kfvision.storage.formats import NewerFormat, read_record, write_record
from kfvision.training.journal import History

_KEPT = 2


class Checkpoints:
    def __init__(self, store: Store, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._store, self._model, self._optimizer = store, model, optimizer
        self.passed_over: list[str] = []

    def save(self, history: History, classes: Sequence[str]) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self._model.state_dict().items()}
        for name, parameter in self._model.named_parameters():
            state = self._optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{name}/{slot}": value for slot, value in state.items() if value is not None}
        if not is_finite(tensors):
            return  # the last update diverged, and the next loss will say so
        content, name = save(host_tensors(tensors)), f"step-{history.step:09}"
        self._store.write(f"{name}.safetensors", content)
        record = {"sha256": hashlib.sha256(content).hexdigest(), "classes": list(classes), "history": asdict(history)}
        write_record(self._store, f"{name}.json", "checkpoint", record)
        self._keep_only([kept for kept in self._names() if kept <= name][-_KEPT:])

    def restore(self) -> History:
        """Load the newest checkpoint that is whole, if there is one."""
        for name in reversed(self._names()):
            try:
                record = read_record(self._store, f"{name}.json", "checkpoint")
                content = self._store.read(f"{name}.safetensors")
            except NewerFormat:
                raise
            except (InputError, FileNotFoundError):
                self.passed_over.append(name)
                continue
            if hashlib.sha256(content).hexdigest() == record["sha256"]:
                self._load(load(content))
                return History(**record["history"])
            self.passed_over.append(name)
        return History()

    def _load(self, tensors: dict[str, Tensor]) -> None:
        weights = {name.removeprefix("model/"): value for name, value in tensors.items() if name.startswith("model/")}
        self._model.load_state_dict(weights)
        parameters = dict(self._model.named_parameters())
        in_order = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        numbers = {parameter: number for number, parameter in enumerate(in_order)}
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, value in tensors.items():
            if key.startswith("optimizer/"):
                name, _, slot = key.removeprefix("optimizer/").rpartition("/")
                parameter = parameters[name]
                # Fused optimizers walk a parameter and its state as flat memory, so their layouts must match.
                same_layout = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
                state[numbers[parameter]][slot] = same_layout
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(state)})

    def _names(self) -> list[str]:
        return sorted(entry.key.removesuffix(".json") for entry in self._store.walk() if entry.key.endswith(".json"))

    def _keep_only(self, names: list[str]) -> None:
        """This also clears what a killed save left behind. A record goes before its tensors."""
        for entry in sorted(self._store.walk()):
            if entry.key.rpartition(".")[0] not in names:
                self._store.delete(entry.key)
