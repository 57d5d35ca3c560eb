"""What MLflow loads to serve a registered model, or to predict with it in Python."""

import json
import os
import sys
from collections.abc import Sized
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from PIL import Image

from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.decision import Decision
from kfvision.inference.model import checked_input
from kfvision.inference.predictor import Predictor
from kfvision.media.images import Content, UnreadableImage
from kfvision.release.cells import file_in
from kfvision.storage import open_store
from kfvision.tasks.protocol import ExtraInput, Prediction

_TEXT_IS_NO_PATH = "Text is read as base64, and never as a path. In Python, give a path as a pathlib.Path."


class ServedModel:
    def __init__(self, bundle: Bundle) -> None:
        self._decision, self._predictor = Decision.of(bundle), Predictor(bundle)
        self._medium, self._extra_input = bundle.task.medium, bundle.task.extra_input

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Prediction]:
        """One prediction for each row of a data frame whose column `image`, or `video`, holds files."""
        noun = self._medium.noun
        cells = list(model_input[noun])
        extra_cells = list(model_input.get(self._extra_input.name, ())) if self._extra_input else []
        # MLflow turns a dict of lists of text into one row, whose cells are those lists.
        if len(cells) == 1 and _is_list_of_text(cells[0]):
            cells = cells[0]
            extra_cells = extra_cells[0] if extra_cells and _is_list_of_text(extra_cells[0]) else extra_cells
        extras = []
        if self._extra_input:
            extras = [self._extra(self._extra_input, row, cell) for row, cell in enumerate(extra_cells)]

        predictions = []
        contents = (self._content(row, cell) for row, cell in enumerate(cells))
        for row, result in enumerate(self._predictor.predict(contents, extras)):
            if isinstance(result, UnreadableImage):
                hint = f" {_TEXT_IS_NO_PATH}" if isinstance(cells[row], str) else ""
                raise MlflowException.invalid_parameter_value(f"{noun.title()} {row} cannot be read: {result}.{hint}")
            predictions.append(self._decision.apply(result))
        return predictions

    def _content(self, row: int, cell: object) -> Content:
        """No request can hold a path object. Text may come from a request, so it must never name a file."""
        if not isinstance(cell, os.PathLike | Image.Image):
            return file_in(cell)
        try:
            return checked_input(row, cell, self._medium).read()
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _extra(self, extra_input: ExtraInput, row: int, cell: object) -> Any:
        try:
            if isinstance(cell, Sized) and not isinstance(cell, str):  # MLflow lets a list through
                raise InputError('Send them as JSON inside a text, such as "[[10, 20, 90, 200]]".')
            return extra_input.from_json(json.loads(cell), f"Row {row}") if isinstance(cell, str) and cell else None
        except (InputError, ValueError, RecursionError) as error:
            message = f"The {extra_input.name} of {self._medium.noun} {row} cannot be read. {error}"
            raise MlflowException.invalid_parameter_value(message) from None


def _load_pyfunc(path: str) -> ServedModel:
    """MLflow calls this by its name, with the folder MODEL/data/bundle."""
    model = ServedModel(Bundle(open_store(path)))
    # MLflow has put the model's own copy of kfvision first on the search path. If this process had imported
    # another, the workers of a later training would get that search path, and so run the model's copy.
    code = Path(path).resolve().parent.parent / "code"
    if not Path(__file__).resolve().is_relative_to(code):
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != code]
    return model


def _is_list_of_text(cell: object) -> bool:
    return isinstance(cell, list) and all(isinstance(item, str) for item in cell)
