"""What is the data among a folder's files, for boxes, keypoints and rooms: lists, class lists, parts and negatives."""

import json
from collections import Counter

import pytest

from kfvision.data.labels.validation import SourceImage
from kfvision.tasks.objects.annotations import validate_label
from object_layouts import LINE, coco, find, images, samples, voc, xml, yolo
from synthetic_rooms import as_json, as_text, plan

SPLIT_YOLO = yolo("images/train/a.jpg", "images/val/b.jpg")
YAML = "train: images/train\nval: images/val\nnames: [cat]\n"
SPLIT = {"images/train/a.jpg": "train cat", "images/val/b.jpg": "val cat"}
ABC = images("images/a.jpg", "images/b.jpg", "images/c.jpg")
CATS = {"a.jpg": ["cat"], "b.jpg": ["cat"], "c.jpg": ["cat"]}
TABLE = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def in_images(**said):
    return {f"images/{stem}.jpg": words for stem, words in said.items()}


def in_voc(**said):
    return {f"JPEGImages/{stem}.jpg": words for stem, words in said.items()}


LAYOUTS = {
    "a folder that data.yaml does not name": (
        SPLIT_YOLO | yolo("images/extra/c.jpg") | yolo("v1/images/train/d.jpg", line="bad 1") | {"data.yaml": YAML},
        SPLIT,
    ),
    "a split that data.yaml omits": (
        SPLIT_YOLO | yolo("images/test/c.jpg") | {"data.yaml": YAML},
        SPLIT | {"images/test/c.jpg": "test cat"},
    ),
    "a stale place for train": (
        yolo("images/day/a.jpg", "images/val/b.jpg") | {"data.yaml": YAML},
        {"images/day/a.jpg": "cat", "images/val/b.jpg": "val cat"},
    ),
    "one place for train and for val": (
        yolo(*ABC) | {"data.yaml": "train: images\nval: images\nnames: [cat]"},
        in_images(a="train cat", b="train cat", c="train cat"),
    ),
    "a path that chooses between two trees": (
        yolo("a/images/train/a.jpg", "b/images/train/b.jpg") | {"data.yaml": f"path: /content/b\n{YAML}"},
        {"b/images/train/b.jpg": "train cat"},
    ),
    "lists that data.yaml names": (
        yolo(*ABC) | {"data.yaml": "train: 1.txt\nval: 2.txt\nnc: 1", "1.txt": "./images/a.jpg", "2.txt": "b.jpg"},
        in_images(a="train 0", b="val 0"),
    ),
    "splits in the labels' folders": (
        ABC | {"labels/train/a.txt": LINE, "labels/train/b.txt": LINE, "labels/val/c.txt": LINE},
        in_images(a="train 0", b="train 0", c="val 0"),
    ),
    "an image in no list": (
        voc(*"abc") | {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/val.txt": "b"},
        in_voc(a="train cat", b="val cat"),
    ),
    "a list of part of a split's folder, and a folder of which it says nothing": (
        yolo("train/a.jpg", "train/b.jpg", "val/c.jpg") | {"train.txt": "a"},
        {"train/a.jpg": "train 0", "val/c.jpg": "val 0"},
    ),
    "a list for test alone": (voc(*"ab") | {"test_list.txt": "b.jpg"}, in_voc(a="cat", b="test cat")),
    "a stale list for val": (voc(*"ab") | {"train.txt": "a", "val.txt": "gone"}, in_voc(a="train cat", b="cat")),
    "one list for train and for test": (
        voc(*"ab") | {"train.txt": "a\nb", "test.txt": "a\nb"},
        in_voc(a="train cat", b="train cat"),
    ),
    "lists of other names": (
        voc(*"abc") | {"pets_train.txt": "a", "pets_val.txt": "b", "test-dev2017.txt": "c"},
        in_voc(a="train cat", b="val cat", c="test cat"),
    ),
    "lists for one of two datasets": (
        voc("a", "b", folder="1/") | voc("a", folder="2/") | {"1/ImageSets/Main/train.txt": "a"},
        {"1/JPEGImages/a.jpg": "train cat", "2/JPEGImages/a.jpg": "cat"},
    ),
    "lists beside COCO": (
        ABC | {"x.json": coco(CATS), "train.txt": "images/a.jpg", "val.txt": "images/b.jpg"},
        in_images(a="train cat", b="val cat"),
    ),
    "COCO over split folders": (
        images("train/a.jpg", "val/b.jpg", "test/c.jpg") | {"x.json": coco(CATS)},
        {"train/a.jpg": "train cat", "val/b.jpg": "val cat", "test/c.jpg": "test cat"},
    ),
    "COCO for each class": (
        ABC | {"cats.json": coco({"a.jpg": ["cat"], "b.jpg": []}), "dogs.json": coco({"a.jpg": ["dog"]})},
        in_images(a="cat dog", b=""),
    ),
    "a whole beside its parts": (
        ABC | {"all.json": coco(CATS), "1.json": coco({"a.jpg": ["cat"]}), "test.json": coco({"c.jpg": ["cat"]})},
        in_images(a="cat", b="cat", c="test cat"),
    ),
    "a whole and a further part beside the splits": (
        ABC
        | {"train.json": coco({"a.jpg": ["cat"]}), "val.json": coco({"b.jpg": ["cat"]})}
        | {"all.json": coco({"a.jpg": ["cat", "junk"]}), "more.json": coco({"c.jpg": ["cat"]})},
        in_images(a="train cat", b="val cat", c="cat"),
    ),
    "splits that each list every image": (
        ABC | {"train.json": coco({"a.jpg": ["cat"], "b.jpg": []}), "val.json": coco({"a.jpg": [], "b.jpg": ["cat"]})},
        in_images(a="train cat", b="val cat"),
    ),
    "VOC for each class": (
        images("a.jpg") | {"cats/a.xml": xml(), "dogs/a.xml": xml("dog", 20)},
        {"a.jpg": "cat dog"},
    ),
    "exports with their own class lists": (
        yolo("1/a.jpg", "2/a.jpg") | {"1/obj.names": "cat\ndog", "2/obj.names": "dog\ncat"},
        {"1/a.jpg": "cat", "2/a.jpg": "dog"},
    ),
    "exports with their own data.yaml": (
        yolo("1/train/images/a.jpg", "1/valid/images/b.jpg", "2/train/images/a.jpg")
        | {
            f"{n}/data.yaml": f"train: ../train/images\nval: ../valid/images\nnames: [{name}]"
            for n, name in ((1, "cat"), (2, "dog"))
        },
        {"1/train/images/a.jpg": "train cat", "1/valid/images/b.jpg": "val cat", "2/train/images/a.jpg": "train dog"},
    ),
    "a class list that grew": (
        yolo("a.jpg") | yolo("b.jpg", line="1 .5 .5 .2 .2") | {"classes.txt": "cat", "obj.names": "cat\ndog"},
        {"a.jpg": "cat", "b.jpg": "dog"},
    ),
    "a few missing label files": (
        yolo("images/a.jpg") | images("images/b.jpg", "images/a_seg.png", "images/a_pred.jpg", "other/c.jpg"),
        in_images(a="0", b=""),
    ),
    "negatives in data.yaml, and an unlabelled test folder": (
        SPLIT_YOLO
        | images("images/road/c.jpg", "images/test/d.jpg")
        | {"data.yaml": "train: [images/train, images/road]\nval: images/val\ntest: images/test\nnames: [cat]"},
        SPLIT | {"images/road/c.jpg": "train"},
    ),
    "negatives in a list": (
        yolo("obj/a.jpg") | images("road/b.jpg", "obj/t.jpg") | {"train.txt": "obj/a.jpg\nroad/b.jpg", "test.txt": "t"},
        {"obj/a.jpg": "train 0", "road/b.jpg": "train"},
    ),
    "a folder named like negatives": (
        voc("a") | images("JPEGImages/b.jpg", "backgrounds/c.jpg", "docs/backgrounds/d.jpg", "test/negatives/e.jpg"),
        in_voc(a="cat") | {"backgrounds/c.jpg": ""},
    ),
    "VOC's listed negatives, which its masks are not": (
        voc("a") | images("road/b.jpg", "SegmentationClass/a.png") | {"ImageSets/Main/train.txt": "a\nb"},
        in_voc(a="train cat") | {"road/b.jpg": "train"},
    ),
    "a table of boxes": (
        ABC
        | {"train_labels.csv": f"{TABLE}a.jpg,9,9,cat,1,1,5,5\na.jpg,9,9,dog,2,2,6,6\nb.jpg,9,9,,,,,\n"}
        | {"test_labels.csv": f"{TABLE}c.jpg,9,9,cat,1,1,5,5".replace(",", ";")},
        in_images(a="train cat dog", b="train", c="test cat"),
    ),
    "CVAT's exports, which all say train, in split folders": (
        yolo("train/obj_train_data/a.jpg", "test/obj_train_data/b.jpg")
        | {"train/train.txt": "data/obj_train_data/a.jpg", "test/train.txt": "data/obj_train_data/b.jpg"},
        {"train/obj_train_data/a.jpg": "train 0", "test/obj_train_data/b.jpg": "test 0"},
    ),
    "a folder around the data that is named like a split": (yolo("field_test/a.jpg"), {"field_test/a.jpg": "0"}),
    "Label Studio's text files beside the original photos": (
        images("images/a.jpg") | {"labels/0f3c9a1b-a.txt": LINE},
        in_images(a="0"),
    ),
    "Label Studio's COCO beside the original photos": (
        images("images/a.jpg") | {"result.json": coco({"/data/upload/3/0f3c9a1b-a.jpg": ["cat"]})},
        in_images(a="cat"),
    ),
    "splits in COCO's images": (
        ABC
        | {
            "x.json": coco(CATS)
            .replace('"a.jpg"', '"a.jpg", "split": "train"')
            .replace('"b.jpg"', '"b.jpg", "split": "val"')
        },
        in_images(a="train cat", b="val cat", c="cat"),
    ),
    "classes that are split in their own ways": (
        ABC
        | {"cat_train.json": coco({"a.jpg": ["cat"]}), "cat_val.json": coco({"c.jpg": ["cat"]})}
        | {"dog_train.json": coco({"b.jpg": ["dog"]}), "dog_val.json": coco({"c.jpg": ["dog"]})},
        in_images(a="train cat", b="train dog", c="val cat dog"),
    ),
    "splits that only a later format has": (
        yolo("images/a.jpg", "images/b.jpg")
        | {"x.json": coco({"a.jpg": ["cat"], "b.jpg": ["cat"]}), "data.yaml": "train: 1.txt\nval: 2.txt\nnc: 1"}
        | {"1.txt": "a.jpg", "2.txt": "b.jpg"},
        in_images(a="train cat", b="val cat"),
    ),
    "predictions, which give no splits": (
        voc(*"ab")
        | {
            f"{split}_preds.csv": f"{TABLE}{name}.jpg,9,9,cat,1,1,5,5" for split, name in (("train", "a"), ("val", "b"))
        },
        in_voc(a="cat", b="cat"),
    ),
    "a table with splits, two likely columns of each kind, and a class that has no boxes": (
        ABC
        | {
            "x.csv": "image_path,image_id,label,category,xmin,ymin,xmax,ymax,split\n"
            "a.jpg,7,cat,pet,1,1,5,5,train\nb.jpg,8,No finding,,,,,,val"
        },
        in_images(a="train cat", b="val"),
    ),
    "a table with no classes": (ABC | {"x.csv": "image,xmin,ymin,xmax,ymax\na.jpg,1,1,5,5"}, in_images(a="object")),
    "one name in many folders": (
        yolo(*(f"images/{video}/1.jpg" for video in range(20))),
        {f"images/{video}/1.jpg": "0" for video in range(20)},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_samples(tmp_path, name):
    files, expected = LAYOUTS[name]
    found = find(tmp_path, files)
    assert samples(found) == expected and not found.missing


BESIDE = {
    "args.yaml": "task: detect\ndata: data.yaml\nval: true\n",
    "team.yaml": "lab:\n  names: [ann, bob]\n",
    "docs/people.yaml": "names: [ann, bob]\n",
    "docs/names.txt": "ann\n\nbob\ncy\n",
    "requirements.txt": "torch==2.4\n",
    "logs/train.txt": "epoch 1 took 3.5 s\n",
    "val_errors.txt": "a.jpg\n",
    "notes/test.txt": b"caf\xe9 is open all day.\n",
    "captions/a.txt": "A cat on a mat.",
    "meta/a.xml": "<exif/>",
    "meta/a.json": '{"camera": 1}',
    "log.json": '{"images": 3}\n{"images": 4}\n',
    "bbox.json": '[{"image_id": 0, "bbox": [1, 1, 5, 5], "score": 0.5}]',
    "found.json": coco(CATS, bbox=[1, 1, 5, 5], score=0.5),
    "elsewhere/labels.json": coco({"z.jpg": ["bird"]}),
    "predictions/labels/a.txt": "0 .1 .1 .1 .1 .9",
    "backup/Annotations/a.xml": xml("dog"),
    "predictions.csv": f"{TABLE}a.jpg,9,9,dog,1,1,5,5",
} | images("previews/a.jpg", "previews/b.jpg", "masks/a.png", "misc/a.jpg")


@pytest.mark.parametrize(
    ("files", "recipe"),
    [
        (yolo("images/a.jpg", "images/b.jpg") | {"data.yaml": "names: [cat]"}, "detect"),
        (voc("a", "b"), "detect"),
        (images("shots/a.jpg", "shots/b.jpg", "shots/c.jpg") | {"x.json": coco(CATS)}, "detect"),
        (
            images("img/a.jpg", "img/b.jpg") | {"cor/a.txt": as_text(*plan(0)), "json/b.json": as_json(*plan(1))},
            "layout",
        ),
    ],
    ids=["yolo", "voc", "coco", "layout"],
)
def test_what_lies_beside_the_data_changes_nothing(tmp_path, files, recipe):
    def labels(found):
        return {file.entry.key: file[1:] for file in found.files}, found.missing

    alone = labels(find(tmp_path, files, recipe=recipe))
    assert len(alone[0]) >= 2 and labels(find(tmp_path, BESIDE, recipe=recipe)) == alone


def test_predictions_for_a_few_images_raise_no_question_beside_a_table(tmp_path):
    names = [f"{number}.jpg" for number in range(8)]
    files = images(*names) | {"x.csv": TABLE + "".join(f"{name},9,9,cat,1,1,5,5\n" for name in names)}
    assert samples(find(tmp_path, files | {"inference/0.txt": LINE})) == dict.fromkeys(names, "cat")


def test_a_name_in_two_labelled_folders_is_not_guessed(tmp_path):
    files = images("day/images/a.jpg", "day/images/b.jpg", "night/a.jpg", "night/c.jpg") | {"x.json": coco(CATS)}
    assert list(find(tmp_path, files).missing) == ["a.jpg"]


def test_the_label_of_a_deleted_image_does_not_go_to_a_namesake_in_another_dataset(tmp_path):
    files = images("1/a.jpg", "1/b.jpg", "2/c.jpg") | {"1/x.json": coco(CATS), "2/x.json": coco({"c.jpg": ["dog"]})}
    found = find(tmp_path, files)
    assert samples(found) == {"1/a.jpg": "cat", "1/b.jpg": "cat", "2/c.jpg": "dog"} and list(found.missing) == ["c.jpg"]


def test_a_mark_for_thousands_is_no_decimal_comma(tmp_path):
    found = find(tmp_path, ABC | {"x.csv": f'{TABLE}a.jpg,,,cat,1,1,"1,100",5\nb.jpg,,,cat,1,1,"1,5",5'})
    assert "mark for thousands" in found.missing["images/a.jpg"]
    assert [file.label["objects"][0]["box"] for file in found.files] == [[1, 1, 1.5, 5]]


def test_what_is_left_out_is_counted_and_named(tmp_path):
    found = find(tmp_path, SPLIT_YOLO | yolo("images/extra/c.jpg", "predictions/d.jpg") | {"data.yaml": YAML})
    notes = "\n".join(found.notes)
    assert "backups: 1, such as predictions/d.txt" in notes and "not name: 1, such as images/extra/c.jpg" in notes


def test_a_coco_file_that_is_given_keeps_the_splits_of_its_folders(tmp_path):
    files, expected = LAYOUTS["COCO over split folders"]
    assert samples(find(tmp_path, files | {"y.json": coco({"a.jpg": ["dog"]})}, given="x.json")) == expected


def test_category_ids_stay_apart_where_exports_clash(tmp_path):
    files = ABC | {"1.json": coco({"a.jpg": ["cat", "dog"]}), "2.json": coco({"b.jpg": ["dog", "eel"]})}
    found = find(tmp_path, files)
    assert samples(found) == in_images(a="cat dog", b="dog eel")
    assert found.defined["category_ids"] == {"cat": 1, "dog": 3, "eel": 2} and "both have the id 1" in found.notes[-1]


def test_the_joints_of_a_dropped_class_go_with_it(tmp_path):
    content = json.loads(coco({"a.jpg": ["cat", "ant"]}, keypoints=[1, 1, 2, 9, 9, 2, 0, 0, 0]))
    for category, joints in zip(
        content["categories"], (["nose", "l_leg", "r_leg"], ["nose", "tail", "ear"]), strict=True
    ):
        category |= {"keypoints": joints, "skeleton": [[1, 2]]}
    keys = "data.drop_classes=[ant]", "data.sigmas=[0.1,0.2,0.3]"
    found = find(tmp_path, images("a.jpg") | {"x.json": json.dumps(content)}, *keys, recipe="keypoints")
    assert samples(found) == {"a.jpg": "cat"} and found.defined == {
        "joints": ["nose", "tail", "ear"],
        "flip_pairs": None,
        "limbs": [["nose", "tail"]],
        "sigmas": [0.1, 0.2, 0.3],
        "category_ids": {"cat": 2},
    }


def test_a_panorama_with_both_labels_is_read_from_its_json_unless_the_key_says_corners(tmp_path):
    files = images("a.png", "b.png") | {"a.json": as_json(*plan(0))} | {f"{n}.txt": as_text(*plan(0)) for n in "ab"}

    def kinds(*keys):
        return {file.entry.key: min(file.label) for file in find(tmp_path, files, *keys, recipe="layout").files}

    assert kinds() == {"a.png": "floor", "b.png": "points"}
    assert kinds("data.format=corners") == {"a.png": "points", "b.png": "points"}
    assert kinds("data.format=matterport") == {"a.png": "floor"}


def validated(*objects):
    findings = Counter()
    label = validate_label({"size": [160, 120], "objects": list(objects)}, SourceImage(120, 160, 1), findings)
    return [one["box"] for one in label["objects"]], dict(+findings)


def test_a_repeated_row_is_dropped_and_counted():
    cat = {"label": "cat", "box": [1, 2, 30, 40]}
    assert validated(cat, cat | {"label": "dog"}, cat, cat) == ([cat["box"]] * 2, {"repeated_objects_dropped": 2})


def pose(*points, box=(0, 0, 0, 0)):
    return {"label": "a", "box": box, "joints": {str(at): [*point, 2] for at, point in enumerate(points)}}


SQUARE = "flat_boxes_set_to_a_square_around_their_joints"


@pytest.mark.parametrize(
    ("objects", "boxes", "finding"),
    [
        ([pose((40, 50), box=[40, 50, 40, 50])], [[0, 0, 160, 120]], "boxes_of_one_joint_set_to_the_whole_image"),
        ([pose((40, 50), box=[40, 50, 41, 51])], [[0, 0, 160, 120]], "boxes_of_one_joint_set_to_the_whole_image"),
        ([pose((40, 50)), pose((5, 90))], [[25, 35, 55, 65], [0, 75, 20, 105]], SQUARE),
        ([pose((40, 50), (80, 50))], [[35, 25, 85, 75]], SQUARE),
        ([pose((40, 50), (80, 70))], [[39.5, 49.5, 80.5, 70.5]], "boxes_taken_from_joints"),
    ],
)
def test_joints_without_a_box_get_one_that_can_be_cropped(objects, boxes, finding):
    assert validated(*objects) == (boxes, {finding: len(objects)})


def test_a_cars_backup_camera_is_no_backup(tmp_path):
    files = yolo("front_camera/images/a.jpg", "backup_camera/images/b.jpg", "labels_backup/images/c.jpg")
    assert sorted(file.entry.key[:5] for file in find(tmp_path, files).files) == ["backu", "front"]
