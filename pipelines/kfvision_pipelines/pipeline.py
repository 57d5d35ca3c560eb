"""The one graph, for a laptop and for a cluster."""

from typing import Any

from kfp import dsl, kubernetes

from kfvision_pipelines import components

RETRIES = 2
_RETRY_WITHIN = "8760h"  # KFP hands this to Argo as a deadline for the step, and its default is one hour


def build_pipeline(retries: int = RETRIES) -> Any:
    """Pods get lost, so a cluster retries steps. On one machine, a retry would repeat an error or undo a Ctrl-C."""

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
        """Turn a folder of labelled images or videos into a registered, servable model.

        Args:
            data: The folder of labelled files, such as s3://bucket/photos.
            recipe: A built-in recipe's name, or a YAML file.
            workspace: Where results are kept. Empty: the chart's.
            name: The registered model's name. Empty: the recipe's.
            overrides: Items such as train.epochs=3, separated by spaces.
            nodes: How many pods train.
            gpus_per_node: Workers in each pod, one for each GPU. 0: one worker on the CPU.
        """
        cleanup = components.cleanup()
        with dsl.ExitHandler(cleanup):
            size = {"nodes": nodes, "gpus_per_node": gpus_per_node}
            listed = components.snapshot(
                data=data, recipe=recipe, workspace=workspace, name=name, overrides=overrides, **size
            )
            snapshot, resolved = listed.outputs["snapshot"], listed.outputs["recipe"]
            with dsl.ParallelFor(listed.outputs["Output"]) as part:
                prepared = components.prepare(part=part)
            # Ordered with after(): collecting the outputs of an empty loop fails in kfp.local.
            dataset = components.commit(snapshot=snapshot).after(prepared)
            model = components.train(recipe=resolved, dataset=dataset.output, **size)
            scores = components.evaluate(model=model.output, dataset=dataset.output)
            verdict = components.gate(recipe=resolved, model=model.output, dataset=dataset.output, scores=scores.output)
            version = components.register(verdict=verdict.output, snapshot=snapshot)

        for task in (listed, prepared, dataset, model, scores, verdict, version, cleanup):
            # KFP's cache sees neither the data nor the registry. Each step finds its own earlier result instead.
            task.set_caching_options(False)
            kubernetes.set_security_context(task, run_as_non_root=True)
            if retries and task not in (listed, cleanup):  # the first step's errors are to be seen at once
                task.set_retry(retries, backoff_duration="10s", backoff_max_duration=_RETRY_WITHIN)
        kubernetes.add_pod_annotation(model, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false")

    return pipeline
