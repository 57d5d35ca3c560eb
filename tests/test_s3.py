"""Data, workspace, recipes and weights in a real MinIO."""

import os
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

from kfvision.datasets.source import list_source
from kfvision.errors import InputError, Unavailable
from kfvision.storage import lease, open_store
from kfvision.storage.s3 import S3Store
from kfvision.tasks import load_task
from kfvision.workspace import MARKER
from s3_server import BUCKET, KEYS, running_minio, upload
from support import (
    SMALL_NET,
    TINY,
    free_port,
    kfvision,
    kfvision_json,
    options,
    prepared,
    scalars,
    serving,
    tiny_task,
    train_here,
)

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as settings:
        yield settings


@pytest.fixture
def root(minio, monkeypatch, tmp_path):
    for name, value in (minio | {"KFVISION_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"


def test_a_bucket_behaves_as_a_folder_does(root, tmp_path):
    def observe(store):
        contents = {"a b+c%20?#&é.txt": b"0123456789", "deep/er/empty": b"", "deep/large": bytes(range(256)) * 40_000}
        for key, content in contents.items():
            with store.writing(key) as path:
                path.write_bytes(content)
        before = store.entry("deep/er/empty").signature
        store.write("deep/er/empty", b"x")
        has_changed = store.entry("deep/er/empty").signature != before
        store.write("deep/er/empty", b"")
        with pytest.raises(ZeroDivisionError), store.writing("half") as path:
            path.write_bytes(b"%d" % (1 / 0))
        with pytest.raises(FileNotFoundError):
            store.read("missing")
        store.delete("missing")
        with store.reading("deep/large") as path:
            assert path.read_bytes() == contents["deep/large"]
        return (
            has_changed,
            sorted((entry.key, entry.size) for entry in store.walk()),
            [entry.key for entry in store.walk(lambda folder, holds: holds("empty"))].count("deep/er/empty"),
            [store.read_range(key, offset, 4) for key in contents for offset in (0, 8, 11)],
            [(store.exists(key), store.child(key).is_folder()) for key in ("deep", "dee", "deep/large", "half")],
            store.child("deep/er").parent().read("large") == contents["deep/large"],
        )

    assert observe(open_store(root)) == observe(open_store(str(tmp_path / "folder")))


def test_a_listing_has_every_page_and_no_folder_marker_or_workspace(root):
    prefix, client = root.rpartition("/")[2], boto3.client("s3")
    images = [f"cat/{number}.jpg" for number in range(1001)]
    others = ["cat/", "dog/", f"ws/{MARKER}", "ws/shards/a.tar", "cat/.ipynb_checkpoints/1.jpg"]
    with ThreadPoolExecutor(8) as threads:
        keys = [*(f"{prefix}/{key}" for key in images + others), f"{prefix}/", f"{prefix}-other/x.jpg"]
        list(threads.map(lambda key: client.put_object(Bucket=BUCKET, Key=key), keys))
    assert [entry.key for entry in list_source(f"{root}/").entries] == sorted(images)


@pytest.mark.parametrize(
    ("uri", "settings", "error", "expected"),
    [
        ("s3://absent/photos", {}, InputError, "bucket of s3://absent/photos does not exist"),
        ("s3://tests/photos", {}, InputError, "s3://tests/photos does not exist"),
        (
            "s3://tests/photos",
            {"AWS_SECRET_ACCESS_KEY": "wrong-secret"},
            InputError,
            "SignatureDoesNotMatch.*AWS_SECRET",
        ),
        ("s3://tests/photos", dict.fromkeys(KEYS, ""), InputError, "needs credentials"),
        ("s3://tests/photos", {"AWS_ENDPOINT_URL": "closed"}, Unavailable, "cannot be reached.*AWS_ENDPOINT_URL"),
        ("s3://key:wrong-secret@tests/photos", {}, InputError, "starts with the bucket alone"),
        ("s3://no bucket/photos", {}, InputError, "names no valid bucket"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is(root, monkeypatch, uri, settings, error, expected):
    for name, value in (settings | {"AWS_MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}" if value == "closed" else value)
    with pytest.raises(error, match=expected) as raised:
        list_source(uri)
    assert "-secret" not in str(raised.value)


def test_a_lock_has_one_holder_outlasts_its_expiry_and_is_freed_by_death(root, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 3.0)
    store, inside, most = open_store(root), [], []
    store.write("lock/a-dead-holder", b"")

    def hold(seconds):
        with store.lock("lock"):
            inside.append(threading.get_ident())
            time.sleep(seconds)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold, [0.3, 5, 0.3, 0.3]))
    assert most == [1, 1, 1, 1] and not store.is_folder()


def test_a_node_fetches_a_shard_once_and_reads_what_has_no_room_by_range(root, shapes, monkeypatch, tmp_path):
    dataset, _ = prepared(tiny_task(), shapes, root)
    local = prepared(tiny_task(), shapes, tmp_path / "ws")[0].split("train")
    numbers, requests, get = range(len(local)), [], S3Store._get
    expected = local.read(local.rows(numbers))

    def counting(store, key, **options):
        if key.endswith(".tar"):
            requests.append("range" if options else "whole")
        return get(store, key, **options)

    def read_as_a_worker(_=None):
        split = dataset.split("train")
        assert split.read(split.rows(numbers)) == expected

    monkeypatch.setattr(S3Store, "_get", counting)
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(read_as_a_worker, range(3)))
    assert requests == ["whole"]

    (cached,) = tmp_path.glob("cache/shards/*.tar")
    cached.write_bytes(bytes(cached.stat().st_size))
    read_as_a_worker()
    cached.unlink(missing_ok=True)
    monkeypatch.setenv("KFVISION_CACHE_GB", "0")
    requests.clear()
    read_as_a_worker()
    assert requests == ["range"] * len(local)


def test_a_training_from_and_into_a_bucket_is_that_of_folders(root, shapes, new_dataset, tmp_path):
    start = train_here(tiny_task(SMALL_NET, "train.max_steps=2"), new_dataset()).folder.bundle.local_path("")
    (start / "base.yaml").write_text("extends: digits\nlog: {tensorboard: true}")
    (start / "recipes").mkdir()
    (start / "recipes/mine.yaml").write_text("extends: ../base.yaml")
    upload(start, f"{root}/start")

    def task_from(folder):
        return load_task(f"{folder}/recipes/mine.yaml", [*TINY, SMALL_NET, f"model.pretrained={folder}"])

    task = task_from(f"{root}/start")
    dataset, summary = prepared(task, upload(shapes, f"{root}/data"), f"{root}/ws")
    train_here(task, dataset, stop_after=4)
    ours, theirs = train_here(task, dataset), train_here(task_from(start), new_dataset())
    assert ours.resumed_from_step == 4 and ours.job.id == theirs.job.id
    assert ours.folder.read_result()["weights_sha256"] == theirs.folder.read_result()["weights_sha256"]
    assert (summary["processed"], prepared(task, f"{root}/data", f"{root}/ws")[1]["processed"]) == (120, 0)

    boards = ours.folder.store.child("tensorboard/all")
    (tmp_path / "board").mkdir()
    for entry in boards.walk():
        (tmp_path / "board" / entry.key).write_bytes(boards.read(entry.key))
    assert scalars(tmp_path / "board", "val_top1") == scalars(
        theirs.folder.store.local_path("tensorboard/all"), "val_top1"
    )


def test_run_takes_a_workspace_in_a_bucket_and_wants_an_mlflow_server_for_it(root, shapes, tmp_path):
    data, workspace = upload(shapes, f"{root}/python3 photos"), f"{root}/python3"  # kfp.local rewrites that word
    words = ["run", "digits", "--data", data, "--workspace", workspace, *options(*TINY)]
    assert "needs an MLflow server" in kfvision(*words, status=2).stderr and not open_store(workspace).is_folder()

    port, settings = free_port(), os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    with serving(
        [*command, "--backend-store-uri", "sqlite:///db"], port, "/health", cwd=tmp_path, env=settings
    ) as server:
        settings["MLFLOW_TRACKING_URI"] = server.address
        result = kfvision_json(*words, env=settings)
        predicted = kfvision_json("predict", result["training"]["bundle"], f"{data}/red/1.png", env=settings)
    assert result["model"]["version"] == 1 and result["report"].startswith(workspace)
    assert predicted["predictions"][0]["label"] == "red"
    assert open_store(result["training"]["bundle"]).parent().exists("workers.log")
