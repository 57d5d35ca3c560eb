"""The recipe keys of room layout."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from kfvision.recipe.schema import DataSection, ModelSection, UnmixedRecipe
from kfvision.recipe.values import Section

Walls = Literal["raw", "any_angle", "manhattan", "cuboid"]


class LayoutModel(ModelSection):
    name: str = Field(description="The backbone: a convolutional timm model.")
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = Field(
        0, description="If pretrained, these first stages are not trained. The stem is one."
    )
    blocks: PositiveInt = Field(8, description="Of the transformer.")
    heads: PositiveInt = Field(8, description="Of each attention.")
    hidden: PositiveInt = Field(2048, description="The width of the feed-forward networks.")
    window: PositiveInt = Field(16, description="The tokens in a window.")
    walls: Walls = Field("raw", description="What is fitted to the predicted depths. `raw`: a corner for each.")


class LayoutData(DataSection):
    size: Annotated[int, Field(ge=32, le=4096, multiple_of=32)] = Field(512, description="The panorama's height.")


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    roll: bool = Field(True, description="Turn the camera by a random number of columns.")
    max_stretch: Annotated[float, Field(ge=1)] = Field(
        2, description="The most that each side of a room is made longer or shorter."
    )
    max_gamma: Annotated[float, Field(ge=1)] = Field(2, description="The largest gamma, and the inverse of the least.")


class LayoutRecipe(UnmixedRecipe):
    model: LayoutModel
    data: LayoutData = LayoutData()
    augment: Augment = Augment()
