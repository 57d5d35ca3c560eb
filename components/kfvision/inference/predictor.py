"""Source files to predictions. `predict`, `evaluate`, the gate and the served model all come through here."""

import logging
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate, chain, repeat, starmap
from threading import Lock, Semaphore
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from kfvision.data.loading.batch import assemble
from kfvision.data.loading.plan import SamplePlan
from kfvision.data.loading.torch_loader import cut_view, stack_padded
from kfvision.data.prepared.samples import Sample
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.weights import read_weights
from kfvision.media.images import Content, Pixels, UnreadableImage, pixels_in, read_image, room_for
from kfvision.media.traits import traits_of
from kfvision.models.hub_checkpoint import is_hub_detector
from kfvision.storage.parallel import in_order
from kfvision.system.devices import choose_device
from kfvision.system.machine import usable_cores
from kfvision.tasks.protocol import Method, Prediction

log = logging.getLogger(__name__)

_IMAGES_AT_ONCE, _VIDEOS_AT_ONCE, _VIEWS_AT_ONCE = 32, 4, 256
_BATCHES_AT_ONCE = 3  # one in the model, one being decoded, and one whose results are being taken
_KEPT_VIDEO_BYTES = 128 * 2**20
_THUMBNAIL = 8, 8
_T = TypeVar("_T")

# Two threads that each saved and restored a global setting of torch could restore each other's value.
_RANDOM_STATE, _CUDNN_FLAGS = Lock(), Lock()


class _Request(NamedTuple):
    content: Content
    extra: Any


class _Prepared(NamedTuple):
    sample: Sample
    plan: SamplePlan
    views: list[Pixels]


class Examined(NamedTuple):
    prediction: Prediction
    features: NDArray[np.float16]  # both are empty for a sample with no view
    traits: NDArray[np.float32]


class Predictor:
    """Any number of threads may call it at once. They share its workers, so memory does not grow with their number."""

    def __init__(self, bundle: Bundle) -> None:
        self._device = choose_device()
        self._form, self._extra_input = bundle.task.stored_form(), bundle.task.extra_input
        self._most_files = bundle.task.files_at_once or (_VIDEOS_AT_ONCE if self._form.is_video else _IMAGES_AT_ONCE)
        self._method = bundle.task.method(bundle.classes)
        self._model = load_module(bundle, self._method).to(self._device)
        self._turns = Semaphore(usable_cores())  # of batches that are being decoded, or wait for the model
        self._decoders, self._runner = ThreadPoolExecutor(usable_cores()), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End its threads, and give the device's memory back."""
        self._decoders.shutdown(cancel_futures=True)
        self._runner.shutdown(cancel_futures=True)
        self._model.to("meta")  # this frees the weights even if a traceback still refers to the model
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()

    def predict(self, files: Iterable[Content], extras: Iterable[Any] = ()) -> Iterator[Prediction | UnreadableImage]:
        """One result for each file, in order. A file that could not be read or decoded gives its error.

        `extras` holds each file's value of the task's extra input.
        """
        for requests in self._batches(map(_Request, files, chain(extras, repeat(None)))):
            with self._turns:
                results = self._answer(requests, self._run)
            yield from results

    def examine(self, files: Iterable[tuple[Content, Any]]) -> Generator[Examined | UnreadableImage, None, None]:
        """Likewise, for a long stream of files with their extra inputs. It decodes ahead of the model."""
        batches = self._batches(starmap(_Request, files))
        with closing(in_order(partial(self._answer, run=self._examine), batches, _BATCHES_AT_ONCE)) as results:
            yield from chain.from_iterable(results)

    def _batches(self, requests: Iterable[_Request]) -> Iterator[list[_Request]]:
        """An extra input can ask for many views of a file, so such files come in smaller batches."""
        batch, views = [], 0
        for request in requests:
            batch.append(request)
            if self._extra_input and request.extra is not None:
                views += self._extra_input.count_views(request.extra)
            if len(batch) == self._most_files or views >= _VIEWS_AT_ONCE:
                yield batch
                batch, views = [], 0
        if batch:
            yield batch

    def _answer(
        self, requests: list[_Request], run: Callable[[list[_Prepared]], list[_T]]
    ) -> list[_T | UnreadableImage]:
        prepared = list(self._decoders.map(self._prepare, requests))
        readable = [item for item in prepared if isinstance(item, _Prepared)]
        predictions = iter(self._runner.submit(run, readable).result())
        return [next(predictions) if isinstance(item, _Prepared) else item for item in prepared]

    def _prepare(self, request: _Request) -> _Prepared | UnreadableImage:
        content, extra = request
        if isinstance(content, UnreadableImage):
            return content
        try:
            if not isinstance(content, bytes):
                return self._cut_views(_still(content), extra)
            if self._form.is_video:  # its frames come shrunk, and their reader takes its own room
                return self._cut_views(_decode_video(content, self._form), extra)
            with room_for(pixels_in(content)):
                return self._cut_views(_still(read_image(content)), extra)
        except UnreadableImage as error:
            return error.detached()

    def _cut_views(self, decoded: "_Decoded", extra: Any) -> _Prepared:
        sample = decoded.sample._replace(extra=extra)
        plan = self._method.plan_inference(sample)
        pixels = decoded.frames({view.frame for view in plan.views})
        # These are copies, since a slice would keep the whole image alive.
        views = [cut_view(pixels[view.frame], view, self._form.interpolation).copy() for view in plan.views]
        return _Prepared(sample, plan, views)

    def _run(self, prepared: list[_Prepared]) -> list[Prediction]:
        if not prepared:
            return []
        images = stack_padded([view for item in prepared for view in item.views])
        batch = assemble(images, [item.sample for item in prepared], [item.plan for item in prepared], self._device)
        with torch.inference_mode(), _without_tf32(self._device):
            return self._method.predict(self._model, batch)

    def _examine(self, prepared: list[_Prepared]) -> list[Examined]:
        with self._method.recording_features(self._model) as recorded:
            predictions = self._run(prepared)
        features = _features_by_sample(recorded, prepared)
        traits = (traits_of(one.views[len(one.views) // 2]) if one.views else np.zeros(0, "f4") for one in prepared)
        return list(map(Examined, predictions, features, traits))


def _features_by_sample(recorded: list[torch.Tensor], prepared: list[_Prepared]) -> Iterator[NDArray[np.float16]]:
    """The mean over each sample's views."""
    counts = [len(one.views) for one in prepared]
    rows = sum(map(len, recorded))
    is_by_view = rows and len({one.shape[1] for one in recorded}) == 1 and not sum(counts) % rows
    if is_by_view:
        values = torch.cat(recorded).float().cpu().numpy().repeat(sum(counts) // rows, 0)
    else:
        views = (Image.fromarray(view) for one in prepared for view in one.views)
        values = np.array([np.array(view.resize(_THUMBNAIL, Image.Resampling.BOX)).ravel() for view in views]) / 255
    most = np.finfo(np.float16).max
    for end, count in zip(accumulate(counts), counts, strict=True):
        mean = values[end - count : end].mean(0) if count else np.zeros(0)
        yield np.nan_to_num(mean).clip(-most, most).astype(np.float16)


def load_module(bundle: Bundle, method: Method) -> torch.nn.Module:
    """The bundle's network with its weights, on the CPU and in evaluation mode."""
    if torch.get_default_dtype() != torch.float32:
        raise InputError(
            f"torch's default dtype is {torch.get_default_dtype()}, and models are built and scored in float32. "
            "Call torch.set_default_dtype(torch.float32), and try again."
        )
    with _RANDOM_STATE, torch.random.fork_rng(devices=[]):  # new weights are drawn from the caller's generator
        model = method.build_model()
    own_code = " and ".join(bundle.task.recipe.import_paths())
    library = "transformers" if is_hub_detector(bundle.task.recipe.model.name) else "timm"
    try:
        model.load_state_dict(read_weights(bundle))
    except RuntimeError as error:
        raise InputError(
            f"The weights of training {bundle.lineage.get('training_id')} do not fit the model that "
            f"{own_code or library} builds now. Restore the code that trained it, or use another --name."
        ) from error
    if bundle.has_new_code:
        log.info("The code of %s has changed since this model was trained. It runs with the new code.", own_code)
    return model.eval()


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """With TF32, a model would score differently on a GPU than on the CPU that serves it."""
    if device.type != "cuda":
        yield
        return
    with _CUDNN_FLAGS, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class _Decoded(NamedTuple):
    sample: Sample
    frames: Callable[[Collection[int]], Mapping[int, Pixels]]  # gives at least these


def _still(pixels: Pixels) -> _Decoded:
    size = pixels.shape[0], pixels.shape[1]
    return _Decoded(Sample(None, size, size), lambda _: {0: pixels})


def _decode_video(content: bytes, form: StoredForm) -> _Decoded:
    """Which frames are needed follows from their number, so a video that is too long to keep is decoded twice."""
    kept = {}
    for number, last in enumerate(form.frames_of(content)):
        if number * last.pixels.nbytes <= _KEPT_VIDEO_BYTES:
            kept[number] = last.pixels

    def frames(wanted: Collection[int]) -> Mapping[int, Pixels]:
        if kept.keys() >= set(wanted):
            return kept
        again = zip(range(max(wanted) + 1), form.frames_of(content), strict=False)
        return {at: frame.pixels for at, frame in again if at in wanted}

    height, width, _ = last.pixels.shape
    return _Decoded(Sample(None, (height, width), last.source_size, frames=number + 1), frames)
