"""Servers that list wrongly, as a proxy before a real one. No file may be lost by them."""

import itertools
import re
from urllib.parse import parse_qsl, quote, urlsplit

import pytest

from helpers import prepared, read_files, tiny_task, write_files
from kfvision.api import KfvisionError, sync
from kfvision.storage import open_store
from s3_proxy import hiding
from s3_server import download, on_both_servers, upload

pytestmark = on_both_servers

KEYS = sorted(f"{folder}/é {number}+.jpg" for folder in ("cat", "cat-2", "dog") for number in range(9))


def paging(root, fault):
    """A rule that lists KEYS four at a time. `fault` gets the request's query and the right page, and may spoil it."""
    keys = [f"{root[11:]}/{key}" for key in KEYS]

    def rule(request):
        query = dict(parse_qsl(urlsplit(request.path).query))
        start = int(query.get("continuation-token") or sum(key <= query.get("start-after", "") for key in keys))
        start, end, token = fault(query, start, start + 4, start + 4 if start + 4 < len(keys) else None)
        page = "".join(f"<Contents><Key>{quote(key)}</Key><Size>1</Size></Contents>" for key in keys[start:end])
        if token is not None:
            page += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
        return 200, f"<ListBucketResult><EncodingType>url</EncodingType>{page}</ListBucketResult>".encode()

    return rule


def empty_once(request_number):
    numbers = itertools.count(1)
    return lambda _, start, end, token: (0, 0, None) if next(numbers) == request_number else (start, end, token)


FAULTS = {
    "a token that skips": lambda _, start, end, token: (start, end, token and token + 7),
    "a token that repeats keys": lambda _, start, end, token: (start, end, token and token - 2),
    "always the first token": lambda _, start, end, token: (start, end, token and 4),
    "every page is called the last": lambda _, start, end, token: (start, end, None),
    "a short page is called the last": lambda _, start, end, token: (start, start + 1, None),
    "an empty first page is called the last": empty_once(1),
    "an empty third page is called the last": empty_once(3),
    "every page but a token's is empty": lambda query, *page: (
        page if "continuation-token" in query else (0, 0, page[0])
    ),
    "start-after is ignored": lambda query, *page: (0, 4, 4) if "start-after" in query else page,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_listing_has_each_file_once(s3_root, proxy, fault):
    rule = paging(s3_root, FAULTS[fault])
    proxy.rule = lambda request: rule(request) if len(proxy.requests) < 100 else (403, b"")
    assert sorted(entry.key for entry in open_store(s3_root).walk()) == KEYS


def test_a_listing_that_goes_in_circles_is_an_error(s3_root, proxy):
    rule = paging(s3_root, lambda *_: (0, 4, 4))
    proxy.rule = lambda request: rule(request) if len(proxy.requests) < 100 else (403, b"")
    with pytest.raises(KfvisionError, match="repeats itself"):
        list(open_store(s3_root).walk())


def test_emptied_folders_do_not_hide_a_folder(s3_root, proxy):
    open_store(s3_root).write("z/1.jpg", b"1")
    proxy.rule = lambda request: hiding("1.jpg")(request) if re.search(r"max-keys=\d\d?\b", request.path) else None
    assert open_store(s3_root).is_folder() and not open_store(s3_root).child("y").is_folder()


@pytest.mark.parametrize("options", [{"delete": True}, {"delete": True, "dry_run": True}, {}])
@pytest.mark.parametrize("to_bucket", [False, True])
def test_a_sync_from_a_listing_with_a_hole_fails_and_deletes_nothing(s3_root, proxy, tmp_path, options, to_bucket):
    files = {"cat/1.jpg": b"1", "dog/unseen.jpg": b"2", "fox/3.jpg": b"3", "old.jpg": b"4"}
    source = upload(write_files(tmp_path / "up", files), f"{s3_root}/source")
    target = f"{s3_root}/target" if to_bucket else tmp_path / "down"
    sync(source, target)
    open_store(source).delete("old.jpg")
    proxy.rule = hiding("source/dog/")
    with pytest.raises(KfvisionError, match=rf"listing of {source} is incomplete: it lacks dog/unseen.jpg,"):
        sync(source, target, **options)
    assert (download(target) if to_bucket else read_files(target)) == files
    proxy.rule = lambda _: None
    assert sync(source, target, delete=True).deleted == ["old.jpg"]


def test_a_source_that_cannot_be_asked_deletes_nothing(s3_root, proxy, tmp_path):
    upload(write_files(tmp_path / "up", {"a": b"1"}), s3_root)
    target = write_files(tmp_path / "down", {"b": b"2"})
    proxy.rule = lambda request: (403, b"") if request.path.endswith("/b") else None
    with pytest.raises(KfvisionError, match="refused"):
        sync(s3_root, target, delete=True)
    assert read_files(target) == {"a": b"1", "b": b"2"}


def test_folders_and_a_name_that_no_bucket_takes_count_as_gone(s3_root, proxy, tmp_path):
    upload(write_files(tmp_path / "up", {"cat/1.jpg": b"1"}), s3_root)
    open_store(s3_root).write("empty", b"")
    target = write_files(tmp_path / "down", {"cat": b"in the way", "emptied": b"3", "caf\udce9": b"2"})

    def answer_for_folders(request):  # MinIO would not store the mark. The second answer is SeaweedFS 4.09's
        etag = {"cat": "e", "emptied": '"d41d8cd98f00b204e9800998ecf8427e-0"'}.get(request.path.rpartition("/")[2])
        return (200, b"", {"ETag": etag}) if etag else None

    proxy.rule = answer_for_folders
    sync(s3_root, target, delete=True)
    assert read_files(target) == {"cat/1.jpg": b"1", "empty": b""}


def test_a_labelled_file_that_the_listing_lacks_is_not_left_out(s3_root, proxy, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("kfvision.steps.snapshot._PAUSES_S", ())
    files = {key: content for key, content in read_files(shapes).items() if len(key.partition("/")[2]) == 5}
    table = "path,label\n" + "".join(f"{key},{key.partition('/')[0]}\n" for key in files)
    upload(write_files(tmp_path / "up", files | {"labels.csv": table.encode()}), s3_root)
    proxy.rule = hiding("green/7.png")
    with pytest.raises(KfvisionError, match=r"incomplete: it lacks green/7\.png"):
        prepared(tiny_task("data.max_bad=0.5"), f"{s3_root}/labels.csv", tmp_path / "ws")
