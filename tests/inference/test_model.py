"""The Python face of a model: what it takes, what it refuses, and what it leaves behind."""

import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import encoded, texture
from kfvision.errors import InputError, KfvisionError
from kfvision.inference.model import Model
from kfvision.media.images import read_image, upright_pixels
from tiny_tasks import untrained

PHOTO = texture(0, 40, 30)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return untrained("classify", tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def model(bundle):
    with Model(bundle) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def poser(tmp_path_factory):
    with Model(untrained("keypoints", tmp_path_factory.mktemp("poser"))) as loaded:
        yield loaded


def test_each_kind_of_input_gives_the_same_answer_and_drawing(model, tmp_path):
    path = tmp_path / "a.png"
    PHOTO.save(path)
    from_opencv = np.asarray(PHOTO)[..., ::-1].copy()[..., ::-1]
    inputs = [str(path), path, path.read_bytes(), Image.open(path), np.asarray(PHOTO), from_opencv]
    answers = [model.predict([one], draw=tmp_path / str(at))[0] for at, one in enumerate(inputs)]
    assert [one.pop("path") for one in answers] == [str(path)] * 2 + [None] * 4
    assert len({Path(one.pop("drawing")).read_bytes() for one in answers}) == 1
    assert answers == [json.loads(json.dumps(answers[0]))] * 6
    assert (model.task, model.classes, set(answers[0])) == ("classify", ["a", "b"], {"label", "score", "top5"})
    assert model.predict([]) == [] and len(model.predict(np.stack([PHOTO, PHOTO]))) == 2


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [
        *((mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")),
        *(("RGB", file_format) for file_format in ("JPEG", "TIFF", "WEBP")),
        ("CMYK", "JPEG"),
    ],
)
def test_a_pillow_image_gives_the_pixels_of_its_file_each_time(mode, file_format):
    image, exif, file = PHOTO.convert("L" if mode == "I;16" else mode).convert(mode), Image.Exif(), io.BytesIO()
    if "A" in mode:
        image.putalpha(PHOTO.getchannel("R"))
    exif[0x0112] = 6
    image.save(file, file_format, exif=exif)
    expected, opened = read_image(file.getvalue()), Image.open(file)
    assert expected.shape == (40, 30, 3)
    assert np.array_equal(upright_pixels(opened), expected) and np.array_equal(upright_pixels(opened), expected)


def closed_image():
    with Image.open(io.BytesIO(encoded(PHOTO))) as image:
        image.close()
    return image


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("a.jpg", "takes a list of inputs, and got 'a.jpg'"),
        (b"bytes", "got one bytes"),
        (PHOTO, "got one Image"),
        (np.asarray(PHOTO), "got one ndarray"),
        ([PHOTO, np.zeros((4, 4, 3))], r"inputs\[1\] is an array of float64"),
        ([np.zeros((3, 4, 4), np.uint8)], r"inputs\[0\] .* the shape \(3, 4, 4\)"),
        ([np.zeros((4, 4), np.uint8)], r"the shape \(4, 4\)"),
        ([None], r"inputs\[0\] is of the type NoneType"),
        ([PHOTO, b"junk"], r"inputs\[1\] cannot be read: not an image"),
        ([Image.new("RGB", (0, 0))], r"inputs\[0\] cannot be read: it must have 1 to"),
        ([closed_image()], r"inputs\[0\] cannot be read: the Pillow image is closed"),
        (["absent.jpg"], "absent.jpg does not exist"),
        ([__file__], "test_model.py cannot be read: not an image"),
        ([Path(__file__).parent], "inference is a folder"),
    ],
)
def test_a_wrong_input_is_named(model, inputs, message):
    with pytest.raises(InputError, match=message):
        model.predict(inputs)


def test_boxes_are_given_for_each_input(poser, model, tmp_path):
    answers = poser.predict([PHOTO] * 3, boxes=[np.array([[1, 2, 20, 25]]), [], None])
    assert [[one["box"] for one in answer["persons"]] for answer in answers] == [[[1, 2, 20, 25]], [], [[0, 0, 40, 30]]]
    (tmp_path / "boxes.json").write_text("{}")
    for asked, options, message in [
        (poser, {"boxes": []}, "The number of inputs is 1"),
        (poser, {"boxes": [[(9, 9, 2, 2)]]}, r"boxes\[0\]: .* is not a box"),
        (poser, {"boxes": tmp_path / "boxes.json"}, r"inputs\[0\] has no path"),
        (poser, {"detector": model}, "'classify', which gives no boxes"),
        (model, {"boxes": [[]]}, "takes no boxes"),
    ]:
        with pytest.raises(InputError, match=message):
            asked.predict([PHOTO], **options)


def test_a_model_leaves_torch_as_it_was_and_ends_its_threads(bundle):
    def state():
        flags = torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32
        return torch.get_rng_state().tolist(), flags

    def use():
        with Model(bundle) as model:
            model.predict([PHOTO])
        return model

    before, threads = state(), set(threading.enumerate())
    with ThreadPoolExecutor(2) as pool:
        closed = [future.result() for future in (pool.submit(use), pool.submit(use))]
    assert state() == before and set(threading.enumerate()) <= threads
    with pytest.raises(KfvisionError, match="has been closed"):
        closed[0].predict([PHOTO])


def test_importing_it_imports_no_torch():
    code = "import sys, kfvision.inference.model; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
