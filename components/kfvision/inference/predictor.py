"""Source files to predictions. `predict`, `evaluate`, the gate and the served model all come through here."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from threading import Semaphore
from typing import NamedTuple

import torch

from kfvision.data.loading.batch import assemble
from kfvision.data.loading.plan import SamplePlan
from kfvision.data.loading.torch_loader import cut_view, stack_padded
from kfvision.data.prepared.samples import Box, Sample
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.weights import read_weights
from kfvision.media.images import Pixels, UnreadableImage, pixels_in, read_image, room_for
from kfvision.system.devices import choose_device
from kfvision.system.machine import usable_cores
from kfvision.tasks.protocol import Method, Prediction

log = logging.getLogger(__name__)


# MERGED: A source file, decoded for prediction.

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


# MERGED: (the main part)

Boxes = Sequence[Box] | None
_Request = tuple[bytes | UnreadableImage, Boxes]

_IMAGES_AT_ONCE, _VIDEOS_AT_ONCE, _BOXES_AT_ONCE = 32, 4, 256


class _Input(NamedTuple):
    sample: Sample
    plan: SamplePlan
    views: list[Pixels]


def load_model(bundle: Bundle, method: Method) -> torch.nn.Module:
    model = method.build_model()
    own_code = " and ".join(bundle.task.recipe.import_paths())
    try:
        model.load_state_dict(read_weights(bundle))
    except RuntimeError as error:
        raise InputError(
            f"The weights of training {bundle.lineage.get('training_id')} do not fit the model that "
            f"{own_code or 'timm'} builds now. Restore the code that trained it, or use another --name."
        ) from error
    if bundle.code_sha256 != bundle.lineage.get("code_sha256"):
        log.info(f"The code of {own_code} has changed since this model was trained. It runs with the new code.")
    return model.eval()


class Predictor:
    """Any number of threads may call it at once. They share its workers, so memory does not grow with their number."""

    def __init__(self, bundle: Bundle) -> None:
        self._device = choose_device()
        self._form = bundle.task.stored_form()
        self._at_once = _VIDEOS_AT_ONCE if self._form.is_video else _IMAGES_AT_ONCE
        self._method = bundle.task.method(bundle.classes)
        self._model = load_model(bundle, self._method).to(self._device)
        self._turns = Semaphore(usable_cores())  # of batches that are being decoded, or wait for the model
        self._decoders, self._runner = ThreadPoolExecutor(usable_cores()), ThreadPoolExecutor(1)

    def predict(
        self, files: Iterable[bytes | UnreadableImage], boxes: Iterable[Boxes] = ()
    ) -> Iterator[Prediction | UnreadableImage]:
        """One result for each file, in order. A file that could not be read or decoded gives its error."""
        for requests in self._batches(zip(files, chain(boxes, repeat(None)), strict=False)):
            with self._turns:
                results = self._predict_batch(requests)
            yield from results

    def _batches(self, requests: Iterable[_Request]) -> Iterator[list[_Request]]:
        """Each box gets a view of its own, so crowded images come in smaller batches."""
        batch: list[_Request] = []
        for request in requests:
            batch.append(request)
            if len(batch) == self._at_once or sum(len(boxes or ()) for _, boxes in batch) >= _BOXES_AT_ONCE:
                yield batch
                batch = []
        if batch:
            yield batch

    def _predict_batch(self, requests: list[_Request]) -> list[Prediction | UnreadableImage]:
        inputs = list(self._decoders.map(self._prepare, requests))
        readable = [item for item in inputs if isinstance(item, _Input)]
        predictions = iter(self._runner.submit(self._run, readable).result())
        return [next(predictions) if isinstance(item, _Input) else item for item in inputs]

    def _prepare(self, request: _Request) -> _Input | UnreadableImage:
        content, boxes = request
        if isinstance(content, UnreadableImage):
            return content
        try:
            with room_to_decode(content, self._form):
                return self._cut_views(content, boxes)
        except UnreadableImage as error:
            return error.detached()

    def _cut_views(self, content: bytes, boxes: Boxes) -> _Input:
        sample, frames = decode(content, self._form)
        plan = self._method.plan_inference(sample := sample._replace(boxes=boxes))
        pixels = frames({view.frame for view in plan.views})
        # Copies, since a slice would keep the whole image alive.
        views = [cut_view(pixels[view.frame], view, self._form.interpolation).copy() for view in plan.views]
        return _Input(sample, plan, views)

    def _run(self, inputs: list[_Input]) -> list[Prediction]:
        if not inputs:
            return []
        images = stack_padded([view for item in inputs for view in item.views])
        batch = assemble(images, [item.sample for item in inputs], [item.plan for item in inputs], self._device)
        # With TF32, a model would score differently on a GPU than on the CPU that serves it.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self._method.predict(self._model, batch)
