"""Counts a dataset's classes and groups in each split, and refuses splits that allow no training."""

import logging
from collections import Counter
from typing import Any

from kfvision.data.prepared.audit import KeptSample
from kfvision.data.source.splits import SPLITS, SplitRule
from kfvision.errors import InputError
from kfvision.tasks.protocol import Task

log = logging.getLogger(__name__)

_NOTABLE_IMBALANCE = 10
_NOTABLE_SKEW = 1.4  # between a split's share and the one asked for
_GIVE_A_SPLIT = (
    "To choose the sides yourself, add a column 'split' to the label file, with train, val or test in each row, "
    "or use folders of those names. Keep each group on one side"
)


def describe_splits(task: Task, samples: list[KeptSample], leaks: list[dict[str, Any]], where: str) -> dict[str, Any]:
    sizes = Counter(sample.split for sample in samples)
    if leaks and not sizes["train"]:
        raise InputError(_all_leaked(leaks, where))
    for split, remedy in (("train", "Add some"), ("test", "Add some or a test folder, or raise data.test_share")):
        if not sizes[split]:
            groups = {sample.group for sample in samples if sample.group}
            if groups:
                remedy = f"They are in {len(groups):,} groups, and a group is never parted. {_GIVE_A_SPLIT}"
            raise InputError(f"Of the {len(samples)} usable files in {where}, none is left for {split}. {remedy}.")
    by_split = {
        split: Counter(name for sample in samples if sample.split == split for name in task.classes_in(sample.label))
        for split in SPLITS
    }
    counts, trained = sum(by_split.values(), Counter[str]()), by_split["train"].keys()
    task.check_classes(sorted(trained), f"The training split of {where}")
    for split in ("test", "val"):
        present = by_split[split].keys()
        if trained and not present and split == "test":
            raise InputError(
                f"In {where}, nothing is labelled in the {sizes[split]} test images, so no model can be scored. "
                "Label them, move them away, or raise data.test_share."
            )
        if present and not present & trained:
            raise InputError(
                f"In {where}, the {split} split's classes ({', '.join(sorted(present)[:5])}) are none of those in "
                f"train ({', '.join(sorted(trained)[:5])}). Name them alike, or move an unlabelled folder away. "
                "If the split was carved from very few files, add more."
            )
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


def describe_groups(samples: list[KeptSample], rule: SplitRule, least_groups: int) -> list[str]:
    """Notes on groups that skew the splits, or leave too few in test to decide on."""
    if not any(sample.group for sample in samples):
        return []
    groups = {split: Counter(one.group or one.key for one in samples if one.split == split) for split in SPLITS}
    notes = []
    if skewed := [note for split in ("val", "test") if (note := _skew(split, groups, rule))]:
        shares = "/".join(f"{100 * groups[split].total() / len(samples):.0f}" for split in SPLITS)
        notes.append(f"Groups skew the splits: train/val/test hold {shares}% of the samples. {' '.join(skewed)}")
    if len(groups["test"]) < least_groups and any(one.group for one in samples if one.split == "test"):
        notes.append(
            f"Test has too few groups to decide on: {len(groups['test']):,}, with {groups['test'].total():,} samples. "
            f"A group counts once, and with fewer than {least_groups} (gate.min_samples) the gate holds a model for a "
            "person. Put more groups into test."
        )
    return [f"{note} {_GIVE_A_SPLIT}." for note in notes]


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


def _all_leaked(leaks: list[dict[str, Any]], where: str) -> str:
    by_group = [leak for leak in leaks if "group" in leak]
    if by_group:
        return (
            f"In {where}, nothing is left for train, because its groups are also in val or test, such as "
            f"'{by_group[0]['group']}'. Put each group on one side. If the groups say nothing of which files are "
            "alike, remove them from the labels."
        )
    return (
        f"In {where}, nothing is left for train, because its files are copies of those in val or test, such as "
        f"{leaks[0]['path']} ({leaks[0]['same_as']}). Add other pictures to train on."
    )
