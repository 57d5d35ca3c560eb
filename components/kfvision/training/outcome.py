"""What a finished run leaves: the bundle, the benchmark log and the result."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor

from kfvision import __version__
from kfvision.errors import KfvisionError
from kfvision.inference.bundle import read_trained_keys
from kfvision.inference.weights import host_tensors, is_finite, weights_sha256, write_bundle
from kfvision.storage.records import write_record
from kfvision.training.checkpoint_files import DamagedCheckpoint, key_of, read_checkpoint, under
from kfvision.training.metrics import NOTEWORTHY_WAIT_SHARE
from kfvision.training.run import Run
from kfvision.training.selection import Weights


def write_outcome(run: Run) -> dict[str, Any]:
    """Gives the training's result, for the caller to write last."""
    history, job = run.history, run.job
    last = {kind: host_tensors(model.state_dict()) for kind, model in run.learner.models.items()}
    if not is_finite(last["raw"], but_for=run.learner.infinite_constants):
        raise KfvisionError(f"Step {history.step} left weights that are not finite. Lower optimizer.lr.")
    step, kind, weights = _select(run, last)
    lineage = {
        "training_id": job.id,
        "dataset_id": job.dataset_id,
        "starting_weights": job.start and {"source": job.start.source, "sha256": job.start.sha256},
        "code_sha256": job.code_sha256,
        "kfvision_version": __version__,
    }
    write_bundle(
        run.folder.bundle, weights, job.recipe, run.dataset.classes, read_trained_keys(run.folder.store), lineage
    )
    averaged = {f"ema/{name}": tensor for name, tensor in last.get("ema", {}).items()}
    result = {
        "id": job.id,
        "steps": history.step,
        "stopped_early": history.step < job.steps,
        "resumed_from_step": run.resumed_from_step,
        "weights_sha256": weights_sha256(last["raw"] | averaged),
        "plan_sha256": history.plan_sha256,
        "samples_per_second": round(history.step * run.task.recipe.train.batch_size / (history.seconds or 1), 1),
        "data_wait_share": round(history.wait_share, 4),
        "data_wait_cause": run.metrics.wait_cause if history.wait_share > NOTEWORTHY_WAIT_SHARE else "",
        "probe": history.probe,
        "selected": {"step": step, "weights": kind},
        "val_metrics": next(one["metrics"].get(kind, {}) for one in history.validations if one["step"] == step),
        **count_parameters(run),
        "not_loaded": run.loaded.not_loaded,
        "unused_weights": run.loaded.unused,
        "workers": run.world.size,
        "device": run.world.device.type,
        "loader": run.settings.loader,
        "precision": run.settings.precision,
        "memory_format": run.settings.memory_format,
        "pieces": run.settings.micro_batches,
        "val_batch_size": run.settings.val_batch_size,
    }
    write_record(run.folder.store, "benchmark.json", "training", _benchmark_log(run, result))
    return result


def count_parameters(run: Run) -> dict[str, int]:
    parameters = list(run.learner.model.parameters())
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "trained_parameters": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
    }


def _select(run: Run, last: Mapping[Weights, dict[str, Tensor]]) -> tuple[int, Weights, dict[str, Tensor]]:
    """A best step whose checkpoint is damaged gives way to the next best that is still there."""
    validations = run.history.validations
    for step, kind, _ in run.selection.ranking(validations if run.selection.takes_best else validations[-1:]):
        if step == run.history.step:
            return step, kind, last[kind]
        try:
            tensors, _ = read_checkpoint(run.folder.checkpoints, key_of(step))
        except DamagedCheckpoint:
            continue
        return step, kind, under(f"{kind}/", tensors)
    kind = "ema" if "ema" in last and run.task.recipe.select.weights != "raw" else "raw"
    return run.history.step, kind, last[kind]


def _benchmark_log(run: Run, result: Mapping[str, Any]) -> dict[str, Any]:
    batch_size = run.task.recipe.train.batch_size
    validations = [one for one in run.history.validations if one["step"]]  # the probe's comes before any step
    marks = [(0, 0.0), *((one["step"], one["seconds"]) for one in validations)]
    speeds = [(step - since) * batch_size / (seconds - then) for (since, then), (step, seconds) in pairwise(marks)]
    facts = ("steps", "workers", "device", "precision", "loader", "parameters", "samples_per_second", "val_metrics")
    return {
        "model": run.task.recipe.model.name,
        "batch_size": batch_size,
        **{name: result[name] for name in facts},
        "best_samples_per_second": round(max(speeds, default=0), 1),
        "validations": [
            {"step": one["step"], "samples_per_second": round(speed, 1), "metrics": one["metrics"]}
            for one, speed in zip(validations, speeds, strict=True)
        ],
    }
