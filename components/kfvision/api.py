"""The public names: the calls that train and load models, and what users' own tasks are written against.

Everything else in this package is internal. The pipeline is imported by the first call that needs it, since a user's
own task also imports this module in each worker and in the served model.
"""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from kfvision import DEFAULT_WORKSPACE
from kfvision.data.labels.validation import BadLabel, SourceImage
from kfvision.data.loading.plan import Region, SamplePlan, View, Warp
from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.errors import InputError, KfvisionError, NotPromoted, Stopped, saying_how_to_resume
from kfvision.inference.model import FilePath, Model, open_extra_source
from kfvision.media.videos import Timeline
from kfvision.recipe.schema import DataSection, LossSection, ModelSection, NotInId, Recipe, Section, UnmixedRecipe
from kfvision.results import (
    CompareResult,
    DeployResult,
    DriftResult,
    EvaluateResult,
    ImportResult,
    ModelsResult,
    PredictResult,
    PrepareResult,
    ReviewResult,
    RunResult,
    SuggestResult,
    TrainResult,
)
from kfvision.storage.sync import copy_parallel, sync
from kfvision.system.user_code import restoring_search_path
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Exportable, ExtraInput, Method, Probe, Task

if TYPE_CHECKING:
    from kfvision.data.loading.batch import Batch, Mix
else:

    def __getattr__(name: str) -> type:
        """These two names need torch, so they are imported only when they are asked for."""
        if name not in ("Batch", "Mix"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from kfvision.data.loading import batch

        return getattr(batch, name)


__all__ = [
    "BadLabel",
    "Batch",
    "CompareResult",
    "DataSection",
    "DeployResult",
    "DriftResult",
    "EvaluateResult",
    "Exportable",
    "ExtraInput",
    "Found",
    "ImportResult",
    "InputError",
    "KfvisionError",
    "LabelledFile",
    "LossSection",
    "Method",
    "Mix",
    "Model",
    "ModelSection",
    "ModelsResult",
    "NotInId",
    "NotPromoted",
    "PredictResult",
    "PrepareResult",
    "Probe",
    "Recipe",
    "Region",
    "ReviewResult",
    "RunResult",
    "Sample",
    "SamplePlan",
    "Section",
    "Source",
    "SourceImage",
    "Stopped",
    "SuggestResult",
    "Task",
    "Timeline",
    "TrainResult",
    "UnmixedRecipe",
    "View",
    "Warp",
    "compare",
    "copy_parallel",
    "deploy",
    "drift",
    "evaluate",
    "import_model",
    "load_model",
    "models",
    "predict",
    "prepare",
    "review",
    "run",
    "suggest",
    "sync",
    "train",
]

log = logging.getLogger(__name__)


def run(
    recipe: FilePath,
    *,
    data: FilePath | None = None,
    workspace: FilePath = DEFAULT_WORKSPACE,
    name: str = "",
    overrides: Mapping[str, Any] | None = None,
    nodes: int = 1,
    procs: int = 1,
    fresh: bool = False,
    require_promotion: bool = False,
) -> RunResult:
    """Prepare the data, train, score, compare with the champion and register, as `kfvision run` does.

    `overrides` are recipe keys by their dotted names, such as `{"train.epochs": 2}`. Work that the workspace already
    holds is not done again. With `require_promotion`, a model that does not end as the champion raises `NotPromoted`.
    """
    from kfvision import pipeline

    with _task(recipe, overrides, name, fresh) as task:
        result = RunResult(**pipeline.run(task, _uri(data), os.fspath(workspace), nodes, procs))
    if require_promotion and not result.gate.promoted:
        raise NotPromoted(
            f"{result.model.name} version {result.model.version} is not the champion. {result.gate.reason}"
        )
    return result


def prepare(
    recipe: FilePath,
    *,
    data: FilePath | None = None,
    workspace: FilePath = DEFAULT_WORKSPACE,
    name: str = "",
    overrides: Mapping[str, Any] | None = None,
) -> PrepareResult:
    """Check the data and write it into shards, as `kfvision prepare` does."""
    from kfvision import pipeline

    with _task(recipe, overrides, name, fresh=False) as task:
        return PrepareResult(**pipeline.prepare(task, _uri(data), os.fspath(workspace)))


def train(
    recipe: FilePath,
    *,
    data: FilePath | None = None,
    workspace: FilePath = DEFAULT_WORKSPACE,
    name: str = "",
    overrides: Mapping[str, Any] | None = None,
    nodes: int = 1,
    procs: int = 1,
    fresh: bool = False,
) -> TrainResult:
    """Prepare and train, as `kfvision train` does. It leaves the test split and the registry alone."""
    from kfvision import pipeline

    with _task(recipe, overrides, name, fresh) as task:
        return TrainResult(**pipeline.train(task, _uri(data), os.fspath(workspace), nodes, procs))


def evaluate(
    model: FilePath,
    *,
    data: FilePath,
    workspace: FilePath = DEFAULT_WORKSPACE,
    overrides: Mapping[str, Any] | None = None,
    boxes: FilePath | None = None,
    detector: Model | FilePath | None = None,
) -> EvaluateResult:
    """Score a model on all of the data, and on the part that it did not train on, as `kfvision evaluate` does."""
    from kfvision.inference.evaluation import evaluate_folder
    from kfvision.registry.versions import open_model

    opener = partial(open_model, workspace_uri=os.fspath(workspace))
    with (
        restoring_search_path(),
        opener(os.fspath(model)) as bundle,
        open_extra_source(bundle, boxes, detector, opener) as extra,
    ):
        return EvaluateResult(
            **evaluate_folder(bundle, os.fspath(data), _by_key(overrides), extra, os.fspath(workspace))
        )


def predict(
    model: FilePath,
    *,
    data: FilePath,
    output: FilePath,
    workspace: FilePath = DEFAULT_WORKSPACE,
    overrides: Mapping[str, Any] | None = None,
    boxes: FilePath | None = None,
    detector: Model | FilePath | None = None,
) -> PredictResult:
    """Write a table with a row for each file in a folder, archive or bucket, as `kfvision predict --data` does."""
    from kfvision.steps import predict as step

    model, data, output, workspace = os.fspath(model), os.fspath(data), os.fspath(output), os.fspath(workspace)
    with _resumable():
        return PredictResult(
            **step.predict(model, data, output, workspace, _by_key(overrides), boxes, detector).summary
        )


def drift(
    model: FilePath,
    *,
    data: FilePath,
    level: float = 0.05,
    workspace: FilePath = DEFAULT_WORKSPACE,
    overrides: Mapping[str, Any] | None = None,
) -> DriftResult:
    """Tell whether new files are like the model's held-out ones, as `kfvision drift` does."""
    from kfvision.steps import drift as step

    model, data, workspace = os.fspath(model), os.fspath(data), os.fspath(workspace)
    with _resumable():
        return DriftResult(**step.drift(model, data, workspace, _by_key(overrides), level).summary)


def review(
    model: FilePath,
    *,
    data: FilePath,
    count: int | None = None,
    workspace: FilePath = DEFAULT_WORKSPACE,
    overrides: Mapping[str, Any] | None = None,
) -> ReviewResult:
    """List the labels that are probably wrong, most likely first, as `kfvision review` does."""
    from kfvision.steps import review as step

    model, data, workspace = os.fspath(model), os.fspath(data), os.fspath(workspace)
    with _resumable():
        return ReviewResult(**step.review(model, data, workspace, _by_key(overrides), count).summary)


def suggest(
    model: FilePath,
    *,
    data: FilePath,
    count: int,
    output: FilePath,
    url: str = "",
    workspace: FilePath = DEFAULT_WORKSPACE,
    overrides: Mapping[str, Any] | None = None,
    boxes: FilePath | None = None,
    detector: Model | FilePath | None = None,
) -> SuggestResult:
    """Choose files to label next, and write them for Label Studio or CVAT, as `kfvision suggest` does."""
    from kfvision.steps import suggest as step

    model, data, output, workspace = os.fspath(model), os.fspath(data), os.fspath(output), os.fspath(workspace)
    with _resumable():
        result = step.suggest(model, data, count, output, workspace, _by_key(overrides), boxes, detector, url)
    return SuggestResult(**result.summary)


def models(name: str = "", *, workspace: FilePath = DEFAULT_WORKSPACE) -> ModelsResult:
    """List the versions of one model or of all, with their metrics and verdicts, as `kfvision models` does."""
    from kfvision.steps import versions

    return ModelsResult(**versions.models(name, os.fspath(workspace)).summary)


def compare(
    first: FilePath,
    second: FilePath,
    *,
    data: FilePath | None = None,
    workspace: FilePath = DEFAULT_WORKSPACE,
    overrides: Mapping[str, Any] | None = None,
) -> CompareResult:
    """Show what differs between two models, on samples that are new to both, as `kfvision compare` does."""
    from kfvision.steps import versions

    first, second, workspace = os.fspath(first), os.fspath(second), os.fspath(workspace)
    with _resumable():
        return CompareResult(**versions.compare(first, second, workspace, _uri(data), _by_key(overrides)).summary)


def deploy(name: str, *, namespace: str = "", workspace: FilePath = "", unchecked: bool = False) -> DeployResult:
    """Make the model's endpoint on the cluster serve its champion, and wait for that, as `kfvision deploy` does."""
    from kfvision.launch.kubernetes.api_server import Api
    from kfvision.launch.kubernetes.site import Site
    from kfvision.steps import deploy as step

    with restoring_search_path():
        return DeployResult(**step.deploy(Site.read(Api(namespace)), name, os.fspath(workspace), unchecked).summary)


def import_model(
    recipe: FilePath,
    file: FilePath,
    *,
    workspace: FilePath = DEFAULT_WORKSPACE,
    name: str = "",
    overrides: Mapping[str, Any] | None = None,
    classes: FilePath | None = None,
) -> ImportResult:
    """Make an original author's checkpoint a bundle and a version, as `kfvision import` does. It promotes nothing."""
    from kfvision.steps import import_model as step

    recipe, file, workspace = os.fspath(recipe), os.fspath(file), os.fspath(workspace)
    with restoring_search_path():
        return ImportResult(**step.import_model(recipe, file, workspace, name, _by_key(overrides), _uri(classes) or ""))


def load_model(model: FilePath, *, workspace: FilePath = DEFAULT_WORKSPACE) -> Model:
    """Load `models:/NAME@champion`, `models:/NAME/VERSION` or a bundle's folder, for prediction."""
    from kfvision.registry.versions import open_model

    opener = partial(open_model, workspace_uri=os.fspath(workspace))
    with restoring_search_path(), opener(os.fspath(model)) as bundle:
        return Model(bundle, opener)


@contextmanager
def _task(recipe: FilePath, overrides: Mapping[str, Any] | None, name: str, fresh: bool) -> Iterator[Task]:
    """An interrupt in the block says how to go on."""
    from kfvision.pipeline import new_attempt

    if "torch" not in sys.modules and any(name.startswith("torch.") for name in list(sys.modules)):
        raise KfvisionError(
            "An interrupt cut the import of torch short, and torch cannot be imported again after that. "
            "Restart Python (in a notebook, restart the kernel), and run again."
        )
    settings, how = _by_key(overrides), "the same call"
    if fresh:
        settings["train.attempt"] = new_attempt()
        how = f'this call with "train.attempt": {settings["train.attempt"]} among its overrides in place of fresh=True'
        log.info(f"To resume or reuse this training, make {how}.")
    with restoring_search_path(), saying_how_to_resume(how):
        yield load_task(os.fspath(recipe), settings, name)


@contextmanager
def _resumable() -> Iterator[None]:
    with restoring_search_path(), saying_how_to_resume("the same call"):
        yield


def _by_key(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    if overrides is not None and not isinstance(overrides, Mapping):
        raise InputError(f'overrides is {overrides!r:.100}. Give a dict, such as {{"train.epochs": 2}}.')
    return dict(overrides or {})


def _uri(data: FilePath | None) -> str | None:
    return None if data is None else os.fspath(data)
