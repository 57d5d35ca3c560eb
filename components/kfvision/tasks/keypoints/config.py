"""The recipe keys of keypoints."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from kfvision.recipe.schema import DataSection, LossSection, ModelSection, UnmixedRecipe
from kfvision.recipe.values import Names, Section, Share, Side, as_list

_CropSide = Annotated[int, Field(ge=32, le=8192, multiple_of=32)]
Pairs = tuple[tuple[str, str], ...]


class KeypointsModel(ModelSection):
    name: str = Field(description="The backbone: a convolutional timm model.")
    squeeze_excite: bool = Field(False, description="Add a gate to the first block of each stage of a ResNet.")
    flip_test: bool = Field(
        True, description="Average each prediction with the mirrored crop's, if the pairs are known."
    )


class KeypointsData(DataSection):
    size: _CropSide = Field(256, description="The height of a crop.")
    width: _CropSide = Field(192, description="The width of a crop.")
    stored_size: Side | None = Field(None, description="The whole image's short side in shards. Empty: 4 times size.")
    joints: Names = Field((), description="The joints' names, in order. Empty: those of the annotations.")
    flip_pairs: Pairs | None = Field(
        None,
        description="The joints that swap in a mirror; `[]` if none do. Empty: by `flip_idx`, or by their names.",
    )
    sigmas: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_list)] = Field(
        (), description="OKS's tolerance for each joint, or one for all. Empty: COCO's for its joints, else 0.05."
    )
    limbs: Pairs = Field((), description="The joints that are drawn joined. Empty: those of the annotations.")
    category_ids: dict[str, int] = Field({}, description="Set from the annotations: each class's id there.")


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    scale: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.3, description="The deviation of a crop's size, and its limit."
    )
    rotation: NonNegativeFloat = Field(
        40, description="The deviation of its angle, in degrees. The limit is twice that."
    )
    rotated: Share = Field(0.6, description="The share of the crops that are rotated.")


class KeypointsLoss(LossSection):
    sigma: PositiveFloat = Field(2, description="Of a target's Gaussian, in cells of the heat map.")
    exact_peaks: bool = Field(
        False, description="Centre it on the joint, and not on the nearest cell. Small crops gain."
    )


class KeypointsRecipe(UnmixedRecipe):
    model: KeypointsModel
    data: KeypointsData = KeypointsData()
    loss: KeypointsLoss = KeypointsLoss()
    augment: Augment = Augment()
