"""Programs that others wrote, against our server: Triton's client, and Schemathesis. This installs them."""

import json
import subprocess
import venv

import pytest

from live_server import PHOTOS, as_predict_gives, served
from tiny_tasks import untrained

pytestmark = pytest.mark.long

NAME, TOKEN, BOXES = "keypoints-small", "a-token", [[[1, 2, 20, 25]], [[3, 3, 30, 20]], []]

# It prints the predictions that it gets with binary tensors, and with JSON alone.
TRITON = """
import base64, json, sys
import numpy as np
from tritonclient import http
address, name, token, boxes, *paths = sys.argv[1:]
client, login = http.InferenceServerClient(address), {"Authorization": f"Bearer {token}"}
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name, headers=login)
assert not client.is_model_ready("other", headers=login)
assert "binary_tensor_data" in client.get_server_metadata(headers=login)["extensions"]
metadata, files = client.get_model_metadata(name, headers=login), [open(path, "rb").read() for path in paths]
for binary in (True, False):
    columns = files if binary else map(base64.b64encode, files), map(json.dumps, json.loads(boxes))
    inputs = [http.InferInput(one["name"], [len(files)], one["datatype"]) for one in metadata["inputs"]]
    for one, cells in zip(inputs, columns):
        one.set_data_from_numpy(np.array(list(cells), object), binary)
    output = metadata["outputs"][0]["name"]
    outputs = None if binary else [http.InferRequestedOutput(output, binary_data=False)]
    result = client.infer(name, inputs, outputs=outputs, request_id="7", headers=dict(login))  # it adds to them
    assert result.get_response()["id"] == "7" and ("data" in result.get_output(output)) != binary
    print(json.dumps([json.loads(one) for one in result.as_numpy(output)]))
"""


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("others"), with_pip=True)
    run(folder / "bin/pip", "install", "--no-compile", "tritonclient[http]==2.76.0", "schemathesis==4.32.5")
    return folder / "bin"


@pytest.fixture(scope="module")
def poser(tmp_path_factory):
    return untrained("keypoints", tmp_path_factory.mktemp("poser")).store.uri


@pytest.fixture
def server(poser):
    with served(poser, token=TOKEN) as client:
        yield client


def test_tritons_client_gets_what_predict_gives(programs, poser, server, tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, content in zip(paths, [*PHOTOS[:2], b"junk"], strict=True):
        path.write_bytes(content)
    words = server.url.removeprefix("http://"), NAME, TOKEN, json.dumps(BOXES), *paths
    lines = run(programs / "python", "-c", TRITON, *words).splitlines()
    assert list(map(json.loads, lines)) == [as_predict_gives(poser, paths, boxes=BOXES)] * 2


def test_requests_that_are_generated_from_the_openapi_spec_get_no_500(programs, server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.name" = "{NAME}"\n')
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance,ignored_auth"
    options = "--checks", checks, "--max-examples", 100, "--seed", 0, "--header", f"Authorization: Bearer {TOKEN}"
    print(run(programs / "schemathesis", "run", f"{server.url}/openapi.json", *options, cwd=tmp_path))
    metrics = server.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text
    print(*(line for line in metrics.splitlines() if line.startswith("kfvision_requests_total")), sep="\n")
    assert 'route="/v2/models/{name}/infer",status="400"' in metrics and 'route="/invocations",status="200"' in metrics
    assert 'status="5' not in metrics
