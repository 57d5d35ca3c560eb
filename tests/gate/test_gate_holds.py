"""Nights on which the gate cannot tell, on real MLflow. Each test has a model name of its own."""

import os
import shlex
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fixed_camera import background, scenes
from helpers import SMALL_NET, encoded, kfvision, prepared, texture, tiny_task, write_files, write_shapes
from kfvision import api
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, KfvisionError
from kfvision.inference import predictor
from kfvision.registry.client import connect
from kfvision.registry.overrule import promote, rollback
from kfvision.registry.versions import Registry, open_model
from kfvision.workspace import Workspace
from kfvision_pipelines.cli import summary
from release_steps import GOOD, POOR, register, release, run_steps, verdict_on

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return str(tmp_path_factory.mktemp("holds") / "my work")


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def run(data, workspace, request):
    def run(*overrides, workspace=workspace):
        return run_steps(tiny_task(SMALL_NET, *GOOD, *overrides, name=run.name), data, workspace)

    run.name = "".join(filter(str.isalnum, request.node.name))[-50:]
    return run


def outcome(result):
    return "{outcome}: {reason}".format(**result["gate"])


def swap(first, second):
    for old, new in ((first, first.with_name("x")), (second, first), (first.with_name("x"), second)):
        old.rename(new)


def save_again(folder, scale=1, but=0):
    for number, path in enumerate(sorted(folder.rglob("*.png"))[but:]):
        with Image.open(path) as image:
            image.resize((image.width * scale, image.height * scale)).save(path.with_name(f"again {number}.png"))
        path.unlink()


def answer_with(monkeypatch, answer_to):
    """Every model gives what this function gives for its predictor and a file's content."""

    def examine(self, files):
        for content, _ in files:
            yield predictor.Examined(answer_to(self, content), np.ones(2, np.float16), np.ones(4, np.float32))

    monkeypatch.setattr(predictor.Predictor, "examine", examine)
    monkeypatch.setattr(
        predictor.Predictor, "predict", lambda self, files, _=(): (answer_to(self, one) for one in files)
    )


def files_of(workspace, name, version):
    with connect(Workspace.create(workspace)) as client:
        source = client.get_model_version_download_uri(name, str(version))
    return Path(source.removeprefix("file://").replace("%20", " ")) / "data/bundle"


def test_a_first_model_that_names_the_commonest_class_is_held_until_the_printed_command(run, data, workspace, capsys):
    shutil.rmtree(data)
    for number in range(150):
        (folder := data / ("rare" if number % 10 == 0 else "usual")).mkdir(parents=True, exist_ok=True)
        texture(number, 48, 48).save(folder / f"{number}.png")
    result = run()
    assert result["metrics"]["top1"] > 0.75 and result["per_class"]["rare"]["recall"] == 0
    assert result["gate"]["outcome"] == "held"
    command = result["gate"]["overrule"]
    assert command in capsys.readouterr().err and "top5" not in Path(result["report"]).read_text()
    assert command in summary.closing(result, [])
    with pytest.raises(InputError, match="has no champion"), open_model(f"models:/{run.name}@champion", workspace):
        pass
    assert "version 1 is the champion" in kfvision(*shlex.split(command)[1:]).stdout
    assert "top5" in result["metrics"]


def test_a_first_model_that_names_the_commonest_class_of_test_is_held_too(run, data, monkeypatch):
    shutil.rmtree(data)
    seeds = iter(range(100))
    for folder, count in {"train/a": 12, "train/b": 8, "test/a": 3, "test/b": 27}.items():
        (data / folder).mkdir(parents=True)
        for seed in islice(seeds, count):
            texture(seed, 48, 48).save(data / folder / f"{seed}.png")
    answer_with(monkeypatch, lambda *_: {"label": "b", "score": 1.0, "top5": []})
    assert outcome(run(*POOR)).startswith("held: top1 is 0.9000, against 0.9000")


@pytest.mark.parametrize("how", ["deleted", "quarantined"])
def test_a_class_that_has_lost_most_of_its_data_is_held(run, data, how):
    assert run()["gate"]["promoted"]
    for path in sorted(data.glob("red/*"))[12:]:
        path.unlink() if how == "deleted" else path.write_bytes(path.read_bytes()[:200])
    result = run("gate.policy=not_worse", "gate.margin=1", "gate.min_samples=5", "data.max_bad=0.5")
    assert outcome(result).startswith("held: 'red' has lost most of its samples: 12 are left of the 40")


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        ("with the version", "have another label"),
        ("nowhere", "labels cannot be compared"),
        ("but most files were saved again", "2 of 2 samples that were 'green'"),
    ],
)
def test_swapped_folders_are_held_from_a_second_workspace(run, data, workspace, tmp_path, monkeypatch, kept, expected):
    assert run()["gate"]["promoted"]
    if kept == "nowhere":  # as in a version of the first release
        (files_of(workspace, run.name, 1) / "samples.parquet").unlink(missing_ok=True)
    elif kept != "with the version":
        save_again(data / "red", but=2), save_again(data / "green", but=2)
    swap(data / "red", data / "green")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/mlflow/mlflow.db")
    result = run("gate.min_samples=3", workspace=tmp_path / "second")
    assert result["gate"]["outcome"] == "held" and expected in result["gate"]["reason"]


@pytest.mark.long
def test_look_alikes_that_only_the_first_workspace_can_tell_apart_are_named(run, workspace, tmp_path, monkeypatch):
    files = enumerate(scenes(60, background("texture", (160, 120)), 0))
    data = write_files(tmp_path / "camera", {f"{'ab'[number % 2]}/{number}.png": encoded(one) for number, one in files})

    def verdict(workspace, *overrides):
        return run_steps(tiny_task(SMALL_NET, *POOR, "gate.min_samples=5", *overrides, name=run.name), data, workspace)

    first = verdict(workspace, "gate.policy=always")
    (data / Dataset.open(f"{workspace}/datasets/{first['dataset']['id']}").paths("train", [0])[0]).unlink()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/mlflow/mlflow.db")
    assert outcome(verdict(tmp_path / "second")).endswith("Run in the workspace that has them.")
    assert verdict(workspace, "gate.margin=0.03")["gate"]["comparison"]["samples"] == first["evaluation"]["samples"]


def test_the_groups_of_a_label_file_reach_the_comparison(run, data):
    paths = sorted(path.relative_to(data) for path in data.glob("*/*"))
    rows = (f"{path},{path.parent},patient {int(path.stem) // 2}\n" for path in paths)
    (data / "labels.csv").write_text("file,label,group\n" + "".join(rows))
    run(*POOR, "data.test_share=0.4", "gate.policy=always")
    verdict = run("data.test_share=0.4")["gate"]
    assert verdict["comparison"]["samples"] == 6 * verdict["comparison"]["groups"] >= 20
    assert verdict["outcome"] == "held" and "groups that each count as one" in verdict["reason"]


def test_evaluate_leaves_out_the_rest_of_a_training_pictures_group(run, data, workspace):
    result = run(*POOR)
    dataset = Dataset.open(f"{workspace}/datasets/{result['dataset']['id']}")
    (trained,), tests = dataset.paths("train", [0]), dataset.paths("test", range(7))
    rows = zip([trained, *tests], "AAABBCCC", strict=True)
    (data / "labels.csv").write_text("file,label,group\n" + "".join(f"{p},{Path(p).parent},{g}\n" for p, g in rows))
    scored = api.evaluate(result["training"]["bundle"], data=data, workspace=workspace).to_dict()
    assert (scored["evaluation"]["trained_on"], scored["unseen"]["samples"]) == (3, 5)


def test_an_own_task_may_number_its_groups(data, tmp_path):
    def dataset_id(kind):
        def find_files(source):
            found = tiny_task().find_files(source)
            found.files = [file._replace(group=kind(int(Path(file.entry.key).stem) // 2)) for file in found.files]
            return found

        task = tiny_task()
        task.find_files = find_files
        return prepared(task, data, tmp_path / "workspace")[0].id

    assert dataset_id(int) == dataset_id(str)


def test_a_floor_that_no_test_sample_can_show_holds_the_model(run, data, workspace):
    first = run(*POOR)
    dataset = Dataset.open(f"{workspace}/datasets/{first['dataset']['id']}")
    trained = set(dataset.paths("train", range(0, dataset.split_sizes["train"], 3)))
    for path in list(data.glob("*/*")):
        name = path.relative_to(data)
        os.renames(path, data / ("test" if str(name) in trained else "train") / name)
    start = f"model.pretrained={first['training']['bundle']}"
    result = run(*POOR, start, "gate.policy=always", "gate.floors={top1: 0.1}")
    assert (result["metrics"], result["evaluation"]["trained_on"]) == ({}, len(trained))
    assert outcome(result).startswith("held: gate.floors names top1")


@pytest.mark.parametrize("start", ["version", pytest.param("bundle", marks=pytest.mark.long)])
def test_a_warm_start_from_another_workspace_inflates_no_score(run, data, workspace, tmp_path, monkeypatch, start):
    first = run(*POOR)
    dataset = Dataset.open(f"{workspace}/datasets/{first['dataset']['id']}")
    paths = dataset.paths("train", range(dataset.split_sizes["train"]))
    trained = {Image.open(data / path).tobytes() for path in paths}
    save_again(data)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/mlflow/mlflow.db")
    source = f"models:/{run.name}/1" if start == "version" else first["training"]["bundle"]
    second = run(*POOR, f"model.pretrained={source}", workspace=tmp_path / "second")
    tests = Dataset.open(f"{tmp_path}/second/datasets/{second['dataset']['id']}").test_originals()
    met = sum(Image.open(data / one.path).tobytes() in trained for one in tests)
    assert second["evaluation"]["unconfirmed"] == met > 0
    scored = api.evaluate(f"models:/{run.name}/2", data=data, workspace=str(tmp_path)).to_dict()
    assert scored["unseen"]["samples"] < 120 - second["dataset"]["splits"]["train"]


def test_files_that_were_saved_again_are_the_samples_that_they_were(run, data, workspace):
    first = run()
    dataset = Dataset.open(f"{workspace}/datasets/{first['dataset']['id']}")
    trained = {
        Image.open(data / path).tobytes() for path in dataset.paths("train", range(dataset.split_sizes["train"]))
    }
    save_again(data)
    second = run("retrain.start=champion")
    tests = [one.path for one in dataset.sibling(second["dataset"]["id"]).test_originals()]
    unseen = sum(Image.open(data / path).tobytes() not in trained for path in tests)
    assert 0 < unseen < len(tests) / 2
    assert second["gate"]["comparison"]["samples"] == second["evaluation"]["samples"] == unseen
    now = dataset.sibling(second["dataset"]["id"])
    vals = now.paths("val", range(now.split_sizes["val"]))
    unseen_vals = sum(Image.open(data / path).tobytes() not in trained for path in vals)
    assert second["training"]["val_metrics"]["samples"] == unseen_vals < len(vals)
    assert (second["gate"]["changes"]["added"], second["gate"]["changes"]["shared_tests"]) == (0, len(tests))
    swap(data / "red", data / "blue")
    assert "have another label" in outcome(run("gate.min_samples=1"))


def test_evaluate_counts_training_pictures_and_gives_the_figures_without_them(run, data, workspace, tmp_path):
    result = run()
    dataset = Dataset.open(f"{workspace}/datasets/{result['dataset']['id']}")
    trained = dataset.paths("train", range(dataset.split_sizes["train"]))
    for path in trained:  # mistakes that only the whole has
        (data / path).rename(data / ("blue" if path.startswith("red") else "red") / path.replace("/", " "))
    save_again(data / "red", scale=2)
    scored = api.evaluate(f"models:/{run.name}/1", data=data, workspace=workspace).to_dict()
    text = summary.closing(scored, [], list(scored["per_class"]))
    assert (scored["evaluation"]["samples"], scored["evaluation"]["trained_on"]) == (120, len(trained))
    assert scored["unseen"]["samples"] == 120 - len(trained)
    assert scored["metrics"]["top1"] < 0.5 < 0.9 < scored["unseen"]["metrics"]["top1"]
    assert f"{len(trained)} that the model trained on" in text and "Unseen" in text and "top5" not in text

    elsewhere = api.evaluate(str(files_of(workspace, run.name, 1)), data=data, workspace=str(tmp_path)).to_dict()
    assert elsewhere["evaluation"]["unconfirmed"] > 0 and elsewhere["unseen"]["samples"] == 120 - len(trained)


def test_evaluate_renames_classes_as_the_training_did_but_finds_the_format_anew(run, data, tmp_path):
    workspace = str(tmp_path / "own")  # the shared one has this dataset's training already, with other reading keys
    (data / "red").rename(data / "crimson")
    write_files(data, {"junk/1.png": b"", "blue/old/1.png": b""})
    keys = "data.merge_classes={crimson: red}", "data.drop_classes=[junk]", "data.exclude=[old]"
    run("data.format=folders", *keys, workspace=workspace)
    paths = sorted((data / "crimson").iterdir())[:5]
    other = write_files(tmp_path / "other", {f"new/{path.name}": path.read_bytes() for path in paths})
    write_files(
        other, {"labels.csv": "".join(f"{path.name},crimson\n" for path in paths).encode(), "old/labels.csv": b""}
    )
    scored = api.evaluate(f"models:/{run.name}/1", data=other, workspace=workspace).to_dict()
    assert scored["evaluation"]["samples"] == 5 and list(scored["per_class"]) == ["red"]


@pytest.mark.parametrize("way", ["rollback", pytest.param("promote", marks=pytest.mark.long), "MLflow"])
def test_going_back_holds_later_models_until_a_person_promotes_a_newer_one(run, data, workspace, way):
    always = "gate.policy=always"
    run(*POOR, always), run(always)
    if way == "rollback":
        rollback(run.name, workspace)
    elif way == "promote":
        promote(f"models:/{run.name}/1", workspace)
    else:
        with connect(Workspace.create(workspace)) as client:
            client.set_registered_model_alias(run.name, "champion", "1")
    assert run("gate.margin=0.5")["gate"]["outcome"] == "held"
    write_shapes(data, 1, first_seed=100)
    assert "until a person promotes a newer version" in outcome(run())
    if way != "MLflow":
        with connect(Workspace.create(workspace)) as client:
            client.delete_model_version(run.name, "2")
    assert "until a person promotes a newer version" in outcome(run(always))
    promote(f"models:/{run.name}/3", workspace)
    assert run(*POOR, always)["gate"]["promoted"]


def test_a_champion_whose_files_are_damaged_is_named_and_the_remedy_works(run, workspace):
    first = run()
    weights = files_of(workspace, run.name, 1) / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\xff")
    second = run(*POOR)
    assert second["model"]["version"] == 2 and second["gate"]["outcome"] == "held"
    assert f"Version 1 of '{run.name}' is not whole" in outcome(second) and "kfvision-" not in outcome(second)
    shutil.rmtree(weights.parent)
    remedy = f"Copy the files of trainings/{first['training']['id']}/bundle"
    with pytest.raises(InputError, match=remedy), open_model(f"models:/{run.name}/1", workspace):
        pass
    shutil.copytree(first["training"]["bundle"], weights.parent)
    assert run(*POOR, "train.seed=1")["gate"]["comparison"]


def test_a_version_is_not_promoted_on_the_scores_of_other_weights_of_its_training(run, workspace):
    assert run("gate.policy=manual")["gate"]["outcome"] == "held"
    with connect(Workspace.create(workspace)) as client:
        client.set_model_version_tag(run.name, "1", "kfvision.weights_sha256", "0" * 64)
    assert outcome(run()).startswith("held: This training is already version 1, with other weights")
    assert run("train.attempt=1")["gate"]["promoted"]


def test_damaged_scores_are_made_again_and_damaged_weights_are_not_registered(new_dataset):
    dataset = new_dataset()
    release(dataset, "first", *GOOD)
    (scores,) = Path(dataset.workspace.store.uri).glob("evaluations/*/scores.parquet")
    whole = scores.read_bytes()
    scores.write_bytes(whole[:300] + bytes([whole[300] ^ 1]) + whole[301:])
    verdict = verdict_on(dataset, "second", *GOOD, "gate.policy=manual")
    assert scores.read_bytes() == whole
    (weights,) = Path(dataset.workspace.store.uri).glob("trainings/*/bundle/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\xff")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        register(verdict)
    with connect(dataset.workspace) as client:
        assert not list(Registry(client, "second").versions())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), shutil.Error([("a", "b", "No space left")])])
def test_a_full_disk_in_register_is_one_message_and_the_next_run_goes_on(run, monkeypatch, error):
    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises(KfvisionError, match=f"No space left.*{tempfile.gettempdir()}"):
        patch.setattr(shutil, "copytree", fail)
        run()
    assert run()["model"]["version"] == 1


class TestAnchor:
    """Real versions, whose scores are set: each misses so many of the red test samples."""

    @pytest.fixture
    def release_missing(self, run, data, workspace, monkeypatch):
        def answer_to(self, content):
            label, rank = ranks[content]
            return {"label": "green" if label == "red" and rank < self.misses else label, "score": 1.0, "top5": []}

        def start(self, bundle):
            self.misses = bundle.recipe["train"]["seed"]

        def release_missing(count, *overrides):
            for path in data.glob("*/*"):
                ranks[path.read_bytes()] = path.parent.name, 99
            tests = prepared(tiny_task(*settings), data, workspace)[0].test_originals()
            for rank, one in enumerate(one for one in tests if one.label == "red"):
                ranks[one.content] = "red", rank
            return outcome(run(*settings, f"train.seed={count}", *overrides))

        ranks, settings = {}, (*POOR, "data.test_share=0.5", "gate.margin=0.06", "gate.max_class_drop=1")
        monkeypatch.setattr(predictor.Predictor, "__init__", start)
        monkeypatch.setattr(predictor.Predictor, "close", lambda _: None)
        answer_with(monkeypatch, answer_to)
        monkeypatch.setattr("kfvision.steps.register.check_package", lambda *_: None)
        return release_missing

    @pytest.mark.parametrize("tags", ["today's", "the first release's"])
    def test_a_slide_through_not_worse_stops_until_a_person_accepts_it(self, release_missing, run, workspace, tags):
        not_worse = "gate.policy=not_worse"
        assert all(release_missing(count, not_worse).startswith("promoted") for count in (0, 1, 3))
        with connect(Workspace.create(workspace)) as client:
            for version in Registry(client, run.name).versions() if tags != "today's" else ():
                Registry(client, run.name).untag(version, "anchor")
        assert release_missing(5, not_worse).startswith("held")
        promote(f"models:/{run.name}/4", workspace)
        assert release_missing(7, not_worse).startswith("promoted")

    def test_an_anchor_whose_code_is_gone_holds_the_model(self, release_missing, tmp_path, monkeypatch):
        (code := tmp_path / "first_net.py").write_text("from small_net import build")
        monkeypatch.syspath_prepend(tmp_path)
        assert release_missing(0, "model.name=first_net:build").startswith("promoted")
        assert release_missing(1, "gate.policy=not_worse").startswith("promoted")
        code.unlink()
        del sys.modules["first_net"]
        assert "cannot be compared with version 1" in release_missing(2, "gate.policy=not_worse")

    def test_a_slide_through_new_classes_stops(self, release_missing, data):
        assert release_missing(0).startswith("promoted")
        write_shapes(data, 12, 500, {"amber": (250, 250, 0)})
        assert release_missing(3).startswith("promoted")
        write_shapes(data, 12, 600, {"black": (0, 0, 0)})
        assert "it must also match version 1" in release_missing(6)
