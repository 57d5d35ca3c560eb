"""Mixed precision. Weights and optimizer state stay in fp32 in all of its forms."""

import torch
from torch import nn

from kfvision.errors import InputError
from kfvision.models.layers import keeps_fp32
from kfvision.recipe.schema import Precision

_FIRST_LOSS_SCALE = 1024.0  # torch's 65,536 overflows, and so skips the first steps
_FP8_MULTIPLE = 16


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


def loss_scaler(precision: Precision, device: torch.device) -> torch.amp.GradScaler:
    """It does nothing except in fp16."""
    return torch.amp.GradScaler(device.type, _FIRST_LOSS_SCALE, enabled=precision == "fp16")


def convert_to_fp8(model: nn.Module, emulate: bool = False) -> None:
    """Linear layers multiply in fp8 where they would in bf16. The model's state keeps its names."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise InputError("train.precision is fp8, which needs torchao. Install it: pip install torchao") from error

    def fits(module: nn.Module, _: str = "") -> bool:
        if type(module) is not nn.Linear or keeps_fp32(module):
            return False
        return not any(side % _FP8_MULTIPLE for side in module.weight.shape)

    if not any(map(fits, model.modules())):
        raise InputError(
            "train.precision is fp8, but the model has no linear layer with sides of 16 n that may leave fp32. "
            "Use bf16."
        )
    config = Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(model, module_filter_fn=fits, config=config)
