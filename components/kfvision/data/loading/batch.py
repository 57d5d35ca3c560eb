"""What a task's model is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kfvision.data.loading.plan import MixPlan, SamplePlan, join_targets
from kfvision.data.prepared.samples import Sample


@dataclass(frozen=True)
class Batch:
    images: Tensor  # uint8 (views of all samples, 3, height, width), padded with zeros on the right and below
    targets: dict[str, Tensor]  # each sample's arrays, joined along their first axis
    samples: Sequence[Sample]
    plans: Sequence[SamplePlan]  # on the host: read sizes and lengths here, and the device need not be waited for
    mix: "Mix | None" = None


class Mix(NamedTuple):
    """Each image is mixed with a partner's."""

    partners: Batch  # the same mixed images, with the partners' targets, samples and plans
    own_share: float


def assemble(images: Tensor, samples: Sequence[Sample], plans: Sequence[SamplePlan], device: torch.device) -> Batch:
    """Makes a batch without loading processes, as prediction does."""
    targets = {name: to_device(torch.from_numpy(values), device) for name, values in join_targets(plans).items()}
    return Batch(to_device(images, device), targets, samples, plans)


def mix_images(own: Tensor, partners: Tensor, plan: MixPlan) -> tuple[Tensor, float]:
    """Mixup or CutMix. uint8 in and out, with the share really left of `own`: a box may reach over the edge."""
    if plan.box_centre is None:
        return torch.lerp(partners.float(), own.float(), plan.own_share).round_().to(torch.uint8), plan.own_share
    half = math.sqrt(1 - plan.own_share) / 2
    rows, columns = (
        slice(round(max(0, centre - half) * side), round(min(1, centre + half) * side))
        for centre, side in zip(plan.box_centre, own.shape[2:], strict=True)
    )
    mixed, box = own.clone(), partners[..., rows, columns]
    mixed[..., rows, columns] = box
    return mixed, 1 - box.numel() / own.numel()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # a copy from pageable memory would make the host wait
    return tensor.to(device, non_blocking=True)
