"""Where a clip changes, whatever its scene, colours and brightness."""

from torch import Tensor
from torch.nn import functional

_LEAST_SPREAD = 3  # a level in each colour, or the noise of a still clip would be blown up


def motion_maps(clips: Tensor) -> Tensor:
    """From levels of (batch, frames, 3, height, width) to the same with one frame fewer, centred on zero."""
    grey = clips.float().sum(2)
    variance = (grey - grey.mean(1, keepdim=True)).square().mean((1, 2, 3), keepdim=True)
    changes = (grey[:, 1:] - grey[:, :-1]).abs() * (variance + _LEAST_SPREAD**2).rsqrt()
    # The root keeps a lamp from outweighing a dim figure, and the blur hides its outline.
    maps = functional.avg_pool2d(changes.sqrt(), 3, 1, 1)
    return (maps - maps.mean((1, 2, 3), keepdim=True)).unsqueeze(2).repeat(1, 1, 3, 1, 1)
