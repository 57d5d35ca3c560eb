"""Fifty random flipped bits in each stored file: each is refused, mended or harmless. `-s` prints the tallies."""

import random
import shutil
from collections import Counter
from functools import partial

import pytest
from safetensors.torch import save_file

import small_net
from batch_loading import stored_files, stored_frames
from file_damage import flip
from helpers import SMALL_NET, prepared, read_files, tiny_task, train_here, write_files, write_shapes
from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.gate.retraining import remember_dataset
from kfvision.gate.verdict import read_verdict
from kfvision.inference.bundle import Bundle, read_trained_keys
from kfvision.inference.leakage import write_samples
from kfvision.inference.scoring import read_scores
from kfvision.inference.weights import read_weights, weights_sha256
from kfvision.launch.spec import describe_job
from kfvision.models import hub
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.steps.snapshot import snapshot
from kfvision.storage import open_store
from kfvision.storage.records import Damaged, read_record, read_table
from kfvision.storage.sync import sync
from kfvision.tasks import load_task
from kfvision.training.checkpoint_files import read_checkpoint
from kfvision.training.training_folder import TrainingFolder
from synthetic_videos import write_motions
from tiny_tasks import TINY_TASKS

pytestmark = pytest.mark.faults

FLIPS = 50


def tally_of(path, read, folder, name):
    """`read` must raise Damaged, or give what it gives for the sound file. Each flip starts from a sound `folder`."""
    expected, sound, tally, rng = read(), read_files(folder), Counter(), random.Random(name)
    for _ in range(FLIPS):
        flip(path, rng.randrange(path.stat().st_size), rng.randrange(8))
        flipped = read_files(folder)
        try:
            assert read() == expected
            now = {key: content for key, content in read_files(folder).items() if not key.startswith("snapshots/")}
            tally["harmless" if now.items() <= flipped.items() else "mended"] += 1
        except Damaged:
            tally["refused"] += 1
        for key in read_files(folder).keys() - sound.keys():
            (folder / key).unlink()
        write_files(folder, dict(sound.items() - read_files(folder).items()))
    print(f"\n{name}: {dict(tally)}")
    return tally


def samples_of(dataset):
    splits = dataset.splits("train", "val", "test")
    rows = [(split, split.rows(range(len(split)))) for split in splits]
    stored = [([row.sample for row in some], stored_files(split, some)) for split, some in rows]
    return dataset.id, dataset.classes, dataset.split_sizes, stored, list(dataset.test_originals())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("flips") / "data", 6)


@pytest.mark.parametrize(
    ("name", "pattern", "packed_as"),
    [
        ("workspace", ".kfvision-workspace.json", None),
        ("source-index", "sources/*/*.parquet", None),
        ("archive-index record", "sources/*/archive.json", "zip"),
        ("archive-index table", "sources/*/members.parquet", "zip"),
        ("shard-index", "shards/[0-9a-f]*/*.parquet", None),
        ("shard-index of originals", "shards/originals/*.parquet", None),
        ("dataset record", "datasets/*/dataset.json", None),
        ("dataset manifest", "datasets/*/manifest.parquet", None),
    ],
)
def test_what_prepare_stored(data, tmp_path, name, pattern, packed_as):
    source = shutil.make_archive(tmp_path / "data", packed_as, data) if packed_as else data
    task, workspace = tiny_task(), tmp_path / "ws"
    prepared(task, source, workspace)
    (path,) = workspace.glob(pattern)
    assert not tally_of(path, lambda: samples_of(prepared(task, source, workspace)[0]), workspace, name)["refused"]


@pytest.mark.parametrize("pool", ["[0-9a-f]*", "originals"], ids=["shard", "shard of originals"])
def test_shards(data, tmp_path, pool, request):
    dataset = prepared(tiny_task(), data, tmp_path)[0]
    (path,) = tmp_path.glob(f"shards/{pool}/*.tar")
    assert tally_of(path, partial(samples_of, dataset), tmp_path, request.node.callspec.id)["refused"]


def test_a_shard_of_clips(tmp_path):
    data = write_motions(tmp_path / "data", 4, count=8, side=32)
    dataset = prepared(TINY_TASKS["video"].task(), data, tmp_path / "ws")[0]

    def frames():
        return [
            [stored_frames(split, row, range(row.sample.frames)) for row in split.rows(range(len(split)))]
            for split in dataset.splits("train", "val", "test")
        ]

    (path,) = tmp_path.glob(f"ws/shards/{dataset.form.id}/*.tar")
    assert tally_of(path, frames, tmp_path / "ws", "shard of clips")["refused"]


@pytest.fixture(scope="module")
def workspace(data, tmp_path_factory):
    """With a judged model, and a snapshot that waits for prepare."""
    folder, task = tmp_path_factory.mktemp("flipped"), tiny_task(SMALL_NET, "train.max_steps=2", "train.batch_size=4")
    dataset = prepared(task, data, folder)[0]
    training = train_here(task, dataset).folder
    training.write_status("finished", 2, 2)
    gate(task.recipe, training.bundle.uri, dataset.store.uri, evaluate(training.bundle.uri, dataset.store.uri).uri)
    remember_dataset(task.recipe, dataset)
    write_samples(open_store(str(folder / "packaged")), Bundle(training.bundle), dataset)
    shutil.rmtree(folder / "snapshots")
    shutil.rmtree(folder / "mlflow", ignore_errors=True)
    snapshot(tiny_task("data.size=24"), str(data), str(folder), for_training=False)
    return folder


def model_in(store, _):
    bundle = Bundle(store)
    return bundle.id, bundle.recipe, bundle.lineage, weights_sha256(read_weights(bundle)), bundle.trained_keys()


def checkpoint_in(store, key):
    tensors, record = read_checkpoint(store, key)
    return weights_sha256(tensors), record


READERS = {
    "snapshots/*/snapshot.json": lambda store, _: vars(Snapshot.open(store.uri)) | {"store": None},
    "snapshots/*/pending-0.parquet": lambda store, _: Snapshot.open(store.uri).read_files("pending-0"),
    "trainings/*/job.json": lambda store, _: TrainingFolder(store).read_job(),
    **{
        f"trainings/*/{name}.json": partial(read_record, kind="training")
        for name in ("choices", "status", "result", "benchmark", "curves/*")
    },
    "trainings/*/trained_keys.safetensors": lambda store, _: read_trained_keys(store).tobytes(),
    "trainings/*/checkpoints/*": checkpoint_in,
    "trainings/*/bundle/bundle.json": model_in,
    "trainings/*/bundle/weights.safetensors": model_in,
    "trainings/*/bundle/trained_keys.safetensors": model_in,
    "evaluations/*/scores.json": lambda store, _: read_scores(store),
    "evaluations/*/scores.parquet": lambda store, _: read_scores(store),
    "verdicts/*/verdict.json": lambda store, _: read_verdict(store.uri),
    "recipes/*.yaml": lambda store, key: load_task(store.uri_of(key)).recipe,
    "retraining/*.json": partial(read_record, kind="retraining"),
    "packaged/samples.parquet": partial(read_table, kind="version-samples"),
}


@pytest.mark.parametrize("pattern", READERS)
def test_what_the_other_steps_stored(workspace, pattern):
    path = max(workspace.glob(pattern))
    read = partial(READERS[pattern], open_store(str(path.parent)), path.name)
    assert tally_of(path, read, path.parent, pattern)["refused"]


@pytest.mark.parametrize("pattern", ["resolved/*.json", "copies/*/weights.safetensors", "copies/*/bundle.json"])
def test_starting_weights(workspace, tmp_path, pattern):
    shutil.copytree(workspace, folder := tmp_path / "ws")
    (bundle,), (dataset,) = folder.glob("trainings/*/bundle"), folder.glob("datasets/*")
    task = tiny_task(SMALL_NET, f"model.pretrained={bundle}", "train.batch_size=4")

    def start():
        job = describe_job(task, Dataset.open(str(dataset)))
        return job, read_files((folder / "weights" / job.start.key).parent)

    shutil.rmtree(folder / "weights")
    start()
    (path,) = (folder / "weights").glob(pattern)
    assert not tally_of(path, start, folder / "weights", f"starting-point {pattern}")["refused"]


@pytest.mark.parametrize("name", ["weights", "checksum"])
def test_published_weights(tmp_path, monkeypatch, name):
    save_file(small_net.build(3).state_dict(), on_hub := tmp_path / "model.safetensors")
    monkeypatch.setattr(hub, "_download", lambda *_: on_hub)
    weights = open_store(str(folder := tmp_path / "weights"))
    key = hub.fetch_weights("me/mine", weights)
    path = folder / (key if name == "weights" else f"{key}.json")
    tally = tally_of(path, lambda: weights.read(hub.fetch_weights("me/mine", weights)), folder, f"published {name}")
    assert not tally["refused"]


def test_the_index_of_sync(tmp_path, monkeypatch):
    monkeypatch.setenv("KFVISION_CACHE", str(tmp_path / "cache"))
    source = write_files(tmp_path / "source", {f"{number}.txt": b"a" for number in range(4)})
    sync(str(source), str(target := tmp_path / "target"))

    def synced():
        (target / "1.txt").write_bytes(b"b")
        return sync(str(source), str(target)).copied, read_files(target)

    assert synced() == (["1.txt"], read_files(source))
    (path,) = tmp_path.glob("cache/sync/*.jsonl")
    assert not tally_of(path, synced, tmp_path / "cache", "sync-index")["refused"]
