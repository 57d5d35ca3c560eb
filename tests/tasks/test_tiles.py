"""Tiles, against a detector that is never wrong: it finds the patches of colour in whatever it is shown."""

import re
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from batch_loading import step_inputs
from helpers import COLOURS, DALI, encoded, prepared, start_run, train_here, write_files
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.launch.spec import describe_job
from kfvision.tasks.detect.method import DetectMethod
from kfvision.tasks.detect.tiles import Boxes, Tiling
from synthetic_boxes import as_coco
from tiny_tasks import TINY_TASKS

DETECT = TINY_TASKS["detect"]


def scattered(random, width, height, sides, count):
    """Objects as (class, x1, y1, x2, y2), with room between them."""
    objects = []
    for _ in range(count):
        across, down = (min(random.randint(*sides), whole) for whole in (width, height))
        left, top = random.randint(0, width - across), random.randint(0, height - down)
        if all(
            left > x2 + 4 or x1 > left + across + 4 or top > y2 + 4 or y1 > top + down + 4
            for _, x1, y1, x2, y2 in objects
        ):
            objects.append((random.choice(list(COLOURS)), left, top, left + across, top + down))
    return objects


def large_scene(seed, count=12):
    random = Random(seed)
    image = Image.new("RGB", (random.choice((600, 720)), 480), (110 + seed,) * 3)
    objects = scattered(random, *image.size, (20, 50), count)
    for name, left, top, right, bottom in objects:
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), COLOURS[name])
    return image, objects


def write_large_scenes(folder, count=12):
    scenes = [large_scene(seed, count) for seed in range(15)]
    return write_files(folder, {f"{at}.png": encoded(one) for at, (one, _) in enumerate(scenes)} | as_coco(scenes))


def patches_in(image):
    """Of uint8 (3, height, width): each patch's class, and its corners as shares of the image."""
    pixels, found = image.numpy().astype(int), []
    for name, colour in COLOURS.items():
        is_colour = pixels[np.argmax(colour)] - pixels.min(0) > 80
        for rows, columns in ndimage.find_objects(ndimage.label(is_colour)[0]):
            found.append(
                (name, np.divide([columns.start, rows.start, columns.stop, rows.stop], pixels.shape[:0:-1] * 2))
            )
    return found


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return prepared(DETECT.task("data.tile=192"), write_large_scenes(folder / "data"), folder / "ws")[0]


@pytest.mark.parametrize("seed", range(40))
def test_tiles_cover_the_image_and_neighbours_overlap(seed):
    random = Random(seed)
    tiling, size = (
        Tiling(random.randint(32, 200), random.uniform(0.05, 0.5)),
        (random.randint(1, 700), random.randint(1, 700)),
    )
    regions, seen = tiling.regions(size), np.zeros(size, int)
    for top, left, height, width in regions:
        assert seen[top : top + height, left : left + width].shape == tuple(min(tiling.side, one) for one in size)
        seen[top : top + height, left : left + width] += 1
    assert seen.all() and len(regions) == len(set(regions)) == tiling.count(size)
    assert (np.diff(sorted({one.left for one in regions})) <= tiling.side * (1 - tiling.overlap)).all()


@pytest.mark.parametrize("seed", range(60))
def test_pieces_of_objects_of_any_size_merge_into_those_objects(seed):
    random = Random(seed)
    tiling, size = Tiling(100, random.choice((0.05, 0.2, 0.5))), (random.randint(50, 450), random.randint(50, 450))
    objects = scattered(random, *size[::-1], (3, random.choice((20, 90, 300))), 30)
    objects.append((objects[0][0] + " too", *objects[0][1:]))  # another class in the same place
    names, truths = sorted({one[0] for one in objects}), np.array([one[1:] for one in objects], float)
    classes, found = np.array([names.index(one[0]) for one in objects]), []
    for top, left, height, width in tiling.regions(size):
        pieces = truths.clip((left, top) * 2, (left + width, top + height) * 2)
        is_seen = (pieces[:, 2:] > pieces[:, :2]).all(1)
        found.append(
            Boxes(pieces[is_seen], np.array([random.uniform(0.3, 1) for _ in pieces])[is_seen], classes[is_seen])
        )
    merged = tiling.merge(found, size)
    assert sorted(zip(merged.classes, merged.corners.tolist(), strict=True)) == sorted(
        zip(classes, truths.tolist(), strict=True)
    )
    assert list(merged.scores) == sorted(merged.scores, reverse=True)


def test_two_objects_that_overlap_stay_two_and_a_sliver_that_its_own_tile_denies_is_dropped():
    def boxes(*rows):
        table = np.array(rows, float)
        return Boxes(table[:, :4], table[:, 4], np.zeros(len(rows), int))

    left = boxes((84, 10, 96, 40, 0.9), (85, 13, 97, 43, 0.8), (97, 60, 100, 70, 0.7))
    right = boxes((84, 10, 96, 40, 0.9), (85, 13, 97, 43, 0.8))
    merged = Tiling(100, 0.2).merge([left, right], (100, 180))
    assert merged.corners.tolist() == [[84, 10, 96, 40], [85, 13, 97, 43]]


def test_a_prediction_is_in_the_sources_pixels(dataset, monkeypatch):
    def never_wrong(images):
        scores, corners = torch.zeros(len(images), 20, 3), torch.zeros(len(images), 20, 4)
        for at, image in enumerate(images):
            for query, (name, shares) in enumerate(patches_in(image)):
                scores[at, query, dataset.classes.index(name)], corners[at, query] = 1, torch.from_numpy(shares)
        return scores, corners

    monkeypatch.setattr(DetectMethod, "detector", lambda *_: never_wrong)
    run = train_here(DETECT.task("data.tile=192", "train.max_steps=1"), dataset)
    assert run.folder.read_result()["val_metrics"]["ap50"] == 1
    scenes = [large_scene(seed) for seed in (20, 21)]
    with Predictor(Bundle(run.folder.bundle)) as predictor:
        *predictions, huge = predictor.predict(
            map(encoded, [*(one for one, _ in scenes), Image.new("L", (5100, 5100))])
        )
    assert "1,156 tiles, more than the limit" in str(huge)
    for (_, objects), prediction in zip(scenes, predictions, strict=True):
        sure = [one for one in prediction["boxes"] if one["score"] == 1]
        assert len(sure) == len(objects)
        for name, *box in objects:
            assert any(one["label"] == name and one["box"] == pytest.approx(box, abs=2) for one in sure)


@pytest.mark.parametrize("loader", ["torch", DALI])
def test_a_training_tiles_targets_lie_on_its_objects(dataset, loader):
    run, checked = start_run(DETECT.task("data.tile=192", f"data.loader={loader}"), dataset), 0
    for (batch,), _ in step_inputs(run, range(1, 9)):
        for image, plan in zip(batch.images, batch.plans, strict=True):
            (view,) = plan.views
            patches = patches_in(image[:, : view.size[0], : view.size[1]])
            assert max(view.crop[2:]) <= 192 and len(patches) <= len(plan.targets["boxes"])
            for number, (x, y, width, height) in zip(plan.targets["classes"], plan.targets["boxes"], strict=True):
                if min(width, height) > 0.04:  # a thinner piece is blurred away
                    corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
                    assert (dataset.classes[number], pytest.approx(corners, abs=0.02)) in [
                        (a, list(b)) for a, b in patches
                    ]
                    checked += 1
    assert checked > 20


def test_an_epoch_has_every_tile_or_only_those_with_an_object(tmp_path):
    tiled = "data.tile=192", "train.max_steps=null", "train.epochs=1", "train.batch_size=1"
    dataset = prepared(DETECT.task(*tiled), write_large_scenes(tmp_path / "data", count=1), tmp_path / "ws")[0]
    widths = dataset.split("train").source_sizes()[:, 1]
    assert dataset.form.size_for(480, 720) == (480, 720)
    assert describe_job(DETECT.task(*tiled), dataset).steps == sum(3 * {600: 4, 720: 5}[width] for width in widths)
    assert (
        len(widths) <= describe_job(DETECT.task(*tiled, "data.train_on_empty=false"), dataset).steps <= 4 * len(widths)
    )


def test_the_limit_on_objects_is_for_each_tile(dataset):
    few = "model.queries=8", "model.detections=8"
    describe_job(DETECT.task("data.tile=192", *few), dataset)
    with pytest.raises(InputError, match=r"or cut the images into tiles with data\.tile"):
        describe_job(DETECT.task(*few), dataset)
    with pytest.raises(InputError, match=r"objects in one tile.*or lower data\.tile"):
        describe_job(DETECT.task("data.tile=640", *few), dataset)
    with pytest.raises(InputError, match=r"tiles, more than the limit of 1,000\. Raise data\.tile"):
        describe_job(DETECT.task("data.tile=32", "data.tile_overlap=0.5"), dataset)


def test_prepare_names_a_tile_that_mends_small_boxes(tmp_path):
    def notes(*overrides):
        return " ".join(prepared(DETECT.task(*overrides), data, tmp_path / "ws")[1]["notes"])

    data = write_large_scenes(tmp_path / "data")
    (remedy,) = re.findall(r"100% of the boxes are under 16 pixels.* -o (data\.tile=\d+)", notes())
    assert "data.tile" not in notes(remedy) + notes("data.size=480")
