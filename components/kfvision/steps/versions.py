"""Lists the registered versions, and compares two models. Neither changes the registry."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, printable
from kfvision.gate.evidence import Tested, tests_of
from kfvision.gate.policy import check_floors_are_metrics
from kfvision.gate.side_by_side import data_changes, on_shared_samples, recipe_changes
from kfvision.inference.bundle import Bundle
from kfvision.inference.evaluation import score_folder
from kfvision.inference.leakage import dataset_of
from kfvision.inference.scoring import read_scores, score_test_split
from kfvision.recipe.settings import Overrides, Setting, check_settings, override_settings, stored_settings
from kfvision.registry.client import connect, has_registry
from kfvision.registry.listing import list_versions
from kfvision.registry.versions import open_model, parse_reference, pinned, workspace_with_registry
from kfvision.steps import StepResult
from kfvision.storage import open_store
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace

_GATE_KEYS = "gate.metric", "gate.confidence", "gate.min_samples"
_NAMED = 20


class _Side(NamedTuple):
    model: str  # with an alias resolved
    bundle: Bundle
    dataset: Dataset | None  # its own, if that is at hand


def models(name: str, workspace_uri: str) -> StepResult:
    """With an empty name, the versions of all models that kfvision has registered."""
    name, workspace = name.removeprefix("models:/"), Workspace(open_store(workspace_uri))
    if set(name) & set("/@'"):
        raise InputError(f"'{name}' is no model's name. Give the name alone, without a version or an alias.")
    if not name and not has_registry(workspace):
        return StepResult("", {"models": []})
    with connect(workspace_with_registry(f"models:/{name}", workspace_uri)) as client:
        versions = list_versions(client, name)
        if name and not versions:
            names = list(dict.fromkeys(one["name"] for one in list_versions(client)))
            others = f"Its models are: {', '.join(names[:_NAMED])}." if names else "It has registered none there."
            raise InputError(f"kfvision has registered no version of '{name}' in this registry. {others}")
    return StepResult("", {"models": versions})


def compare(
    first: str, second: str, workspace_uri: str, data: str | None = None, overrides: Overrides = ()
) -> StepResult:
    """On all labelled files in `data`, or else on the test split of the later model's dataset."""
    if data == "":
        raise InputError("--data is empty. Name the folder of labelled files, or leave the option out.")
    gate_settings, reading = _split(overrides, data is not None)
    first, second = (pinned(model, workspace_uri) for model in (first, second))
    with open_model(first, workspace_uri) as earlier, open_model(second, workspace_uri) as later:
        workspace = open_store(workspace_uri)
        sides = [_Side(model, one, dataset_of(one, workspace)) for model, one in ((first, earlier), (second, later))]
        facts = [{"model": printable(one.model), **_origin(one.bundle), "scores": None} for one in sides]
        comparison = {"first": facts[0], "second": facts[1], "data": None, "changes": None, "samples": 0}
        tasks = earlier.recipe["task"], later.recipe["task"]
        if tasks[0] != tasks[1]:
            comparison |= _not_compared("The first model's task is '{}', and the second's is '{}'.".format(*tasks))
        elif earlier.classes and set(earlier.classes).isdisjoint(later.classes):
            comparison |= _not_compared("They have no class in common. Classes are matched by name.")
        else:
            task = _with_settings(later, gate_settings)
            comparison["changes"] = data_changes(earlier, later, [one.dataset for one in sides])
            if data is None:
                comparison |= _on_a_test_split(task, sides, facts)
            else:
                comparison |= _on_a_folder(task, [earlier, later], data, reading, workspace_uri)
        return StepResult("", {"comparison": comparison, "recipe_changes": recipe_changes(earlier, later)})


def _on_a_test_split(task: Task, sides: Sequence[_Side], facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Adds to each side's `facts` where its scores are."""
    dataset = next((one.dataset for one in _latest_first(sides) if one.dataset), None)
    if dataset is None:
        return _not_compared(
            "This workspace has the dataset of neither model. Give the --workspace of their runs, or labelled files "
            "with --data."
        )
    stores = [score_test_split(one.bundle, dataset, f"Scoring {printable(one.model)}") for one in sides]
    for one, store in zip(facts, stores, strict=True):
        one["scores"] = printable(store.uri_of("scores.parquet"))
    bundles, scores = [one.bundle for one in sides], list(map(read_scores, stores))
    measured = on_shared_samples(task, bundles, scores, tests_of(task, dataset))
    return measured | {"data": f"the test split of dataset {dataset.id}"}


def _on_a_folder(
    task: Task, bundles: Sequence[Bundle], data: str, overrides: Overrides, workspace_uri: str
) -> dict[str, Any]:
    (first, _), (second, found) = (
        score_folder(one, data, overrides, None, workspace_uri, bundles[1]) for one in bundles
    )
    files = {printable(file.entry.key): file for file in found.files}
    tests: dict[bytes, Tested] = {}
    for key, path in zip(second.table["key"].to_pylist(), second.table["path"].to_pylist(), strict=True):
        copy = tests.get(key, Tested((), files[path].group or key))  # copies of a file may differ in their labels
        tests[key] = copy._replace(classes=[*copy.classes, *task.classes_in(files[path].label)])
    return on_shared_samples(task, bundles, [first, second], tests) | {"data": printable(open_store(data).uri)}


def _latest_first(sides: Sequence[_Side]) -> list[_Side]:
    """The later dataset has the later labels. Of two models with no order, the larger test split tells more."""
    versions = [parse_reference(one.model) for one in sides if one.model.startswith("models:")]
    if len(versions) == 2 and versions[0][0] == versions[1][0]:
        return sorted(sides, key=lambda one: -int(str(parse_reference(one.model)[2])))
    first, second = sides
    return sorted([second, first], key=lambda one: -one.dataset.split_sizes["test"] if one.dataset else 0)


def _origin(bundle: Bundle) -> dict[str, Any]:
    lineage = bundle.lineage
    return {
        "training": lineage.get("training_id"),
        "dataset": lineage.get("dataset_id"),
        "imported": "imported" in lineage,
    }


def _not_compared(reason: str) -> dict[str, Any]:
    return {"outcome": "not_compared", "reason": reason}


def _split(overrides: Overrides, has_data: bool) -> tuple[list[Setting], Overrides]:
    """The settings of the comparison, and the overrides that say how to read the data."""
    settings = override_settings(overrides)
    ours = [one for one in settings if ".".join(one.path) in _GATE_KEYS]
    for one in settings:
        if one not in ours and not (has_data and one.path[0] == "data"):
            raise InputError(
                f"{one.origin}: a comparison takes only {', '.join(_GATE_KEYS)}, and with --data the keys that say how "
                "to read it. Leave it out."
            )
    if isinstance(overrides, Mapping):
        return ours, {key: value for key, value in overrides.items() if not str(key).startswith("gate")}
    return ours, [text for text in overrides if not text.lstrip().startswith("gate")]


def _with_settings(bundle: Bundle, settings: Sequence[Setting]) -> Task:
    if not settings:
        return bundle.task
    task = type(bundle.task)(check_settings([*stored_settings(bundle.recipe), *settings], bundle.task.recipe_type))
    check_floors_are_metrics(task)
    return task
