"""`evaluate` and `predict`."""

from contextlib import ExitStack
from typing import Any

from kfvision import progress
from kfvision.data.source.files import folder_entry, frames_in, read_file
from kfvision.errors import InputError, printable
from kfvision.inference import given_boxes
from kfvision.inference.bundle import Bundle
from kfvision.media.images import UnreadableImage
from kfvision.recipe.layers import check_settings, override_settings, stored_settings
from kfvision.registry.versions import open_model
from kfvision.reports.gallery import Drawings
from kfvision.steps.evaluate import evaluate_folder
from kfvision.storage import open_file
from kfvision_pipelines.cli import summary

_FILES_WORTH_A_BAR = 64


def evaluate(
    model: str, data: str, workspace: str, overrides: list[str], boxes: str, detector: str
) -> tuple[dict[str, Any], str]:
    settings = override_settings(overrides)
    for setting in settings:
        if setting.path not in (("data", "max_bad"), ("data", "label_column"), ("data", "text_encoding")):
            raise InputError(
                f"{setting.origin}: a model is scored with its own recipe. "
                "Set only data.max_bad, data.label_column or data.text_encoding."
            )
    # The encoding of the training's label files says nothing of these, and a wrong one would misread them.
    settings = [*override_settings(["data.text_encoding=null"]), *settings]
    with open_model(model, workspace) as bundle:
        recipe = check_settings([*stored_settings(bundle.recipe), *settings], bundle.task.recipe_type)
        result = evaluate_folder(
            bundle, data, type(bundle.task)(recipe), _box_source(bundle, boxes, detector, workspace), workspace
        )
    return result, summary.class_table(result["per_class"]) + "\n" + summary.closing(result, [], bundle.classes)


def predict(
    model: str, paths: list[str], workspace: str, boxes: str, detector: str, draw: str
) -> tuple[dict[str, Any], str]:
    for path in paths:
        store, key = open_file(path)
        if not store.exists(key) and not store.child(key).is_folder():
            raise InputError(f"{path} does not exist. Give files, for instance photos/*.jpg.")
    with open_model(model, workspace) as bundle:
        for store, key in map(open_file, paths):
            if not store.exists(key) and not (bundle.task.timeline() and frames_in(store, key)):
                raise InputError(f"{store.uri_of(key)} is a folder. Give the {bundle.task.medium.noun} files in it.")
        from kfvision.inference.predictor import Predictor

        box_source, predictor = _box_source(bundle, boxes, detector, workspace), Predictor(bundle)
    drawings = Drawings(draw, paths) if draw else None
    found_boxes = (box_source[1](path, _read(path)) for path in paths) if box_source else ()

    predictions = []
    with ExitStack() as stack:
        is_long = len(paths) >= _FILES_WORTH_A_BAR
        bar = stack.enter_context(progress.Bar("Predicting", len(paths), "files")) if is_long else None
        for path, prediction in zip(paths, predictor.predict(map(_read, paths), found_boxes), strict=True):
            if isinstance(prediction, UnreadableImage):
                raise InputError(f"{path} cannot be read: {prediction}. Repair it, or leave it out.")
            predictions.append({"path": printable(path), **prediction})
            if drawings and isinstance(content := _read(path), bytes):
                predictions[-1]["drawing"] = drawings.write(path, content, bundle.task, prediction)
            if bar:
                bar.advance()
    text = "\n".join(f"{prediction['path']}\t{bundle.task.describe(prediction)}" for prediction in predictions)
    return {"predictions": predictions}, text


def _box_source(bundle: Bundle, boxes: str, detector: str, workspace: str) -> tuple[str, given_boxes.FindBoxes] | None:
    if (boxes or detector) and not bundle.task.takes_boxes:
        raise InputError(f"A model for '{bundle.task.recipe.task}' takes no boxes. Leave out --boxes and --detector.")
    if boxes and detector:
        raise InputError("--boxes and --detector both say where to look. Give one.")
    if detector:
        with open_model(detector, workspace) as finder:
            return printable(detector), given_boxes.from_detector(finder, bundle.classes)
    return (printable(boxes), given_boxes.from_file(boxes, bundle.classes)) if boxes else None


def _read(path: str) -> bytes | UnreadableImage:
    store, key = open_file(path)
    return read_file(store, store.entry(key) if store.exists(key) else folder_entry(key, frames_in(store, key)))
