"""The one graph, for a laptop and for a cluster."""

from kfp import dsl

from kfvision_pipelines import components


@dsl.pipeline(name="kfvision")
def pipeline(
    data: str,
    recipe: str = "classify",
    workspace: str = "",
    name: str = "",
    overrides: str = "",
    nodes: int = 1,
    gpus_per_node: int = 1,
) -> None:
    """Turn a folder of labelled images into a registered, servable model.

    Args:
        data: The folder of labelled files.
        recipe: A built-in recipe's name, or a YAML file.
        workspace: Where results are kept. Empty: the steps' KFVISION_WORKSPACE.
        name: The registered model's name. Empty: the recipe's.
        overrides: Items such as train.epochs=3, separated by spaces.
        nodes: How many nodes' workers to start.
        gpus_per_node: Workers on each node, one for each GPU. 0: one worker on the CPU.
    """
    listed = components.snapshot(data=data, recipe=recipe, workspace=workspace, name=name, overrides=overrides)
    snapshot, resolved_recipe = listed.outputs["snapshot"], listed.outputs["recipe"]
    with dsl.ParallelFor(listed.outputs["Output"]) as part:
        prepared = components.prepare(part=part)
    # Ordered with after(): collecting the outputs of an empty loop fails in kfp.local.
    dataset = components.commit(snapshot=snapshot).after(prepared)
    model = components.train(recipe=resolved_recipe, dataset=dataset.output, nodes=nodes, gpus_per_node=gpus_per_node)
    scores = components.evaluate(model=model.output, dataset=dataset.output)
    verdict = components.gate(recipe=resolved_recipe, model=model.output, dataset=dataset.output, scores=scores.output)
    version = components.register(verdict=verdict.output, snapshot=snapshot)

    # KFP's cache sees neither the data nor the registry. Each step finds its own earlier result instead.
    for task in (listed, prepared, dataset, model, scores, verdict, version):
        task.set_caching_options(False)
