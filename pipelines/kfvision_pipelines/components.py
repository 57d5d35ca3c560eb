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
    "cleanup": cleanup,
    "sync": sync,
}
