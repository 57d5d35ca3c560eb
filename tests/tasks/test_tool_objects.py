"""Boxes and keypoints in the exports of CVAT, Label Studio and LabelMe."""

import base64
import json
import shutil

import pytest

from helpers import encoded, manifest, prepared, texture, write_files
from kfvision.errors import InputError
from kfvision.tasks import load_task
from remedies import offered, read_data
from tool_exports import (
    annotation,
    choice,
    cvat,
    cvat_box,
    cvat_image,
    cvat_skeleton_labels,
    cvat_tag,
    cvat_track,
    cvat_video,
    folder_of,
    images,
    keypoint,
    labelme,
    minimal,
    rectangle,
    region,
    task,
)

CAT = ("cat", [20, 10, 60, 50])
A_CAT = annotation(rectangle())


def detect(tmp_path, files, *overrides):
    return read_data(folder_of(tmp_path, files), "detect-small", *overrides)


def boxes(found):
    return {
        file.entry.key: [(one["label"], [round(value, 1) for value in one["box"]]) for one in file.label["objects"]]
        for file in found.files
    }


def frames(*numbers, folder="images"):
    return images(*(f"{folder}/frame_{at:06}.PNG" for at in numbers))


def brush(*runs):
    """Label Studio's code for runs of pixels, each with its length and its four values."""
    values = [(4 * length, pixel[0]) if len(set(pixel)) == 1 else (1, None, pixel) for length, pixel in runs]
    bits = f"{4 * 200 * 100:032b}" + f"{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for count, value, *pixel in values:
        if pixel:
            bits += "000011" + "".join(f"{one:08b}" for one in pixel[0])
        else:
            bits += f"111{count - 1:016b}{value:08b}"
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


CLEAR, PAINTED = (0, 0, 0, 0), (255, 255, 255, 255)
MASK = brush(
    (1, (9, 9, 9, 0)), (2029, CLEAR), (5, PAINTED), (205, CLEAR), (1, (0, 0, 0, 9)), (8000, CLEAR), (9759, CLEAR)
)
PLACE = {"x": 10, "y": 10, "width": 20, "height": 40, "rotation": 0}
CUBOID = " ".join(
    f'x{corner}{face}="{x + 5 * face}" y{corner}{face}="{y - face}"'
    for corner, x, y in (("tl", 10, 20), ("bl", 10, 40), ("tr", 30, 20), ("br", 30, 40))
    for face in (1, 2)
)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (cvat_box(), [CAT]),
        (cvat_box(corners=(20, 20, 60, 40), more='rotation="90.00"'), [("cat", [30, 10, 50, 50])]),
        ('<polygon label="cat" points="20.00,30.00;40.00,10.00;60.00,50.00"/>', [CAT]),
        ('<ellipse label="cat" cx="40" cy="30" rx="20" ry="10" rotation="90"/>', [("cat", [30, 10, 50, 50])]),
        ('<ellipse label="cat" cx="40" cy="30" rx="20" ry="20" rotation="45"/>', [CAT]),
        ('<mask label="cat" rle="0, 1600" left="20" top="10" width="40" height="40"/>', [CAT]),
        (f'<cuboid label="cat" {CUBOID}/>', [("cat", [15, 18, 40, 39])]),
        (
            '<polygon label="cat" points="20,10;30,10;30,20" group_id="1"/>'
            '<polygon label="cat" points="50,40;60,40;60,50" group_id="1"/>',
            [CAT],
        ),
        (cvat_box(more='group_id="1"') + '<polygon label="cat" points="21,11;30,11;30,20" group_id="1"/>', [CAT]),
        (cvat_box(more='group_id="1"') + cvat_box("hat", more='group_id="1"'), [CAT, ("hat", CAT[1])]),
        (
            cvat_box() + cvat_tag("dark") + '<polyline label="lane" points="1,1;9,9"/><points label="n" points="5,5"/>',
            [CAT],
        ),
        (cvat_box() + '<skeleton label="cat"><points label="a" points="25,15"/></skeleton>', [CAT]),
        (
            '<skeleton label="cat"><points label="a" points="20,10"/><points label="b" points="60,50"/></skeleton>',
            [CAT],
        ),
    ],
)
def test_cvats_shapes_become_upright_boxes(tmp_path, shapes, expected):
    found = detect(
        tmp_path,
        {"annotations.xml": cvat(cvat_image("a.jpg", shapes), cvat_image("b.jpg"))}
        | images("images/a.jpg", "images/b.jpg"),
    )
    assert boxes(found) == {"images/a.jpg": expected, "images/b.jpg": []}


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([rectangle()], [CAT]),
        ([rectangle(image_rotation=90)], [CAT]),
        ([rectangle(x=30, y=10, width=20, height=20, rotation=90)], [("cat", [40, 10, 60, 50])]),
        ([region({"points": [[10, 30], [20, 10], [30, 50]], "polygonlabels": ["cat"]})], [CAT]),
        (
            [region({"x": 20, "y": 30, "radiusX": 10, "radiusY": 10, "rotation": 90, "ellipselabels": ["cat"]})],
            [("cat", [30, 10, 50, 50])],
        ),
        ([region({"format": "rle", "rle": MASK, "brushlabels": ["cat"]})], [("cat", [30, 10, 41, 12])]),
        (
            [
                region(PLACE, name="bbox"),
                region(PLACE | {"labels": ["cat"]}),
                region(PLACE | {"text": ["hi"]}, name="ocr"),
            ],
            [CAT],
        ),
        ([region(PLACE, name="bbox"), region(PLACE | {"choices": ["cat"]})], [CAT]),
        ([region(PLACE | {"choices": ["asleep"]}, name="state"), rectangle(), choice("dark")], [CAT]),
        ([rectangle(None)], [("object", CAT[1])]),
    ],
)
def test_label_studios_regions_become_upright_boxes(tmp_path, results, expected):
    found = detect(tmp_path, {"export.json": [task("a.jpg", annotation(*results))]} | images("a.jpg"))
    assert boxes(found) == {"a.jpg": expected}


def test_json_min_ties_a_label_to_its_region_by_the_place(tmp_path):
    other = PLACE | {"x": 50}
    named = [region(other | {"labels": ["dog"]}), region(PLACE | {"labels": ["cat"]})]
    export = [
        minimal("a.jpg", bbox=[region(PLACE), region(other)], label=named),
        minimal("b.jpg"),
        minimal("c.jpg", None),
    ]
    found = detect(tmp_path, {"export.json": export} | images("a.jpg", "b.jpg", "c.jpg"))
    assert boxes(found) == {"a.jpg": [CAT, ("dog", [100, 10, 140, 50])], "b.jpg": []}


def test_labelmes_shapes_become_upright_boxes(tmp_path):
    shapes = [
        ("rectangle", "cat", [[60, 50], [20, 10]]),
        ("circle", "cat", [[40, 30], [52, 46]]),
        ("polygon", "cat", [[20, 10], [30, 10], [30, 20]], 0),
        ("polygon", "cat", [[50, 40], [60, 40], [60, 50]], 0),
        ("polygon", "__ignore__", [[1, 1], [5, 5], [1, 5]]),
        ("line", "lane", [[1, 1], [5, 5]]),
    ]
    files = {
        "a.json": labelme("..\\old\\name.jpg", *shapes),
        "b.json": labelme("b.jpg"),
        "c.json": '{"shapes": [{"points": [',
    }
    found = detect(tmp_path, files | images("a.jpg", "b.jpg", "c.jpg", "d.jpg"))
    assert boxes(found) == {"a.jpg": [CAT] * 3, "b.jpg": []}
    assert "in c.json, the JSON is not whole" in found.missing["c.jpg"]


def test_only_what_somebody_has_submitted_is_a_label(tmp_path):
    guess = [{"result": [rectangle("dog")]}]
    export = [
        task("new.jpg", predictions=guess, drafts=guess),
        task("skipped.jpg", annotation(was_cancelled=True)),
        task("rejected.jpg", annotation(rectangle(), last_action="rejected")),
        task("empty.jpg", annotation(), predictions=guess),
        task("cat.jpg", annotation(rectangle("dog"), was_cancelled=True), A_CAT, predictions=guess),
        task("never-fetched.jpg"),
    ]
    found = detect(tmp_path, {"export.json": export} | images(*(one["data"]["image"] for one in export[:-1])))
    assert boxes(found) == {"empty.jpg": [], "cat.jpg": [CAT]}
    assert found.notes == ["Left out files that nobody has labelled: 3, such as new.jpg."] and not found.missing


def test_annotators_must_agree_unless_one_is_the_ground_truth(tmp_path):
    elsewhere = annotation(rectangle(x=60), day=3)
    export = [
        task("close.jpg", annotation(rectangle(x=11)), annotation(rectangle(), day=2)),
        task("apart.jpg", A_CAT, elsewhere),
        task("outvoted.jpg", A_CAT, A_CAT, elsewhere),
        task("truth.jpg", A_CAT | {"ground_truth": True}, elsewhere, elsewhere),
        task("overlooked.jpg", A_CAT, annotation()),
    ]
    found = detect(tmp_path, {"export.json": export} | images(*(one["data"]["image"] for one in export)))
    assert boxes(found) == {"close.jpg": [CAT], "outvoted.jpg": [CAT], "truth.jpg": [CAT]}
    assert found.notes == ["Left out files whose annotators disagree: 2, such as apart.jpg."]


def test_the_files_of_a_target_storage_are_one_export(tmp_path):
    files = {
        f"out/{at}.json": one | {"task": {"id": 1, "data": {"image": "a.jpg"}}}
        for at, one in enumerate([A_CAT, A_CAT, annotation()])
    }
    assert boxes(detect(tmp_path, files | images("a.jpg"))) == {"a.jpg": [CAT]}


@pytest.mark.parametrize(
    ("address", "file", "decoy"),
    [
        ("/data/upload/7/0a1b2c3d-a.jpg", "media/0a1b2c3d-a.jpg", "a.jpg"),
        ("/data/upload/7/0a1b2c3d-my_cat_1.jpg", "photos/my cat (1).jpg", "photos/ffffffff-my_cat_1.jpg"),
        ("/data/upload/7/0a1b2c3d-%C5%BC.jpg", "images/12345678__0a1b2c3d-ż.jpg", "7/z.jpg"),
        ("/data/local-files/?d=pets/cats/a%20b.jpg", "all/cats/a b.jpg", "all/dogs/a b.jpg"),
        ("/data/local-files/?d=Users%5Cme%5Ccats%5Ca.jpg", "cats/a.jpg", "dogs/a.jpg"),
        ("s3://bucket/2024/a#1%20.jpg", "images/a#1%20.jpg", "images/a.jpg"),
        ("https://me:pw@example.com/x/a.jpg?signature=1", "images/a.jpg", "previews/a.jpg"),
        (
            f"/tasks/1/resolve/?fileuri={base64.urlsafe_b64encode(b'gs://b/cats/a.jpg').decode()}",
            "cats/a.jpg",
            "b/a.jpg",
        ),
    ],
)
def test_a_servers_address_finds_its_file(tmp_path, address, file, decoy):
    found = detect(tmp_path, {"export.json": [task(address, A_CAT, key="$undefined$")]} | images(file, decoy))
    assert boxes(found) == {file: [CAT]}


@pytest.mark.parametrize(
    ("addresses", "files", "expected"),
    [
        (["s3://b/cats/1.jpg", "s3://b/dogs/2.jpg"], ["dogs/1.jpg", "dogs/2.jpg"], ["dogs/2.jpg"]),
        (["s3://b/x/cats/1.jpg", "s3://b/y/cats/1.jpg"], ["y/cats/1.jpg"], ["y/cats/1.jpg"]),
        (["/data/upload/1/aaaaaaaa-1.jpg", "/data/upload/1/bbbbbbbb-1.jpg"], ["1.jpg"], []),
        (["https://me:secret@example.com/1.jpg?token=secret"], ["a/1.jpg", "b/1.jpg"], []),
    ],
)
def test_a_label_never_goes_to_a_namesake(tmp_path, addresses, files, expected):
    found = detect(tmp_path, {"export.json": [task(one, A_CAT) for one in addresses]} | images(*files))
    assert list(boxes(found)) == expected and len(found.missing) == len(addresses) - len(expected)
    assert "secret" not in str(found.missing)


def test_a_projects_subsets_are_splits_and_a_task_that_is_not_begun_is_left_out(tmp_path):
    tasks = {
        1: ("Train", "a", cvat_box()),
        2: ("Validation", "b", cvat_box("dog")),
        3: ("Test", "empty shelves", ""),
        4: ("more", "backgrounds", ""),
    }
    listed = "".join(
        f"<task><id>{at}</id><name>{name}</name><subset>{subset}</subset></task>"
        for at, (subset, name, _) in tasks.items()
    )
    body = [
        cvat_image("1.jpg", box, more=f'subset="{subset}" task_id="{at}"') for at, (subset, _, box) in tasks.items()
    ]
    export = cvat(*body, meta=f"<project><tasks>{listed}</tasks></project>")
    found = detect(
        tmp_path, {"annotations.xml": export} | images(*(f"images/{one[0]}/1.jpg" for one in tasks.values()))
    )
    assert boxes(found) == {
        "images/Train/1.jpg": [CAT],
        "images/Validation/1.jpg": [("dog", CAT[1])],
        "images/more/1.jpg": [],
    }
    assert [file.given_split for file in found.files] == ["train", "val", None]


def test_a_subset_that_holds_everything_is_no_split(tmp_path):
    export = cvat(cvat_image("a.jpg", cvat_box()), meta="<job><subset>Test</subset></job>")
    assert detect(tmp_path, {"annotations.xml": export} | images("images/a.jpg")).files[0].given_split is None


def test_tracks_label_frames_and_one_video_alone_is_no_group(tmp_path):
    tracks = cvat_track("cat", [10, 13], outside=16), cvat_track("dog", [19, 25])
    export = cvat(*tracks, meta=cvat_video(size=7, start=10, step=3, kind="job"))
    found = detect(tmp_path, {"annotations.xml": export} | frames(7, 10, 11, 13, 16, 19, 22, 25, 31))
    lefts = {int(key[-10:-4]): [box[0] for _, box in objects] for key, objects in boxes(found).items()}
    assert lefts == {10: [10], 13: [13], 16: [], 19: [19], 25: [25]}
    assert not found.missing and not any(file.group for file in found.files) and "frames of one video" in found.notes[0]


def test_each_video_of_a_project_is_a_group(tmp_path):
    videos = cvat_video(1, 2, subset="Test") + cvat_video(2, 2, subset="Train") + cvat_video(3, 2, subset="Train")
    tracks = [cvat_track("cat", [at], more=f'task_id="{number}"') for number, at in ((1, 0), (2, 0), (3, 3))]
    export = cvat(*tracks, meta=f"<project><tasks>{videos}</tasks></project>")
    found = detect(
        tmp_path,
        {"annotations.xml": export} | frames(0, 1, folder="images/Test") | frames(0, 1, 2, 3, folder="images/Train"),
    )
    said = [(file.given_split, file.group, len(file.label["objects"])) for file in sorted(found.files)]
    assert said == [
        ("test", "task 1", 1),
        ("test", "task 1", 0),
        ("train", "task 2", 1),
        ("train", "task 2", 0),
        ("train", "task 3", 0),
        ("train", "task 3", 1),
    ]


def test_exports_side_by_side_keep_to_their_own_frames(tmp_path):
    files = {
        f"{name}/annotations.xml": cvat(cvat_track(name, [0]), meta=cvat_video(at, 1)) for at, name in enumerate("abc")
    }
    found = detect(tmp_path, files | frames(0, folder="a/images") | frames(0, folder="b/images"))
    assert [(file.entry.key[0], file.label["objects"][0]["label"], file.group) for file in found.files] == [
        ("a", "a", "task 0"),
        ("b", "b", "task 1"),
    ]
    assert len(found.missing) == 1
    shutil.rmtree(tmp_path / "data/b")
    assert not read_data(tmp_path / "data/c/annotations.xml", "detect-small").files


def poses(tmp_path, files):
    found = read_data(folder_of(tmp_path, files | images("a.jpg")), "keypoints-small")
    objects = [one for file in found.files for one in file.label["objects"]]
    return found, [
        (one["label"], one.get("box"), {name: place[:3] for name, place in one["joints"].items()}) for one in objects
    ]


def test_a_cvat_skeleton_has_its_joints_limbs_and_the_box_of_its_group(tmp_path):
    def skeleton(more):
        states = {"tail": 'outside="1"', "nose": 'occluded="1"', "paw": ""}
        points = "".join(f'<points label="{name}" {state} points="30,20"/>' for name, state in states.items())
        return f'<skeleton label="cat" {more}>{points}</skeleton>'

    meta = f"<job>{cvat_skeleton_labels('cat', ['tail', 'nose', 'paw'], [(2, 3), (1, 3)])}</job>"
    shapes = cvat_box("body", more='group_id="1"'), skeleton('group_id="1"'), skeleton(""), cvat_box("car")
    found, objects = poses(tmp_path, {"annotations.xml": cvat(cvat_image("a.jpg", *shapes), meta=meta)})
    joints = {"nose": [30, 20, 1], "paw": [30, 20, 2]}
    assert objects == [(*CAT, joints), ("cat", None, joints)]
    assert found.defined["joints"] == ["tail", "nose", "paw"]
    assert found.defined["limbs"] == [["nose", "paw"], ["tail", "paw"]]


def test_a_skeletons_track_ends_when_all_of_its_points_are_outside(tmp_path):
    shapes = "".join(
        f'<skeleton frame="{at}"><points label="nose" outside="{at}" points="3,2"/></skeleton>' for at in (0, 1)
    )
    export = cvat(f'<track id="0" label="cat">{shapes}</track>', meta=cvat_video())
    found, objects = poses(tmp_path, {"annotations.xml": export} | frames(0, 1))
    assert objects == [("cat", None, {"nose": [3, 2, 2]})] and len(found.files) == 2


WHOLE = rectangle("dog", 0, 0, 100, 100, id="whole")
NOSE = {"nose": [40, 20, 2]}
IN_THE_CAT = [(*CAT, NOSE)]


def studio(*results):
    return {"export.json": [task("a.jpg", annotation(*results))]}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (studio(rectangle(), WHOLE, keypoint("nose", 20, 20, parentID="r")), IN_THE_CAT),
        (
            studio(
                rectangle(),
                WHOLE,
                keypoint("nose", 20, 20),
                {"from_id": "r", "to_id": "nose20"},
                {"from_id": "r", "to_id": "whole"},
            ),
            IN_THE_CAT,
        ),
        (studio(rectangle(), rectangle("dog", x=60, id="d"), keypoint("nose", 20, 20)), IN_THE_CAT),
        (studio(keypoint("tail", 30, 20), keypoint("nose", 20, 20)), [("object", None, NOSE | {"tail": [60, 20, 2]})]),
        (
            {
                "a.json": labelme(
                    "a.jpg",
                    ("rectangle", "cat", [[20, 10], [60, 50]], 1),
                    ("rectangle", "dog", [[0, 0], [99, 99]], 2),
                    ("point", "nose", [[40, 20]], 1),
                )
            },
            IN_THE_CAT,
        ),
        ({"a.xml": cvat(cvat_image("a.jpg", cvat_box(), '<points label="nose" points="40,20"/>'))}, IN_THE_CAT),
        (
            {"a.xml": cvat(cvat_image("a.jpg", '<points label="card" points="1,2;3,4"/>'))},
            [("card", None, {"0": [1, 2, 2], "1": [3, 4, 2]})],
        ),
    ],
)
def test_single_points_find_their_object(tmp_path, files, expected):
    assert poses(tmp_path, files)[1] == expected


def card(*counts):
    shapes = (f'<points label="card" points="{";".join(["1,2"] * count)}"/>' for count in counts)
    return {"a.xml": cvat(cvat_image("a.jpg", *shapes))}


@pytest.mark.parametrize(
    ("files", "words", "mended"),
    [
        (
            studio(rectangle(), WHOLE, keypoint("nose", 20, 20)),
            "lies in 2 boxes. Tie each keypoint to its own box",
            studio(rectangle(), WHOLE, keypoint("nose", 20, 20, parentID="r")),
        ),
        (
            studio(keypoint("nose", 20, 20), keypoint("nose", 70, 20), keypoint("tail", 75, 20)),
            "has 'nose' twice. Give each joint its own label, and each object a box",
            studio(rectangle(), rectangle(x=60, id="b"), keypoint("nose", 20, 20), keypoint("nose", 70, 20)),
        ),
        (
            card(2, 3),
            "has 2 points, and not 3. Use a skeleton",
            {
                "a.xml": cvat(
                    cvat_image("a.jpg", '<skeleton label="cat"><points label="nose" points="40,20"/></skeleton>')
                )
            },
        ),
    ],
)
def test_points_of_no_clear_object_are_refused(tmp_path, files, words, mended):
    found, objects = poses(tmp_path, files)
    assert not objects and words in found.missing["a.jpg"]
    assert poses(tmp_path, mended)[1][0][::2] == ("cat", NOSE)


ONE_CAT = cvat(cvat_image("a.jpg", cvat_box()))
GOOD = {"good.xml": ONE_CAT} | images("a.jpg")
COCO_DOG = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}],
    "categories": [{"id": 1, "name": "dog"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 10, 40, 40]}],
}
DOG = ("dog", CAT[1])


@pytest.mark.parametrize(
    ("files", "words", "results"),
    [
        ({"b.xml": ONE_CAT[:-30]}, "b.xml, the XML is not whole", [CAT]),
        ({"b.xml": ONE_CAT.replace("<annotations>", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>')}, "entities", [CAT]),
        ({"b.xml": cvat(cvat_track("cat", [0]))}, "whose names the format for video leaves out", [CAT]),
        (
            {"b.xml": ONE_CAT.replace("cat", "dog")},
            "first has a 'dog' at .* and the second a 'cat'",
            [CAT, DOG],
        ),
        ({"v2/good.xml": ONE_CAT.replace("cat", "dog"), "v2/notes.txt": ""}, "disagree on 1", [DOG, CAT]),
        ({"coco.json": COCO_DOG}, "in two formats, which differ", [DOG, CAT]),
    ],
)
def test_each_key_that_is_offered_gives_its_reading(tmp_path, files, words, results):
    with pytest.raises(InputError, match=words) as refusal:
        detect(tmp_path, GOOD | files)
    followed = [boxes(detect(tmp_path, {}, *overrides)) for overrides in offered(refusal.value)]
    assert followed == [{"a.jpg": [one]} for one in results]


def twice(key):
    return {"export.json": [task("a.jpg", A_CAT, data={key: "a.jpg", "after": "b.jpg"})]}


@pytest.mark.parametrize(
    ("files", "words", "mended"),
    [
        ({"export.json": json.dumps([task("a.jpg", A_CAT)])[:-9]}, "not whole .* Export it again", studio(rectangle())),
        ({"export.json": [task(["a.jpg"], A_CAT)]}, "Label one image in each task", studio(rectangle())),
        (twice("before"), "Rename the key of the one that is labelled to 'image'", twice("image")),
        ({"export.json": [task("a.jpg", predictions=[A_CAT])]}, "submit them first", studio(rectangle())),
        ({"a.xml": cvat(cvat_track("cat", [0]))}, "Export it again as 'CVAT for images 1.1'", {"a.xml": ONE_CAT}),
    ],
)
def test_an_export_that_is_mended_as_advised_is_read(tmp_path, files, words, mended):
    with pytest.raises(InputError, match=words):
        detect(tmp_path, files | images("a.jpg", "b.jpg"))
    assert boxes(detect(tmp_path, mended)) == {"a.jpg": [CAT]}


def test_frames_that_are_absent_or_count_from_one_are_asked_for(tmp_path):
    export = {"annotations.xml": cvat(cvat_track("cat", [0, 1]), meta=cvat_video(size=2))}
    reason = detect(tmp_path, export | images("poster.jpg")).missing["images/frame_000000"]
    assert "put the video's frames into images/, from frame_000000.png on" in reason
    with pytest.raises(InputError, match="Number the files from frame_000000 on"):
        detect(tmp_path, frames(1, 2))
    (tmp_path / "data/images/frame_000002.PNG").unlink()
    assert len(detect(tmp_path, frames(0)).files) == 2


@pytest.mark.parametrize(
    "export", [{"annotations.xml": ONE_CAT}, {"export.json": [task("/data/upload/1/0a1b2c3d-a.jpg", A_CAT)]}]
)
def test_an_export_without_its_images_takes_them_from_data_root(tmp_path, export):
    photos, folder = write_files(tmp_path / "photos", {"a.jpg": b"a"}), folder_of(tmp_path, export)
    archive = shutil.make_archive(str(tmp_path / "export"), "zip", folder)
    with pytest.raises(InputError, match=r"data\.root"):
        read_data(archive, "detect-small")
    assert "data.root" in str(detect(tmp_path, images("logo.png")).missing)
    for data in (folder, folder / next(iter(export)), archive):
        assert boxes(read_data(data, "detect-small", f"data.root={photos}")) == {"a.jpg": [CAT]}


def test_the_same_labels_in_several_exports_and_formats_count_once(tmp_path):
    coco = COCO_DOG | {"categories": [{"id": 1, "name": "cat"}]}
    files = GOOD | studio(rectangle()) | {"min.json": [minimal("a.jpg", label=[rectangle()])], "coco.json": coco}
    for overrides, layout in (
        ([], "COCO"),
        (["data.format=cvat"], "CVAT"),
        (["data.format=label-studio"], "Label Studio"),
    ):
        found = detect(tmp_path, files, *overrides)
        assert found.layout.startswith(layout) and len(found.files) == 1 and boxes(found) == {"a.jpg": [CAT]}


def test_a_half_finished_task_is_asked_about(tmp_path):
    blank = [f"b{at}.jpg" for at in range(5)]
    export = cvat(cvat_image("a.jpg", cvat_box()), cvat_image("t.jpg", cvat_tag("empty")), *map(cvat_image, blank))
    with pytest.raises(InputError, match="5 of the 7 images that the export lists have no shape") as refusal:
        detect(tmp_path, {"annotations.xml": export} | images("a.jpg", "t.jpg", *blank))
    kept, ignored = (boxes(detect(tmp_path, {}, *one)) for one in offered(refusal.value))
    assert ignored == {"a.jpg": [CAT], "t.jpg": []} and kept == ignored | {name: [] for name in blank}


def test_labelmes_images_with_no_file_are_negatives_only_where_that_is_said(tmp_path):
    cat, dog = (labelme("a.jpg", ("rectangle", name, [[20, 10], [60, 50]])) for name in ("cat", "dog"))
    files = {"all/a.json": cat, "predictions/a.json": dog} | images("all/a.jpg", "all/b.jpg", "backgrounds/c.jpg")
    expected = {"all/a.jpg": [CAT], "backgrounds/c.jpg": []}
    assert boxes(detect(tmp_path, files)) == expected
    assert boxes(detect(tmp_path, {}, "data.missing_labels=negatives")) == expected | {"all/b.jpg": []}


def test_an_export_for_each_class_is_joined_with_the_others(tmp_path):
    dogs = cvat(cvat_image("a.jpg", cvat_box("dog", (1, 2, 3, 4))))
    assert boxes(detect(tmp_path, GOOD | {"hounds.xml": dogs})) == {"a.jpg": [CAT, ("dog", [1, 2, 3, 4])]}


def test_percentages_hold_for_a_resized_copy_but_not_for_another_shape(tmp_path):
    sizes = {f"{at}.png": (200, 100) for at in range(10)} | {"half.png": (100, 50), "square.png": (100, 100)}
    files = {name: encoded(texture(at, *size)) for at, (name, size) in enumerate(sizes.items())}
    export = [task(name, A_CAT) for name in sizes]
    export[0] = task("0.png", annotation(rectangle(original_width=1, original_height=1)))
    recipe = load_task("detect-small", ["data.test_share=0.3", "data.max_bad=0.5", "data.decoder=pillow"])
    dataset, _ = prepared(recipe, folder_of(tmp_path, files | {"export.json": export}), tmp_path / "ws")
    labels = {row["path"]: json.loads(row["label"])["objects"][0]["box"] for row in manifest(dataset)}
    assert labels == {f"{at}.png": CAT[1] for at in range(10)} | {"half.png": [10, 5, 30, 25]}
