"""Runs one component under Argo: `python -m kfvision_pipelines.argo_step NAME INPUT=VALUE...`."""

import json
import sys
from pathlib import Path
from typing import Any

OUTPUTS = "/tmp/outputs"


def main(name: str, *inputs: str) -> None:
    from kfp.dsl.types.artifact_types import _SCHEMA_TITLE_TO_TYPE

    from kfvision_pipelines.components import COMPONENTS

    spec, folder = COMPONENTS[name].component_spec, Path(OUTPUTS)
    folder.mkdir(exist_ok=True)
    arguments: dict[str, Any] = {}
    for key, _, text in (one.partition("=") for one in inputs):
        is_number = spec.inputs[key].type == "Integer"
        if is_number and not text.strip().isdecimal():
            sys.stderr.write(f"error: {key} is '{text}', but it must be a whole number.\n")
            sys.exit(2)
        arguments[key] = int(text) if is_number else text
    names = []
    for key, output in (spec.outputs or {}).items():
        if artifact_type := _SCHEMA_TITLE_TO_TYPE.get(output.type.partition("@")[0]):  # no UI shows these here
            arguments[key] = artifact_type(uri=str(folder / key))
        else:
            names.append(key)
    result = COMPONENTS[name].python_func(**arguments)
    for key, value in zip(names, result if isinstance(result, tuple) else [result], strict=False):
        (folder / key).write_text(value if isinstance(value, str) else json.dumps(value), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
