"""Results as text for a person, with the next command to type."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kfvision import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from kfvision.gc.collect import Collected
    from kfvision.media import Medium

_LISTED_CLASSES, _LONGEST_CLASS = 20, 50
_LISTED_METRICS = 6


def closing(result: dict[str, Any], next_commands: list[str], classes: Sequence[str] = ()) -> str:
    """`classes` are the model's, where the result has no dataset."""
    count = len(result["dataset"]["classes"] if "dataset" in result else classes)
    return _as_text(_rows(result, count), next_commands)


def understood(result: dict[str, Any], next_commands: list[str]) -> str:
    """The closing text of `prepare`, which says more of the data than those of later steps do."""
    from kfvision.reports.account import describe_dataset

    dataset = result["dataset"]
    topics = [*describe_dataset(dataset), ("Classes", _class_counts(dataset))]
    rows = [("" if at else title, line) for title, lines in topics for at, line in enumerate(lines)]
    rows += [("Dataset", f"{dataset['id']}; {_work(dataset)}"), *_skipped(result), ("Preview", result["preview"])]
    return _as_text(rows, next_commands)


def class_table(per_class: dict[str, dict[str, float]]) -> str:
    names = list(per_class)[:_LISTED_CLASSES]
    width = max(map(len, ["class", *names]))
    lines = [f"{'class':<{width}}" + "".join(f"{column:>11}" for column in next(iter(per_class.values()), {}))]
    for name in names:
        cells = (f"{value:>11}" if isinstance(value, int) else f"{value:>11.3f}" for value in per_class[name].values())
        lines.append(f"{name:<{width}}" + "".join(cells))
    if len(per_class) > len(names):
        lines.append(f"and {len(per_class) - len(names)} more; --json lists them")
    return "\n".join(lines)


def freed_space(result: "Collected", workspace: str, dry_run: bool) -> str:
    freed = sum(result.freed.values())
    lines = [f"delete  {path}" for path in result.paths] if dry_run else []
    lines += [f"{kind:<13}{size(count):>10}" for kind, count in result.freed.items()]
    lines += [f"{'Would free' if dry_run else 'Freed'} {size(freed)}.", *result.doubts]
    if result.unregistered:
        lines.append("\nThese finished trainings are not registered, so each holds the only copy of its model:")
    for one in result.unregistered:
        command = shlex.join(["kfvision", "gc", "--workspace", workspace, "--training", one.id])
        lines.append(f"  {one.name}, {size(one.bytes)}. To free it: {command}")
    return "\n".join(lines)


def size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} bytes"


def run_command(recipe: str, data: str | None, workspace: str, name: str, overrides: list[str]) -> str:
    """The `run` that goes on with the same data and training."""
    words = ["kfvision", "run", recipe, *(["--data", data] if data else []), *_workspace_option(workspace)]
    words += ["--name", name] if name else []
    return shlex.join(words + [word for override in overrides for word in ("-o", override)])


def commands_for_version(result: dict[str, Any], workspace: str, medium: "Medium") -> list[str]:
    from kfvision.media import VIDEOS
    from kfvision.registry.client import server_uri

    model, option = result["model"], _workspace_option(workspace)
    uri = f"models:/{model['name']}" + ("@champion" if result["gate"]["promoted"] else f"/{model['version']}")
    predict = ["predict", uri, *option, "clip.mp4" if medium is VIDEOS else "photo.jpg"]
    commands = [predict, *([] if server_uri() else [["ui", *option]]), ["serve", uri, *option]]
    return [shlex.join(["kfvision", *words]) for words in commands]


def _as_text(rows: Iterable[tuple[str, str]], next_commands: list[str]) -> str:
    lines = ["", *(f"{label:<10}{text}" for label, text in rows)]
    if next_commands:
        lines += ["", "Next:", *(f"  {line}" for line in (*_activation(), *next_commands))]
    return "\n".join(lines)


def _class_counts(dataset: dict[str, Any]) -> list[str]:
    from kfvision.reports.account import counts_objects, one_line, telling_classes

    names, total = telling_classes(dataset, _LISTED_CLASSES), len(dataset["classes"])
    if not names:
        return []
    table = [[f"{total:,}" + ", by objects" * counts_objects(dataset), *dataset["splits"]]]
    for name in names:
        table.append(
            [one_line(name, _LONGEST_CLASS), *(f"{count:,}" for count in dataset["class_splits"][name].values())]
        )
    width = max(len(row[0]) for row in table)
    lines = [f"{first:<{width}}" + "".join(f" {cell:>9}" for cell in cells) for first, *cells in table]
    if total > len(names):
        lines.append(f"These are the rarest and the commonest. --json lists the other {total - len(names):,}.")
    return lines


def _work(dataset: dict[str, Any]) -> str:
    return f"decoded {dataset['processed']:,}" if dataset["processed"] else "nothing decoded"


def _skipped(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if (retrain := result.get("retrain")) and retrain["skipped"]:
        yield "Skipped", "{changed:,} samples changed, and retrain.min_changed is {min_changed:,}".format(**retrain)


def _workspace_option(workspace: str) -> list[str]:
    return [] if workspace == DEFAULT_WORKSPACE else ["--workspace", workspace]


def _rows(result: dict[str, Any], class_count: int) -> Iterator[tuple[str, str]]:
    from kfvision.gate.policy import HEADLINES
    from kfvision.training.metrics import describe_wait

    if dataset := result.get("dataset"):
        splits = ", ".join(f"{count:,} {split}" for split, count in dataset["splits"].items())
        bad = f", quarantined {len(dataset['quarantined']):,}" if dataset["quarantined"] else ""
        yield "Dataset", f"{splits}; {_work(dataset)}{bad}"
        if classes := dataset["classes"]:
            yield "Classes", f"{len(classes):,}: {', '.join(classes[:10])}{', ...' * (len(classes) > 10)}"
    yield from _skipped(result)
    if training := result.get("training"):
        speed = f"at {training['samples_per_second']:,.0f} samples/s on {training['workers']} x {training['device']}"
        if budget := training.get("budget"):
            yield "Budget", budget["note"]
        if (probe := training.get("probe")) and not training["reused"]:
            yield "Probe", f"computed the features of {probe['computed']:,} samples; reused {probe['reused']:,}"
        if training["reused"]:
            yield "Training", f"{training['steps']:,} steps reused; nothing trained"
        elif training["steps"]:
            yield "Training", f"{training['steps']:,} steps {speed}"
        if (share := training.get("data_wait_share")) is not None and not training["reused"] and training["steps"]:
            yield "Waiting", describe_wait(share, training["data_wait_cause"])
        selected, last = training["selected"], {"step": training["steps"], "weights": "raw"}
        if selected != last or training["stopped_early"]:
            early = "; stopped early" if training["stopped_early"] else ""
            weights = f"the {selected['weights']} weights of step {selected['step']:,}"
            yield "Selected", (weights if selected["step"] else "the probe, which val preferred") + early
        if "model" not in result:
            if val := dict(training["val_metrics"]):
                samples = val.pop("samples")
                yield "Val", _figures(val, samples, class_count)
            yield "Bundle", training["bundle"]
    if "metrics" in result:
        evaluation = result["evaluation"]
        yield "Test" if dataset else "Scores", _figures(result["metrics"], evaluation["samples"], class_count)
        if met := _met_in_training(evaluation):
            if "unseen" in result:
                yield "Of those", met
                yield "Unseen", _figures(result["unseen"]["metrics"], result["unseen"]["samples"], class_count)
            else:
                yield "Left out", met
        for key, origin in evaluation.items():
            if key.endswith("_from"):  # of the task's extra input, such as keypoints' boxes
                yield key.removesuffix("_from").capitalize(), f"from {origin}"
        if unreadable := result["evaluation"]["unreadable"]:
            yield "Left out", f"{len(unreadable):,} unreadable, such as {unreadable[0]['path']}"
    if model := result.get("model"):
        yield "Gate", f"{HEADLINES[result['gate']['outcome']]} {result['gate']['reason']}"
        yield from (("Warning", warning) for warning in result.get("warnings", ()))
        if overrule := result["gate"]["overrule"]:
            yield "Overrule", overrule
        if decision := result.get("decision"):
            yield "Threshold", decision["note"]
        state = "already there; nothing registered" if model["reused"] else "registered"
        yield "Model", f"{model['name']} version {model['version']} {state}"
        if deployment := result.get("deployment"):
            yield "Endpoint", "version {version} answers at {url}".format(**deployment)
        yield "Report", result["report"]
        yield from _actions(result.get("actions", ()))


def _actions(actions: Iterable[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for number, action in enumerate(actions, 1):
        text = "See the line Threshold above." if action["kind"] == "no_threshold" else action["text"]
        yield "To do" if number == 1 else "", f"{number}. {action['title']} {text}"
        if action["command"]:
            yield "", f"   {action['command']}"


def _figures(metrics: dict[str, float], samples: int, class_count: int) -> str:
    from kfvision.tasks.protocol import is_telling

    shown = [f"{name} {value:.4f}" for name, value in metrics.items() if is_telling(name, class_count)]
    return f"{', '.join(shown[:_LISTED_METRICS]) or 'no figures'} on {samples:,} samples"


def _met_in_training(evaluation: dict[str, Any]) -> str:
    kinds = {
        "trained_on": "that the model trained on, or copies of such",
        "unconfirmed": "that look like training pictures which are not in this workspace",
    }
    return "; ".join(f"{evaluation[key]:,} {words}" for key, words in kinds.items() if evaluation[key])


def _activation() -> list[str]:
    """After `make run`, kfvision is not on the PATH."""
    scripts = Path(sys.executable).parent
    found = shutil.which("kfvision")
    if (found and Path(found).parent == scripts) or not (scripts / "activate").exists():
        return []
    return [shlex.join(["source", str(scripts / "activate")])]


def imported(result: dict[str, Any], workspace: str) -> str:
    facts, model = result["imported"], result["model"]
    start = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in facts["start_with"].items()
    ]
    commerce = {True: "", False: ". It bars commercial use.", None: ". Check whether it allows your use."}
    rows = {
        "Imported": facts["original"] + ("" if model else "'s 2D weights, which can only start a training"),
        "Licence": facts["licence"] + commerce[facts["allows_commerce"]],
        "Train": shlex.join(word for override in start for word in ("-o", override)),
    }
    if model:
        reference = "models:/{name}/{version}".format(**model)
        rows["Model"] = reference + (", which was there already" if model["reused"] else "")
        rows["Bundle"] = result["bundle"]
        rows["Promote"] = shlex.join(["kfvision", "promote", reference, "--workspace", workspace])
    return "\n".join(f"{title:<10}{text}" for title, text in rows.items())
