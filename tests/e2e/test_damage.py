"""A damaged file changes no result: it is made again, or refused with a remedy that works."""

import shutil
import tarfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import small_net
from batch_loading import stored_files
from file_damage import cut, flip, flip_after
from helpers import (
    SMALL_NET,
    TINY,
    curve,
    kfvision,
    kfvision_json,
    options,
    prepared,
    read_files,
    start_run,
    tiny_task,
    train_here,
    write_shapes,
)
from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.errors import InputError
from kfvision.gate.retraining import remember_dataset, weigh_changes
from kfvision.inference.bundle import Bundle
from kfvision.inference.weights import read_weights, write_bundle
from kfvision.launch.spec import describe_job
from kfvision.models import hub
from kfvision.steps import train as train_step
from kfvision.steps.commit import commit
from kfvision.steps.snapshot import snapshot
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.training.distributed import World
from kfvision.training.loop import train
from kfvision.training.outcome import write_outcome
from kfvision.training.run import Run
from kfvision.training.training_folder import TrainingFolder
from stored_workspace import STORED

QUICK = SMALL_NET, "train.max_steps=3"


@pytest.fixture
def data(tmp_path):
    return write_shapes(tmp_path / "data", 10)


@pytest.fixture
def dataset(data, tmp_path):
    return prepared(tiny_task(), data, tmp_path / "ws")[0]


@pytest.fixture
def trained(monkeypatch):
    """The train step, with its one worker in this process and without MLflow."""

    def run_worker(folder, *_):
        run = Run(folder, World(device=torch.device("cpu")))
        train(run, lambda: False)
        folder.write_result(write_outcome(run))
        return 0

    monkeypatch.setattr(train_step, "run_workers", run_worker)
    monkeypatch.setattr(train_step.LiveCurves, "_send", lambda *_: None)
    return lambda task, dataset: train_step.train(task, dataset.store.uri, group_for=nullcontext).summary["training"]


def pixels(dataset):
    split = dataset.split("train")
    return stored_files(split)


def flip_sample(dataset, number):
    position = dataset.split("train").rows([number])[0].position
    flip(dataset.workspace.shards(dataset.form.id).local_path(position.shard), position.offset + 100)


def test_a_sample_that_is_damaged_after_its_first_read_is_refused(dataset):
    split = dataset.split("train")
    stored_files(split, rows := split.rows([0]))
    flip_sample(dataset, 0)
    with pytest.raises(InputError, match=rows[0].position.shard):
        stored_files(split, rows)


def test_the_next_prepare_stores_all_damaged_samples_of_a_shard_anew_and_no_others(data, dataset, tmp_path):
    expected = pixels(dataset)
    for number in (0, 5, 9):
        flip_sample(dataset, number)
    with pytest.raises(InputError, match="Run again"):
        pixels(dataset)
    again, summary = prepared(tiny_task(), data, tmp_path / "ws")
    assert (again.id, summary["processed"], pixels(again)) == (dataset.id, 3, expected)


def test_damage_between_two_steps_of_prepare_loses_no_sample(data, dataset, tmp_path):
    taken = snapshot(tiny_task(), str(data), str(tmp_path / "ws"), for_training=False)
    cut(next(tmp_path.glob(f"ws/shards/{dataset.form.id}/*.parquet")))
    with pytest.raises(InputError, match="Start the run again"):
        commit(taken.uri)
    assert prepared(tiny_task(), data, tmp_path / "ws")[0].id == dataset.id


def test_damage_to_an_unpacked_archive_quarantines_nothing(data, tmp_path):
    archive, task = shutil.make_archive(data, "gztar", data), tiny_task("data.size=24")
    prepared(tiny_task(), archive, tmp_path / "ws")
    flip(max(tmp_path.glob("ws/sources/*/**/*"), key=lambda path: path.stat().st_size))
    with pytest.raises(InputError, match="Run again"):
        prepared(task, archive, tmp_path / "ws")
    assert prepared(task, archive, tmp_path / "ws")[0].id == prepared(task, data, tmp_path / "other")[0].id


def test_a_damaged_stored_recipe_is_refused_and_stored_again(data, tmp_path):
    task = tiny_task("optimizer.lr=1e-5", name="żółw")
    path = Path(snapshot(task, str(data), str(tmp_path / "ws"), for_training=False).recipe_uri)
    flip_after(path, b"batch_size: 1")
    with pytest.raises(InputError, match="Start the run again"):
        load_task(str(path))
    assert load_task(str(shutil.copy(path, path.with_name("mine.yaml")))).recipe.train.batch_size == 17
    snapshot(task, str(data), str(tmp_path / "ws"), for_training=False)
    assert load_task(str(path)).recipe == task.recipe


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_the_samples_of_a_damaged_index_are_stored_again(data, dataset, tmp_path, damage):
    expected, originals = pixels(dataset), list(dataset.test_originals())
    for index in list(tmp_path.glob("ws/shards/*/*.parquet")):
        damage(index)
    again = prepared(tiny_task(), data, tmp_path / "ws")[0]
    assert (again.id, pixels(again), list(again.test_originals())) == (dataset.id, expected, originals)
    assert prepared(tiny_task(), data, tmp_path / "ws")[1]["processed"] == 0


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("bundle/bundle.json", cut),
        ("bundle/bundle.json", lambda path: flip_after(path, b'"gree')),
        ("bundle/weights.safetensors", lambda path: flip(path, -40)),
        ("bundle/weights.safetensors", Path.unlink),
        ("bundle/trained_keys.safetensors", flip),
        ("bundle", shutil.rmtree),
        ("result.json", lambda path: flip_after(path, b'"steps": ')),
    ],
)
def test_a_damaged_model_is_written_again_from_its_checkpoint(dataset, trained, name, damage):
    first = trained(task := tiny_task(*QUICK), dataset)
    expected = read_files(bundle := Path(first["bundle"]))
    damage(bundle.parent / name)
    again = trained(task, dataset)
    assert (again["reused"], again["resumed_from_step"], again["steps"]) == (False, 3, 3)
    assert read_files(bundle) == expected and trained(task, dataset)["reused"]


def test_without_its_checkpoints_a_damaged_model_is_trained_again(dataset, trained):
    expected = read_files(bundle := Path(trained(task := tiny_task(*QUICK), dataset)["bundle"]))
    shutil.rmtree(bundle.parent / "checkpoints")
    flip(bundle / "weights.safetensors", -1)
    assert trained(task, dataset)["resumed_from_step"] == 0 and read_files(bundle) == expected


@pytest.mark.parametrize("name", ["job.json", "trained_keys.safetensors"])
def test_a_finished_trainings_small_files_are_mended_without_workers(dataset, trained, name):
    path = Path(trained(task := tiny_task(*QUICK), dataset)["bundle"]).parent / name
    expected = path.read_bytes()
    flip(path)
    assert trained(task, dataset)["reused"] and path.read_bytes() == expected


def test_a_stopped_training_resumes_to_the_same_weights_though_all_its_records_are_damaged(new_dataset, trained):
    task, dataset = tiny_task(SMALL_NET, "train.max_steps=6"), new_dataset()
    stopped = train_here(task, dataset, stop_after=3)
    stopped.folder.write_status("stopped", 3, 6)
    for path in Path(stopped.folder.store.uri).rglob("*.json"):
        cut(path)
    resumed = trained(task, dataset)
    assert resumed["resumed_from_step"] == 3 and 6 in curve(stopped, "loss")
    assert resumed["weights_sha256"] == trained(task, new_dataset())["weights_sha256"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("bundle.json", lambda path: flip_after(path, b'"gree')),
        ("bundle.json", lambda path: flip_after(path, b'"size": 3')),
        ("bundle.json", lambda path: flip_after(path, b'"line')),
        ("trained_keys.safetensors", lambda path: flip(path, -1)),
    ],
)
def test_a_bundle_from_before_checksums_is_checked_against_its_workspace(tmp_path, trained, name, damage):
    with tarfile.open(STORED / "0.1.0/workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (path,) = tmp_path.glob("workspace/trainings/*/bundle")
    task, before = load_task(str(tmp_path / "classify.yaml"), ["train.attempt=1"]), Bundle(open_store(str(path)))
    dataset, keys = Dataset.open(f"{tmp_path}/workspace/datasets/{before.lineage['dataset_id']}"), before.trained_keys()
    assert trained(task, dataset)["reused"]
    damage(path / name)
    after = Bundle(open_store(trained(task, dataset)["bundle"]))
    assert (after.id, after.task.recipe.data, after.trained_keys()) == (before.id, before.task.recipe.data, keys)


def test_weights_of_every_type_pass_their_check(tmp_path):
    types = torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool
    weights = {f"{kind} {shape}": torch.ones(shape).to(kind) for kind in types for shape in ((), (0,), (2, 3))}
    recipe, keys = tiny_task().recipe.model_dump(mode="json"), torch.zeros(0, 32, dtype=torch.uint8).numpy()
    assert read_weights(write_bundle(open_store(str(tmp_path)), weights, recipe, ["a"], keys, {})).keys() == set(
        weights
    )


@pytest.mark.parametrize("kind", ["file", "bundle", "resume"])
def test_a_damaged_copy_of_starting_weights_is_refused_by_workers_and_made_again(dataset, tmp_path, kind):
    earlier = train_here(tiny_task(*QUICK), dataset)
    save_file(small_net.build(3).state_dict(), tmp_path / "mine.safetensors")
    setting = {
        "file": f"model.pretrained={tmp_path}/mine.safetensors",
        "bundle": f"model.pretrained={earlier.folder.bundle.uri}",
        "resume": f"train.resume_from={earlier.job.id}@last",
    }[kind]
    first = start_run(task := tiny_task(SMALL_NET, setting), dataset)
    flip(dataset.workspace.weights().local_path(first.job.start.key), -2)
    with pytest.raises(InputError, match="damaged"):
        Run(first.folder, World(device=torch.device("cpu")))
    again = start_run(task, dataset)
    assert again.job == first.job
    torch.testing.assert_close(again.learner.model.state_dict(), first.learner.model.state_dict(), atol=0, rtol=0)


def test_a_damaged_bundle_is_never_kept_as_a_starting_point(dataset):
    bundle = train_here(tiny_task(*QUICK), dataset).folder.bundle
    flip(bundle.local_path("trained_keys.safetensors"))
    with pytest.raises(InputError, match=r"trained_keys\.safetensors is damaged"):
        describe_job(tiny_task(SMALL_NET, f"model.pretrained={bundle.uri}"), dataset)


@pytest.mark.parametrize("damage", [lambda path: flip(path, -2), cut], ids=["flipped", "cut"])
@pytest.mark.parametrize("source", ["true", "hf-hub:timm/test_resnet.r160_in1k"])
def test_damaged_published_weights_are_fetched_again_or_refused(dataset, tmp_path, monkeypatch, source, damage):
    def download(*_):
        if not on_hub.exists():
            raise InputError("The hub is out of reach.")
        return on_hub

    save_file(small_net.build(3).state_dict(), on_hub := tmp_path / "model.safetensors")
    monkeypatch.setattr(hub, "_download", download)
    job = describe_job(task := tiny_task(f"model.pretrained={source}"), dataset)
    damage(path := dataset.workspace.weights().local_path(job.start.key))
    assert describe_job(task, dataset) == job and path.read_bytes() == on_hub.read_bytes()

    on_a_stick = on_hub.rename(tmp_path / "carried")
    damage(path)
    with pytest.raises(InputError, match=r"in1k\.safetensors.*(Put the first file there again|Replace)"):
        describe_job(task, dataset)
    shutil.copy(on_a_stick, path)
    assert describe_job(task, dataset) == job


def test_published_weights_that_were_changed_on_purpose_are_taken_once_their_record_is_deleted(dataset, monkeypatch):
    path = dataset.workspace.weights().local_path("me--mine.safetensors")
    path.parent.mkdir()
    save_file(weights := small_net.build(3).state_dict(), path)
    monkeypatch.setattr(hub, "_download", lambda *_: path)
    first = describe_job(task := tiny_task(SMALL_NET, "model.pretrained=hf-hub:me/mine"), dataset)
    save_file(weights | {"head.bias": torch.zeros(3)}, path)
    with pytest.raises(InputError, match="on purpose, delete") as refusal:
        describe_job(task, dataset)
    Path(str(refusal.value).rpartition("delete ")[2].removesuffix(".")).unlink()
    assert describe_job(task, dataset).id != first.id


@pytest.mark.parametrize("damaged", ["retraining/*.json", "datasets/*/manifest.parquet", "shards/originals/*.tar"])
def test_a_run_is_not_skipped_in_favour_of_something_damaged(data, dataset, tmp_path, damaged):
    recipe = tiny_task("retrain.min_changed=50").recipe
    remember_dataset(recipe, dataset)
    (path,) = (tmp_path / "ws").glob(damaged)
    grown = prepared(tiny_task(), write_shapes(data, 1, first_seed=10), tmp_path / "ws")[0]
    assert weigh_changes(recipe, grown)["skipped"]
    if path.suffix == ".tar":
        path.unlink()
    else:
        cut(path)
    assert weigh_changes(recipe, grown) is None


@pytest.mark.faults
@pytest.mark.long
def test_the_remedy_for_a_damaged_model_works_on_the_command_line(data, tmp_path):
    command = "train", "digits", "--data", data, "--workspace", tmp_path / "ws", *options(*TINY, "train.max_steps=3")
    expected = read_files(bundle := Path(kfvision_json(*command)["training"]["bundle"]))
    cut(bundle / "bundle.json")
    assert "repeat the command that trained it" in kfvision("predict", bundle, data / "red/0.png", status=2).stderr
    assert kfvision_json(*command)["training"]["resumed_from_step"] == 3 and read_files(bundle) == expected
    assert TrainingFolder(open_store(str(bundle.parent))).read_status()["state"] == "finished"


@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_a_model_that_no_checkpoint_can_give_again_is_put_aside_before_it_is_trained_anew(dataset, trained, damage):
    expected = read_files(bundle := Path(trained(task := tiny_task(*QUICK), dataset)["bundle"]))
    shutil.rmtree(bundle.parent / "checkpoints")
    damage(bundle.parent / "result.json")
    assert trained(task, dataset)["resumed_from_step"] == 0
    assert [read_files(aside) for aside in bundle.parent.glob("bundle-*")] == [expected]


def test_published_weights_with_damage_all_over_are_not_taken_for_a_replacement(tmp_path):
    weights, path = open_store(str(tmp_path)), tmp_path / "net.safetensors"
    save_file({"w": torch.arange(50_000.0)}, path)
    hub.checked_sha256(weights, path.name)
    for place in range(1000, 200_000, 4000):
        flip(path, place)
    with pytest.raises(InputError, match="seems damaged"):
        hub.checked_sha256(weights, path.name)


def test_a_users_copy_of_a_shard_is_not_built_on(data, dataset, tmp_path):
    pool, expected = tmp_path / "ws/shards" / dataset.form.id, pixels(dataset)
    shutil.copytree(pool, pool / "0 backup")
    again = prepared(tiny_task(), data, tmp_path / "ws")[0]
    shutil.rmtree(pool / "0 backup")
    assert pixels(again) == expected


@pytest.mark.parametrize("damage", [lambda content: content[:700], lambda content: content[::-1], None])
def test_a_shard_in_a_bucket_is_mended_by_the_next_prepare(data, s3_root, damage):
    dataset = prepared(tiny_task(), data, s3_root)[0]
    pool, shard = dataset.workspace.shards(dataset.form.id), dataset.split("train").rows([0])[0].position.shard
    expected = [ShardReader(pool, caches=False).read(row.position) for row in dataset.split("train").rows(range(9))]
    if damage:
        pool.write(shard, damage(pool.read(shard)))
    else:
        pool.delete(shard)
    with pytest.raises(InputError, match="Run again"):
        pixels(dataset)
    assert pixels(prepared(tiny_task(), data, s3_root)[0])[:9] == expected
