"""AlphaPose's checkpoints of FastPose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kfvision.recipe.schema import Recipe
from kfvision.recipe.void_keys import value_of
from kfvision.tasks.keypoints.skeleton import COCO_LIMBS, COCO_SIGMAS, DEFAULT_SIGMA, pairs_by_name
from kfvision.tasks.original import Converted, Misfit, Original, Renamings, renamed

if TYPE_CHECKING:
    from torch import Tensor

_RENAMINGS: Renamings = (
    (r"^preact\.", "backbone."),
    (r"\.se\.fc\.", ".se.layers."),
    (r"^duc(\d)\.conv\.", r"upsample.\1.0."),
    (r"^duc(\d)\.bn\.", r"upsample.\1.1."),
    (r"^conv_out\.", "head."),
)


def _convert(tensors: Mapping[str, Tensor], recipe: Recipe, names: Sequence[str] | None) -> Converted:
    if names is not None and len(names) != 1:
        raise Misfit(f"has one class, and --classes names {len(names)}. Leave that out, or give it one line.")
    has_gates = any(".se." in name for name in tensors)
    network: dict[str, Any] = {"model.squeeze_excite": has_gates}
    if has_gates:  # AlphaPose's network always has them, so any other was not trained on AlphaPose's inputs
        network["model.normalisation"] = "alphapose"
    labels = _skeleton(len(tensors["conv_out.weight"]), recipe) | {"data.pixel_indices": True}
    if names is None:
        labels["data.category_ids"] = {"person": 1}
    return Converted(renamed(tensors, _RENAMINGS), names or ["person"], network, labels)


def _skeleton(count: int, recipe: Recipe) -> dict[str, Any]:
    """The keys that a dataset would have defined, less those that the recipe sets."""
    joints = list(value_of(recipe, "data.joints") or COCO_SIGMAS)
    if len(set(joints)) != count or len(joints) != count:
        raise Misfit(f"has {count} joints. Give each a name of its own, in order: -o 'data.joints=[NAME, ...]'")
    known = {
        "data.joints": joints,
        "data.flip_pairs": pairs_by_name(joints),
        "data.limbs": [limb for limb in COCO_LIMBS if set(limb) <= set(joints)],
        "data.sigmas": [COCO_SIGMAS.get(name, DEFAULT_SIGMA) for name in joints],
    }
    return {key: value for key, value in known.items() if not value_of(recipe, key)}


FASTPOSE = Original("FastPose", "fastpose-coco", "alphapose-non-commercial", False, "duc1.conv.weight", _convert)
