"""`evaluate` and `predict`."""

from functools import partial
from typing import Any

from kfvision.errors import InputError
from kfvision.inference.model import Model, checked_inputs, open_extra_source
from kfvision.recipe.layers import check_settings, override_settings, stored_settings
from kfvision.registry.versions import open_model
from kfvision.steps.evaluate import evaluate_folder
from kfvision_pipelines.cli import summary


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
        with open_extra_source(bundle, boxes, detector, partial(open_model, workspace_uri=workspace)) as extra:
            result = evaluate_folder(bundle, data, type(bundle.task)(recipe), extra, workspace)
    return result, summary.class_table(result["per_class"]) + "\n" + summary.closing(result, [], bundle.classes)


def predict(
    model: str, paths: list[str], workspace: str, boxes: str, detector: str, draw: str
) -> tuple[dict[str, Any], str]:
    with open_model(model, workspace) as bundle:
        checked_inputs(paths, bundle.task.medium)  # a wrong path is named before torch takes its seconds to load
        loaded = Model(bundle, partial(open_model, workspace_uri=workspace))
    with loaded:
        answers = loaded.predict(paths, boxes=boxes, detector=detector, draw=draw)
    return {"predictions": answers}, "\n".join(f"{answer['path']}\t{loaded.describe(answer)}" for answer in answers)
