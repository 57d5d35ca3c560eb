"""How often `drift` raises the alarm on 200 flower photos, unchanged and changed.

A probe is fitted to 800 photos. Each draw takes a reference of 400 from the others, which is what val and test of all
2,000 would hold, and then 200 new ones. The peer is the Kolmogorov-Smirnov test on each class's probability with
Bonferroni's correction, which did best in "Failing Loudly" (Rabanser et al., 2019).
"""

import numpy as np
from PIL import Image, ImageFilter
from scipy.stats import ks_2samp

from commands import FLOWERS
from kfvision.inference.reference import Sightings
from kfvision.review.drift import DEFAULT_LEVEL, compare
from photo_features import TRASHNET, fit_probe, photos_in, workspace

TRAIN, VAL, REFERENCE, NEW, BLURRED = 720, 80, 400, 200, 400

flowers, random = photos_in(FLOWERS), np.random.default_rng(0)
train, val, pool = np.split(random.permutation(len(flowers.labels)), [TRAIN, TRAIN + VAL])
predict = fit_probe(flowers, train, val)


def sightings(*parts):
    """From pairs of photos and their rows."""
    features, traits = (
        np.concatenate([getattr(one, name)[at] for one, at in parts]) for name in ("features", "traits")
    )
    keys = [one.keys[row] for one, rows in parts for row in rows]
    return Sightings(keys, features, traits, [[flowers.classes[one]] for one in predict(features).argmax(1)])


def apart(among):
    reference, others = np.split(random.permutation(among), [REFERENCE])
    return sightings((flowers, reference)), others


def unchanged(_):
    reference, others = apart(pool)
    return reference, sightings((flowers, others[:NEW]))


def unchanged_with_one_reference(_):
    return sightings((flowers, pool[:REFERENCE])), sightings((flowers, random.permutation(pool[REFERENCE:])[:NEW]))


def blurred(_):
    folder = workspace() / "blurred-flowers"
    if not folder.exists():
        (folder / "all").mkdir(parents=True)
        for row in pool[:BLURRED]:
            photo = Image.open(FLOWERS / flowers.paths[row]).convert("RGB")
            photo.filter(ImageFilter.GaussianBlur(2)).save(folder / f"all/{row}.jpg", quality=95)
    return apart(pool[BLURRED:])[0], sightings((photos_in(folder), random.permutation(BLURRED)[:NEW]))


def foreign(_):
    (reference, others), rubbish = apart(pool), photos_in(TRASHNET)
    strangers = random.permutation(len(rubbish.labels))[: NEW // 5]
    return reference, sightings((flowers, others[: NEW - len(strangers)]), (rubbish, strangers))


def doubled(draw):
    """Each class in turn."""
    (reference, others), label = apart(pool), draw % len(flowers.classes)
    count, is_of_it = random.binomial(NEW, 2 * (flowers.labels == label).mean()), flowers.labels[others] == label
    return reference, sightings((flowers, others[is_of_it][:count]), (flowers, others[~is_of_it][: NEW - count]))


def peer_p_value(reference, new):
    p_values = ks_2samp(predict(reference.features), predict(new.features), method="asymp").pvalue
    return p_values.min() * len(p_values)


CASES = {
    "none": (unchanged, 200),
    "none, with the same reference in all draws": (unchanged_with_one_reference, 200),
    "a blur of 2 px": (blurred, 100),
    "20% photos of rubbish": (foreign, 100),
    "one class doubles its share": (doubled, 100),
}

if __name__ == "__main__":
    print("| change | draws | alarms | the peer's |\n|---|---:|---:|---:|")
    for title, (case, draws) in CASES.items():
        p_values = [(compare(*pair)[0].p_value, peer_p_value(*pair)) for pair in map(case, range(draws))]
        ours, theirs = (np.array(p_values) <= DEFAULT_LEVEL).mean(0)
        print(f"| {title} | {draws} | {ours:.1%} | {theirs:.1%} |", flush=True)
