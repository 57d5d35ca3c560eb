"""The KFP components. Each declares its inputs and outputs and makes one call into `runtime`.

KFP copies a component's source into its YAML and reads its annotations at run time, so each body has its own
import, and this module must not postpone annotations.
"""

from typing import NamedTuple

from kfp import dsl

from kfvision import __version__

IMAGE = f"kfvision:{__version__}"

component = dsl.component(base_image=IMAGE, install_kfp_package=False, artifact_previews=False)


@component
def snapshot(
    data: str,
    recipe: str = "classify",
    workspace: str = "",
    name: str = "",
    overrides: str = "",
    max_parts: int = 0,
    nodes: int = 1,
    gpus_per_node: int = 1,
) -> NamedTuple("Outputs", [("snapshot", str), ("recipe", str), ("Output", list)]):  # type: ignore[valid-type]
    """Check the recipe and the cluster, list the data, and work out what is left to prepare.

    The output named Output lists prepare's parts: kfp.local can loop over no output with another name.

    Args:
        data: The folder of labelled files.
        recipe: A built-in recipe's name, or a YAML file.
        workspace: Where results are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        name: The registered model's name. Empty: the recipe's.
        overrides: Items such as train.epochs=3, separated by spaces.
        max_parts: The most parts that prepare is split into. 0: the chart's, or else one.
        nodes: As train will get it, so that its job can be checked.
        gpus_per_node: Likewise.
    """
    from kfvision_pipelines import runtime

    return runtime.snapshot(
        data=data,
        recipe=recipe,
        workspace=workspace,
        name=name,
        overrides=overrides,
        max_parts=max_parts,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
    )


@component
def prepare(part: str) -> None:
    """Decode one part of a snapshot's new files into shards.

    Args:
        part: One item of snapshot's Output.
    """
    from kfvision_pipelines import runtime

    runtime.prepare(part=part)


@component
def commit(snapshot: str) -> str:
    """Write the manifest once every part is prepared, and give the dataset.

    Args:
        snapshot: The output of snapshot.
    """
    from kfvision_pipelines import runtime

    return runtime.commit(snapshot=snapshot)


# KFP refuses `task.output` where a task has two outputs, so commit itself cannot get another.
@component
def commit_and_show(snapshot: str, preview: dsl.Output[dsl.HTML]) -> str:
    """As commit, and also show samples with their labels in the UI.

    Args:
        snapshot: The output of snapshot.
    """
    from kfvision_pipelines import runtime

    return runtime.commit_and_show(snapshot=snapshot, preview=preview)


@component
def train(recipe: str, dataset: str, nodes: int = 1, gpus_per_node: int = 1) -> str:
    """Train, resume, or find the training finished, and give its bundle.

    Args:
        recipe: The output of snapshot, or any recipe.
        dataset: The output of commit.
        nodes: How many nodes' workers to start.
        gpus_per_node: Workers on each node, one for each GPU. 0: one worker on the CPU.
    """
    from kfvision_pipelines import runtime

    return runtime.train(recipe=recipe, dataset=dataset, nodes=nodes, gpus_per_node=gpus_per_node)


@component
def place(model: str, dataset: str, gpus_per_node: int = 1) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs", [("gpus", str), ("image", str), ("node_selector", dict), ("pod_patch", dict)]
):
    """Choose whether evaluate gets a GPU. The chart binds that step's pod to the outputs.

    Args:
        model: The output of train.
        dataset: The output of commit.
        gpus_per_node: As train got it.
    """
    from kfvision_pipelines import runtime

    return runtime.place(model=model, dataset=dataset, gpus_per_node=gpus_per_node)


@component
def evaluate(model: str, dataset: str, recipe: str = "") -> str:
    """Score a model on each sample of the test split, and give the scores. The champion is scored too, for the gate.

    Args:
        model: The output of train, or models:/NAME@champion.
        dataset: The output of commit.
        recipe: As gate will get it, since it names the registered model. Empty: the one that trained the model.
    """
    from kfvision_pipelines import runtime

    return runtime.evaluate(model=model, dataset=dataset, recipe=recipe)


@component
def gate(recipe: str, model: str, dataset: str, scores: str) -> str:
    """Compare a model with the champion, and give the verdict.

    Args:
        recipe: The output of snapshot, or any recipe. It gives the model's name and the gate's keys.
        model: The output of train.
        dataset: The output of commit.
        scores: The output of evaluate.
    """
    from kfvision_pipelines import runtime

    return runtime.gate(recipe=recipe, model=model, dataset=dataset, scores=scores)


@component
def register(
    verdict: str,
    metrics: dsl.Output[dsl.Metrics],
    confusion_matrix: dsl.Output[dsl.ClassificationMetrics],
    report: dsl.Output[dsl.HTML],
    snapshot: str = "",
) -> str:
    """Register the model, move the alias if the verdict says so, and give models:/NAME/VERSION.

    Args:
        verdict: The output of gate.
        snapshot: The output of snapshot, which adds the audit of the data to the report.
    """
    from kfvision_pipelines import runtime

    return runtime.register(
        verdict=verdict, snapshot=snapshot, metrics=metrics, confusion_matrix=confusion_matrix, report=report
    )


@component
def deploy(model: str, recipe: str = "", dataset: str = "") -> str:
    """Make the model's endpoint serve its champion, and give the endpoint's address, which is empty if there is none.

    Args:
        model: The output of register, or a registered model's name.
        recipe: The output of snapshot. With a recipe, nothing is deployed unless its deploy.target is kserve.
        dataset: The output of commit. Test samples are looked for in its workspace, and in the chart's.
    """
    from kfvision_pipelines import runtime

    return runtime.deploy(model=model, recipe=recipe, dataset=dataset)


@component
def cleanup() -> None:
    """Delete any job that this run's train step left. It is meant as an exit task."""
    from kfvision_pipelines import runtime

    runtime.cleanup()


@component
def sync(source: str, target: str, delete: bool = False, include: str = "", exclude: str = "") -> str:
    """Copy what differs between two of folder, s3:// and obs://, and give the target.

    Args:
        source: A folder or a file.
        target: It gets the source's content.
        delete: Delete the files that the source lacks.
        include: Only files that match one of these patterns, separated by spaces.
        exclude: No files that match one of these.
    """
    from kfvision_pipelines import runtime

    return runtime.sync(source=source, target=target, delete=delete, include=include, exclude=exclude)


@component
def plan_prediction(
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
) -> NamedTuple("Outputs", [("plan", str), ("model", str), ("Output", list)]):  # type: ignore[valid-type]
    """Check a prediction's inputs, fix the model's version, and split the files that are new to it into parts.

    The output named Output lists the parts: kfp.local can loop over no output with another name.

    Args:
        model: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        data: A folder, archive or bucket of files. {date}, {yesterday} and {time} are filled in.
        output: A .parquet, .csv or .jsonl file, or a folder that ends in /. It may have the same words as data.
        if_exists: fail or replace, for a table that is there already.
        workspace: Where predictions are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        overrides: data.max_bad and data.exclude, separated by spaces.
        boxes: For keypoints: a JSON file with each image's boxes.
        detector: For keypoints: a model that finds the boxes.
        drift_level: The rate of false alarms, for check_drift. 0: no check.
        parts: How many parts. 0: as many as the chart gives to the new files, or else one.
        gpus_per_part: 1 or 0. Only the chart's own pipeline acts on it.
    """
    from kfvision_pipelines import runtime

    return runtime.plan_prediction(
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


@component
def place_part(part: str) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs", [("gpus", str), ("image", str), ("node_selector", dict), ("pod_patch", dict)]
):
    """Choose whether predict_part gets a GPU. The chart binds that step's pod to the outputs.

    Args:
        part: One item of plan_prediction's Output.
    """
    from kfvision_pipelines import runtime

    return runtime.place_part(part=part)


@component
def predict_part(part: str) -> None:
    """Predict one part's new files, and store the predictions in the workspace.

    Args:
        part: One item of plan_prediction's Output.
    """
    from kfvision_pipelines import runtime

    runtime.predict_part(part=part)


@component
def write_predictions(plan: str, counts: dsl.Output[dsl.Metrics]) -> str:
    """Write the table once every part is predicted, and give its address.

    Args:
        plan: The output of plan_prediction.
    """
    from kfvision_pipelines import runtime

    return runtime.write_predictions(plan=plan, counts=counts)


@component
def check_drift(plan: str, metrics: dsl.Output[dsl.Metrics], page: dsl.Output[dsl.HTML]) -> None:
    """Compare a prediction's files with the model's own data. A model without a reference is no failure.

    Args:
        plan: The output of plan_prediction.
    """
    from kfvision_pipelines import runtime

    runtime.check_drift(plan=plan, metrics=metrics, page=page)


@component
def predict(
    model: str,
    data: str,
    output: str,
    counts: dsl.Output[dsl.Metrics],
    if_exists: str = "fail",
    workspace: str = "",
    overrides: str = "",
    boxes: str = "",
    detector: str = "",
) -> str:
    """Predict a folder, archive or bucket to a table, all in this one step, and give the table's address.

    Args:
        model: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        data: A folder, archive or bucket of files. {date}, {yesterday} and {time} are filled in.
        output: A .parquet, .csv or .jsonl file, or a folder that ends in /. It may have the same words as data.
        if_exists: fail or replace, for a table that is there already.
        workspace: Where predictions are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        overrides: data.max_bad and data.exclude, separated by spaces.
        boxes: For keypoints: a JSON file with each image's boxes.
        detector: For keypoints: a model that finds the boxes.
    """
    from kfvision_pipelines import runtime

    return runtime.predict(
        model=model,
        data=data,
        output=output,
        counts=counts,
        if_exists=if_exists,
        workspace=workspace,
        overrides=overrides,
        boxes=boxes,
        detector=detector,
    )


@component
def drift(
    model: str,
    data: str,
    metrics: dsl.Output[dsl.Metrics],
    page: dsl.Output[dsl.HTML],
    result: dsl.Output[dsl.Artifact],
    level: float = 0.05,
    workspace: str = "",
    overrides: str = "",
) -> bool:
    """Tell whether new files have drifted from those that a model was made from.

    Args:
        model: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        data: A folder, archive or bucket of files. {date}, {yesterday} and {time} are filled in.
        level: The rate of false alarms.
        workspace: Where predictions are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        overrides: data.max_bad and data.exclude, separated by spaces.
    """
    from kfvision_pipelines import runtime

    return runtime.drift(
        model=model,
        data=data,
        metrics=metrics,
        page=page,
        result=result,
        level=level,
        workspace=workspace,
        overrides=overrides,
    )


@component
def review(
    model: str,
    data: str,
    page: dsl.Output[dsl.HTML],
    result: dsl.Output[dsl.Artifact],
    count: int = 0,
    workspace: str = "",
    overrides: str = "",
) -> None:
    """Find the labels that are probably wrong.

    Args:
        model: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        data: The labelled files.
        count: How many suspects to list. 0: as many as the command lists without --count.
        workspace: Where results are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        overrides: The keys that say how to read the data, separated by spaces.
    """
    from kfvision_pipelines import runtime

    runtime.review(
        model=model, data=data, page=page, result=result, count=count, workspace=workspace, overrides=overrides
    )


@component
def suggest(
    model: str,
    data: str,
    count: int,
    output: str,
    page: dsl.Output[dsl.HTML],
    result: dsl.Output[dsl.Artifact],
    url: str = "",
    workspace: str = "",
    overrides: str = "",
    boxes: str = "",
    detector: str = "",
) -> str:
    """Choose what to label next, write it with the model's answers for a labelling tool, and give that file's address.

    Args:
        model: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        data: A folder, archive or bucket of unlabelled files. {date}, {yesterday} and {time} are filled in.
        count: How many files to choose.
        output: A .json file for Label Studio, or a .xml file for CVAT. It may have the same words as data.
        url: Where Label Studio finds the copies of the chosen files, if not at their own address.
        workspace: Where predictions are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        overrides: data.max_bad and data.exclude, separated by spaces.
        boxes: For keypoints: a JSON file with each image's boxes.
        detector: For keypoints: a model that finds the boxes.
    """
    from kfvision_pipelines import runtime

    return runtime.suggest(
        model=model,
        data=data,
        count=count,
        output=output,
        page=page,
        result=result,
        url=url,
        workspace=workspace,
        overrides=overrides,
        boxes=boxes,
        detector=detector,
    )


@component
def models(result: dsl.Output[dsl.Artifact], name: str = "", workspace: str = "") -> None:
    """List the registered models, or the versions of one, with their metrics and verdicts.

    Args:
        name: A registered model's name. Empty: all models.
        workspace: It has the registry if there is no server. Empty: the chart's, or the step's KFVISION_WORKSPACE.
    """
    from kfvision_pipelines import runtime

    runtime.models(result=result, name=name, workspace=workspace)


@component
def compare(
    first: str, second: str, result: dsl.Output[dsl.Artifact], data: str = "", workspace: str = "", overrides: str = ""
) -> str:
    """Compare two models' metrics and recipes, and give the comparison's outcome.

    Args:
        first: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        second: Likewise.
        data: Labelled files to score both on. Empty: the test split of the later model's dataset.
        workspace: Where results are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.
        overrides: The gate's keys for the comparison, and those that say how to read the data, separated by spaces.
    """
    from kfvision_pipelines import runtime

    return runtime.compare(
        first=first, second=second, result=result, data=data, workspace=workspace, overrides=overrides
    )


COMPONENTS = {
    "snapshot": snapshot,
    "prepare": prepare,
    "commit": commit,
    "commit_and_show": commit_and_show,
    "train": train,
    "place": place,
    "evaluate": evaluate,
    "gate": gate,
    "register": register,
    "deploy": deploy,
    "cleanup": cleanup,
    "sync": sync,
    "plan_prediction": plan_prediction,
    "place_part": place_part,
    "predict_part": predict_part,
    "write_predictions": write_predictions,
    "check_drift": check_drift,
    "predict": predict,
    "drift": drift,
    "review": review,
    "suggest": suggest,
    "models": models,
    "compare": compare,
}
