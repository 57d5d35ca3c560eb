"""Stored predictions: a model predicts each file once, and its scores are those of predicting them all."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from file_damage import flip
from helpers import SMALL_NET, prepared, read_files, tiny_task, train_here, write_shapes
from kfvision.inference import predictions
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictions import Question, StoredPredictions
from kfvision.inference.predictor import Predictor
from kfvision.inference.scoring import read_scores, score_files, score_test_split
from kfvision.media.images import UnreadableImage
from kfvision.storage import growing_table
from kfvision.workspace import Workspace


@pytest.fixture(scope="module")
def bundle(shapes, tmp_path_factory):
    task = tiny_task(SMALL_NET, "train.max_steps=2")
    return Bundle(train_here(task, prepared(task, shapes, tmp_path_factory.mktemp("trained"))[0]).folder.bundle)


@pytest.fixture
def asked(monkeypatch):
    """A list of files for each model that was loaded to predict."""
    calls, examine = [], Predictor.examine

    def recording(self, files):
        files = list(files)
        calls.append([content for content, _ in files])
        return examine(self, files)

    monkeypatch.setattr(Predictor, "examine", recording)
    return calls


def scored(bundle, dataset):
    return read_scores(score_test_split(bundle, dataset, "Evaluating")).table


def assert_is_as_if_all_were_predicted(table, bundle, dataset):
    plain = score_files(bundle, dataset.test_originals(), 1, "").table
    assert table.select(["key", "path"]) == plain.select(["key", "path"])
    assert bundle.task.class_metrics(table) == bundle.task.class_metrics(plain)
    ours, theirs = ([json.loads(text)["score"] for text in one["prediction"].to_pylist()] for one in (table, plain))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_only_new_files_are_predicted_and_none_after_a_relabelling(bundle, shapes, tmp_path, asked, capsys):
    data, workspace = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "ws"
    scored(bundle, prepared(tiny_task(), data, workspace)[0])
    before = read_files(workspace / "predictions")
    grown = prepared(tiny_task(), write_shapes(data, 10, 500), workspace)[0]
    scored(bundle, grown)
    old, new = asked
    assert new == [one.content for one in grown.test_originals() if int(Path(one.path).stem) >= 500]
    assert f"predicted {len(new)} test images, and reused {len(old)} " in capsys.readouterr().err
    assert before.items() < read_files(workspace / "predictions").items()

    moved = next(one.path for one in grown.test_originals() if one.label == "red")
    (data / moved).rename(data / "blue/moved.png")
    relabelled = prepared(tiny_task(), data, workspace)[0]
    table = scored(bundle, relabelled)
    assert len(asked) == 2 and "blue/moved.png" in table["path"].to_pylist()
    assert_is_as_if_all_were_predicted(table, bundle, relabelled)


def test_a_killed_evaluation_goes_on_and_a_damaged_file_is_predicted_again(bundle, new_dataset, asked, monkeypatch):
    dataset, examine = new_dataset(), Predictor.examine

    def dying(*given):
        yield from list(examine(*given))[:5]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(growing_table, "_ADD_EVERY_S", 0)
        patch.setattr(predictions._Writer, "close", lambda _: None)  # a kill leaves no time to save
        patch.setattr(Predictor, "examine", dying)
        scored(bundle, dataset)
    flip(next(Path(dataset.workspace.store.uri).glob("predictions/*/*.parquet")), 30, 0)
    table = scored(bundle, dataset)
    assert len(asked[1]) == dataset.split_sizes["test"] - 4
    assert_is_as_if_all_were_predicted(table, bundle, dataset)


def test_two_evaluations_at_once_agree(bundle, new_dataset):
    dataset = new_dataset()
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(scored, [bundle] * 2, [dataset] * 2)
    assert one == other and len(one) == dataset.split_sizes["test"]


def test_other_boxes_code_or_resizing_reuse_nothing_and_no_error_is_kept(bundle, shapes, tmp_path):
    workspace, content = Workspace.create(str(tmp_path)), (shapes / "red/0.png").read_bytes()
    boxed, moved, bad = (Question.about(key * 32, [[0, 0, 9, y]]) for key, y in ((b"a", 9), (b"a", 8), (b"b", 9)))
    answers = dict(StoredPredictions(workspace, bundle).predict([(boxed, content), (bad, b"no picture")]))
    assert isinstance(answers[bad], UnreadableImage)
    stored = StoredPredictions(workspace, Bundle(bundle.store)).read({boxed, moved, bad})
    np.testing.assert_equal(stored, {boxed: answers[boxed]})
    edited, resized = Bundle(bundle.store), Bundle(bundle.store)
    edited.code_sha256, resized.recipe["data"]["interpolation"] = "0" * 64, "bicubic"
    assert not any(StoredPredictions(workspace, other).read({boxed}) for other in (edited, resized))
