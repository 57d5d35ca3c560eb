"""How often `classify-probe`'s threshold keeps its precision on test, over random splits of trashnet.

The peer is the threshold that just reaches the precision on val, with no margin.
"""

import numpy as np

from kfvision.inference.decision import Calibration
from photo_features import TRASHNET, fit_probe, photos_in, probe

PRECISION, SPLITS = 0.95, 20

if __name__ == "__main__":
    photos, shares, rows, errors = photos_in(TRASHNET), probe().task.recipe.data, {}, []
    for seed in range(SPLITS):
        place = np.random.default_rng(seed).random(len(photos.labels))
        is_test, is_val = place < shares.test_share, place >= 1 - shares.val_share
        probabilities = fit_probe(photos, ~is_test & ~is_val, is_val)(photos.features)
        scores, is_right, count = probabilities.max(1), probabilities.argmax(1) == photos.labels, int(is_val.sum())
        calibration = Calibration.fit(list(zip(scores[is_val], is_right[is_val], strict=True)), count, count)
        thresholds = {
            "no margin": min(one.score for one in calibration.curve if one.right >= PRECISION * one.accepted),
            "kfvision": calibration.reaching(PRECISION).threshold or np.inf,
        }
        for name, threshold in thresholds.items():
            is_accepted = scores[is_test] >= threshold
            precision = is_right[is_test][is_accepted].mean() if is_accepted.any() else np.nan
            rows.setdefault(name, []).append((precision, is_accepted.mean()))
        confidences = np.array([calibration.confidence(float(score)) for score in scores[is_test]])
        errors.append([np.mean((one - is_right[is_test]) ** 2) for one in (scores[is_test], confidences)])

    print(f"| threshold | splits that reach {PRECISION} | mean precision | accepted |\n|---|---:|---:|---:|")
    for name, splits in rows.items():
        precisions, accepted = np.array(splits).T
        reached = f"{(precisions >= PRECISION).sum()} of {SPLITS}"
        print(f"| {name} | {reached} | {np.nanmean(precisions):.3f} | {accepted.mean():.1%} |")
    print("\nBrier score on test: {:.4f} for `score`, {:.4f} for `confidence`.".format(*np.mean(errors, 0)))
