"""A trunk, with a reasoning unit after every other block of its middle stages, and a classifier."""

from collections.abc import Mapping

from torch import Tensor, nn

from kfvision.models.glore.reasoning import GlobalReasoning
from kfvision.models.glore.trunks import Trunk


class GloRe(nn.Module):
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
                if (name := f"{stage}_{number}") in self.units:
                    maps = self.units[name](maps)
        return self.head(self.dropout(self.ending(maps).mean((2, 3, 4)))).float()  # type: ignore[no-any-return]

    def freeze(self, stages: int) -> None:
        for part in [self.stem, *self.stages][:stages]:
            part.requires_grad_(False)


def _blocks_with_units(blocks: int) -> range:
    """Every other one. A long stage has three, after a quarter, a half and three quarters of it."""
    quarter = round(blocks / 4)
    return range(0, blocks, 2) if blocks <= 6 else range(quarter - 1, 3 * quarter, quarter)


def inflated_weights(source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A 2D kernel is spread evenly over time, so that a still clip gives what its picture gave."""
    frames = {name: tensor.shape[2] for name, tensor in state.items() if tensor.ndim == 5}
    return {
        name: tensor[:, :, None].repeat(1, 1, frames[name], 1, 1) / frames[name]
        if name in frames and tensor.ndim == 4
        else tensor
        for name, tensor in source.items()
    }
