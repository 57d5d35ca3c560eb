import json
import re

import pytest

from helpers import kfvision, kfvision_json, options, python_says, write_shapes
from kfvision import pipeline
from kfvision.errors import Stopped
from kfvision.media import IMAGES, VIDEOS
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.main import app
from webhook_receiver import receiving_posts


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "empty").mkdir()
    (folder / "file").write_text("")
    write_shapes(folder / "single", 3, colours={"red": (255, 0, 0)})
    write_shapes(folder / "fine", 3)
    return folder


@pytest.mark.parametrize("command", ["run", "train"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--data", "missing"], "missing does not exist"),
        (["--data", "empty"], "empty is empty"),
        (["--data", "single"], "only one class, 'red'"),
        (["--data", "fine", *options("train.epoch=1")], "Did you mean 'train.epochs'?"),
        (["--data", "fine", *options("train.batch_size=big")], "'train.batch_size' is 'big', but it must be a whole"),
        (["--data", "fine", "--procs", "4", *options("train.batch_size=3")], "too few for 4 workers"),
        (["--data", "fine", "--workspace", "file/ws"], "Choose a writable folder"),
        (["--data", "gs://bucket/photos"], "gs:// addresses are not supported"),
        (["--data", ""], "--data is empty"),
        ([], "--data DIR"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(folders, command, words, expected):
    done = kfvision(command, "classify-small", *words, "--json", status=2, cwd=folders)
    (message,) = done.stderr.splitlines()
    assert message.startswith("error: ") and expected in message and done.stdout == ""
    assert not (folders / "kfvision-workspace").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["predict", "models:/x@champion", "nothing.jpg"], "nothing.jpg does not exist"),
        (["predict", "models:/x@champion", "file"], "has no registry"),
        (["evaluate", "empty", "--data", "fine"], "is not a model"),
        (["ui"], "has no runs"),
    ],
)
def test_the_other_commands_explain_themselves(folders, words, expected):
    assert expected in kfvision(*words, status=2, cwd=folders).stderr


def test_recipes_lists_and_resolves():
    assert {"digits", "classify", "classify-small"} <= {row["name"] for row in kfvision_json("recipes")["recipes"]}
    shown = kfvision_json("recipes", "classify-resnet", *options("train.seed=5"))
    assert shown["parameters"] == 25_557_032 and shown["recipe"]["train"]["seed"] == 5


def test_prepare_names_the_next_command(shapes, tmp_path):
    done = kfvision("prepare", "classify", "--data", shapes, "--workspace", "my ws", cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == f"  kfvision run classify --data {shapes} --workspace 'my ws'"


@pytest.mark.parametrize(("medium", "example"), [(IMAGES, "photo.jpg"), (VIDEOS, "clip.mp4")])
def test_the_suggested_prediction_suits_a_task_of_the_users_own(medium, example):
    result = {"dataset": {"task": "mine:Task"}, "model": {"name": "m", "version": 1}, "gate": {"promoted": True}}
    assert summary.commands_for_version(result, "ws", medium)[0].endswith(f" --workspace ws {example}")


@pytest.mark.parametrize(
    ("promoted", "tracking_uri", "expected"),
    [
        (True, "", ["predict models:/m@champion {} photo.jpg", "ui {}", "serve models:/m@champion {}"]),
        (False, "http://127.0.0.1:5000", ["predict models:/m/2 {} photo.jpg", "serve models:/m/2 {}"]),
    ],
)
def test_a_run_ends_with_the_command_that_serves_its_version(monkeypatch, promoted, tracking_uri, expected):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    result = {"model": {"name": "m", "version": 2}, "gate": {"promoted": promoted}}
    commands = summary.commands_for_version(result, "my ws", IMAGES)
    assert commands == [f"kfvision {line}".format("--workspace 'my ws'") for line in expected]


def test_fresh_gives_a_new_attempt(monkeypatch, capsys):
    attempts = []
    monkeypatch.setattr(pipeline, "train", lambda task, *_: attempts.append(task.recipe.train.attempt) or {})
    for words in (["train", "digits"], ["train", "digits", "--fresh"]):
        app(words, standalone_mode=False)
    assert attempts[0] == 0 < attempts[1]
    assert capsys.readouterr().out.endswith(f"kfvision run digits -o train.attempt={attempts[1]}\n")

    def stop(*_):
        raise Stopped

    monkeypatch.setattr(pipeline, "train", stop)
    assert app(["train", "digits", "--fresh"], standalone_mode=False) == 143
    assert re.search(r"Stopped\. .* -o train\.attempt=\d+ in place", capsys.readouterr().err)


def test_an_unforeseen_failure_shows_no_password_and_reaches_the_webhook(monkeypatch, capsys):
    def fail(*_, **__):
        print("what a library prints")
        raise RuntimeError("no route to postgresql://me:" + "hunter2@db")

    monkeypatch.setattr(pipeline, "snapshot", fail)
    with receiving_posts("127.0.0.1") as (address, posts):
        monkeypatch.setenv("KFVISION_WEBHOOK_URL", address)
        assert app(["run", "digits", "--json"], standalone_mode=False) == 1
        events = list(map(json.loads, posts.read_text().splitlines()))
    out, err = capsys.readouterr()
    assert out == "" and err.endswith("RuntimeError: no route to postgresql://***@db\n")
    assert [event["event"] for event in events] == ["failed"] and "***@db" in events[0]["text"]


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("kfvision_pipelines.cli.main", "torch mlflow kfp pyarrow numpy pydantic rich yaml"),
        ("kfvision_pipelines.pipeline", "torch mlflow pyarrow"),
        ("kfvision.pipeline", "torch mlflow kfp"),
        ("kfvision.api", "torch mlflow kfp scipy"),
    ],
)
def test_heavy_libraries_load_only_where_they_are_used(modules, heavy):
    assert python_says(f"import sys, {modules}; print(set(sys.modules) & {set(heavy.split())})") == "set()"
