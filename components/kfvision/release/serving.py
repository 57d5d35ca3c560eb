"""What MLflow loads to serve a registered model."""

import base64
import binascii
from typing import Any

from mlflow.exceptions import MlflowException

from kfvision.images import SNIFF_BYTES, UnreadableImage, starts_like_image
from kfvision.release.bundle import Bundle
from kfvision.release.predictor import Predictor
from kfvision.storage import open_store
from kfvision.tasks.protocol import Prediction


class ServedModel:
    def __init__(self, bundle: Bundle) -> None:
        self._predictor = Predictor(bundle)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Prediction]:
        """One prediction for each row of a data frame whose column `image` holds image files."""
        predictions = []
        for row, result in enumerate(self._predictor.predict(map(_file_content, model_input["image"]))):
            if isinstance(result, UnreadableImage):
                raise MlflowException.invalid_parameter_value(f"Image {row} cannot be read: {result}.")
            predictions.append(result)
        return predictions


def _file_content(value: bytes | bytearray) -> bytes:
    """MLflow's server decodes base64 in its data frame forms, and leaves it in `inputs` and `instances`."""
    content = bytes(value)
    if starts_like_image(content[:SNIFF_BYTES]):
        return content
    try:
        return base64.b64decode(b"".join(content.split()), validate=True)
    except binascii.Error:
        return content


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Bundle(open_store(path)))
