"""A bundle as one ONNX file, which is checked against the original before it is written."""

import inspect
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from kfvision.errors import InputError, KfvisionError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import load_module
from kfvision.tasks.protocol import Exportable, Method

_INPUT = "images"
_TOLERANCE = 1e-3
_NO_CHECKS = "TRANSFORMERS_DISABLE_TORCH_CHECK"


def to_onnx(bundle: Bundle, source_size: tuple[int, int] = (480, 640)) -> tuple[bytes, dict[str, Any]]:
    """The file, and facts about it."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Export needs ONNX's packages. Install them: pip install onnx onnxruntime onnxscript")
    method = bundle.task.method(bundle.classes)
    exportable = _exportable(method, load_module(bundle, method), source_size)
    batches = [_images(count, exportable.image_shape) for count in (2, 1, 3)]
    with torch.no_grad():
        expected = [exportable.module.eval()(batch) for batch in batches]
    graph = _trace(exportable, batches[0], bundle.task.recipe.model.name)
    described = {"classes": bundle.classes, "preprocessing": exportable.preprocessing, "lineage": bundle.lineage}
    for key, value in described.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content: bytes = graph.SerializeToString()
    difference = _largest_difference(content, batches, expected, exportable.may_differ)
    if math.isnan(difference) or difference > _TOLERANCE:
        raise KfvisionError(f"In onnxruntime, the model's outputs differ by {difference:.3g}. Nothing was written.")
    facts = {"input": _INPUT, "outputs": list(exportable.outputs), "preprocessing": exportable.preprocessing}
    return content, facts | {"largest_difference": difference}


def _exportable(method: Method, model: torch.nn.Module, source_size: tuple[int, int]) -> Exportable:
    if len(inspect.signature(method.for_export).parameters) == 1:  # a user's own may leave the size out
        return method.for_export(model)  # type: ignore[call-arg]
    return method.for_export(model, source_size)


def _images(count: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Patches of colour, since plain noise would look alike in every image; and grain, so that no two places tie."""
    random = torch.Generator().manual_seed(count)
    coarse = torch.rand(count, *shape[:-2], 4, 4, generator=random) * 223
    patches = torch.nn.functional.interpolate(coarse, (*shape[1:-2], *shape[-2:]))
    return (patches + 32 * torch.rand(patches.shape, generator=random)).to(torch.uint8)


def _trace(exportable: Exportable, example: torch.Tensor, name: str) -> Any:
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), _without_transformers_checks():
            program = torch.onnx.export(
                exportable.module,
                (example,),
                input_names=[_INPUT],
                output_names=exportable.outputs,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise KfvisionError(f"torch cannot export {name} to ONNX: {cause}") from None
    finally:
        exporter_log.setLevel(level)
    assert program
    return program.model_proto


@contextmanager
def _without_transformers_checks() -> Iterator[None]:
    """ONNX has no operator for its assertions on shapes. They have just held for the original's outputs."""
    is_unset = _NO_CHECKS not in os.environ
    os.environ.setdefault(_NO_CHECKS, "1")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[_NO_CHECKS]


def _largest_difference(content: bytes, batches: list[torch.Tensor], expected: list[Any], may_differ: float) -> float:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session, differences = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), []
    for batch, outputs in zip(batches, expected, strict=True):
        originals = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        for ours, theirs in zip(session.run(None, {_INPUT: batch.numpy()}), originals, strict=True):
            gaps = np.abs(ours - theirs.numpy()) if ours.shape == theirs.shape else np.array(np.inf)
            differences.append(np.quantile(gaps, 1 - may_differ, method="higher"))
    return float(np.max(differences))
