"""One process that uses buckets several times, with other settings, or is interrupted and goes on."""

import threading

import pytest

from helpers import read_files, write_files
from kfvision.storage import open_store
from kfvision.storage.parallel import in_order
from kfvision.storage.retries import deadline_s, retry_deadline
from kfvision.storage.sync import sync
from kfvision.storage.sync.folder_side import FolderSide


def client():
    """It sends nothing."""
    return open_store("s3://bucket").address("")[0].client


def test_new_variables_and_a_rewritten_credentials_file_take_effect(tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    for key in ("first", "other"):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
        assert client().keys().access_key == key
    assert client() is client()
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-3")
    assert client().region == "eu-west-3"


def test_a_retry_deadline_holds_in_the_threads_of_its_block_alone(monkeypatch):
    monkeypatch.setenv("KFVISION_S3_PATIENCE_S", "7")
    with retry_deadline(2):
        assert list(in_order(lambda _: deadline_s(), range(3), threads=2)) == [2, 2, 2]
    assert deadline_s() == 7


def test_an_interrupted_download_leaves_no_thread_and_goes_on(s3_root, tmp_path, monkeypatch):
    files = {f"{number}": b"x" for number in range(10)}
    sync(write_files(tmp_path / "source", files), s3_root)
    write, before = FolderSide.write, set(threading.enumerate())

    def write_until_interrupted(side, key, *more):
        if key == "4":
            raise KeyboardInterrupt
        return write(side, key, *more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(FolderSide, "write", write_until_interrupted)
        sync(s3_root, tmp_path / "target")
    assert kept.tb and set(threading.enumerate()) <= before  # a notebook keeps the traceback too
    assert sync(s3_root, tmp_path / "target").unchanged == 4 and read_files(tmp_path / "target") == files
