"""What prepare says that it understood, and the page of samples. Marks are checked against the pictures' own pixels."""

import base64
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from file_damage import flip
from helpers import encoded, manifest, texture, tiny_task, write_files, write_shapes
from kfvision import pipeline
from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.gc.collect import collect
from kfvision.storage import open_file
from kfvision.tasks import load_task
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.main import app
from synthetic_rooms import as_json, plan, trace
from synthetic_videos import movie, number_of, numbered

HOSTILE = '<script>alert(1)<\\script>"><img src=x>\x1b[2J'
OWN_TASK = """
from kfvision.api import Found, LabelledFile, Task

class Spots(Task):
    metric_names = ("near",)
    score = metrics = method = None

    def find_files(self, source):
        return Found([LabelledFile(one, [30, 10], one.key.split("/")[0]) for one in source.entries], "spots")

    def draw(self, image, prediction, label):
        image.putpixel(prediction["spot"], 0)

class Marked(Spots):
    def label_picture(self, image, label, scale):
        x, y = (round(value * scale) for value in label)
        image.paste("red", (x - 4, y - 4, x + 4, y + 4))
        return image

class Broken(Spots):
    def label_picture(self, image, label, scale):
        image.paste("red", (0, 0, *image.size))
        raise KeyError("no such joint")
"""


class Page(HTMLParser):
    """Its text, its tags, and its figures, each with the headings above it."""

    def __init__(self, uri):
        super().__init__()
        self.text, self.tags, self.figures, self._place, self._tag = "", set(), [], {}, ""
        store, key = open_file(uri)
        self.feed(store.read(key).decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._tag = self._tag if tag == "i" else tag
        if tag == "figure":
            self.figures.append(dict(self._place))
        elif tag == "img":
            content = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/jpeg;base64,"))
            self.figures[-1]["pixels"] = np.asarray(Image.open(io.BytesIO(content)), int)

    def handle_data(self, text):
        self.text += f"{text} "
        if self._tag in ("h2", "h3"):
            self._place[self._tag] = text
        elif self.figures and self._tag in ("b", "code"):
            self.figures[-1].setdefault({"b": "caption", "code": "path"}[self._tag], text)
        self._tag = ""

    def figure(self, path):
        return next(one for one in self.figures if one["path"] == path)


@pytest.fixture
def prepare(tmp_path):
    def call(recipe, *overrides, workspace=tmp_path / "ws"):
        settings = "data.decoder=pillow", *overrides
        task = tiny_task(*settings) if recipe == "digits" else load_task(recipe, settings)
        return pipeline.prepare(task, str(tmp_path / "data"), str(workspace))

    return call


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def is_coloured(pixels):
    return np.ptp(pixels, axis=2) > 90


def grey_scene(seed, size=(600, 400)):
    """Dark, and without colour, so that whatever is bright or coloured on it can be found."""
    return texture(seed, 60, 40).convert("L").point(lambda level: 40 + level // 4).resize(size).convert("RGB")


def write_coco(folder, images, category):
    """`images` has each split's files, with their contents, stated sizes and annotations."""
    for split, files in images.items():
        listed, annotations = [], []
        for number, (name, (content, (width, height), objects)) in enumerate(files.items()):
            write_files(folder, {f"{split}/{name}": content})
            listed.append({"id": number, "file_name": name, "width": width, "height": height})
            annotations += [{"image_id": number, "category_id": 1, **one} for one in objects]
        annotations = [one | {"id": at} for at, one in enumerate(annotations)]
        document = {"images": listed, "annotations": annotations, "categories": [{"id": 1, **category}]}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(document))


def test_each_picture_is_its_file_under_its_class_and_split(prepare, tmp_path):
    data = write_shapes(tmp_path / "data", 8)
    result = prepare("digits")
    sides = {
        row["path"]: row["split"] for row in manifest(Dataset.open(f"{tmp_path}/ws/datasets/{result['dataset']['id']}"))
    }
    page = Page(result["preview"])
    counts = result["dataset"]["class_splits"]
    assert len(page.figures) == sum(min(3, count) for one in counts.values() for count in one.values())
    for figure in page.figures:
        name, split = figure["path"].split("/")[0], sides[figure["path"]]
        assert (figure["h2"], figure["h3"]) == (name, f"{split}: {counts[name][split]}")
        source = Image.open(data / figure["path"]).resize(figure["pixels"].shape[1::-1])
        assert abs(figure["pixels"] - np.asarray(source)).mean() < 12


@pytest.mark.parametrize("encoding", ["compressed", "raw"])
def test_a_box_lies_around_its_object_in_a_photo_that_was_turned_and_shrunk(prepare, tmp_path, encoding):
    photo, exif = grey_scene(0), Image.Exif()
    photo.paste("white", (120, 100, 300, 220))
    exif[0x0112] = 6
    box = {"bbox": [110, 90, 200, 140]}  # in the file's own frame, ten pixels around the object
    train = {
        "turned.jpg": (encoded(photo, "JPEG", exif=exif), photo.size, [box]),
        "empty.jpg": (encoded(grey_scene(1), "JPEG"), photo.size, []),
    }
    test = {"other.jpg": (encoded(grey_scene(2), "JPEG"), photo.size, [box, box | {"bbox": [400, 200, 50, 50]}])}
    write_coco(tmp_path / "data", {"train": train, "test": test}, {"name": "猫"})
    result = prepare("detect-small", "data.size=96", "data.val_share=0", f"data.encoding={encoding}")
    page = Page(result["preview"])

    pixels = page.figure("train/turned.jpg")["pixels"]
    assert pixels.shape == (360, 240, 3)
    left, top, right, bottom = extent(is_coloured(pixels))
    assert [left, top, right, bottom] == pytest.approx([0.6 * 170, 0.6 * 110, 0.6 * 310, 0.6 * 310], abs=2)
    inside = pixels[top:bottom, left:right].min(2) > 200
    assert extent(inside) == pytest.approx([6, 6, right - left - 6, bottom - top - 6], abs=3)
    assert (pixels[top - 12 : top, left : left + 12].min(2) > 150).any(), "its name is above it"
    assert page.figure("test/other.jpg")["caption"] == "2 猫 (#1)"

    negative = page.figure("train/empty.jpg")
    assert negative["h2"] == "Negatives" and not is_coloured(negative["pixels"]).any()
    assert result["dataset"]["negatives"] == {"train": 1, "val": 0, "test": 0}
    assert "Negatives 1 train, 0 val, 0 test." in summary.understood(result, [])


def test_joints_and_the_limbs_that_the_labels_define_are_drawn_in_their_places(prepare, tmp_path):
    joints = np.array([(100, 100), (500, 100), (300, 300)])
    person = {"bbox": [20, 40, 560, 340], "keypoints": [int(value) for x, y in joints for value in (x, y, 2)]}
    images = {
        split: {"a.jpg": (encoded(grey_scene(seed), "JPEG"), (600, 400), [person])}
        for seed, split in enumerate(("train", "test"))
    }
    write_coco(tmp_path / "data", images, {"name": "kite", "keypoints": ["a", "b", "c"], "skeleton": [[1, 3]]})
    page = Page(prepare("keypoints-small", "data.stored_size=100", "data.val_share=0")["preview"])
    marked = is_coloured(page.figure("train/a.jpg")["pixels"])

    def is_marked(place):
        x, y = (0.8 * place).round().astype(int)
        return marked[y - 1 : y + 2, x - 1 : x + 2].any()

    a, b, c = joints
    assert [is_marked(place) for place in (a, b, c, (a + c) / 2)] == [True] * 4
    assert [is_marked(place) for place in ((a + b) / 2, (b + c) / 2)] == [False] * 2
    assert 'data.limbs: [["a", "c"]]' in page.text


def test_a_rooms_edges_are_drawn_where_its_walls_meet_the_floor_and_the_ceiling(prepare, tmp_path):
    for seed, split in enumerate(("train", "test")):
        files = {"image/a.jpg": encoded(grey_scene(seed, (256, 128)), "JPEG"), "label/a.json": as_json(*plan(seed))}
        write_files(tmp_path / "data" / split, files)
    figure = Page(prepare("layout-small", "data.size=64", "data.val_share=0")["preview"]).figure("train/image/a.jpg")
    height = len(figure["pixels"])
    is_wall = trace(*plan(0), height)[0] >= 2
    marked = (figure["pixels"][..., 1] - figure["pixels"][..., 0] > 40)[:, : 2 * height]
    for found, expected in ((marked, is_wall), (marked[::-1], is_wall[::-1])):
        assert np.quantile(abs(found.argmax(0) - expected.argmax(0)), 0.95) <= 2
    assert figure["caption"] == "4 corners"


def test_a_video_is_a_strip_from_its_first_frame_to_its_last(prepare, tmp_path):
    places = ("train/a", "train/b", "test/a")
    clips = {f"{place}/0.mp4": movie(numbered(250)[80 * at :][: 10 + 9 * at]) for at, place in enumerate(places)}
    write_files(tmp_path / "data", clips)
    settings = "data.frame_rate=30", "data.frame_interval=1", "data.stored_interval=1", "data.val_share=0"
    strip = Page(prepare("video-small", *settings)["preview"]).figure("train/b/0.mp4")["pixels"]
    assert [number_of(frame) for frame in np.array_split(strip, 4, axis=1)] == [80, 86, 92, 98]


def test_a_task_of_ones_own_is_shown_as_text_or_as_it_draws_and_cannot_fail_the_run(prepare, tmp_path, monkeypatch):
    (tmp_path / "previewed_spots.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(tmp_path)
    scenes = {f"{split}/a.png": encoded(grey_scene(at, (60, 40))) for at, split in enumerate(("train", "test"))}
    write_files(tmp_path / "data", scenes)
    plain, marked, broken = (
        Page(prepare(f"{{task: 'previewed_spots:{name}', model.name: x}}", "data.val_share=0")["preview"])
        for name in ("Spots", "Marked", "Broken")
    )
    for page in (plain, broken):
        figure = page.figure("train/a.png")
        assert figure["caption"] == "[30, 10]" and not is_coloured(figure["pixels"]).any()
    assert "KeyError('no such joint')" in broken.text and "failed" not in plain.text
    assert extent(is_coloured(marked.figure("train/a.png")["pixels"])) == pytest.approx([236, 76, 244, 84], abs=1)


def test_unchanged_data_is_not_drawn_again_and_any_change_that_shows_gives_a_new_page(prepare, tmp_path, monkeypatch):
    data = write_shapes(tmp_path / "data", 4)
    first = prepare("digits")
    content, path = Path(first["preview"]).read_bytes(), Page(first["preview"]).figures[0]["path"]
    assert Path(prepare("digits", workspace=tmp_path / "other")["preview"]).read_bytes() == content
    with monkeypatch.context() as patch:
        patch.setattr(ShardReader, "read_part", None)
        assert prepare("digits", "train.epochs=7")["preview"] == first["preview"]

    (data / path).rename((data / path).with_name("renamed.png"))
    renamed = prepare("digits")
    (data / "red/empty.png").write_bytes(b"")
    with_bad_file = prepare("digits", "data.max_bad=0.5")
    assert first["dataset"]["id"] == renamed["dataset"]["id"] == with_bad_file["dataset"]["id"]
    assert "renamed.png" in Page(renamed["preview"]).text
    assert "Cannot be used: 1, such as red/empty.png (the file is empty)." in Page(with_bad_file["preview"]).text


def test_a_damaged_sample_is_noted_and_the_next_prepare_draws_it(prepare, tmp_path):
    write_shapes(tmp_path / "data", 4)
    first = prepare("digits")
    content, dataset = Path(first["preview"]).read_bytes(), Dataset.open(str(next(tmp_path.glob("ws/datasets/*"))))
    Path(first["preview"]).unlink()
    row = manifest(dataset)[0]
    flip(tmp_path / "ws/shards" / dataset.form.id / row["shard"], row["offset"] + 100)
    page = Page(prepare("digits")["preview"])
    assert [one["path"] for one in page.figures if "pixels" not in one] == [row["path"]] and "damaged" in page.text
    assert Path(prepare("digits")["preview"]).read_bytes() == content


def test_many_classes_give_a_short_text_and_a_small_page_and_their_names_stay_text(prepare, tmp_path):
    names = [HOSTILE, *(f"class {number}" for number in range(149))]
    paths = [f"train/{name}/{at}.png" for name in names for at in range(1 if name == HOSTILE else 2)]
    noise = np.random.RandomState(0).randint(256, size=(len(paths) + 1, 8, 8, 3), dtype=np.uint8)
    files = zip([*paths, "test/class 7/0.png"], noise, strict=True)
    write_files(tmp_path / "data", {path: encoded(Image.fromarray(pixels)) for path, pixels in files})
    result = prepare("digits", "data.val_share=0")
    page, text = Page(result["preview"]), summary.understood(result, [])
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert len(page.figures) == 41 and {"class 7", shown} <= {one["h2"] for one in page.figures}
    assert "script" not in page.tags and all(f"{name} " in page.text for name in names[1:])
    assert len(text.splitlines()) < 30 and shown in text and "\x1b" not in text and "the other 130" in text


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ([], "The data gives no val or test, so both are carved from it."),
        (["train", "test"], "The data gives test, and val is carved from train."),
        (["train", "val"], "The data's val serves as test, and val is carved from train."),
        (["train", "val", "test"], "The data gives val and test."),
    ],
)
def test_the_command_and_the_page_give_the_same_account(tmp_path, sides, expected):
    data = write_files(tmp_path / "data", {f"{at}.png": encoded(texture(at, 24, 24)) for at in range(36)})
    rows = [
        [f"{at}.png", "ab"[at % 2], f"g{at // 2}", *sides[at // 2 % 3 % (len(sides) or 1) :][:1]] for at in range(36)
    ]
    (data / "labels.csv").write_text(
        "\n".join(map(",".join, [["file", "label", "group", "split"][: len(rows[0])], *rows]))
    )
    words = ["prepare", "digits", "--data", str(data), "--workspace", str(tmp_path / "ws"), "-o", "data.val_share=0.3"]
    words += ["-o", "data.test_share=0.3", "-o", "data.decoder=pillow"]
    text = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    result = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    dataset, page = result["dataset"], Page(result["preview"])
    splits = "{train} train, {val} val, {test} test. ".format(**dataset["splits"])
    for said in (dataset["layout"], splits + expected, "18, with 36 samples.", "Not samples: 1,"):
        assert said in text and said in page.text
    assert dataset["given_splits"] == sides and f"Preview   {result['preview']}\n" in text
    assert re.search(" a +{train} +{val} +{test}\n".format(**dataset["class_splits"]["a"]), text)


def test_gc_takes_an_old_page_but_no_copy_and_no_page_of_a_users(prepare, tmp_path):
    write_shapes(tmp_path / "data", 4)
    page = Path(prepare("digits")["preview"])
    theirs = {
        f"{'a' * 20}/preview.html": page.read_bytes(),
        f"{'b' * 20}/preview.html": b"<html>",
        f"{'b' * 20}/alive": b"",
    }
    write_files(tmp_path / "ws/previews", theirs)
    assert "previews" not in collect(str(tmp_path / "ws"), 1).freed
    collect(str(tmp_path / "ws"), 0)
    assert not page.parent.exists() and all((tmp_path / "ws/previews" / key).exists() for key in theirs)


def test_a_bucket_gets_the_same_page_and_then_only_two_requests_for_it(prepare, tmp_path, s3_root, proxy):
    write_shapes(tmp_path / "data", 4)
    store, key = open_file(prepare("digits", workspace=s3_root)["preview"])
    assert store.read(key) == Path(prepare("digits")["preview"]).read_bytes()
    proxy.requests.clear()
    prepare("digits", workspace=s3_root)
    assert [one.method for one in proxy.requests if "/previews/" in one.path or one.path.endswith(".tar")] == [
        "HEAD",
        "PUT",
    ]
