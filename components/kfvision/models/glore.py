"""GloRe: a 3D ResNet with global reasoning units. Its trunk is the published one, or an inflated timm ResNet."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv3d, max_pool2d, pad

from kfvision.errors import InputError
from kfvision.models.layers import keep_in_fp32

PUBLISHED = {"glore-resnet50": (3, 4, 6, 3), "glore-resnet101": (3, 4, 23, 3)}

_BN_EPS = 1e-4
_HALVES_TIME = 1, 0  # this stage and block
_Triple = tuple[int, int, int]


class Trunk(NamedTuple):
    stem: nn.Module
    stages: list[list[nn.Module]]
    channels: list[int]
    ending: nn.Module


class GloRe(nn.Module):
    """A trunk, with a reasoning unit after every other block of its middle stages, and a classifier."""

    def __init__(self, trunk: Trunk, classes: int, dropout: float = 0.5, averages: bool = False) -> None:
        super().__init__()
        self.stem, self.stages = trunk.stem, nn.ModuleList(map(nn.ModuleList, trunk.stages))
        self.units = nn.ModuleDict(
            {
                f"{stage}_{block}": GlobalReasoning(trunk.channels[stage], averages)
                for stage in range(len(trunk.stages))[1:3]
                for block in _blocks_with_units(len(trunk.stages[stage]))
            }
        )
        self.ending, self.dropout, self.head = trunk.ending, nn.Dropout(dropout), nn.Linear(trunk.channels[-1], classes)
        nn.init.xavier_uniform_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, clips: Tensor) -> Tensor:
        """From (batch, 3, frames, height, width) to logits."""
        maps = self.stem(clips)
        for stage, blocks in enumerate(self.stages):
            for number, block in enumerate(blocks.children()):
                maps = block(maps)
                name = f"{stage}_{number}"
                if name in self.units:
                    maps = self.units[name](maps)
        return self.head(self.dropout(self.ending(maps).mean((2, 3, 4)))).float()  # type: ignore[no-any-return]

    def freeze(self, stages: int) -> None:
        for part in [self.stem, *self.stages][:stages]:
            part.requires_grad_(False)


class GlobalReasoning(nn.Module):
    """Places are pooled into the nodes of a graph, which exchange what they hold."""

    def __init__(self, channels: int, averages: bool = False) -> None:
        super().__init__()
        nodes = channels // 4
        self._averages = averages
        self.to_states, self.to_nodes = nn.Conv3d(channels, 2 * nodes, 1), nn.Conv3d(channels, nodes, 1)
        self.across_nodes, self.across_states = nn.Linear(nodes, nodes), nn.Linear(2 * nodes, 2 * nodes, bias=False)
        self.back, self.norm = nn.Conv3d(2 * nodes, channels, 1, bias=False), nn.BatchNorm3d(channels, _BN_EPS)
        keep_in_fp32(self.across_nodes, self.across_states)
        _initialise(self)
        nn.init.zeros_(self.norm.weight)  # so a new unit changes nothing

    def forward(self, maps: Tensor) -> Tensor:
        states, shares = (layer(maps).flatten(2) for layer in (self.to_states, self.to_nodes))
        # These sums over all places would overflow fp16.
        with torch.autocast(maps.device.type, enabled=False):
            graph = states.float() @ shares.float().mT / (shares.shape[2] if self._averages else 1)
            graph = self.across_states((graph + self.across_nodes(graph)).relu().mT)
            spread = (shares.float().mT @ graph).unflatten(1, maps.shape[2:]).permute(0, 4, 1, 2, 3)
            added: Tensor = self.norm(self.back(spread))
        return maps + added.to(maps.dtype)


def published_trunk(name: str, flat_stages: int, width: int = 64, blocks: Sequence[int] = ()) -> Trunk:
    if len(blocks) > 4 or min(blocks, default=1) < 1:
        raise ValueError("blocks must be up to four numbers above zero")
    stem = nn.Sequential(
        _convolution(3, width // 2, (1 if flat_stages else 3, 5, 5), (1, 2, 2)),
        *_activation(width // 2).values(),
        MaxPool(),
    )
    stages, channels = list[list[nn.Module]](), width // 2
    for stage, count in enumerate(blocks or PUBLISHED[name]):
        stages.append([])
        for block in range(count):
            across = 2 if stage and not block else 1
            stride = 2 if (stage, block) == _HALVES_TIME else 1, across, across
            stages[-1].append(_Block(channels, width << stage, _frames_seen(stage, block, flat_stages), stride))
            channels = 4 * width << stage
    _initialise(nn.ModuleList([stem, *(block for stage in stages for block in stage)]))
    return Trunk(
        stem, stages, [4 * width << stage for stage in range(len(stages))], nn.Sequential(_activation(channels))
    )


def flat_trunk(resnet: Any) -> Trunk:
    """A timm ResNet in the same parts, so that its weights have the names of the inflated one's."""
    names = [f"layer{number}" for number in range(1, 5)]
    if not all(hasattr(resnet, name) for name in ("conv1", "bn1", "act1", "maxpool", *names)):
        raise InputError(f"model.name must be one of timm's ResNets or ResNeXts, or one of: {', '.join(PUBLISHED)}.")
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
    channels = [info["num_chs"] for info in resnet.feature_info[-4:]]
    return Trunk(stem, [list(getattr(resnet, name)) for name in names], channels, nn.Identity())


def inflated_trunk(resnet: Any, flat_stages: int) -> Trunk:
    """It looks across frames and halves them in the blocks where the published one does."""
    flat = flat_trunk(resnet)
    first = next(layer for layer in flat.stem.modules() if isinstance(layer, nn.Conv2d))
    _inflate(flat.stem, {first: 1 if flat_stages else 3}, halves_time=False)
    for stage, blocks in enumerate(flat.stages):
        for number, block in enumerate(blocks):
            frames = {block.get_submodule("conv1"): _frames_seen(stage, number, flat_stages)}
            _inflate(block, frames, (stage, number) == _HALVES_TIME)
    return flat


def inflated_weights(source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A 2D kernel is spread evenly over time, so that a still clip gives what its picture gave."""
    frames = {name: tensor.shape[2] for name, tensor in state.items() if tensor.ndim == 5}
    return {
        name: tensor[:, :, None].repeat(1, 1, frames[name], 1, 1) / frames[name]
        if name in frames and tensor.ndim == 4
        else tensor
        for name, tensor in source.items()
    }


class Convolution(nn.Conv3d):
    """In bf16 on a CPU, the weights' gradient is wrong where oneDNN itself pads two frames for a kernel of three."""

    def forward(self, maps: Tensor) -> Tensor:
        if not (maps.is_cpu and torch.is_autocast_enabled("cpu") and maps.shape[2] < self.kernel_size[0]):
            return super().forward(maps)
        frames, rows, columns = map(int, self.padding)
        padded = pad(maps, (0, 0, 0, 0, frames, frames))
        return conv3d(padded, self.weight, self.bias, self.stride, (0, rows, columns), self.dilation, self.groups)


class MaxPool(nn.MaxPool3d):
    """Halves each frame. CUDA's 3D kernels have no deterministic backward pass, so the 2D ones stand in on request."""

    def __init__(self) -> None:
        super().__init__((1, 3, 3), (1, 2, 2), (0, 1, 1))

    def forward(self, maps: Tensor) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(maps)  # type: ignore[no-any-return]
        return max_pool2d(maps.flatten(1, 2), 3, 2, 1).unflatten(1, maps.shape[1:3])  # type: ignore[no-any-return]


class AveragePool(nn.AvgPool3d):
    """Halves each frame, and joins so many of them."""

    def __init__(self, frames: int) -> None:
        super().__init__((frames, 2, 2), ceil_mode=True, count_include_pad=False)
        self._frames = frames

    def forward(self, maps: Tensor) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(maps)
        halved = avg_pool2d(maps.flatten(1, 2), 2, ceil_mode=True).unflatten(1, maps.shape[1:3])
        return torch.stack([frames.mean(2) for frames in halved.split(self._frames, 2)], 2)


def _initialise(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv3d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def _frames_seen(stage: int, block: int, flat_stages: int) -> int:
    """By a block's first convolution. The stem counts as a flat stage."""
    return 3 if (stage == 0 or block % 2 == (stage == 3)) and stage + 1 >= flat_stages else 1


class _Block(nn.Module):
    def __init__(self, channels: int, inner: int, frames: int, stride: _Triple) -> None:
        super().__init__()
        self.temporal = _preactivated(channels, inner, (frames, 1, 1))
        self.spatial = _preactivated(inner, inner, (1, 3, 3), stride)
        self.widen = _preactivated(inner, 4 * inner, (1, 1, 1))
        is_first = channels != 4 * inner
        self.shortcut = _preactivated(channels, 4 * inner, (1, 1, 1), stride) if is_first else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.widen(self.spatial(self.temporal(maps))) + self.shortcut(maps)  # type: ignore[no-any-return]


def _activation(channels: int) -> OrderedDict[str, nn.Module]:
    return OrderedDict(norm=nn.BatchNorm3d(channels, _BN_EPS), relu=nn.ReLU(inplace=True))


def _convolution(channels: int, outputs: int, kernel: _Triple, stride: _Triple) -> nn.Module:
    return Convolution(channels, outputs, kernel, stride, (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2), bias=False)


def _preactivated(channels: int, outputs: int, kernel: _Triple, stride: _Triple = (1, 1, 1)) -> nn.Module:
    return nn.Sequential(OrderedDict(**_activation(channels), conv=_convolution(channels, outputs, kernel, stride)))


def _inflate(module: nn.Module, frames: dict[Any, int], halves_time: bool) -> None:
    child: Any
    for name, child in module.named_children():
        if isinstance(child, nn.Conv2d):
            depth, step = frames.get(child, 1), child.stride[0] if halves_time else 1
            parts: Any = (
                (depth, *child.kernel_size),
                (step, *child.stride),
                (depth // 2, *child.padding),
                (1, *child.dilation),
                child.groups,
                child.bias is not None,
            )
            layer: Any = Convolution(child.in_channels, child.out_channels, *parts)
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        elif type(child) is nn.BatchNorm2d:
            layer = nn.BatchNorm3d(child.num_features, child.eps)
            layer.load_state_dict(child.state_dict())
        elif isinstance(child, nn.MaxPool2d):
            layer = MaxPool()
        elif isinstance(child, nn.AvgPool2d):
            layer = AveragePool(frames=2 if halves_time else 1)
        elif type(child) in (nn.Sequential, nn.Identity) or type(child).__module__ == "torch.nn.modules.activation":
            _inflate(child, frames, halves_time)
            continue
        else:
            raise InputError(f"model.name has a {type(child).__name__}, which cannot be inflated. Use a plain ResNet.")
        setattr(module, name, layer)


def _blocks_with_units(blocks: int) -> range:
    """Every other one. A long stage has three, after a quarter, a half and three quarters of it."""
    quarter = round(blocks / 4)
    return range(0, blocks, 2) if blocks <= 6 else range(quarter - 1, 3 * quarter, quarter)
