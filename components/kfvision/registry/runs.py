"""The MLflow run of a training. It is found by the training's id, so every attempt and step adds to the same one."""

import json
import logging
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from contextvars import copy_context
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from kfvision.errors import BucketGone, InputError, Stopped
from kfvision.identity import content_id
from kfvision.registry.artifacts import artifact_uri_of, check_run, download, own_root
from kfvision.registry.client import allowing_for, connect, default_settings, in_thread, outside_uri, shown
from kfvision.registry.databricks import experiment_name
from kfvision.registry.descriptions import run_name
from kfvision.storage import Store
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)


_TRAINING_TAG = "kfvision.training"
_POINTS_TAG = "kfvision.curves_sent_through"
_MAX_PARAM_LENGTH = 6000
_POINTS_IN_REQUEST = 20
_METRICS_IN_REQUEST = 900
_MAX_NAME_LENGTH = 240

_OWED = "mlflow-owed"  # in the training's folder, for as long as MLflow may lack a part of the curves
_INTERVAL_S = 5
_LAST_SEND_S = 30
_LAST_SEND_AFTER_FAILURE_S = 3


class TrainingRun:
    def __init__(
        self, client: "MlflowClient", workspace: Workspace, name: str, training_id: str, stores_files: bool = True
    ) -> None:
        """A run that `stores_files` is refused unless others will find them."""
        self._client = client
        with workspace.mlflow().lock("runs.lock"):
            experiment_id = _experiment_id(client, workspace, experiment_name(name))
            found = client.search_runs([experiment_id], f"tags.`{_TRAINING_TAG}` = '{training_id}'", max_results=1)
            tags = {_TRAINING_TAG: training_id}
            run = (
                found[0] if found else client.create_run(experiment_id, tags=tags, run_name=run_name(name, training_id))
            )
        self.id: str = run.info.run_id
        self.artifact_uri: str = run.info.artifact_uri
        if stores_files:
            self.artifact_uri = artifact_uri_of(workspace, run.info)
            check_run(client, self.id, self.artifact_uri, name)
        self._logged_params = set(run.data.params)
        self._sent_through: dict[str, float] = json.loads(run.data.tags.get(_POINTS_TAG, "{}"))

    def log_recipe(self, recipe: Mapping[str, Any]) -> None:
        """A parameter cannot be changed, so one that differs between attempts keeps its first value."""
        from mlflow.entities import Param

        fresh = [(key, value) for key, value in _flatten(recipe) if key not in self._logged_params]
        self._log_batch(params=[Param(key, value[:_MAX_PARAM_LENGTH]) for key, value in fresh])
        self._logged_params.update(key for key, _ in fresh)

    @property
    def last_sent_step(self) -> int:
        return int(max(self._sent_through.values(), default=0))

    def log_curves(self, points: Iterable[Mapping[str, float]]) -> None:
        """Send the points that the run lacks, a part at a time."""
        from mlflow.entities import Metric, RunTag

        now, points = int(time.time() * 1000), iter(points)
        while part := list(islice(points, _POINTS_IN_REQUEST)):
            fresh = [
                (name, value, int(point["step"]))
                for point in part
                for name, value in point.items()
                if name != "step" and point["step"] > self._sent_through.get(_family(name), -1)
            ]
            if fresh:
                metrics = [Metric(_metric_name(name), value, now, step) for name, value, step in fresh]
                sent_through = self._sent_through | {_family(name): step for name, _, step in fresh}
                # The tag that counts the points goes with the last of them, in one request.
                self._log_batch(metrics=metrics[:-_METRICS_IN_REQUEST])
                tag = RunTag(_POINTS_TAG, json.dumps(sent_through))
                self._log_batch(metrics=metrics[-_METRICS_IN_REQUEST:], tags=[tag])
                self._sent_through = sent_through

    def log_documents(self, documents: Mapping[str, dict[str, Any]]) -> None:
        """Artifacts, as JSON or YAML by their names' suffixes."""
        for name, document in documents.items():
            self._client.log_dict(self.id, document, name)

    def read_document(self, name: str) -> Any:
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            return json.loads(Path(download(self._client, f"{self.artifact_uri}/{name}", folder)).read_bytes())

    def log_file(self, store: Store, key: str) -> None:
        with store.reading(key) as path:
            self._client.log_artifact(self.id, str(path))

    def log_model(self, folder: Path) -> str:
        """Gives its address."""
        with allowing_for(max(path.stat().st_size for path in folder.rglob("*"))):
            self._client.log_artifacts(self.id, str(folder), "model")
        return f"{self.artifact_uri}/model"

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)

    def _log_batch(self, **entries: Any) -> None:
        # MLflow ties metrics to the calling thread's active model, which in a notebook is one of the user's.
        in_thread(lambda: self._client.log_batch(self.id, synchronous=True, **entries))


def _experiment_id(client: "MlflowClient", workspace: Workspace, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        try:
            client.create_experiment(name, own_root(workspace))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    assert experiment
    if experiment.lifecycle_stage == "deleted":
        raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it in MLflow, or choose another --name.")
    return str(experiment.experiment_id)


def _family(metric: str) -> str:
    """A step's metrics come in these groups. A count for each name could outgrow a tag."""
    return next((family for family in ("val_ema", "val", "test") if metric.startswith(f"{family}_")), "train")


def _metric_name(name: str) -> str:
    """A name that MLflow might refuse is changed, and a hash keeps it apart from its like."""
    plain = re.sub(r"[^\w. -]", "_", name)[:_MAX_NAME_LENGTH]
    return name if plain == name else f"{plain}-{content_id(name)[:6]}"


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and not prefix:  # deeper keys are the user's, and MLflow may refuse them
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


class LiveCurves:
    """Sends a running training's curves from a thread of the launcher, so that workers never wait for MLflow."""

    def __init__(
        self,
        folder: Store,
        training_id: str,
        recipe: Mapping[str, Any],
        read_curves: Callable[[int], Iterable[Mapping[str, float]]],  # from about this step on
    ) -> None:
        self._folder, self._workspace, self._training_id = folder, Workspace.holding(folder), training_id
        self._recipe, self._read_curves = recipe, read_curves
        self._run: TrainingRun | None = None
        self._status = "RUNNING"
        self._has_warned = False
        self._settings = ExitStack()
        self._ended = threading.Event()
        # With the launcher's deadline for the storage.
        self._thread = threading.Thread(target=copy_context().run, args=(self._keep_sending,), daemon=True)

    def send_what_was_missed(self) -> None:
        """Of a finished training."""
        if self._folder.exists(_OWED):
            self._status = "FINISHED"
            self._thread.start()
            self._thread.join(_LAST_SEND_S)

    def __enter__(self) -> None:
        self._folder.write(_OWED, b"")
        # So os.environ does not change under the launcher's feet each time that the thread connects.
        self._settings.enter_context(default_settings)
        self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._status = "FINISHED" if error is None else "KILLED" if isinstance(error, Stopped) else "FAILED"
        self._ended.set()
        is_hurried = error is not None and outside_uri(self._workspace)  # the workspace's own database cannot freeze
        with self._settings:
            self._thread.join(_LAST_SEND_AFTER_FAILURE_S if is_hurried else _LAST_SEND_S)

    def _keep_sending(self) -> None:
        while True:
            status = self._status
            try:
                self._send(status)
            except BucketGone:  # the launcher meets it too, and says so
                pass
            except Exception as error:  # the curves are in the workspace, and the next try sends what is missing
                if not self._has_warned:
                    log.warning("The curves are kept, and go to MLflow when it is back. %s", shown(error))
                self._has_warned = True
                self._run = None  # a request that timed out may have arrived, so ask the run again what it has
            if status != "RUNNING":
                return
            self._ended.wait(_INTERVAL_S)

    def _send(self, status: str) -> None:
        with connect(self._workspace, quiet=True) as client:
            if self._run is None:
                run = TrainingRun(client, self._workspace, self._recipe["name"], self._training_id, stores_files=False)
                run.log_recipe(self._recipe)
                run.set_status("RUNNING")
                self._run = run
            self._run.log_curves(self._read_curves(self._run.last_sent_step))
            if status != "RUNNING":
                self._run.set_status(status)
                self._folder.delete(_OWED)
