"""What a model must meet by itself, whatever the champion is."""

import statistics
import time
from collections.abc import Iterator, Mapping

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.gate.bootstrap import gate_metric
from kfvision.inference.bundle import WEIGHTS, Bundle
from kfvision.recipe.schema import GateSection
from kfvision.tasks.protocol import Task

_WARM_CALLS, _TIMED_CALLS = 3, 15


def check_floors_are_metrics(task: Task) -> None:
    named = [("gate.metric", gate_metric(task)[0]), *(("gate.floors", name) for name in task.recipe.gate.floors)]
    for key, name in named:
        if name not in task.metric_names:
            raise InputError(f"{key} names '{name}', but the metrics are: {', '.join(task.metric_names)}.")


def broken_limits(gate: GateSection, bundle: Bundle, metrics: Mapping[str, float], dataset: Dataset) -> Iterator[str]:
    for name, floor in gate.floors.items():
        if name in metrics and metrics[name] < floor:
            yield f"{name} is {metrics[name]:.4f}, and gate.floors asks for {floor:g}."
    if gate.max_size_mb and (size := bundle.store.entry(WEIGHTS).size / 2**20) > gate.max_size_mb:
        yield f"Its weights take {size:.3g} MiB, and gate.max_size_mb is {gate.max_size_mb:g}."
    if gate.max_latency_ms and (latency := _latency_ms(bundle, dataset)) > gate.max_latency_ms:
        yield f"It takes {latency:.3g} ms for one file, and gate.max_latency_ms is {gate.max_latency_ms:g}."


def _latency_ms(bundle: Bundle, dataset: Dataset) -> float:
    from kfvision.inference.predictor import Predictor

    files = [original.content for original in dataset.first_test_originals(_TIMED_CALLS)]
    seconds = []
    with Predictor(bundle) as predictor:
        for content in [files[0]] * _WARM_CALLS + files:
            started = time.perf_counter()
            list(predictor.predict([content]))
            seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[_WARM_CALLS:])
