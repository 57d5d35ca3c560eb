"""The keys that say which files are data, where they lie, and which classes count."""

import json
import shutil

import pytest

from helpers import manifest, prepared, tiny_task, write_files
from kfvision.errors import InputError, option
from kfvision.storage import open_store
from kfvision.tasks import load_task
from remedies import offered, read_data
from synthetic_boxes import as_coco, as_voc, as_yolo, scene, write_scenes

CLASSES = {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": "001.Kitten", "d.jpg": "n/a?", "e.jpg": "7"}


def table(prefix=""):
    return ("file,label\n" + "".join(f"{prefix}{name},{label}\n" for name, label in CLASSES.items())).encode()


def labels(found):
    assert not found.missing
    return {file.entry.key.rpartition("/")[2]: file.label for file in found.files}


@pytest.fixture
def shop(tmp_path):
    return write_files(tmp_path / "shop", {f"photos/{name}": b"" for name in CLASSES} | {"labels.csv": table()})


def test_a_shops_table_is_used_as_it_is_and_nothing_is_decoded_again(shapes, tmp_path):
    paths, data = sorted(shapes.glob("*/*")), tmp_path / "shop"
    write_files(data, {f"photos/{number}.png": path.read_bytes() for number, path in enumerate(paths)})
    kinds = [("???" if number % 10 == 0 else path.parent.name) for number, path in enumerate(paths)]
    rows = "".join(f"{number // 2};../photos/{number}.png;{kind};9,99\n" for number, kind in enumerate(kinds))
    write_files(data, {"tables/products.csv": f"product;photo;kind;price\n{rows}".encode()})
    keys = ["data.label_column=kind"]
    assert prepared(tiny_task(*keys), data / "tables/products.csv", tmp_path / "ws")[1]["processed"] == 120

    keys += ["data.drop_classes=???", "data.merge_classes={blue: cold, green: cold}", "data.group_column=product"]
    dataset, summary = prepared(tiny_task(*keys), data / "tables/products.csv", tmp_path / "ws")
    assert (summary["class_counts"], summary["processed"]) == ({"cold": 72, "red": 36}, 0)
    sides = {(int(row["path"][:-4]) // 2, row["split"]) for row in manifest(dataset)}
    assert len(sides) == 60 and len({split for _, split in sides}) == 3
    assert tiny_task(*keys).recipe.result_keys() == tiny_task().recipe.result_keys()


def test_classes_are_dropped_by_their_old_or_new_names(shop):
    keys = ["data.merge_classes={001.Kitten: cat, 7: junk}", "data.drop_classes=junk", "data.drop_classes=['n/a?']"]
    found = read_data(shop, "classify", *keys)
    assert labels(found) == {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": "cat"}
    assert found.notes == ["Dropped classes: '7' (1), 'n/a?' (1).", "Merged classes: '001.Kitten' (1) into 'cat'."]
    assert labels(read_data(shop, "classify", *keys, "data.drop_classes=null"))["e.jpg"] == "junk"
    assert labels(read_data(shop, "classify", "data.merge_classes={cat: dog, dog: cat}"))["a.jpg"] == "dog"
    assert load_task("classify", {"data.drop_classes": [7]}).recipe.data.drop_classes == ("7",)


@pytest.mark.parametrize("save", [as_coco, as_voc, as_yolo])
def test_boxes_are_dropped_and_merged(tmp_path, save):
    keys = "data.drop_classes=red", "data.merge_classes.green=blue"
    found = read_data(write_scenes(tmp_path / "data", 12, save), "detect", *keys)
    assert {file.entry.key: [one["label"] for one in file.label["objects"]] for file in found.files} == {
        f"pictures/{seed}.png": ["blue" for name, *_ in scene(seed)[1] if name != "red"] for seed in range(12)
    }
    assert set(found.defined.get("category_ids", ["blue"])) <= {"blue"}


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("data.drop_classes=Dogs", "names 'Dogs', which is no class .* Did you mean 'dog'"),
        ("data.merge_classes={zebra: cat}", "data.merge_classes names 'zebra'.* are: 001.Kitten, 7, cat"),
        (f"data.drop_classes={json.dumps(list(CLASSES.values()))}", "drops every class"),
        ("data.exclude=*", "leaves no file"),
        ("data.root=pictures", "pictures holds no image"),
        ("data.delimiter=ab", "one character"),
    ],
)
def test_a_wrong_value_is_refused(shop, key, words):
    with pytest.raises(InputError, match=words):
        read_data(shop, "classify", key)


def test_a_list_without_brackets_is_written_out(shop):
    with pytest.raises(InputError, match="Write a list") as asked:
        read_data(shop, "classify", "data.drop_classes=cat,7")
    assert labels(read_data(shop, "classify", *offered(asked.value)[0])).keys() == {"b.jpg", "c.jpg", "d.jpg"}


def test_classes_that_are_spelt_differently_come_with_the_key_that_merges_them(tmp_path):
    names = "T-shirt's", "t-shirt's", "Ｔ-shirt's.", "T-shirt's", "hat"  # noqa: RUF001
    rows = "".join(f"{number}.jpg,{name}\n" for number, name in enumerate(names))
    data = write_files(tmp_path / "data", {f"{n}.jpg": b"" for n in range(5)} | {"labels.csv": rows.encode()})
    (keys,) = offered(read_data(data).notes[0])
    assert list(labels(read_data(data, "classify", *keys)).values()) == ["T-shirt's"] * 4 + ["hat"]


@pytest.mark.parametrize("value", ["a", "null", "[a]", "'x", 'say "a"', "a #b", " a", "$HOME", "é: x", "a\nb", "~"])
def test_an_offered_value_arrives_as_it_is(value):
    keys = [option("data.root", value), option("data.exclude", [value]), option("data.merge_classes", {value: value})]
    data = load_task("classify", [offered(key)[0][0] for key in keys]).recipe.data
    assert (data.root, data.exclude, data.merge_classes) == (value, (value,), {value: value})


@pytest.mark.parametrize(
    ("pattern", "gone"),
    [
        ("raw", {"raw/1.jpg", "cat/raw/2.jpg"}),
        ("/raw/", {"raw/1.jpg"}),
        ("raw/**", {"raw/1.jpg"}),
        ("**/raw/*", {"raw/1.jpg", "cat/raw/2.jpg"}),
        ("cat\\raw", {"cat/raw/2.jpg"}),
        ("./dog/3.png", {"dog/3.png"}),
        ("*.png", {"dog/3.png"}),
        ("a [1].jpg", {"dog/a [1].jpg"}),
        ("aw", set()),
    ],
)
def test_excluded_files_are_counted_and_their_rows_are_no_fault(tmp_path, pattern, gone):
    paths = {"raw/1.jpg", "cat/raw/2.jpg", "dog/3.png", "dog/a [1].jpg", "cat/5.jpg"}
    rows = "file,label\n" + "".join(f"{path},{path[:3]}\n" for path in paths)
    data = write_files(tmp_path / "data", dict.fromkeys(paths, b"") | {"labels.csv": rows.encode()})
    found = read_data(data, "classify", f"data.exclude={pattern}")
    assert {file.entry.key for file in found.files} == paths - gone and not found.missing
    assert (f"names: {len(gone)}" if gone else "matches no file") in found.notes[0]


def test_files_can_be_excluded_after_a_first_prepare(shapes, tmp_path):
    prepared(tiny_task(), shapes, tmp_path)
    summary = prepared(tiny_task("data.exclude=red"), shapes, tmp_path)[1]
    assert (summary["classes"], summary["processed"], summary["ignored"]) == (["blue", "green"], 0, 40)


@pytest.mark.parametrize("prefix", ["../photos/", "..\\photos\\", "photos/", "WHOLE/photos/"])
def test_a_table_beside_its_images_folder_leads_to_them(shop, prefix):
    write_files(shop, {"tables/a.csv": table(prefix.replace("WHOLE", str(shop))), "tables/logo.png": b""})
    assert labels(read_data(shop / "tables/a.csv")) == CLASSES


@pytest.mark.parametrize("data", ["tables", "tables/a.csv"])
@pytest.mark.parametrize("root", ["../photos", "WHOLE/photos", "../photos.zip"])
def test_the_root_says_where_the_images_lie(shop, data, root):
    write_files(shop, {"tables/a.csv": table()})
    shutil.make_archive(shop / "photos", "zip", shop, "photos")
    with pytest.raises(InputError, match=r"-o data\.root=FOLDER"):
        read_data(shop / data)
    assert labels(read_data(shop / data, "classify", f"data.root={root.replace('WHOLE', str(shop))}")) == CLASSES


def test_the_root_chooses_among_namesakes_also_in_an_archive(shop, monkeypatch):
    shutil.copytree(shop / "photos", shop / "scans")
    for data in (shop, shop / "labels.csv", shutil.make_archive(shop, "zip", shop)):
        found = read_data(data, "classify", "data.root=scans")
        assert labels(found) == CLASSES and all(file.entry.key.startswith("scans/") for file in found.files)
    monkeypatch.chdir(shop.parent)
    with pytest.raises(InputError, match="starts at the data's folder") as asked:
        read_data(shop, "classify", "data.root=shop/scans")
    assert labels(read_data(shop, "classify", *offered(asked.value)[0])) == CLASSES


def test_labels_on_a_disk_and_images_in_a_bucket(shapes, tmp_path, s3_root):
    paths, bucket = sorted(shapes.glob("*/*"))[::3], open_store(f"{s3_root}/photos")
    for number, path in enumerate(paths):
        bucket.write(f"{number}.png", path.read_bytes())
    rows = "".join(f"{bucket.uri}/{number}.png,{path.parent.name}\n" for number, path in enumerate(paths))
    write_files(tmp_path, {"labels.csv": rows.encode()})
    open_store(s3_root).write("tables/labels.csv", rows.encode())
    first = prepared(tiny_task(f"data.root={bucket.uri}"), tmp_path / "labels.csv", tmp_path / "ws")[1]
    second = prepared(tiny_task(), f"{s3_root}/tables/labels.csv", tmp_path / "ws")[1]
    assert first["class_counts"] == {"blue": 14, "green": 13, "red": 13}
    assert (second["id"], second["processed"]) == (first["id"], 0)
