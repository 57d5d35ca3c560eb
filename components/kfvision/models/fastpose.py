"""FastPose: a trunk, then three pixel shuffles up to one heat map for each joint, at stride 4."""

from typing import Any

from torch import Tensor, nn

from kfvision.errors import InputError

STRIDE = 4


class FastPose(nn.Module):
    def __init__(self, backbone: Any, joints: int, squeeze_excite: bool = False) -> None:
        super().__init__()
        (channels,) = backbone.channels
        if channels % 16:
            raise InputError(f"FastPose needs a trunk of 16 n channels, and this has {channels}. Change model.name.")
        if squeeze_excite:
            _add_gates(backbone)
        self.backbone = backbone
        self.upsample = nn.Sequential(nn.PixelShuffle(2), _double(channels // 4), _double(channels // 8))
        self.head = nn.Conv2d(channels // 16, joints, 3, padding=1)
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.get_parameter("bias"))

    def forward(self, crops: Tensor) -> Tensor:
        return self.head(self.upsample(self.backbone(crops)[0])).float()  # type: ignore[no-any-return]


def _double(channels: int) -> nn.Module:
    """Twice the sides, and half the channels."""
    widen = nn.Conv2d(channels, 2 * channels, 3, padding=1, bias=False)
    return nn.Sequential(widen, nn.BatchNorm2d(2 * channels), nn.ReLU(inplace=True), nn.PixelShuffle(2))


def _add_gates(backbone: Any) -> None:
    """To the first block of each stage. timm's blocks call `se` between their last norm and the addition."""
    blocks = [stage[0] for name, stage in backbone.named_children() if name.startswith("layer")]
    if not blocks or not all(hasattr(block, "se") for block in blocks):
        raise InputError("model.squeeze_excite needs one of timm's ResNets. Set it to false, or change model.name.")
    for block in blocks:
        block.se = _Gate(getattr(block, "conv3", block.conv2).out_channels)


class _Gate(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, channels))

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.layers(maps.mean((2, 3))).sigmoid()[..., None, None]  # type: ignore[no-any-return]
