"""The steps as KFP graphs, one that trains and one that predicts, and those graphs compiled."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import yaml
from google.protobuf.json_format import MessageToDict
from kfp import dsl, kubernetes

from kfvision.launch.kubernetes.workflows import PIPELINE, PREDICT_PIPELINE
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
            deployed = components.deploy(model=version.outputs["Output"], recipe=resolved, dataset=dataset)

        titles = {
            listed: "Check the data",
            prepared: "Decode one part",
            committed: "Build the dataset",
            model: "Train",
            placed: "Choose a node",
            scores: "Score on test set",
            verdict: "Promote or not",
            version: "Register",
            deployed: "Deploy if asked",
            cleanup: "Clean up",
        }
        _set_up(titles, tried_once=(listed, cleanup))
        kubernetes.set_timeout(model, _STEP_DEADLINE_S + _TRAINING_DEADLINE_S)
        kubernetes.add_pod_annotation(model, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false")

    return pipeline


def build_predict_pipeline() -> Any:
    @dsl.pipeline(name=PREDICT_PIPELINE)
    def pipeline(
        model: str,
        data: str,
        output: str,
        if_exists: str = "fail",
        workspace: str = "",
        overrides: str = "",
        boxes: str = "",
        detector: str = "",
        drift_level: float = 0.05,
        parts: int = 0,
        gpus_per_part: int = 1,
    ) -> None:
        """Predict new images or videos to a table, and check whether they have drifted from the model's own data.

        Only `model`, `data` and `output` must be filled in.

        Args:
            model: A registered model, such as models:/pets@champion or models:/pets/3
            data: A folder or an archive of images or videos, such as s3://bucket/inbox or
                s3://bucket/inbox/{yesterday}
            output: A folder with a / at its end, which gets a new table at each run. Or a .parquet, .csv or .jsonl
                file, in whose name {date}, {yesterday} and {time} are filled in.
            if_exists: What to do if that file is there already, which is fail or replace.
            workspace: Where predictions are kept for the next run. Leave it empty for the usual place.
            overrides: data.max_bad and data.exclude, with a space between them, such as data.max_bad=0.1
            boxes: Only for keypoints. A JSON file with each image's boxes.
            detector: Only for keypoints. A model that finds the boxes.
            drift_level: The rate of false alarms of the check for drift. With 0, there is no check.
            parts: How many pods predict side by side. With 0, it follows from the number of new files.
            gpus_per_part: With 1, each of those pods gets a GPU if there are many new files. With 0, it gets none.
        """
        planned = components.plan_prediction(
            model=model,
            data=data,
            output=output,
            if_exists=if_exists,
            workspace=workspace,
            overrides=overrides,
            boxes=boxes,
            detector=detector,
            drift_level=drift_level,
            parts=parts,
            gpus_per_part=gpus_per_part,
        )
        with dsl.ParallelFor(planned.outputs["Output"], name="Predict files") as part:
            placed = components.place_part(part=part)  # in the loop, so that it is bound just as `place` is
            predicted = components.predict_part(part=part).after(placed)
        written = components.write_predictions(plan=planned.outputs["plan"]).after(predicted)
        checked = components.check_drift(plan=planned.outputs["plan"]).after(written)  # it cannot cost the table
        titles = {
            planned: "Check the data",
            placed: "Choose a node",
            predicted: "Predict one part",
            written: "Write the table",
            checked: "Check for drift",
        }
        _set_up(titles, tried_once=(planned,))

    return pipeline


def _set_up(titles: Mapping[Any, str], tried_once: Collection[Any]) -> None:
    """The UI cuts off longer titles than ours. A first step is tried once, so that its errors show at once."""
    for task, title in titles.items():
        task.set_display_name(title)
        # KFP's cache sees neither the data nor the registry. Each step finds its own earlier result instead.
        task.set_caching_options(False)
        kubernetes.set_timeout(task, _STEP_DEADLINE_S)
        if task not in tried_once:
            task.set_retry(_RETRIES, backoff_duration="10s", backoff_max_duration=_RETRY_WITHIN)


class Compiled(NamedTuple):
    """KFP's two documents: the graph, and what Kubernetes adds to its steps."""

    pipelineSpec: dict[str, Any]  # named as in KFP's API
    platformSpec: dict[str, Any]


def compile_pipeline(image: str = IMAGE, build: Callable[[], Any] = build_pipeline) -> Compiled:
    pipeline = build()
    compiled = Compiled(MessageToDict(pipeline.pipeline_spec), MessageToDict(pipeline.platform_spec))
    for executor in compiled.pipelineSpec["deploymentSpec"]["executors"].values():
        executor["container"]["image"] = image
    return compiled


def as_yaml(*documents: dict[str, Any]) -> str:
    return yaml.safe_dump_all(json.loads(json.dumps(documents)), width=120)  # copies, or YAML would write aliases
