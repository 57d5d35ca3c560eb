"""The recipe keys of detection."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from kfvision.recipe.schema import DataSection, LossSection, ModelSection, UnmixedRecipe
from kfvision.recipe.values import Section, Share, Side, as_list

_Kept = Annotated[float, Field(gt=0, le=1)]


class DetectModel(ModelSection):
    name: str = Field(description="The backbone: a convolutional timm model.")
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = Field(
        2, description="Of a pretrained backbone, these first stages are not trained. The stem is one."
    )
    backbone_bn: bool = Field(False, description="Train the BatchNorms of a pretrained backbone too.")
    width: Annotated[int, Field(gt=0, multiple_of=32)] = Field(256, description="Of a token.")
    heads: PositiveInt = Field(8, description="Of each attention.")
    hidden: PositiveInt = Field(2048, description="The width of the feed-forward networks.")
    level_shares: tuple[_Kept, _Kept, _Kept, _Kept] = Field(
        (0.4, 0.8, 1, 1), description="The share of each level's tokens that is kept, from the finest."
    )
    layer_shares: Annotated[tuple[_Kept, ...], BeforeValidator(as_list), Field(min_length=1)] = Field(
        (1, 0.8, 0.6, 0.6, 0.4, 0.2), description="One encoder layer for each: the share of the kept that it updates."
    )
    attending: PositiveInt = Field(300, description="The tokens in an encoder layer's self-attention.")
    fusion_blocks: NonNegativeInt = Field(3, description="The gated blocks in each fusion of two levels.")
    decoder_layers: PositiveInt = Field(6, description="Each refines the boxes.")
    queries: PositiveInt = Field(900, description="At least the objects in any image; fewer are refused.")
    detections: PositiveInt = Field(300, description="The boxes in a prediction. At least the objects in any image.")

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("model.heads must divide model.width. Change one")
        return self


class DetectData(DataSection):
    size: Annotated[int, Field(ge=64, le=8192)] = Field(800, description="The short side of the model's input.")
    max_size: Side | None = Field(None, description="The most that its long side may be. Empty: 1333/800 of size.")
    stored_size: Side | None = Field(None, description="The short side in shards. Empty: 1.5 times size.")
    train_on_empty: bool = Field(True, description="Train on images without objects too.")
    group_by_aspect: bool = Field(
        True, description="Fill a batch with images of like shape, so that little is padding."
    )
    category_ids: dict[str, int] = Field({}, description="Set from the annotations: each class's id there.")

    @property
    def long_side(self) -> int:
        return self.max_size or round(self.size * 1333 / 800)


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    min_scale: _Kept = Field(0.6, description="The short side is drawn from this share of data.size up to all of it.")
    crop: Share = Field(0.5, description="The share of the images that are cropped first.")
    keep_aspect: bool = Field(False, description="Crops have their image's shape, which saves padding.")


class DetectLoss(LossSection):
    denoising: NonNegativeInt = Field(
        100, description="About how many noisy copies of boxes, and as many false ones, an image gets."
    )


class DetectRecipe(UnmixedRecipe):
    model: DetectModel
    data: DetectData = DetectData()
    loss: DetectLoss = DetectLoss()
    augment: Augment = Augment()
