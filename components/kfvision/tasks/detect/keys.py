"""Detection's recipe keys."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from kfvision.models.hub_checkpoint import CheckpointText, check_name, is_hub_detector
from kfvision.recipe.schema import LossSection, ModelSection, NotInId, Section, Share, Side, UnmixedRecipe, as_list
from kfvision.tasks.detect.tiles import Tiling
from kfvision.tasks.objects.task import ObjectData

_Fraction = Annotated[float, Field(gt=0, le=1)]

_OF_SALIENCE_DETR = (
    *("model.frozen_stages", "model.backbone_bn", "model.width", "model.heads", "model.hidden", "model.level_shares"),
    *("model.layer_shares", "model.attending", "model.fusion_blocks", "model.decoder_layers", "model.queries"),
    *("model.spare_classes", "data.pool_size", "loss.denoising"),
)


class DetectModel(ModelSection):
    name: str = Field(
        description="A convolutional timm model as Salience-DETR's backbone, or a [whole detector]"
        "(pretrained-detectors.md) as `hf-hub:OWNER/NAME` or `hf-hub:./FOLDER`."
    )
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]*$")] | None = Field(
        None, description="A hub detector's commit, tag or branch. Empty: `main`, as the workspace first saw it."
    )
    checkpoint: NotInId[CheckpointText | None] = Field(
        None, description="Set from the hub detector's files: its architecture, classes and preprocessing."
    )
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = Field(
        2, description="Of a pretrained backbone, these first stages are not trained. The stem is one."
    )
    backbone_bn: bool = Field(False, description="Train the BatchNorms of a pretrained backbone too.")
    width: Annotated[int, Field(gt=0, multiple_of=32)] = Field(256, description="Of a token.")
    heads: PositiveInt = Field(8, description="Of each attention.")
    hidden: PositiveInt = Field(2048, description="The width of the feed-forward networks.")
    level_shares: tuple[_Fraction, _Fraction, _Fraction, _Fraction] = Field(
        (0.4, 0.8, 1, 1), description="The share of each level's tokens that is kept, from the finest."
    )
    layer_shares: Annotated[tuple[_Fraction, ...], BeforeValidator(as_list), Field(min_length=1)] = Field(
        (1, 0.8, 0.6, 0.6, 0.4, 0.2), description="One encoder layer for each: the share of the kept that it updates."
    )
    attending: PositiveInt = Field(300, description="The tokens in an encoder layer's self-attention.")
    fusion_blocks: NonNegativeInt = Field(3, description="The gated blocks in each fusion of two levels.")
    decoder_layers: PositiveInt = Field(6, description="Each refines the boxes.")
    queries: PositiveInt = Field(900, description="At least the objects in any image; fewer are refused.")
    spare_classes: NonNegativeInt = Field(
        0, description="Set by `import`: the original's rows without a class, which still help to rank the tokens."
    )
    detections: PositiveInt = Field(300, description="The boxes in a prediction. At least the objects in any image.")

    @model_validator(mode="after")
    def _name_is_well_formed(self) -> Self:
        if is_hub_detector(self.name):
            check_name(self.name)
        return self

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("model.heads must divide model.width. Change one")
        return self


class DetectData(ObjectData):
    size: Annotated[int, Field(ge=64, le=8192)] = Field(800, description="The short side of the model's input.")
    max_size: Side | None = Field(None, description="The most that its long side may be. Empty: 1333/800 of size.")
    stored_size: Side | None = Field(
        None, description="The short side in shards. Empty: 1.5 times size, or all pixels if there are tiles."
    )
    tile: Annotated[int, Field(ge=32, le=8192)] | None = Field(
        None,
        description="The side of the [tiles](detection.md#small-objects-in-large-photos), in source pixels.",
    )
    tile_overlap: Annotated[float, Field(ge=0.05, le=0.5)] = Field(
        0.2, description="The least share of a tile's side that its neighbour shows too."
    )
    train_on_empty: bool = Field(True, description="Train on images, or tiles, without objects too.")
    group_by_aspect: bool = Field(
        True, description="Fill a batch with images of like shape, so that little is padding."
    )
    pool_size: PositiveInt | None = Field(
        None, description="Each run of so many images has its own numbers of tokens and noisy queries. Empty: a batch."
    )
    category_ids: dict[str, int] = Field({}, description="Set from the annotations: each class's id there.")

    @property
    def long_side(self) -> int:
        return self.max_size or round(self.size * 1333 / 800)

    @property
    def tiling(self) -> Tiling | None:
        return Tiling(self.tile, self.tile_overlap) if self.tile else None


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    min_scale: _Fraction = Field(
        0.6, description="The short side is drawn from this share of data.size up to all of it."
    )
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

    def unused_keys(self) -> dict[str, str]:
        if is_hub_detector(self.model.name):
            return dict.fromkeys(_OF_SALIENCE_DETR, "on a detector from the hub, whose own settings are model.options")
        return {"model.revision": "unless model.name is a detector from the hub"}


def queries_of(model: DetectModel) -> tuple[str, int]:
    """The key that says how many objects the model can find at once, and its value."""
    if not (is_hub_detector(model.name) and model.checkpoint):
        return "model.queries", model.queries
    settings: dict[str, Any] = model.checkpoint.settings | model.options
    name = "num_detection_tokens" if "num_detection_tokens" in settings else "num_queries"
    return f"model.options.{name}", int(settings[name])
