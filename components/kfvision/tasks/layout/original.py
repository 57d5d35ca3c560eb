"""The checkpoints of LGT-Net's authors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kfvision.recipe.schema import Recipe
from kfvision.tasks.original import Converted, Misfit, Original, Renamings, renamed

if TYPE_CHECKING:
    from torch import Tensor

_HORIZON = r"^feature_extractor\.reduce_height_module\.ghc_lst\.(\d+)\.layer\.(\d+)\.layers"
_RENAMINGS: Renamings = (
    (r"^feature_extractor\.feature_extractor\.encoder\.", "backbone."),
    (r"^(backbone\.(.*\.)?conv\d)\.1\.", r"\1."),  # they wrap a convolution in a padding
    (rf"{_HORIZON}\.0\.1\.", lambda at: f"horizon.{at[1]}.{3 * int(at[2])}."),
    (rf"{_HORIZON}\.1\.", lambda at: f"horizon.{at[1]}.{3 * int(at[2]) + 1}."),
    (r"^transformer\.layers\.(\d+)\.0\.norm\.", r"transformer.\1.norm."),
    (r"^transformer\.layers\.(\d+)\.0\.fn\.(attend\.)?", r"transformer.\1.attention."),
    (r"^transformer\.layers\.(\d+)\.1\.norm\.", r"transformer.\1.mlp.0."),
    (r"^transformer\.layers\.(\d+)\.1\.fn\.net\.0\.", r"transformer.\1.mlp.1."),
    (r"^transformer\.layers\.(\d+)\.1\.fn\.net\.3\.", r"transformer.\1.mlp.3."),
    (r"\.to_qkv\.", ".qkv."),
    (r"\.to_out\.0\.", ".out."),
    (r"\.relative_pos_embed\.rpe_table$", ".positions"),
    (r"^linear_depth_output\.", "depth."),
    (r"^linear_ratio\.", "ratio_parts."),
    (r"^linear_ratio_output\.", "ratio."),
)


def _convert(tensors: Mapping[str, Tensor], recipe: Recipe, names: Sequence[str] | None) -> Converted:
    if names is not None:
        raise Misfit("has no classes. Leave out --classes.")
    return Converted(renamed(tensors, _RENAMINGS), [], {}, {})


LGT_NET = Original("LGT-Net", "lgt-net-mp3d", "mit", True, "linear_depth_output.weight", _convert)
