"""The recipe keys of video classification."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from kfvision.recipe.schema import ModelSection, Recipe
from kfvision.recipe.values import Section
from kfvision.tasks.classify.config import ClassifyData, ClassifyLoss

_Stages = Annotated[int, Field(ge=0, le=5)]


class VideoModel(ModelSection):
    name: str = Field(description="`glore-resnet50`, `glore-resnet101`, or a timm ResNet, which is inflated.")
    frozen_stages: _Stages = Field(0, description="If pretrained, these first stages are not trained. The stem is one.")
    flat_stages: _Stages = Field(0, description="These first stages see one frame at a time, which costs less.")
    average_places: bool = Field(False, description="The reasoning units average over places, where they would sum.")
    dropout: Annotated[float, Field(ge=0, lt=1)] = Field(0.5, description="Before the classifier.")


class VideoData(ClassifyData):
    clip_frames: Annotated[int, Field(ge=1, le=256)] = Field(8, description="The frames in a clip.")
    frame_rate: Annotated[float, Field(ge=0.1, le=240)] = Field(30, description="At which every video is read.")
    frame_interval: PositiveInt = Field(8, description="Between a clip's frames, at that rate.")
    stored_interval: PositiveInt | None = Field(
        None, description="Between the frames in shards; it must divide frame_interval. Empty: up to half of that."
    )
    test_clips: Annotated[int, Field(ge=1, le=32)] = Field(1, description="A prediction averages so many clips.")
    test_crops: Annotated[int, Field(ge=1, le=5)] = Field(1, description="And so many crops along their long side.")
    motion_only: bool = Field(False, description="The model sees where frames change, and not what they show.")
    fold: Annotated[int, Field(ge=1, le=99)] = Field(1, description="Which of UCF101's pairs of lists is read.")

    @property
    def stored_step(self) -> int:
        halves = range(max(1, self.frame_interval // 2), 0, -1)
        return self.stored_interval or next(step for step in halves if not self.frame_interval % step)

    @model_validator(mode="after")
    def _clips_can_be_read(self) -> Self:
        if self.frame_interval % self.stored_step:
            raise ValueError("data.stored_interval must divide data.frame_interval. Change one")
        if self.motion_only and self.clip_frames < 2:
            raise ValueError("data.motion_only needs two frames to compare. Raise data.clip_frames")
        return self


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    max_zoom: Annotated[float, Field(ge=1)] = Field(
        340 / 224, description="The most that the short side is of a crop's."
    )
    max_stretch: Annotated[float, Field(ge=1)] = Field(1.25, description="The most that a crop is widened or narrowed.")
    hls: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = Field(
        (30, 35, 25), description="The largest shifts of hue in degrees, and of lightness and saturation out of 255."
    )
    noise: NonNegativeFloat = Field(20, description="The most that is added to a pixel or taken from it, out of 255.")


class VideoRecipe(Recipe):
    model: VideoModel
    data: VideoData = VideoData()
    loss: ClassifyLoss = ClassifyLoss()
    augment: Augment = Augment()
