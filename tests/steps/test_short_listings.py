"""A listing that lacks files which an earlier prepare read must not become a smaller dataset."""

import os
import shutil
from unittest.mock import patch

import pytest

from helpers import prepared, read_files, tiny_task, write_files, write_shapes
from kfvision.data.source.files import list_source
from kfvision.errors import InputError, KfvisionError
from kfvision.media import VIDEOS
from kfvision.tasks import load_task
from kfvision.workspace import MARKER
from s3_proxy import hiding
from s3_server import upload


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("kfvision.steps.snapshot._PAUSES_S", (0,))


@pytest.fixture
def photos(tmp_path):
    return write_shapes(tmp_path / "photos", 12)


def size_of(data, tmp_path):
    return sum(prepared(tiny_task(), data, tmp_path / "ws")[0].split_sizes.values())


def leaving_out(name, times=99):
    scan, left = os.scandir, [times]

    def short_scan(folder):
        found = list(scan(folder))
        if left[0] and any(one.name == name for one in found):
            left[0] -= 1
            return [one for one in found if one.name != name]
        return found

    return patch("os.scandir", short_scan)


@pytest.mark.parametrize("unseen", ["green/7.png", "green/"])
def test_in_a_bucket(s3_root, proxy, photos, tmp_path, unseen):
    assert size_of(upload(photos, s3_root), tmp_path) == 36
    proxy.rule = hiding(unseen)
    for _ in range(2):  # the first refusal must not make it forget them
        with pytest.raises(KfvisionError, match="incomplete: it lacks green/"):
            size_of(s3_root, tmp_path)
    proxy.rule = lambda _: None
    assert size_of(s3_root, tmp_path) == 36


def test_a_folder_is_listed_again_and_refused_if_it_stays_short(photos, tmp_path):
    size_of(photos, tmp_path)
    with leaving_out("green", times=1):
        assert size_of(photos, tmp_path) == 36
    with leaving_out("green"), pytest.raises(KfvisionError, match=r"it lacks green/0\.png and 11 more"):
        size_of(photos, tmp_path)


def test_files_that_were_deleted_or_are_now_in_a_workspace_are_gone(photos, tmp_path):
    shutil.copytree(write_shapes(tmp_path / "more", 2, first_seed=50) / "red", photos / "red/more")
    assert size_of(photos, tmp_path) == 38
    (photos / "red/more" / MARKER).touch()
    (photos / "blue/3.png").unlink()
    assert size_of(photos, tmp_path) == 35


def test_a_folder_of_frames_is_gone_only_without_its_frames(tmp_path):
    data = write_files(tmp_path, {f"{clip}/{frame}.jpg": b"1" for clip in ("run/a", "run/b") for frame in (1, 2)})
    with leaving_out("b"):
        source = list_source(str(data), None, VIDEOS)
    source.check_are_gone(["run/a/1.jpg", "run/deleted"])
    with pytest.raises(KfvisionError, match=r"it lacks run/b/\d\.jpg"):
        source.check_are_gone(["run/b"])


def test_files_on_a_disk_that_is_not_mounted_are_not_gone(photos, tmp_path):
    (photos / "red/more").symlink_to(write_shapes(tmp_path / "disk", 2, first_seed=50) / "red")
    assert size_of(photos, tmp_path) == 38
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    with pytest.raises(InputError, match="red/more is a link to nothing"):
        size_of(photos, tmp_path)
    (photos / "red/more").unlink()
    assert size_of(photos, tmp_path) == 36


def test_an_image_does_not_lose_its_boxes_because_their_file_is_not_listed(photos, tmp_path):
    images = {f"images/{key}": content for key, content in read_files(photos / "red").items()}
    labels = {f"labels/{number}.txt": b"0 0.5 0.5 0.6 0.6\n" for number in range(12)}
    data = write_files(tmp_path / "boxes", images | labels | {"classes.txt": b"disc\n"})
    task = load_task("detect-small", ["data.val_share=0.2", "data.test_share=0.2"])
    first = prepared(task, data, tmp_path / "ws")[0]
    with leaving_out("7.txt"), pytest.raises(KfvisionError, match=r"it lacks labels/7\.txt"):
        prepared(task, data, tmp_path / "ws")
    (data / "labels/7.txt").unlink()
    assert prepared(task, data, tmp_path / "ws")[0].id != first.id
