"""What all models share: the normalisation of their input, and ways to find and mark kinds of layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_FP32_MARK = "keeps_fp32"


class Normalisation:
    """It happens last, so that batches stay uint8 until they are on the device."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = mean, std
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        """From levels of 0 to 255, as (..., 3, height, width), to float. A float32 input is overwritten."""
        if images.device not in self._constants:
            mean, std = (torch.tensor(values, device=images.device).view(3, 1, 1) for values in (self.mean, self.std))
            self._constants[images.device] = 1 / (255 * std), -mean / std
        scale, shift = self._constants[images.device]
        return images.float().mul_(scale).add_(shift)


def constant(values: Sequence[Any], device: torch.device) -> Tensor:
    """`torch.tensor(values, device=device)` would make the host wait until the device has done all its work."""
    tensor = torch.tensor(values)
    if device.type == "cuda" and not torch.compiler.is_compiling():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def last_layer(model: nn.Module) -> nn.Module:
    """The last that has parameters: a classifier's head."""
    names = [name for name, _ in model.named_parameters()]
    return model.get_submodule(names[-1].rpartition(".")[0]) if names else model


@contextmanager
def recording_inputs(layer: nn.Module) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        yield inputs


@contextmanager
def recording_means(layer: nn.Module, choose: Callable[[Any, Any], Any]) -> Iterator[list[Tensor]]:
    """`choose` takes each call's arguments and output. Of what it gives, only the mean over the places is kept."""
    means: list[Tensor] = []

    def record(_: nn.Module, arguments: Any, output: Any) -> None:
        values = choose(arguments, output)
        if isinstance(values, Tensor) and values.ndim >= 2:  # vectors, tokens with channels last, or maps
            means.append(values if values.ndim == 2 else values.mean(1 if values.ndim == 3 else (2, 3)))

    with layer.register_forward_hook(record):
        yield means


def recording_head_inputs(model: nn.Module) -> AbstractContextManager[list[Tensor]]:
    return recording_means(last_layer(model), lambda arguments, _: arguments[0] if arguments else None)


def ends_in_a_linear_layer(model: nn.Module, images: Tensor) -> bool:
    """Whether its output is its last layer's, for one vector a sample. Some models pool after it, or have two heads."""
    head = last_layer(model)
    if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None:
        return False
    outputs: list[Tensor] = []
    with (
        torch.no_grad(),
        recording_inputs(head) as inputs,
        head.register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        head.bias.copy_(torch.arange(1, 1 + len(head.bias)))  # so that a head of zeros cannot pass by chance
        logits = model(images)
    return len(inputs) == 1 and inputs[0][0].numel() == head.weight[0].numel() and outputs[0].flatten(1).equal(logits)


def is_norm(module: nn.Module) -> bool:
    """By its class and not its name in the model. torch's and timm's norms share no base class."""
    return any("Norm" in kind.__name__ and "Conv" not in kind.__name__ for kind in type(module).__mro__)


def keep_in_fp32(*modules: nn.Module) -> None:
    """Marks layers that their model calls with autocast off, so that fp8 leaves them alone too."""
    for module in modules:
        for layer in module.modules():
            setattr(layer, _FP32_MARK, True)


def keeps_fp32(layer: nn.Module) -> bool:
    return getattr(layer, _FP32_MARK, False)
