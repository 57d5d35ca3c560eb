"""The recipe keys of classification."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from kfvision.recipe.schema import DataSection, LossSection, ModelSection, Recipe
from kfvision.recipe.values import NotInId, Section, Share, Side

Spread = Annotated[float, Field(gt=0, le=1)]


class ClassifyModel(ModelSection):
    name: str = Field(description="A timm model, `resnet50-vd` for timm's `resnet50d`, or `module:function`.")
    trained_stages: NonNegativeInt | None = Field(
        None, description="Of a pretrained model, train only the head and this many last stages. Empty: all."
    )
    zero_head: bool = Field(False, description="Of a pretrained model, start a new last layer at zero, not at random.")
    mean: tuple[Share, Share, Share] | None = Field(None, description="RGB mean, from 0 to 1. Empty: timm's.")
    std: tuple[Spread, Spread, Spread] | None = Field(
        None, description="RGB standard deviation, on that scale. Empty: timm's."
    )


class ClassifyData(DataSection):
    crop_share: Annotated[float, Field(ge=0.25, le=1)] = Field(
        0.875, description="The share of the short side that the centre crop of evaluation and prediction covers."
    )
    label_column: NotInId[str | int | None] = Field(
        None, description="The name or number of a label file's column of classes. Empty: found by its usual names."
    )
    stored_size: Side | None = Field(None, description="The short side in shards. Empty: size / crop_share.")

    @property
    def size_before_crop(self) -> int:
        return math.floor(self.size / self.crop_share)


class Augment(Section):
    min_area: Annotated[float, Field(gt=0, le=1)] = Field(0.08, description="The least share of the area in a crop.")
    max_aspect: Annotated[float, Field(ge=1)] = Field(4 / 3, description="The most that a crop is wider or taller.")
    flip: bool = Field(True, description="Mirror half of the crops.")
    size_share: Annotated[float, Field(ge=0.25, le=1)] = Field(
        1, description="The side of training crops, as a share of `data.size`, for timm models that take any size."
    )


class ClassifyLoss(LossSection):
    name: Literal["cross_entropy", "binary_cross_entropy"] = Field("cross_entropy", description="The loss.")
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = Field(
        0, description="The share of each target that is spread over all classes."
    )


class ClassifyRecipe(Recipe):
    model: ClassifyModel
    data: ClassifyData = ClassifyData()
    loss: ClassifyLoss = ClassifyLoss()
    augment: Augment = Augment()
