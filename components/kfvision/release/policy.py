"""From the evidence to a decision."""

import math
from typing import Literal, NamedTuple

from kfvision.datasets.changes import Changes
from kfvision.recipe.release_keys import GateSection
from kfvision.release.bootstrap import Interval
from kfvision.release.comparison import FEWEST_OF_A_NEW_CLASS, Comparison

Outcome = Literal["promoted", "rejected", "held"]
HEADLINES = {"promoted": "Promoted.", "rejected": "Not promoted.", "held": "Held for a person."}

_SAMPLES_TO_JUDGE_A_CLASS = 10
_ROUNDING = 1e-9


class Decision(NamedTuple):
    outcome: Outcome
    reason: str


def judge(gate: GateSection, comparison: Comparison, changes: Changes | None, champion: int) -> Decision:
    """`changes` are those since the champion's dataset, if that is at hand."""
    if changes and changes.relabelled_tests > gate.max_relabelled * changes.shared_tests + _ROUNDING:
        return Decision(
            "held",
            f"{changes.relabelled_tests:,} of {changes.shared_tests:,} test samples have another label than in the "
            f"champion's dataset (gate.max_relabelled is {gate.max_relabelled:g}). Check the labels.",
        )
    if lost := comparison.lost_classes:
        names = ", ".join(f"'{name}'" for name in lost[:5])
        return Decision("held", f"It lacks classes that the champion knows: {names}. Check that the data is whole.")
    if comparison.paired is None or comparison.samples < gate.min_samples:
        return Decision(
            "held",
            f"There are too few test samples to decide: {comparison.samples} that neither model trained on, of classes "
            f"that both know (gate.min_samples is {gate.min_samples}). Add test samples.",
        )
    ours, theirs, gain = comparison.paired
    outcome, why = _by_class(gate, comparison) or _by_main_metric(gate, comparison, gain)
    scores = (
        f"{comparison.metric} is {ours.value:.4f} against the champion's {theirs.value:.4f} (version {champion}), "
        f"on the same {comparison.samples:,} test samples."
    )
    unchecked = "" if changes else " The champion's dataset is not in this workspace, so labels were not compared."
    return Decision(outcome, f"{scores} {why}{unchecked}")


def _by_class(gate: GateSection, comparison: Comparison) -> Decision | None:
    for name, figures in comparison.classes.items():
        if gate.max_class_drop is None or figures["samples"] < _SAMPLES_TO_JUDGE_A_CLASS:
            continue
        if figures["champion"] - figures["challenger"] > gate.max_class_drop + _ROUNDING:
            fall = f"from {figures['champion']:.3f} to {figures['challenger']:.3f}"
            return Decision("rejected", f"'{name}' falls {fall}, and gate.max_class_drop is {gate.max_class_drop:g}.")
    for name, value in comparison.new_classes.items():
        if value is None:
            return Decision(
                "held",
                f"The new class '{name}' has under {FEWEST_OF_A_NEW_CLASS} test samples. Add some, or remove it.",
            )
        if value < gate.new_class_floor:
            floor = f"gate.new_class_floor is {gate.new_class_floor:g}"
            return Decision("rejected", f"The new class '{name}' scores {value:.3f}, and {floor}.")
    return None


def _by_main_metric(gate: GateSection, comparison: Comparison, gain: Interval) -> Decision:
    if comparison.new_classes or gate.policy == "not_worse":
        if not gain.value >= -gate.margin - _ROUNDING:
            return Decision("rejected", f"That is worse by more than gate.margin, {gate.margin:g}.")
        new = ", ".join(f"'{name}'" for name in list(comparison.new_classes)[:5])
        return Decision("promoted", f"That is within gate.margin, {gate.margin:g}{new and f', and it adds {new}'}.")
    sure = f"{100 * gate.confidence:g}% confidence"
    if gain.low > 0:
        return Decision("promoted", f"The gain is at least {gain.low:.4f}, with {sure}.")
    if not gain.value > _ROUNDING:
        return Decision("rejected", "That is no better.")
    needed = max(comparison.samples + 1, math.ceil(comparison.samples * (1 - gain.low / gain.value) ** 2))
    return Decision(
        "rejected", f"They are too few to tell that gain from chance with {sure}, which takes about {needed:,} or more."
    )
