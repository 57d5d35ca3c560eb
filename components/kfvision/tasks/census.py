"""Counts a dataset's classes in each split, and refuses splits that allow no training."""

from collections import Counter
from typing import Any

from kfvision import progress
from kfvision.datasets.audit import Kept
from kfvision.datasets.splits import SPLITS
from kfvision.errors import InputError
from kfvision.tasks.protocol import Task

_NOTABLE_IMBALANCE = 10


def describe_splits(task: Task, samples: list[Kept], where: str) -> dict[str, Any]:
    sizes = Counter(sample.split for sample in samples)
    for split, remedy in (("train", "Add some"), ("test", "Add some or a test folder, or raise data.test_share")):
        if not sizes[split]:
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
        progress.note(f"These classes have no training sample, and cannot be learnt: {', '.join(untrained[:10])}.")
    ranked = by_split["train"].most_common()
    imbalance = ranked[0][1] / ranked[-1][1] if ranked else 1.0
    if imbalance >= _NOTABLE_IMBALANCE:
        progress.note(
            "The classes are uneven: for training, '{}' has {:,} and '{}' {:,}.".format(*ranked[0], *ranked[-1])
        )
    return {
        "classes": sorted(counts),
        "splits": {split: sizes[split] for split in SPLITS},
        "class_counts": dict(sorted(counts.items())),
        "class_splits": {name: {split: by_split[split][name] for split in SPLITS} for name in sorted(counts)},
        "imbalance": round(imbalance, 2),
    }
