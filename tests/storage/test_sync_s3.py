"""Against a real server, through a proxy that counts and spoils."""

import hashlib
import itertools
import os
import random
import shutil
import subprocess
import threading
import time
from urllib.parse import unquote

import boto3
import pytest
from boto3.s3.transfer import TransferConfig

from helpers import KFVISION, free_port, read_files, write_files
from kfvision.api import InputError, KfvisionError, sync
from kfvision.storage import open_store
from s3_server import BUCKET, download, on_both_servers, upload

pytestmark = on_both_servers

MIB = 2**20


def contents(small, large=0):
    generator = random.Random(0)
    files = {f"{n % 7}/a b+%2F&é?{n}": generator.randbytes(generator.randrange(5000)) for n in range(small)}
    return files | {"empty": b""} | ({"large": generator.randbytes(large)} if large else {})


def test_an_unchanged_tree_costs_one_listing_and_without_the_index_content_decides(s3_root, proxy, tmp_path):
    files = contents(30, 17 * MIB)
    source, back = write_files(tmp_path / "source", files), tmp_path / "back"
    pairs = (source, f"{s3_root}/one"), (f"{s3_root}/one/", f"{s3_root}/two"), (f"{s3_root}/two", back)
    for pair in pairs:
        result = sync(*pair)
        assert (len(result.copied), result.unverified) == (32, 0)
    assert read_files(back) == download(f"{s3_root}/two") == files
    for pair, listings in zip(pairs, (2, 4, 2), strict=True):  # each has a page, and a look past its end
        proxy.requests.clear()
        assert sync(*pair).unchanged == 32
        assert ["list-type" in request.path for request in proxy.requests] == [True] * listings

    shutil.rmtree(tmp_path / "cache")
    key = next(iter(files))
    (source / key).write_bytes(files[key][::-1])
    proxy.requests.clear()
    assert [sync(*pair).copied for pair in pairs] == [[key]] * 3
    assert not any(request.method != "HEAD" and "/large" in request.path for request in proxy.requests)


def test_another_tools_multipart_object_is_verified_and_not_sent_again(s3_root, proxy, tmp_path):
    source = write_files(tmp_path / "source", {"six": random.randbytes(6 * MIB), "large": random.randbytes(17 * MIB)})
    for name in ("six", "large"):
        config = TransferConfig(5 * MIB, multipart_chunksize=5 * MIB, preferred_transfer_client="classic")
        boto3.client("s3").upload_file(str(source / name), BUCKET, f"{s3_root[11:]}/{name}", Config=config)
    assert sync(source, s3_root).unchanged == 2
    flips = {"six", "large"}

    def flip_each_once(request):
        if request.method == "GET" and (name := request.path.rpartition("/")[2]) in flips:
            flips.discard(name)
            return "flip a bit"
        return None

    proxy.rule = flip_each_once
    assert sync(s3_root, tmp_path / "back").unverified == 0
    assert read_files(tmp_path / "back") == read_files(source) and not flips


def test_every_byte_is_right_through_cuts_delays_errors_and_flipped_bits(s3_root, proxy, tmp_path):
    files, tries, met = contents(150, 20 * MIB), {}, set()
    slow_down = 503, b"<Error><Code>SlowDown</Code></Error>"
    faults = itertools.cycle(
        ["drop the request", "drop the answer", "cut the answer", slow_down, "delay", "flip a bit"]
    )

    def spoil_first_tries(request):
        """Every request fails at least once, the end of a multipart upload after it has taken effect."""
        count = next(tries.setdefault((request.method, request.path, request.headers["Range"]), itertools.count()))
        if request.method == "POST" and "uploadId" in request.path:
            return [(200, b"<Error><Code>InternalError</Code></Error>"), "drop the answer", None][min(count, 2)]
        if count > 1:
            return None
        met.add(fault := next(faults))
        time.sleep(0.2 * (fault == "delay"))
        return fault

    proxy.rule = spoil_first_tries
    sync(write_files(tmp_path / "source", files), s3_root)
    sync(s3_root, tmp_path / "back")
    proxy.rule = lambda _: None
    assert read_files(tmp_path / "back") == download(s3_root) == files and len(met) == 6


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_killed_sync_leaves_only_whole_files_and_goes_on_from_there(s3_root, proxy, tmp_path, direction):
    files, back = contents(120, 100 * MIB), tmp_path / "back"
    source = write_files(tmp_path / "source", files)
    if direction == "down":
        sync(source, s3_root)
    pair, look = (
        ((source, s3_root), lambda: download(s3_root))
        if direction == "up"
        else ((s3_root, back), lambda: read_files(back))
    )

    def kill_at(is_counted, count):
        seen, has_come = itertools.count(1), threading.Event()
        proxy.rule = lambda request: has_come.set() if is_counted(request) and next(seen) == count else None
        with subprocess.Popen([KFVISION, "sync", *pair], stderr=subprocess.DEVNULL) as process:
            assert has_come.wait(60)
            process.kill()
        named = {key: content for key, content in look().items() if not key.endswith(".partial")}
        assert named.items() <= files.items() and "large" not in named

    kill_at(lambda _: True, 60)
    kill_at(lambda request: "large" in request.path, 12)
    proxy.requests.clear()
    assert sync(*pair).copied == ["large"]
    assert 0 < sum("partNumber" in one.path or "Range" in one.headers for one in proxy.requests) <= 9  # of 13
    assert look() == read_files(source) == files


def test_a_large_object_that_is_replaced_between_two_parts_is_never_mixed(s3_root, proxy, tmp_path):
    (store := open_store(s3_root)).write("large", bytes(17 * MIB))
    newer, ranges = b"1" * 17 * MIB, itertools.count()
    proxy.rule = lambda one: store.write("large", newer) if "Range" in one.headers and next(ranges) == 2 else None
    sync(s3_root, tmp_path / "down")
    assert read_files(tmp_path / "down") == {"large": newer}
    assert {one.client for one in proxy.requests if "Range" in one.headers} == {"object_store"}


def test_markers_are_no_files_and_a_key_cannot_leave_the_target(s3_root, proxy, tmp_path):
    upload(write_files(tmp_path / "source", {"d/a/x.jpg": b"x"}), s3_root)
    keys = ["d/", "d/a", "d/a/x.jpg", "../escaped", "d/../../escaped", f"{tmp_path}/escaped", "d//twice"]
    listed = "".join(
        f"<Contents><Key>{s3_root[11:]}/{key}</Key><Size>0</Size><ETag>e</ETag></Contents>" for key in keys
    )
    listing = 200, f"<ListBucketResult>{listed}</ListBucketResult>".encode()  # MinIO would not store such keys
    proxy.rule = lambda request: listing if "list-type" in request.path else None
    with pytest.raises(InputError, match=r"4 of the 5 files(?s:.*)out of the target"):
        sync(s3_root, tmp_path / "deep/target")
    assert read_files(tmp_path / "deep") == {"target/d/a/x.jpg": b"x"} and not (tmp_path / "escaped").exists()


def test_a_listing_that_fails_or_is_empty_deletes_nothing(s3_root, proxy, tmp_path):
    target = write_files(tmp_path / "target", {"precious": b"1"})
    with pytest.raises(InputError, match="holds no files"):
        sync(s3_root, target, delete=True)
    one = "<Contents><Key>a</Key><Size>1</Size><ETag>e</ETag></Contents>"
    first = f"<ListBucketResult>{one}<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
    denied = 403, b"<Error><Code>AccessDenied</Code></Error>"
    proxy.rule = lambda request: denied if "token" in request.path else (200, f"{first}</ListBucketResult>".encode())
    with pytest.raises(InputError, match=rf"{s3_root} is refused \(AccessDenied, status 403, request 42"):
        sync(s3_root, target, delete=True)
    assert read_files(target) == {"precious": b"1"}


@pytest.mark.parametrize(
    ("bucket", "name", "value", "expected"),
    [
        ("absent", "AWS_DEFAULT_REGION", "us-east-1", "bucket of s3://absent/x does not exist"),
        (BUCKET, "AWS_SECRET_ACCESS_KEY", "wrong", "SignatureDoesNotMatch"),
        (BUCKET, "AWS_ACCESS_KEY_ID", "wrong", "InvalidAccessKeyId"),
        (BUCKET, "AWS_ENDPOINT_URL", None, "Check AWS_ENDPOINT_URL"),
    ],
)
def test_a_wrong_setting_is_named_with_no_round_of_retries(
    s3_root, tmp_path, monkeypatch, bucket, name, value, expected
):
    pauses = []
    monkeypatch.setenv(name, value or f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("time.sleep", pauses.append)
    with pytest.raises(KfvisionError, match=expected):
        sync(write_files(tmp_path / "source", {"a": b"1"}), f"s3://{bucket}/x")
    assert sum(pauses) < 0.1


def test_an_object_that_another_tool_rewrote_under_our_hash_is_copied(s3_root, tmp_path):
    sync(write_files(tmp_path / "up", {"labels.csv": b"a,cat"}), s3_root)
    sync(s3_root, tmp_path / "down")
    client, place = boto3.client("s3"), {"Bucket": "tests", "Key": f"{s3_root[11:]}/labels.csv"}
    client.put_object(**place, Body=b"a,dog", Metadata=client.head_object(**place)["Metadata"])
    assert sync(s3_root, tmp_path / "down").copied and read_files(tmp_path / "down") == {"labels.csv": b"a,dog"}


def test_objects_that_are_archived_or_gone_delete_nothing(s3_root, proxy, tmp_path):
    sync(write_files(tmp_path / "up", {"a": b"1", "b": b"2"}), s3_root)
    target = write_files(tmp_path / "down", {"old": b""})
    proxy.rule = lambda request: None if "?" in request.path else (404, b"")
    with pytest.raises(KfvisionError, match="went away"):
        sync(s3_root, target, delete=True)
    archived = 403, b"<Error><Code>InvalidObjectState</Code></Error>"
    proxy.rule = lambda request: archived if request.path.endswith("/a") else None
    with pytest.raises(InputError, match="a: it is in the archive tier"):
        sync(s3_root, target, delete=True)
    assert read_files(target) == {"old": b"", "b": b"2"}
    with pytest.raises(InputError, match="one lies in the other"):
        sync(s3_root.replace("s3:", "obs:"), "s3://tests", delete=True)


ODD_NAMES = [
    " a ",
    "a+b",
    "%2e%2e/x",
    "100%",
    "a%20b",
    "a b",
    "a?b#c",
    "*:|<>\"'&;=[]{}^`~",
    "é猫😀",
    "e\u0301",
    "...",
    "a.",
]
CONTROL_NAMES = ["a\tb", "a\nb", "a\rb", "a\x01b", "a\x7fb", "end\n"]


def test_odd_names_reach_their_own_objects_by_obstore_where_it_can_name_them(s3_root, proxy, tmp_path):
    files = {name: name.encode() for name in ODD_NAMES + CONTROL_NAMES}
    open_store(f"{s3_root}-other").write("a", b"")  # obstore writes once an ETag has been seen to be an MD5
    proxy.requests.clear()
    sync(write_files(tmp_path / "up", files), s3_root)
    sync(s3_root, tmp_path / "down")
    assert {name: open_store(s3_root).read_range(name, 0, 99) for name in files} == files
    clients = [(unquote(one.path).split("/", 3)[3], one.client) for one in proxy.requests if "?" not in one.path]
    assert sorted(clients) == sorted([(name, "object_store" if name in ODD_NAMES else "Boto3") for name in files] * 3)
    assert read_files(tmp_path / "down") == download(s3_root) == files
    for entry in open_store(s3_root).walk():  # as earlier releases stored it, so that they read no file again
        signature = f"{entry.size}:{hashlib.md5(files[entry.key]).hexdigest()}"
        assert entry.signature == signature and open_store(s3_root).entry(entry.key) == entry
        assert open_store(s3_root).read_listed(entry) == files[entry.key]
        assert open_store(s3_root).read_listed(entry._replace(signature=f"{entry.size}:other")) is None


def test_a_key_that_a_path_would_lose_parts_of_is_sent_as_it_is(s3_root, proxy):
    keys = ["a//b", "/a", "a/", "a/./b", "a/../b", ".."]
    proxy.rule = lambda _: (200, b"1", {"ETag": "e"})  # neither server would keep such keys apart
    assert [open_store(s3_root).read_range(key, 0, 1) for key in keys] == [b"1"] * 6
    assert [one.path for one in proxy.requests] == [f"/{s3_root[5:]}/{key}" for key in keys]


def test_a_copy_with_a_backslash_in_its_name_is_not_deleted(s3_root, tmp_path):
    source = write_files(tmp_path / "up", {"a\\b": b"1"})
    for _ in range(2):
        assert not sync(source, s3_root, delete=True).deleted and list(download(s3_root).values()) == [b"1"]


def test_a_slow_disk_is_written_by_many_threads(s3_root, tmp_path, monkeypatch):
    files, writers, replace = contents(40), set(), os.replace
    sync(write_files(tmp_path / "up", files), s3_root)

    def replace_slowly(*paths):
        writers.add(threading.current_thread())
        time.sleep(0.05)
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_slowly)
    sync(s3_root, tmp_path / "down")
    assert read_files(tmp_path / "down") == files and len(writers) > 2
