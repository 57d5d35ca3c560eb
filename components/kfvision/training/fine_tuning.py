"""A new model with its starting weights loaded, and its layers reset and frozen."""

import json
from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load, load_file
from torch import Tensor, nn

from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle, read_trained_keys
from kfvision.inference.weights import read_weights
from kfvision.recipe.schema import ModelSection
from kfvision.recipe.void_keys import value_of
from kfvision.storage import Store
from kfvision.tasks.protocol import Method, Task
from kfvision.training.batch_norm import batch_norms
from kfvision.training.checkpoint_files import read_checkpoint, under
from kfvision.training.optimizer import matching
from kfvision.training.training_folder import StartingWeights

_WRAPPERS = ("module.", "_orig_mod.")  # of DDP and torch.compile, in files that users saved
_LISTED = 6


class LoadedWeights(NamedTuple):
    not_loaded: list[str]  # the model's tensors that keep their new values, the reset ones aside
    unused: list[str]  # the source's tensors that fit nowhere
    kept_classes: list[str] | None  # if the class list changed
    missed_keys: Sequence[str] = ()  # the overrides that an imported model's weights expect, and the recipe lacks

    def notes(self) -> list[str]:
        lists = {"Not loaded, so new": self.not_loaded, "Not used from the starting weights": self.unused}
        notes = [f"{title}: {_some(names)}." for title, names in lists.items() if names]
        if self.missed_keys:
            overrides = " ".join(f"-o {key}" for key in self.missed_keys)
            notes.append(f"The starting weights were trained in another network. To get theirs, give {overrides}")
        if self.kept_classes is not None:
            notes.append(f"The classes changed. The head keeps its rows for: {_some(self.kept_classes) or 'none'}.")
        return notes


def freeze_layers(model: nn.Module, section: ModelSection) -> None:
    parameters = dict(model.named_parameters())
    for name in matching(parameters, section.freeze, "model.freeze"):
        parameters[name].requires_grad_(False)
    for name in matching(parameters, section.unfreeze, "model.unfreeze"):
        parameters[name].requires_grad_(True)
    if section.freeze_bn:
        for layer in batch_norms(model):
            layer.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("Every layer is frozen, so there is nothing to train. Name some in model.unfreeze.")


def load_starting_weights(
    task: Task, method: Method, model: nn.Module, start: StartingWeights, store: Store
) -> LoadedWeights:
    source, source_classes = _read(method, start, store)
    state = model.state_dict()
    source = method.fit_weights(source, state)
    if start.kind == "file" and not _is_enough(_same_shapes(source, state), source, state):
        source = method.fit_weights(_read_as_published(method, start, store), state) or source
    reset = matching(state, task.recipe.model.reset, "model.reset")
    has_other_classes = source_classes is not None and list(source_classes) != list(method.classes)
    class_axes = _class_axes(task, method.classes, state) if has_other_classes else {}
    kept = sorted(set(method.classes) & set(source_classes or ())) if has_other_classes else None
    if task.recipe.has_probe():  # it replaces all of the head's rows
        kept = None

    fitting = {}
    for name in state.keys() & source.keys():
        tensor: Tensor | None = source[name]
        if name in class_axes:
            tensor = _with_known_rows(state[name], source[name], class_axes[name], method.classes, source_classes or ())
        if tensor is not None and tensor.shape == state[name].shape:
            fitting[name] = tensor
    if not _is_enough(fitting, source, state):
        raise InputError(
            f"model.pretrained: {start.source} does not fit {task.recipe.model.name}. It has {_some(list(source))}, "
            f"and the model needs {_some([name for name in state if name not in fitting])}. Check model.name."
        )
    model.load_state_dict({name: tensor for name, tensor in fitting.items() if name not in reset}, strict=False)
    not_loaded = [name for name in state if name not in fitting and name not in reset and _is_learnt(name)]
    unused = sorted(name for name in source if name not in state and _is_learnt(name))
    return LoadedWeights(not_loaded, unused, kept, _missed_keys(task, start, store))


def _missed_keys(task: Task, start: StartingWeights, store: Store) -> list[str]:
    """Some keys change what a network computes, but not its tensors' shapes."""
    lineage = Bundle(store.child(start.key).parent()).lineage if start.kind == "bundle" else {}
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in lineage.get("imported", {}).get("network_keys", {}).items()
        if value_of(task.recipe, key) not in (value, None)
    ]


def inherited_keys(start: StartingWeights | None, store: Store) -> np.ndarray:
    """The samples that the starting weights were trained on, as far as that is known."""
    if start is None or start.kind in ("published", "file"):
        return np.zeros((0, 32), np.uint8)
    return read_trained_keys(store.child(start.key).parent())


def _read(method: Method, start: StartingWeights, store: Store) -> tuple[Mapping[str, Tensor], Sequence[str] | None]:
    """The tensors, and the names of their classes if those are known."""
    match start.kind:
        case "published":
            with store.reading(start.key) as path:
                return method.read_published(path), method.published_classes()
        case "bundle":
            bundle = Bundle(store.child(start.key).parent())
            return read_weights(bundle), bundle.classes
        case "file":
            tensors = load(store.read(start.key))
            for wrapper in _WRAPPERS * 2:  # twice, since either may be inside the other
                if all(name.startswith(wrapper) for name in tensors):
                    tensors = under(wrapper, tensors)
            return tensors, None
        case _:
            tensors, record = read_checkpoint(store, start.key, shown_as=start.source)
            return under("raw/", tensors), record["classes"]


def _read_as_published(method: Method, start: StartingWeights, store: Store) -> Mapping[str, Tensor]:
    """A file of timm's, such as a trunk's, under the model's own names. Empty if it is no such file."""
    try:
        with store.reading(start.key) as path:
            tensors, in_file = method.read_published(path), set(_kernels(load_file(path)))
    except (InputError, RuntimeError, LookupError, TypeError, ValueError, AssertionError):  # timm's have no base class
        return {}
    # For some trunks, timm passes over what does not fit, and leaves new weights in its place.
    kernels = _kernels(tensors)
    return tensors if 2 * sum(kernel in in_file for kernel in kernels) > len(kernels) else {}


def _kernels(tensors: Mapping[str, Tensor]) -> list[int]:
    """By their values alone."""
    return [hash(tensor.float().numpy().tobytes()) for tensor in tensors.values() if tensor.ndim > 1]


def _same_shapes(source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> list[str]:
    return [name for name in state.keys() & source.keys() if source[name].shape == state[name].shape]


def _is_enough(fitting: Sized, source: Sized, state: Sized) -> bool:
    return 2 * len(fitting) >= min(len(state), len(source))


class _ClassAxis(NamedTuple):
    axis: int
    rows_per_class: int


def _class_axes(task: Task, classes: Sequence[str], state: Mapping[str, Tensor]) -> dict[str, _ClassAxis]:
    """The tensors that grow with the class list, found by building the model for one class more."""
    larger = task.method([*classes, "\0"]).build_model().state_dict()
    return {
        name: _ClassAxis(axis, other - side)
        for name, tensor in state.items()
        for axis, (side, other) in reversed(list(enumerate(zip(tensor.shape, larger[name].shape, strict=True))))
        if side != other
    }


def _with_known_rows(
    new: Tensor, old: Tensor, growth: _ClassAxis, classes: Sequence[str], old_classes: Sequence[str]
) -> Tensor | None:
    """None unless both have one row for each class, and share a row. Any after those, such as "no object", are kept."""
    axis, others = growth.axis, new.shape[growth.axis] - len(classes)
    expected = (*new.shape[:axis], len(old_classes) + others, *new.shape[axis + 1 :])
    if growth.rows_per_class != 1 or others < 0 or old.shape != expected:
        return None
    old_rows = {name: row for row, name in enumerate(old_classes)}
    pairs = [(row, old_rows[name]) for row, name in enumerate(classes) if name in old_rows]
    pairs += [(len(classes) + row, len(old_classes) + row) for row in range(others)]
    if not pairs:
        return None
    targets, sources = torch.tensor(pairs).T
    return new.index_copy(axis, targets, old.index_select(axis, sources).to(new.dtype))


def _is_learnt(name: str) -> bool:
    return not name.endswith("num_batches_tracked")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")
