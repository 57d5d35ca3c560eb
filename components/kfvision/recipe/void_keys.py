"""The keys that have no effect unless another is set. Whoever sets one alone expects something that will not happen."""

from collections.abc import Iterator
from typing import Any

from kfvision.recipe.schema import OWN_SCHEDULES, Recipe

_VALIDATES = ("validation.every_epochs", "validation.every_steps")
_NEEDS_ONE_OF = {
    "model.keep_bn_statistics": ("model.pretrained",),
    "schedule.warmup_from": ("schedule.warmup_epochs", "schedule.warmup_steps"),
    "mix.probability": ("mix.mixup_alpha", "mix.cutmix_alpha"),
    "ema.warmup": ("ema.decay",),
    "early_stop.patience": _VALIDATES,
    "early_stop.min_gain": ("early_stop.patience",),
    "checkpoint.best_by": _VALIDATES,
    "profile.steps": ("profile.start_step",),
}
# A task of the user's own may mean something else by these names.
_OF_BUILT_IN_TASKS = {
    "model.trained_stages": ("model.pretrained",),
    "model.frozen_stages": ("model.pretrained",),
    "model.zero_head": ("model.pretrained",),
    "data.tile_overlap": ("data.tile",),
    "augment.rotation": ("augment.rotated",),
}


def void_keys(recipe: Recipe) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each key that would have no effect, whatever its value, with the keys of which one would give it some."""
    needs = _NEEDS_ONE_OF | ({} if recipe.task in recipe.import_paths() else _OF_BUILT_IN_TASKS)
    if recipe.retrain.start == "fresh":
        needs["model.reset"] = ("model.pretrained",)
    if recipe.select.step == "best":
        needs["select.step"] = _VALIDATES
    if recipe.schedule.name in OWN_SCHEDULES:
        needs["schedule.unit"] = ("schedule.milestones",)
    if not value_of(recipe, "model.frozen_stages"):  # to freeze none is what happens anyway
        needs.pop("model.frozen_stages", None)
    for key, others in needs.items():
        if not any(value_of(recipe, other) for other in others):
            yield key, others


def value_of(recipe: Recipe, key: str) -> Any:
    """None for a key of another task."""
    section, name = key.split(".")
    return getattr(getattr(recipe, section, None), name, None)
