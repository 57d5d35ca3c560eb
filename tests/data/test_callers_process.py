"""Reading and preparing data in a caller's process heeds none of its global settings, and leaves nothing behind."""

import csv
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image, ImageFile

from helpers import DALI, encoded, prepared, texture, tiny_task, wait_for, write_shapes
from kfvision.data.labels.tables import read_rows
from kfvision.data.prepared import decoding, shard_reader
from kfvision.media.images import UnreadableImage, read_image


def native_threads():
    return set(Path("/proc/self/task").iterdir())


def test_pillows_settings_change_no_answer_and_stay_as_they_were(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    content = encoded(texture(0))
    assert read_image(content).shape == (120, 160, 3)
    with pytest.raises(UnreadableImage, match="truncated"):
        read_image(content[:-500])
    assert (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS) == (True, 10)


def test_a_long_cell_is_read_and_the_csv_limit_stays():
    limit = csv.field_size_limit()
    (row,) = read_rows(f"a.jpg,{'x' * (limit + 1)}", ",", "labels.csv", lambda _: None)
    assert len(row.cells[1]) == limit + 1 and csv.field_size_limit() == limit


def test_other_output_is_not_dropped_with_the_codecs_messages(capfd):
    with decoding._codec_messages_dropped():
        os.write(2, b"Corrupt JPEG data: premature end of data segment\nfrom another thread\n")
    assert capfd.readouterr().err == "from another thread\n"


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
@pytest.mark.parametrize("decoder", ["pillow", DALI])
def test_a_further_prepare_off_the_main_thread_leaves_no_thread(tmp_path, decoder):
    """After the first, pyarrow keeps a pool of its own."""
    task, data = tiny_task(f"data.decoder={decoder}"), write_shapes(tmp_path / "data", 10)
    first, _ = prepared(task, data, tmp_path / "first")
    before = native_threads()
    with ThreadPoolExecutor(1) as thread:
        second, _ = thread.submit(prepared, task, data, tmp_path / "second").result()
    assert second.id == first.id
    wait_for(lambda: native_threads() <= before, 10)


def test_reading_the_test_files_from_afar_leaves_no_thread(new_dataset, monkeypatch):
    monkeypatch.setattr(shard_reader, "is_across_network", lambda _: True)
    dataset, before = new_dataset(), set(threading.enumerate())
    originals = dataset.test_originals()
    next(originals)
    assert set(threading.enumerate()) - before
    assert len(list(originals)) == dataset.split_sizes["test"] - 1
    wait_for(lambda: set(threading.enumerate()) <= before, 10)
