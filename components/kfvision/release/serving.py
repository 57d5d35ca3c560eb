"""What MLflow loads to serve a registered model."""

import base64
import binascii
import json
from collections.abc import Sized
from typing import Any

from mlflow.exceptions import MlflowException

from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.media.images import SNIFF_BYTES, UnreadableImage, starts_like_image
from kfvision.storage import open_store
from kfvision.tasks.protocol import ExtraInput, Prediction


class ServedModel:
    def __init__(self, bundle: Bundle) -> None:
        self._predictor, self._extra_input = Predictor(bundle), bundle.task.extra_input
        self._noun = bundle.task.medium.noun

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Prediction]:
        """One prediction for each row of a data frame whose column `image`, or `video`, holds files."""
        predictions, extras = [], []
        if self._extra_input:
            cells = model_input.get(self._extra_input.name, ())
            extras = [_extra(self._extra_input, cell, row) for row, cell in enumerate(cells)]
        for row, result in enumerate(self._predictor.predict(map(_file_content, model_input[self._noun]), extras)):
            if isinstance(result, UnreadableImage):
                raise MlflowException.invalid_parameter_value(f"{self._noun.title()} {row} cannot be read: {result}.")
            predictions.append(result)
        return predictions


def _extra(extra_input: ExtraInput, cell: object, row: int) -> Any:
    try:
        if isinstance(cell, Sized) and not isinstance(cell, str):  # MLflow lets a list through
            raise InputError('Send them as JSON inside a text, such as "[[10, 20, 90, 200]]".')
        return extra_input.from_json(json.loads(cell), f"Row {row}") if isinstance(cell, str) and cell else None
    except (InputError, ValueError, RecursionError) as error:
        raise MlflowException.invalid_parameter_value(
            f"The {extra_input.name} of image {row} cannot be read. {error}"
        ) from None


def _file_content(value: object) -> bytes | UnreadableImage:
    """MLflow's server decodes base64 in its data frame forms, and leaves it in `inputs`, `instances` and CSV."""
    if not isinstance(value, str | bytes | bytearray):
        return UnreadableImage("its cell holds no file; send one in base64")
    content = value.encode(errors="replace") if isinstance(value, str) else bytes(value)
    if starts_like_image(content[:SNIFF_BYTES]):
        return content
    try:
        return base64.b64decode(b"".join(content.split()), validate=True)
    except binascii.Error:
        return content


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Bundle(open_store(path)))
