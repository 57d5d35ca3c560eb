"""Data, workspace, recipes and weights in a real server."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

from helpers import (
    SMALL_NET,
    TINY,
    free_port,
    kfvision,
    prepared,
    scalars,
    tiny_task,
    train_here,
    wait_for,
)
from kfvision.data.source.files import list_source
from kfvision.errors import InputError, Unavailable
from kfvision.storage import open_store, s3
from kfvision.tasks import load_task
from kfvision.workspace import MARKER
from s3_server import BUCKET, KEYS, on_both_servers, upload


@on_both_servers
def test_a_bucket_behaves_as_a_folder_does(s3_root, tmp_path):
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

    assert observe(open_store(s3_root)) == observe(open_store(str(tmp_path / "folder")))


@on_both_servers
def test_a_listing_has_every_page_and_no_folder_marker_or_workspace(s3_root):
    prefix, client = s3_root.rpartition("/")[2], boto3.client("s3")
    images = [f"cat/{number}.jpg" for number in range(1001)]
    others = ["cat/", "dog/", f"ws/{MARKER}", "ws/shards/a.tar", "cat/.ipynb_checkpoints/1.jpg"]
    with ThreadPoolExecutor(8) as threads:
        keys = [*(f"{prefix}/{key}" for key in images + others), f"{prefix}/", f"{prefix}-other/x.jpg"]
        list(threads.map(lambda key: client.put_object(Bucket=BUCKET, Key=key), keys))
    assert [entry.key for entry in list_source(f"{s3_root}/", None).entries] == sorted(images)


@on_both_servers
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
        ("s3://tests/photos", {"AWS_SESSION_TOKEN": "a\nwrong-secret"}, InputError, "line break"),
        ("s3://tests/photos", {"AWS_SECRET_ACCESS_KEY": "dummy-secret-0123\n"}, InputError, "photos does not exist"),
        ("s3://key:wrong-secret@tests/photos", {}, InputError, "starts with the bucket alone"),
        ("s3://no bucket/photos", {}, InputError, "names no valid bucket"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is(s3_root, monkeypatch, uri, settings, error, expected):
    for name, value in settings.items():
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}" if value == "closed" else value)
    with pytest.raises(error, match=expected) as raised:
        list_source(uri, None)
    assert "-secret" not in str(raised.value)


@on_both_servers
def test_a_lock_has_one_holder_outlasts_its_expiry_and_is_freed_by_death(s3_root, monkeypatch):
    monkeypatch.setattr(s3, "EXPIRY_S", 3.0)
    store, inside, most = open_store(s3_root), [], []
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


@on_both_servers
def test_a_holder_whose_claim_was_taken_away_learns_of_it(s3_root, monkeypatch):
    monkeypatch.setattr(s3, "EXPIRY_S", 0.6)
    claims = open_store(s3_root).child("lock")
    with open_store(s3_root).lock("lock") as check_is_held, pytest.raises(Unavailable, match="another took"):
        claims.delete(next(claims.walk()).key)
        wait_for(check_is_held, 10)


def test_a_training_from_and_into_a_bucket_is_that_of_folders(s3_root, shapes, new_dataset, tmp_path):
    start = train_here(tiny_task(SMALL_NET, "train.max_steps=2"), new_dataset()).folder.bundle.local_path("")
    (start / "base.yaml").write_text("extends: digits\nlog: {tensorboard: true}")
    (start / "recipes").mkdir()
    (start / "recipes/mine.yaml").write_text("extends: ../base.yaml")
    upload(start, f"{s3_root}/start")

    def task_from(folder):
        return load_task(f"{folder}/recipes/mine.yaml", [*TINY, SMALL_NET, f"model.pretrained={folder}"])

    task = task_from(f"{s3_root}/start")
    dataset, summary = prepared(task, upload(shapes, f"{s3_root}/data"), f"{s3_root}/ws")
    train_here(task, dataset, stop_after=4)
    ours, theirs = train_here(task, dataset), train_here(task_from(start), new_dataset())
    assert ours.resumed_from_step == 4 and ours.job.id == theirs.job.id
    assert ours.folder.read_result()["weights_sha256"] == theirs.folder.read_result()["weights_sha256"]
    assert (summary["processed"], prepared(task, f"{s3_root}/data", f"{s3_root}/ws")[1]["processed"]) == (120, 0)

    boards = ours.folder.store.child("tensorboard/all")
    (tmp_path / "board").mkdir()
    for entry in boards.walk():
        (tmp_path / "board" / entry.key).write_bytes(boards.read(entry.key))
    assert scalars(tmp_path / "board", "val_top1") == scalars(
        theirs.folder.store.local_path("tensorboard/all"), "val_top1"
    )


def test_a_workspace_in_a_bucket_wants_an_mlflow_server(s3_root, shapes):
    words = ["run", "digits", "--data", shapes, "--workspace", s3_root]
    assert "needs an MLflow server" in kfvision(*words, status=2).stderr and not open_store(s3_root).is_folder()


@on_both_servers
def test_a_server_that_is_no_s3_or_cuts_its_listing_is_never_taken_for_an_empty_bucket(s3_root, proxy):
    cut = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    for answer in ((200, b"<html>Log in</html>"), (404, b"Not found"), (400, b""), (200, cut)):
        proxy.rule = lambda _, answer=answer: answer
        with pytest.raises(InputError, match=r"is no S3 server.*AWS_ENDPOINT_URL"):
            list(open_store(s3_root).walk())


@on_both_servers
def test_short_and_empty_pages_are_followed(s3_root, proxy):
    def page(request):
        number = int((re.search(r"continuation-token=(\d)", request.path) or "00")[1])
        one = f"<Contents><Key>{s3_root[11:]}/{number}</Key><Size>1</Size><ETag>e</ETag></Contents>" * (number % 2 == 0)
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{number + 1}</NextContinuationToken>"
        return 200, f"<ListBucketResult>{one}{more * (number < 5)}</ListBucketResult>".encode()

    proxy.rule = page
    assert [entry.key for entry in open_store(s3_root).walk()] == ["0", "2", "4"]


@on_both_servers
def test_a_bucket_in_another_region_is_followed_there(s3_root, proxy):
    moved = 400, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>"
    proxy.rule = lambda request: None if "/eu-west-3/" in request.headers["Authorization"] else moved
    open_store(s3_root).write("a", b"1")
    assert open_store(s3_root).read("a") == b"1" and len(proxy.requests) == 3


@on_both_servers
def test_an_outage_is_waited_out_for_as_long_as_is_set(s3_root, proxy, monkeypatch):
    store, back_at = open_store(s3_root), time.monotonic() + 3
    proxy.rule = lambda _: None if time.monotonic() > back_at else (503, b"<Error><Code>SlowDown</Code></Error>")
    store.write("a", b"1")
    monkeypatch.setenv("KFVISION_S3_PATIENCE_S", "0.2")
    back_at += 100
    with pytest.raises(Unavailable, match=r"/a \(SlowDown, status 503, request 42\)"):
        store.read("a")
