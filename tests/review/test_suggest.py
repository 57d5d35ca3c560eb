"""`suggest` from a model to a tool's files, and their way back through prepare."""

import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree.ElementTree import fromstring

import pytest
from PIL import Image

from helpers import encoded, manifest, prepared, read_files, texture, tiny_task, train_here, write_files, write_shapes
from kfvision.errors import InputError
from kfvision.identity import sample_key
from kfvision.inference.bundle import Bundle
from kfvision.inference.decision import Threshold, write_decision
from kfvision.inference.leakage import write_samples
from kfvision.review.round import Round
from kfvision.steps.predict import predict
from kfvision.steps.suggest import suggest
from kfvision.storage import open_store
from kfvision.tasks.prelabeller import Mark
from kfvision.tasks.reading import read_labels
from labelling import export, from_label_studio, random_model
from synthetic_keypoints import JOINTS, LIMBS
from synthetic_videos import movie, moving
from tiny_tasks import TINY_TASKS

CLASSES = ['R&D <"é">', "$5 bill", "two words"]
NAMES = ["a/1.jpg", "b/1.jpg", "test/my cat (ü) & +.jpg", "100% #1?.jpg", "tab\t.jpg", os.fsdecode(b"\xff.jpg"), "bare"]
BOTH = pytest.mark.parametrize("suffix", ["json", "xml"])


def photo(seed):
    """Each has another EXIF orientation."""
    exif = Image.Exif()
    exif[0x0112] = 1 + seed % 8
    return encoded(texture(500 + seed, 96, 64), "JPEG", exif=exif)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("pool"), {name: photo(at) for at, name in enumerate(NAMES)})


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return random_model(tiny_task(), CLASSES, tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def run(classifier, pool, tmp_path):
    def run(output="round1.json", count=4, model=classifier, data=pool, **options):
        output = output if "://" in output else str(tmp_path / output)
        return suggest(model, str(data), count, output, str(tmp_path / "ws"), **options).summary

    return run


class Case:
    """A task's earlier labels, a model, new files, and the label that each file's prediction amounts to."""

    def __init__(self, name, folder, pool):
        self.task, self.workspace = TINY_TASKS[name].task(), str(folder / "ws")
        self.earlier, self.pool, self.options = TINY_TASKS[name].write(folder / "earlier"), pool, {}
        skeleton = [f"data.joints={json.dumps(JOINTS)}", f"data.limbs={json.dumps(LIMBS)}"] * (name == "keypoints")
        self.model = random_model(TINY_TASKS[name].task(*skeleton), CLASSES, folder / "model")
        if name == "video":
            self.pool = folder / "pool"
            shutil.move(max(self.earlier.iterdir()), self.pool)
        if name == "keypoints":
            boxes = [{"box": [2, 3, 30, 40.5], "label": CLASSES[0]}, {"box": [33, 30, 60, 60], "label": CLASSES[1]}]
            (folder / "boxes.json").write_text(json.dumps(dict.fromkeys(NAMES, boxes)))
            self.options = {"boxes": str(folder / "boxes.json")}
        if name in ("detect", "multilabel"):
            scores = sorted(one["score"] for row in self.predictions(folder) for one in self.task.claims(row))
            write_decision(open_store(self.model), Threshold(0.9, scores[-12 if name == "detect" else -5], 1, 1, ""))
        self.labels = {row["path"]: self.label_in(row) for row in self.predictions(folder)}

    def predictions(self, folder):
        predict(self.model, str(self.pool), str(folder / "all.jsonl"), self.workspace, **self.options)
        return [json.loads(line) for line in (folder / "all.jsonl").read_text().splitlines()]

    @staticmethod
    def label_in(row):
        if "boxes" in row:
            return [(one["label"], one["box"]) for one in row["boxes"] if one["accepted"]]
        if "persons" in row:
            return [(one["label"], one["box"], one["joints"]) for one in row["persons"]]
        return row.get("label") or sorted(one["label"] for one in row["labels"] if one["accepted"])

    def suggest(self, output, count=7):
        return suggest(self.model, str(self.pool), count, str(output), self.workspace, **self.options).summary


@pytest.fixture(scope="module")
def cases(pool, tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, Case(name, tmp_path_factory.mktemp(name), pool))


def assert_same(label, expected, size):
    if not isinstance(label, dict):
        assert label == expected
        return
    assert [one["label"] for one in label["objects"]] == [one[0] for one in expected]
    for one, (_, box, *joints) in zip(label["objects"], expected, strict=True):
        assert one["box"] == pytest.approx(box, abs=0.006)
        for places in joints:
            seen = {name: at for name, at in places.items() if at[2] > 0.15} or places
            assert one["joints"].keys() == seen.keys()
            for name, (x, y, _) in seen.items():
                inside = min(max(x, 0), size[0]), min(max(y, 0), size[1])
                assert one["joints"][name][:2] == pytest.approx(inside, abs=0.006)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [(name, one) for name in ("classify", "multilabel", "detect", "keypoints") for one in ("json", "xml")]
    + [("video", "json")],
)
def test_a_round_comes_back_whole_and_joins_the_earlier_labels(cases, name, suffix, tmp_path):
    case = cases(name)
    before, _ = prepared(case.task, case.earlier, case.workspace)
    result, data = case.suggest(tmp_path / f"round 1.{suffix}"), shutil.copytree(case.earlier, tmp_path / "data")
    expected = {sample_key(Path(one["copy"]).read_bytes()): case.labels[one["path"]] for one in result["suggestions"]}
    shutil.move(export(result["round"]), data / "renamed")

    after, _ = prepared(case.task, data, case.workspace)
    rows = {row["key"]: row for row in manifest(after)}
    for row in manifest(before):
        same = rows.pop(row["key"])
        assert (same["label"], same["split"]) == (row["label"], row["split"])
    assert len(rows) == 7
    assert any(expected.values())
    assert rows.keys() == expected.keys()
    for key, row in rows.items():
        assert_same(json.loads(row["label"]), expected[key], (row["source_width"], row["source_height"]))
    assert after.defined == before.defined


def read(task, data):
    return read_labels(task, str(data), open_store)[1]


@BOTH
def test_a_round_by_itself_keeps_the_order_of_the_joints_and_the_limbs(cases, suffix, tmp_path):
    case = cases("keypoints")
    found = read(case.task, export(case.suggest(tmp_path / f"round.{suffix}")["round"]))
    assert (found.defined["joints"], found.defined["limbs"]) == (JOINTS, list(map(list, LIMBS)))


@BOTH
@pytest.mark.parametrize("name", ["classify", "multilabel", "detect"])
def test_answers_that_nobody_has_checked_are_no_labels(cases, name, suffix, tmp_path):
    case = cases(name)
    data = shutil.copytree(case.earlier, tmp_path / "data")
    before, result = len(read(case.task, data).files), case.suggest(data / f"round.{suffix}")
    for step in (lambda: None, lambda: export(result["round"], slice(0))):
        step()
        found = read(case.task, data)
        assert len(found.files) == before
        assert any("a round with no label yet" in note for note in found.notes)

    first = next(at for at, one in enumerate(result["suggestions"]) if case.labels[one["path"]])
    export(result["round"], slice(first, first + 1))
    found = read(case.task, data)
    assert [str(data / file.entry.key) for file in found.files[before:]] == [result["suggestions"][first]["copy"]]
    assert any(("unchecked': 6" if suffix == "xml" else "nobody has labelled: 6") in note for note in found.notes)


@BOTH
@pytest.mark.parametrize("name", ["multilabel", "detect"])
def test_a_checked_image_that_shows_nothing_stays_as_one(name, suffix, tmp_path):
    task, labelling = TINY_TASKS[name].task(), Round(str(tmp_path / f"round.{suffix}"))
    labelling.begin(task.prelabeller(), ["a"])
    mark, outside = Mark("a", [1, 2, 30, 40] * (name == "detect")), Mark("a", [200, 0, 300, 9])
    for at, marks in enumerate([[mark], [outside] * (name == "detect"), *[[]] * 5]):
        labelling.add(f"{at}.jpg", photo(at), task.medium, marks, 1)
    found = read(task, export(labelling.finish("")))
    assert [list(task.classes_in(file.label)) for file in found.files] == [["a"], *[[]] * 6]


def test_rounds_of_both_tools_join_a_table_and_one_export_may_hold_two_rounds(run, tmp_path):
    data = write_files(tmp_path / "data", {"x.jpg": photo(90), "y.jpg": photo(91)})
    (data / "labels.csv").write_text("file,species\nx.jpg,cat\ny.jpg,dog\n")
    expected, tasks = {"x.jpg": "cat", "y.jpg": "dog"}, []
    for number, output in enumerate(["one.json", "two.json", "three.xml"]):  # the same names, for other photos
        files = write_files(tmp_path / f"pool{number}", {f"{at}.jpg": photo(10 * number + at) for at in range(2)})
        written = run(f"data/{output}", data=files)["round"]
        if written["tool"] == "cvat":
            export(written)
            continue
        for task in json.loads(Path(written["output"]).read_text()):
            key = "/".join(task["data"]["image"].split("/")[-3:])
            expected[key] = task["predictions"][0]["result"][0]["value"]["choices"][0] = f"class{len(tasks)}"
            tasks.append(task)
    (data / "two-label-studio/project.json").write_text(json.dumps(from_label_studio(tasks)))
    labels = {file.entry.key: file.label for file in read(tiny_task("data.label_column=species"), data).files}
    assert labels.items() >= expected.items()
    assert labels.keys() - expected.keys() == {"three-cvat/images/0.jpg", "three-cvat/images/1.jpg"}


def test_an_export_also_fits_the_original_files(run, tmp_path):
    files = write_shapes(tmp_path / "shapes", 2, colours={"x": "red", "y": "blue"})
    result = run(data=files)
    found = read(tiny_task(f"data.root={files}"), export(result["round"]) / "project-1.json")
    assert sorted(file.entry.key for file in found.files) == sorted(one["path"] for one in result["suggestions"])


def test_no_file_of_the_dataset_is_chosen_and_no_file_twice(shapes, new_dataset, tmp_path):
    dataset = new_dataset()
    bundle = train_here(tiny_task("train.max_steps=1"), dataset).folder.bundle
    data = write_files(shutil.copytree(shapes, tmp_path / "data"), {f"{at}.jpg": photo(at % 3) for at in range(6)})
    moved = open_store(str(shutil.copytree(bundle.uri, tmp_path / "moved")))
    write_samples(moved, Bundle(bundle), dataset)  # as a version has them
    for model in (bundle, moved):
        result = suggest(model.uri, str(data), 50, str(tmp_path / "out.json"), str(tmp_path / "other")).summary
        assert sorted(one["path"] for one in result["suggestions"]) == ["0.jpg", "1.jpg", "2.jpg"]
        assert result["round"]["labelled"] == 120
    with pytest.raises(InputError, match="already holds each readable image"):
        suggest(bundle.uri, str(shapes), 5, str(tmp_path / "out.json"), str(tmp_path / "other"))


def test_label_studio_finds_each_file_of_an_archive_and_knows_each_class(run, tmp_path):
    contents = {
        name: photo(at) for at, name in enumerate(["a b/ü+&.jpg", "A.jpg", "a.jpg", "/top.jpg", "x" * 300 + ".jpg"])
    }
    with zipfile.ZipFile(tmp_path / "pool.zip", "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    result = run("a b/round.json", 9, data=tmp_path / "pool.zip")
    tasks = json.loads((tmp_path / "a b/round.json").read_text())
    served = [Path("/", parse_qs(urlsplit(task["data"]["image"]).query)["d"][0]) for task in tasks]
    assert sorted(path.read_bytes() for path in served) == sorted(contents.values())
    assert len({str(path).lower() for path in served if path.is_relative_to(result["round"]["folder"])}) == 5
    choices = fromstring(Path(result["round"]["settings"]).read_text()).findall("Choices/Choice")
    assert [one.get("alias") or one.get("value") for one in choices] == CLASSES
    assert Path(result["round"]["page"]).read_text().count("<img") == 5


def test_cvat_gets_a_zip_with_the_names_and_the_upright_sizes(run, tmp_path):
    from PIL.ImageOps import exif_transpose

    folder = Path(run("round.xml", 7)["round"]["folder"])
    images = fromstring((tmp_path / "round.xml").read_text()).findall("image")
    with zipfile.ZipFile(folder / "images.zip") as archive:
        sizes = {name: exif_transpose(Image.open(archive.open(name))).size for name in archive.namelist()}
    assert {one.get("name"): (int(one.get("width")), int(one.get("height"))) for one in images} == sizes
    assert set(sizes.values()) == {(96, 64), (64, 96)}


def test_url_says_where_the_files_are(run, tmp_path):
    data = write_files(tmp_path / "one", {"a b.jpg": photo(0)})
    for url, address in {"https://host/x/": "https://host/x/a%20b.jpg", "gs://b/x": "gs://b/x/a b.jpg"}.items():
        run(data=data, url=url)
        assert json.loads((tmp_path / "round1.json").read_text())[0]["data"] == {
            "image": address,
            "kfvision_sha256": hashlib.sha256(photo(0)).hexdigest(),
        }


@BOTH
def test_a_rerun_writes_the_same_and_peoples_work_is_never_overwritten(run, suffix, tmp_path):
    first, files = run(f"out/round.{suffix}"), read_files(tmp_path / "out")
    assert run(f"out/round.{suffix}") == first
    assert read_files(tmp_path / "out") == files

    def assert_refused(message):
        files = read_files(tmp_path / "out")
        with pytest.raises(InputError, match=message):
            run(f"out/round.{suffix}", 2)
        assert read_files(tmp_path / "out") == files

    (exported,) = export(first["round"], slice(1)).glob("[ap]*.*")
    assert_refused("may be a round that was labelled")
    exported.replace(first["round"]["output"])
    assert_refused("may hold people's labels")
    Path(first["round"]["output"]).write_text("notes")
    assert_refused("may hold people's labels")


def test_another_pool_leaves_the_copies_that_a_tool_may_be_showing(run, tmp_path):
    copies = [
        run(data=write_files(tmp_path / f"{at}", {"a.jpg": photo(at)}))["suggestions"][0]["copy"] for at in (1, 2)
    ]
    assert [Path(one).read_bytes() for one in copies] == [photo(1), photo(2)]


def test_a_task_with_no_prelabeller_gets_files_and_no_answers(run, tmp_path):
    model = random_model(TINY_TASKS["layout"].task(), [], tmp_path / "model")
    written = run(
        model=model,
        data=write_files(tmp_path / "rooms", {f"{at}.png": encoded(texture(at, 128, 64)) for at in range(6)}),
    )
    assert [task["predictions"] for task in json.loads((tmp_path / "round1.json").read_text())] == [[]] * 4
    assert written["round"]["settings"] is None
    assert run("r.xml", model=model, data=tmp_path / "rooms") == run("r.xml", model=model, data=tmp_path / "rooms")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "--count is 0"),
        ({"output": "round.csv"}, "ends in .json for Label Studio"),
        ({"output": "round.xml", "url": "/x"}, "--url is for Label Studio"),
        ({"url": "https://me:secret@host/x"}, r"\*\*\*@host.*no password"),
        ({"output": "round.xml", "classes": ["x" * 65, "y"]}, "over 64 characters"),
        ({"classes": ["a\x01", "b"]}, "control character"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, options, message, tmp_path, tmp_path_factory):
    if classes := options.pop("classes", None):
        options["model"] = random_model(tiny_task(), classes, tmp_path_factory.mktemp("model"))
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not list(tmp_path.iterdir())


def test_videos_that_a_tool_cannot_take_are_refused(run, cases, tmp_path):
    with pytest.raises(InputError, match="CVAT cannot give each of several videos a class"):
        cases("video").suggest(tmp_path / "round.xml")
    frames = write_files(tmp_path / "frames", {f"clip/{at}.jpg": photo(0) for at in range(4)})
    with pytest.raises(InputError, match="clip is a folder of frames"):
        run(model=cases("video").model, data=frames)


def test_kept_zips_of_frames_are_passed_over_and_a_false_mp4_is_warned_of(run, cases, tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "frames.zip", "w") as archive:
        for at in range(8):
            archive.writestr(f"{at}.jpg", photo(0))
    frames, model = (tmp_path / "frames.zip").read_bytes(), cases("video").model
    kept = write_files(tmp_path / "kept", {"a.kept-frames.zip": frames})
    with pytest.raises(InputError, match="holds only zips of frames"):
        run(model=model, data=kept)
    write_files(kept, {"false.mp4": frames, "true.mp4": movie(moving(0, "up", count=12, side=48))})
    assert sorted(one["path"] for one in run(model=model, data=kept)["suggestions"]) == ["false.mp4", "true.mp4"]
    assert "plays as a video: 1." in caplog.text and "may not show: 1, such as false.mp4" in caplog.text


def test_the_command(classifier, pool, tmp_path):
    from typer.testing import CliRunner

    from kfvision_pipelines.cli.main import app

    words = [
        "suggest",
        classifier,
        "--data",
        pool,
        "--count",
        2,
        "--output",
        tmp_path / "r.xml",
        "--workspace",
        tmp_path / "ws",
    ]
    assert "Chose 2 of the 7 images to label in CVAT." in CliRunner().invoke(app, list(map(str, words))).stdout
    assert len(json.loads(CliRunner().invoke(app, [*map(str, words), "--json"]).stdout)["suggestions"]) == 2


def test_a_round_in_a_bucket(run, s3_root):
    data = open_store(f"{s3_root}/pool")
    for at in range(3):
        data.write(f"my {at}.jpg", photo(at))
    for _ in range(2):
        result = run(f"{s3_root}/round.json", 2, data=data.uri)
    tasks = json.loads(open_store(s3_root).read("round.json"))
    for task, one in zip(tasks, result["suggestions"], strict=True):
        assert task["data"]["image"] == f"{s3_root}/round-label-studio/images/{one['path']}"
        assert open_store(s3_root).read(f"round-label-studio/images/{one['path']}") == data.read(one["path"])
