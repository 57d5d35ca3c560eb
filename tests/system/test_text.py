"""Text is read in the encoding that is stated, or refused. None is guessed."""

import json
import os
import re
import shutil
from contextlib import nullcontext

import pytest

from helpers import prepared, tiny_task, train_here, write_files, write_shapes
from kfvision.api import evaluate
from kfvision.data.source.files import list_source
from kfvision.errors import InputError
from kfvision.steps.snapshot import snapshot
from kfvision.tasks import load_task
from kfvision.tasks.keypoints.boxes import Boxes
from synthetic_boxes import voc_file
from synthetic_rooms import as_json, as_text, plan

WORDS = {"cp1250": "kočka", "cp1254": "kuş", "cp1257": "šuo ąžė", "cp1252": "café", "mac_roman": "café"}
BOX = "0 .5 .5 .2 .2"
COCO = """{"images": [{"id": 1, "file_name": "a.jpg"}],
"categories": [{"id": 1, "name": "WORD", "keypoints": ["nose"]}],
"annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40], "keypoints": [5, 5, 2]}]}"""
VOC = voc_file((100, 50), [("WORD", 10, 5, 40, 30)]).decode().replace("\n", "", 1)
ROOM = plan(0)

# The recipe, a file with WORD in its second line, that file's text, and the other files.
# The folders of the images would pass for classes, and the sound files beside a refused one for a dataset.
PHOTOS = {"x/a.jpg": "", "y/b.jpg": ""}
FORMATS = {
    "csv": ("classify", "labels.csv", "file,label\na.jpg,WORD\nb.jpg,dog", PHOTOS),
    "csv of an old Mac": ("classify", "export.csv", "file;class\ra.jpg;WORD\rb.jpg;dog", PHOTOS),
    "tsv": ("classify", "train.tsv", "b\tdog\r\na\tWORD", PHOTOS),
    "jsonl": ("classify", "x.jsonl", '{"file": "b", "label": "dog"}\n{"file": "a", "label": "WORD"}', PHOTOS),
    "list": ("classify", "train.txt", "y/b.jpg dog\nx/a.jpg WORD", PHOTOS),
    "file names": ("classify", "x.csv", "id,label\nWORD,WORD", {"x/WORD.jpg": "", "y/WORD 2.jpg": ""}),
    "folder names": ("classify", "train.txt", "\nWORD/a\tWORD", {"WORD/a.jpg": "", "y/b.jpg": ""}),
    "val": ("classify", "val.csv", "file,label\na,WORD", PHOTOS | {"train.csv": "file,label\nb,dog"}),
    "class list": ("classify", "classes.txt", "dog\nWORD", PHOTOS | {"labels.csv": "file,label\na,1\nb,0"}),
    "coco": ("detect", "a.json", COCO, {"a.jpg": "", "a.txt": BOX}),
    "coco keypoints": ("keypoints", "a.json", COCO, {"a.jpg": ""}),
    "voc": ("detect", "a.xml", VOC, {"a.jpg": "", "b.jpg": "", "b.xml": VOC.replace("WORD", "dog")}),
    "voc said to be utf-8": ("detect", "a.xml", '<?xml version="1.0" encoding="UTF-8"?>' + VOC, {"a.jpg": ""}),
    "voc list": ("detect", "train.txt", "\nWORD", {"WORD.jpg": "", "WORD.xml": VOC.replace("WORD", "dog")}),
    "data.yaml": ("detect", "data.yaml", "nc: 1\nnames: [WORD]", {"a.jpg": "", "a.txt": BOX}),
    "yolo names": ("detect", "obj.names", "\nWORD", {"a.jpg": "", "a.txt": BOX}),
    "yolo notes": ("detect", "notes.json", '{"categories":\n[{"id": 0, "name": "WORD"}]}', {"a.jpg": "", "a.txt": BOX}),
    "yolo boxes": ("detect", "WORD.txt", f"{BOX}\n# WORD", {"WORD.jpg": ""}),
    "kinetics": ("video", "k.csv", "label,youtube_id,time_start,time_end\nWORD,a,0,9", {"x/a.mp4": "", "y/b.mp4": ""}),
    "ucf101": ("video", "trainlist01.txt", "dog/b.avi 1\nWORD/a.avi 2", {"WORD/a.avi": "", "dog/b.avi": ""}),
    "corners": ("layout", "WORD.txt", "\n# WORD\n" + as_text(*ROOM).decode(), {"WORD.jpg": ""}),
    "matterport": ("layout", "WORD.json", '{\n"by": "WORD",' + as_json(*ROOM).decode()[1:], {"WORD.jpg": ""}),
}


def write(folder, format, word, encoding):
    """Gives the recipe, and the path of the file that is in this encoding."""
    recipe, name, text, others = FORMATS[format]
    files = {key: content.encode() for key, content in others.items()}
    files[name] = text.replace("WORD", word).encode(encoding)
    write_files(folder, {key.replace("WORD", word): content for key, content in files.items()})
    return recipe, folder / name.replace("WORD", word)


def find(data, recipe, encoding="null"):
    task = load_task(recipe, [f"data.text_encoding={encoding}"])
    return task.find_files(list_source(str(data), None, task.medium, task.recipe.data.text_encoding))


def labels(found):
    assert found.files and not found.missing
    return [(file.entry.key, file.label, file.given_split) for file in found.files]


@pytest.mark.parametrize("format", FORMATS)
def test_a_code_page_is_refused_with_its_line_and_both_remedies_mend_it(tmp_path, format):
    for encoding, word in WORDS.items():
        recipe, path = write(tmp_path / encoding, format, word, encoding)
        expected = rf"{re.escape(str(path))}, line 2, is not UTF-8 text\. Save it as UTF-8, or .* data\.text_encoding="
        with pytest.raises(InputError, match=expected):
            find(path.parent, recipe)
        with_key = labels(find(path.parent, recipe, encoding))
        path.write_bytes(path.read_bytes().decode(encoding).encode())
        assert word in str(with_key) and labels(find(path.parent, recipe)) == with_key


@pytest.mark.parametrize("format", FORMATS)
def test_utf16_needs_its_mark_and_utf32_is_refused(tmp_path, format):
    for encoding in ("utf-16-le", "utf-16-be", "utf-32", "utf-32-be"):
        recipe, path = write(tmp_path / encoding, format, "kočka", encoding)
        with pytest.raises(InputError, match=rf"{re.escape(str(path))}, line \d, holds zero bytes.* Save it as UTF-8"):
            find(path.parent, recipe)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        write(tmp_path / encoding, format, "kočka", encoding)
    plain, *marked = (labels(find(tmp_path / encoding, recipe)) for encoding in ("utf-8", "utf-8-sig", "utf-16"))
    assert marked == [plain, plain]
    assert labels(find(tmp_path / "utf-8-sig", recipe, "cp1254")) == plain  # a mark overrules the key


UNRELATED = {
    "README.txt": "Kočky: see x/a.jpg",
    "poznámky.txt": "Kočky a psi, říjen 2024",
    "costs.csv": "měsíc;cena\nříjen;5",
    "camera.json": '{"images": "kočky"}',
    "camera.yaml": "místo: Plzeň",
    "camera.xml": "<místo>Plzeň</místo>",
    "notes.json": '{"by": "Jiří"}',
}


@pytest.mark.parametrize("format", FORMATS)
def test_unrelated_text_beside_the_data_stops_nothing(tmp_path, format):
    recipe, _ = write(tmp_path, format, "kočka", "utf-8")
    expected = labels(find(tmp_path, recipe))
    unrelated = {name: text for name, text in UNRELATED.items() if not (tmp_path / name).exists()}
    for encoding in ("cp1250", "utf-16-le"):
        write_files(tmp_path, {name: text.encode(encoding) for name, text in unrelated.items()})
        assert labels(find(tmp_path, recipe)) == expected


def test_class_folders_stand_beside_text_that_they_would_stand_beside_in_utf8(tmp_path):
    texts = {"who.csv": "file,photographer\na.jpg,Jiří", "labelling guide.txt": "Kočky", "classes.txt": "kočka\npes"}
    write_files(tmp_path, {name: text.encode("cp1250") for name, text in (PHOTOS | UNRELATED | texts).items()})
    assert labels(find(tmp_path, "classify")) == [("x/a.jpg", "x", None), ("y/b.jpg", "y", None)]


def test_where_nothing_else_gives_labels_the_encoding_is_named(tmp_path):
    write_files(tmp_path, {"猫.jpg": b"", "犬.jpg": b"", "x.csv": "猫,ねこ\n犬,いぬ".encode("shift_jis")})
    for data in (tmp_path, tmp_path / "x.csv"):
        with pytest.raises(InputError, match=r"x\.csv, line 1, is not UTF-8"):
            find(data, "classify")


@pytest.mark.parametrize("shift", range(3))
@pytest.mark.parametrize("last", ["", "a.jpg,kočka"])
def test_a_long_table_is_checked_to_its_end_wherever_its_head_is_cut(tmp_path, shift, last):
    table = "file,label,note" + " " * shift + "\n" + f"a.jpg,dog,{'猫' * 1000}\n" * 100
    write_files(tmp_path, dict.fromkeys(PHOTOS, b"") | {"x.csv": table.encode() + last.encode("cp1250")})
    with pytest.raises(InputError, match="line 102, is not UTF-8") if last else nullcontext():
        assert labels(find(tmp_path, "classify")) == [("x/a.jpg", "dog", None)]


@pytest.mark.parametrize(
    ("declared", "encoding", "word"),
    [
        ("windows-1250", "cp1250", "kočka"),
        ("macintosh", "mac_roman", "café"),
        ("GBK", "gbk", "猫"),  # these two bytes are valid UTF-8 too
        ("utf-16", "utf-8", "kočka"),
        ("US-ASCII", "utf-8", "kočka"),
        ("windows-1250", "utf-8-sig", "kočka"),
    ],
)
def test_an_xml_file_may_declare_its_encoding(tmp_path, declared, encoding, word):
    text = f"<?xml version='1.0' encoding='{declared}'?>{VOC.replace('WORD', word)}"
    found = find(write_files(tmp_path, {"a.jpg": b"", "a.xml": text.encode(encoding)}), "detect")
    assert found.files[0].label["objects"][0]["label"] == word


def test_the_remedy_has_no_encoding_that_could_be_pasted_and_misread_the_file(tmp_path):
    for encoding in ("cp1250", "utf-16be"):
        recipe, path = write(tmp_path / encoding, "csv", "kočka", encoding)
        with pytest.raises(InputError, match=rf"-o data\.text_encoding=NAME.* {encoding}"):
            find(path.parent, recipe)


@pytest.mark.parametrize("table", [{}, {"train.txt": b"a.png\nb.png"}])
@pytest.mark.parametrize("packed", [False, True])
def test_a_class_folder_whose_name_is_not_utf8_is_refused_until_it_is_renamed(tmp_path, table, packed):
    name, data = os.fsdecode("kuş".encode("cp1254")), tmp_path / "data"
    write_files(data, {f"{name}/a.png": b"", "dog/b.png": b""} | table)

    def look():
        snapshot(tiny_task(), shutil.make_archive(data, "tar", data) if packed else str(data), str(tmp_path / "ws"))

    with pytest.raises(InputError, match=r"ku\\xfe/a\.png is not UTF-8.* Rename"):
        look()
    (data / name).rename(data / "kuş")
    look()


def test_a_class_that_was_exported_with_such_a_name_is_refused(tmp_path):
    data = write_files(tmp_path / "data", {"a.jpg": b"", "a.json": COCO.replace("WORD", r"ku\udcfe").encode()})
    with pytest.raises(InputError, match=r"a\.jpg is not UTF-8.* Correct it in COCO JSON: a\.json"):
        snapshot(load_task("detect", []), str(data), str(tmp_path / "ws"))


def test_a_file_of_zeros_is_no_image_without_objects(tmp_path):
    write_files(tmp_path, {"a.jpg": b"", "a.txt": BOX.encode() + b"\r\n\x1a\0", "b.jpg": b"", "b.txt": bytes(40)})
    with pytest.raises(InputError, match=r"b\.txt, line 1, holds zero bytes"):
        find(tmp_path, "detect")


def test_a_file_of_boxes_is_utf8(tmp_path):
    text, path = json.dumps({"kočka.jpg": [[1, 2, 3, 4]]}, ensure_ascii=False), tmp_path / "boxes.json"
    path.write_text(text, "cp1250")
    with pytest.raises(InputError, match=r"boxes\.json, line 1, is not UTF-8 text\. Save it as UTF-8\.$"):
        Boxes().from_file(str(path), [])
    path.write_text(text, "utf-8")
    assert Boxes().from_file(str(path), [])("kočka.jpg") == [{"box": [1, 2, 3, 4]}]


@pytest.mark.parametrize("name", ["ansi", "cp125", "utf-32", "base64", "zlib", "rot13", "utf-7", "iso-2022-kr", "č"])
def test_a_name_that_is_no_usable_encoding_is_refused_with_the_recipe(name):
    with pytest.raises(InputError, match=rf"'data\.text_encoding' is '{name}', but it must be an encoding such as"):
        load_task("classify", [f"data.text_encoding={name}"])


@pytest.mark.parametrize(
    ("names", "encoding", "word"),
    [
        ("CP1250 windows-1250 Windows_1250 1250", "cp1250", "kočka"),
        ("mac_roman macroman macintosh mac-roman x-mac-roman", "mac_roman", "café"),
        ("latin-1 latin1 iso-8859-1 windows-1252", "cp1252", "bœuf"),
        ("latin2 iso-8859-2", "iso-8859-2", "myš"),
        ("cp852 ibm852", "cp852", "kočka"),
        ("shift_jis Shift-JIS sjis cp932", "cp932", "表猫①"),
        ("gbk gb2312 cp936", "gbk", "猫"),
        ("utf-16le utf-16-le utf-16", "utf-16-le", "kočka"),
        ("utf-16be utf_16_be", "utf-16-be", "kočka"),
        ("utf-8 utf8 utf-8-sig", "utf-8", "kočka"),
    ],
)
def test_an_encoding_has_the_names_that_people_know(tmp_path, names, encoding, word):
    recipe, _ = write(tmp_path, "csv", word, encoding)
    assert {find(tmp_path, recipe, name).files[0].label for name in names.split()} == {word}


def test_the_key_overrules_an_xml_declaration_and_is_strict_too(tmp_path):
    text = "<?xml version='1.0' encoding='ISO-8859-1'?>" + VOC.replace("WORD", "šťáva")
    write_files(tmp_path, {"a.jpg": b"", "a.xml": text.encode("cp1250")})
    assert find(tmp_path, "detect", "cp1250").files[0].label["objects"][0]["label"] == "šťáva"
    with pytest.raises(InputError, match=r"a\.xml, line 2, is not cp1252 text"):
        find(tmp_path, "detect", "cp1252")


def test_prepare_and_evaluate_each_follow_their_own_key_which_is_no_part_of_an_id(tmp_path):
    data, workspace = write_shapes(tmp_path / "data", 8), tmp_path / "ws"
    names = {"red": "červená", "green": "zelená", "blue": "modrá"}
    table = "".join(f"{path.relative_to(data)},{names[path.parent.name]}\n" for path in data.glob("*/*"))
    task = tiny_task("data.decoder=pillow", "data.text_encoding=cp1250", "train.max_steps=1")
    (data / "labels.csv").write_text(table, "cp1250")
    dataset, _ = prepared(task, data, workspace)
    assert set(dataset.classes) == set(names.values())
    bundle = train_here(task, dataset).folder.bundle.uri

    def evaluated_classes(overrides=None):
        return set(evaluate(bundle, data=data, workspace=workspace, overrides=overrides).per_class)

    with pytest.raises(InputError, match=r"labels\.csv, line 1, is not UTF-8"):
        evaluated_classes()
    assert evaluated_classes({"data.text_encoding": "cp1250"}) == set(names.values())
    (data / "labels.csv").write_text(table, "utf-8")
    assert evaluated_classes() == set(names.values())
    assert prepared(tiny_task("data.decoder=pillow"), data, workspace)[0].id == dataset.id

    (data / "labels.csv").unlink()
    (data / "red").rename(data / os.fsdecode("červená".encode("cp1250")))
    with pytest.raises(InputError, match=r"is not UTF-8 text\. Rename its folder"):
        evaluated_classes()
