"""The gate's rules. Each takes evidence, and gives a decision with its reason."""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import NormalDist
from typing import Literal, NamedTuple

from kfvision.errors import InputError, option
from kfvision.gate.bootstrap import gate_metric
from kfvision.gate.evidence import FEWEST_OF_A_CLASS, Comparison, DataChanges, Evidence
from kfvision.recipe.schema import GateSection
from kfvision.tasks.protocol import Task

Outcome = Literal["promoted", "rejected", "held"]
HEADLINES = {"promoted": "Promoted.", "rejected": "Not promoted.", "held": "Held for a person."}

_SAMPLES_TO_JUDGE_A_CLASS = 10
_MOST = 0.5
_WELL_FOUND = 0.75
_LEAST_PERCENTAGE = 5  # a floor just above 1 is a way to reject every model
_ROUNDING = 1e-9


class Decision(NamedTuple):
    outcome: Outcome
    reason: str


def against_baseline(baseline: Comparison | None) -> Decision:
    """Of a model that meets no champion. `baseline` is None for a task that has none."""
    if baseline is None:
        return Decision("promoted", "There was no champion.")
    if baseline.paired is None:
        return Decision("held", "It has trained on every test sample, so nothing shows that it works. Add others.")
    ours, theirs, gain = baseline.paired
    scores = (
        f"{baseline.metric} is {ours.value:.4f}, against {theirs.value:.4f} for a guess that never looks at the data, "
        f"on {_sample_count(baseline)}."
    )
    if gain.low > 0:
        return Decision("promoted", f"There was no champion. {scores}")
    if not gain.value > _ROUNDING:
        return Decision("held", f"{scores} That is no better. Train longer, or add data.")
    return Decision("held", f"{scores} That may be chance. Train longer, or add test samples.")


def against_champion(gate: GateSection, comparison: Comparison, changes: DataChanges | None, champion: int) -> Decision:
    """`changes` are those since the champion's dataset, or None if its labels are not to be had."""
    if changes is None:
        return Decision(
            "held",
            f"The champion's labels cannot be compared: neither version {champion} nor this workspace has them.",
        )
    doubt = (
        _relabelled(gate, changes)
        or _lost_data(comparison, changes, "the champion")
        or _not_compared(changes)
        or _too_few(gate, comparison)
    )
    if doubt:
        return Decision("held", doubt)
    outcome, why = _by_class(gate, comparison) or _by_metric(gate, comparison)
    vanished = _vanished_class(gate, comparison)
    if outcome == "promoted" and vanished:
        outcome, why = "held", vanished
    return Decision(outcome, f"{_scores(comparison, 'the champion', f' (version {champion})')} {why}")


def is_better(comparison: Comparison) -> bool:
    return comparison.paired is not None and comparison.paired.gain.low > 0


def doubt_against_anchor(
    gate: GateSection, comparison: Comparison, changes: DataChanges | None, anchor: int
) -> str | None:
    """Why a model that is not worse than the champion must wait, given its comparison with the anchor."""
    why = (changes and _lost_data(comparison, changes, f"version {anchor}")) or _too_few(gate, comparison)
    if not why:
        decision = _by_class(gate, comparison) or _by_margin(gate, comparison)
        if decision.outcome == "promoted":
            return None
        why = f"{_scores(comparison, f'version {anchor}')} {decision.reason}"
    return f"Small losses add up, so it must also match version {anchor}, the last that was better or chosen. {why}"


def broken_limits(gate: GateSection, evidence: Evidence) -> Iterator[str]:
    """A model must keep to these by itself, whatever the champion is."""
    for name, floor in gate.floors.items():
        if name in evidence.metrics and evidence.metrics[name] < floor:
            yield f"{name} is {evidence.metrics[name]:.4f}, and gate.floors asks for {floor:g}."
    if gate.max_size_mb and (size := evidence.size_mib()) > gate.max_size_mb:
        yield f"Its weights take {size:.3g} MiB, and gate.max_size_mb is {gate.max_size_mb:g}."
    if gate.max_latency_ms and (latency := evidence.latency_ms()) > gate.max_latency_ms:
        yield f"It takes {latency:.3g} ms for one file, and gate.max_latency_ms is {gate.max_latency_ms:g}."


def check_floors_are_metrics(task: Task) -> None:
    named = [("gate.metric", gate_metric(task)[0]), *(("gate.floors", name) for name in task.recipe.gate.floors)]
    for key, name in named:
        if name not in task.metric_names:
            raise InputError(f"{key} names '{name}', but the metrics are: {', '.join(task.metric_names)}.")
    gate, is_built_in = task.recipe.gate, task.recipe.task not in task.recipe.import_paths()
    floors = {f"gate.floors.{name}": floor for name, floor in gate.floors.items()}
    if errors := [name for name in gate.floors if name in task.lower_is_better]:
        raise InputError(
            f"gate.floors names '{errors[0]}', an error, so the better models would be rejected. Remove it."
        )
    for key, floor in (floors | {"gate.new_class_floor": gate.new_class_floor}).items():
        if is_built_in and floor >= _LEAST_PERCENTAGE:
            raise InputError(
                f"{key} is {floor:g}, but scores run from 0 to 1. Give {option(key, format(floor / 100, 'g'))}"
            )


def _relabelled(gate: GateSection, changes: DataChanges) -> str | None:
    counts = changes.counts
    if counts.relabelled_tests > gate.max_relabelled * counts.shared_tests + _ROUNDING:
        return (
            f"{counts.relabelled_tests:,} of {counts.shared_tests:,} test samples have another label than in the "
            f"champion's dataset (gate.max_relabelled is {gate.max_relabelled:g}). Check the labels."
        )
    for name, one in changes.classes.items():  # two small classes among many may be swapped within that share
        is_mostly_other = one.relabelled > max(_MOST, gate.max_relabelled) * one.shared
        if is_mostly_other and one.before.total() >= FEWEST_OF_A_CLASS:
            return (
                f"{one.relabelled:,} of {one.shared:,} samples that were '{name}' in the champion's dataset have "
                "another label now. Check the labels."
            )
    return None


def _lost_data(comparison: Comparison, changes: DataChanges, rival: str) -> str | None:
    remedy = "Check that the data is whole, and what was quarantined."
    if comparison.lost_classes:
        return f"It lacks classes that {rival} knows: {_names(comparison.lost_classes)}. {remedy}"
    for name, one in changes.classes.items():
        sizes = [("samples", one.before.total(), one.now.total())]
        sizes.append(("training samples", one.before["train"], one.now["train"]))
        if one.now["test"] < FEWEST_OF_A_CLASS <= one.before["test"]:
            sizes.append(("test samples", one.before["test"], one.now["test"]))
        for what, before, now in sizes:
            if now < _MOST * before:
                return f"'{name}' has lost most of its {what}: {now:,} are left of the {before:,} of {rival}. {remedy}"
    return None


def _not_compared(changes: DataChanges) -> str | None:
    strangers = [
        name
        for name, one in changes.classes.items()
        if one.shared < min(one.gone, FEWEST_OF_A_CLASS) and one.before.total() >= FEWEST_OF_A_CLASS
    ]
    if not changes.had_data or (changes.shared and not strangers):
        return None
    which = f" of {_names(strangers)}" if strangers else ""
    return f"Too few of the champion's samples{which} are found in this data to compare the labels. Check them."


def _too_few(gate: GateSection, comparison: Comparison) -> str | None:
    if comparison.paired is None or comparison.groups < gate.min_samples:
        groups, remedy = "", "Add test samples."
        if comparison.groups < comparison.samples:
            groups = f", in {comparison.groups} groups that each count as one"
        if comparison.unconfirmed:
            remedy = (
                f"{comparison.unconfirmed:,} more look like training pictures that are not in this workspace. "
                "Run in the workspace that has them."
            )
        return (
            f"There are too few test samples to decide: {comparison.samples} that neither model trained on, of classes "
            f"that both know{groups} (gate.min_samples is {gate.min_samples}). {remedy}"
        )
    if not math.isfinite(comparison.paired.gain.value):
        return f"These test samples give no {comparison.metric}. Choose another gate.metric."
    return None


def _by_class(gate: GateSection, comparison: Comparison) -> Decision | None:
    for name, figures in comparison.classes.items():
        if not _falls_too_far(gate, figures):
            continue
        fall = f"'{name}' falls from {figures['champion']:.3f} to {figures['challenger']:.3f}"
        if gate.max_class_drop is not None and figures["samples"] >= _SAMPLES_TO_JUDGE_A_CLASS:
            return Decision("rejected", f"{fall}, and gate.max_class_drop is {gate.max_class_drop:g}.")
        if _has_collapsed(figures, 1 - (1 - gate.confidence) / len(comparison.classes)):
            return Decision("rejected", f"{fall} on its {figures['samples']:,} test samples: that class has collapsed.")
    for name, value in comparison.new_classes.items():
        if value is None:
            return Decision(
                "held", f"The new class '{name}' has under {FEWEST_OF_A_CLASS} test samples. Add some, or remove it."
            )
        if value < gate.new_class_floor:
            floor = f"gate.new_class_floor is {gate.new_class_floor:g}"
            return Decision("rejected", f"The new class '{name}' scores {value:.3f}, and {floor}.")
    return None


def _falls_too_far(gate: GateSection, figures: Mapping[str, float]) -> bool:
    return figures["champion"] - figures["challenger"] > (gate.max_class_drop or 0) + _ROUNDING


def _has_collapsed(figures: Mapping[str, float], confidence: float) -> bool:
    """It lost most of its figure, and by a test of two shares, that is no chance."""
    ours, theirs = figures["challenger"], figures["champion"]
    if not 0 <= ours < _MOST * theirs <= _MOST:
        return False
    mean = (ours + theirs) / 2
    return (theirs - ours) * math.sqrt(figures["groups"] / (2 * mean * (1 - mean))) > NormalDist().inv_cdf(confidence)


def _vanished_class(gate: GateSection, comparison: Comparison) -> str | None:
    """Among many classes this may be chance, so it is for a person."""
    for name, figures in comparison.classes.items():
        has_vanished = figures["challenger"] == 0 and figures["champion"] >= _WELL_FOUND
        if has_vanished and figures["samples"] >= FEWEST_OF_A_CLASS and _falls_too_far(gate, figures):
            return f"But '{name}' falls from {figures['champion']:.3f} to 0, on only {figures['samples']} test samples."
    return None


def _by_metric(gate: GateSection, comparison: Comparison) -> Decision:
    if comparison.new_classes or gate.policy == "not_worse":
        decision = _by_margin(gate, comparison)
        return decision if decision.outcome == "promoted" else _worth_its_new_classes(gate, comparison) or decision
    assert comparison.paired
    gain, sure = comparison.paired.gain, f"{100 * gate.confidence:g}% confidence"
    if gain.low > 0:
        return Decision("promoted", f"The gain is at least {gain.low:.4f}, with {sure}.")
    if not gain.value > _ROUNDING:
        return Decision("rejected", "That is no better.")
    too_few = f"They are too few to tell that gain from chance with {sure}"
    if math.isinf(gain.low):
        return Decision("rejected", f"{too_few}.")
    needed = samples_needed(comparison.samples, gain.value, gain.low)
    return Decision("rejected", f"{too_few}, which takes about {needed:,} or more.")


def samples_needed(samples: int, gain: float, low: float) -> int:
    """For that lower bound to pass 0, if the gain stays. The interval shrinks with the root of the samples."""
    return max(samples + 1, math.ceil(samples * (1 - low / gain) ** 2))


def _worth_its_new_classes(gate: GateSection, comparison: Comparison) -> Decision | None:
    """Any model takes some old samples for a new class, which is a mistake that the champion cannot make."""
    gain = comparison.new_class_gain
    if gain is None or not (gain.overall.low > 0 and gain.among_old >= -gate.margin - _ROUNDING):
        return None
    return Decision(
        "promoted",
        f"It adds {_names(comparison.new_classes)}, and is within gate.margin but for the samples that it takes for "
        f"a new class. On all test samples the gain is at least {gain.overall.low:.4f}, with "
        f"{100 * gate.confidence:g}% confidence.",
    )


def _by_margin(gate: GateSection, comparison: Comparison) -> Decision:
    assert comparison.paired
    if comparison.paired.gain.value < -gate.margin - _ROUNDING:
        return Decision("rejected", f"That is worse by more than gate.margin, {gate.margin:g}.")
    new = f", and it adds {_names(comparison.new_classes)}" if comparison.new_classes else ""
    return Decision("promoted", f"That is within gate.margin, {gate.margin:g}{new}.")


def _scores(comparison: Comparison, rival: str, version: str = "") -> str:
    assert comparison.paired
    ours, theirs, _ = comparison.paired
    return (
        f"{comparison.metric} is {ours.value:.4f} against {rival}'s {theirs.value:.4f}{version}, "
        f"on the same {_sample_count(comparison)}."
    )


def _sample_count(comparison: Comparison) -> str:
    groups = f" in {comparison.groups:,} groups" if comparison.groups < comparison.samples else ""
    return f"{comparison.samples:,} test samples{groups}"


def _names(classes: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in list(classes)[:5])
