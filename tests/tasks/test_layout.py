"""Room layouts: their files, geometry, metrics and augmentation."""

import json
import math
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from batch_loading import load_batch
from helpers import DALI, SHARED_DATA, encoded, manifest, prepared, texture, write_files
from kfvision.data.loading.plan import PlannedSample
from kfvision.data.prepared.samples import Sample
from kfvision.errors import InputError
from kfvision.media.images import UnreadableImage
from kfvision.models.lgt_net import swg_transformer
from kfvision.tasks import load_task
from kfvision.tasks.layout.geometry import depths_of, fit_walls, floor_of, turned
from kfvision.tasks.layout.method import changed_panoramas, layout_losses
from kfvision.tasks.layout.task import overlaps
from synthetic_rooms import as_json, as_text, plan, trace

score = load_task("layout").score

TASK = load_task("layout-small", ["data.max_bad=0.6", "data.val_share=0"])
SQUARE = np.array([[-1.0, -1], [-1, 1], [1, 1], [1, -1]])
ELL = np.array([[-1.0, -1], [-1, 3], [1, 3], [1, 1], [3, 1], [3, -1]])  # 12 square camera heights, all in view
HOOK = np.array([[-1.0, -1], [-1, 3], [4, 3], [4, 2], [1, 2], [1, -1]])  # its far end is hidden


def room(floor, ratio=1.0):
    return {"floor": np.asarray(floor).tolist(), "ratio": ratio}


def panorama(seed, height=32, width=None):
    return encoded(texture(seed, width or 2 * height, height))


def read(tmp_path, files):
    """The labels by path, and the summary. Two sound rooms are added, so that there is a dataset."""
    for at, split in enumerate(("train", "test")):
        files = files | {
            f"{split}/img/{split}.png": panorama(90 + at),
            f"{split}/label/{split}.json": as_json(SQUARE, 1),
        }
    dataset, summary = prepared(TASK, write_files(tmp_path / "data", files), tmp_path / "ws")
    return {row["path"]: json.loads(row["label"]) | {"split": row["split"]} for row in manifest(dataset)}, summary


def test_json_and_text_give_the_same_room_in_wall_order(tmp_path):
    floor, files = turned(HOOK, 2.6), {}  # the hidden corner lies across the seam
    ways = {
        "a.json": (32, as_json(floor, 0.8)),
        "b_label.json": (32, as_json(floor[::-1], 0.8)),
        "c.txt": (512, as_text(floor, 0.8)),
        "d.txt": (32, as_text(floor, 0.8)),
        "e.txt": (600, as_text(floor, 0.8)),
        "f.txt": (600, as_text(np.roll([*floor], 2, 0), 0.8, 600)),
        "g.txt": (512, as_text([*floor, floor[0]], 0.8).replace(b".", b",").replace(b"\n", b"\r\n")),
    }
    for seed, (name, (height, content)) in enumerate(ways.items()):
        files |= {f"img/{name[0]}.png": panorama(seed, height), f"labels/{name}": content}
    labels, summary = read(tmp_path, files)
    expected = np.roll(floor, -np.arctan2(*floor.T).argmin(), 0)
    for name in ways:
        label = labels[f"img/{name[0]}.png"]
        assert np.array(label["floor"]) == pytest.approx(expected, abs=1e-3) and label["ratio"] == pytest.approx(
            0.8, abs=1e-3
        )
    assert summary["annotations"]["corners_scaled_from_1024x512"]["count"] == 2


def test_matterport_split_lists(tmp_path):
    files = {
        "split/mp3d_val.txt": b"house,1\r\n",
        "split/test.txt": b"house 2\nhouse gone\n",
        "split/train.txt": b"house 0\n",
    }
    for seed in range(3):
        files |= {f"image/house_{seed}.png": panorama(seed), f"label/house_{seed}.json": as_json(*plan(seed))}
    labels, summary = read(tmp_path, files)
    assert [labels[f"image/house_{seed}.png"]["split"] for seed in range(3)] == ["train", "val", "test"]
    assert "house gone" in summary["notes"][0]
    with pytest.raises(InputError, match=r"test\.txt names none of the panoramas"):
        read(tmp_path, {"split/test.txt": b"other 2\n"})


GOOD = as_text(SQUARE, 1)


@pytest.mark.parametrize(
    ("name", "content", "width", "reason"),
    [
        ("a.txt", GOOD, 768, "768x512 pixels, and a whole panorama is 2:1"),
        ("a.json", as_json(SQUARE[[0, 2, 1, 3]], 1), 1024, "crosses itself"),
        ("a.txt", as_text(HOOK[[0, 1, 3, 2, 4, 5]], 1), 1024, "crosses itself"),
        ("a.json", as_json(SQUARE + 3, 1), 1024, "camera is not inside"),
        ("a.json", as_json(SQUARE, -0.5), 1024, "cameraHeight must lie"),
        ("a.json", as_json(SQUARE, 1)[:-40], 1024, "not whole"),
        ("a.json", as_json(SQUARE, 1).replace(b"pointsIdx", b"other"), 1024, "pointsIdx"),
        ("a.txt", GOOD.replace(b"127.500", b"137.500", 1), 1024, "corner 1 are 10 px apart in x; level"),
        ("a.json", as_json(SQUARE, 1).replace(b"3,\n     0", b"0,\n     3"), 1024, "no ring"),
        ("a.json", as_json(SQUARE, 180), 1024, "check the units"),
        ("a.txt", GOOD.replace(b"355.8", b"265.8", 1), 1024, "put the ceiling anywhere from 1.00"),
        ("a.txt", GOOD + b"5 100\n", 1024, "9 points, and each corner takes two"),
        ("a.txt", GOOD + b"5 x\n5 6", 1024, "line 9"),
        ("a.txt", b"0.1 0.3\n0.1 0.7\n" * 4, 1024, "in pixels of the image"),
        ("a.txt", b"", 1024, "fewer than three corners"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_room_is_quarantined(tmp_path, name, content, width, reason):
    files = {"a.jpg": encoded(Image.new("RGB", (width, 512)), "JPEG"), name: content}
    (bad,) = read(tmp_path, files | {"b.png": panorama(1), "b.txt": GOOD})[1]["quarantined"]
    assert bad["path"] == "a.jpg" and reason in bad["reason"]


def test_data_without_layouts_and_a_photo_in_prediction_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no layout for its 1 images"):
        prepared(TASK, write_files(tmp_path / "data", {"a.png": panorama(0), "notes.txt": b"hello"}), tmp_path / "ws")
    with pytest.raises(UnreadableImage, match="2:1"):
        TASK.method([]).plan_inference(Sample(None, (480, 640), (480, 640)))


@pytest.mark.shared_data
def test_the_real_panoramas_are_read_and_their_two_forms_agree(tmp_path):
    real = SHARED_DATA / "layout"
    files = {str(path.relative_to(real)): path.read_bytes() for path in real.rglob("*.*")}
    labels, summary = read(tmp_path, files)
    counts = {path: len(label["floor"]) for path, label in labels.items() if path.startswith("img")}
    assert counts == {"img/horizonnet_demo.png": 8, "img/layoutnet_demo.png": 4, "img/visualizer_example.jpg": 8}
    del files["label_json/visualizer_example.json"]
    from_text = read(tmp_path / "text", files)[0]["img/visualizer_example.jpg"]
    assert 0.97 < overlaps(labels["img/visualizer_example.jpg"], from_text)[1] < 1 and not summary["quarantined"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (room(SQUARE), room(SQUARE, 0.5), (1, 0.75)),
        (room(SQUARE), room(2 * SQUARE, 3), (1 / 4, 1 / 8)),
        (room(SQUARE), room(ELL), (4 / 12, 4 / 12)),
        (room(ELL, 2), room(-ELL), (4 / 20, 8 / 52)),
        (room(ELL), room(HOOK), (8 / 15, 8 / 15)),
    ],
)
def test_iou_by_hand(first, second, expected):
    assert overlaps(first, second) == pytest.approx(expected)


def test_visible_iou_leaves_out_what_the_hook_hides():
    seen = room([[-1, -1], [-1, 3], [1.5, 3], [1, 2], [1, -1]])
    scores = score(seen, room(HOOK))
    assert scores["iou2d"] == pytest.approx(8.25 / 11) and scores["visible_iou2d"] > 0.99
    assert (scores["rmse"], scores["pixel_error"], scores["same_corners"]) == pytest.approx((0, 0, 0), abs=1e-9)
    assert math.isnan(scores["corner_error"])


def test_corner_error_by_hand():
    rise = (math.atan(2 / 2**0.5) - math.atan(1 / 2**0.5)) / math.pi  # of the four at the ceiling
    assert score(room(SQUARE[::-1], 2), room(SQUARE))["corner_error"] == pytest.approx(rise / 2 / 5**0.5)
    across_the_seam = (room(turned(SQUARE, math.pi / 4 + angle)) for angle in (-0.01, 0.01))
    assert score(*across_the_seam)["corner_error"] == pytest.approx(0.02 / math.pi / 5**0.5)


def test_depth_and_pixel_figures_are_those_of_rendered_maps():
    rooms = (HOOK, 0.6), (ELL * 1.1, 0.9)
    ours, theirs = (1.6 * np.linalg.norm(trace(*one, 128)[1:], axis=0) for one in rooms)
    kinds, scores = [trace(*one, 512)[0].clip(max=2) for one in rooms], score(*(room(*one) for one in rooms))
    assert scores["rmse"] == pytest.approx(((ours - theirs) ** 2).mean() ** 0.5)
    assert scores["delta1"] == pytest.approx((np.maximum(ours / theirs, theirs / ours) < 1.25).mean())
    assert scores["pixel_error"] == pytest.approx((kinds[0] != kinds[1]).mean())


@pytest.mark.parametrize("seed", range(24))
def test_labels_go_to_depths_and_back_and_to_straight_walls(seed):
    """These rooms have no hidden corner."""
    floor, ratio = plan(seed, roams=False)
    floor = turned(floor, angle := [0, 0.5][seed // 4 % 2])
    points = floor_of(depths_of(floor, 256))
    assert overlaps(room(points, ratio), room(floor, ratio))[1] >= 0.99
    noisy = points * (1 + np.random.RandomState(seed).normal(0, 0.003, (256, 1)))
    fitted = fit_walls(noisy, "manhattan")
    assert len(fitted) == len(floor) and overlaps(room(fitted), room(floor))[0] > 0.96, angle
    assert len(fit_walls(noisy, "cuboid")) == 4 and overlaps(room(fit_walls(noisy, "any_angle")), room(floor))[0] > 0.95


def test_a_hidden_part_gets_right_angles():
    fitted = fit_walls(floor_of(depths_of(HOOK, 256)), "manhattan")
    assert (abs(np.roll(fitted, 1, 0) - fitted).min(1) < 1e-9).all()
    assert overlaps(room(fitted), room([[-1, -1], [-1, 3], [1, 3], [1, -1]]))[0] > 0.93


@pytest.mark.parametrize("walls", ["any_angle", "manhattan", "cuboid"])
def test_any_depths_give_a_room_that_can_be_scored(walls):
    for seed in range(30):
        depths = np.random.RandomState(seed).rand(64) ** (seed % 6) * 10.0 ** (seed % 4 - 2) + 0.01
        assert 0 < score(room(fit_walls(floor_of(depths), walls).round(5)), room(SQUARE))["iou3d"] <= 1


@pytest.mark.parametrize("loader", ["torch", DALI])
def test_labels_and_pixels_stay_together_under_every_augmentation(tmp_path, loader):
    """The floor is painted red and the ceiling green. Their shares of a column give its depth and the ratio."""
    files, task = (
        {},
        load_task("layout", ["data.size=128", "data.val_share=0", "data.encoding=raw", "augment.max_gamma=1"]),
    )
    for seed, (floor, ratio) in enumerate([(HOOK, 0.7), (turned(ELL, 1), 1.2), plan(3), plan(0)]):
        pixels, split = (
            (np.eye(3) * 255).astype(np.uint8)[trace(floor, ratio, 256)[0].clip(max=2)],
            "train" if seed < 3 else "test",
        )
        files |= {
            f"{split}/{seed}.png": encoded(Image.fromarray(pixels)),
            f"{split}/{seed}.json": as_json(floor, ratio),
        }
    split, method = (
        prepared(task, write_files(tmp_path / "data", files), tmp_path / "ws")[0].split("train"),
        task.method([]),
    )
    planned = [
        PlannedSample(row, method.plan_training(row.sample, Random(seed)))
        for seed, row in enumerate(split.rows([0, 1, 2] * 8))
    ]
    batch = load_batch(split, planned, loader)
    rows = changed_panoramas(batch.images, batch.targets["change"]).sum(2).unflatten(2, (64, 4))[..., 1:3].mean(3) / 255
    for channel, height in enumerate((torch.ones(24), batch.targets["ratio"])):
        errors = (rows[:, channel] - torch.atan2(batch.targets["depths"], height[:, None]) / math.pi * 128).abs()
        assert errors.quantile(0.95, 1).max() < 0.6 and errors.mean() < 0.2
    assert set(batch.targets["change"][:, 3].tolist()) == {-1, 1}


def test_a_roll_and_a_mirror_move_whole_pixels_and_gamma_is_a_power():
    image = torch.randint(256, (1, 3, 8, 16), generator=torch.Generator().manual_seed(0))
    changed = changed_panoramas(image, torch.tensor([[1, 1, 2 * math.pi * 3 / 16, -1, 2]]))
    torch.testing.assert_close(changed, image.roll(3, 3).flip(3) ** 2 / 255, atol=0.01, rtol=0)


def test_the_losses_by_hand():
    square, kite = torch.ones(1, 4), torch.tensor([[1.0, 1, 1, 3]])
    losses = layout_losses(2 * square, torch.tensor([1.5]), square, torch.tensor([1.0]))
    assert [float(loss) for loss in losses.values()] == pytest.approx([0.9, 0.05, 0, 0], abs=1e-6)
    # Two edges turn from (0, -1) and (-1, 0) to (1, -2) and (-2, 1), over the root of 5.
    losses, root = layout_losses(kite, torch.ones(1), square, torch.ones(1)), 5**0.5
    assert float(losses["normal"]) == pytest.approx(0.1 * 2 * (1 - 2 / root) / 4, abs=1e-6)
    assert float(losses["gradient"]) == pytest.approx(0.1 * 2 * (1 - 2 / root + 1 / root) / 4, abs=1e-6)


def test_windows_are_local_and_shifted_and_the_ring_has_no_seam():
    torch.manual_seed(0)
    blocks, tokens = swg_transformer(32, 8, 8, 2, 8, 8), torch.randn(1, 32, 8)
    poked = tokens.index_add(1, torch.tensor([1]), torch.randn(1, 1, 8))
    reached = [(block(tokens) != block(poked)).any(2)[0].nonzero()[:, 0].tolist() for block in blocks]
    assert reached[::2] == [[*range(8)], *[[0, 1, 2, 3, 28, 29, 30, 31]] * 2, [*range(8)]] and reached[1] == [
        *range(32)
    ]
    torch.testing.assert_close(blocks[1](tokens.roll(5, 1)), blocks[1](tokens).roll(5, 1), atol=1e-5, rtol=1e-4)
