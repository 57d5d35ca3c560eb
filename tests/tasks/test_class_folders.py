"""Which level of a tree holds the classes, and what lies beside them."""

import pytest

from helpers import write_files
from kfvision.errors import InputError
from kfvision.tasks import load_task
from kfvision.tasks.reading import read_labels
from remedies import offered, read_data

PETS = ("cat", "dog")


def tree(pattern, classes=PETS, numbers=range(3)):
    """`{c}` is a class, and `{n}` a number."""
    return {pattern.format(c=name, n=number): name for name in classes for number in numbers}


def read(tmp_path, *trees, keys=()):
    write_files(tmp_path / "data", {path: b"" for one in trees for path in one})
    return read_data(tmp_path / "data", "classify", *keys)


def labels(found):
    return {file.entry.key: file.label for file in found.files}


@pytest.mark.parametrize(
    "patterns",
    [
        ["fold_0/{c}/{n}.jpg", "fold_1/{c}/{n}.jpg"],
        ["2024-01-02/{c}/{n}.jpg", "2024-01-03/{c}/{n}.jpg"],
        ["site1/day1/{c}/{n}.jpg", "site1/day2/{c}/{n}.jpg", "site2/day1/{c}/{n}.jpg", "site2/day2/{c}/{n}.jpg"],
        ["{c}/2023/{n}.jpg", "{c}/2024/{n}.jpg"],
        ["{c}/subject01/{n}.jpg", "{c}/subject02/{n}.jpg"],
        ["{c}/front/{n}.jpg", "{c}/back/{n}.jpg"],
        ["{c}/images/{n}.jpg"],
        ["images/{c}/{n}.jpg"],
    ],
)
def test_batches_above_the_classes_and_parts_below_them(tmp_path, patterns):
    expected = {path: label for pattern in patterns for path, label in tree(pattern).items()}
    assert labels(read(tmp_path, expected)) == expected


@pytest.mark.parametrize(
    "pattern",
    [
        "{s}/{c}/{n}.jpg",
        "{c}/{s}/{n}.jpg",
        "Pets_v2/{s}/{c}/{n}.jpg",
        "{s}/images/{c}/{n}.jpg",
        "{s}/batch{n}/{c}/1.jpg",
        "batch{n}/{s}/{c}/1.jpg",
        "{c}/{s}_{n}.jpg",
        "{c}/ILSVRC2012_{s}_{n}.jpg",
    ],
)
def test_a_stated_split_is_kept(tmp_path, pattern):
    by_split = {split: tree(pattern.replace("{s}", split)) for split in ("train", "val", "test")}
    assert {(file.entry.key, *file[1:3]) for file in read(tmp_path, *by_split.values()).files} == {
        (path, label, split) for split, one in by_split.items() for path, label in one.items()
    }


def test_a_held_out_folder_may_lie_beside_the_classes(tmp_path):
    found = read(tmp_path, tree("{c}/{c}{n}.jpg", (*PETS, "fox")), tree("Validation/{c}/{n}.jpg"))
    both = {(name, split) for name in PETS for split in (None, "val")}
    assert {file[1:3] for file in found.files} == both | {("fox", None)}


def test_the_one_folder_that_holds_everything_is_a_class_only_if_the_model_knows_it_or_it_holds_batches(tmp_path):
    files = tree("download/pets/{c}/{n}.jpg")
    assert labels(read(tmp_path, files)) == files
    _, scored = read_labels(
        load_task("classify", []), str(tmp_path / "data"), None, models_classes=["download", "upload"]
    )
    assert labels(scored) == dict.fromkeys(files, "download")
    years = tree("cat/{c}/{n}.jpg", ("2023", "2024"))
    assert labels(read(tmp_path / "years", years)) == dict.fromkeys(years, "cat")


def test_a_vehicle_or_a_few_names_state_no_split(tmp_path):
    files = tree("{c}/{c}_{n}.jpg", ("train", "car")) | tree("{c}/photo{n}.jpg", ("car",)) | {"car/test.jpg": "car"}
    found = read(tmp_path, files | {"car/train.jpg": "car"})
    assert len(found.files) == 11 and not any(file.given_split for file in found.files)


@pytest.mark.parametrize(
    ("data", "beside"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("{c}/{n}.jpg", "{c}/thumbnails/{n}.jpg"),
        ("{c}/case ({n}).png", "{c}/case ({n})_mask.png"),
        ("{c}/{n}.jpg", "previews/{c}/{n}.png"),
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png"),
        ("{c}/{c}{n}.jpg", "thumbs/{c}{n}.jpg"),
        ("{c}/{n}.jpg", "pets/{c}/{n}.jpg"),
        ("train/{c}/{n}.jpg", "archive/train/{c}/{n}.jpg"),
        ("{c}/{n}.jpg", "runs/classify/train2/batch{c}{n}.jpg"),
        ("{c}/{n}.jpg", "wandb/run-1/media/{c}{n}.png"),
    ],
)
def test_what_lies_beside_the_classes_is_counted_and_left_out(tmp_path, data, beside):
    found = read(tmp_path, tree(data), tree(beside))
    assert labels(found) == tree(data)
    (note,) = found.notes
    assert note.startswith("Left out") and ": 6" in note and f"such as {min(tree(beside))}." in note


@pytest.mark.parametrize(
    "classes", [("mask", "no_mask"), ("old", "young", "child"), ("runs", "walks"), ("trash", "ok")]
)
@pytest.mark.parametrize("pattern", ["{c}/{n}.jpg", "train/{c}/{n}.jpg"])
def test_a_class_may_be_named_like_such_a_folder(tmp_path, classes, pattern):
    assert labels(read(tmp_path, tree(pattern, classes))) == tree(pattern, classes)


def test_a_key_keeps_a_class_that_looks_like_masks(tmp_path):
    files = tree("{c}/{n}.jpg", ("images", "depth_maps"))
    (note,) = read(tmp_path, files).notes
    assert labels(read(tmp_path, keys=offered(note)[0])) == files


def answers(tmp_path, *trees):
    """The classes that each offered set of keys leads to."""
    with pytest.raises(InputError) as asked:
        read(tmp_path, *trees)
    return [sorted(labels(read(tmp_path, keys=keys)).values()) for keys in offered(asked.value)]


def test_two_levels_that_both_fit_are_a_question(tmp_path):
    assert answers(tmp_path, tree("vienna/{c}/{n}.jpg"), tree("graz/{c}/{n}.jpg")) == [
        ["graz"] * 6 + ["vienna"] * 6,
        ["cat"] * 6 + ["dog"] * 6,
    ]


def test_a_folder_with_more_of_the_classes_is_a_question(tmp_path):
    pets = ["cat"] * 3 + ["dog"] * 3
    more = tree("incoming/{c}/x{n}.jpg")
    assert answers(tmp_path, tree("{c}/{n}.jpg"), more) == [sorted(2 * pets), pets, pets + ["incoming"] * 6]


def test_a_folder_beside_the_only_split_is_a_question(tmp_path):
    other = {"unsorted/9.jpg": ""}
    assert answers(tmp_path, tree("Training/{c}/{n}.jpg"), other) == [["cat"] * 3 + ["dog"] * 3, ["unsorted"]]


@pytest.mark.parametrize(
    "names",
    [
        ["a{n}.jpg", *(f"a{{n}}_jpg.rf.{digit * 32}.jpg" for digit in "0af")],
        ["a{n}.jpg", "a{n}_aug1.jpg", "a{n}_flipLR.jpg", "a{n}-rot90_blur.png", "aug_a{n}.jpg"],
        ["a{n}.jpg", "output_original_a{n}.jpg_12345678-1234-1234-1234-123456789abc.jpg"],
    ],
)
def test_the_versions_of_one_photo_are_a_group(tmp_path, names):
    photos = {f"{name}/{one.format(n=n)}": (name, n) for name in PETS for n in range(3) for one in names}
    found = read(tmp_path, photos, {"cat/august.jpg": "", "cat/bright.jpg": "", "dog/noise_1.jpg": ""})
    pairs = {(photos.get(file.entry.key), file.group) for file in found.files}
    assert len(pairs) == len({group for _, group in pairs}) == 7 and (None, None) in pairs


def test_photos_that_only_share_a_name_are_no_group(tmp_path):
    found = read(tmp_path, tree("train/{c}/{n}.jpg"), tree("train/{c}/{n}_flip.jpg"), tree("test/{c}/{n}.jpg"))
    groups = {file.entry.key: file.group for file in found.files}
    assert groups["train/cat/1.jpg"] == groups["train/cat/1_flip.jpg"] != groups["test/cat/1.jpg"]


@pytest.mark.parametrize("classes", [("photos", "trash", "memes"), ("photo", "hand_drawn"), ("valid", "void", "used")])
def test_classes_with_telling_names_may_number_their_files_alike(tmp_path, classes):
    assert labels(read(tmp_path, tree("{c}/{n}.jpg", classes))) == tree("{c}/{n}.jpg", classes)


def test_the_only_class_of_a_split_may_be_called_photos(tmp_path):
    files = tree("train/{c}/{n}.jpg", ("photos", "drawings")) | tree("test/{c}/{n}.jpg", ("photos",))
    assert labels(read(tmp_path, files)) == files


@pytest.mark.parametrize(
    ("data", "masks"),
    [("{c}/{c}/{n}.png", "{c}/{c} GT/{n}.png"), ("old-set/{c}/images/{n}.png", "old-set/{c}/masks/{n}.png")],
)
def test_masks_are_found_below_any_folders(tmp_path, data, masks):
    assert labels(read(tmp_path, tree(data), tree(masks))) == tree(data)


@pytest.mark.parametrize("wrapper", ["", "download/pets/"])
@pytest.mark.parametrize(
    ("data", "beside"),
    [
        (["data/{c}/{n}.jpg"], "docs/{c}{n}.png"),
        (["data/train/{c}/{n}.jpg", "data/test/{c}/{n}.jpg"], "assets/{c}{n}.png"),
        (["{c}/{n}.jpg"], "incoming/{c}/x{n}.jpg"),
        (["train/{c}/{n}.jpg", "test/{c}/{n}.jpg"], "train/incoming/{c}/x{n}.jpg"),
        (["Training/{c}/{n}.jpg"], "unsorted/{c}{n}.jpg"),
    ],
)
def test_the_offered_exclusion_leaves_the_data_wherever_it_lies(tmp_path, wrapper, data, beside):
    expected = {path: label for pattern in data for path, label in tree(wrapper + pattern).items()}
    with pytest.raises(InputError) as asked:
        read(tmp_path, expected, tree(wrapper + beside))
    keys = next(one for one in offered(asked.value) if one[0].startswith("data.exclude"))
    assert labels(read(tmp_path, keys=keys)) == expected


def test_running_numbers_do_not_make_a_class_a_copy_of_the_others(tmp_path):
    files = tree("{c}/{n}.jpg", ["old"], range(6)) | tree("{c}/{n}.jpg", ["young"])
    files |= tree("{c}/{n}.jpg", ["child"], range(3, 6))
    assert labels(read(tmp_path, files)) == files
