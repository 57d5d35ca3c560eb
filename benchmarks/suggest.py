"""What suggested labels are worth: `classify-probe` from 60 random labels and three rounds of 60 more.

python benchmarks/suggest.py [FIRST_SEED]

A seed draws the test photos, 30% of all, and the first 60 labels, which all ways of choosing share. As in a run, a
photo's hash says whether its label goes to val.
"""

import sys

import numpy as np

from commands import FLOWERS
from kfvision.data.source.splits import SplitRule
from kfvision.review.choosing import Candidate, choose
from photo_features import TRASHNET, fit_probe, photos_in, probe

SEEDS, ROUNDS, LABELS, TEST_SHARE = 10, 3, 60, 0.3


def by_us(photos, pool, chances):
    prelabeller, rows = probe().task.prelabeller(), {photos.keys[row]: row for row in pool}
    predictions = ({"top5": [{"score": one} for one in sorted(own, reverse=True)[:5]]} for own in chances.tolist())
    candidates = (
        Candidate(prelabeller.uncertainty(prediction, None), photos.keys[row], photos.features[row])
        for row, prediction in zip(pool, predictions, strict=True)
    )
    return [rows[one.key] for one in choose(candidates, LABELS)]


def by_margin(photos, pool, chances):
    best = np.sort(chances, 1)
    return pool[np.argsort(best[:, -1] - best[:, -2])[:LABELS]]


def at_random(photos, pool, chances):
    return pool[:LABELS]  # it is shuffled


WAYS = {"random": at_random, "the smallest margins": by_margin, "`suggest`": by_us}


def accuracies(photos, way, seed):
    """At the start, and after each round."""
    order = np.random.default_rng(seed).permutation(len(photos.keys))
    test, labelled, pool = np.split(order, np.cumsum([round(TEST_SHARE * len(order)), LABELS]))
    rule = SplitRule(frozenset({"train", "test"}), probe().task.recipe.data.val_share, 0)
    while True:
        is_val = np.array([rule.split_of(photos.keys[row], "train") == "val" for row in labelled])
        model = fit_probe(photos, labelled[~is_val], labelled[is_val])
        yield (model(photos.features[test]).argmax(1) == photos.labels[test]).mean()
        if len(labelled) == LABELS * (1 + ROUNDS):
            return
        new = way(photos, pool, model(photos.features[pool]))
        labelled, pool = np.append(labelled, new), pool[~np.isin(pool, new)]


def report(ways, first_seed):
    print("| photos | chosen by | test top-1 at 60, 120, 180 and 240 labels | over random at 240, ± standard error |")
    print("|---|---|---|---:|")
    for folder in (FLOWERS, TRASHNET):
        seeds = range(first_seed, first_seed + SEEDS)
        scores = {name: np.array([[*accuracies(photos_in(folder), ways[name], one)] for one in seeds]) for name in ways}
        for name, own in scores.items():
            gains = own[:, -1] - scores["random"][:, -1]
            gain = f"{gains.mean():+.4f} ± {gains.std(ddof=1) / SEEDS**0.5:.4f}" * (name != "random")
            print(
                f"| `{folder.name}` | {name} | {', '.join(f'{one:.3f}' for one in own.mean(0))} | {gain} |", flush=True
            )


if __name__ == "__main__":
    report(WAYS, int(sys.argv[1]) if sys.argv[1:] else 0)
