"""The ways in which users give an image several labels."""

import json

import pytest

from helpers import prepared, write_shapes
from kfvision.errors import InputError
from remedies import offered, read_data
from tiny_tasks import TINY_TASKS
from tool_exports import annotation, choice, cvat, cvat_box, cvat_image, cvat_tag, folder_of, images, labelme, task

IMAGES = images("a.jpg", "b.jpg", "c.jpg", "d.jpg")
PETS = {"a.jpg": ["cat", "dog"], "b.jpg": ["dog"], "c.jpg": [], "d.jpg": ["cat"]}
BOX = "0.5 0.5 0.2 0.2"


def labels_in(data, *keys):
    found = read_data(data, "multilabel", *keys)
    assert not found.missing and len({file.entry for file in found.files}) == len(found.files)
    return {file.entry.key: file.label for file in found.files}


def table(*cells, header="file,labels"):
    return {"labels.csv": "\n".join([header, *(f"{name},{cell}" for name, cell in zip(IMAGES, cells, strict=True))])}


def voc(name):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(f"<object><name>{one}</name>{box}</object>" for one in PETS[name])
    return f"<annotation><filename>{name}</filename>{objects}</annotation>"


LAYOUTS = {
    "semicolons": table("dog; cat;", "dog", "", "cat"),
    "bars": table("cat|dog|cat", "dog", "", "cat"),
    "commas": table('"cat, dog"', "dog", "", "cat"),
    "spaces": table("cat dog", "dog", "", "cat", header="image_name,tags"),
    "lines": table('"cat\ndog"', "dog", "", "cat"),
    "python": table("\"['cat', 'dog']\"", "['dog']", "[]", "\"('cat',)\""),
    "numpy": table("['cat' 'dog']", "['dog']", "[]", "['cat']"),
    "json in a cell": table('"[""cat"", ""dog""]"', "[dog]", "[]", "{cat}"),
    "numbers": table("0 1", "1", "", "0.0") | {"classes.txt": "cat\ndog"},
    "vectors": table("[1 1]", "[0 1]", "[0 0]", "[1. 0.]") | {"classes.txt": "cat\ndog"},
    "other columns": table("1,cat;dog,0", "2,dog,1", "3,,0", "4,cat,0", header="file,age,Finding Labels,blurry"),
    "numbered columns": table("cat,dog", "dog,", ",", "cat,", header="file,label 1,label 2"),
    "rows": {"labels.csv": "file,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog\nc.jpg,\nd.jpg,cat"},
    "verdicts": {"labels.csv": "ImageID,LabelName,Confidence\na,cat,1\na,dog,1\nb,dog,1\nb,cat,0\nc,cat,0\nd,cat,1"},
    "marks": table("1,1.0E+00", "0,1.0", "0,0", "1,", header="file,cat,dog"),
    "truths and remarks": table(
        "TRUE,TRUE,", "FALSE,TRUE,dark", "FALSE,FALSE,", "TRUE,FALSE,old", header="file,cat,dog,note"
    ),
    "crosses": table("x,X", ",x", ",", "x,", header="file,cat,dog"),
    "minus ones": table("1,1", "-1,1", "-1,-1", "1,-1", header="file,cat,dog"),
    "ragged": {"labels.csv": "a.jpg,cat,dog\nb.jpg,dog\nc.jpg\nd.jpg,cat"},
    "list": {"labels.txt": "a.jpg cat dog\nb.jpg dog\nc.jpg\nd.jpg cat"},
    "list of marks": {"labels.txt": "a.jpg 1 1\nb.jpg 0 1\nc.jpg 0 0\nd.jpg 1 0", "classes.txt": "cat\ndog"},
    "list of numbers": {"labels.txt": "a.jpg 0 1\nb.jpg 1\nc.jpg\nd.jpg 0", "classes.txt": "cat\ndog"},
    "json lines": {"metadata.jsonl": "\n".join(json.dumps({"file_name": one, "labels": PETS[one]}) for one in PETS)},
    "json": {"labels.json": PETS},
    "label studio": {"export.json": [task(one, annotation(*[choice(*own)] * bool(own))) for one, own in PETS.items()]},
    "labelme": {
        f"{one[0]}.json": labelme(one, flags={name: name in PETS[one] for name in ("cat", "dog")}) for one in PETS
    },
    "voc": {f"{one[0]}.xml": voc(one) for one in PETS},
    "yolo": {
        "a.txt": f"0 {BOX}\n1 {BOX}\n1 {BOX}",
        "b.txt": f"1 {BOX}",
        "c.txt": "",
        "d.txt": f"0 {BOX}",
        "classes.txt": "cat\ndog",
    },
    "cvat's boxes": {"annotations.xml": cvat(*(cvat_image(one, *map(cvat_box, PETS[one])) for one in PETS))},
    "coco": {
        "instances.json": {
            "images": [{"id": at, "file_name": name} for at, name in enumerate(PETS)],
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
            "annotations": [
                {"image_id": image, "category_id": kind, "bbox": [1, 1, 9, 9], "iscrowd": int(image == 3)}
                for image, kind in ((0, 1), (0, 2), (1, 2), (3, 1))
            ],
        }
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_each_image_its_classes(tmp_path, layout):
    assert labels_in(folder_of(tmp_path, IMAGES | LAYOUTS[layout])) == PETS


def test_an_image_that_nobody_has_looked_at_is_no_negative(tmp_path):
    labelled = {name: own for name, own in PETS.items() if own}
    tags = {"annotations.xml": cvat(*(cvat_image(one, *map(cvat_tag, PETS[one])) for one in PETS))}
    layouts = tags, table("cat;dog", "dog", "N/A", "cat"), table("1,1", "0,1", ",", "1,0", header="file,cat,dog")
    for number, files in enumerate(layouts):
        assert labels_in(folder_of(tmp_path / str(number), IMAGES | files)) == labelled


def test_all_tables_have_one_separator_and_a_contests_test_is_left_out(tmp_path):
    files = {
        "train.csv": "id,tags\na,bare_ground road\nb,road",
        "val.csv": "id,tags\nc,road water",
        "test.csv": "id,tags\nd,\ne,",
    }
    found = read_data(folder_of(tmp_path, IMAGES | images("e.jpg") | files), "multilabel")
    assert {file.entry.key: (file.label, file.given_split) for file in found.files} == {
        "a.jpg": (["bare_ground", "road"], "train"),
        "b.jpg": (["road"], "train"),
        "c.jpg": (["road", "water"], "val"),
    }


@pytest.mark.parametrize(
    ("files", "readings"),
    [
        (table("hot dog", "dog", "cat", "cat"), [["dog", "hot"], ["hot dog"]]),
        (table('"x, y;z"', "z", "z", ""), [["x, y", "z"], ["x", "y;z"], ["x, y;z"]]),
        (table("cat,1,0", "cat,0,1", "dog,1,1", "dog,0,0", header="file,pet,old,wet"), [["old"], ["cat"]]),
    ],
)
def test_two_readings_are_a_question_whose_keys_answer_it(tmp_path, files, readings):
    data = folder_of(tmp_path, IMAGES | files)
    with pytest.raises(InputError, match="Say which") as raised:
        labels_in(data)
    assert [labels_in(data, *keys)["a.jpg"] for keys in offered(raised.value)] == readings


@pytest.mark.parametrize(
    "files",
    [
        table("hot dog;cat", "cat", "", "cat"),
        {"labels.csv": "file,label\na.jpg,hot dog\na.jpg,cat\nb.jpg,cat"},
        {"labels.json": {"a.jpg": ["hot dog", "cat"], "b.jpg": ["hot dog"]}},
        table("1,1", "0,1", "0,0", "1,0", header="file,hot dog,cat"),
    ],
)
def test_a_name_keeps_its_spaces_where_the_labels_are_parted_otherwise(tmp_path, files):
    assert labels_in(folder_of(tmp_path, IMAGES | files))["a.jpg"] == ["cat", "hot dog"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (table("1,1", "0,1", "0,-1", "1,0", header="file,cat,dog"), "line 4, has '-1' under 'dog'"),
        (table("1,1", "0,#REF!", "0,0", "1,0", header="file,cat,dog"), "line 3, has '#ref!' under 'dog'"),
        (table("['cat' dog]", "[]", "[]", "[]"), "line 2, has .* no list of classes"),
        ({"labels.json": {"a.jpg": {"labels": {"cat": 1}}, "b.jpg": {"labels": {"cat": 0}}}}, "an object for its"),
        (table("cat,dog", "dog", "", "cat"), "line 2, has 3 cells"),
        ({}, "no usable label file"),
    ],
)
def test_faulty_labels_are_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        labels_in(folder_of(tmp_path, IMAGES | files))


def test_a_class_may_be_called_group_or_train(tmp_path):
    files = table("1,1,val", "0,1,train", "0,0,train", "1,0,test", header="file,group,train,split")
    first = read_data(folder_of(tmp_path, IMAGES | files), "multilabel").files[0]
    assert first[1:] == (["group", "train"], "val", None)


def test_dropping_and_merging_keep_the_image(tmp_path):
    data = folder_of(tmp_path, IMAGES | table("kitten;cat;dog", "dog", "No Finding", "kitten"))
    assert labels_in(data, "data.drop_classes=No Finding", "data.merge_classes={kitten: cat}") == PETS


def test_a_file_in_two_class_folders_has_both_classes(tmp_path):
    data = write_shapes(tmp_path / "data", 10)
    (data / "blue/copy.png").write_bytes((data / "red/0.png").read_bytes())
    (data / "notes.txt").write_text("Sorted in May.")
    dataset, _ = prepared(TINY_TASKS["multilabel"].task(), data, tmp_path / "ws")
    labels = [label for split in dataset.split_sizes for label in dataset.labels_of(split)]
    assert len(labels) == 30 and [label for label in labels if len(label) > 1] == [["blue", "red"]]


def test_classification_points_to_this_task(tmp_path):
    with pytest.raises(InputError, match="use a multilabel recipe"):
        read_data(folder_of(tmp_path, IMAGES | table("1,1", "0,1", "0,0", "1,0", header="file,cat,dog")))
