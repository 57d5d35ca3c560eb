"""Changes of colour, made on the device. Clips are floats from 0 to 255, as (batch, frames, 3, height, width)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def shifted_hls(clips: Tensor, shifts: Tensor) -> Tensor:
    """`shifts` is (batch, 3): hue in degrees, and lightness and saturation out of 255."""
    red, green, blue = clips.unbind(2)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    spread = (high - low).clamp(min=1e-6)
    sixths = torch.where(high == green, (blue - red) / spread + 2, (red - green) / spread + 4)
    sixths = torch.where(high == red, (green - blue) / spread, sixths)
    lightness, (by_hue, by_lightness, by_saturation) = (high + low) / 2, shifts.T[..., None, None, None]
    saturation = (high - low) / 2 / lightness.minimum(255 - lightness).clamp(min=1e-6)
    lightness = (lightness + by_lightness).clamp(0, 255)
    reach = (saturation + by_saturation / 255).clamp(0, 1) * lightness.minimum(255 - lightness)
    twelfths = ((2 * sixths + by_hue / 30 + first) % 12 for first in (0, 8, 4))
    return torch.stack([lightness - reach * (at - 3).minimum(9 - at).clamp(-1, 1) for at in twelfths], 2)


def with_noise(clips: Tensor, draws: Sequence[Sequence[float]]) -> Tensor:
    """Each clip has its own lowest and highest noise and its own seed, so it gets the same on any worker."""
    noise = torch.empty(clips.shape, device=clips.device)
    for own, (low, high, seed) in zip(noise, draws, strict=True):
        own.uniform_(low, high, generator=torch.Generator(clips.device).manual_seed(int(seed)))
    return (clips + noise).clamp_(0, 255)
