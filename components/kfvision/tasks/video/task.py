"""Video classification's recipe keys, and its `Task`: the half of it that needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self

from PIL import Image, ImageDraw, ImageFont
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.files import Found, Label, Source
from kfvision.media.images import Pixels
from kfvision.media.videos import Timeline
from kfvision.recipe.schema import ModelSection, Recipe, Section
from kfvision.tasks.classify.task import ClassifyData, ClassifyLoss, SingleLabelTask
from kfvision.tasks.protocol import Method, Prediction
from kfvision.tasks.video.formats import find_videos
from kfvision.tasks.video.original import GLORE

_Stages = Annotated[int, Field(ge=0, le=5)]

_COLUMNS, _ROWS, _SIDE, _GAP = 4, 2, 256, 4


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
    fold: Annotated[int, Field(ge=1, le=99)] = Field(1, description="Which of the splits of UCF101 or HMDB51 is read.")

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


class Video(SingleLabelTask):
    recipe: VideoRecipe
    recipe_type = VideoRecipe
    original = GLORE
    nominal_classes = 400
    requirements = ("av",)

    def find_files(self, source: Source) -> Found:
        return find_videos(source, self.recipe.data)

    def timeline(self) -> Timeline:
        return Timeline(self.recipe.data.frame_rate, self.recipe.data.stored_step)

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or self.recipe.data.size_before_crop

    def picture(self, content: bytes, prediction: Prediction, label: Label) -> Image.Image:
        return _film_strip(content, self.stored_form(), f"{prediction['label']} {prediction['score']:.2f}")

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.video.method import VideoMethod

        return VideoMethod(self.recipe, classes)


def _film_strip(content: bytes, form: StoredForm, caption: str) -> Image.Image:
    """Eight frames from its start to its end, in two rows."""
    frames, every = list[Pixels](), 1
    for number, frame in enumerate(replace(form, short_side=_SIDE, long_side=_SIDE).frames_of(content)):
        if not number % every:
            frames.append(frame.pixels)
        if len(frames) > 128:
            frames, every = frames[::2], 2 * every
    height, width = (side + _GAP for side in frames[0].shape[:2])
    strip = Image.new("RGB", (_COLUMNS * width + _GAP, _ROWS * height + _GAP + 24), "dimgray")
    for place in range(_COLUMNS * _ROWS):
        pixels = frames[round(place * (len(frames) - 1) / (_COLUMNS * _ROWS - 1))]
        strip.paste(Image.fromarray(pixels), (_GAP + place % _COLUMNS * width, _GAP + place // _COLUMNS * height))
    ImageDraw.Draw(strip).text((_GAP, strip.height - 24), caption, "white", ImageFont.load_default(18))
    return strip
