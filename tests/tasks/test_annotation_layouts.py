"""Which label meets which image, and in which split, in folders that hold more than one tidy dataset."""

import json

import pytest

from helpers import write_files
from kfvision.data.source.files import list_source
from kfvision.errors import InputError
from kfvision.tasks import load_task
from synthetic_boxes import voc_file

LINE, XML = "0 .5 .5 .2 .2", voc_file((100, 50), [("cat", 10, 5, 40, 30)])


def find(tmp_path, files, recipe="detect"):
    contents = {key: text.encode() if isinstance(text, str) else text for key, text in files.items()}
    return load_task(recipe).find_files(list_source(str(write_files(tmp_path, contents)), None))


def splits(found):
    return {file.entry.key: file.given_split for file in found.files}


def boxes(found):
    return {
        file.entry.key: [[round(value, 3) for value in one["box"]] for one in file.label["objects"]]
        for file in found.files
    }


def yolo(*images):
    return dict.fromkeys(images, "") | {key.replace("images", "labels").replace(".jpg", ".txt"): LINE for key in images}


def coco(name="a.jpg", joints=None, **annotation):
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 40, 4]} | annotation] * ("none" not in annotation)
    categories = [{"id": 1, "name": "cat", "keypoints": joints}]
    return json.dumps({"images": [{"id": 1, "file_name": name}], "annotations": annotations, "categories": categories})


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        (
            "train: ../training/images\nval: ../valid/images",
            {"train/images": "train", "valid/images": "val", "test/images": "test"},
        ),
        (
            "train: /content/ds/images/day1\rval: /content/ds/images/day2",
            {"images/day1": "train", "images/day2": "val"},
        ),
        ("train: /ds/images\nval: /ds/images/hold", {"images": "train", "images/hold": "val"}),
        ("train: /ds/a/images\nval: /ds/gone/images", {"a/images": "train", "old/images": None}),
    ],
)
def test_yolos_places_from_another_machine(tmp_path, places, expected):
    images = {f"{folder}/{at}.jpg": split for at, (folder, split) in enumerate(expected.items())}
    found = find(tmp_path, yolo(*images) | {"data.yaml": f"{places}\rnames: [cat]"})
    assert splits(found) == images and len(found.notes) == 2 * (None in expected.values())


def test_a_polygon_at_the_edge_is_no_pose_and_a_pose_is_no_polygon(tmp_path):
    assert boxes(find(tmp_path, {"a.jpg": "", "a.txt": "0 .2 .2 .8 .2 .9 .6 1 .9 .5 1"})) == {
        "a.jpg": [[0.2, 0.2, 1, 1]]
    }
    assert boxes(find(tmp_path, {"a.txt": f"{LINE} .1 .1 2 .9 .9 1"})) == {"a.jpg": [[0.4, 0.4, 0.6, 0.6]]}
    assert "3 joints take 14" in find(tmp_path, {"data.yaml": "kpt_shape: [3, 3]"}).missing["a.jpg"]


def test_the_label_of_a_deleted_image_takes_no_other(tmp_path):
    found = find(tmp_path / "yolo", yolo("images/v1/0.jpg", "images/v2/1.jpg") | {"labels/v1/1.txt": "0 .1 .1 .1 .1"})
    assert boxes(found)["images/v2/1.jpg"] == [[0.4, 0.4, 0.6, 0.6]] and list(found.missing) == ["labels/v1/1.txt"]
    orphan = b"<annotation><filename>a.jpg</filename></annotation>"
    assert boxes(find(tmp_path / "voc", {"0.xml": orphan, "a.xml": XML, "a.jpg": ""})) == {"a.jpg": [[10, 5, 40, 30]]}


def test_masks_escaped_names_and_an_image_called_test(tmp_path):
    files = yolo("images/a.jpg", "images/test.jpg") | {
        "masks/a.png": "",
        "images/b c.jpg": "",
        "labels/b%20c.txt": LINE,
    }
    assert boxes(find(tmp_path, files)) == {
        f"images/{name}.jpg": [[0.4, 0.4, 0.6, 0.6]] for name in ("a", "b c", "test")
    }


def test_two_datasets_with_the_same_names_keep_their_own(tmp_path):
    files = {}
    for year, split in (("2007", "train"), ("2012", "val")):
        files |= {
            f"{year}/JPEGImages/a.jpg": "",
            f"{year}/Annotations/a.xml": XML,
            f"{year}/ImageSets/Main/{split}.txt": "a",
        }
    assert list(splits(find(tmp_path / "voc", files)).values()) == ["train", "val"]
    files = {
        "1/annotations/i.json": coco(),
        "2/annotations/i.json": coco(bbox=[1, 2, 3, 4]),
        "1/images/a.jpg": "",
        "2/images/a.jpg": "",
    }
    assert boxes(find(tmp_path / "coco", files)) == {
        "1/images/a.jpg": [[10, 20, 50, 24]],
        "2/images/a.jpg": [[1, 2, 4, 6]],
    }


@pytest.mark.parametrize("name", ["/home/me/photos/a.jpg", "C:\\Users\\me\\a.jpg", "s3://bucket/x/a.jpg"])
def test_a_file_name_from_another_machine(tmp_path, name):
    assert list(splits(find(tmp_path, {"images/a.jpg": "", "x.json": coco(name)}))) == ["images/a.jpg"]


def test_a_box_that_cvat_turned_gives_its_extent(tmp_path):
    rotation = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    for name, content in (
        ("a.json", coco(attributes={"rotation": 90})),
        ("a.xml", voc_file((99, 99), [("cat", 10, 20, 50, 24)], rotation)),
    ):
        assert boxes(find(tmp_path / name, {"a.jpg": "", name: content})) == {"a.jpg": [[28, 2, 32, 42]]}


def test_coco_files_of_mixed_kinds(tmp_path):
    posed = {"keypoints": [1, 1, 2]}
    files = {"train/x.json": coco(joints=["nose"], **posed), "valid/x.json": coco(), "test/x.json": coco(none=True)}
    files |= {f"{folder}/a.jpg": "" for folder in ("train", "valid", "test")}
    found = find(tmp_path, files)
    assert splits(found) == {"train/a.jpg": "train", "valid/a.jpg": "val"} and "test/x.json" in found.notes[0]
    found = find(tmp_path, {"test/x.json": coco(**posed)}, "keypoints")
    assert [list(file.label["objects"][0]["joints"]) for file in found.files] == [["nose"]] * 2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.json": coco(bbox=[0.1, 0.1, 0.5, 0.5])}, "COCO's are in pixels"),
        ({"a.txt": LINE, "classes.txt": "a\nb\n\nc"}, "blank line among its names"),
        ({"a.txt": LINE, "classes.txt": "cat", "coco128.yaml": "names: [person]"}, "name other classes"),
        ({"a.txt": LINE, "data.yaml": "kpt_shape: [1, 3]\nkpt_names: {0: [a], 1: [b]}"}, "kpt_names differ"),
    ],
)
def test_what_is_in_doubt_is_refused(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        find(tmp_path, files | {"a.jpg": ""})


@pytest.mark.parametrize("form", [dict, lambda pairs: [name for _, name in pairs]], ids=["mapping", "list"])
def test_a_data_yaml_may_have_any_number_of_classes(tmp_path, form):
    count = 5100 if form is dict else 10_100
    names = form((number, f"c{number}") for number in range(count))
    found = find(tmp_path, {"a.jpg": "", "a.txt": f"{count - 1} .5 .5 .2 .2", "data.yaml": f"names: {names}"})
    assert found.files[0].label["objects"][0]["label"] == f"c{count - 1}"


def test_aliases_cannot_blow_a_data_yaml_up(tmp_path):
    with pytest.raises(InputError, match=r"data\.yaml: its aliases repeat"):
        find(tmp_path, yolo("images/a.jpg") | {"data.yaml": f"names: [&a {'x' * 20_000}{', *a' * 900}]"})


@pytest.mark.parametrize(
    "doctype", ['[<!ENTITY eacute "long">]', '[<!ATTLIST object note CDATA "long">]', 'SYSTEM "elsewhere.dtd"']
)
def test_nothing_in_an_xml_file_is_expanded_or_dropped(tmp_path, doctype):
    xml = XML if "ATTLIST" in doctype else XML.replace(b"cat", b"caf&eacute;")
    found = find(tmp_path, {"a.jpg": "", "a.xml": f"<!DOCTYPE annotation {doctype}>".encode() + xml})
    assert not found.files and "entities or default attributes" in found.missing["a.jpg"]


def test_deep_json_and_xml_give_no_traceback(tmp_path):
    deep = "[" * 5000 + "]" * 5000
    found = find(tmp_path / "notes", yolo("images/a.jpg") | {"notes.json": f'{{"info": {deep}}}'})
    assert "their numbers are their names" in found.notes[0]
    with pytest.raises(InputError, match=r"a\.json, the JSON is not whole"):
        find(tmp_path / "coco", {"a.jpg": "", "a.json": coco(area="deep").replace('"deep"', deep)})
    nested = XML.replace(b"<size>", b"<a>" * 5000 + b"</a>" * 5000 + b"<size>")
    assert boxes(find(tmp_path / "voc", {"a.jpg": "", "a.xml": nested})) == {"a.jpg": [[10, 5, 40, 30]]}
