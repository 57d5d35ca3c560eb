"""A trained model for use from Python and by the `predict` command. Importing this module imports no torch."""

import io
import json
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kfvision import progress
from kfvision.data.source.files import folder_entry, frames_in, read_file
from kfvision.errors import InputError, KfvisionError, SourceChanged, printable
from kfvision.inference.bundle import Bundle
from kfvision.inference.decision import Decision
from kfvision.media import IMAGES, Medium
from kfvision.media.images import Content, Pixels, UnreadableImage, upright_pixels
from kfvision.storage import open_file, open_store
from kfvision.tasks.protocol import ExtraInput, Prediction, Task

if TYPE_CHECKING:
    from kfvision.inference.predictor import Predictor

FilePath = str | os.PathLike[str]
ModelInput = FilePath | bytes | bytearray | memoryview | Image.Image | NDArray[np.uint8]
OpenModel = Callable[[str], AbstractContextManager[Bundle]]

_FILES_WORTH_A_BAR = 64


class ExtraSource(NamedTuple):
    """Where the values of a task's extra input come from."""

    origin: str  # for a person
    find: Callable[[str, Content], Any]  # from a file's path and content


class Model:
    """A trained model, loaded on the best device that is present. Any number of threads may call it at once.

    It reads the bundle only while it is being made. `open_model` opens a detector that is given by its name.
    """

    def __init__(self, bundle: Bundle, open_model: OpenModel | None = None) -> None:
        from kfvision.inference.predictor import Predictor

        self.task: str = bundle.task.recipe.task
        self.classes: list[str] = list(bundle.classes)
        self._bundle, self._open_model = bundle, open_model or _open_folder
        self._decision = Decision.of(bundle)
        self._predictor: Predictor | None = Predictor(bundle)

    def __repr__(self) -> str:
        return f"<Model '{self._bundle.task.recipe.name}' for {self.task}, with {len(self.classes):,} classes>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End its threads, and give back its memory, on the GPU too."""
        predictor, self._predictor = self._predictor, None
        if predictor:
            predictor.close()

    def predict(
        self,
        inputs: Iterable[ModelInput],
        *,
        boxes: FilePath | Sequence[Any] | None = None,
        detector: "Model | FilePath | None" = None,
        draw: FilePath | None = None,
        keep_going: bool = False,
    ) -> list[dict[str, Any]]:
        """One answer for each input, in order, as `kfvision predict --json` gives it.

        An input is a path or a bucket's URI, the bytes of a file, a Pillow image, or an RGB array of uint8 with the
        shape (height, width, 3). An answer's `path` is None unless its input was a path.

        `boxes` and `detector` tell a keypoints model where to look. `boxes` is a JSON file, or a list that holds each
        input's boxes. `detector` is a model, or the name of one. With `draw`, each input is written to that folder
        with its prediction drawn, and the answer's `drawing` says where.

        An input that cannot be read raises `InputError`. With `keep_going`, its answer has only `path` and `error`.
        """
        predictor, task = self._loaded(), self._bundle.task
        items = checked_inputs(inputs, task.medium)
        drawings = _Drawings(os.fspath(draw), task) if draw else None
        answers = []
        with ExitStack() as stack:
            extras = stack.enter_context(self._extras(items, boxes, detector))
            is_long = len(items) >= _FILES_WORTH_A_BAR
            bar = stack.enter_context(progress.Bar("Predicting", len(items), "files")) if is_long else None
            predictions = predictor.predict((item.read() for item in items), extras)
            for item, prediction in zip(items, predictions, strict=True):
                answer: dict[str, Any] = {"path": None if item.path is None else printable(item.path)}
                if not isinstance(prediction, UnreadableImage):
                    answer |= self._decision.apply(prediction)
                    if drawings:
                        answer["drawing"] = drawings.write(item, prediction)
                elif keep_going:
                    answer["error"] = str(prediction)
                else:
                    raise InputError(f"{item.name} cannot be read: {prediction}. Repair it, or leave it out.")
                answers.append(answer)
                if bar:
                    bar.advance()
        return answers

    def describe(self, answer: dict[str, Any]) -> str:
        """An answer of `predict` in one line, as the command prints it."""
        return self._bundle.task.describe(answer)

    def _loaded(self) -> "Predictor":
        if self._predictor is None:
            raise KfvisionError("This model has been closed. Load it again.")
        return self._predictor

    @contextmanager
    def _extras(
        self, items: Sequence["Input"], boxes: FilePath | Sequence[Any] | None, detector: "Model | FilePath | None"
    ) -> Iterator[Iterable[Any]]:
        """Each input's value of the task's extra input."""
        if boxes is not None and not isinstance(boxes, str | os.PathLike):
            yield _listed_extras(_extra_input(self._bundle.task, boxes, detector), boxes, items)
            return
        with open_extra_source(self._bundle, boxes, detector, self._open_model) as source:
            nameless = [item.name for item in items if item.path is None]
            if boxes and nameless:
                raise InputError(
                    f"{nameless[0]} has no path to look for in {os.fspath(boxes)}. "
                    "Give boxes as a list, with an entry for each input."
                )
            yield (source.find(item.path or "", item.read()) for item in items) if source else ()


class Input(NamedTuple):
    """One checked input of a prediction, which is not read yet."""

    number: int
    value: str | bytes | Image.Image | Pixels

    @property
    def path(self) -> str | None:
        return self.value if isinstance(self.value, str) else None

    @property
    def name(self) -> str:
        return f"inputs[{self.number}]" if self.path is None else printable(self.path)

    def read(self) -> Content:
        if isinstance(self.value, bytes):
            return self.value
        if isinstance(self.value, str):
            store, key = open_file(self.value)
            return read_file(store, store.entry(key) if store.exists(key) else folder_entry(key, frames_in(store, key)))
        try:
            return upright_pixels(self.value if isinstance(self.value, Image.Image) else Image.fromarray(self.value))
        except UnreadableImage as error:
            return error.detached()


def checked_inputs(inputs: Iterable[ModelInput], medium: Medium) -> list[Input]:
    """Raises for the first one that is of a wrong kind or does not exist, before any is decoded."""
    is_one_array = isinstance(inputs, np.ndarray) and inputs.ndim < 4 and inputs.dtype.kind in "biuf"
    is_one = isinstance(inputs, str | os.PathLike | bytes | bytearray | memoryview | Image.Image | io.IOBase)
    if is_one or is_one_array or isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        given = f"'{printable(os.fspath(inputs))[:200]}'" if isinstance(inputs, str | os.PathLike) else None
        raise InputError(
            f"predict takes a list of inputs, and got {given or f'one {type(inputs).__name__}'}. "
            "Put it in a list: predict([image])."
        )
    return [checked_input(number, value, medium) for number, value in enumerate(inputs)]


def checked_input(number: int, value: object, medium: Medium) -> Input:
    """Text counts as a path here, so it must not come from a request."""
    if isinstance(value, str | os.PathLike):
        _check_path(os.fsdecode(value), medium)
        return Input(number, os.fsdecode(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return Input(number, bytes(value))
    if medium is not IMAGES or not isinstance(value, Image.Image | np.ndarray):
        kinds = "a path, a file's bytes, a Pillow image or an RGB array" if medium is IMAGES else "a path or its bytes"
        raise InputError(f"inputs[{number}] is of the type {type(value).__name__}. Give each {medium.noun} as {kinds}.")
    if isinstance(value, np.ndarray) and (value.dtype != np.uint8 or value.shape[2:] != (3,) or not value.size):
        raise InputError(
            f"inputs[{number}] is an array of {value.dtype} with the shape {value.shape}. "
            "Give RGB values from 0 to 255, as uint8 with the shape (height, width, 3)."
        )
    return Input(number, value)


def check_exists(path: str) -> None:
    store, key = open_file(path)
    if not store.exists(key) and not store.child(key).is_folder():
        raise InputError(f"{printable(path)} does not exist. Give files, for instance photos/*.jpg.")


@contextmanager
def open_extra_source(
    bundle: Bundle, file: FilePath | None, detector: Model | FilePath | None, open_model: OpenModel
) -> Iterator[ExtraSource | None]:
    """What `--boxes` or `--detector` gives to the bundle's model. A detector that it loads is closed afterwards."""
    if not file and not detector:
        yield None
        return
    extra_input = _extra_input(bundle.task, file or None, detector)
    if file:
        find = extra_input.from_file(os.fspath(file), bundle.classes)
        yield ExtraSource(printable(os.fspath(file)), lambda path, _: find(path))
    elif isinstance(detector, Model):
        yield ExtraSource(repr(detector), _finder(extra_input, detector, bundle.classes))
    elif detector:
        with open_model(os.fspath(detector)) as opened:
            loaded = Model(opened)
        with loaded:
            yield ExtraSource(printable(os.fspath(detector)), _finder(extra_input, loaded, bundle.classes))


def _open_folder(path: str) -> AbstractContextManager[Bundle]:
    return nullcontext(Bundle(open_store(path)))


def _check_path(path: str, medium: Medium) -> None:
    store, key = open_file(path)
    if store.exists(key):
        return
    check_exists(path)
    if medium is IMAGES or not frames_in(store, key):
        raise InputError(f"{store.uri_of(key)} is a folder. Give the {medium.noun} files in it.")


def _extra_input(task: Task, boxes: object, detector: object) -> ExtraInput:
    if task.extra_input is None:
        raise InputError(f"A model for '{task.recipe.task}' takes no boxes. Leave out --boxes and --detector.")
    if boxes is not None and detector:
        raise InputError("--boxes and --detector both say where to look. Give one.")
    return task.extra_input


def _listed_extras(extra_input: ExtraInput, values: Sequence[Any], items: Sequence[Input]) -> list[Any]:
    try:
        listed = json.loads(json.dumps(values, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        listed = None
    if not isinstance(listed, list) or len(listed) != len(items):
        raise InputError(
            f"boxes must be a JSON file's path, or a list with the {extra_input.name} of each input, "
            f"as lists or arrays of numbers. The number of inputs is {len(items):,}."
        )
    return [None if one is None else extra_input.from_json(one, f"boxes[{at}]") for at, one in enumerate(listed)]


def _finder(extra_input: ExtraInput, detector: Model, classes: Sequence[str]) -> Callable[[str, Content], Any]:
    value_in = extra_input.from_detector(detector.task, detector.classes, classes)
    predictor = detector._loaded()  # noqa: SLF001 (this module's own class, which users see)

    def find(_: str, content: Content) -> Any:
        (found,) = predictor.predict([content])
        return None if isinstance(found, UnreadableImage) else value_in(found)

    return find


class _Drawings:
    """The suffix keeps a drawing from replacing a photo, and a number tells files of one name apart."""

    def __init__(self, folder: str, task: Task) -> None:
        self._store, self._task = open_store(folder), task
        if self._store.parent().exists(self._store.name):
            raise InputError(f"--draw {folder} is a file. Name a folder.")
        self._keys: dict[str, str] = {}
        self._taken: Counter[str] = Counter()

    def write(self, item: Input, prediction: Prediction) -> str:
        if item.name not in self._keys:
            stem = f"input-{item.number}" if item.path is None else posixpath.splitext(open_file(item.path)[1])[0]
            self._taken[stem.casefold()] += 1
            count = self._taken[stem.casefold()]
            self._keys[item.name] = f"{stem}.drawn{count if count > 1 else ''}.jpg"
        content = item.read()
        if isinstance(content, UnreadableImage):
            raise SourceChanged(item.name)
        if isinstance(content, np.ndarray):
            content = _encoded(Image.fromarray(content), "BMP")  # a task draws on a file
        key = self._keys[item.name]
        self._store.write(key, _encoded(self._task.picture(content, prediction, None), "JPEG", quality=90))
        return printable(self._store.uri_of(key))


def _encoded(image: Image.Image, file_format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
