"""Rounds that are interrupted, moved, edited, empty or alone."""

import json
import re
import shutil
import zipfile
from itertools import count
from pathlib import Path

import pytest

from helpers import encoded, read_files, texture, tiny_task, write_files
from kfvision.errors import InputError
from kfvision.review.round import Round
from kfvision.storage import open_store
from kfvision.tasks.prelabeller import Mark
from kfvision.tasks.reading import read_labels
from labelling import export, from_label_studio
from synthetic_keypoints import JOINTS
from tiny_tasks import TINY_TASKS

BOTH = pytest.mark.parametrize("suffix", ["json", "xml"])
SEEDS = count()


def photo():
    return encoded(texture(next(SEEDS), 64, 48), "JPEG")


def begun(output, marks, task=None):
    task, labelling = task or tiny_task(), Round(str(output))
    labelling.begin(task.prelabeller(), ["cat", "dog"])
    for name, own in marks.items():
        labelling.add(name, photo(), task.medium, [Mark(own)] if isinstance(own, str) else own, 0.5)
    return labelling


def read(data, task=None):
    return read_labels(task or tiny_task(), str(data), open_store)[1]


def labels(found):
    return {file.entry.key: file.label for file in found.files}


@pytest.fixture
def data(tmp_path):
    return write_files(tmp_path / "data", {"cat/a.jpg": photo(), "dog/b.jpg": photo()})


def minimal(tasks):
    """JSON-MIN, with its keys out of order."""
    records = []
    for task in tasks:
        label = {"label": task["annotations"][0]["result"][0]["value"]["choices"][0]} if task["annotations"] else {}
        record = task["data"] | label | {"id": task["id"], "annotator": 1, "annotation_id": 1 if label else ""}
        records.append(dict(sorted(record.items())))
    return records


@pytest.mark.parametrize("form", [list, minimal])
@pytest.mark.parametrize("url", ["", "https://files.example.com/round"])
@pytest.mark.parametrize("submitted", [2, 3])
def test_photos_with_one_address_each_get_their_own_label(data, tmp_path, form, url, submitted):
    tasks = []
    for folder, marks in {"jan": {"my 1.jpg": "cat"}, "feb": {"3.jpg": "dog", "my 1.jpg": "dog"}}.items():
        shutil.move(begun(tmp_path / "round.json", marks).finish(url)["folder"], data / folder)
        tasks += json.loads((tmp_path / "round.json").read_text())
    (data / "feb/project.json").write_text(json.dumps(form(from_label_studio(tasks, slice(submitted)))))
    expected = {"cat/a.jpg": "cat", "dog/b.jpg": "dog", "feb/images/3.jpg": "dog"}
    expected |= {"feb/images/my 1.jpg": "dog"} if submitted == 3 else {}
    found = read(data)
    assert (labels(found), found.missing) == (expected | {"jan/images/my 1.jpg": "cat"}, {})

    shutil.rmtree(data / "jan")
    found = read(data)
    assert labels(found) == expected
    assert ["the folder of its round" in why for why in found.missing.values()] == [True]


@BOTH
def test_an_interrupted_round_is_no_class_and_can_be_run_again(data, suffix):
    begun(data / f"round.{suffix}", {"1.jpg": "cat"})
    assert labels(read(data)) == {"cat/a.jpg": "cat", "dog/b.jpg": "dog"}
    export(begun(data / f"round.{suffix}", {"2.jpg": "cat"}).finish(""))
    assert len(read(data).files) == 3


@BOTH
@pytest.mark.parametrize("beside_marks", [False, True])
@pytest.mark.parametrize("name", ["detect", "keypoints", "multilabel"])
def test_a_round_of_false_alarms_gives_negatives(name, suffix, beside_marks, tmp_path):
    task, data = TINY_TASKS[name].task(), TINY_TASKS[name].write(tmp_path / "data")
    model = TINY_TASKS[name].task(*[f"data.joints={json.dumps(JOINTS)}"] * (name == "keypoints"))
    marks = [Mark("cat", [1, 2, 30, 40] * (name != "multilabel"), dict.fromkeys(JOINTS, (5, 6)))]
    marks = marks if name == "keypoints" else [marks[0]._replace(joints={})]
    before = len(read(data, task).files)
    if beside_marks:
        export(begun(data / f"true.{suffix}", {"0.jpg": marks}, model).finish(""))
    folder = export(begun(data / f"false.{suffix}", {f"{at}.jpg": marks for at in range(6)}, model).finish(""))
    (path,) = folder.glob("[ap]*.*")
    if suffix == "xml":
        path.write_text(re.sub(r"(<image [^>]*>).*?</image>", r"\1</image>", path.read_text(), flags=re.DOTALL))
    else:
        empty = {"annotations": [{"result": [], "was_cancelled": False}]}
        path.write_text(json.dumps([one | empty for one in json.loads(path.read_text())]))
    added = read(data, task).files[before:]
    assert sorted(list(task.classes_in(file.label)) for file in added) == [[]] * 6 + [["cat"]] * beside_marks


def test_a_round_that_was_labelled_from_scratch_does_not_say_what_was_seen(tmp_path):
    task = TINY_TASKS["detect"].task()
    marks = {f"{at}.jpg": [Mark("cat", [1, 2, 30, 40])] * (at == 0) for at in range(7)}
    path = export(begun(tmp_path / "round.xml", marks, task).finish("")) / "annotations.xml"
    path.write_text(re.sub("<tag [^>]*>", "", path.read_text()).replace('"file"', '"manual"'))
    with pytest.raises(InputError, match=r"6 of the 7 images .* have no shape"):
        read(path.parent, task)


def test_empty_answers_are_no_classes(data):
    export(begun(data / "round.json", {"1.jpg": []}).finish(""))
    found = read(data)
    assert len(found.files) == 2 and any("answers are all empty" in note for note in found.notes)


@pytest.mark.parametrize("name", ["round.json", "round.xml", "round-cvat/kfvision-cvat.json"])
def test_an_edited_file_is_not_overwritten(name, tmp_path):
    output = tmp_path / ("round.json" if name == "round.json" else "round.xml")
    begun(output, {"1.jpg": "cat"}).finish("")
    before, _, after = (tmp_path / name).read_text().rpartition('"cat"')
    (tmp_path / name).write_text(f'{before}"dog"{after}')
    files = read_files(tmp_path)
    with pytest.raises(InputError, match="Name another --output"):
        begun(output, {"2.jpg": "cat"}).finish("")
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("name", ["images.zip", "images/mine.jpg", None])
def test_a_users_own_images_are_left_alone(name, tmp_path):
    if name:
        write_files(tmp_path / "batch-cvat", {name: b"mine"})
    else:
        folder = begun(tmp_path / "batch.xml", {"1.jpg": "cat"}).finish("")["folder"]
        with zipfile.ZipFile(Path(folder, "images.zip"), "a") as archive:
            archive.writestr("mine.jpg", b"mine")
    files = read_files(tmp_path)
    with pytest.raises(InputError, match="Name another --output"):
        begun(tmp_path / "batch.xml", {"2.jpg": "cat"}).finish("")
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("done", [("json", "xml"), ("json",), ("xml",)])
def test_data_may_be_only_rounds_of_both_tools(done, tmp_path):
    rounds = {one: begun(tmp_path / f"r.{one}", {"1.jpg": "cat", "2.jpg": "dog"}).finish("") for one in ("json", "xml")}
    folders = [export(rounds[one]).name for one in done]
    expected = {f"{one}/images/{at}.jpg": label for one in folders for at, label in enumerate(["cat", "dog"], 1)}
    assert labels(read(tmp_path)) == expected


def test_files_that_lack_the_groups_of_the_others_are_noted(data):
    (data / "labels.csv").write_text("file,label,patient\ncat/a.jpg,cat,p1\ndog/b.jpg,dog,p2\n")
    export(begun(data / "round.json", {"1.jpg": "cat"}).finish(""))
    assert any("have no group: 1." in note for note in read(data, tiny_task("data.group_column=patient")).notes)


def test_an_unchecked_export_alone_is_told_of_the_tag(tmp_path):
    task = TINY_TASKS["detect"].task()
    written = begun(tmp_path / "round.xml", {"1.jpg": [Mark("cat", [1, 2, 30, 40])]}, task).finish("")
    with pytest.raises(InputError, match="Delete the tag 'kfvision: unchecked'"):
        read(export(written, slice(0)), task)
