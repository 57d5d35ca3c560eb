"""The pipeline as KFP's two documents: the graph, and what Kubernetes adds to its steps."""

import json
from typing import Any, NamedTuple

import yaml
from google.protobuf.json_format import MessageToDict

from kfvision_pipelines.components import IMAGE
from kfvision_pipelines.pipeline import build_pipeline


class Compiled(NamedTuple):
    pipelineSpec: dict[str, Any]  # named as in KFP's API
    platformSpec: dict[str, Any]


def compile_pipeline(image: str = IMAGE) -> Compiled:
    pipeline = build_pipeline()
    compiled = Compiled(MessageToDict(pipeline.pipeline_spec), MessageToDict(pipeline.platform_spec))
    for executor in compiled.pipelineSpec["deploymentSpec"]["executors"].values():
        executor["container"]["image"] = image
    return compiled


def as_yaml(*documents: dict[str, Any]) -> str:
    return yaml.safe_dump_all(json.loads(json.dumps(documents)), width=120)  # copies, or YAML would write aliases
