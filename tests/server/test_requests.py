"""Each way to ask gives what `predict` gives, and a wrong request is told why."""

import json
import struct
from urllib.parse import quote

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import encoded, texture
from live_server import PHOTOS, as_predict_gives, in_base64, served
from synthetic_videos import movie, moving
from tiny_tasks import TINY_TASKS, untrained

TWO, TEXTS = PHOTOS[:2], [in_base64(photo) for photo in PHOTOS[:2]]
BOXES = [[[1, 2, 20, 25]], [[3, 3, 30, 20], [22, 1, 39, 28]]]
BOX_TEXTS = list(map(json.dumps, BOXES))
RECORDS = [{"image": text, "boxes": boxes} for text, boxes in zip(TEXTS, BOX_TEXTS, strict=True)]
MODEL = {"name": "keypoints-small", "version": None}
INFER = "/v2/models/keypoints-small/infer"


@pytest.fixture(scope="module")
def poser(tmp_path_factory):
    torch.manual_seed(0)
    return untrained("keypoints", tmp_path_factory.mktemp("poser")).store.uri


@pytest.fixture(scope="module")
def server(poser):
    with served(poser) as client:
        yield client


@pytest.fixture(scope="module")
def expected(poser):
    return as_predict_gives(poser, TWO, boxes=BOXES)


def tensor(name, data, **more):
    return {"name": name, "datatype": "BYTES", "shape": [len(data)], "data": data} | more


@pytest.mark.parametrize("task", TINY_TASKS)
def test_every_task_answers_as_predict_does_and_a_bad_file_has_its_own_error(task, tmp_path):
    torch.manual_seed(0)
    bundle = untrained(task, tmp_path).store.uri
    good = movie(moving(0, "up", count=12, side=48)) if task == "video" else encoded(texture(0, 96, 48))
    files = [b"junk", good, good[:150]]
    with served(bundle) as client:
        alone, together = client.post(data=good), client.post(files=[("any", ("a", one)) for one in files])
    wanted = as_predict_gives(bundle, files)
    assert ["error" in one for one in wanted] == [True, False, True] and TINY_TASKS[task].prediction_key in wanted[1]
    assert together.status_code == 200 and together.json()["predictions"] == wanted
    assert alone.json() == {"predictions": wanted[1:2], "model": {"name": TINY_TASKS[task].recipe, "version": None}}


@pytest.mark.parametrize(
    "body",
    [
        {"dataframe_records": RECORDS, "params": {}},
        {"dataframe_records": [{"image": text, "boxes": one} for text, one in zip(TEXTS, BOXES, strict=True)]},
        {"dataframe_split": {"columns": ["boxes", "image"], "data": list(zip(BOX_TEXTS, TEXTS, strict=True))}},
        {"instances": RECORDS},
        {"inputs": RECORDS},
        {"inputs": {"image": [text[:76] + "\n" + text[76:] for text in TEXTS], "boxes": BOX_TEXTS}},
    ],
)
def test_mlflows_forms_are_taken(server, expected, body):
    for path in ("/invocations", "/predict"):
        assert server.post(path, json=body).json() == {"predictions": expected, "model": MODEL}


def test_boxes_come_with_a_body_or_a_form(server, expected):
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    alone = server.post(f"/predict?boxes={quote(BOX_TEXTS[0])}", TWO[0], headers=as_curl)
    assert alone.json()["predictions"] == expected[:1]
    form = server.post(data={"boxes": BOX_TEXTS}, files=[("image", ("a.jpg", photo)) for photo in TWO])
    assert form.json()["predictions"] == expected


@pytest.mark.parametrize("boxes", ["[[1, 2]]", "[[", "[" * 5000, "[[NaN, 1, 2, 3]]"], ids=len)
def test_wrong_boxes_spoil_only_their_own_row(server, expected, boxes):
    answer = server.post("/invocations", json={"instances": [RECORDS[0] | {"boxes": boxes}, RECORDS[1]]}).json()
    assert "its boxes cannot be read" in answer["predictions"][0]["error"] and answer["predictions"][1] == expected[1]


def test_text_is_never_a_path_or_an_address(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PHOTOS[0])
    for text in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), f"{server.url}/v2"):
        for answer in (
            server.post(data=text),
            server.post("/invocations", json={"instances": [text, in_base64(text.encode())]}),
            server.post(INFER, json={"inputs": [tensor("image", [text])]}),
        ):
            assert answer.status_code == 400 and "not an image" in answer.json()["error"]
            assert answer.json()["model"] == MODEL
    assert server.metric("kfvision_requests_total", route="/v2") == 0


@pytest.mark.parametrize(
    ("path", "keywords", "status", "message"),
    [
        ("/predict", {"data": b""}, 400, "the file is empty"),
        ("/predict", {"data": TWO[0], "headers": {"Content-Encoding": "gzip"}}, 415, "without a Content-Encoding"),
        ("/predict", {"files": {"image": (None, "a.jpg")}}, 400, "curl -F image=@FILE"),
        ("/predict", {"files": {"image": TWO[0]}, "data": {"boxes": BOX_TEXTS}}, 400, "Send one for each"),
        ("/predict", {"data": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "form cannot be read"),
        ("/invocations", {"data": TWO[0]}, 400, "not JSON"),
        ("/invocations", {"data": b"[" * 100_000}, 400, "not JSON"),
        ("/invocations", {"data": b"[" + b"[]," * 200_000 + b"[]]"}, 413, "more than 200,000 values"),
        ("/invocations", {"json": {"image": TEXTS}}, 400, "exactly one of the keys"),
        ("/invocations", {"json": {"instances": [{"photo": TEXTS[0]}]}}, 400, "no column 'image'"),
        ("/invocations", {"json": {"inputs": {"image": []}}}, 400, "holds no image"),
        ("/invocations", {"json": {"inputs": {"image": [None]}}}, 400, "its cell holds no file"),
        ("/invocations", {"json": {"dataframe_split": {"data": [1]}}}, 400, "dataframe_split must be like"),
        (INFER, {"json": {"inputs": [{"name": "image"}]}}, 400, "At inputs.0.shape: Field required"),
        (INFER, {"json": {"inputs": [tensor("image", [0.5], datatype="FP32")]}}, 400, "'image' of BYTES"),
        (INFER, {"json": {"inputs": [tensor("image", TEXTS, shape=[3])]}}, 400, "the 3 elements of its shape"),
        (INFER, {"json": {"inputs": [tensor("image", TEXTS)], "outputs": [{"name": "y"}]}}, 400, "no output 'y'"),
        (INFER, {"data": b"{}", "headers": {"Inference-Header-Content-Length": "-1"}}, 400, "number of bytes"),
        ("/v2/models/cats/infer", {"json": {}}, 404, "only the model 'keypoints-small'"),
        ("/v2/models/keypoints-small/versions/None/infer", {"json": {}}, 404, "only the model"),
        ("/nowhere", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_told_why(server, path, keywords, status, message):
    answer = server.post(path, **keywords)
    assert answer.status_code == status and message in answer.json()["error"]


def test_the_open_inference_protocol_in_json(server, expected):
    inputs = [tensor("image", [[text] for text in TEXTS], shape=[2, 1]), tensor("boxes", BOX_TEXTS)]
    answer = server.post(INFER, json={"id": "42", "inputs": inputs}).json()
    assert list(map(json.loads, answer["outputs"][0].pop("data"))) == expected
    output = {"name": "predictions", "datatype": "BYTES", "shape": [2]}
    assert answer == {"model_name": "keypoints-small", "id": "42", "outputs": [output]}
    metadata = server.get("/v2/models/keypoints-small").json()
    assert [one["name"] for one in metadata["inputs"] + metadata["outputs"]] == ["image", "boxes", "predictions"]
    assert server.get("/v2/models/keypoints-small/ready").json() == {"name": "keypoints-small", "ready": True}


def post_binary(server, tail, size):
    image = {"name": "image", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor("boxes", BOX_TEXTS), image], "parameters": {"binary_data_output": True}})
    return server.post(INFER, head.encode() + tail, headers={"Inference-Header-Content-Length": str(len(head))})


def test_the_open_inference_protocol_with_binary_tensors(server, expected):
    tail = b"".join(struct.pack("<I", len(photo)) + photo for photo in TWO)
    answer = post_binary(server, tail, len(tail))
    end = int(answer.headers["Inference-Header-Content-Length"])
    (output,), rest = json.loads(answer.content[:end])["outputs"], answer.content[end:]
    assert output["parameters"] == {"binary_data_size": len(rest)} and "data" not in output
    (first,) = struct.unpack_from("<I", rest)
    assert [json.loads(rest[4 : 4 + first]), json.loads(rest[8 + first :])] == expected
    for wrong, size in ((tail[:-1], len(tail) - 1), (tail, len(tail) + 1), (tail + b"x", len(tail)), (bytes(12), 12)):
        assert post_binary(server, wrong, size).status_code == 400


_KEYS = [
    "image",
    "boxes",
    "box",
    "score",
    "label",
    "columns",
    "data",
    "name",
    "shape",
    "datatype",
    "BYTES",
    "parameters",
    "binary_data_size",
]
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*_KEYS, TEXTS[0], "\ud800", ""])
_JSON = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(_KEYS), inner), max_leaves=8
)
_CORNERS = st.lists(st.sampled_from([0, 1, -5, 1e-9, 30.5, 9e8, -9e8]), min_size=4, max_size=4).map(sorted)
_BOX = st.fixed_dictionaries({"box": _CORNERS}, optional={"label": _JSON, "score": _LEAVES})


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(_JSON, st.sampled_from(["dataframe_records", "dataframe_split", "inputs"]), st.sampled_from(_KEYS), _BOX)
def test_no_json_gets_a_500(server, value, form, key, box):
    for path, body in (
        ("/invocations", {form: value}),
        ("/invocations", {"instances": [{"image": TEXTS[0], "boxes": [box]}]}),
        (INFER, {"inputs": [tensor("image", TEXTS[:1]) | {key: value}]}),
    ):
        answer = server.post(path, json.dumps(body))
        assert answer.status_code in (200, 400, 413) and answer.json()
    assert server.metric("kfvision_queue_bytes") == 0


def test_the_openapi_page_names_every_path_and_loads_nothing(server):
    spec, page = server.get("/openapi.json").json(), server.get("/docs").text
    assert {"/predict", "/invocations", "/v2/models/{name}/infer", "/metrics"} <= spec["paths"].keys()
    assert all(f" {path}</h3>" in page for path in spec["paths"])
    assert "://" not in page and "<script" not in page
