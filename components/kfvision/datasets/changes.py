"""What differs between two datasets."""

from typing import NamedTuple

import pyarrow.compute as pc

from kfvision.datasets.manifest import Dataset


class Changes(NamedTuple):
    added: int = 0
    removed: int = 0
    relabelled: int = 0
    moved: int = 0  # to another split
    shared_tests: int = 0  # in today's test split, and anywhere in the old dataset
    relabelled_tests: int = 0

    @property
    def total(self) -> int:
        return self.added + self.removed + self.relabelled + self.moved


def changes_between(old: Dataset, new: Dataset) -> Changes:
    if old.id == new.id:
        return Changes(shared_tests=new.split_sizes["test"])
    before, now = old.labels(), new.labels()
    both = now.join(before, "key", join_type="inner", right_suffix="_before")
    relabelled, is_test = pc.field("label") != pc.field("label_before"), pc.field("split") == "test"
    moved = ~relabelled & (pc.field("split") != pc.field("split_before"))
    counts = (len(both.filter(which)) for which in (relabelled, moved, is_test, is_test & relabelled))
    return Changes(len(now) - len(both), len(before) - len(both), *counts)
