"""Each message about the labels of boxes, keypoints and rooms, and the result of doing what it says."""

import json

import pytest

from kfvision.errors import InputError
from object_layouts import LINE, coco, find, images, samples, xml, yolo
from remedies import offered
from synthetic_rooms import as_json, plan

A, CAT, DOG = images("a.jpg"), {"a.jpg": "cat"}, {"a.jpg": "dog"}
ONE_CAT = coco({"a.jpg": ["cat"]})
SIX = images(*(f"{n}.jpg" for n in range(6)))
POSE = f"{LINE} .5 .5 2 .6 .6 2"
POSED = yolo("a.jpg", line=POSE) | {"data.yaml": "names: [cat]\nkpt_shape: [2, 3]\n"}
ROOMS = images("a.png", "b.png") | {"a.json": as_json(*plan(0)), "b.json": as_json(*plan(1))}
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


def posed(joints, points=2, name="a.jpg"):
    content = json.loads(coco({name: ["cat"]}, keypoints=[5, 5, 2] * points))
    content["categories"][0]["keypoints"] = joints
    return json.dumps(content)


# The recipe, the files, words of the message, and the samples after each of the keys that it offers.
QUESTIONS = [
    ("detect", yolo("a.jpg") | SIX, "6 of the 7 images in ./ have no", [{"a.jpg": "0"} | SIX, {"a.jpg": "0"}]),
    (
        "detect",
        yolo("a.jpg") | SIX | {"train.txt": "\n".join([*A, *SIX]), "data.yaml": "train: train.txt\nnames: [cat]"},
        "have no label file",
        [{"a.jpg": "train cat"} | dict.fromkeys(SIX, "train"), {"a.jpg": "train cat"}],
    ),
    (
        "detect",
        yolo("1/a.jpg") | images(*(f"2/{name}" for name in SIX)) | {"data.yaml": "train: [1, 2]\nnames: [cat]"},
        "6 of the 7 images that are declared",
        [{"1/a.jpg": "train cat"} | {f"2/{name}": "train" for name in SIX}, {"1/a.jpg": "train cat"}],
    ),
    (
        "detect",
        A | {"x.json": ONE_CAT, "v2/x.json": coco({"a.jpg": ["dog"]}, bbox=[99, 5, 20, 20])},
        "the first has a 'dog' at [99, 5, 119, 25] and the second a 'cat' at",
        [CAT, DOG],
    ),
    (
        "detect",
        A | {"1.json": ONE_CAT, "2.json": coco({"a.jpg": ["cat", "dog"]}, bbox=[1, 1, 9, 9])},
        "1.json and 2.json disagree",
        [{"a.jpg": "cat dog"}, CAT],
    ),
    ("detect", A | {"ann/a.xml": xml(), "bob/a.xml": xml("dog")}, "disagree", [DOG, CAT]),
    ("detect", A | {"x.json": ONE_CAT, "a.xml": xml("dog")}, "two formats", [CAT, DOG]),
    (
        "detect",
        yolo("a.jpg") | {"classes.txt": "dog\ncat", "data.yaml": "names: [cat, dog]"},
        "0 is 'cat' in the first, and 'dog' in the second",
        [CAT, DOG],
    ),
    (
        "detect",
        yolo("1/a.jpg", "2/b.jpg") | {f"{n}.yaml": f"train: {n}\nval: {3 - n}\nnames: [cat]" for n in (1, 2)},
        "1.yaml has 1/a.jpg in train, and 2.yaml in val",
        [{"1/a.jpg": "train cat", "2/b.jpg": "val cat"}, {"1/a.jpg": "val cat", "2/b.jpg": "train cat"}],
    ),
    (
        "detect",
        yolo("a.jpg", "b.jpg") | {"1/train.txt": "a", "1/val.txt": "b", "2/train.txt": "b", "2/val.txt": "a"},
        "in 2 ways",
        [{"a.jpg": "train 0", "b.jpg": "val 0"}, {"a.jpg": "val 0", "b.jpg": "train 0"}],
    ),
    (
        "detect",
        images("a.jpg", "b.jpg")
        | {"train_1.json": ONE_CAT, "val_1.json": coco({"b.jpg": ["cat"]})}
        | {"train_2.json": coco({"b.jpg": ["cat"]}), "val_2.json": ONE_CAT},
        "are split in 2 ways",
        [{"a.jpg": "train cat", "b.jpg": "val cat"}, {"a.jpg": "val cat", "b.jpg": "train cat"}],
    ),
    ("detect", A | {"x.json": ONE_CAT, "y.json": ONE_CAT[:30]}, "y.json, the JSON is not whole", [CAT]),
    (
        "keypoints",
        yolo("1/a.jpg", line=POSE)
        | yolo("2/a.jpg", line=f"{LINE} .5 .5 2")
        | {"1/data.yaml": "kpt_shape: [2, 3]", "2/data.yaml": "kpt_shape: [1, 3]"},
        "have other joints",
        [{"1/a.jpg": "0"}, {"2/a.jpg": "0"}],
    ),
    ("layout", ROOMS | {"train.txt": "a\nb", "test.txt": "c"}, "names none", [{"a.png": "train", "b.png": "train"}]),
    (
        "layout",
        images("a.png") | {"1/a.json": ROOMS["a.json"], "2/a.json": ROOMS["b.json"]},
        "disagree",
        [{"a.png": ""}] * 2,
    ),
]


@pytest.mark.parametrize(("recipe", "files", "words", "results"), QUESTIONS, ids=[row[2] for row in QUESTIONS])
def test_each_key_that_a_question_offers_gives_its_reading(tmp_path, recipe, files, words, results):
    with pytest.raises(InputError) as raised:
        find(tmp_path, files, recipe=recipe)
    assert words in str(raised.value)
    assert [samples(find(tmp_path, {}, *keys, recipe=recipe)) for keys in offered(raised.value)] == results


# The recipe, the files, words of the message, the files that the user then writes, and the samples.
FAULTS = [
    ("detect", A, "a CSV table with the columns", {"x.csv": f"{HEADER}a.jpg,cat,1,1,9,9"}, CAT),
    (
        "detect",
        A | {"x.csv": f"{HEADER}a.jpg,cat,0,0,.5,.5"},
        "in pixels",
        {"x.csv": f"{HEADER}a.jpg,cat,0,0,5,5"},
        CAT,
    ),
    (
        "detect",
        A | {"x.csv": 'image,bbox\na.jpg,"[1, 1, 5, 5]"'},
        "with a size or with a corner",
        {"x.csv": f"{HEADER}a.jpg,cat,1,1,5,5"},
        CAT,
    ),
    (
        "detect",
        A | {"x.csv": "image,kind,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,5,5"},
        "the columns filename, class",
        {"x.csv": f"{HEADER}a.jpg,cat,1,1,5,5"},
        CAT,
    ),
    ("detect", A | {"x.json": ONE_CAT[:30]}, "Export it again", {"x.json": ONE_CAT}, CAT),
    ("detect", A | {"x.json": coco({"a.jpg": ["cat"]}, bbox=[0, 0, 0.5, 0.5])}, "in pixels", {"x.json": ONE_CAT}, CAT),
    ("detect", A | {"x.json": ONE_CAT.replace("categories", "x")}, "no list of categories", {"x.json": ONE_CAT}, CAT),
    ("detect", A | {"x.json": ONE_CAT.replace('"cat"', '""')}, "lacks a name", {"x.json": ONE_CAT}, CAT),
    ("detect", A | {"x.json": ONE_CAT.replace('"id": 0', '"n": 0')}, "an id of its own", {"x.json": ONE_CAT}, CAT),
    ("detect", yolo("a.jpg") | {"data.yaml": "nc: 2\nnames: [cat]"}, "nc is 2", {"data.yaml": "names: [cat]"}, CAT),
    ("detect", yolo("a.jpg") | {"data.yaml": "names: cat"}, "must list", {"data.yaml": "names: [cat]"}, CAT),
    ("detect", yolo("a.jpg") | {"classes.txt": "cat\nb\n\nc"}, "blank line", {"classes.txt": "cat\nb\nc"}, CAT),
    (
        "detect",
        yolo("1/a.jpg", "2/a.jpg", "3/a.jpg") | {"1/obj.names": "cat", "2/obj.names": "dog"},
        "Put the list that these labels were written for into 3/",
        {"3/obj.names": "dog"},
        {"1/a.jpg": "cat", "2/a.jpg": "dog", "3/a.jpg": "dog"},
    ),
    ("keypoints", yolo("a.jpg"), "YOLO pose with a kpt_shape", POSED, CAT),
    ("keypoints", A | {"x.json": ONE_CAT}, "Give COCO keypoints", {"x.json": posed(["a", "b"])}, CAT),
    ("keypoints", A | {"x.json": posed(["a", "a"])}, "Give each its own", {"x.json": posed(["a", "b"])}, CAT),
    (
        "keypoints",
        images("a.jpg", "b.jpg") | {"x.json": posed(["a", "b"]), "y.json": posed(None, 1, "b.jpg")},
        "Name them in its categories",
        {"y.json": posed(["b"], 1, "b.jpg")},
        CAT | {"b.jpg": "cat"},
    ),
    (
        "keypoints",
        POSED | {"data.yaml": "kpt_shape: [2, 3]\nkpt_names: {0: [a, b], 1: [c, d]}"},
        "Export it as COCO keypoints",
        {"x.json": posed(["a", "b"])},
        CAT,
    ),
    (
        "keypoints",
        yolo("a.jpg", line=f"{POSE} .7 .7 2") | {"data.yaml": "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]"},
        "does not swap joints in pairs",
        {"data.yaml": "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]"},
        {"a.jpg": "0"},
    ),
    ("layout", images("a.png"), "Give each a file of the same name", {"a.json": ROOMS["a.json"]}, {"a.png": ""}),
    (
        "layout",
        ROOMS | {"train.txt": "a", "test.txt": "c"},
        "Write a file's name in each line",
        {"test.txt": "b.png"},
        {"a.png": "train", "b.png": "test"},
    ),
]


@pytest.mark.parametrize(("recipe", "files", "words", "repair", "result"), FAULTS, ids=[row[2] for row in FAULTS])
def test_the_repair_that_a_message_asks_for_works(tmp_path, recipe, files, words, repair, result):
    with pytest.raises(InputError, match=words):
        find(tmp_path, files, recipe=recipe)
    assert samples(find(tmp_path, repair, recipe=recipe)) == result


@pytest.mark.parametrize(
    ("files", "words", "key", "repaired"),
    [
        (POSED, "has 2 joints", "data.joints=[a,b,c]", "data.joints=[a,b]"),
        (POSED, "Give one for each, or one for all", "data.sigmas=[1,1,1]", "data.sigmas=0.1"),
        (POSED, "but the joints are: 0, 1", "data.flip_pairs=[[a,b]]", "data.flip_pairs=[[0,1]]"),
        (POSED, "names a joint twice", "data.flip_pairs=[[0,0]]", "data.flip_pairs=[[0,1]]"),
    ],
)
def test_a_key_that_does_not_fit_the_joints_can_be_corrected(tmp_path, files, words, key, repaired):
    with pytest.raises(InputError, match=words):
        find(tmp_path, files, key, recipe="keypoints")
    assert samples(find(tmp_path, {}, repaired, recipe="keypoints")) == CAT


def test_a_name_that_fits_two_images_is_settled_by_excluding_one(tmp_path):
    files = images("raw/a.jpg", "sharp/a.jpg") | {"x.json": ONE_CAT}
    assert "fits both raw/a.jpg and sharp/a.jpg; put one in data.exclude" in find(tmp_path, files).missing["a.jpg"]
    found = find(tmp_path, {}, "data.exclude=raw")
    assert samples(found) == {"sharp/a.jpg": "cat"} and not found.missing


def test_the_key_in_a_note_reads_what_was_taken_for_predictions(tmp_path):
    found = find(tmp_path, A | {"x.json": ONE_CAT, "predictions/a.xml": xml("dog")})
    (keys,) = offered("\n".join(found.notes))
    assert samples(found) == CAT and samples(find(tmp_path, {}, *keys)) == DOG


@pytest.mark.parametrize(
    "labels", [{"a.xml": xml()}, {"x.json": ONE_CAT}, {"x.csv": f"{HEADER}a.jpg,cat,1,1,5,5"}], ids=min
)
def test_images_with_no_label_are_negatives_only_when_told(tmp_path, labels):
    assert samples(find(tmp_path, labels | images("a.jpg", "b.jpg"))) == CAT
    assert samples(find(tmp_path, {}, "data.missing_labels=negatives")) == CAT | {"b.jpg": ""}


def test_the_root_finds_cocos_images_in_a_renamed_folder(tmp_path):
    files = images("photos/a.jpg") | {"x.json": coco({"JPEGImages/a.jpg": ["cat"]})}
    assert samples(find(tmp_path, files, "data.root=photos")) == {"photos/a.jpg": "cat"}
