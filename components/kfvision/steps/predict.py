"""Predicts a folder, archive or bucket to a table: whole, or first in parts that run side by side."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kfvision.errors import printable, saying_how_to_resume
from kfvision.inference.batch import UnlabelledFiles
from kfvision.inference.model import ExtraSource, FilePath, Model, open_extra_source
from kfvision.inference.tables import check_output, write_predictions
from kfvision.recipe.settings import Overrides
from kfvision.registry.versions import open_model
from kfvision.steps import StepResult

log = logging.getLogger(__name__)

_NAMED = 5


def predict(
    model: str,
    data: str,
    output: str,
    workspace_uri: str,
    overrides: Overrides = (),
    boxes: FilePath | None = None,
    detector: Model | FilePath | None = None,
) -> StepResult:
    """It predicts whatever no part and no earlier run has."""
    check_output(output)
    with _opened(model, data, workspace_uri, overrides, boxes, detector) as (files, extra):
        outcome = files.predict(files.entries, extra)
        files.check_few_are_bad(outcome)
        for entry, reason in sorted(outcome.errors.items())[:_NAMED]:
            log.warning("Not predicted: %s: %s", printable(entry.key), reason)
        uri = write_predictions(files, outcome, output)
    return StepResult(uri, {"batch": outcome.counts | {"output": printable(uri)}})


def predict_part(
    model: str,
    data: str,
    workspace_uri: str,
    number: int,
    count: int,
    overrides: Overrides = (),
    boxes: FilePath | None = None,
    detector: Model | FilePath | None = None,
) -> dict[str, int]:
    """Stores the predictions of one of `count` parts, for `predict` to find. Gives its counts."""
    with _opened(model, data, workspace_uri, overrides, boxes, detector) as (files, extra):
        return files.predict(files.part(number, count), extra).counts


@contextmanager
def _opened(
    model: str,
    data: str,
    workspace_uri: str,
    overrides: Overrides,
    boxes: FilePath | None,
    detector: Model | FilePath | None,
) -> Iterator[tuple[UnlabelledFiles, ExtraSource | None]]:
    opener = partial(open_model, workspace_uri=workspace_uri)
    with saying_how_to_resume("the same command"), opener(model) as bundle:
        files = UnlabelledFiles(bundle, data, workspace_uri, overrides)
        with open_extra_source(bundle, boxes, detector, opener) as extra:
            yield files, extra
