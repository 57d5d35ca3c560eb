"""Each remedy for too many bad files or for an unusable split is followed, and must give the right samples."""

import shutil
from collections import Counter
from typing import NamedTuple

import pytest

from helpers import encoded, manifest, prepared, texture, write_files
from kfvision.errors import InputError
from kfvision.tasks import load_task
from remedies import offered

SETTINGS = "data.decoder=pillow", "data.size=64"
BOX = b"0 0.5 0.5 0.4 0.4\n"


def pictures(folder, seeds, suffix="png"):
    return {f"{folder}/{seed}.{suffix}": encoded(texture(seed, 24, 24), compress_level=0) for seed in seeds}


def two_classes(top=".", first=0, count=10, names=("cat", "dog")):
    cats, dogs = range(first, first + count), range(first + 50, first + 50 + count)
    return pictures(f"{top}/{names[0]}", cats) | pictures(f"{top}/{names[1]}", dogs)


def table(header="", *columns, count=20, folder="images"):
    rows = [[f"{at}.png", ("cat", "dog")[at % 2], *(column(at) for column in columns)] for at in range(count)]
    text = "\n".join([f"file,label{header}", *map(",".join, rows)])
    return pictures(folder, range(count)) | {"labels.csv": text.encode()}


def yolo(seeds, top=".", content=BOX):
    labels = {f"{top}/labels/{seed}.txt": content for seed in seeds}
    return pictures(f"{top}/images", seeds) | labels | {"classes.txt": b"cat\n"}


def by_sides(at):
    return "test" if at >= 16 else "train"


class Case(NamedTuple):
    files: dict
    words: str
    remedies: list  # an Offer for each override in the message, in order, and then any Change to the files
    recipe: str = "classify-small"
    overrides: tuple = ()


class Offer(NamedTuple):
    words: str
    classes: dict
    filled: tuple = ("", "")


class Change(NamedTuple):
    words: str
    files: dict
    classes: dict
    overrides: tuple = ()


TEN_EACH, BAD = {"cat": 10, "dog": 10}, b"not a picture"
CASES = {
    "a folder of files that are no pictures": Case(
        two_classes() | {f"cat/raw/{at}.png": BAD for at in range(3)} | pictures("old", [99]),
        "3 of the 23 files in .* cannot be used",
        [Offer("data.exclude=", TEN_EACH), Offer("data.max_bad=0.14", TEN_EACH)],
        overrides=("data.exclude=old",),
    ),
    "a kind of file that is no picture": Case(
        two_classes() | {"cat/a.heic": BAD, "dog/b.heic": BAD},
        "2 of the 22 files",
        [Offer('data.exclude=["*.heic"]', TEN_EACH), Offer("data.max_bad=0.1", TEN_EACH)],
    ),
    "damaged files in a table": Case(
        table() | {"images/0.png": BAD, "images/1.png": BAD},
        "images/0.png: not an image",
        [Offer("data.max_bad=0.1", {"cat": 9, "dog": 9}), Change("Repair them", table(), TEN_EACH)],
    ),
    "rows that name no file": Case(
        table(count=12) | table(folder="../all"),
        "8 of the 20 labels in .* fit no image",
        [
            Offer("data.root=", TEN_EACH, ("FOLDER", "../all")),
            Offer("data.max_bad=0.4", {"cat": 6, "dog": 6}),
            Change("add the images", table(), TEN_EACH),
        ],
        overrides=("data.test_share=0.3",),
    ),
    "labels that make no sense": Case(
        yolo(range(16)) | yolo(range(16, 20), content=b"0 0.5 0.5 wide 0.4\n"),
        "4 of the 20 labels in .* cannot be read",
        [Offer("data.max_bad=0.2", {"cat": 16}), Change("Correct them", yolo(range(20)), {"cat": 20})],
        "detect-small",
    ),
    "a folder with the pictures of all classes": Case(
        two_classes() | two_classes(names=("everything", "everything")),
        "nothing is left for train, because pictures with different labels are left out: 20",
        [Offer('data.drop_classes=["everything"]', TEN_EACH), Change("one label", two_classes(), TEN_EACH)],
    ),
    "each class under two names": Case(
        two_classes() | two_classes(names=("kitten", "puppy")),
        "pictures with different labels",
        [Offer('data.merge_classes={"kitten": "cat", "puppy": "dog"}', TEN_EACH)],
    ),
    "two classes with the same pictures": Case(
        pictures("cat", range(9)) | pictures("dog", range(9)),
        r"such as cat/\d.png and dog/\d.png",
        [Change("one label", two_classes(), TEN_EACH)],
    ),
    "a class that the copies in test take from train": Case(
        two_classes("train") | pictures("test/dog", range(50, 60)),
        "train is left with only 'cat', because its files are copies",
        [Offer('data.exclude=["./test"]', TEN_EACH)],
    ),
    "a test folder that is a copy of train": Case(
        two_classes("train") | two_classes("test"),
        "nothing is left for train, because its files are copies",
        [
            Offer('data.exclude=["./test"]', TEN_EACH),
            Change("Add other", two_classes("train", 20) | two_classes("test"), {"cat": 20, "dog": 20}),
        ],
    ),
    "a test folder that cannot be read": Case(
        two_classes("train") | {"test/cat/1.png": BAD},
        "nothing is left for test, because its files cannot be used, such as test/cat/1.png",
        [Offer('data.exclude=["./test"]', TEN_EACH)],
    ),
    "too few files for the share": Case(
        two_classes(),
        "nothing is left for test, because the samples are too few",
        [Offer("data.test_share=0.2", TEN_EACH), Change("Add more", two_classes(count=50), {"cat": 50, "dog": 50})],
        overrides=("data.test_share=0.015",),
    ),
    "groups that all miss test": Case(
        table(",group", lambda at: f"farm {at // 2}"),
        "the 20 samples have too few groups: 10",
        [Offer("data.test_share=0.2", TEN_EACH), Offer("data.group_column=none", TEN_EACH)],
        overrides=("data.test_share=0.05",),
    ),
    "one group": Case(
        table(",group", lambda _: "farm"),
        "the 20 samples have too few groups: 1",
        [
            Offer("data.group_column=none", TEN_EACH),
            Change("a column 'split'", table(",group,split", by_sides, by_sides), TEN_EACH),
            Change("data.split_column", table(",group,use", by_sides, by_sides), TEN_EACH, ("data.split_column=use",)),
        ],
    ),
    "a group on both sides": Case(
        table(",group,split", lambda _: "farm", by_sides),
        "its groups are also in val or test, such as 'farm'",
        [
            Offer("data.group_column=none", TEN_EACH),
            Change("on one side", table(",group,split", by_sides, by_sides), TEN_EACH),
        ],
    ),
    "test's classes are spelt otherwise": Case(
        two_classes("train", count=8) | two_classes("test", 20, 2, ("Cats", "Dogs")),
        r"the test split's classes \('Cats', 'Dogs'\) are none of those in train",
        [
            Offer('data.merge_classes={"Cats": "cat", "Dogs": "dog"}', TEN_EACH),
            Offer('data.exclude=["./test"]', {"cat": 8, "dog": 8}),
        ],
    ),
    "test's classes are numbers": Case(
        two_classes("train", count=8) | two_classes("test", 20, 2, ("0", "1")),
        "none of those in train",
        [
            Offer("data.merge_classes=", TEN_EACH, ('"OLD": "NEW"', "0: cat, 1: dog")),
            Offer('data.exclude=["./test"]', {"cat": 8, "dog": 8}),
        ],
    ),
    "a test folder without objects": Case(
        yolo(range(16), "train") | yolo(range(16, 20), "test", b""),
        "nothing is labelled in the 4 test images",
        [
            Offer('data.exclude=["./test"]', {"cat": 16}),
            Change("Label them", yolo(range(16), "train") | yolo(range(16, 20), "test"), {"cat": 20}),
        ],
        "detect-small",
    ),
    "one image to carve from": Case(
        yolo([0]),
        "too few to carve the splits from",
        [Change("into folders named train", yolo([0], "train") | yolo([1], "test"), {"cat": 2}, ("data.val_share=0",))],
        "detect-small",
    ),
}


@pytest.fixture
def prepare(tmp_path):
    def call(files, recipe="classify-small", *overrides):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        task = load_task(recipe, [*SETTINGS, *overrides])
        return prepared(task, write_files(tmp_path / "data", files), tmp_path / "ws")

    return call


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_remedy_gives_the_right_samples(prepare, case):
    with pytest.raises(InputError, match=case.words) as raised:
        prepare(case.files, case.recipe, *case.overrides)
    offers = [remedy for remedy in case.remedies if isinstance(remedy, Offer)]
    for offer, (override,) in zip(offers, offered(raised.value), strict=True):
        assert override.startswith(offer.words)
        summary = prepare(case.files, case.recipe, *case.overrides, override.replace(*offer.filled))[1]
        assert summary["class_counts"] == offer.classes
    for change in case.remedies[len(offers) :]:
        assert change.words in str(raised.value)
        summary = prepare(change.files, case.recipe, *case.overrides, *change.overrides)[1]
        assert summary["class_counts"] == change.classes


def test_a_val_that_was_carved_from_a_class_of_its_own_can_be_done_without(prepare):
    def carved_for_val(files):
        rows = manifest(prepare(files, "classify-small", "data.val_share=0.3")[0])
        return {row["path"] for row in rows if row["split"] == "val"}

    files = two_classes("train") | two_classes("test", 20, 2)
    in_val = carved_for_val(files)
    files = {f"train/stray/{at}.png" if path in in_val else path: one for at, (path, one) in enumerate(files.items())}
    with pytest.raises(InputError, match=r"val split's classes \('stray'\).* carved from too few") as raised:
        carved_for_val(files)
    ((override,),) = offered(raised.value)
    assert prepare(files, "classify-small", override)[1]["splits"] == {"train": 20, "val": 0, "test": 4}


def test_a_class_that_only_holds_copies_is_noted_where_other_samples_are_left(prepare):
    files = two_classes(count=20) | two_classes(count=3, names=("favourites", "favourites"))
    (note,) = prepare(files)[1]["notes"]
    assert "No sample is left of 'favourites'" in note
    dataset, summary = prepare(files, "classify-small", *offered(note)[0])
    assert Counter(row["path"].split("/")[0] for row in manifest(dataset)) == {"cat": 20, "dog": 20}
    assert not summary["conflicts"]
