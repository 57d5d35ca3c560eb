"""What people read in MLflow's pages: a run's name, and the verdict in a version's description."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from kfvision.identity import content_id

_OF_THE_GATE = {
    "promoted": "Promoted by the gate.",
    "rejected": "Not promoted: rejected by the gate.",
    "held": "Held for a person by the gate.",
}
_MOST_CHARACTERS, _MOST_OF_OURS = 5000, 1500  # MLflow's column holds the first
# An underscore inside a word is no markup, and the names of metrics and keys are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])")
_SIGNED = re.compile(r"(.*) \(kfvision ([0-9a-f]{6})\)\s*")


def run_name(model: str, training_id: str) -> str:
    """Until the training is a version."""
    return f"{model} training {training_id[:8]}"


def is_our_run_name(text: str, model: str, training_id: str) -> bool:
    """Release 0.1.0 named a run by the training's id alone."""
    is_of_a_version = re.fullmatch(rf"{re.escape(model)} version \d+", text)
    return bool(is_of_a_version) or text in (training_id, run_name(model, training_id))


def verdict_of(tags: Mapping[str, str]) -> str:
    """What was decided about a version, the latest first. It names no alias, since people also move those in MLflow."""
    said = []
    if tags.get("rolled_back"):
        said.append(_act(tags, "rolled_back", "Rolled back"))
    if tags.get("returned_from"):
        said.append(f"Made the champion again when version {tags['returned_from']} was rolled back.")
    # The gate's tags of promotion may be those of a step that was killed before it moved the alias.
    if tags.get("promoted.by", "the gate") != "the gate":
        said.append(_act(tags, "promoted", "Promoted"))
    if outcome := _OF_THE_GATE.get(tags.get("gate.outcome", "")):
        said.append(f"{outcome} {tags.get('gate.reason', '')}".strip())
    else:
        said.append("Imported, so the gate has not judged it." if "imported" in tags else "The gate has not judged it.")
    return " Before that: ".join(said)


def metrics_in(tags: Mapping[str, str]) -> dict[str, float] | None:
    """Those of the test split. None for an older version, and where they were too many for a tag."""
    with suppress(ValueError, TypeError, AttributeError):
        return {name: float(value) for name, value in json.loads(tags.get("metrics", "")).items()}
    return None


def with_verdict(description: str, tags: Mapping[str, str]) -> str:
    """Our line comes first, and ends in its own checksum. So a line that a person has changed is theirs, and stays."""
    theirs = "".join(line for line in description.splitlines(keepends=True) if not _is_ours(line)).lstrip("\r\n")
    parts = [verdict_of(tags)]
    if tags.get("warnings"):
        parts.append(f"Warning: {tags['warnings']}")
    for name, value in list((metrics_in(tags) or {}).items())[:1]:
        parts.append(f"Test: {name} {value:.4f}.")
    with suppress(KeyError, ValueError):
        parts.append(f"Threshold: {float(tags['decide.threshold']):.4g}.")
    text = _MARKUP.sub(r"\\\g<0>", " ".join(" ".join(parts).split()))
    room = min(_MOST_OF_OURS, _MOST_CHARACTERS - len(theirs) - len(f"{_signed('')}\n\n"))
    if room < 1:
        return theirs
    line = _signed(text if len(text) <= room else f"{text[: room - 1]}…")
    return f"{line}\n\n{theirs}" if theirs else line


def _act(tags: Mapping[str, str], act: str, words: str) -> str:
    by, day, why = (tags.get(f"{act}.{part}", "") for part in ("by", "at", "why"))
    return f"{words} by {by} on {day[:10]}: {why.rstrip('.')}."


def _signed(text: str) -> str:
    return f"{text} (kfvision {content_id(text)[:6]})"


def _is_ours(line: str) -> bool:
    parts = _SIGNED.fullmatch(line)
    return parts is not None and _signed(parts[1]) == line.rstrip()
