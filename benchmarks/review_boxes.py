"""How well `kfvision review` finds boxes that were removed from BCCD.

    python benchmarks/review_boxes.py

The detector is trained once, for 400 steps, on labels that lack every box that any of the draws removes.
BCCD leaves many red cells without a box. Finding one of those is right, but counts as a miss here.
"""

import shutil
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from commands import FLOWERS
from kfvision import api
from kfvision.steps.review import review
from kfvision.tasks.detect.boxes import overlaps

BCCD = FLOWERS.with_name("bccd")
SHARE, SEEDS = 0.05, range(10)

Box = tuple[str, int]  # an image's stem, and a place among its objects


def all_boxes() -> list[Box]:
    files = sorted(BCCD.glob("Annotations/*.xml"))
    return [(file.stem, at) for file in files for at, _ in enumerate(ElementTree.parse(file).findall("object"))]


def share_of_boxes(seed: int) -> set[Box]:
    boxes = all_boxes()
    return {boxes[at] for at in np.random.default_rng(seed).choice(len(boxes), round(SHARE * len(boxes)), False)}


def one_box_from_a_share_of_images(seed: int) -> set[Box]:
    random, counts = np.random.default_rng([1, seed]), {stem: at + 1 for stem, at in all_boxes()}
    stems = random.choice(list(counts), round(SHARE * len(counts)), False).tolist()
    return {(stem, int(random.integers(counts[stem]))) for stem in stems}


def copy_without(removed: set[Box], folder: Path) -> Path:
    shutil.copytree(BCCD, folder, copy_function=shutil.copyfile)
    for file in folder.glob("Annotations/*.xml"):
        tree = ElementTree.parse(file)
        for at, one in enumerate(tree.findall("object")):
            if (file.stem, at) in removed:
                tree.getroot().remove(one)
        tree.write(file)
    return folder


def ever_removed() -> set[Box]:
    return share_of_boxes(0).union(*map(one_box_from_a_share_of_images, SEEDS))


def corners(box: Box) -> list[float]:
    place = ElementTree.parse(BCCD / f"Annotations/{box[0]}.xml").findall("object")[box[1]].find("bndbox")
    return [float(place.findtext(side)) for side in ("xmin", "ymin", "xmax", "ymax")]


def measure(bundle: str, workspace: Path, removed: set[Box]) -> dict[str, tuple[float, float]]:
    """Each figure with that of chance. An image ranks as its first suspect, of any kind."""
    with tempfile.TemporaryDirectory() as scratch:
        data = copy_without(removed, Path(scratch, "bccd"))
        result = review(bundle, str(data), str(workspace), count=10**6).summary["review"]
    suspects, touched = result["suspects"], {stem for stem, _ in removed}
    stems = [Path(one["path"]).stem for one in suspects]
    is_touched = np.array([stem in touched for stem in dict.fromkeys(stems)])
    lacking = dict.fromkeys(stem for one, stem in zip(suspects, stems, strict=True) if one["kind"] == "missing")
    is_lacking = np.array([stem in touched for stem in lacking])
    lost = {stem: np.array([corners(box) for box in removed if box[0] == stem]) for stem in touched}
    is_lost = np.array(
        [
            one["kind"] == "missing" and stem in lost and overlaps(np.array([one["box"]]), lost[stem]).max() >= 0.5
            for one, stem in zip(suspects, stems, strict=True)
        ]
    )
    unlabelled = sum(one["kind"] == "missing" for one in suspects)
    return {
        "images, among as many as were touched": (is_touched[: len(touched)].mean(), is_touched.mean()),
        "the same, by missing boxes alone": (is_lacking[: len(touched)].mean(), is_touched.mean()),
        "images, among the first 5%": (is_touched[: round(SHARE * len(is_touched))].mean(), is_touched.mean()),
        "boxes, among as many suspects; by chance among unlabelled places": (
            is_lost[: len(removed)].mean(),
            is_lost.sum() / unlabelled,
        ),
    }


def report(title: str, draws: list[dict[str, tuple[float, float]]]) -> None:
    print(f"| {title} | found | chance | ratio | its ceiling | range |\n|---|" + "---:|" * 5)
    for name in draws[0]:
        found, chance = np.transpose([draw[name] for draw in draws])
        ratios = f"{found.mean() / chance.mean():.1f} | {1 / chance.mean():.1f}"
        print(
            f"| {name} | {found.mean():.1%} | {chance.mean():.1%} | {ratios} | {found.min():.1%} to {found.max():.1%} |"
        )
    print(flush=True)


def measure_all(bundle: str, workspace: Path) -> None:
    report("5% of the boxes removed", [measure(bundle, workspace, share_of_boxes(0))])
    draws = [measure(bundle, workspace, one_box_from_a_share_of_images(seed)) for seed in SEEDS]
    report("one box removed from 5% of the images", draws)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data, workspace = copy_without(ever_removed(), Path(scratch, "bccd")), Path(scratch, "workspace")
        keys = {"train.max_steps": 400, "validation.every_steps": 400}
        measure_all(
            api.train("detect-small", data=data, workspace=workspace, overrides=keys).training.bundle, workspace
        )


if __name__ == "__main__":
    main()
