"""The steps as a KFP graph, and that graph compiled."""

import json
from typing import Any, NamedTuple

import yaml
from google.protobuf.json_format import MessageToDict
from kfp import dsl, kubernetes

from kfvision.launch.kubernetes.workflows import PIPELINE
from kfvision_pipelines import components
from kfvision_pipelines.components import IMAGE

_RETRIES = 2  # pods get lost
_RETRY_WITHIN = "8760h"  # KFP hands this to Argo as a deadline for the step, and its default is one hour
_STEP_DEADLINE_S = 24 * 3600  # the chart puts its own values in place of these two
_TRAINING_DEADLINE_S = 14 * 24 * 3600


def build_pipeline() -> Any:
    @dsl.pipeline(name=PIPELINE)
    def pipeline(
        data: str,
        recipe: str = "classify",
        workspace: str = "",
        name: str = "",
        overrides: str = "",
        nodes: int = 1,
        gpus_per_node: int = 1,
    ) -> None:
        """Train a model on labelled images or videos, compare it with the champion, and register it in MLflow.

        Only `data` must be filled in.

        Args:
            data: Your labelled images or videos, such as s3://bucket/photos with a folder for each class.
            recipe: A YAML file, or classify, multilabel, detect, keypoints, video or layout, each also with -small.
            workspace: Where datasets and checkpoints are kept. Leave it empty for the usual place.
            name: The model's name in MLflow, such as pets. Leave it empty for the recipe's name.
            overrides: Changes to the recipe, with spaces between them, such as train.epochs=30 optimizer.lr=1e-3
            nodes: How many pods train together.
            gpus_per_node: How many GPUs each of those pods gets. With 0, they train on the CPU.
        """
        cleanup = components.cleanup()
        with dsl.ExitHandler(cleanup, name="Open the steps"):
            size = {"nodes": nodes, "gpus_per_node": gpus_per_node}
            listed = components.snapshot(
                data=data, recipe=recipe, workspace=workspace, name=name, overrides=overrides, **size
            )
            snapshot, resolved = listed.outputs["snapshot"], listed.outputs["recipe"]
            with dsl.ParallelFor(listed.outputs["Output"], name="Prepare files") as part:
                prepared = components.prepare(part=part)
            # Ordered with after(): collecting the outputs of an empty loop fails in kfp.local.
            committed = components.commit_and_show(snapshot=snapshot).after(prepared)
            dataset = committed.outputs["Output"]
            model = components.train(recipe=resolved, dataset=dataset, **size)
            placed = components.place(model=model.output, dataset=dataset, gpus_per_node=gpus_per_node)
            scores = components.evaluate(model=model.output, dataset=dataset, recipe=resolved).after(placed)
            verdict = components.gate(recipe=resolved, model=model.output, dataset=dataset, scores=scores.output)
            version = components.register(verdict=verdict.output, snapshot=snapshot)

        titles = {  # the UI cuts off what is longer than these
            listed: "Check the data",
            prepared: "Decode one part",
            committed: "Build the dataset",
            model: "Train",
            placed: "Choose a node",
            scores: "Score on test set",
            verdict: "Promote or not",
            version: "Register",
            cleanup: "Clean up",
        }
        for task, title in titles.items():
            task.set_display_name(title)
            # KFP's cache sees neither the data nor the registry. Each step finds its own earlier result instead.
            task.set_caching_options(False)
            kubernetes.set_timeout(task, _STEP_DEADLINE_S + (_TRAINING_DEADLINE_S if task is model else 0))
            if task not in (listed, cleanup):  # the first step's errors are to be seen at once
                task.set_retry(_RETRIES, backoff_duration="10s", backoff_max_duration=_RETRY_WITHIN)
        kubernetes.add_pod_annotation(model, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false")

    return pipeline


class Compiled(NamedTuple):
    """KFP's two documents: the graph, and what Kubernetes adds to its steps."""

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
