"""Counts a dataset's classes, negatives and groups in each split."""

import logging
from collections import Counter
from typing import Any

from kfvision.data.prepared.audit import KeptSample
from kfvision.data.source.splits import SPLITS, SplitRule
from kfvision.errors import printable
from kfvision.recipe.schema import LabelledData
from kfvision.tasks.protocol import Task

log = logging.getLogger(__name__)

_NOTABLE_IMBALANCE = 10
_NOTABLE_SKEW = 1.4  # between a split's share and the one asked for


def describe_splits(task: Task, samples: list[KeptSample]) -> dict[str, Any]:
    sizes = Counter(sample.split for sample in samples)
    by_split = {
        split: Counter(name for sample in samples if sample.split == split for name in task.classes_in(sample.label))
        for split in SPLITS
    }
    counts, trained = sum(by_split.values(), Counter[str]()), by_split["train"].keys()
    if untrained := sorted(counts.keys() - trained):
        log.info("These classes have no training sample, and cannot be learnt: %s.", ", ".join(untrained[:10]))
    ranked = by_split["train"].most_common()
    imbalance = ranked[0][1] / ranked[-1][1] if ranked else 1.0
    if imbalance >= _NOTABLE_IMBALANCE:
        (commonest, most), (rarest, least) = ranked[0], ranked[-1]
        uneven = "The classes are uneven: for training, '%s' has %s and '%s' %s."
        log.info(uneven, commonest, f"{most:,}", rarest, f"{least:,}")
    return {
        "classes": sorted(counts),
        "splits": {split: sizes[split] for split in SPLITS},
        "class_counts": dict(sorted(counts.items())),
        "class_splits": {name: {split: by_split[split][name] for split in SPLITS} for name in sorted(counts)},
        "imbalance": round(imbalance, 2),
    }


def count_negatives(task: Task, samples: list[KeptSample]) -> dict[str, int]:
    """The samples without a class in each split. In a dataset that has no classes, none is a negative."""
    counts = Counter(sample.split for sample in samples if not task.classes_in(sample.label))
    return {split: counts[split] if counts.total() < len(samples) else 0 for split in SPLITS}


def count_groups(samples: list[KeptSample]) -> dict[str, Any] | None:
    sizes = Counter(sample.group for sample in samples if sample.group)
    if not sizes:
        return None
    ((largest, size),) = sizes.most_common(1)
    return {"count": len(sizes), "samples": sizes.total(), "largest": printable(largest), "largest_samples": size}


def describe_groups(task: Task, samples: list[KeptSample], rule: SplitRule) -> list[str]:
    """Notes on groups that skew the splits, or leave too few in test to decide on."""
    if not any(sample.group for sample in samples):
        return []
    groups = {split: Counter(one.group or one.key for one in samples if one.split == split) for split in SPLITS}
    notes, least_groups = [], task.recipe.gate.min_samples
    if skewed := [note for split in ("val", "test") if (note := _skew(split, groups, rule))]:
        shares = "/".join(f"{100 * groups[split].total() / len(samples):.0f}" for split in SPLITS)
        notes.append(f"Groups skew the splits: train/val/test hold {shares}% of the samples. {' '.join(skewed)}")
    if len(groups["test"]) < least_groups and any(one.group for one in samples if one.split == "test"):
        notes.append(
            f"Test has too few groups to decide on: {len(groups['test']):,}, with {groups['test'].total():,} samples. "
            f"A group counts once, and with fewer than {least_groups} (gate.min_samples) the gate holds a model for a "
            "person. Put more groups into test."
        )
    return [f"{note} {how_to_give_splits(task)}" for note in notes]


def how_to_give_splits(task: Task) -> str:
    if "data.split_column" in task.reading_keys:
        way = (
            "use folders named train, val and test, or give the label file a column 'split' with those words. "
            "data.split_column names a column that is called otherwise"
        )
    elif isinstance(task.recipe.data, LabelledData):
        way = "put the images with their labels into folders named train, val and test"
    else:
        way = "let the task's find_files give each file its split"
    return f"To choose the sides yourself, {way}. Keep any group on one side."


def _skew(split: str, groups: dict[str, Counter[str | bytes]], rule: SplitRule) -> str:
    size, largest = groups[split].total(), [count for _, count in groups[split].most_common(2)]
    asked = rule.carved_share(split)
    carved = [count for one in SPLITS if one == "train" or rule.carved_share(one) for count in groups[one].values()]
    carved_from, is_grouped = sum(carved), len(carved) < 0.9 * sum(carved)  # else the groups are not to blame
    said = []
    if asked and is_grouped and not 1 / _NOTABLE_SKEW < size / carved_from / asked < _NOTABLE_SKEW:
        said.append(f"{split.capitalize()} got {size / carved_from:.0%} where data.{split}_share is {asked:.0%}.")
    if largest and largest[0] > 1 and 2 * sum(largest) > size:
        which = "One group makes" if len(largest) == 1 else "Two groups make"
        said.append(f"{which} {sum(largest) / size:.0%} of {split}.")
    return " ".join(said)
