import pytest

from helpers import kfvision, kfvision_json, options, python_says, write_shapes
from kfvision.errors import Stopped
from kfvision.media import IMAGES, VIDEOS
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.request import Request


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
    shown = kfvision_json("recipes", "classify", *options("train.seed=5"))
    assert shown["parameters"] == 25_557_032 and shown["recipe"]["train"]["seed"] == 5


def test_prepare_names_the_next_command(shapes, tmp_path):
    done = kfvision("prepare", "classify", "--data", shapes, "--workspace", "my ws", cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == f"  kfvision run classify --data {shapes} --workspace 'my ws'"


@pytest.mark.parametrize(("medium", "example"), [(IMAGES, "photo.jpg"), (VIDEOS, "clip.mp4")])
def test_the_suggested_prediction_suits_a_task_of_the_users_own(medium, example):
    result = {"dataset": {"task": "mine:Task"}, "model": {"name": "m", "version": 1}, "gate": {"promoted": True}}
    assert summary.commands_for_version(result, "ws", medium)[0].endswith(f" --workspace ws {example}")


def test_fresh_gives_a_new_attempt():
    usual, fresh = (Request("digits", None, "ws", "", [], fresh=flag).checked_task().recipe for flag in (False, True))
    assert usual.train.attempt == 0 < fresh.train.attempt
    request = Request("digits", None, "ws", "", [], fresh=True)
    with (
        pytest.raises(Stopped, match=r"-o train\.attempt=\d+ in place"),
        request.saying_how_to_resume(request.checked_task()),
    ):
        raise Stopped
    task = request.checked_task()
    assert request.arguments(task)[-2:] == ["-o", f"train.attempt={task.recipe.train.attempt}"]


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("kfvision_pipelines.cli.main", "torch mlflow kfp pyarrow numpy pydantic rich yaml"),
        ("kfvision_pipelines.pipeline", "torch mlflow pyarrow"),
        (
            ", ".join(f"kfvision.steps.{name}" for name in ("snapshot", "prepare", "train", "register")),
            "torch mlflow kfp",
        ),
    ],
)
def test_heavy_libraries_load_only_where_they_are_used(modules, heavy):
    assert python_says(f"import sys, {modules}; print(set(sys.modules) & {set(heavy.split())})") == "set()"
