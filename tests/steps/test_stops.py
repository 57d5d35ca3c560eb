"""What a stop says is kept. test_worker_faults.py has real workers."""

import os
import signal

import pytest

from helpers import SMALL_NET, TINY, options, tiny_task, write_files
from kfvision.errors import KfvisionError, Stopped
from kfvision.modelarts.outbox import Outbox
from kfvision.steps.train import train
from kfvision.storage import open_store
from kfvision.storage.sync.folder_side import FolderSide
from kfvision.training.checkpoint_files import key_of
from kfvision.training.training_folder import TrainingFolder
from kfvision_pipelines.cli.main import app


def stop(*_, **__):
    os.kill(os.getpid(), signal.SIGTERM)


def said_at_a_stop(capsys, *words):
    assert app(list(map(str, words)), standalone_mode=False) == 143
    return capsys.readouterr().err.splitlines()[-1]


def test_a_command_that_saves_nothing_promises_nothing(monkeypatch, capsys):
    monkeypatch.setattr("kfvision.tasks.load_task", stop)
    assert said_at_a_stop(capsys, "recipes", "digits") == "Stopped before the end."


def test_a_sync_says_that_its_copies_stay(tmp_path, monkeypatch, capsys):
    source, target = write_files(tmp_path / "source", {"a": b"1"}), tmp_path / "target"
    monkeypatch.setattr(FolderSide, "list", lambda *_, **__: stop())
    said = said_at_a_stop(capsys, "sync", source, target)
    assert f"{target} keeps the files that were copied so far" in said


@pytest.mark.parametrize("fresh", [False, True])
def test_a_prepare_vouches_only_for_what_was_written(shapes, tmp_path, monkeypatch, capsys, fresh):
    monkeypatch.setattr("kfvision.data.prepared.shards.ShardWriter.flush", stop)  # in the middle of a save
    words = "train", "digits", "--data", shapes, "--workspace", tmp_path, *options(*TINY, SMALL_NET)
    said = said_at_a_stop(capsys, *words, *["--fresh"] * fresh)
    assert "What has reached the workspace is kept" in said and ("in place of --fresh" in said) == fresh


class Workers:
    """They leave these checkpoints and this status behind when they are ended."""

    def __init__(self, checkpoints, state, step):
        self._checkpoints, self._state, self._step = checkpoints, state, step

    def start(self, folder, *_):
        self._folder = folder
        return self

    def has_ended(self, within_s):
        raise Stopped

    def end(self, grace_s):
        for step in self._checkpoints:
            self._folder.checkpoints.write(key_of(step), b"")
        self._folder.write_status(self._state, self._step, 99, resumed_from_step=0)


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        (Workers([4, 7], "stopped", 7), "Finished work is saved"),
        (Workers([4], "running", 7), "last checkpoint is of step 4, and any later steps are lost"),
        (Workers([4], "running", 4), "last checkpoint is of step 4"),
        (Workers([4], "stopped", 7), "last checkpoint is of step 4"),
        (Workers([], "running", 7), "has no checkpoint"),
    ],
    ids=["saved", "killed", "killed with a stale status", "weights that were not fit to save", "killed early"],
)
def test_a_training_is_called_saved_only_with_its_last_step_in_a_checkpoint(
    new_dataset, monkeypatch, workers, expected
):
    monkeypatch.setattr("kfvision.registry.runs.LiveCurves._keep_sending", lambda _: None)
    monkeypatch.setattr("kfvision.launch.local.Torchrun", workers.start)
    with pytest.raises(Stopped, match=expected) as raised:
        train(tiny_task(SMALL_NET), new_dataset().store.uri)
    assert ("is saved" in str(raised.value)) == ("is saved" in expected)


def test_a_modelarts_job_is_not_called_saved_if_its_output_cannot_be_written(tmp_path):
    folder = TrainingFolder(open_store(str(write_files(tmp_path / "training", {"job.json": b"{}"}))))
    output = open_store(str(write_files(tmp_path, {"output": b"a file"}) / "output/training"))
    with pytest.raises(KfvisionError, match=r"Stopped, but .* may lack the last steps"), Outbox(folder, output):
        raise Stopped
