"""The checkpoints of GloRe's authors: their models of Kinetics, and the 2D weights that those started from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kfvision.recipe.schema import Recipe
from kfvision.tasks.original import Converted, Misfit, Original, Renamings, names_of_rows, renamed

if TYPE_CHECKING:
    from torch import Tensor

_STEM = "conv1.conv.weight"
_RENAMINGS: Renamings = (
    (r"^conv1\.conv\.", "stem.0."),
    (r"^conv1\.bn\.", "stem.1."),
    (r"^conv(\d)\.B(\d+)_extra\.", lambda at: f"units.{int(at[1]) - 2}_{int(at[2]) - 1}."),
    (r"^conv(\d)\.B(\d+)\.", lambda at: f"stages.{int(at[1]) - 2}.{int(at[2]) - 1}."),
    (r"\.conv_m1\.", ".temporal."),
    (r"\.conv_m2\.", ".spatial."),
    (r"\.conv_m3\.", ".widen."),
    (r"\.conv_w1\.", ".shortcut."),
    (r"\.conv_state\.", ".to_states."),
    (r"\.conv_proj\.", ".to_nodes."),
    (r"\.conv_extend\.", ".back."),
    (r"\.gcn\.conv1\.", ".across_nodes."),
    (r"\.gcn\.conv2\.", ".across_states."),
    (r"\.(bn|blocker)\.", ".norm."),
    (r"^tail\.", "ending."),
    (r"^classifier\.", "head."),
)
_TRUNK = "stem.", "stages.", "ending."


def _convert(tensors: Mapping[str, Tensor], recipe: Recipe, names: Sequence[str] | None) -> Converted:
    ours = renamed(tensors, _RENAMINGS)
    is_deep = any(name.startswith("stages.2.22.") for name in ours)
    network: dict[str, Any] = {"model.name": "glore-resnet101" if is_deep else "glore-resnet50"}
    if tensors[_STEM].ndim == 4:
        if names is not None:
            raise Misfit("holds 2D weights, of which only the trunk is used. Leave out --classes.")
        trunk = {name: tensor for name, tensor in ours.items() if not name.startswith("head.")}
        return Converted(trunk, _kinetics_classes(), network, {}, _TRUNK)
    # Their graph's layers are convolutions with a kernel of one.
    ours |= {name: tensor.squeeze(2) for name, tensor in ours.items() if ".across_" in name and tensor.ndim == 3}
    network |= {"model.average_places": False, "model.flat_stages": 0, "data.motion_only": False}
    classes = names_of_rows(len(tensors["classifier.weight"]), names, _kinetics_classes())
    return Converted(ours, classes, network, {})


def _kinetics_classes() -> list[str]:
    """As the authors spell them. Their order is torchvision's."""
    from torchvision.models.video import R3D_18_Weights

    return [name.replace(" ", "_") for name in R3D_18_Weights.KINETICS400_V1.meta["categories"]]


GLORE = Original("GloRe", "glore-kinetics", "mit", True, _STEM, _convert)
