"""The commands that list and compare versions."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.options import Json, WorkspaceUri
from kfvision_pipelines.cli.output import show, working

commands = typer.Typer()

_LISTED_METRICS, _LISTED_CLASSES, _LONGEST_CELL = 3, 10, 100
_HEADLINES = {
    "better": "The second is better.",
    "worse": "The second is worse.",
    "undecided": "Undecided.",
    "not_compared": "Not compared on shared samples.",
}


@commands.command()
def models(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="A registered model.", show_default="all")] = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """List the versions, with their metrics and verdicts."""
    with working():
        from kfvision.steps import versions as step

        result = step.models(name, workspace).summary
    tables = ["\n".join(_model_lines(list(some))) for _, some in groupby(result["models"], lambda one: one["name"])]
    nothing = "No model is registered here. Give the --workspace of the runs, or set MLFLOW_TRACKING_URI."
    show(result, "\n\n".join(tables) or nothing, as_json)


@commands.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="MODEL", help="The one to measure from, such as the champion.")],
    second: Annotated[str, typer.Argument(metavar="MODEL", help="A version, an alias, or a bundle's folder.")],
    data: Annotated[
        str | None,
        typer.Option("--data", metavar="URI", help="Labelled files to score on.", show_default="their test split"),
    ] = None,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "-o", "--override", metavar="KEY=VALUE", help="gate.metric, or a key that says how to read --data."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what differs between two models: settings, data, and figures on the same samples."""
    with working():
        from kfvision.steps import versions as step

        result = step.compare(first, second, workspace, data, overrides or []).summary
    comparison = result["comparison"]
    parts = _verdict(comparison), _figures(comparison), _classes(comparison), _settings(result), _data(comparison)
    show(result, "\n\n".join(filter(None, map("\n".join, parts))), as_json)


def _model_lines(versions: Sequence[dict[str, Any]]) -> Iterator[str]:
    from kfvision.reports.account import one_line
    from kfvision.tasks.protocol import is_telling

    names = dict.fromkeys(name for one in reversed(versions) for name in one["metrics"])
    metrics = [name for name in names if is_telling(name, 2)][:_LISTED_METRICS]  # so no top5: the classes may be few
    rows = [["version", "created (UTC)", "state", *metrics, "samples", "threshold", "dataset", "aliases"]]
    for one in versions:
        figures = (f"{one['metrics'][name]:.4f}" if name in one["metrics"] else "" for name in metrics)
        no_threshold = "" if one["precision"] is None else "none"
        rows.append(
            [
                *(str(one["version"]), one["created"][:16].replace("T", " "), one["state"], *figures),
                "" if one["samples"] is None else f"{one['samples']:,}",
                no_threshold if one["threshold"] is None else f"{one['threshold']:.4g}",
                (one["dataset"] or "")[:8],
                ", ".join(one["aliases"]),
            ]
        )
    yield versions[0]["name"]
    yield from _table(rows)
    for one in versions:
        if one["aliases"] or one is versions[-1]:
            warnings = f" Warning: {one['warnings']}" if one["warnings"] else ""
            yield one_line(f"Version {one['version']}: {one['verdict']}{warnings}", 1000)
    if len({one["dataset"] for one in versions if one["metrics"]}) > 1:
        yield "Figures on different datasets cannot be compared. `kfvision compare` scores on the same samples."


def _verdict(comparison: dict[str, Any]) -> Iterator[str]:
    for side in ("first", "second"):
        unknown = "; imported, so what it trained on is unknown" * comparison[side]["imported"]
        yield f"{side.capitalize():<10}{comparison[side]['model']}{unknown}"
    if comparison["data"]:
        yield f"Scored on {comparison['data']}"
    kinds = {
        "trained_on": "that one of them trained on",
        "unconfirmed": "that look like training pictures which are not in this workspace",
        "of_other_classes": "of classes that only one knows",
    }
    if left_out := [f"{comparison[key]:,} {words}" for key, words in kinds.items() if comparison.get(key)]:
        yield f"Left out  {'; '.join(left_out)}"
    yield f"Result    {_HEADLINES[comparison['outcome']]} {comparison['reason']}"


def _figures(comparison: dict[str, Any]) -> list[str]:
    from kfvision.tasks.protocol import is_telling

    classes = len(comparison.get("classes", ()))
    metrics = {name: one for name, one in comparison.get("metrics", {}).items() if is_telling(name, classes)}
    lines = _table([["metric", "first", "second", "change"], *([name, *_pair(one)] for name, one in metrics.items())])
    if len(gain := comparison.get("gain", {})) == 3:
        lines.append(
            f"The gain in {comparison['metric']} is {gain['value']:+.4f}, between {gain['low']:+.4f} and "
            f"{gain['high']:+.4f}. Each bound holds with {100 * comparison['confidence']:g}% confidence."
        )
    return lines if metrics else []


def _classes(comparison: dict[str, Any]) -> Iterator[str]:
    classes = comparison.get("classes", {})
    changes = {name: one["challenger"] - one["champion"] for name, one in classes.items()}
    changed = [name for name in sorted(changes, key=lambda name: -abs(changes[name])) if changes[name]]
    if shown := sorted(changed[:_LISTED_CLASSES], key=changes.__getitem__):
        rows = ([name, *_pair(classes[name]), f"{classes[name]['samples']:,}"] for name in shown)
        yield from _table([[f"{comparison['class_metric']} by class", "first", "second", "change", "samples"], *rows])
    if len(classes) > len(shown):
        more = f"{len(changed) - len(shown):,} more changed less; --json lists them. " * (len(changed) > len(shown))
        yield f"{more}Unchanged classes: {len(classes) - len(changed):,}."
    for key, side in (("lost_classes", "first"), ("new_classes", "second")):
        if names := list(comparison.get(key, ())):
            more = f" and {len(names) - _LISTED_CLASSES:,} more" * (len(names) > _LISTED_CLASSES)
            yield f"Only the {side} knows: {', '.join(map(_cell, names[:_LISTED_CLASSES]))}{more}."


def _settings(result: dict[str, Any]) -> list[str]:
    from kfvision.gate.side_by_side import describe_setting

    rows = [[key, *map(describe_setting, one.values())] for key, one in result["recipe_changes"].items()]
    return _table([["setting", "first", "second"], *rows]) if rows else ["Their settings are the same."]


def _data(comparison: dict[str, Any]) -> Iterator[str]:
    changes, datasets = comparison["changes"], [comparison[side]["dataset"] for side in ("first", "second")]
    if datasets[0] and datasets[0] == datasets[1]:
        yield "They were made from the same dataset."
    elif not changes:
        yield "What differs between their datasets is unknown."
    else:
        yield (
            "The second's dataset has {added:,} samples added, {removed:,} removed, {relabelled:,} relabelled, and "
            "{moved:,} moved to another split.".format(**changes)
        )
        counts = {name: (one["first"]["train"], one["second"]["train"]) for name, one in changes["classes"].items()}
        names = sorted((name for name in counts if len(set(counts[name])) > 1), key=lambda name: -_spread(counts[name]))
        if rows := [[name, *(f"{count:,}" for count in counts[name])] for name in names[:_LISTED_CLASSES]]:
            yield from _table([["in train", "first", "second"], *rows])


def _spread(counts: Sequence[int]) -> int:
    return max(counts) - min(counts)


def _pair(one: dict[str, float]) -> list[str]:
    return [f"{one['champion']:.4f}", f"{one['challenger']:.4f}", f"{one['challenger'] - one['champion']:+.4f}"]


def _cell(text: str) -> str:
    from kfvision.reports.account import one_line

    return one_line(text, _LONGEST_CELL + 1)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row has the headings. A column without a value is left out."""
    columns = [list(map(_cell, column)) for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
