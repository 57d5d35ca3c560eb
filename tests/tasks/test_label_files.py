import json
import os
import tempfile

import pytest

from helpers import manifest, prepared, tiny_task, write_files
from kfvision.data.source.files import list_source
from kfvision.errors import InputError
from kfvision.storage import open_store

IMAGES = dict.fromkeys(["images/001.jpg", "images/b, c.JPG", "images/été 3.png"], b"")
EXPECTED = {"images/001.jpg": "cat", "images/b, c.JPG": "dog", "images/été 3.png": "café au lait"}
CLEAN = 'path,label\nimages/001.jpg,cat\n"images/b, c.JPG",dog\nimages/été 3.png,café au lait\n'


@pytest.fixture
def find(tmp_path):
    def find(files, *overrides, data=""):
        folder = tmp_path / tempfile.mkdtemp(dir=tmp_path)
        write_files(folder, {key: text.encode() if isinstance(text, str) else text for key, text in files.items()})
        return tiny_task(*overrides).find_files(list_source(str(folder / data), open_store(str(tmp_path)).child))

    return find


def labels(found):
    return {file.entry.key: file.label for file in found.files}


@pytest.mark.parametrize("data", ["", "labels.csv"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.partition("\n")[2],
        CLEAN.replace("images/", ""),
        CLEAN.replace("images/", "C:\\Users\\me\\images\\"),
        CLEAN.replace("images/", "./images/").replace(".JPG", ".jpg"),
        "Pets of 2024,\n,\n" + CLEAN.replace("\n", ",,\n") + ",,\n\n",
        CLEAN + CLEAN,
        CLEAN.replace("é 3", "é\xa03"),
        "sep=;\nClass ; File Name\n cat\xa0;001\ndog;b, c\ncafé au lait;été 3\n",
        "Bild\tArt\n1\tcat\nb, c\tdog\nété 3\tcafé au lait\n",
        ',id,label_id,label\n0,="001",0,cat\n1,"b, c",1,dog\n2,été 3,2,café au lait\n',
        'filename, cat, dog, café au lait\n001.jpg, 1, 0, 0\n"b, c.JPG", 0, 1, 0\nété 3.png, 0, 0, 1\n',
        'filename,cat,dog,café au lait,remark\n001.jpg,1,,,blurred\n"b, c.JPG",,1,,\nété 3.png,,,1,new\n',
        "# made by hand\nimages/001.jpg cat\nimages/b, c.JPG  dog\nimages/été 3.png café au lait\n",
        "".join(json.dumps({"image": key, "label": [label], "by": {}}) + "\n" for key, label in EXPECTED.items()),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(find, content, data):
    found = find(IMAGES | {"labels.csv": content}, data=data)
    assert labels(found) == EXPECTED and len(found.files) == 3 and not found.missing and "labels.csv" in found.layout


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CLEAN + "images/001.jpg,tench, Tinca\n", "line 5, has 3 cells, not 2"),
        (CLEAN.replace(",dog", ',"dog'), "line 3, opens a quote"),
        (CLEAN.replace("café au lait", "猫咪").replace("été", "x").encode("gbk"), "line 4, is not UTF-8"),
        (CLEAN.replace("cat", "кот").replace("é", "e").encode("cp1251"), "line 2, is not UTF-8"),
        ("path,kind,owner\n001,cat,ann\n", "data.label_column"),
        ("path,label,class\n001,cat,pet\nété 3,dog,pet\n", "data.label_column"),
        ("path,label,split\n001,cat,fold1\n", "line 2, has the split 'fold1'"),
        ('{"path": "001", "label": ["a", "b"]}', "line 1, has several labels"),
        ('{"path": "001", "label": "a"}\n{"path": ', "line 2, is no whole JSON"),
        ('// by hand\n{"path": "001", "label": "a"}', "line 1, is no whole JSON"),
        ("path,label\nother.jpg,cat\n", "name none of the 3 images"),
        ("images/001.jpg 0 2\nimages/été 3.png 1 2\n", "data.label_column"),
        ("file,group\n001,a\n", "data.label_column=group"),
        ("file,a,b\n001,1,0\nété 3,0,1\n001,l,0\n", "line 4, has 'l' under 'a'. Write 0 or 1"),
        ("path\n001\n", "no classes"),
        ("", "name none"),
    ],
)
def test_what_cannot_be_told_is_refused_with_its_line(find, content, expected):
    with pytest.raises(InputError, match=expected):
        find(IMAGES | {"labels.csv": content}, data="labels.csv")


def test_a_column_can_be_named_and_rows_without_a_label_are_reported(find):
    found = find(IMAGES | {"a.csv": "path,kind,age\n001,cat,1.0\nété 3,dog,\n"}, "data.label_column=Age")
    assert labels(found) == {"images/001.jpg": "1"} and "such as line 3" in found.notes[0]


def test_a_name_is_never_matched_to_another_file(find):
    files = dict.fromkeys(["cat/1.jpg", "dog/1.jpg", "dog/2.jpg", "x/3.jpg", "y/3.jpg", "x/4.png"], b"")
    found = find(files | {"labels.csv": "file,label\n1.jpg,dog\ncat/2.jpg,cat\n/old/cat/2.jpg,cat\n3,cat\n4.jpg,cat\n"})
    assert labels(found) == {"dog/1.jpg": "dog"}
    assert (
        found.missing.keys() == {"cat/2.jpg", "/old/cat/2.jpg", "3", "4.jpg"} and "both x/3.jpg" in found.missing["3"]
    )


def test_kaggles_layout_with_an_unlabelled_test(find):
    files = dict.fromkeys(["train/1.jpg", "train/2.jpg", "test/1.jpg", "test/3.jpg"], b"")
    files |= {
        "train.csv": "id,label\n1,2\n2,1\n3,1\n",
        "test.csv": "id\n1\n3\n",
        "sample_submission.csv": "id,label\n1,0",
    }
    found = find(files)
    assert labels(found) == {"train/1.jpg": "2", "train/2.jpg": "1"} and list(found.missing) == ["3"]
    assert "no label: 2, such as test/1.jpg" in found.notes[-1]


def test_imagenets_lists_give_splits_and_classes_txt_gives_names(find):
    files = dict.fromkeys(["train/n1/a.JPEG", "train/n2/b.JPEG", "val/c.JPEG"], b"")
    files |= {
        "meta/train.txt": "n1/a.JPEG 0\nn2/b 1\n",
        "meta/val.txt": "c.JPEG 1\n",
        "meta/trainval.txt": "c.JPEG 1\n",
    }
    assert [file[1:3] for file in find(files).files] == [("0", "train"), ("1", "train"), ("1", "val")]
    for names in ("é\nb c\n", "# classes\ne\u0301\nb\xa0c", "1 b c\n0 é", "0,é\n1,b c\n2,unused"):
        assert [file.label for file in find(files | {"meta/classes.txt": names}).files] == ["é", "b c", "b c"]
    doubtful = find(files | {"meta/classes.txt": "name\ntench\ngoldfish"})
    assert doubtful.files[0].label == "0" and "stay numbers" in doubtful.notes[0]


def test_class_folders_come_before_a_table_that_does_not_say_it_has_labels(find):
    files = dict.fromkeys(["cat/1.jpg", "dog/2.jpg"], b"")
    found = find(files | {"who.csv": "file,photographer\n1.jpg,ann\n2.jpg,bo\n", "LICENSE.txt": "cat/1.jpg CC-BY"})
    assert set(labels(found).values()) == {"cat", "dog"} and found.notes[0].startswith("who.csv names files too")
    with pytest.raises(InputError, match=r"labels\.csv and labels_old\.csv disagree on 1 .* 'a' and the second 'b'"):
        find(files | {"labels.csv": "file,label\n1.jpg,a\n", "labels_old.csv": "file,label\n1.jpg,b\n"})


@pytest.mark.parametrize("test", ["test/9.jpg", "test/unknown/9.jpg", "Testing/test/9.jpg"])
def test_an_unlabelled_test_folder_is_ignored_and_reported(find, test):
    found = find(dict.fromkeys(["train/cat/1.jpg", "train/dog/2.jpg", test], b""))
    assert len(found.files) == 2 and test in found.notes[0]


def test_a_table_gives_the_dataset_of_the_folders_and_keeps_groups_and_splits(shapes, tmp_path):
    task, data = tiny_task(), tmp_path / "data"
    paths = sorted(shapes.glob("*/*"))
    write_files(data, {f"{number}.png": path.read_bytes() for number, path in enumerate(paths)})

    def with_column(name, value):
        rows = "".join(f"{number},{path.parent.name},{value(number)}\n" for number, path in enumerate(paths))
        (data / "labels.csv").write_text(f"id,label,{name}\n{rows}gone,red,\n")
        dataset, summary = prepared(task, data / "labels.csv", tmp_path / "ws")
        return summary, {int(row["path"][:-4]): row["split"] for row in manifest(dataset)}

    summary, _ = with_column("remark", str)
    assert summary["id"] == prepared(task, shapes, tmp_path / "other")[0].id
    assert summary["quarantined"] == [
        {"path": "gone", "reason": "labels.csv lists it in line 122, but there is no such image"}
    ]
    summary, splits = with_column("group", lambda number: f"patient {number % 20}")
    assert len({(number % 20, split) for number, split in splits.items()}) == 20 and summary["processed"] == 0
    _, splits = with_column("Split", lambda number: ["Training", "valid", "TEST"][number % 3])
    assert all(split == ["train", "val", "test"][number % 3] for number, split in splits.items())


NUMBERED = dict.fromkeys([f"images/{number}.png" for number in range(8)], b"")
FOLDERS = dict.fromkeys([f"{('cat', 'dog')[number % 2]}/{number}.png" for number in range(8)], b"")


def rows(line, numbers=range(8)):
    """`{n}` is a file's number, `{at}` its row's, and `{c}` its class."""
    return "".join("\n" + line.format(n=n, at=at, c=("cat", "dog")[n % 2]) for at, n in enumerate(reversed(numbers)))


def sides(found):
    """The splits by number, once each class has been checked."""
    numbers = [int(file.entry.key.rpartition("/")[2][:-4]) for file in found.files]
    assert [file.label for file in found.files] == [("cat", "dog")[number % 2] for number in numbers]
    return {number: file.given_split for number, file in zip(numbers, found.files, strict=True)}


@pytest.mark.parametrize("heading", [",id_code,label", "Unnamed: 0,id,label", "id,image_id,label"])
def test_a_row_number_is_not_taken_for_a_files_name(find, heading):
    assert len(sides(find(NUMBERED | {"labels.csv": heading + rows("{at},{n},{c}")}))) == 8
    with pytest.raises(InputError, match="columns 1 and 2 could both"):
        find(NUMBERED | {"labels.csv": "id,code,label" + rows("{at},{n},{c}")})


def test_a_table_keeps_the_splits_of_its_images_folders(find):
    files = {f"{'test' if number < 2 else 'train'}/{number}.png": b"" for number in range(8)}
    found = find(files | {"labels.csv": "file,label" + rows("{n}.png,{c}")})
    assert sides(found) == {number: "test" if number < 2 else "train" for number in range(8)}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"predictions.csv": "path,label" + rows("{n}.png,cat")}, None),
        ({"class_dict.csv": "class_index,class\n0,dog\n1,cat"}, None),
        ({"labels.txt": "0 dog\n1 cat"}, None),
        ({"log.jsonl": '{"step": 1}\n{"st'}, None),
        ({"labels.xlsx": "PK"}, "labels.xlsx is not read"),
        ({"labels.csv": "id,name\ncat,Katze\ndog,Hund"}, "labels.csv name no image"),
        ({"labels.txt": "cat dog"}, None),
        ({"labelling guide.txt": "Name them like 2024-1.jpg."}, "guide.txt name no image"),
        ({"cat/0_labels.txt": "", "test.csv": "file,label\nother.png,cat"}, None),
    ],
)
def test_class_folders_stand_beside_other_tables(find, table, expected):
    found = find(FOLDERS | table)
    assert len(sides(found)) == 8 and (not expected or expected in found.notes[0])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.csv", "", "has no rows"),
        ("labels.txt", "\ufeff\r\n", "has no rows"),
        ("meta/Annotations.tsv", "image\tspecies\n", "has no rows"),
        ("trainLabels.jsonl", "[]", "has no rows"),
        ("train.csv", bytes(400), "holds zero bytes"),
        ("train.txt", "a.png cat\nb.png dog", "name none of the 8 images"),
        ("export.csv", "file,class" + rows("{n}.jpg,{c}"), "name none of the 8 images"),
    ],
)
@pytest.mark.parametrize("test", [{}, {"test.csv": "file,label" + rows("{n}.png,{c}", [6, 7])}])
def test_folders_do_not_stand_in_for_a_table_that_labels_nothing(find, name, content, cause, test):
    batches = {f"batch{number // 4}/{number}.png": b"" for number in range(8)} | test
    with pytest.raises(InputError, match=f"{name}.* {cause}.* -o .data.exclude"):
        find(batches | {name: content})
    assert len(sides(find(FOLDERS | test))) == 8
    assert len(sides(find(batches | {name: "file,label" + rows("{n}.png,{c}", range(6 if test else 8))}))) == 8


def test_a_label_file_comes_before_folders_that_are_no_classes(find):
    batches = {f"batch{number // 4}/{number}.png": b"" for number in range(8)}
    assert len(sides(find(batches | {"labels.csv": "id,breed" + rows("{n},{c}")}))) == 8
    assert (
        "overrules the class folder of 1"
        in find(FOLDERS | {"labels.csv": "file,label" + rows("{n},{c}").replace("7,dog", "7,cat")}).notes[0]
    )
    with pytest.raises(InputError, match=r"data\.label_column is set, but no table"):
        find(batches, "data.label_column=breed")


@pytest.mark.parametrize("test", ["id,camera" + rows("{n},x{n}", [6, 7]), "id,species" + rows("{n},0", [6, 7])])
def test_a_contests_test_file_has_no_labels(find, test):
    files = NUMBERED | {"train.csv": "id,species,age" + rows("{n},{c},99", range(6)), "test.csv": test}
    assert sides(find(files, "data.label_column=species")) == dict.fromkeys(range(6), "train")


def test_lists_and_folders_together_lose_no_split(find):
    test = {"test.csv": "file,label" + rows("{n}.png,{c}", [6, 7])}
    assert sides(find(FOLDERS | test)) == dict.fromkeys(range(6)) | {6: "test", 7: "test"}
    lists = {"trainval.txt": rows("{n}.png {c}", range(6)), "test.txt": rows("{n}.png {c}", [6, 7])}
    assert sides(find(NUMBERED | lists)) == dict.fromkeys(range(6)) | {6: "test", 7: "test"}


def test_columns_of_splits_and_groups(find):
    table = "file,label,is_valid,group\n0,cat,True,7.0\n1,dog,False,NaN"
    assert [file[2:] for file in find(NUMBERED | {"labels.csv": table}).files] == [("val", "7"), ("train", None)]
    table = "file,group,phase,dataset\n0,cat,train,coco_val2017\n1,dog,,flickr\n2,cat,PublicTest,flickr"
    found = find(NUMBERED | {"labels.csv": table}, "data.label_column=group")
    assert sides(found) == {0: "train", 1: None, 2: "test"} and not any(file.group for file in found.files)


def test_no_row_is_lost_silently(find):
    assert labels(find(NUMBERED | {"labels.csv": "label,file\n#1,0.png\nb,1.png"}))["images/0.png"] == "#1"
    assert list(find(NUMBERED | {"labels.csv": "gone,cat" + rows("{n},{c}")}).missing) == ["gone"]


def test_a_split_folder_never_becomes_a_class(find):
    for name in ("test_images", "test1", "val"):
        assert len(sides(find(FOLDERS | {f"{name}/9.png": b"", "cat/Thumbs.db": b""}))) == 8


def test_a_label_or_a_class_list_that_changes_under_its_old_size_and_time_gives_a_new_dataset(shapes, tmp_path):
    paths = sorted(shapes.glob("*/*"))
    data = write_files(tmp_path / "data", {f"{number}.png": path.read_bytes() for number, path in enumerate(paths)})
    table = "".join(f"{number}.png {number // 40}\n" for number in range(120))
    write_files(data, {"list.txt": table.encode(), "classes.txt": b"a\nb\nc"})
    ids = {prepared(tiny_task(), data, tmp_path / "ws")[0].id}
    for name, content in (("list.txt", table.replace("0.png 0", "0.png 1", 1)), ("classes.txt", "a\nb\nd")):
        info = (data / name).stat()
        (data / name).write_text(content)
        os.utime(data / name, ns=(info.st_atime_ns, info.st_mtime_ns))
        ids.add((summary := prepared(tiny_task(), data, tmp_path / "ws")[1])["id"])
    assert len(ids) == 3 and (summary["class_counts"], summary["processed"]) == ({"a": 39, "b": 41, "d": 40}, 0)


@pytest.mark.parametrize("data", ["", "labels.csv"])
@pytest.mark.parametrize("mask", ["0" * 200_000 + "x", '"' + "1 2," * 80_000 + '"'], ids=["plain", "quoted"])
def test_a_very_long_cell_is_read(find, mask, data):
    table = f"file,label,mask\n7.png,dog,{mask}" + rows("{n}.png,{c},", range(7))
    assert len(sides(find(NUMBERED | {"labels.csv": table}, data=data))) == 8


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("7.png," + "x" * 200_000, "line 9, has a class of 200,000 characters"),
        ('7.png,"dog' + "\n1.png,dog" * 20_000, "line 9, opens a quote"),
    ],
    ids=["class", "quote"],
)
def test_a_long_cell_is_told_from_an_open_quote(find, line, expected):
    with pytest.raises(InputError, match=expected):
        find(NUMBERED | {"labels.csv": "file,label" + rows("{n}.png,{c}", range(7)) + f"\n{line}"})


@pytest.mark.parametrize("name", ["labels.jsonl", "export.jsonl"])
@pytest.mark.parametrize(("key", "depth"), [("label", 600), ("extra", 900), ("label", 100_000)])
def test_a_deep_json_value_is_refused_with_its_line(find, name, key, depth):
    lines = f'{{"file": "0.png", "label": "cat"}}\n{{"file": "1.png", "{key}": {"[" * depth}{"]" * depth}}}'
    with pytest.raises(InputError, match=rf"{name}, line 2, nests more than 32 levels"):
        find(FOLDERS | {name: lines})


def test_json_lines_that_each_have_other_keys_are_refused(find):
    lines = "".join(f'{{"file": "0.png", "label": "cat", "k{number}": 1}}\n' for number in range(3300))
    with pytest.raises(InputError, match="3,302 different keys"):
        find(NUMBERED | {"labels.jsonl": lines})


def test_a_table_with_one_file_for_each_class_is_no_class_list(find):
    files = dict.fromkeys(["x/a.jpg", "y/b.jpg", "y/c.jpg"], b"")
    found = find(files | {"labels.csv": "file,label\na.jpg,cat\nb.jpg,dog"})
    assert labels(found) == {"x/a.jpg": "cat", "y/b.jpg": "dog"}


@pytest.mark.parametrize(
    ("cell", "keys", "is_noted"),
    [
        ("cat;dog", [], True),
        ("dog | cat", [], True),
        ("cat, dog", [], True),
        ("cat dog", [], True),
        ("hot dog", [], False),
        ("cat;dog", ["data.drop_classes=[cat;dog]"], False),
    ],
)
def test_a_cell_that_joins_other_classes_stays_one_class_and_is_noted(find, cell, keys, is_noted):
    expected = {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": cell}
    table = "path,label\n" + "".join(f'{name},"{label}"\n' for name, label in expected.items())
    found = find(dict.fromkeys(expected, b"") | {"labels.csv": table}, *keys)
    assert labels(found) == expected
    assert any(f"'{cell}'" in note and "multilabel-small" in note for note in found.notes) == is_noted
