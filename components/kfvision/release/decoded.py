"""A source file, decoded for prediction."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from kfvision.datasets.pixels import StoredForm
from kfvision.datasets.samples import Sample
from kfvision.images import Pixels, pixels_in, read_image, room_for

_KEPT_BYTES = 128 * 2**20


class Decoded(NamedTuple):
    sample: Sample
    frames: Callable[[Collection[int]], Mapping[int, Pixels]]  # gives at least these


def room_to_decode(content: bytes, form: StoredForm) -> AbstractContextManager[None]:
    """To hold for as long as an image's pixels live. A video's frames come shrunk, and their reader takes its own."""
    return nullcontext() if form.is_video else room_for(pixels_in(content))


def decode(content: bytes, form: StoredForm) -> Decoded:
    if not form.is_video:
        pixels = read_image(content)
        size = pixels.shape[0], pixels.shape[1]
        return Decoded(Sample(None, size, size), lambda _: {0: pixels})

    # Which frames are needed follows from their number, so a video that is too long to keep is decoded twice.
    kept = {}
    for number, (pixels, source_size) in enumerate(form.frames_of(content)):  # noqa: B007
        if number * pixels.nbytes <= _KEPT_BYTES:
            kept[number] = pixels

    def frames(wanted: Collection[int]) -> Mapping[int, Pixels]:
        if kept.keys() >= set(wanted):
            return kept
        again = zip(range(max(wanted) + 1), form.frames_of(content), strict=False)
        return {at: frame.pixels for at, frame in again if at in wanted}

    return Decoded(Sample(None, (pixels.shape[0], pixels.shape[1]), source_size, frames=number + 1), frames)
