"""A real MinIO with dummy keys."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import boto3

from support import TOOLS, free_port, serving, wait_for

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret-0123"}
BUCKET = "tests"
DOMAIN = "obs.eu-test-1.example.test"  # MinIO takes BUCKET.DOMAIN as a host too


@contextlib.contextmanager
def running_minio(folder, host="127.0.0.1"):
    """Gives the variables that lead to it."""
    port = free_port()
    settings = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    settings |= {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    settings["MINIO_DOMAIN"] = DOMAIN
    command = [TOOLS / "minio", "server", folder / "data", "--address", f"{host}:{port}", "--quiet"]
    with serving(command, port, "/minio/health/cluster", host, env=os.environ | settings) as server:
        keys = {name.lower(): value for name, value in KEYS.items()}
        client = boto3.client("s3", endpoint_url=server.address, **keys)

        def has_bucket():
            with contextlib.suppress(client.exceptions.ClientError):
                return client.create_bucket(Bucket=BUCKET)

        wait_for(has_bucket, 30)
        yield KEYS | {"AWS_ENDPOINT_URL": server.address}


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
