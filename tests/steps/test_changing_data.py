"""What prepare pays for a change, and what a kill or a change in mid-run does."""

import shutil
import subprocess
import sys

import pytest

from helpers import REPOSITORY, encoded, manifest, prepared, texture, tiny_task, write_files
from kfvision.data.prepared import ingest
from kfvision.data.source import files
from kfvision.errors import SourceChanged
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.storage import open_store
from s3_server import upload


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


def test_a_change_of_one_percent_costs_at_most_three(tmp_path, monkeypatch):
    def photo(seed):
        return encoded(texture(seed, 240, 180), "JPEG")

    def files_of(folder):
        return {
            (path, path.stat().st_ino, path.stat().st_ctime_ns): path.stat().st_size for path in folder.rglob("*.*")
        }

    task, workspace = tiny_task("data.size=160"), tmp_path / "ws"
    data = write_files(tmp_path / "data", {f"{n % 2}/{n}.jpg": photo(n) for n in range(1000)})
    before = {row["key"]: row["split"] for row in manifest(prepared(task, data, workspace)[0])}
    first = files_of(workspace)
    write_files(data, {f"0/{n}.jpg": photo(5000 + n) for n in (0, 2, 4, 6, 2000, 2002, 2004)})
    (data / "1/1.jpg").unlink()
    (data / "1/3.jpg").rename(data / "1/renamed.jpg")
    (data / "1/5.jpg").rename(data / "0/relabelled.jpg")
    read = []
    monkeypatch.setattr(ingest, "read_file", lambda *given: read.append(given) or files.read_file(*given))
    dataset, summary = prepared(task, data, workspace)
    assert (summary["processed"], len(read)) == (7, 9)
    assert sum(size for file, size in files_of(workspace).items() if file not in first) <= 0.03 * sum(first.values())
    assert sum(before.get(row["key"]) == row["split"] for row in manifest(dataset)) == 995
    assert dataset.id == prepared(task, data, tmp_path / "fresh")[0].id


def test_a_killed_prepare_reads_nothing_twice(data, prepared_workspace, tmp_path, capsys):
    script = """
import os, sys, helpers, kfvision.progress, kfvision.data.prepared.ingest as ingest
ingest._CHUNK_FILES, ingest._SAVE_EVERY_S = 50, 0
kfvision.progress.Bar.advance = lambda *_: os.kill(os.getpid(), 9)
helpers.prepared(helpers.tiny_task(), *sys.argv[1:])
"""
    assert (
        subprocess.run(
            [sys.executable, "-c", script, data, tmp_path / "ws"], cwd=REPOSITORY / "tests/support"
        ).returncode
        == -9
    )
    dataset, summary = prepared(tiny_task(), data, tmp_path / "ws")
    assert (dataset.id, summary["processed"]) == (prepared_workspace.id, 70)
    assert "70 new or changed" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["folder", pytest.param("bucket", marks=pytest.mark.tools)])
@pytest.mark.parametrize("change", ["edit", "delete"])
def test_a_change_after_the_listing_stops_the_run_and_the_next_one_is_whole(data, tmp_path, request, place, change):
    uri = str(data) if place == "folder" else upload(data, request.getfixturevalue("s3_root"))
    (part,) = snapshot(tiny_task(), uri, str(tmp_path / "ws"), for_training=False).parts
    store = open_store(uri)
    store.write("red/9.png", encoded(texture(999))) if change == "edit" else store.delete("red/9.png")
    with pytest.raises(SourceChanged, match=r"red/9\.png changed"):
        prepare(part)
    assert not (tmp_path / "ws/datasets").exists()
    assert prepared(tiny_task(), uri, tmp_path / "ws")[0].id == prepared(tiny_task(), uri, tmp_path / "fresh")[0].id


def test_a_file_that_moves_during_the_listing_is_not_seen_in_both_classes(data, tmp_path, monkeypatch):
    listing, moves = files._list_folder, [1]

    def torn(*given):
        if moves:
            shutil.copy(data / "blue/0.png", data / "red/moved.png")
        listed = listing(*given)
        if moves and moves.pop():
            (data / "blue/0.png").unlink()
        return listed

    monkeypatch.setattr(files, "_list_folder", torn)
    summary = prepared(tiny_task(), data, tmp_path / "ws")[1]
    assert not summary["conflicts"] and summary["class_counts"] == {"blue": 39, "green": 40, "red": 41}


def test_the_index_of_a_source_that_keeps_changing_stays_small(data, tmp_path):
    for _ in range(7):
        for path in data.glob("*/*"):
            path.touch()
        assert prepared(tiny_task(), data, tmp_path / "ws")[1]["splits"]["train"]
    assert len(list(tmp_path.glob("ws/sources/*/*.parquet"))) <= 3
