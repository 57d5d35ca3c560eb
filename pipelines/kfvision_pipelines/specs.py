"""Writes the generated YAML: `python -m kfvision_pipelines.specs REPOSITORY`."""

import sys
from pathlib import Path

from kfp.compiler import Compiler

from kfvision_pipelines.components import COMPONENTS
from kfvision_pipelines.pipeline import pipeline


def write_specs(repository: Path) -> None:
    targets = {f"components/specs/{name}.yaml": component for name, component in COMPONENTS.items()}
    for name, source in (targets | {"pipelines/compiled/pipeline.yaml": pipeline}).items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        Compiler().compile(source, str(repository / name))


if __name__ == "__main__":
    write_specs(Path(sys.argv[1]))
