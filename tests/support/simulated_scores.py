"""Pairs of classifiers whose true accuracies are known."""

import numpy as np
import pyarrow as pa


def hits_table(hits):
    return pa.table({"top1": hits, "top5": hits})


def simulated_pair(random, samples, gain, disagreement=0.1):
    """The champion's true accuracy is 0.85, and exactly one of the two is right on `disagreement` of the samples."""
    only_ours, only_theirs = (disagreement + gain) / 2, (disagreement - gain) / 2
    both = 0.85 - only_theirs
    kinds = random.choice(4, samples, p=[both, only_ours, only_theirs, 1 - both - disagreement])
    return hits_table(kinds <= 1), hits_table((kinds == 0) | (kinds == 2))


def simulated_groups(random, sizes, gain, disagreement=0.15):
    """Both tables, and each row's group. All samples of a group share their result, which is the worst case."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return *(table.take(groups) for table in simulated_pair(random, len(sizes), gain, disagreement)), groups.tolist()
