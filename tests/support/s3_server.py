"""A real MinIO or SeaweedFS with dummy keys."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from helpers import TOOLS, free_port, serving, wait_for

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret-0123"}
BUCKET = "tests"
DOMAIN = "obs.eu-test-1.example.test"  # MinIO takes BUCKET.DOMAIN as a host too

on_both_servers = pytest.mark.parametrize("bucket_server", ["minio", "seaweedfs"], indirect=True)


@contextlib.contextmanager
def running_minio(folder, host="127.0.0.1"):
    """Gives the variables that lead to it."""
    port = free_port()
    settings = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    settings |= {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    settings |= {"MINIO_DOMAIN": DOMAIN, "MINIO_KMS_SECRET_KEY": f"key:{'A' * 43}="}
    command = [TOOLS / "minio", "server", folder / "data", "--address", f"{host}:{port}", "--quiet"]
    with serving(command, port, "/minio/health/cluster", host, env=os.environ | settings) as server:
        yield _with_bucket(server.address)


@contextlib.contextmanager
def running_seaweedfs(folder):
    """Gives the variables that lead to it."""
    keys = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
    user = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = "master", "volume", "filer", "s3"
    options = {f"-{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options |= {"-ip": "127.0.0.1", "-ip.bind": "127.0.0.1", "-master.telemetry": "false", "-s3.port.iceberg": 0}
    options |= {"-dir": folder, "-s3.config": folder / "s3.json", "-volume.max": 100, "-volume.minFreeSpace": 0}
    options |= {"-filer.localSocket": "filer.sock", "-s3.localSocket": "s3.sock", "-master.peers": "none"}
    command = [TOOLS / "weed", "server", "-s3", *(f"{name}={value}" for name, value in options.items())]
    how = {"env": {"HOME": str(folder)}, "cwd": folder}
    with (
        (folder / "log").open("w") as log,
        serving(command, options["-s3.port"], "/healthz", stderr=log, **how) as server,
    ):
        try:
            yield _with_bucket(server.address)
        finally:
            server.kill()  # it would first wait for ten seconds or more
            for part in parts:
                Path(f"/tmp/seaweedfs-{part}-grpc-{options[f'-{part}.port.grpc']}.sock").unlink(missing_ok=True)


def _with_bucket(address):
    client = boto3.client("s3", endpoint_url=address, **{name.lower(): value for name, value in KEYS.items()})

    def has_bucket():
        with contextlib.suppress(client.exceptions.ClientError):
            return client.create_bucket(Bucket=BUCKET)

    wait_for(has_bucket, 30)
    for _ in range(3):  # a new SeaweedFS holds up one of the first writes for 15 s, which no test is to meet
        client.put_object(Bucket=BUCKET, Key="first", Body=b"1")
    client.delete_object(Bucket=BUCKET, Key="first")
    return KEYS | {"AWS_ENDPOINT_URL": address}


def upload(folder, uri):
    """With plain boto3."""
    client, (bucket, _, prefix) = boto3.client("s3"), uri.removeprefix("s3://").partition("/")

    def put(path):
        client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(put, filter(lambda path: path.is_file(), folder.rglob("*"))))
    return uri


def download(uri):
    """Each object's content, by its key below the URI, with plain boto3."""
    client, (bucket, _, prefix) = boto3.client("s3"), uri.partition("://")[2].partition("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
    keys = [one["Key"] for page in pages for one in page.get("Contents", ())]
    return {key[len(prefix) + 1 :]: client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}
