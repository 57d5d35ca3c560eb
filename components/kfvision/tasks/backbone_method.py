"""The members of `Method` for a model that is built on a timm trunk, which it keeps as `backbone`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from kfvision.models import backbone
from kfvision.models.backbone import build_backbone
from kfvision.models.layers import Normalisation, recording_means
from kfvision.recipe.schema import Recipe
from kfvision.storage import Store
from kfvision.tasks.protocol import Method


class BackboneMethod(Method):
    strides: ClassVar[Sequence[int]]

    def __init__(self, recipe: Recipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        self._name = backbone.full_name(recipe.model.name)
        self.normalised = Normalisation(*backbone.input_statistics(self._name))

    def resolve_model(self) -> dict[str, Any]:
        return {"name": self._name}

    def fetch_published(self, weights: Store) -> str:
        return backbone.fetch_published(self._name, weights)

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        state: dict[str, Tensor] = self.backbone(path).state_dict(prefix="backbone.")
        return state

    def recording_features(self, model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        return recording_means(model.get_submodule("backbone"), lambda _, maps: maps[-1])

    def backbone(self, weights: Path | None = None) -> Any:
        return build_backbone(self._name, self.recipe.model.options, self.strides, weights)
