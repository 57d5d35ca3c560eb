"""Batch prediction: a row for each file, with what `predict` gives for it, and no work that was done before."""

import csv
import json
import random
import shutil
import signal
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

from file_damage import flip
from helpers import SMALL_NET, encoded, kfvision, prepared, texture, tiny_task, train_here, wait_for, write_files
from kfvision import api
from kfvision.errors import InputError
from kfvision.inference import batch
from kfvision.inference.predictor import Predictor
from kfvision.steps.predict import predict_part
from kfvision.storage import growing_table, open_store
from tiny_tasks import TINY_TASKS, untrained


@pytest.fixture(scope="module")
def bundle(shapes, tmp_path_factory):
    task = tiny_task(SMALL_NET, "train.max_steps=2")
    return train_here(task, prepared(task, shapes, tmp_path_factory.mktemp("trained"))[0]).folder.bundle.uri


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path / "photos", {f"day {n % 3}/{n}.png": encoded(texture(n, 40, 40)) for n in range(40)})


@pytest.fixture
def predict(bundle, photos, tmp_path):
    def call(output="out.jsonl", data=photos, model=bundle, **keywords):
        return api.predict(model, data=data, output=tmp_path / output, workspace=tmp_path / "ws", **keywords).batch

    return call


def counts(result):
    return result.predicted, result.reused, result.failed


def rows_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=0.02))


@pytest.mark.parametrize("task", TINY_TASKS)
def test_each_task_has_the_answers_of_predict_in_each_kind_of_table(task, predict, tmp_path):
    untrained(task, tmp_path / "model")
    written = sorted(path for path in TINY_TASKS[task].write(tmp_path / "all").rglob("*.[pjm][np][g4]"))[:3]
    data = write_files(tmp_path / "data", {f"{at}{path.suffix}": path.read_bytes() for at, path in enumerate(written)})
    with api.load_model(tmp_path / "model") as model:
        expected = [
            one | {"path": one["path"].rpartition("/")[2], "error": None}
            for one in model.predict(sorted(data.iterdir()))
        ]
    for name in ("out.jsonl", "out.parquet", "out.csv"):
        predict(name, data, tmp_path / "model")
    rows = rows_in(tmp_path / "out.jsonl")
    assert rows == rounded(expected) and pq.read_table(tmp_path / "out.parquet").to_pylist() == rows
    with (tmp_path / "out.csv").open(newline="") as file:
        for cells, row in zip(csv.DictReader(file), rows, strict=True):
            assert list(cells) == list(row) and cells.pop("error") == ""
            assert all(
                row[key] == (cell if isinstance(row[key], str) else json.loads(cell)) for key, cell in cells.items()
            )


def test_only_files_that_are_new_to_the_model_are_read_and_predicted(predict, photos, monkeypatch):
    assert counts(predict()) == (40, 0, 0)
    read, read_file = [], batch.read_file
    monkeypatch.setattr(batch, "read_file", lambda store, entry: read.append(entry.key) or read_file(store, entry))
    (photos / "day 0/0.png").rename(photos / "renamed.png")
    with monkeypatch.context() as patch:
        patch.delattr(Predictor, "__init__")  # no model is loaded
        assert counts(predict()) == (0, 40, 0)
    write_files(photos, {"day 1/1.png": encoded(texture(99)), "new.png": encoded(texture(100))})
    assert counts(predict()) == (2, 39, 0)
    assert sorted(read) == ["day 1/1.png", "new.png", "renamed.png"]


def test_a_bad_file_is_a_row_and_too_many_stop_it_without_losing_the_work(predict, photos, tmp_path, monkeypatch):
    write_files(photos, {"a.jpg": b"no picture", "copy.jpg": b"no picture", "empty.png": b"", "notes.txt": b"hello"})
    with pytest.raises(InputError, match=r"(?s)3 of the 43 files.*a\.jpg: not an image.*-o data\.max_bad=0\.07$"):
        predict()
    assert not (tmp_path / "out.jsonl").exists()
    assert counts(predict(overrides={"data.max_bad": 0.07})) == (0, 40, 3)
    bad = [row for row in rows_in(tmp_path / "out.jsonl") if row["error"]]
    assert [row["path"] for row in bad] == ["a.jpg", "copy.jpg", "empty.png"] and "label" not in bad[0]

    predict("out.parquet", overrides={"data.exclude": ["copy.jpg"]})  # its first row is the bad one
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.column_names == ["path", "label", "score", "top5", "error"] and table["label"].null_count == 2


def test_a_file_that_goes_while_it_runs_is_a_row_with_its_error(predict, photos, tmp_path, monkeypatch):
    listing = batch.list_source
    monkeypatch.setattr(batch, "list_source", lambda *given: (listing(*given), (photos / "day 0/3.png").unlink())[0])
    assert counts(predict()) == (39, 0, 1)
    assert [row["path"] for row in rows_in(tmp_path / "out.jsonl") if row["error"]] == ["day 0/3.png"]


def test_a_file_that_another_run_meets_first_stops_nothing(predict, photos, monkeypatch):
    listing = batch.list_source

    def overtaken(*given):
        source = listing(*given)
        monkeypatch.undo()
        write_files(photos, {"late.png": encoded(texture(99))})
        predict("other.jsonl")
        return source

    monkeypatch.setattr(batch, "list_source", overtaken)
    assert counts(predict()) == (0, 41, 0)


def test_of_the_models_history_only_what_the_data_needs_is_read_and_damage_is_mended(predict, tmp_path, monkeypatch):
    predict()
    (history,), read, read_table = tmp_path.glob("ws/predictions/*/*.parquet"), [], growing_table.read_table
    monkeypatch.setattr(growing_table, "read_table", lambda *given: read.append(given[1]) or read_table(*given))
    assert counts(predict(data=write_files(tmp_path / "today", {"a.png": encoded(texture(99))}))) == (1, 0, 0)
    assert read and history.name not in read
    for place in (100, history.stat().st_size // 2, history.stat().st_size - 6):  # a key, a value, the footer
        flip(history, place, 0)
        assert counts(predict()) == (40, 0, 0)


def test_parts_share_out_the_files_and_an_archive_gives_the_same_table(predict, bundle, photos, tmp_path):
    parts = [predict_part(bundle, str(photos), str(tmp_path / "ws"), number, 3)["predicted"] for number in range(3)]
    assert sum(parts) == 40 and min(parts) > 0 and counts(predict()) == (0, 40, 0)
    predict("zip.jsonl", shutil.make_archive(tmp_path / "photos", "zip", photos))
    assert rows_in(tmp_path / "zip.jsonl") == rows_in(tmp_path / "out.jsonl")


def test_names_stay_text_in_a_spreadsheet(predict, tmp_path):
    names = ["=1+1.png", "+a.png", "-b.png", "@c.png", 'd,"e"\n.png', "é花.png", "f\udce9.png"]
    predict("out.csv", write_files(tmp_path / "odd", dict.fromkeys(names, encoded(texture(0)))))
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        paths = {row["path"] for row in csv.DictReader(file)}
    assert paths == {"'=1+1.png", "'+a.png", "'-b.png", "'@c.png", 'd,"e"\n.png', "é花.png", "f\\xe9.png"}


def test_a_keypoint_model_predicts_again_only_where_its_boxes_change(predict, tmp_path):
    untrained("keypoints", tmp_path / "poser")
    data = write_files(tmp_path / "two", {"a.png": encoded(texture(0)), "b.png": encoded(texture(1))})
    for boxes, expected in (([], (2, 0, 0)), ([[5, 5, 60, 90]], (1, 1, 0))):
        (tmp_path / "boxes.json").write_text(json.dumps({"a.png": [[0, 0, 50, 50]], "b.png": boxes}))
        assert counts(predict("out.parquet", data, tmp_path / "poser", boxes=tmp_path / "boxes.json")) == expected
        assert [one["box"] for one in pq.read_table(tmp_path / "out.parquet")["persons"].to_pylist()[1]] == boxes


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output": "out.xlsx"}, r"ends in \.parquet"),
        ({"output": "photos"}, r"ends in \.parquet"),
        ({"data": "nowhere"}, "does not exist. Give a folder of images"),
        ({"data": "photos/day 0/0.png"}, "is a single file"),
        ({"overrides": {"data.size": 64}}, "Set only data.max_bad or data.exclude"),
        ({"overrides": {"data.exclude": ["*.png"]}}, "data.exclude leaves no image"),
    ],
)
def test_wrong_input_is_refused_with_a_remedy(predict, tmp_path, monkeypatch, keywords, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        predict(**keywords)


def test_with_files_as_arguments_the_good_ones_are_still_printed(bundle, photos, tmp_path):
    from typer.testing import CliRunner

    from kfvision_pipelines.cli.main import app

    good, bad = str(photos / "day 0/0.png"), str(write_files(tmp_path, {"bad.jpg": b"no"}) / "bad.jpg")
    done = CliRunner().invoke(app, ["predict", bundle, bad, good, "--json"])
    first, second = json.loads(done.stdout)["predictions"]
    assert done.exit_code == 2 and f"{bad} cannot be read: not an image" in done.stderr
    assert first.keys() == {"path", "error"} and second["path"] == good and "label" in second


def test_data_workspace_and_table_may_all_be_in_a_bucket(predict, bundle, photos, s3_root, tmp_path):
    api.sync(str(photos), f"{s3_root}/photos")
    places = {"data": f"{s3_root}/photos", "output": f"{s3_root}/out.jsonl", "workspace": f"{s3_root}/ws"}
    assert [counts(api.predict(bundle, **places).batch) for _ in range(2)] == [(40, 0, 0), (0, 40, 0)]
    predict()
    assert open_store(s3_root).read("out.jsonl") == (tmp_path / "out.jsonl").read_bytes()


_HASTY = """
from kfvision.inference import batch
from kfvision.storage import growing_table
from kfvision_pipelines.cli.main import main
growing_table._ADD_EVERY_S = batch._INDEX_EVERY_S = 0.05
main()
"""


@pytest.mark.faults
def test_killed_at_random_it_ends_with_each_file_once(tmp_path):
    untrained("classify", tmp_path / "model")
    content, chance = encoded(texture(0), "JPEG"), random.Random(0)
    data = write_files(tmp_path / "data", {f"{number}.jpg": content + b"%d" % number for number in range(2500)})
    words = (
        "predict",
        tmp_path / "model",
        "--data",
        data,
        "--output",
        tmp_path / "out.jsonl",
        "--workspace",
        tmp_path / "ws",
    )
    for _ in range(3):
        before = set(tmp_path.glob("ws/predictions/*/*.parquet"))
        with subprocess.Popen([sys.executable, "-c", _HASTY, *words]) as process:
            wait_for(lambda before=before: set(tmp_path.glob("ws/predictions/*/*.parquet")) - before)
            time.sleep(chance.uniform(0, 0.2))
            process.kill()
        assert process.returncode == -signal.SIGKILL and not (tmp_path / "out.jsonl").exists()
    result = json.loads(kfvision(*words, "--json").stdout)["batch"]
    assert result["reused"] >= 3 and result["predicted"] + result["reused"] == 2500
    rows = rows_in(tmp_path / "out.jsonl")
    assert [row["path"] for row in rows] == sorted(path.name for path in data.iterdir())
    assert all(row["score"] == pytest.approx(rows[0]["score"], abs=1e-4) for row in rows)
