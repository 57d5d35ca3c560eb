"""What prepare understood, in a few lines. The command's closing text and the preview page both show them.

Each function takes the part `dataset` of the JSON output.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kfvision.data.labels.validation import describe_findings
from kfvision.errors import printable

_LONGEST_LINE, _MOST_NOTES = 2000, 20


class Topic(NamedTuple):
    title: str
    lines: list[str]


def describe_dataset(dataset: Mapping[str, Any]) -> list[Topic]:
    """A topic with nothing to say is left out."""
    sizes = ", ".join(f"{count:,} {split}" for split, count in dataset["splits"].items())
    topics = {
        "Layout": [dataset["layout"]],
        "Splits": [f"{sizes}. {_origins(dataset)}"],
        "Groups": _groups(dataset["groups"]),
        "Negatives": _negatives(dataset["negatives"]),
        "Left out": list(_left_out(dataset)),
        "Labels": _first(describe_findings(dataset["annotations"])),
        "Notes": _first(dataset["notes"]),
    }
    return [Topic(title, [one_line(line, _LONGEST_LINE) for line in lines]) for title, lines in topics.items() if lines]


def telling_classes(dataset: Mapping[str, Any], most: int) -> list[str]:
    """In order. Of too many, the rarest, where junk and misspellings end up, and the commonest."""
    counts = dataset["class_counts"]
    ranked = sorted(counts, key=counts.get)
    return sorted(ranked if len(ranked) <= most else ranked[: most // 2] + ranked[len(ranked) - (most + 1) // 2 :])


def counts_objects(dataset: Mapping[str, Any]) -> bool:
    """Whether the classes' counts are of things in the samples, and so do not add up to the splits'."""
    with_a_class = sum(dataset["splits"].values()) - sum(dataset["negatives"].values())
    return bool(sum(dataset["class_counts"].values()) > with_a_class)


def one_line(text: str, longest: int) -> str:
    """With line breaks and other characters that do not show spelt out. A text that is too long loses its middle."""
    text = printable(text)
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-(longest // 2) :]}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _origins(dataset: Mapping[str, Any]) -> str:
    given, has_val = dataset["given_splits"], bool(dataset["splits"]["val"])
    if "val" in given and "test" in given:
        return "The data gives val and test."
    carved_val = ", and val is carved from train." if has_val else "."
    if "test" in given:
        return f"The data gives test{carved_val}"
    if "val" in given:
        return f"The data's val serves as test{carved_val}"
    return f"The data gives no val or test, so {'both are' if has_val else 'test is'} carved from it."


def _groups(groups: Mapping[str, Any] | None) -> list[str]:
    if not groups:
        return []
    held = f"{groups['count']:,}, with {groups['samples']:,} samples. A group stays on one side."
    return [f"{held} The largest, '{groups['largest']}', has {groups['largest_samples']:,}."]


def _negatives(negatives: Mapping[str, int]) -> list[str]:
    counts = ", ".join(f"{count:,} {split}" for split, count in negatives.items())
    return [f"{counts}. These samples have no class."] if any(negatives.values()) else []


def _left_out(dataset: Mapping[str, Any]) -> Iterator[str]:
    if bad := dataset["quarantined"]:
        yield f"Cannot be used: {len(bad):,}, such as {bad[0]['path']} ({bad[0]['reason']})."
    if conflicts := dataset["conflicts"]:
        files, example = sum(len(one["paths"]) for one in conflicts), " and ".join(conflicts[0]["paths"][:2])
        yield f"Copies with different labels: {files:,}, such as {example}."
    for what, pairs in (
        ("Copies of val or test samples", [leak for leak in dataset["leaks"] if "group" not in leak]),
        ("In a group that is also in val or test", [leak for leak in dataset["leaks"] if "group" in leak]),
        ("Copies of samples that are kept", dataset["duplicates"]),
    ):
        if pairs:
            yield f"{what}: {len(pairs):,}, such as {pairs[0]['path']} ({pairs[0]['same_as']})."
    if dataset["ignored"]:
        yield f"Not samples: {dataset['ignored']:,}, counting label files and hidden files."


def _first(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MOST_NOTES
    return [*lines[:_MOST_NOTES], *([f"And {more:,} more, which --json lists."] if more > 0 else [])]
