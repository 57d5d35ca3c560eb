"""Labelled videos, from their layouts on disk to the clips that the model gets."""

import colorsys
import io
import shutil
from random import Random

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from batch_loading import load_batch, stored_frames
from helpers import DALI, encoded, manifest, prepared, write_files
from kfvision.data.loading.plan import PlannedSample, Region
from kfvision.data.prepared.samples import Sample
from kfvision.errors import InputError
from kfvision.models.glore import GlobalReasoning, GloRe, flat_trunk, inflated_trunk, inflated_weights
from kfvision.tasks import load_task
from kfvision.tasks.video.method import motion_maps, shifted_hls
from kfvision.training.intervals import Intervals
from kfvision.training.lr_schedule import LrSchedule
from kfvision.training.optimizer import parameter_groups
from kfvision.training.selection import ModelSelection
from synthetic_videos import movie, moving, number_of, numbered, write_motions

SETTINGS = "data.size=32", "data.crop_share=1", "data.stored_size=32", "data.max_bad=0.5", "data.val_share=0"


def task_with(*overrides):
    return load_task("glore-kinetics", [*SETTINGS, *overrides])


def own_frames(count):
    """Their top rows show the last number throughout, so that no clip is a copy of another's start."""
    frames = numbered(count)
    return [np.concatenate([frames[-1][:4], frame[4:]]) for frame in frames]


def clip(number):
    return movie(own_frames(number + 1))


def labels_of(tmp_path, files, *overrides, data=""):
    dataset, summary = prepared(task_with(*overrides), write_files(tmp_path / "data", files) / data, tmp_path / "ws")
    return {row["path"]: (row["label"].strip('"'), row["split"]) for row in manifest(dataset)}, summary


def test_kinetics_csv(tmp_path):
    heading = "label,youtube_id,time_start,time_end,split,is_cc\n"
    train = '"air drumming",-_aB,5,15,train,0\n"cut, dry",-_Ab,417.0,427.0,train,0\njump,gone,1,11,train,0\n'
    files = {
        "csv/train.csv": (heading + train).encode(),
        "csv/validate.csv": (heading + "air drumming,xyz,0,10,validate,0\n").encode(),
        "csv/test.csv": b"youtube_id,time_start,time_end,split\nt,0,10,test\n",
    }
    names = "train/-_aB_000005_000015.mp4", "train/-_Ab_000417_000427.mp4", "v/xyz.mp4", "test/t_000000_000010.mp4"
    labels, summary = labels_of(tmp_path, files | {name: clip(at) for at, name in enumerate(names)})
    assert labels == dict(
        zip(names, [("air drumming", "train"), ("cut, dry", "train"), ("air drumming", "test")], strict=False)
    )
    assert summary["quarantined"] == [
        {"path": "gone_000001_000011", "reason": "csv/train.csv lists it in line 4, but its video is not there"}
    ]


def test_ucf101_lists_by_fold(tmp_path):
    names = "Archery/v_Archery_g01_c01.avi", "Archery/v_Archery_g02_c01.avi", "Biking/v_Biking_g01_c01.avi"
    files = {f"UCF-101/{name}": movie(own_frames(at + 2), "avi", "mpeg4") for at, name in enumerate(names)}
    files["lists/classInd.txt"] = b"1 Archery\r\n2 Biking\r\n"
    for fold in (1, 2):
        files[f"lists/trainlist0{fold}.txt"] = f"{names[2 - fold]} 1\r\n{names[2]} 2\r\n".encode()
        files[f"lists/testlist0{fold}.txt"] = f"{names[fold - 1]}\r\n".encode()
    for fold in (1, 2):
        expected = {
            f"UCF-101/{name}": (name.split("/")[0], "test" if at == fold - 1 else "train")
            for at, name in enumerate(names)
        }
        assert labels_of(tmp_path, files, f"data.fold={fold}")[0] == expected
    with pytest.raises(InputError, match=r"no lists for data\.fold 3"):
        labels_of(tmp_path, files, "data.fold=3")


def test_ucf101_lists_find_converted_videos_and_must_fit_their_folders(tmp_path):
    files = frames_in("raw/A/v_A_g01_c01", 2) | frames_in("raw/v_B_g01_c01", 3) | frames_in("raw/A/v_A_g02_c01", 4)
    files |= {"trainlist01.txt": b"A/v_A_g01_c01.avi 1\nB/v_B_g01_c01.avi 2", "testlist01.txt": b"A/v_A_g02_c01.avi"}
    for data in ("", "trainlist01.txt"):
        assert sorted(labels_of(tmp_path, files, data=data)[0].values()) == [
            ("A", "test"),
            ("A", "train"),
            ("B", "train"),
        ]
    with pytest.raises(InputError, match="folders are not the numbered classes"):
        labels_of(tmp_path, {"trainlist01.txt": b"A/v_A_g01_c01.avi 1\nA/v_A_g02_c01.avi 2"})


def test_a_kinetics_csv_for_val_beside_class_folders_for_train(tmp_path):
    files = {"train/a/1.mp4": clip(1), "train/b/2.mp4": clip(2), "val/x.mp4": clip(3)}
    files["val.csv"] = b"label,youtube_id,time_start,time_end,coarse\nc,x,1e1,20,a"
    assert sorted(labels_of(tmp_path, files, "data.label_column=coarse")[0].values()) == [
        ("a", "test"),
        ("a", "train"),
        ("b", "train"),
    ]


def test_a_plain_table_a_file_without_a_suffix_and_a_poster(tmp_path):
    table = b"video,label,split\na.mov,x,train\nb,y,train\nc,x,test\n"
    files = {"labels.csv": table, "a.mov": clip(1), "b.mp4": clip(2), "c": clip(3), "posters/1.png": b""}
    labels, summary = labels_of(tmp_path, files)
    assert labels == {"a.mov": ("x", "train"), "b.mp4": ("y", "train"), "c": ("x", "test")}
    assert "posters/1.png" in summary["notes"][0]


def frames_in(folder, count, name="{}.png"):
    return {
        f"{folder}/{name.format(at + 1)}": encoded(Image.fromarray(one)) for at, one in enumerate(own_frames(count))
    }


@pytest.mark.parametrize("is_zipped", [False, True])
def test_folders_of_frames(tmp_path, is_zipped):
    files = frames_in("train/a/one", 12) | frames_in("train/b/two", 9, "img_{:05}.png") | frames_in("test/a/three", 3)
    files |= (
        frames_in("train/b/flow", 2, "x_{}.png")
        | frames_in("train/b/flow", 2, "y_{}.png")
        | {"train/a/one/._1.png": b""}
    )
    data = write_files(tmp_path / "data", files)
    given = shutil.make_archive(tmp_path / "data", "zip", data) if is_zipped else data
    dataset, summary = prepared(task := task_with("data.stored_interval=1"), given, tmp_path / "ws")
    assert {row["path"]: row["frames"] for row in manifest(dataset)} == {
        "train/a/one": 12,
        "train/b/two": 9,
        "test/a/three": 3,
    }
    assert "not one series (x_1.png, y_1.png)" in summary["quarantined"][0]["reason"] and not summary["notes"]
    split = dataset.split("train")
    for row in split.rows([0, 1]):
        stored = stored_frames(split, row, range(row.sample.frames))
        assert [number_of(Image.open(io.BytesIO(file))) for file in stored] == list(range(row.sample.frames))
    if not is_zipped:
        (data / "train/a/one").rename(data / "train/a/renamed")
        assert prepared(task, data, tmp_path / "ws")[1]["processed"] == 0
        (data / "train/b/two/img_00009.png").unlink()
        assert prepared(task, data, tmp_path / "ws")[1]["processed"] == 1


def test_the_audit_quarantines_and_finds_a_video_that_was_encoded_again(tmp_path):
    data = write_motions(tmp_path / "data/train", 3, side=64)
    again = movie(moving(0, "up", side=64), "webm", "libvpx-vp9")
    write_files(data.parent, {"test/up/again.webm": again, "train/up/cut.mp4": clip(9)[:200]})
    summary = prepared(task_with(), data.parent, tmp_path / "ws")[1]
    assert [one["path"] for one in summary["quarantined"]] == ["train/up/cut.mp4"]
    assert summary["leaks"] == [{"path": "train/up/0.mp4", "same_as": "test/up/again.webm", "near": True}]


@pytest.fixture
def counting(tmp_path):
    files = {"train/a/long.mp4": clip(99), "train/b/short.mp4": clip(12), "test/a/one.mp4": clip(0)}
    return write_files(tmp_path / "data", files)


@pytest.mark.parametrize("encoding", ["compressed", "raw"])
@pytest.mark.parametrize("loader", ["torch", DALI])
def test_both_loaders_serve_the_frames_of_the_plan(tmp_path, counting, loader, encoding):
    task = task_with(f"data.encoding={encoding}")
    split, method = prepared(task, counting, tmp_path / "ws")[0].split("train"), task.method(["a", "b"])
    planned = []
    for seed, row in enumerate(split.rows([0, 1] * 40)):
        plan = method.plan_training(row.sample, Random(seed))
        assert len({view._replace(frame=0) for view in plan.views}) == 1
        whole = tuple(view._replace(crop=Region(0, 0, 32, 64), flip=False) for view in plan.views)
        planned.append(PlannedSample(row, plan._replace(views=whole)))
    images = load_batch(split, planned, loader).images.permute(0, 2, 3, 1)
    seen = {tuple(map(number_of, frames)) for frames in images.numpy().reshape(-1, 8, 32, 32, 3)}
    assert seen == {(0, 0, 4, 4, 8, 8, 12, 12), *(tuple(range(start, start + 57, 8)) for start in range(0, 41, 4))}


def test_a_damaged_frame_in_a_shard_is_noticed(tmp_path, counting):
    dataset = prepared(task_with(), counting, tmp_path / "ws")[0]
    (row,) = (split := dataset.split("train")).rows([0])
    shard = tmp_path / "ws/shards" / dataset.form.id / row.position.shard
    for offset in (row.position.length - 9, 5):
        content = bytearray(shard.read_bytes())
        content[row.position.offset + offset] ^= 1
        shard.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            stored_frames(split, row, [0] if offset == 5 else [row.sample.frames - 1])


def test_several_clips_and_crops_cover_the_video():
    method = task_with("data.test_clips=3", "data.test_crops=3").method(["a", "b"])
    views = method.plan_inference(Sample(None, (32, 64), (32, 64), frames=25)).views
    assert [(view.frame, view.window.left) for view in views[::8]] == [
        (at, left) for at in (0, 5, 10) for left in (0, 16, 32)
    ]
    assert views[-1].frame == 24 and len(method.plan_inference(Sample(None, (32, 32), (32, 32), frames=1)).views) == 8


def test_colour_shifts_are_those_of_colorsys():
    pixels = torch.randint(256, (2, 1, 3, 1, 50), generator=torch.Generator().manual_seed(0)).float()
    pixels[..., :3] = torch.tensor([0.0, 90, 255])
    shifts = torch.tensor([[-30.0, 35, -25], [200, -20, 10]])
    for before, after, (hue, light, strength) in zip(pixels, shifted_hls(pixels, shifts), shifts.tolist(), strict=True):
        for old, new in zip(before[0, :, 0].T.tolist(), after[0, :, 0].T.tolist(), strict=True):
            own = np.add(colorsys.rgb_to_hls(*np.divide(old, 255)), (hue / 360, light / 255, strength / 255))
            assert new == pytest.approx(
                np.multiply(colorsys.hls_to_rgb(own[0] % 1, *own[1:].clip(0, 1)), 255), abs=0.01
            )


def test_motion_maps_show_a_change_and_nothing_of_the_scene():
    clip = torch.zeros(1, 2, 3, 6, 6)
    clip[0, 1, :, 2, 3] = 12
    # In grey, one pixel of 36 lies 18 from its mean, so the variance is 9. The blur shares it among nine pixels.
    expected = torch.zeros(6, 6)
    expected[1:4, 2:5] = (36 / (9 + 9) ** 0.5) ** 0.5 / 9
    scene = torch.randint(200, (3, 6, 6), generator=torch.Generator().manual_seed(0))
    for shown in (clip, (clip + scene).byte(), 255 - clip):
        torch.testing.assert_close(motion_maps(shown), (expected - expected.mean()).expand(1, 1, 3, 6, 6))
    with pytest.raises(InputError, match="two frames"):
        load_task("video-small", ["data.clip_frames=1"])


@pytest.mark.parametrize("name", ["resnet18", "resnet26d"])
def test_an_inflated_trunk_gives_a_still_clip_the_maps_of_its_picture(name):
    torch.manual_seed(0)
    resnet, picture = timm.create_model(name, zero_init_last=False).eval(), torch.randn(1, 3, 32, 32)
    model = GloRe(inflated_trunk(timm.create_model(name), 0), 2).eval()
    model.load_state_dict(inflated_weights(GloRe(flat_trunk(resnet), 2).state_dict(), model.state_dict()))
    model.ending.register_forward_hook(lambda _, __, maps: seen.append(maps))
    with torch.no_grad():
        seen = []
        model(picture[:, :, None].expand(-1, -1, 32, -1, -1))
        torch.testing.assert_close(seen[0][:, :, 8], resnet.forward_features(picture), rtol=1e-3, atol=1e-4)


def test_the_reasoning_unit_follows_its_formula():
    torch.manual_seed(0)
    unit, maps = GlobalReasoning(16).eval(), torch.randn(1, 16, 2, 3, 3)
    assert torch.equal(unit(maps), maps)
    torch.nn.init.ones_(unit.norm.weight)
    x = maps[0].flatten(1)
    phi, b, e = (layer.weight.flatten(1) for layer in (unit.to_states, unit.to_nodes, unit.back))
    v = (phi @ x) @ (b @ x).T
    z = unit.across_states.weight @ (v + v @ unit.across_nodes.weight.T).relu()
    torch.testing.assert_close(unit(maps)[0].flatten(1), x + e @ z @ (b @ x) / 1.0001**0.5, rtol=1e-4, atol=1e-3)


def test_the_published_groups_and_schedule():
    task = load_task("glore-kinetics")
    with torch.device("meta"):
        groups = parameter_groups(task.recipe.optimizer, task.method(["a", "b"]).build_model())
    counts = {(group["lr_scale"], group["weight_decay"]): len(group["params"]) for group in groups}
    assert (counts[0.5, 1e-4], counts[0.5, 0]) == (32, 16)  # in 16 blocks: a kernel and a scale, and a bias
    schedule = LrSchedule(intervals := Intervals(task.recipe, 240_000), ModelSelection(task))
    assert intervals.steps * 64 == 24_000_000
    rates = [schedule.lr(step) for step in (1, 1500, 168_750, 168_751, 243_751, 318_751)]
    assert rates == pytest.approx([0.005, 0.05, 0.05, 0.005, 0.0005, 0.00005], rel=0.01)
