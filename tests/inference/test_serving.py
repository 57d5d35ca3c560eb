"""The served model under odd, large and concurrent requests."""

import base64
import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import PyFuncModel
from mlflow.pyfunc.scoring_server import invocations
from PIL import Image

from helpers import encoded, texture
from kfvision.inference.predictor import Predictor
from kfvision.media.images import UnreadableImage
from kfvision.registry.packaging import signature_of
from kfvision.release.serving import ServedModel
from synthetic_videos import movie
from tiny_tasks import TINY_TASKS, untrained

PHOTO, STRIP = (base64.b64encode(encoded(one)).decode() for one in (texture(0, 40, 30), Image.new("1", (1, 70_000))))

# It prints its peak memory when idle, after one request, and after eight at once, as if it had eight cores.
PEAKS = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
os.sched_getaffinity = lambda _: range(8)
from kfvision.system.machine import peak_resident_bytes
from kfvision.release.serving import _load_pyfunc
model, request = _load_pyfunc(sys.argv[1]), {sys.argv[2]: [Path(sys.argv[3]).read_bytes()]}
for count in (0, 1, 8):
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(model.predict, [request] * count))) == count
    print(peak_resident_bytes())
"""


@pytest.fixture(scope="module")
def poser(tmp_path_factory):
    return untrained("keypoints", tmp_path_factory.mktemp("poser"))


@pytest.fixture(scope="module")
def pyfunc(poser):
    return PyFuncModel(Model(signature=signature_of(poser.task)), ServedModel(poser))


@pytest.fixture(scope="module")
def post(pyfunc):
    """To the handler of MLflow's server."""

    def send(body):
        text, kind = (body, "text/csv") if isinstance(body, str) else (json.dumps(body), "application/json")
        return json.loads(invocations(text, kind, pyfunc, pyfunc.metadata.get_input_schema()).response)["predictions"]

    return send


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": {"image": [PHOTO, None]}}, "Image 1 cannot be read: its cell holds no file"),
        ({"instances": [{"image": None}]}, "Image 0 cannot be read: its cell holds no file"),
        ({"inputs": {"image": [[1, 2]]}}, "Image 0 cannot be read: its cell holds no file"),
        ({"inputs": {"image": [STRIP]}}, "Image 0 cannot be read: a side of the image is longer"),
        ("image\nphoto é.jpg\n", "Image 0 cannot be read: not an image"),
        ("image,other\n,1\n", "Image 0 cannot be read: its cell holds no file"),
        ({"dataframe_records": [{"image": PHOTO, "boxes": [[1, 2, 20, 25]]}]}, "as JSON inside a text"),
    ],
)
def test_a_bad_request_gets_400_with_its_reason_and_no_stack_trace(post, body, message):
    with pytest.raises(MlflowException, match=message) as refusal:
        post(body)
    assert refusal.value.get_http_status_code() == 400 and "Traceback" not in refusal.value.serialize_as_json()


def test_csv_is_answered_as_json_is(post):
    records = [{"image": PHOTO, "boxes": "[[1, 2, 20, 25]]"}, {"image": PHOTO}]
    answer = post(f'image,boxes\n{PHOTO},"[[1, 2, 20, 25]]"\n{PHOTO},\n')
    assert answer == post({"dataframe_records": records})
    assert [one["persons"][0]["box"] for one in answer] == [[1, 2, 20, 25], [0, 0, 40, 30]]


def test_in_python_it_takes_paths_base64_bytes_and_pillow_images(pyfunc, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(base64.b64decode(PHOTO))
    (expected,) = pyfunc.predict({"image": [path.read_bytes()]})
    for cell in (path, PHOTO, path.read_bytes(), Image.open(path)):
        for rows in ({"image": [cell]}, [{"image": cell}], pd.DataFrame({"image": [cell]})):
            assert pyfunc.predict(rows) == [expected]
    assert len(pyfunc.predict({"image": [path, PHOTO, path.read_bytes(), Image.open(path)]})) == 4
    answers = pyfunc.predict({"image": [PHOTO, PHOTO], "boxes": ["[]", "[[1, 2, 20, 25]]"]})
    assert [len(answer["persons"]) for answer in answers] == [0, 1]
    with pytest.raises(MlflowException, match=r"b\.png does not exist"):
        pyfunc.predict({"image": [tmp_path / "b.png"]})


@pytest.mark.parametrize("name", TINY_TASKS)
def test_what_a_task_answers_passes_mlflows_own_check_against_the_output_signature(name, tmp_path):
    bundle = untrained(name, tmp_path / "bundle")
    signature = ModelSignature.from_dict(signature_of(bundle.task).to_dict())
    picture = texture(0, 128, 64)
    file = movie([np.asarray(picture)] * 8) if name == "video" else encoded(picture)
    served = PyFuncModel(Model(signature=signature), ServedModel(bundle))
    answers = served.predict({bundle.task.medium.noun: [file, file]})
    assert len(answers) == 2 and TINY_TASKS[name].prediction_key in answers[0]

    # MLflow checks only inputs, so the answers go into a model that takes what ours gives.
    taker = SimpleNamespace(predict=lambda rows: list(rows[0]))
    checked = PyFuncModel(Model(signature=ModelSignature(signature.outputs)), taker)
    answers.append({"of a user": [{"a": None}, 1.5, "b"], "accepted": False, "nothing": None})
    assert checked.predict(pd.DataFrame({0: answers})) == answers
    with pytest.raises(MlflowException, match="Failed to enforce schema"):
        checked.predict(pd.DataFrame({0: ["cat"]}))


def test_text_never_names_a_file_of_the_server(pyfunc, post, tmp_path):
    (tmp_path / "a.png").write_bytes(base64.b64decode(PHOTO))
    for text in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        in_base64 = base64.b64encode(text.encode()).decode()
        for body in (
            f"image\n{text}\n",
            {"inputs": {"image": [text]}},
            {"instances": [{"image": text}]},
            {"dataframe_records": [{"image": in_base64}]},
        ):
            with pytest.raises(MlflowException, match="Image 0 cannot be read: not an image"):
                post(body)
        with pytest.raises(MlflowException, match=r"not an image.* give a path as a pathlib\.Path"):
            pyfunc.predict({"image": [text]})


def test_concurrent_requests_each_get_their_own_answer(poser):
    predictor, files = Predictor(poser), [encoded(texture(seed, 40 + seed, 30)) for seed in range(12)]
    with ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(lambda file: next(predictor.predict([file, b"junk"])), files))
    assert answers == [next(predictor.predict([file])) for file in files]


@pytest.mark.parametrize("name", ["classify", "detect", "keypoints"])
def test_the_thinnest_images_are_predicted_and_drawn_or_refused(name, tmp_path):
    bundle, shapes = untrained(name, tmp_path), [(65_500, 1), (1, 65_500), (3_000_000, 1), (2, 65_501)]
    files = [encoded(Image.new("L", shape, 90)) for shape in shapes]
    results = list(Predictor(bundle).predict(files))
    assert [isinstance(one, UnreadableImage) for one in results] == [False, False, True, True]
    for file, shape, prediction in zip(files[:2], shapes, results, strict=False):
        for box in prediction.get("boxes", ()):
            box["score"] = 1  # so that it is drawn
        assert encoded(picture := bundle.task.picture(file, prediction, None), "JPEG") and picture.size == shape


def test_memory_does_not_grow_with_the_boxes_of_a_whole_request(poser):
    predictor, file, peaks = Predictor(poser), encoded(texture(0)), []
    for rows in (1, 6):
        tracemalloc.start()
        next(predictor.predict([file] * rows, [[{"box": [5, 5, 60, 60]}] * 256] * rows))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def large_file(kind):
    if kind == "video":
        return movie([np.zeros((4320, 7680, 3), np.uint8)] * 3, codec="mpeg4")
    return encoded(Image.new("1", (8000, 8000)))


@pytest.mark.faults
@pytest.mark.parametrize(("name", "kind"), [("classify", "image"), ("video", "video")])
def test_eight_large_requests_at_once_take_little_more_memory_than_one(name, kind, tmp_path):
    bundle = untrained(name, tmp_path / "bundle")
    (tmp_path / "file").write_bytes(large_file(kind))
    command = [sys.executable, "-c", PEAKS, bundle.store.uri, kind, tmp_path / "file"]
    idle, one, eight = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert eight - idle < 3 * (one - idle)
