"""How well `kfvision review` finds labels that were changed in trashnet, beside cleanlab on the same features.

    pip install --no-deps --target .peers/python 'cleanlab>=2.9' termcolor
    PYTHONPATH=.peers/python python benchmarks/review.py

A figure is the share of changed labels among as many top suspects. Both sides were tuned on other seeds.
"""

import resource
import time

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from kfvision.review.doubts import LIKELY, find_doubts
from measuring import processor

SHARE, SEEDS = 0.05, range(10)
PEERS_C, PEERS_SCORES = 0.003, ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
MANY, WIDTH = 100_000, 768


def cross_validated(features: np.ndarray, labels: np.ndarray, inverse_penalty: float = PEERS_C) -> np.ndarray:
    """Logistic regression, in five folds."""
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).mean())
    head, folds = LogisticRegression(C=inverse_penalty, max_iter=300), StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(head, scaled, labels, cv=folds, method="predict_proba")


def most_alike(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the one that the peer's head most often confuses with it, on the unchanged labels."""
    confusions = confusion_matrix(labels, cross_validated(features, labels).argmax(1))
    np.fill_diagonal(confusions, 0)
    return (confusions + confusions.T).argmax(1)


def changed(labels: np.ndarray, seed: int, alike: np.ndarray | None = None) -> np.ndarray:
    random, given, classes = np.random.default_rng(seed), labels.copy(), labels.max() + 1
    at = random.choice(len(labels), round(SHARE * len(labels)), False)
    given[at] = (labels[at] + random.integers(1, classes, len(at))) % classes if alike is None else alike[labels[at]]
    return given


def ours(features: np.ndarray, given: np.ndarray) -> np.ndarray:
    return find_doubts(features, [[str(one)] for one in given], np.arange(len(given))).chances


def precision(doubts: np.ndarray, is_changed: np.ndarray) -> float:
    return is_changed[np.argsort(-doubts, kind="stable")[: is_changed.sum()]].mean()


def compare(features: np.ndarray, labels: np.ndarray, alike: np.ndarray | None) -> None:
    figures, counts = [], []
    for seed in SEEDS:
        given = changed(labels, seed, alike)
        chances, probabilities, is_changed = ours(features, given), cross_validated(features, given), given != labels
        peers = (-get_label_quality_scores(given, probabilities, method=name) for name in PEERS_SCORES)
        figures.append([precision(doubts, is_changed) for doubts in (chances, *peers)])
        counts.append([(chances > LIKELY).sum(), is_changed[chances > LIKELY].sum()])
    print("| | mean | range over the seeds | seeds on which kfvision finds no fewer |\n|---|---:|---:|---:|")
    figures = np.transpose(figures)
    for name, own in zip(("kfvision", *(f"cleanlab, {name}" for name in PEERS_SCORES)), figures, strict=True):
        print(f"| {name} | {own.mean():.1%} | {own.min():.1%} to {own.max():.1%} | {(figures[0] >= own).sum()} |")
    print("{:.0f} look wrong on average, and {:.0f} of those were changed.\n".format(*np.mean(counts, 0)), flush=True)


def scale() -> None:
    random = np.random.default_rng(0)
    labels, centres = random.integers(0, 100, MANY), random.normal(0, 0.3, (100, WIDTH)).astype(np.float16)
    features = centres[labels]
    for part in np.array_split(features, 100):
        part += random.normal(size=part.shape)
    given, started = changed(labels, 0), time.process_time()
    found = precision(ours(features, given), given != labels)
    seconds, peak_mib = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{MANY:,} generated samples in 100 classes: {found:.1%}, {seconds:.0f} CPU seconds, {peak_mib:,.0f} MiB.\n")


def main() -> None:
    print(processor())
    scale()  # first, so that the peak of memory is its own
    from photo_features import TRASHNET, photos_in

    photos = photos_in(TRASHNET)
    print(f"{SHARE:.0%} of {len(photos.labels):,} labels changed to any other class:")
    compare(photos.features, photos.labels, None)
    alike = most_alike(photos.features, photos.labels)
    print("Changed to the most alike:", *(f"{photos.classes[a]}>{photos.classes[b]}" for a, b in enumerate(alike)))
    compare(photos.features, photos.labels, alike)


if __name__ == "__main__":
    main()
