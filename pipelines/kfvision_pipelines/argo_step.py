"""Runs one component under Argo: `python -m kfvision_pipelines.argo_step NAME INPUT=VALUE...`."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from kfp import dsl

from kfvision_pipelines.components import COMPONENTS

OUTPUTS = "/tmp/outputs"

# Argo has no UI that shows these, but the step that fills them in expects them.
_ARTIFACT_TYPES = {kind.schema_title: kind for kind in (dsl.Metrics, dsl.ClassificationMetrics, dsl.HTML)}


def main(name: str, *inputs: str) -> None:
    spec, folder = COMPONENTS[name].component_spec, Path(OUTPUTS)
    folder.mkdir(exist_ok=True)
    arguments: dict[str, Any] = {}
    for item in inputs:
        key, _, text = item.partition("=")
        arguments[key] = _typed(key, text, spec.inputs[key].type)
    names = []
    for key, output in (spec.outputs or {}).items():
        artifact_type = _ARTIFACT_TYPES.get(output.type.partition("@")[0])
        if artifact_type:
            arguments[key] = artifact_type(uri=str(folder / key))
        else:
            names.append(key)
    result = COMPONENTS[name].python_func(**arguments)
    values = result if isinstance(result, tuple) else [result]
    for key, value in zip(names, values, strict=False):  # a step with no output gives None
        (folder / key).write_text(value if isinstance(value, str) else json.dumps(value), "utf-8")


def _typed(key: str, text: str, kind: str) -> str | float:
    if kind not in ("Integer", "Float"):
        return text
    with suppress(ValueError):
        if kind == "Float":
            return float(text)
        if text.strip().isdecimal():
            return int(text)
    sys.stderr.write(f"error: {key} is '{text}', but it must be a {'whole ' * (kind == 'Integer')}number.\n")
    sys.exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
