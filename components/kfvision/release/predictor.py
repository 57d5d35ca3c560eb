"""Source files to predictions. `predict`, `evaluate`, the gate and the served model all come through here."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from threading import Semaphore
from typing import NamedTuple

import torch

from kfvision import progress
from kfvision.datasets.samples import Box, Sample
from kfvision.devices import choose_device
from kfvision.errors import InputError
from kfvision.images import Pixels, UnreadableImage
from kfvision.loading.batch import assemble
from kfvision.loading.plan import SamplePlan
from kfvision.loading.views import cut_view, stack_padded
from kfvision.machine import usable_cores
from kfvision.release.bundle import Bundle
from kfvision.release.decoded import decode, room_to_decode
from kfvision.release.tensors import read_weights
from kfvision.tasks.protocol import Method, Prediction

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
        progress.note(f"The code of {own_code} has changed since this model was trained. It runs with the new code.")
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
