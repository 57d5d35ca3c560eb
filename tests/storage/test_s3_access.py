"""Credentials, regions, refusals, and buckets with rules of their own. The proxy stands in for AWS's answers."""

import gzip
import http.client
import itertools
import json
import ssl

import boto3
import pytest

from helpers import free_port, read_files, write_files
from kfvision.api import InputError, sync
from kfvision.storage import open_store
from kfvision.storage.retries import trust_settings
from s3_proxy import Proxy
from s3_server import BUCKET, KEYS, download

BOTH_CLIENTS = {"Boto3", "object_store"}


def error(status, code, message=""):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


@pytest.fixture
def without_keys(s3_root, monkeypatch):
    open_store(s3_root).write("a", b"123")
    for name in KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setattr("kfvision.storage.retries._is_known_to_work", False)


@pytest.fixture
def provide_keys(without_keys, tmp_path, monkeypatch):
    """As with an instance's role, boto3 finds nothing until then, and raises nothing."""
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    lines = "".join(f"{name.lower()}={value}\n" for name, value in KEYS.items())
    return lambda *_: file.write_text(f"[default]\n{lines}") and None


@pytest.fixture
def public(s3_root):
    """A bucket that anybody may read."""
    client, name = boto3.client("s3"), f"public-{s3_root[11:]}"
    client.create_bucket(Bucket=name)
    client.put_object(Bucket=name, Key="a", Body=b"123")
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    return name


@pytest.mark.parametrize(
    "fault", [error(409, "OperationAborted"), error(400, "ThrottlingException"), error(400, "KMS.ThrottlingException")]
)
def test_a_passing_fault_is_tried_again(s3_root, proxy, fault):
    store, numbers = open_store(s3_root), itertools.count()
    proxy.rule = lambda _: None if next(numbers) % 4 == 3 else fault
    store.write("a", b"123")
    assert store.read_range("a", 1, 5) == b"23" and store.entry("a").size == 3 and len(list(store.walk())) == 1


def test_a_credential_service_that_fails_at_first_is_waited_for(s3_root, without_keys, proxy, monkeypatch):
    keys = dict(zip(("AccessKeyId", "SecretAccessKey"), KEYS.values(), strict=True))
    answer = json.dumps(keys | {"Token": None, "Expiration": "2999-01-01T00:00:00Z"}).encode()
    with Proxy("") as agent:
        agent.rule = lambda _: (503, b"") if len(agent.requests) < 5 else (200, answer)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.address)
        assert open_store(s3_root).read("a") == open_store(s3_root).read_range("a", 0, 3) == b"123"
    assert {one.client for one in proxy.requests} == BOTH_CLIENTS


def test_a_role_that_was_not_found_at_first_is_looked_for_again(s3_root, provide_keys, proxy):
    proxy.rule = provide_keys
    assert open_store(s3_root).read("a") == b"123"
    assert ["Authorization" in one.headers for one in proxy.requests] == [False, True]


def test_an_unsigned_read_that_is_refused_after_keys_were_found_is_signed_by_both_clients(s3_root, provide_keys, proxy):
    store = open_store(s3_root)

    def let_another_thread_find_keys(request):
        if request.client == "Boto3":
            proxy.rule = provide_keys
            store.read("a")

    proxy.rule = let_another_thread_find_keys
    assert store.read_range("a", 0, 3) == b"123"
    proxy.requests.clear()
    assert store.read_range("a", 0, 3) == b"123" and [one.client for one in proxy.requests] == ["object_store"]


def test_a_command_looks_for_a_role_twice_and_a_worker_waits_for_it(s3_root, provide_keys, proxy):
    with pytest.raises(InputError, match="needs credentials"):
        open_store(s3_root).read("a")
    assert len(proxy.requests) == 2
    trust_settings()
    proxy.rule = lambda _: provide_keys() if len(proxy.requests) == 6 else None
    assert open_store(s3_root).read("a") == b"123"


def test_without_keys_only_a_bucket_that_is_called_anonymous_is_sent_a_write(s3_root, without_keys, proxy, monkeypatch):
    for change in (lambda store: store.write("a", b""), lambda store: store.delete("a")):
        with pytest.raises(InputError, match="needs credentials"):
            change(open_store(s3_root))
    with pytest.raises(InputError, match="needs credentials"):
        open_store(s3_root).call("put_object", "a", quick=True, Body=b"", Metadata={})
    assert not proxy.requests
    monkeypatch.setenv("KFVISION_S3_BUCKETS", json.dumps({BUCKET: {"anonymous": True}}))
    with pytest.raises(InputError, match="is refused"):
        open_store(s3_root).write("a", b"")
    assert [one.method for one in proxy.requests] == ["PUT"]


def test_a_tls_fault_in_the_middle_of_a_body_is_tried_again(s3_root, without_keys, proxy, monkeypatch):
    faults, read = [ssl.SSLError("decryption failed or bad record mac")] * 3, http.client.HTTPResponse.read

    def failing_read(response, *size):
        if faults:
            raise faults.pop()
        return read(response, *size)

    proxy.rule = lambda _: (200, b"123", {"ETag": "e"})
    monkeypatch.setattr(http.client.HTTPResponse, "read", failing_read)
    assert open_store(s3_root).read("a") == b"123" and len(proxy.requests) == 4


def test_a_profile_gives_both_clients_keys_region_and_server(s3_root, without_keys, proxy, tmp_path, monkeypatch):
    lines = "".join(f"{name.lower()}={value}\n" for name, value in KEYS.items())
    (tmp_path / "config").write_text(f"[profile own]\n{lines}region=eu-west-3\nendpoint_url={proxy.address}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "own")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert open_store(s3_root).read("a") == open_store(s3_root).read_range("a", 0, 3) == b"123"
    assert [(one.client, "/eu-west-3/" in one.headers["Authorization"]) for one in proxy.requests] == [
        ("Boto3", True),
        ("object_store", True),
    ]


def test_the_endpoint_for_s3_wins_and_aws_region_counts(s3_root, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.address)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    open_store(s3_root).write("a", b"1")
    assert open_store(s3_root).read_range("a", 0, 1) == b"1"
    assert {one.client for one in proxy.requests if "/eu-north-1/" in one.headers["Authorization"]} == BOTH_CLIENTS


def test_a_region_that_only_the_bucket_names_is_followed_by_both_clients(s3_root, proxy):
    (store := open_store(s3_root)).write("a", b"1")

    def elsewhere(request):
        if "/af-south-1/" not in request.headers["Authorization"]:
            return 400, b"", {"x-amz-bucket-region": "af-south-1"} if request.path == f"/{BUCKET}" else {}
        return None

    proxy.rule = elsewhere
    assert store.exists("a")
    proxy.requests.clear()
    assert store.read_range("a", 0, 1) == b"1" and [one.client for one in proxy.requests] == ["object_store"]


@pytest.mark.parametrize("ask", [lambda store: store.exists("a"), lambda store: store.read_range("a", 0, 1)])
@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        (error(400, "ExpiredToken", "The provided token has expired."), "token has expired.*Renew the session token"),
        (error(403, "AccessDenied", "You may not perform: kms:Decrypt"), "kms:Decrypt.*KFVISION_S3_BUCKETS"),
    ],
)
def test_the_servers_own_message_is_shown(s3_root, proxy, ask, refusal, expected):
    proxy.rule = lambda _: refusal
    with pytest.raises(InputError, match=expected):
        ask(open_store(s3_root))


def test_a_request_that_the_server_does_not_know_is_not_tried_again(s3_root, proxy, tmp_path):
    client, place = boto3.client("s3"), {"Bucket": BUCKET, "Key": f"{s3_root[11:]}/a"}
    place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]
    part = {"PartNumber": 1, "ETag": client.upload_part(**place, PartNumber=1, Body=b"1")["ETag"]}
    client.complete_multipart_upload(**place, MultipartUpload={"Parts": [part]})
    proxy.requests.clear()
    proxy.rule = lambda request: error(501, "NotImplemented") if "partNumber" in request.path else None
    assert sync(s3_root, tmp_path / "down").unverified == sum("partNumber" in one.path for one in proxy.requests) == 1


def test_an_object_that_the_server_unpacks_has_a_size_and_a_packed_one_stays_packed(s3_root, proxy):
    packed, store = gzip.compress(b"12345"), open_store(s3_root)
    boto3.client("s3").put_object(Bucket=BUCKET, Key=f"{s3_root[11:]}/a", Body=packed, ContentEncoding="gzip")
    assert store.read("a") == store.read_range("a", 0, 99) == store.read_listed(store.entry("a")) == packed
    headers = {"ETag": "e", "Content-Length": None, "Connection": "close"}
    proxy.rule = lambda _: (200, b"12345", headers)
    assert store.entry("a").size == 5 and store.read_range("a", 1, 2) == b"23"


def test_a_public_bucket_needs_no_keys_and_no_setting(public, without_keys, proxy, tmp_path):
    sync(f"s3://{public}", tmp_path / "down")
    assert read_files(tmp_path / "down") == {"a": b"123"} and {one.client for one in proxy.requests} == BOTH_CLIENTS
    with pytest.raises(InputError, match="needs credentials"):
        open_store(f"s3://{public}").write("b", b"")


def test_a_public_bucket_on_another_server_is_not_sent_the_workspaces_keys(public, s3_root, minio, monkeypatch):
    with Proxy(minio["AWS_ENDPOINT_URL"]) as other:
        monkeypatch.setenv("KFVISION_S3_BUCKETS", json.dumps({public: {"anonymous": True, "endpoint": other.address}}))
        sync(f"s3://{public}", s3_root)
    assert download(s3_root) == {"a": b"123"} and {one.client for one in other.requests} == BOTH_CLIENTS
    assert not any("Authorization" in one.headers or BUCKET in one.path for one in other.requests)


def test_the_requester_pays_only_where_that_is_set(s3_root, proxy, tmp_path, monkeypatch):
    files = {"a": b"1", "large": bytes(17 * 2**20)}
    proxy.rule = lambda one: None if one.headers["x-amz-request-payer"] == "requester" else error(403, "AccessDenied")
    monkeypatch.setenv("KFVISION_S3_BUCKETS", json.dumps({"another": {"requester_pays": True}}))
    with pytest.raises(InputError, match=r"requester pays.*KFVISION_S3_BUCKETS"):
        sync(write_files(tmp_path / "up", files), s3_root)
    monkeypatch.setenv("KFVISION_S3_BUCKETS", json.dumps({BUCKET: {"requester_pays": True}}))
    proxy.requests.clear()
    sync(tmp_path / "up", s3_root)
    sync(s3_root, tmp_path / "down")
    open_store(s3_root).delete("a")
    assert read_files(tmp_path / "down") == files and all(one.headers["x-amz-request-payer"] for one in proxy.requests)


def test_each_new_object_asks_for_the_encryption_that_is_set(s3_root, proxy, tmp_path, monkeypatch):
    files = {str(number): bytes([number]) for number in range(40)} | {"large": bytes(17 * 2**20)}
    monkeypatch.setenv("KFVISION_S3_BUCKETS", json.dumps({BUCKET: {"kms_key": "key"}}))
    sync(write_files(tmp_path / "up", files), s3_root)
    open_store(s3_root).write("empty", b"")
    makers = [one for one in proxy.requests if one.method in ("PUT", "POST") and "uploadId" not in one.path]
    assert {one.headers["x-amz-server-side-encryption-aws-kms-key-id"] for one in makers} == {"key"}
    assert {one.headers["x-amz-server-side-encryption"] for one in makers} == {"aws:kms"}
    assert len(makers) == len(files) + 1  # none is sent twice, though its ETag is no MD5
    assert sync(s3_root, tmp_path / "down").unverified == 1  # it has neither our hash nor an MD5 for an ETag
    assert read_files(tmp_path / "down") == files | {"empty": b""}


def test_object_lock_gets_an_md5_with_each_write_and_obstore_gives_up(s3_root, proxy, tmp_path):
    files = {str(number): bytes(number) for number in range(100)}
    proxy.rule = lambda one: (
        error(400, "InvalidRequest") if one.method == "PUT" and not one.headers["Content-MD5"] else None
    )
    sync(write_files(tmp_path / "up", files), s3_root)
    assert 0 < sum(one.client == "object_store" for one in proxy.requests) < 100 and download(s3_root) == files


@pytest.mark.parametrize(
    "text", ["tests", "[]", '{"tests": true}', '{"tests": {"public": true}}', '{"a": {"anonymous": "no"}}']
)
def test_wrong_options_for_buckets_are_named(s3_root, monkeypatch, text):
    monkeypatch.setenv("KFVISION_S3_BUCKETS", text)
    with pytest.raises(InputError, match=r"KFVISION_S3_BUCKETS .*anonymous"):
        open_store(s3_root).exists("a")
