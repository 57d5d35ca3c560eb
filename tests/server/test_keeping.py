"""The files that a server keeps."""

import random
import threading

import pytest

from helpers import encoded, read_files, texture, wait_for
from kfvision.errors import InputError
from kfvision.inference.batch import UnlabelledFiles
from kfvision.media import IMAGES
from kfvision.server import keeping
from kfvision.server.metrics import Metrics
from kfvision.storage.folder import FolderStore
from live_server import PHOTOS, served
from synthetic_videos import movie, moving
from tiny_tasks import untrained


@pytest.mark.parametrize("place", ["folder", pytest.param("bucket", marks=pytest.mark.tools)])
@pytest.mark.parametrize("task", ["classify", "video"])
def test_what_is_kept_is_data_for_drift_and_suggest(task, place, tmp_path, request):
    bundle = untrained(task, tmp_path / "bundle")
    kept = request.getfixturevalue("s3_root") if place == "bucket" else str(tmp_path / "kept")
    files = [encoded(texture(0), kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")]
    if task == "video":
        frames = [texture(seed, 32, 32) for seed in range(9)]
        gif = encoded(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=50)
        files = [movie(moving(0, "up", count=12, side=48)), gif]
    with served(bundle.store.uri, keep=kept, keep_share=1) as client:
        assert client.post(files=[("any", ("../../a.jpg", one)) for one in [*files, files[0], b"junk"]]).ok
        wait_for(lambda: client.metric("kfvision_kept_files_total", outcome="written") == len(files) + 1, 60)
    listed = UnlabelledFiles(bundle, kept, str(tmp_path / "workspace"))  # as both commands read their --data
    assert sorted(map(listed.read, listed.entries)) == sorted(files) and len(listed.source.entries) == len(files)
    assert listed.predict(listed.entries).counts == {"predicted": len(files), "failed": 0, "reused": 0}


def test_the_share_is_kept(tmp_path):
    keeper = keeping.Keeper(str(tmp_path), 0.1, Metrics())
    keeper._random = random.Random(0)
    for number in range(300):
        keeper.offer(PHOTOS[0] + str(number).encode(), IMAGES)
    wait_for(lambda: not keeper._waiting)
    keeper.close()
    assert 15 <= len(read_files(tmp_path)) <= 45


def test_a_storage_that_hangs_and_then_fails_holds_up_no_request(tmp_path, monkeypatch, capsys):
    def write(*_):
        assert gives_up.wait(60)
        raise OSError("no room")

    bundle, gives_up = untrained("classify", tmp_path / "bundle"), threading.Event()
    monkeypatch.setattr(FolderStore, "write", write)
    monkeypatch.setattr(keeping, "_MOST_FILES", 3)
    with served(bundle.store.uri, keep=str(tmp_path / "kept"), keep_share=1) as client:
        assert all(client.post(data=photo).ok for photo in PHOTOS[:5])
        assert client.metric("kfvision_kept_files_total", outcome="dropped") == 2
        gives_up.set()
        wait_for(lambda: client.metric("kfvision_kept_files_total", outcome="failed") == 3, 60)
        assert client.post(data=PHOTOS[0]).ok
    assert capsys.readouterr().err.count("Files cannot be kept") == 1


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"--keep .* cannot be written"):
        keeping.Keeper(str(tmp_path / "file/kept"), 1, Metrics())
