"""Video's half of the protocol that needs no torch."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image, ImageDraw, ImageFont

from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.files import Found, Label, LabelledFile, Source, media_files, note_unlabelled
from kfvision.errors import InputError, printable
from kfvision.media.images import Pixels
from kfvision.media.videos import Timeline, is_frame
from kfvision.storage import Entry
from kfvision.tasks.classify import formats
from kfvision.tasks.classify.formats import find_class_folders
from kfvision.tasks.classify.task import RankingTask
from kfvision.tasks.protocol import Method, Prediction
from kfvision.tasks.video.config import VideoRecipe
from kfvision.tasks.video.formats import read_kinetics, read_ucf101, with_ucf_group

# MERGED: A video as one picture.

_COLUMNS, _ROWS, _SIDE, _GAP = 4, 2, 256, 4


def film_strip(content: bytes, form: StoredForm, caption: str) -> Image.Image:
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


# MERGED: (the main part)


class Video(RankingTask):
    recipe: VideoRecipe
    recipe_type = VideoRecipe
    nominal_classes = 400
    requirements = ("av",)

    def find_files(self, source: Source) -> Found:
        videos, data = media_files(source), self.recipe.data
        listed = read_kinetics(source, videos, data.label_column) or read_ucf101(source, videos, data.fold)
        if listed and {file.given_split for file in listed.files} <= {"val", "test"}:
            listed.files += _trained_in_class_folders(
                source, sorted(set(videos) - {file.entry for file in listed.files})
            )
        found = note_unlabelled(listed, videos) if listed else formats.find_files(source, data.label_column)
        found.files = list(map(with_ucf_group, found.files))
        if frames := [entry.key for entry in source.entries if is_frame(entry.key)]:
            found.notes.append(
                f"Ignored images: {len(frames):,}, such as {printable(frames[0])}. "
                "Folders of frames are read only where the data has no video file."
            )
        return found

    def timeline(self) -> Timeline:
        return Timeline(self.recipe.data.frame_rate, self.recipe.data.stored_step)

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or self.recipe.data.size_before_crop

    def picture(self, content: bytes, prediction: Prediction, label: Label) -> Image.Image:
        return film_strip(content, self.stored_form(), f"{prediction['label']} {prediction['score']:.2f}")

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.video.method import VideoMethod

        return VideoMethod(self.recipe, classes)


def _trained_in_class_folders(source: Source, videos: list[Entry]) -> list[LabelledFile]:
    if not videos:
        return []
    try:
        return [one for one in find_class_folders(source, videos, "").files if one.given_split == "train"]
    except InputError:  # the snapshot says that there is nothing to train on
        return []
