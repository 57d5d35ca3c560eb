"""Lists our versions from the registry's tables alone, with no request for each version but in Unity Catalog."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from kfvision.registry.databricks import catalog_versions, check_name, in_unity_catalog
from kfvision.registry.descriptions import metrics_in, verdict_of
from kfvision.registry.packaging import FAILED_CHECK
from kfvision.registry.promotion import has_been_champion
from kfvision.registry.versions import CHAMPION, Version, as_version
from kfvision.tasks import TASKS
from kfvision.tasks.protocol import finite_figures

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from mlflow.entities.model_registry import ModelVersion

_RUNS_IN_REQUEST = 200


def list_versions(client: "MlflowClient", name: str = "") -> list[dict[str, Any]]:
    """Of that model, or of all: by name, and the oldest first."""
    found = [(one, as_version(one)) for one in our_versions(client, name)]
    aliases = {model: client.get_registered_model(model).aliases for model in {one.name for one, _ in found}}
    older = [str(one.run_id) for one, ours in found if metrics_in(ours.tags) is None and "imported" not in ours.tags]
    of_runs = {run.info.run_id: _test_metrics(run) for run in _runs(client, older)}
    entries = []
    for stored, version in found:
        tags, number = version.tags, version.number
        own_aliases = sorted(alias for alias, at in aliases[stored.name].items() if int(at) == number)
        entries.append(
            {
                "name": stored.name,
                "version": number,
                "model": f"models:/{stored.name}/{number}",
                "aliases": own_aliases,
                "created": datetime.fromtimestamp(stored.creation_timestamp / 1000, UTC).isoformat(timespec="seconds"),
                "state": _state(version, own_aliases),
                "outcome": tags.get("gate.outcome"),
                "reason": tags.get("gate.reason"),
                "verdict": verdict_of(tags),
                "warnings": tags.get("warnings") or None,
                "metrics": metrics_in(tags) or of_runs.get(stored.run_id, {}),
                "samples": _number(tags, "test_samples", int),
                "threshold": _number(tags, "decide.threshold", float),
                "precision": _number(tags, "decide.precision", float),
                "dataset": tags.get("dataset"),
                "training": tags["training"],
            }
        )
    return entries


def our_versions(client: "MlflowClient", name: str = "") -> Iterator["ModelVersion"]:
    if in_unity_catalog():
        if name:
            check_name(name)
        yield from (one for one in catalog_versions(client, name) if "training" in as_version(one).tags)
        return
    condition, token = "tags.`kfvision.training` LIKE '%'" + (f" and name = '{name}'" if name else ""), None
    while True:  # a server with permissions may give an empty page before the last
        page = client.search_model_versions(condition, 1000, ["name ASC", "version_number ASC"], token)
        yield from page
        if not (token := page.token):
            return


def _state(version: Version, aliases: Sequence[str]) -> str:
    tags = version.tags
    if CHAMPION in aliases:
        return "champion"
    if FAILED_CHECK in tags:
        return "broken"
    if tags.get("rolled_back"):
        return "rolled back"
    if has_been_champion(version) or ("promoted.at" in tags and "gate.outcome" in tags):
        return "replaced"
    return tags.get("gate.outcome") or ("imported" if "imported" in tags else "not judged")


def _number(tags: Mapping[str, str], key: str, kind: type[int] | type[float]) -> float | None:
    try:
        return kind(tags[key])
    except (KeyError, ValueError):
        return None


def _runs(client: "MlflowClient", run_ids: Sequence[str]) -> Iterator["Run"]:
    """Those that are still there. A search needs the experiment, which may have been renamed, so one run is asked."""
    from mlflow.entities import ViewType
    from mlflow.exceptions import MlflowException

    left = dict.fromkeys(run_ids)
    while left:
        try:
            first = client.get_run(left.popitem()[0])
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
                raise
            continue
        yield first
        if some := list(left)[-_RUNS_IN_REQUEST:]:
            condition = f"attributes.run_id IN ({', '.join(map(repr, some))})"
            for run in client.search_runs([first.info.experiment_id], condition, ViewType.ALL):
                del left[run.info.run_id]
                yield run


def _test_metrics(run: "Run") -> dict[str, float]:
    """MLflow forgets their order, in which the main one is first."""
    metrics = {name.removeprefix("test_"): one for name, one in run.data.metrics.items() if name.startswith("test_")}
    known = [name for name in _metric_names(run.data.params.get("task", "")) if name in metrics]
    return finite_figures({name: metrics[name] for name in (*known, *sorted(metrics))})


@cache
def _metric_names(task: str) -> Sequence[str]:
    """A user's own code is not imported for a list."""
    return tuple(resolve_name(TASKS[task]).metric_names) if task in TASKS else ()
