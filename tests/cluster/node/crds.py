"""Installs the upstream CRDs in the given folder, as soon as the API server answers."""

import contextlib
import gc
import gzip
import json
import ssl
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

FILES = ["argoproj.io_*", "trainer.kubeflow.org_*", "kubeflow.org_pytorchjobs.*", "pipelines.kubeflow.org_*"]
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
TOKEN = Path("/run/node/tokens.csv").read_text().partition(",")[0]
TLS = ssl.create_default_context(cafile="/run/node/server.crt")


def call(path, body=None):
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"https://10.96.0.1{path}", body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, context=TLS, timeout=120) as response:
        return response.read()


def wait_for(path):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return call(path)
        time.sleep(0.1)
    return call(path)


def without_descriptions(value):
    """They are most of the megabytes that the API server has to store and publish, and they validate nothing."""
    if isinstance(value, list):
        return [without_descriptions(item) for item in value]
    if isinstance(value, dict):
        return {
            key: without_descriptions(item)
            for key, item in value.items()
            if key != "description" or not isinstance(item, str)
        }
    return value


def read(file):
    text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return without_descriptions(yaml.load(text, yaml.CSafeLoader))


def install(crd):
    wait_for("/readyz")
    call(CRDS, crd)
    spec = crd["spec"]
    version = next(version["name"] for version in spec["versions"] if version["storage"])
    wait_for(f"/apis/{spec['group']}/{version}/{spec['names']['plural']}")


if __name__ == "__main__":
    gc.disable()  # it would be most of the time that loading takes
    files = [file for pattern in FILES for file in Path(sys.argv[1]).glob(pattern)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(install, map(read, files)))
