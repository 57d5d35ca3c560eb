"""Classes in the exports of CVAT, Label Studio and LabelMe."""

import pytest

from kfvision.errors import InputError
from remedies import offered, read_data
from tool_exports import (
    annotation,
    choice,
    cvat,
    cvat_box,
    cvat_image,
    cvat_tag,
    folder_of,
    images,
    labelme,
    minimal,
    rectangle,
    region,
    task,
)

PHOTOS = images("images/a.jpg", "images/b.jpg", "images/c.jpg")
PETS = {"a": "cat", "b": "dog"}
LIGHT = {"a": "dark", "b": "bright"}


def classify(tmp_path, files, *overrides):
    return read_data(folder_of(tmp_path, files), "classify-small", *overrides)


def classes(found):
    return {file.entry.key.rpartition("/")[2][0]: file.label for file in found.files}


def studio(results_of, labels=PETS, suffix="jpg", key="image"):
    tasks = [
        task(f"/data/upload/3/0a1b2c3d-{name}.{suffix}", annotation(*results_of(name)), key=key) for name in labels
    ]
    return {"project-3.json": [*tasks, task(f"c.{suffix}", key=key, predictions=[{"result": [choice("cat")]}])]}


def tagged(tags_of):
    return {"annotations.xml": cvat(*(cvat_image(f"{name}.jpg", tags_of(name)) for name in PETS), cvat_image("c.jpg"))}


def in_order(record):
    return dict(sorted(record.items()))


CHOICES = studio(lambda name: [choice(PETS[name])])
TAGS = tagged(lambda name: cvat_tag(PETS[name]))
TWO_QUESTIONS = studio(lambda name: [choice(PETS[name], name="pet"), choice(LIGHT[name], name="light")])


@pytest.mark.parametrize(
    "export",
    [
        CHOICES,
        studio(lambda name: [choice([PETS[name]], kind="taxonomy")]),
        studio(lambda name: [choice(PETS[name]), choice("yes", name="checked")]),
        studio(lambda name: [choice(PETS[name]), rectangle(), region({"x": 1, "y": 1, "choices": [LIGHT[name]]})]),
        {
            "min.json": [
                *(minimal(f"{name}.jpg", data={"shop": name}, pet=pet) for name, pet in PETS.items()),
                minimal("c.jpg", None),
            ]
        },
        {"min.json": [in_order(minimal(f"{name}.jpg", pet=pet)) for name, pet in PETS.items()]},
        TAGS,
        tagged(lambda name: cvat_tag(PETS[name], light=LIGHT[name]) + cvat_box()),
        tagged(lambda name: cvat_tag("animal", kind=PETS[name])),
        {
            f"images/{name}.json": labelme(f"{name}.jpg", flags={one: one == PETS.get(name) for one in PETS.values()})
            for name in "abc"
        },
        CHOICES | TAGS | {"labels.csv": "image,label\na.jpg,cat\nb.jpg,dog\n"},
    ],
)
def test_each_tool_gives_the_classes_and_leaves_out_what_has_none(tmp_path, export):
    found = classify(tmp_path, export | PHOTOS)
    assert classes(found) == PETS and len(found.files) == 2 and not found.missing
    assert sum("images/c.jpg" in note for note in found.notes) == 1
    assert not any("not used" in note for note in found.notes)


@pytest.mark.parametrize("export", [CHOICES, TAGS])
def test_an_export_is_given_as_the_data_with_its_images_elsewhere(tmp_path, export):
    file = folder_of(tmp_path / "labels", export) / next(iter(export))
    assert classes(read_data(file, "classify-small", f"data.root={folder_of(tmp_path, PHOTOS)}")) == PETS


def test_a_taxonomys_class_is_its_whole_path(tmp_path):
    export = studio(lambda name: [choice([PETS[name], "other"], kind="taxonomy")])
    assert classes(classify(tmp_path, export | PHOTOS)) == {"a": "cat/other", "b": "dog/other"}


def test_label_studio_labels_whole_videos(tmp_path):
    moment = {"from_name": "moment", "value": {"start": 1, "end": 2}}
    export = studio(
        lambda name: [choice(PETS[name]), moment | {"value": moment["value"] | {"choices": [name]}}],
        suffix="mp4",
        key="clip",
    )
    assert classes(read_data(folder_of(tmp_path, export | images("a.mp4", "b.mp4", "c.mp4")), "video-small")) == PETS


def test_most_annotators_decide_and_a_tie_is_left_out(tmp_path):
    votes = {"a": ["cat", "dog", "cat"], "b": ["dog", "dog"], "c": ["cat", "dog"]}
    export = [minimal(f"{name}.jpg", pet=pet) for name in votes for pet in votes[name]]
    found = classify(tmp_path, {"min.json": export} | PHOTOS)
    assert classes(found) == PETS and found.notes == [
        "Left out files whose annotators disagree: 1, such as images/c.jpg."
    ]
    assert "Delete the wrong annotation" in classify(tmp_path, {"min.json": export[-2:]}).missing["images/c.jpg"]
    assert classes(classify(tmp_path, {"min.json": export[-1:]})) == {"c": "dog"}


def test_the_names_of_exports_and_the_data_of_tasks_give_splits(tmp_path):
    cat = annotation(choice("cat"))
    files = {
        "train.json": [task("a.jpg", cat), task("c.jpg", cat, data={"image": "c.jpg", "split": "val"})],
        "test.json": [task("b.jpg", cat)],
    }
    assert [file.given_split for file in sorted(classify(tmp_path, files | PHOTOS).files)] == ["train", "test", "val"]


@pytest.mark.parametrize(
    ("files", "overrides", "words", "results"),
    [
        (TWO_QUESTIONS | PHOTOS, [], "answers several questions", [PETS, LIGHT]),
        (
            tagged(lambda name: cvat_tag(PETS[name], light=LIGHT[name])) | PHOTOS,
            ["data.label_column=pets"],
            "has no 'pets'",
            [PETS, LIGHT],
        ),
        (
            CHOICES | {"project-4.json": studio(lambda name: [choice(LIGHT[name])])["project-3.json"]} | PHOTOS,
            [],
            "the first has cat and the second dark",
            [LIGHT, PETS],
        ),
        (
            CHOICES | {"labels.csv": "image,label\na.jpg,dark\nb.jpg,bright\n"} | PHOTOS,
            [],
            "two formats",
            [LIGHT, PETS],
        ),
        (CHOICES | images("dog/a.jpg", "cat/b.jpg"), [], "differ on 2 files", [PETS, {"a": "dog", "b": "cat"}]),
    ],
)
def test_each_key_that_is_offered_gives_its_classes(tmp_path, files, overrides, words, results):
    with pytest.raises(InputError, match=words) as refusal:
        classify(tmp_path, files, *overrides)
    assert [classes(classify(tmp_path, {}, *one)) for one in offered(refusal.value)] == results


def test_a_second_tag_is_refused_until_it_is_dropped(tmp_path):
    export = tagged(lambda name: cvat_tag(PETS[name]) + cvat_tag("blurry") * (name == "a"))
    assert (
        "(blurry, cat). Name any that is no class in data.drop_classes"
        in classify(tmp_path, export | PHOTOS).missing["images/a.jpg"]
    )
    found = classify(tmp_path, {}, "data.drop_classes=blurry")
    assert classes(found) == PETS and len(found.files) == 2 and not found.missing


@pytest.mark.parametrize(
    "files",
    [
        CHOICES | images("batch1/a.jpg", "batch2/b.jpg"),
        CHOICES | images("cat/a.jpg", "dog/b.jpg"),
        tagged(lambda name: cvat_box()) | images("cat/a.jpg", "dog/b.jpg"),
        {"other.json": [minimal("z.jpg", pet="cow")]} | images("cat/a.jpg", "dog/b.jpg"),
        TWO_QUESTIONS | {"labels.csv": "image,label\na.jpg,cat\nb.jpg,dog\n"} | PHOTOS,
    ],
)
def test_an_export_beside_folders_or_tables_that_do_not_contradict_it(tmp_path, files):
    assert classes(classify(tmp_path, files)) == PETS


def test_lists_beside_an_export_give_its_splits(tmp_path):
    found = classify(tmp_path, CHOICES | {"train.txt": "a.jpg\n", "test.txt": "b.jpg\n"} | PHOTOS)
    assert [(file.label, file.given_split) for file in found.files] == [("cat", "train"), ("dog", "test")]


def test_an_export_of_boxes_is_sent_to_a_detect_recipe(tmp_path):
    with pytest.raises(InputError, match=r"annotations\.xml is CVAT XML, .* use a detect recipe"):
        classify(tmp_path, tagged(lambda name: cvat_box()) | PHOTOS)
    assert len(read_data(tmp_path / "data", "detect-small").files) == 3
