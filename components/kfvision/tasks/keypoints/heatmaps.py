"""Joints to heat maps and back. Cell i stands for the crop's pixel 4 i, whose centre is at 4 i + 0.5."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kfvision.models.fastpose import STRIDE


def gaussians(points: Tensor, shape: tuple[int, int], sigma: float, exact_peaks: bool) -> Tensor:
    """From (..., 2) in the crop's pixels to (..., rows, columns). A map is empty if its patch lies outside."""
    places = (points - 0.5) / STRIDE
    cells = (places + 0.5).floor()
    profiles = []
    for axis, count in ((1, shape[0]), (0, shape[1])):
        steps = torch.arange(count, device=points.device)
        distances = steps - (places if exact_peaks else cells)[..., axis, None]
        profiles.append(
            (-(distances**2) / (2 * sigma**2)).exp() * ((steps - cells[..., axis, None]).abs() <= 3 * sigma)
        )
    return profiles[0][..., None] * profiles[1][..., None, :]


def mirrored_back(maps: Tensor, partners: list[int]) -> Tensor:
    """The maps of a mirrored crop as those of the plain one. Cells are not centred in the crop, hence the shift."""
    maps = maps.flip(-1)[:, partners]
    return torch.cat([maps[..., :1], maps[..., :-1]], -1)


def peaks(maps: Tensor) -> Tensor:
    """x and y in the crop's pixels, and the score. A peak moves a quarter cell towards its higher neighbour."""
    rows, columns = maps.shape[-2:]
    scores, places = maps.flatten(-2).max(-1, keepdim=True)
    x, y = places % columns, places // columns
    flat = pad(maps.flatten(-2), (columns, columns))
    slopes = [
        flat.gather(-1, places + columns + step) - flat.gather(-1, places + columns - step) for step in (1, columns)
    ]
    is_inside = (x > 1) & (x < columns - 1) & (y > 1) & (y < rows - 1)
    cells = (torch.cat([x, y], -1) + 0.25 * torch.cat(slopes, -1).sign() * is_inside) * (scores > 0)
    return torch.cat([cells * STRIDE + 0.5, scores], -1)
