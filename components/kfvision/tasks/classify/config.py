"""The recipe keys of classification."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat

from kfvision.recipe.schema import DataSection, ModelSection, Recipe, Section, Side


class ClassifyModel(ModelSection):
    name: str = Field(description="A timm model, with or without a weights tag. `resnet50-vd` is timm's `resnet50d`.")
    trained_stages: NonNegativeInt | None = Field(
        None, description="Of a pretrained model, train only the head and this many last stages. Empty: all."
    )
    mean: tuple[float, float, float] | None = Field(None, description="RGB mean, from 0 to 1. Empty: timm's.")
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = Field(
        None, description="RGB standard deviation. Empty: timm's."
    )


class ClassifyData(DataSection):
    crop_share: Annotated[float, Field(ge=0.25, le=1)] = Field(
        0.875, description="The share of the short side that the centre crop of evaluation and prediction covers."
    )
    stored_size: Side | None = Field(None, description="The short side in shards. Empty: size / crop_share.")

    @property
    def size_before_crop(self) -> int:
        return math.floor(self.size / self.crop_share)


class Augment(Section):
    min_area: Annotated[float, Field(gt=0, le=1)] = Field(0.08, description="The least share of the area in a crop.")
    max_aspect: Annotated[float, Field(ge=1)] = Field(4 / 3, description="The most that a crop is wider or taller.")
    flip: bool = Field(True, description="Mirror half of the crops.")


class ClassifyRecipe(Recipe):
    model: ClassifyModel
    data: ClassifyData = ClassifyData()
    augment: Augment = Augment()
