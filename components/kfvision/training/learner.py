"""The model with its optimizer, and one step of learning."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from kfvision.loading.batch import Batch
from kfvision.recipe.schema import Recipe
from kfvision.tasks.protocol import Method, Prediction
from kfvision.training.choices import Choices
from kfvision.training.optimization import build_optimizer
from kfvision.training.world import World


class Learner:
    def __init__(self, method: Method, model: nn.Module, recipe: Recipe, choices: Choices, world: World) -> None:
        self._method, self._choices, self._world, self._seed = method, choices, world, recipe.train.seed
        self.model: nn.Module = model.to(world.device, memory_format=choices.torch_memory_format)  # type: ignore[call-overload]
        self.optimizer = build_optimizer(recipe.optimizer, model.parameters())
        self._replicated = self.model
        self._needs_rehearsal = world.size > 1
        if world.size > 1:
            # Running statistics play no part in a training step, so they are shared only before an evaluation.
            self._replicated = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
        self.enter_training_mode()

    def step(self, step: int, batch: Batch, counts: Mapping[str, float], lr: float) -> dict[str, Tensor]:
        """Gives this worker's share of each loss, still on the device."""
        if self._needs_rehearsal:
            self._rehearse(batch, counts)
        self._seed_dropout(step)
        losses = self._backward(batch, counts)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        return losses

    def predict(self, batch: Batch) -> list[Prediction]:
        with torch.no_grad(), self._choices.autocast(self._world.device):
            return self._method.predict(self.model, self._in_memory_format(batch))

    def enter_training_mode(self) -> None:
        self._replicated.train()
        for module in self.model.modules():
            if isinstance(module, _BatchNorm) and module.affine and not module.weight.requires_grad:
                module.eval()  # a frozen layer keeps its statistics too

    def enter_evaluation_mode(self) -> None:
        self._world.copy_from_main(self.model.buffers())
        self._replicated.eval()

    def _backward(self, batch: Batch, counts: Mapping[str, float]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        with self._choices.autocast(self._world.device):
            sums = self._method.losses(self._replicated, self._in_memory_format(batch))
        shares = {name: total.float() / max(counts[name], 1) for name, total in sums.items()}
        # DDP averages gradients over the workers, and the shares are to be added.
        (torch.stack(list(shares.values())).sum() * self._world.size).backward()
        return {name: share.detach() for name, share in shares.items()}

    def _rehearse(self, batch: Batch, counts: Mapping[str, float]) -> None:
        """DDP regroups its gradients after its first backward pass, which changes the order of their sums.

        With that pass thrown away, a resumed run sums as an unbroken one does.
        """
        self._needs_rehearsal = False
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        self._backward(batch, counts)
        for buffer, saved in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(saved)

    def _seed_dropout(self, step: int) -> None:
        device = self._world.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(hash((self._seed, step, self._world.rank)))  # integers hash alike in every process

    def _in_memory_format(self, batch: Batch) -> Batch:
        return replace(batch, images=batch.images.contiguous(memory_format=self._choices.torch_memory_format))
