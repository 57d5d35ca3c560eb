"""Reads a written dataset as prepare does before it decodes, and compares that with the right result."""

from collections import Counter, defaultdict

from dataset_writer import ANY, HEIGHT, WIDTH, Sample
from kfvision.data.labels.validation import BadLabel, SourceImage
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.tasks.reading import read_labels


def read_samples(folder, recipe, overrides=(), data=""):
    """The samples by their paths below `folder`, with settled labels; and the notes."""
    task = load_task(recipe, list(overrides))
    source, found = read_labels(task, str(folder / data), open_store(f"{folder}-scratch").child)
    top = source.store.uri.removeprefix(str(folder)).strip("/")
    samples, notes = {}, [*found.notes, *(f"{path}: {why}" for path, why in list(found.missing.items())[:2])]
    for file in found.files:
        try:
            label = _plain(task.settle_label(file.label, SourceImage(HEIGHT, WIDTH, 1), Counter()))
        except BadLabel as error:
            label = f"quarantined: {error}"
        path = f"{top}/{file.entry.key}".lstrip("/")
        while path in samples:
            path += " (again)"
        samples[path] = Sample(label, file.given_split or "train", file.group)
    return samples, notes


def _plain(label):
    if not isinstance(label, dict):
        return label
    if "ratio" in label:
        return round(label["ratio"], 2)
    return tuple(
        (one["label"], tuple((round(x), round(y)) for x, y, *_ in one["joints"].values()))
        if "joints" in one
        else (one["label"], tuple(map(round, one["box"])))
        for one in label["objects"]
    )


def differences(written, samples, any_names=False):
    """From the nearest of the right results. Empty if the samples are right."""
    rights = [written.samples, *written.others]
    return min((_differences(written, right, samples, any_names) for right in rights), key=lambda found: found[0])[1]


def _differences(written, right, samples, any_names):
    """Prepare keeps one of several files with the same bytes, so a copy stands for its original."""
    original = {written.files[path]: path for path in right if path in written.files}
    faults, seen, names, groups = defaultdict(list), set(), set(), set()
    for path, got in samples.items():
        own = path if path in right else original.get(written.files.get(path))
        if own is None:
            faults["not data"].append(f"{path} as {got.label!r}")
            continue
        seen.add(own)
        wanted = right[own]
        if any_names and isinstance(got.label, str):
            names.add((wanted.label, got.label))
        elif got.label != wanted.label:
            faults["wrong label"].append(f"{path}: {got.label!r} for {wanted.label!r}")
        if got.split != wanted.split:
            faults["wrong split"].append(f"{path}: {got.split} for {wanted.split}")
        if wanted.group != ANY:
            groups.add((wanted.group or own, got.group or own))
    faults["lost"] = sorted(right.keys() - seen)
    for what, pairs in (("classes", names), ("groups", groups)):
        if not len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs}):
            faults[f"other {what}"] = [str(sorted(pairs)[:4])]
    words = "; ".join(f"{kind}: {len(found)}, such as {found[0]}" for kind, found in faults.items() if found)
    return sum(map(len, faults.values())), words
