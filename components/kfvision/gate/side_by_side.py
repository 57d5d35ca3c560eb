"""What differs between any two models: their settings, their data, and their figures on the same samples.

It takes the gate's measurements, with the first model in the champion's place, and decides nothing.
"""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.source.splits import SPLITS
from kfvision.errors import InputError, printable
from kfvision.gate.evidence import Comparison, Tested, changes_between, changes_since, compare, rows_of
from kfvision.gate.policy import samples_needed
from kfvision.inference.bundle import Bundle
from kfvision.inference.leakage import read_samples
from kfvision.inference.scoring import Scores, figures_of
from kfvision.recipe.schema import Recipe
from kfvision.tasks.protocol import Task

_LONGEST_SETTING = 100


def recipe_changes(first: Bundle, second: Bundle) -> dict[str, dict[str, Any]]:
    """By dotted key, of the keys that shape a model. Two more stand for what a recipe only names."""
    before, after = _settings(first), _settings(second)
    # A key that only one of two tasks has is no setting that anyone changed.
    keys = [key for key in after if key in before or first.recipe["task"] == second.recipe["task"]]
    changes = {key: (before.get(key), after[key]) for key in keys if before.get(key) != after[key]}
    starts = [bundle.lineage.get("starting_weights") or {} for bundle in (first, second)]
    if starts[0].get("sha256") != starts[1].get("sha256"):
        old, new = (f"{printable(one['source'])} ({one['sha256'][:8]})" if one else None for one in starts)
        changes["starting_weights"] = old, new
    if (codes := (first.lineage.get("code_sha256"), second.lineage.get("code_sha256")))[0] != codes[1]:
        changes["code_sha256"] = codes
    return {key: {"first": old, "second": new} for key, (old, new) in changes.items()}


def describe_setting(value: Any) -> str:
    """On one line, as an override would give it. A long one is cut."""
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, ensure_ascii=False)
    return (
        text if len(text) <= _LONGEST_SETTING else f"{text[: _LONGEST_SETTING // 2]}…{text[-_LONGEST_SETTING // 2 :]}"
    )


def data_changes(first: Bundle, second: Bundle, datasets: Sequence[Dataset | None]) -> dict[str, Any] | None:
    """From the first's dataset to the second's, which `datasets` are where they are at hand. None: unknown."""
    if any("dataset_id" not in bundle.lineage for bundle in (first, second)):
        return None
    found = changes_since(first, datasets[1]) if datasets[1] else None
    if found is None:
        earlier, later = read_samples(first, datasets[0]), read_samples(second, datasets[1])
        if earlier is None or later is None:
            return None
        found = changes_between(earlier, later)
    classes = {
        name: {"first": {key: one.before[key] for key in SPLITS}, "second": {key: one.now[key] for key in SPLITS}}
        for name, one in found.classes.items()
        if one.before != one.now
    }
    return found.counts._asdict() | {"classes": classes}


def on_shared_samples(
    task: Task, models: Sequence[Bundle], scores: Sequence[Scores], tests: Mapping[bytes, Tested]
) -> dict[str, Any]:
    """The gate's `comparison`, with all `metrics`, an `outcome` and its `reason`. `task` has the gate's keys."""
    known = [set(bundle.classes) for bundle in models]
    keys = [set(one.unseen["key"].to_pylist()) for one in scores]
    unseen = keys[0] & keys[1]
    # The gate counts a lost class against the challenger. Here neither model is asked what it cannot know.
    lost, new = known[0] - known[1], known[1] - known[0]
    fair = {key for key in unseen if lost.isdisjoint(tests[key].classes)}
    shared = {key for key in fair if new.isdisjoint(tests[key].classes)}
    comparison = compare(
        task, rows_of(scores[1].table, fair), rows_of(scores[0].table, fair), (known[1], known[0]), tests
    )
    first, second = (figures_of(task, rows_of(one.table, shared))["metrics"] for one in scores)
    trained_on = tests.keys() & (scores[0].leaked.trained_on | scores[1].leaked.trained_on)
    unconfirmed = (scores[0].leaked.unconfirmed | scores[1].leaked.unconfirmed) - trained_on
    if comparison.paired:
        outcome, reason = _judged(task, comparison)
    elif unseen:
        outcome, reason = "not_compared", "Each sample that is new to both has a class that one of them does not know."
    else:
        outcome = "not_compared"
        reason = "No sample is new to both: one of them has trained on each. Give other labelled files with --data."
    return comparison.to_json() | {
        "outcome": outcome,
        "reason": reason,
        "metrics": {name: {"champion": first[name], "challenger": second[name]} for name in second if name in first},
        "class_metric": task.class_metric or task.main_metric,
        "trained_on": len(trained_on),
        "unconfirmed": len(unconfirmed),
        "of_other_classes": len(unseen - shared),
    }


def _judged(task: Task, comparison: Comparison) -> tuple[str, str]:
    assert comparison.paired
    second, first, gain = comparison.paired
    if not math.isfinite(gain.value):
        return "not_compared", f"These samples give no {comparison.metric}. Choose another with -o gate.metric=NAME."
    groups = f" in {comparison.groups:,} groups" if comparison.groups < comparison.samples else ""
    scores = (
        f"{comparison.metric} is {first.value:.4f} for the first and {second.value:.4f} for the second, "
        f"on the same {comparison.samples:,} samples{groups}."
    )
    sure, least = f"{100 * comparison.confidence:g}% confidence", task.recipe.gate.min_samples
    if comparison.groups < least or math.isinf(gain.low):
        return "undecided", f"{scores} They are too few to decide on. Give more labelled files with --data."
    if gain.low > 0:
        return "better", f"{scores} The second is better by at least {gain.low:.4f}, with {sure}."
    if gain.high < 0:
        return "worse", f"{scores} The second is worse by at least {-gain.high:.4f}, with {sure}."
    if gain.value == 0:
        return "undecided", f"{scores} Neither is better."
    needed = samples_needed(comparison.samples, gain.value, gain.low if gain.value > 0 else gain.high)
    return "undecided", f"{scores} That may be chance: to tell with {sure} takes about {needed:,} samples or more."


def _settings(bundle: Bundle) -> dict[str, Any]:
    """A recipe from an earlier release gets the defaults of the keys that it lacks."""
    recipe, left_out = bundle.recipe, Recipe.keys_not_in_id()
    with suppress(InputError):  # the user's own task may be gone
        recipe, left_out = bundle.task.recipe.model_dump(mode="json"), bundle.task.recipe.keys_not_in_id()
    left_out["data"] = {}  # those keys shape the dataset
    settings: dict[str, Any] = {}
    for name, section in recipe.items():
        if (hidden := left_out.get(name, {})) is True:
            continue
        if isinstance(section, Mapping):
            settings |= {f"{name}.{key}": value for key, value in section.items() if hidden.get(key) is not True}
        else:
            settings[name] = section
    return settings
