"""Tables that are parts of one whole, and each remedy that a table's reader offers."""

import json

import pytest

from helpers import write_files
from kfvision.errors import InputError
from remedies import offered, read_data

PETS = ("cat", "dog")
FLAT = dict.fromkeys((f"images/p{number}.jpg" for number in range(8)), "")
FOLDERS = dict.fromkeys((f"{PETS[number % 2]}/p{number}.jpg" for number in range(8)), "")
UNSPLIT = dict.fromkeys(range(8))
SPLIT = dict.fromkeys(range(6), "train") | {6: "test", 7: "test"}


def rows(line, numbers=range(8), head=""):
    """`{n}` is a file's number, `{c}` its class, `{i}` that class's number, `{o}` the other, and `{s}` its split."""
    lines = (line.format(n=n, c=PETS[n % 2], i=n % 2, o=PETS[1 - n % 2], s=SPLIT[n], t=int(n < 6)) for n in numbers)
    return "\n".join([head, *lines]).lstrip("\n")


def table(numbers=range(8)):
    return rows("p{n}.jpg,{c}", numbers, "file,label")


def read(tmp_path, files, *keys, data=""):
    write_files(tmp_path / "data", {key: text.encode() for key, text in files.items()})
    return read_data(tmp_path / "data" / data, "classify", *keys)


def sides(found):
    """The splits by number, once each class has been checked."""
    numbers = [int(file.entry.key[-5]) for file in found.files]
    assert [file.label for file in found.files] == [PETS[number % 2] for number in numbers]
    assert len(set(numbers)) == len(numbers) and not found.missing
    return {number: file.given_split for number, file in zip(numbers, found.files, strict=True)}


TRAIN, TEST, EVEN, ODD = range(6), (6, 7), range(0, 8, 2), range(1, 8, 2)
NAMES = {"train.txt": rows("p{n}", TRAIN), "test.txt": rows("p{n}", TEST)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (FLAT | {"monday.csv": table(range(5)), "tuesday.csv": table(range(3, 8))}, UNSPLIT),
        (FLAT | {"labels_a.csv": table(TRAIN), "labels_b.tsv": rows("{c}\tp{n}", TEST, "class\timage")}, UNSPLIT),
        (FLAT | {"cat.txt": rows("p{n}.jpg", EVEN), "dog.txt": rows("p{n}.jpg", ODD)}, UNSPLIT),
        (FLAT | {"all.csv": table(), "train.csv": table(TRAIN), "test.csv": table(TEST)}, SPLIT),
        (FLAT | {"train_1.csv": table(range(3)), "train_2.csv": table(range(3, 6)), "test.csv": table(TEST)}, SPLIT),
        (FLAT | {"labels.csv": table()} | NAMES, SPLIT),
        (FLAT | {"labels.csv": table(), "splits.csv": rows("p{n}.jpg,{s}", head="file,split")}, SPLIT),
        (FLAT | {"labels.csv": rows("p{n},{c},{t}", head="id,label,is_train")}, SPLIT),
        (FLAT | {"labels.json": json.dumps({f"p{n}.jpg": PETS[n % 2] for n in range(8)})}, UNSPLIT),
        (FLAT | {"labels.json": json.dumps([{"file": f"p{n}.jpg", "label": PETS[n % 2]} for n in range(8)])}, UNSPLIT),
        (FLAT | {"export.csv": rows("/data/upload/7/p{n}.jpg,{c}", head="image,choice")}, UNSPLIT),
        (FLAT | {"export.csv": rows("https://cdn.example/shop/p{n}.jpg?w=9,{c}", head="url,label")}, UNSPLIT),
        (
            FLAT | {"data.txt": rows("p{n}.jpg {c}"), "a_log.txt": rows("p{n}.jpg ok"), "b.txt": rows("p{n}.jpg x{n}")},
            UNSPLIT,
        ),
        (FOLDERS | {"to_label.txt": rows("p{n}.jpg", TEST), "hard.csv": table(range(3))}, UNSPLIT),
        (
            FOLDERS | {"metadata.json": json.dumps({f"p{n}.jpg": {"label": n % 2, "set": SPLIT[n]} for n in SPLIT})},
            SPLIT,
        ),
        (FOLDERS | NAMES, SPLIT),
        (FOLDERS | {"meta.csv": rows("p{n}.jpg,ann,{s}", head="file,photographer,split")}, SPLIT),
        (FOLDERS | {"test_list.csv": rows("p{n}.jpg", TEST, "filename")}, UNSPLIT | {6: "test", 7: "test"}),
        (FOLDERS | {"out.csv": rows("p{n}.jpg,{o},0.9", head="file,label,score")}, UNSPLIT),
        (
            FLAT
            | {"a/labels.txt": rows("p{n}.jpg {i}", range(4)), "a/classes.txt": "cat\ndog"}
            | {"b/labels.txt": "p4.jpg 1\np5.jpg 0\np6.jpg 1\np7.jpg 0", "b/classes.txt": "dog\ncat"},
            UNSPLIT,
        ),
        (
            FLAT
            | {"images.txt": rows("1{n} p{n}.jpg"), "image_class_labels.txt": rows("1{n} {i}", range(7, -1, -1))}
            | {"classes.txt": "0 cat\n1 dog", "train_test_split.txt": rows("1{n} {t}")},
            SPLIT,
        ),
    ],
)
def test_parts_of_one_whole_are_joined(tmp_path, files, expected):
    assert sides(read(tmp_path, files)) == expected


def test_the_lists_of_the_splits_declare_the_data_and_a_further_table_adds_to_it(tmp_path):
    parts = {"train.csv": table(range(4)), "test.csv": table(TEST)}
    found = read(tmp_path / "a", FLAT | parts | {"all.csv": table()})
    assert sides(found).keys() == {0, 1, 2, 3, 6, 7} and found.notes[0].endswith("lack: 2, such as images/p4.jpg.")
    assert sides(read(tmp_path / "b", FLAT | parts | {"more.csv": table((4, 5))})) == SPLIT | {4: None, 5: None}


def test_numbers_beside_names_are_no_disagreement(tmp_path):
    numbered = {"train.csv": rows("p{n}.jpg,{i}", TRAIN, "file,label"), "test.csv": rows("p6.jpg,0", [0], "file,label")}
    found = read(tmp_path, FLAT | numbered | {"labels.csv": table()})
    assert sorted(file.label for file in found.files) == list("0000111")


FOLDS = {"train1.csv": table(TRAIN), "test1.csv": table(TEST), "train2.csv": table(range(2, 8))}
FOLDS |= {"test2.csv": table(range(2))}
NUMBERED = dict.fromkeys((f"images/{number}.jpg" for number in range(8)), "")


@pytest.mark.parametrize(
    ("files", "words", "expected"),
    [
        (FLAT | {"labels.csv": table(), "labels_v1.csv": table().replace("3.jpg,dog", "3.jpg,cat")}, "p3.jpg", UNSPLIT),
        (FLAT | FOLDS, "in 2 ways", SPLIT),
        (FLAT | {"shop.csv": rows("p{n}.jpg,{c},9.{n}", head="photo,kind,price")}, "Several columns", UNSPLIT),
        (FLAT | {"labels.csv": rows("p{n},{c},fold{n}", head="id,label,split")}, "has the split", UNSPLIT),
        (FLAT | {"labels.csv": rows("p{n},{c}", head="id,group")}, "groups, but no classes", UNSPLIT),
        (
            NUMBERED | {"labels.csv": "id,code,label" + "".join(f"\n{n},{7 - n},{PETS[n % 2]}" for n in range(8))},
            "both",
            UNSPLIT,
        ),
        (
            FLAT | {"a.csv": rows("p{n},{c}", head="id,pet"), "b.csv": rows("p{n},{t}", head="id,sharp")},
            "b.csv",
            UNSPLIT,
        ),
        (
            {f"batch{n % 3}/p{n}.jpg": "" for n in range(8)}
            | {f"new/{n}.jpg": "" for n in range(9)}
            | {"a.csv": table()},
            "only 8 of the 17",
            UNSPLIT,
        ),
        (FOLDERS | {"labels.csv": ""}, "has no rows", UNSPLIT),
        (FOLDERS | {"train.csv": rows("x{n}.jpg,{c}")}, "name none", UNSPLIT),
    ],
)
def test_an_offered_key_leads_to_the_right_labels(tmp_path, files, words, expected):
    with pytest.raises(InputError, match=words) as asked:
        read(tmp_path, files)
    choices = offered(asked.value)
    keys = next((one for one in choices if "labels_v1" in one[0]), choices[0])
    assert sides(read(tmp_path, {}, *keys)) == expected
    assert all(read(tmp_path, {}, *other).files for other in choices if "path_column" not in other[0])


@pytest.mark.parametrize(
    ("files", "key"),
    [
        (FOLDERS, "data.label_column=kind"),
        (FOLDERS, "data.format=cub"),
        (FLAT | {"labels.csv": table()}, "data.path_column=label"),
    ],
)
def test_a_key_that_does_not_fit_is_overruled_by_the_offered_one(tmp_path, files, key):
    with pytest.raises(InputError, match=key.partition("=")[0]) as asked:
        read(tmp_path, files, key)
    assert sides(read(tmp_path, {}, key, *offered(asked.value)[0])) == UNSPLIT


def test_each_exclusion_keeps_the_earlier_ones(tmp_path):
    files, keys = FLAT | {"labels.csv": table()}, []
    files |= {f"labels_{name}.csv": table().replace("dog", name) for name in ("fox", "wolf")}
    for _ in range(2):
        with pytest.raises(InputError, match="disagree on 4") as asked:
            read(tmp_path, files, *keys)
        keys += offered(asked.value)[1]
    assert sides(read(tmp_path, {}, *keys)) == UNSPLIT


def test_the_keys_name_each_column_and_the_delimiter(tmp_path):
    text = rows("p0.jpg:p{n}.jpg:{c}:{s}:shop {n}:x:val", head="thumb:Photo:Art:Teil:Laden:group:split")
    keys = ["delimiter=:", "path_column=photo", "label_column=3", "split_column=Teil", "group_column=Laden"]
    found = read(tmp_path, FLAT | {"a.csv": text}, *(f"data.{key}" for key in keys))
    assert sides(found) == SPLIT and [file.group for file in found.files] == [f"shop {n}" for n in range(8)]
    assert "file: Photo, class: Art, split: Teil, group: Laden" in found.layout
    with pytest.raises(InputError, match=r"data\.group_column is 'shop', .* has the columns thumb, Photo"):
        read(tmp_path, {}, *(f"data.{key}" for key in keys), "data.group_column=shop")


def test_the_format_chooses_between_a_table_and_the_folders(tmp_path):
    files = FOLDERS | {"labels.csv": rows("p{n}.jpg,{o}", head="file,label"), "who.csv": rows("p{n}.jpg,{c}")}
    assert read(tmp_path, files).files[0].label == "dog"
    assert sides(read(tmp_path, {}, "data.format=folders")) == sides(read(tmp_path, {}, data="who.csv")) == UNSPLIT
    with pytest.raises(InputError, match=r"must be one of: auto, .*table, .*folders"):
        read(tmp_path, {}, "data.format=csv2")


SITES = dict.fromkeys((f"{('north', 'south')[number // 4]}/p{number}.jpg" for number in range(8)), "")


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        (SITES | {"ground_truth/labels.csv": table()}, []),
        ({f"old-masks/{key}": text for key, text in (SITES | {"labels.csv": table()}).items()}, []),
        (SITES | {"license_plates.csv": table()}, []),
        (SITES | {"credit_card_labels.csv": table()}, []),
        (SITES | {"data.csv": rows("p{n}.jpg,{c},none,no", head="file,label,problem,predator")}, []),
        (SITES | {"data.csv": rows("p{n}.jpg,{c},high", head="file,pet,confidence")}, ["data.label_column=pet"]),
    ],
)
def test_a_table_of_labels_is_not_taken_for_something_else(tmp_path, files, keys):
    assert sides(read(tmp_path, files, *keys)) == UNSPLIT


def test_a_table_with_scores_and_classes_of_its_own_is_a_question(tmp_path):
    with pytest.raises(InputError, match="other classes") as asked:
        read(tmp_path, SITES | {"data.csv": rows("p{n}.jpg,{c},high", head="file,label,confidence")})
    by_table, by_folders = (read(tmp_path, {}, *keys) for keys in offered(asked.value))
    assert sides(by_table) == UNSPLIT and {file.label for file in by_folders.files} == {"north", "south"}


def test_a_table_of_results_is_named_and_can_be_given(tmp_path):
    with pytest.raises(InputError, match=r"inspection_results\.csv .* give it as the data"):
        read(tmp_path, FLAT | {"inspection_results.csv": table()})
    assert sides(read(tmp_path, {}, data="inspection_results.csv")) == UNSPLIT


def test_a_table_of_photographers_does_not_settle_a_question_about_folders(tmp_path):
    files = {f"{('graz', 'linz')[n // 4]}/{PETS[n % 2]}/p{n}.jpg": "" for n in range(8)}
    with pytest.raises(InputError, match="the same folders") as asked:
        read(tmp_path, files | {"who.csv": rows("p{n}.jpg,user{t}", head="file,photographer")})
    _, by_subfolders, by_table = (read(tmp_path, {}, *keys) for keys in offered(asked.value))
    assert sides(by_subfolders) == UNSPLIT and {file.label for file in by_table.files} == {"user0", "user1"}


def test_the_first_rows_of_a_sorted_table_do_not_decide(tmp_path):
    right = {f"part_{n % 2}/p{n}.jpg": ("train", None) if n < 310 else ("car", "test") for n in range(320)}
    lines = (f"{path},{label},{split or ''}" for path, (label, split) in right.items())
    with pytest.raises(InputError, match="parts of one download") as asked:
        read(tmp_path, dict.fromkeys(right, "") | {"data.csv": "\n".join(["file,vehicle,set", *lines])})
    found = read(tmp_path, {}, *offered(asked.value)[0])
    assert {file.entry.key: (file.label, file.given_split) for file in found.files} == right


def test_a_table_beside_one_folder_of_folders_is_a_question_unless_it_agrees_or_gives_splits(tmp_path):
    pets = {"data.csv": rows("p{n}.jpg,{c}", head="file,species")}
    with pytest.raises(InputError, match="sorts the files otherwise") as asked:
        read(tmp_path, {f"images/{key}": "" for key in SITES} | pets)
    by_table, by_folders = (read(tmp_path, {}, *keys) for keys in offered(asked.value))
    assert sides(by_table) == UNSPLIT and {file.label for file in by_folders.files} == {"north", "south"}
    splits = {"parts.csv": rows("p{n}.jpg,{s}", head="file,split")}
    assert sides(read(tmp_path / "b", {f"images/{key}": "" for key in FOLDERS} | pets | splits)) == SPLIT
