"""COCO, VOC and YOLO as people have them, through to the prepared dataset."""

import json

import numpy as np
import pytest
from PIL import Image

from helpers import SHARED_DATA, encoded, manifest, prepared, texture, write_files
from kfvision.errors import InputError
from kfvision.media.images import read_image
from kfvision.tasks import load_task
from synthetic_boxes import as_coco, as_voc, as_yolo, scene, voc_file, write_scenes

SETTINGS = ["data.test_share=0.3", "data.max_bad=0.5", "data.decoder=pillow"]


def read(folder, recipe="detect-small", *overrides):
    """Each file's objects, and the dataset's summary."""
    dataset, summary = prepared(load_task(recipe, [*SETTINGS, *overrides]), folder, f"{folder}-ws")
    return {row["path"]: json.loads(row["label"])["objects"] for row in manifest(dataset)}, summary


def counts(summary):
    return {name: one["count"] for name, one in summary["annotations"].items()}


def coco_with(folder, image, annotations, size=None, categories=({"id": 1, "name": "a"},), sound=None):
    """`odd` among sound images."""
    sound, (width, height) = sound or {"bbox": [1, 1, 8, 8]}, size or (40, 20)
    files = {f"{number}.png": encoded(texture(number, 40, 20)) for number in range(1, 12)}
    images = [{"id": number, "file_name": f"{number}.png", "width": 40, "height": 20} for number in range(1, 12)]
    listed = [{"image_id": 0} | one for one in annotations] + [{"image_id": one["id"]} | sound for one in images]
    content = {
        "images": [{"id": 0, "file_name": "odd", "width": width, "height": height}, *images],
        "annotations": [{"id": number, "category_id": categories[0]["id"]} | one for number, one in enumerate(listed)],
        "categories": categories,
    }
    return write_files(
        folder / "data", files | {"odd": image or encoded(texture(0, 40, 20)), "x.json": json.dumps(content).encode()}
    )


def test_one_set_saved_as_coco_voc_and_yolo_gives_the_same_boxes(tmp_path):
    expected = {
        f"pictures/{seed}.png": [{"label": name, "box": box} for name, *box in scene(seed)[1]] for seed in range(20)
    }
    for save in (as_coco, as_voc, as_yolo):
        labels, summary = read(write_scenes(tmp_path / save.__name__, 20, save))
        assert labels == expected
        assert counts(summary) == {"images_without_objects": sum(not objects for objects in expected.values())}


@pytest.mark.parametrize("save", [as_coco, as_voc, as_yolo])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(tmp_path, save, encoding):
    def resaved(scenes):
        return {key: text.decode().replace("\n", "\r\n").encode(encoding) for key, text in save(scenes).items()}

    assert (
        read(write_scenes(tmp_path / "a", 12, resaved))[1]["id"]
        == read(write_scenes(tmp_path / "b", 12, save))[1]["id"]
    )


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_box_stays_on_its_object_in_a_turned_photo(tmp_path, orientation, format):
    stored, exif = Image.new("RGB", (40, 20)), Image.Exif()
    stored.paste("white", (4, 2, 14, 8))
    exif[0x0112] = orientation
    content = encoded(stored, format, exif=exif)
    rows, columns = np.nonzero((pixels := read_image(content))[..., 0] > 128)
    upright = [int(value) for value in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]
    frames = {pixels.shape[1::-1]: [*upright[:2], upright[2] - upright[0], upright[3] - upright[1]]}
    for size, box in ({(40, 20): [4, 2, 10, 6]} | frames).items():
        labels, summary = read(coco_with(tmp_path / str(size), content, [{"bbox": box}], size))
        assert labels["odd"] == [{"label": "a", "box": upright}] and counts(summary)["images_turned_by_exif"] == 1


@pytest.mark.parametrize("size", [(80, 40), (20, 40)])
def test_a_size_that_fits_neither_frame_is_quarantined(tmp_path, size):
    _, summary = read(coco_with(tmp_path, None, [{"bbox": [1, 1, 5, 5]}], size))
    reason = "its annotations are for {}x{} pixels, and it has 40x20".format(*size)
    assert summary["quarantined"] == [{"path": "odd", "reason": reason}]
    assert counts(summary) == {"sizes_that_disagree_with_the_file": 1}


def test_odd_boxes_are_dropped_clipped_or_kept_and_counted(tmp_path):
    boxes = [[5, 5, 10, 0], [50, 5, 4, 4], [35, -2, 10, 10]]
    labels, summary = read(
        coco_with(tmp_path, None, [*({"bbox": box} for box in boxes), {"bbox": [0, 0, 9, 9], "iscrowd": 1}])
    )
    assert labels["odd"] == [{"label": "a", "box": [35, 0, 40, 8]}, {"label": "a", "box": [0, 0, 9, 9], "crowd": True}]
    names = "boxes_of_no_area_dropped", "boxes_outside_the_image_dropped", "boxes_clipped_to_the_image", "crowd_regions"
    assert counts(summary) == dict.fromkeys(names, 1) and summary["class_counts"] == {"a": 12}


def test_category_ids_with_gaps_and_a_zero_are_kept(tmp_path):
    ids = {"red": 0, "green": 11, "blue": 90}
    labels, summary = read(write_scenes(tmp_path / "gaps", 12, lambda scenes: as_coco(scenes, ids)))
    assert summary["defined"]["category_ids"] == ids and labels == read(write_scenes(tmp_path / "plain", 12))[0]


@pytest.mark.parametrize(
    ("tag", "is_difficult"),
    [("<difficult>Unspecified</difficult>", False), ("", False), ("<difficult>1</difficult>", True)],
)
def test_only_a_set_flag_makes_an_object_difficult(tmp_path, tag, is_difficult):
    write_files(
        write_scenes(tmp_path / "d", 12, as_voc), {"xml/0.xml": voc_file(scene(0)[0].size, [("red", 1, 2, 9, 8)], tag)}
    )
    (one,) = read(tmp_path / "d")[0]["pictures/0.png"]
    assert one.get("difficult", False) == is_difficult and one["box"] == [1, 2, 9, 8]


def test_yolo_clips_an_overshoot_and_refuses_pixels(tmp_path):
    odd = {"text/0.txt": b"0 0.5 0.5 1.002 0.5\n", "text/1.txt": b"0 0.5 0.5 0.1 0.1\n0 320 0.5 0.1 0.1\n"}
    labels, summary = read(write_files(write_scenes(tmp_path / "d", 12, as_yolo), odd))
    width, height = scene(0)[0].size
    assert labels["pictures/0.png"][0]["box"] == [0, height / 4, width, height * 3 / 4]
    (refused,) = summary["quarantined"]
    assert refused["path"] == "pictures/1.png" and "line 2: 320 looks like pixels" in refused["reason"]
    assert counts(summary)["boxes_clipped_to_the_image"] == 1


def test_another_class_list_alone_gives_another_dataset(tmp_path):
    before = read(write_scenes(tmp_path / "d", 12, as_yolo))[1]
    after = read(write_files(tmp_path / "d", {"data.yaml": b"names: ['green', 'red', 'blue']\n"}))[1]
    assert after["id"] != before["id"] and after["processed"] == 0
    assert after["class_counts"]["green"] == before["class_counts"]["red"]


def exported(tool):
    """The tool's layout, and the split that it gives scene n."""
    scenes, files = [scene(seed) for seed in range(1, 9)], {}
    for half, split in ((scenes[:4], "train"), (scenes[4:], "valid")):
        coco, images = json.loads(as_coco(half)["labels.json"]), [encoded(image) for image, _ in half]
        labels, voc = as_yolo(half), as_voc(half)
        for number, image in enumerate(images):
            name, text, xml = f"{split[0]}{number}", labels[f"text/{number}.txt"], voc[f"xml/{number}.xml"]
            coco["images"][number]["file_name"] = ("/data/upload/7/" if tool == "studio coco" else "") + f"{name}.png"
            files |= {
                "roboflow coco": {f"{split}/{name}.png": image},
                "roboflow yolo": {f"{split}/images/{name}.png": image, f"{split}/labels/{name}.txt": text},
                "cvat coco": {f"images/{split.title()}/{name}.png": image},
                "cvat yolo": {f"obj_{split}_data/{name}.png": image, f"obj_{split}_data/{name}.txt": text},
                "cvat voc": {f"JPEGImages/{name}.png": image, f"Annotations/{name}.xml": xml},
                "studio coco": {f"{split}/images/{name}.png": image},
            }[tool]
        names, coco = [f"{split[0]}{number}" for number in range(4)], json.dumps(coco).encode()
        files |= {
            "roboflow coco": {f"{split}/_annotations.coco.json": coco, "README.roboflow.txt": b"Exported"},
            "roboflow yolo": {
                "data.yaml": b"train: ../train/images\nval: ../valid/images\nnc: 3\n" + labels["data.yaml"]
            },
            "cvat coco": {f"annotations/instances_{split.title()}.json": coco},
            "cvat yolo": {
                "obj.names": b"red\ngreen\nblue\n",
                f"{split}.txt": "".join(f"data/obj_{split}_data/{name}.png\n" for name in names).encode(),
            },
            "cvat voc": {f"ImageSets/Main/{split}.txt": "\n".join(names).encode(), "labelmap.txt": b"red:1,2,3::"},
            "studio coco": {f"{split}/result.json": coco},
        }[tool]
    return files, scenes


@pytest.mark.parametrize(
    "tool", ["roboflow coco", "roboflow yolo", "cvat coco", "cvat yolo", "cvat voc", "studio coco"]
)
def test_the_exports_of_labelling_tools_keep_their_boxes_and_splits(tmp_path, tool):
    files, scenes = exported(tool)
    labels, summary = read(write_files(tmp_path / "d", files), "detect-small", "data.val_share=0")
    found = [
        [(one["label"], *one["box"]) for one in labels[path]] for path in sorted(labels, key=lambda path: path[-6:])
    ]
    assert found == [objects for _, objects in scenes] and summary["splits"] == {"train": 4, "val": 0, "test": 4}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "has no annotations that can be read"),
        ({"a.json": b'{"images": [{"id": 1, '}, "a.json, the JSON is not whole"),
        ({"a.xml": b"<annotations><image/></annotations>"}, "is CVAT XML, but nobody has drawn a box"),
        ({"0.txt": b"0 0.5 0.5 0.1 0.1", "data.yaml": b"nc: 2\nnames: [a]"}, "nc is 2, but there are 1 names"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        read(write_files(tmp_path / "d", {"0.png": encoded(texture(0))} | files))


def posed(folder, names, *overrides):
    points = {"bbox": [1, 1, 30, 15], "keypoints": [value for at in range(len(names)) for value in (3 + at, 4, 2)]}
    folder = coco_with(folder, None, [points], categories=[{"id": 1, "name": "cat", "keypoints": names}], sound=points)
    return read(folder, "keypoints-small", *overrides)[1]


def test_the_skeleton_comes_from_the_data_and_a_default_sigma_is_recorded(tmp_path):
    summary = posed(tmp_path, ["nose", "tail", "Paw L", "Paw R"])
    assert (
        summary["defined"]["sigmas"] == [0.026, 0.05, 0.05, 0.05]
        and "sigma of 0.05 for 3 joints" in summary["notes"][0]
    )
    assert summary["defined"]["flip_pairs"] == [["Paw L", "Paw R"]]
    assert posed(tmp_path, ["a", "b"])["defined"]["flip_pairs"] is None
    assert posed(tmp_path, ["left_a", "right_a"], "data.flip_pairs=[]")["defined"]["flip_pairs"] == []
    with pytest.raises(InputError, match=r"data\.sigmas has 3 values for 2 joints"):
        posed(tmp_path, ["a", "b"], "data.sigmas=[0.1,0.1,0.1]")


@pytest.mark.parametrize(("shape", "joints"), [(3, "0.25 0.5 2 0 0 0"), (2, "0.25 0.5 0 0")])
def test_yolo_pose(tmp_path, shape, joints):
    files = {"data.yaml": f"names: [cat]\nkpt_shape: [2, {shape}]\nflip_idx: [1, 0]".encode()}
    for number in range(12):
        files |= {
            f"{number}.png": encoded(texture(number, 40, 20)),
            f"{number}.txt": f"0 .5 .5 .5 .5 {joints}".encode(),
        }
    labels, summary = read(write_files(tmp_path / "d", files), "keypoints-small")
    assert labels["0.png"] == [{"label": "cat", "box": [10, 5, 30, 15], "joints": {"0": [10, 10, 2, 0.05]}}]
    assert summary["defined"]["flip_pairs"] == [["0", "1"]]


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "recipe", "objects", "findings"),
    [
        ("bccd", "detect-small", 4888 - 2, {"boxes_of_no_area_dropped": 2}),
        ("coco-tiny", "detect-small", 470 + 382 - 10, {"crowd_regions": 10, "images_without_objects": 3}),
        ("coco-tiny", "keypoints-small", 57 + 46, {"images_without_objects": 51}),
        ("coco-yolo", "detect-small", 282, {"images_without_objects": 1}),
    ],
)
def test_real_sets_have_their_published_counts(tmp_path, name, recipe, objects, findings):
    _, summary = prepared(load_task(recipe, ["data.stored_size=64"]), SHARED_DATA / name, tmp_path)
    assert sum(summary["class_counts"].values()) == objects and findings.items() <= counts(summary).items()
    assert not summary["quarantined"]
