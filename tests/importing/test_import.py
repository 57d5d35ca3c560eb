"""`kfvision import` on a tiny FastPose: its version, and the files that it refuses."""

import errno
import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from mlflow import pyfunc
from safetensors.torch import save_file
from typer.testing import CliRunner

from authors_checkpoints import TINY_FASTPOSE, TinyFastPose, picture
from helpers import SHARED_DATA, options, prepared, start_run, texture
from kfvision.api import InputError, evaluate, import_model, load_model
from kfvision.registry.client import connect
from kfvision.registry.versions import Registry
from kfvision.workspace import Workspace
from kfvision_pipelines.cli.main import app
from release_steps import run_steps
from remedies import offered
from synthetic_keypoints import write_figures
from tiny_tasks import TINY_TASKS

TINY = options(*(f"{key}={value}" for key, value in TINY_FASTPOSE.items()))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def state():
    return TinyFastPose().state_dict()


def command(*words, status=0):
    done = CliRunner().invoke(app, list(words))
    assert done.exit_code == status, done.output
    return done.stderr if status else done.stdout


def refusal(*words, recipe="fastpose-coco"):
    message = command("import", recipe, "net.pth", *words, status=2)
    assert not Path("kfvision-workspace").exists()
    return message


def versions():
    with connect(Workspace.create("kfvision-workspace")) as client:
        registry = Registry(client, "poses")
        return sorted(registry.versions()), registry.champion()


def test_a_version_finds_the_joints_where_the_original_does_and_waits_to_be_promoted(state, caplog):
    torch.save(state, "net.pth")
    settings = TINY_FASTPOSE | {"model.flip_test": False}
    result = import_model("fastpose-coco", "net.pth", name="poses", overrides=settings)
    assert not result.imported.allows_commerce and "bars commercial use" in caplog.text

    image = picture("input", (3, 64, 64))
    scores, cells = TinyFastPose()(image[None] / 127.5 - 1)[0].flatten(1).max(1)  # as timm has it for this trunk
    with load_model("models:/poses/1") as model:  # with its margin, this box is the whole image
        ((person,),) = (
            one["persons"] for one in model.predict([image.permute(1, 2, 0).numpy()], boxes=[[[6.4, 6.4, 57.6, 57.6]]])
        )
    x, y, score = torch.tensor(list(person["joints"].values())).T
    assert score.tolist() == pytest.approx(scores.tolist(), abs=1e-3) and (scores > 0).sum() > 8
    for ours, cell in ((x, cells % 16), (y, cells // 16)):  # a peak may move by a quarter of a cell
        assert set((ours - 4 * cell)[scores > 0].tolist()) <= {-1, 0, 1}

    with pytest.raises(InputError, match="has no champion") as refused:
        load_model("models:/poses@champion")
    command(*shlex.split(str(refused.value).rpartition("kfvision ")[2]))
    assert versions()[1].number == 1


@pytest.mark.faults
def test_the_same_file_is_one_version_and_other_weights_leave_the_champion_alone(state):
    torch.save(state, "net.pth")
    words = "import", "fastpose-coco", "net.pth", "--name", "poses", *TINY
    text = command(*words)
    assert "It bars commercial use" in text
    command(*shlex.split(text.rpartition("kfvision ")[2]))

    (weights,) = Path().glob("kfvision-workspace/imports/*/weights.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-9])
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": one for key, one in state.items()}}, "net.pth")
    again = json.loads(command(*words, "--json"))
    assert again["model"] == {"name": "poses", "version": 1, "reused": True}
    command("gc", "--keep-days", "0")
    assert Path(again["bundle"], weights.name).read_bytes() == whole

    torch.save({key: one.half() if one.is_floating_point() else one for key, one in state.items()}, "net.pth")
    assert json.loads(command(*words, "--json"))["model"]["version"] == 2 and versions()[1].number == 1
    assert json.loads(command(*words, "-o", "data.decoder=draft", "--json"))["model"]["version"] == 3


def test_other_joints_than_cocos_need_names():
    torch.save(TinyFastPose(3).state_dict(), "net.pth")
    message = refusal(*TINY)
    assert "net.pth has 3 joints" in message and offered(message) == [["data.joints=[NAME, ...]"]]
    Path("names.txt").write_text("crab\n")
    named = "-o", "data.joints=[left_claw, mouth, right_claw]", "--classes", "names.txt", "--json"
    result = json.loads(command("import", "fastpose-coco", "net.pth", *TINY, *named))
    with load_model(result["bundle"]) as model:
        (crab,) = model.predict([texture(0)])[0]["persons"]
    assert crab["label"] == "crab" and list(crab["joints"]) == ["left_claw", "mouth", "right_claw"]


@pytest.mark.shared_data
def test_a_version_is_served_evaluated_trained_from_and_compared_with(home, state, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))  # MLflow adds the package's code
    torch.save(state, "net.pth")
    text = command("import", "fastpose-coco", "net.pth", "--name", "poses", *TINY)
    data, photo = SHARED_DATA / "coco-tiny", min(SHARED_DATA.glob("coco-tiny/val2017/*.jpg"))
    scores = evaluate("models:/poses/1", data=data)
    assert scores.unseen.samples == scores.evaluation.samples > 20 and "ap" in scores.metrics

    package = pyfunc.load_model(str(next(home.glob("kfvision-workspace/mlflow/**/MLmodel")).parent))
    with load_model("models:/poses/1") as model:
        assert package.predict({"image": [photo.read_bytes()]})[0]["persons"] == model.predict([photo])[0]["persons"]

    command("promote", "models:/poses/1")
    (start,) = offered(text)
    task = TINY_TASKS["keypoints"].task("name=poses", "gate.min_samples=2", *start)
    run = start_run(task, prepared(task, data, "kfvision-workspace")[0])
    assert not run.loaded.not_loaded and torch.equal(run.learner.model.head.bias, state["conv_out.bias"])
    alone = TINY_TASKS["keypoints"].task("model.pretrained=models:/poses/1", "model.squeeze_excite=true")
    assert not run.loaded.missed_keys
    assert start_run(alone, run.dataset).loaded.missed_keys == ["model.squeeze_excite=false"]
    gate = run_steps(task, data, home / "kfvision-workspace")["gate"]
    assert gate["champion"] == 1 and gate["comparison"]["samples"] > 2 and "the champion" in gate["reason"]
    assert "compare the labels" not in gate["reason"] and "cannot be compared" not in gate["reason"]
    assert gate["changes"] is None  # the champion had no dataset, so the report must not say "0 added"
    for version in versions()[0]:
        assert version.tags["starting_weights.licence"] == "alphapose-non-commercial"
        assert version.tags["starting_weights.origin"] == str(home / "net.pth")


class MakesAFile:
    def __reduce__(self):
        return Path.touch, (Path("made"),)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("extra", [Namespace(lr=1), MakesAFile()], ids=["settings", "code"])
def test_a_pickled_object_is_refused_and_not_run(state, extra, is_zip):
    torch.save({"state_dict": state, "extra": extra}, "net.pth", _use_new_zipfile_serialization=is_zip)
    assert "net.pth holds a pickled object" in refusal(*TINY) and not Path("made").exists()


@pytest.mark.parametrize("content", [TinyFastPose, list], ids=["a whole module", "a list"])
def test_saving_only_the_weights_as_the_message_says_works(content):
    torch.save(content(), "net.pth")
    exec("torch.save" + refusal(*TINY).rpartition("torch.save")[2], {"torch": torch, "model": TinyFastPose()})
    command("import", "fastpose-coco", "weights.pth", *TINY)


def test_a_file_that_is_no_whole_checkpoint_is_named(state):
    assert "net.pth is not a file" in refusal()
    torch.save(state, "whole.pth")
    for content in (b"", b"<!DOCTYPE html><title>Quota exceeded</title>", Path("whole.pth").read_bytes()[:-200]):
        Path("net.pth").write_bytes(content)
        assert "net.pth is not a whole checkpoint of PyTorch, as torch.save writes one" in refusal(*TINY)


def test_a_file_that_cannot_be_read_is_named(state, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    torch.save(state, "net.pth")
    monkeypatch.setattr("hashlib.file_digest", fail)
    assert "net.pth cannot be read: Input/output error" in refusal(*TINY)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"duc2.bn.bias": None}, "it has nothing for upsample.2.1.bias"),
        ({"conv_out.weight": None}, "it lacks 'conv_out.weight'"),
        ({"conv_out.bias": torch.zeros(3)}, "its tensor for head.bias is [3], and not [17]"),
        ({"preact.layer1.0.conv2_offset.bias": torch.zeros(18)}, "no place for its backbone.layer1.0.conv2_offset"),
        ({"conv_out.bias": torch.full([17], torch.nan)}, "has weights that are not finite"),
    ],
)
def test_every_tensor_must_fit(state, change, cause):
    torch.save({key: one for key, one in (state | change).items() if one is not None}, "net.pth")
    message = refusal(*TINY)
    assert cause in message and "net.pth" in message


def test_a_wrong_recipe_is_told_the_right_one(state):
    torch.save(state, "net.pth")
    for recipe in ("salience-detr-coco", "classify-small"):
        message = refusal(recipe=recipe)
        assert "net.pth is a checkpoint of FastPose" in message
    right = message.split()[-1].rstrip(".")
    message = refusal(recipe=right)
    assert "does not fit the recipe's FastPose with resnet50.tv_in1k" in message and "set model.name" in message
    command("import", right, "net.pth", *TINY)


def test_weights_of_an_unknown_model_go_to_model_pretrained_and_an_authors_come_from_there_to_import(state, home):
    torch.save(trunk := TinyFastPose().preact.state_dict(), "net.pth")
    assert "is no checkpoint of Salience-DETR, FastPose, GloRe or LGT-Net" in refusal(*TINY)
    save_file(trunk, "trunk.safetensors")
    task = TINY_TASKS["keypoints"].task("model.pretrained=trunk.safetensors")
    dataset, _ = prepared(task, write_figures(home / "data", 12), home / "ws")
    assert torch.equal(start_run(task, dataset).learner.model.backbone.bn1.bias, trunk["bn1.bias"])

    torch.save(state, "net.pth")
    with pytest.raises(InputError, match=r"net\.pth is not a whole safetensors file.*run `kfvision import` on it"):
        start_run(TINY_TASKS["keypoints"].task("model.pretrained=net.pth"), dataset)


@pytest.mark.parametrize(
    ("names", "cause"), [(None, "does not exist"), ("a\na", "'a' twice"), ("a\nb", "has one class")]
)
def test_wrong_class_names_are_refused(state, names, cause):
    torch.save(state, "net.pth")
    if names:
        Path("names.txt").write_text(names)
    assert cause in refusal(*TINY, "--classes", "names.txt")
