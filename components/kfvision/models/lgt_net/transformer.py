"""The SWG transformer: blocks that attend in windows, in shifted windows, and around the whole ring."""

import torch
from torch import Tensor, nn


def swg_transformer(tokens: int, width: int, blocks: int, heads: int, hidden: int, window: int) -> nn.Module:
    def attention(block: int) -> nn.Module:
        if block % 2:
            return _Attention(width, heads, tokens, is_ring=True)
        return _Attention(width, heads, window, shift=window // 2 * (block % 8 in (2, 4)))

    return nn.Sequential(*(_Block(width, hidden, attention(block)) for block in range(blocks)))


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int, attention: nn.Module) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), attention
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.norm(tokens))
        return tokens + self.mlp(tokens)  # type: ignore[no-any-return]


class _Attention(nn.Module):
    places: Tensor

    def __init__(self, width: int, heads: int, span: int, shift: int = 0, is_ring: bool = False) -> None:
        super().__init__()
        self._heads, self._span, self._shift = heads, span, shift
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        apart = torch.arange(span) - torch.arange(span)[:, None]
        places = apart.abs().minimum(span - apart.abs()) if is_ring else apart + span - 1
        self.register_buffer("places", places, persistent=False)
        self.positions = nn.Parameter(torch.empty(span // 2 + 1 if is_ring else 2 * span - 1, heads))
        nn.init.xavier_uniform_(self.positions)

    def forward(self, tokens: Tensor) -> Tensor:
        windows = self.qkv(self._rolled(tokens, self._shift)).unflatten(1, (-1, self._span))
        queries, keys, values = windows.unflatten(3, (3, self._heads, -1)).permute(3, 0, 1, 4, 2, 5)
        weights = (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1)
        # After the softmax, as in the published model.
        mixed = (weights + nn.functional.embedding(self.places, self.positions).permute(2, 0, 1)) @ values
        return self._rolled(self.out(mixed.transpose(2, 3).flatten(3).flatten(1, 2)), -self._shift)

    @staticmethod
    def _rolled(tokens: Tensor, shift: int) -> Tensor:
        return tokens.roll(shift, 1) if shift else tokens
