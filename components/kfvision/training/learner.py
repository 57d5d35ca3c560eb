"""The model with its optimizer, and one step of learning."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kfvision.data.loading.batch import Batch, Mix
from kfvision.errors import InputError
from kfvision.inference.weights import infinite_tensors
from kfvision.system.devices import seed_device
from kfvision.tasks.protocol import Method, Prediction
from kfvision.training import mixed_precision
from kfvision.training.activity import BACKWARD
from kfvision.training.auto_settings import ResolvedSettings
from kfvision.training.batch_norm import CpuSyncBatchNorm, frozen_layers
from kfvision.training.distributed import World
from kfvision.training.ema import ModelEma
from kfvision.training.optimizer import build_optimizer
from kfvision.training.selection import Weights


class Learner:
    def __init__(self, method: Method, model: nn.Module, settings: ResolvedSettings, world: World) -> None:
        self._method, self._settings, self._world, self._recipe = method, settings, world, method.recipe
        train, ema = self._recipe.train, self._recipe.ema
        self._frozen_layers = frozen_layers(model, self._recipe.model)
        self.infinite_constants = infinite_tensors(model)
        self._sync_bn: AbstractContextManager[Any] = nullcontext()
        if train.sync_bn and world.size > 1 and world.device.type == "cpu":
            self._sync_bn = CpuSyncBatchNorm(world)
        elif train.sync_bn and world.size > 1:
            from timm.layers.norm_act import convert_sync_batchnorm

            model = convert_sync_batchnorm(model)
        self.model: nn.Module = _on_device(model, world.device, settings.torch_memory_format)
        self._ema = ModelEma(model, ema.decay, ema.warmup, self.infinite_constants) if ema.decay else None
        if settings.precision == "fp8":
            mixed_precision.convert_to_fp8(model)
        self.optimizer = build_optimizer(method, model, world.device)
        self.scaler = mixed_precision.loss_scaler(settings.precision, world.device)
        self._ddp = self._wrap_in_ddp() if world.size > 1 else None
        self._needs_warm_up = world.size > 1
        self._forward_model: Any = self._ddp or model
        if train.compile:
            mode = None if train.compile_mode == "default" else train.compile_mode
            self._forward_model = torch.compile(self._forward_model, backend=train.compile, mode=mode)
        self.enter_training_mode(model)

    @property
    def models(self) -> dict[Weights, nn.Module]:
        return {"raw": self.model, "ema": self._ema.model} if self._ema else {"raw": self.model}

    def counts(self, micro_batches: Sequence[Batch]) -> dict[str, float]:
        """What each loss is divided by, for this worker's samples."""
        counts: Counter[str] = Counter()
        for batch in micro_batches:
            mix = batch.mix
            sides = [(batch, mix.own_share), (mix.partners, 1 - mix.own_share)] if mix else [(batch, 1.0)]
            for side, share in sides:
                counts.update({name: share * count for name, count in self._method.counts(side).items()})
        if unknown := self._recipe.loss.weights.keys() - counts.keys():
            raise InputError(f"loss.weights names '{min(unknown)}', but the losses are: {', '.join(counts)}.")
        return dict(counts)

    def step(
        self, step: int, micro_batches: Sequence[Batch], counts: Mapping[str, float], lr: float
    ) -> dict[str, Tensor]:
        """Gives this worker's share of each loss, still on the device."""
        if self._needs_warm_up:
            self._warm_up_ddp(micro_batches[0], counts)
        self.seed_dropout(step)
        losses = self._gradients(micro_batches, counts)
        if clip_norm := self._recipe.optimizer.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self._ema:
            self._ema.update(step)
        return losses

    def loss_sums(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        batch = self._in_memory_format(batch)
        with mixed_precision.autocast(self._settings.precision, self._world.device), self._sync_bn:
            if batch.mix:
                return self._method.mixed_losses(model, batch, batch.mix)
            return self._method.losses(model, batch)

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        with torch.no_grad(), mixed_precision.autocast(self._settings.precision, self._world.device):
            return self._method.predict(model, self._in_memory_format(batch))

    def enter_training_mode(self, model: nn.Module) -> None:
        model.train()
        for name in self._frozen_layers:
            model.get_submodule(name).eval()

    def seed_dropout(self, step: int) -> None:
        # Integers hash alike in every process.
        seed_device(self._world.device, hash((self._recipe.train.seed, step, self._world.rank)) % 2**63)

    def _wrap_in_ddp(self) -> DistributedDataParallel:
        section = self._recipe.distributed
        return DistributedDataParallel(
            self.model,
            forward_sync_buffers=False,  # they play no part in a step, and are shared before a validation
            gradient_as_bucket_view=True,
            bucket_cap_mb=section.bucket_mb,
            find_unused_parameters=section.find_unused_parameters or self._method.skips_parameters,
        )

    def _gradients(self, micro_batches: Sequence[Batch], counts: Mapping[str, float]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        losses: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, 1):
            with self._ddp.no_sync() if self._ddp and number < len(micro_batches) else nullcontext():
                self._world.activity.enter("in the forward pass")
                shares = {
                    name: total.float() * self._recipe.loss.weights.get(name, 1) / (counts[name] or 1)
                    for name, total in self.loss_sums(self._forward_model, batch).items()
                }
                self._world.activity.enter(BACKWARD)
                # DDP averages gradients over the workers, and the shares are to be added.
                self.scaler.scale(torch.stack(list(shares.values())).sum() * self._world.size).backward()
            losses = {name: share.detach() + losses.get(name, 0) for name, share in shares.items()}
        self._world.activity.enter("updating the weights")
        return losses

    def _warm_up_ddp(self, batch: Batch, counts: Mapping[str, float]) -> None:
        """DDP regroups its gradients after its first backward pass, which changes the order of their sums.

        With that pass thrown away, a resumed run sums as an unbroken one does.
        """
        self._needs_warm_up = False
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        self._gradients([batch], counts)
        for buffer, saved in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(saved)

    def _in_memory_format(self, batch: Batch) -> Batch:
        images = batch.images.contiguous(memory_format=self._settings.torch_memory_format)
        mix = batch.mix and Mix(replace(batch.mix.partners, images=images), batch.mix.own_share)
        return replace(batch, images=images, mix=mix)


def _on_device(model: nn.Module, device: torch.device, memory_format: torch.memory_format) -> nn.Module:
    """Module.to takes one format. A 3D convolution has its own, and on a CPU it is slower with it."""
    formats = {4: memory_format}
    if memory_format == torch.channels_last and device.type == "cuda":
        formats[5] = torch.channels_last_3d
    for parameter in model.to(device).parameters():
        if parameter.ndim in formats:
            parameter.data = parameter.data.to(memory_format=formats[parameter.ndim])
    return model
