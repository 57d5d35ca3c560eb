"""One tidy dataset in each format of label files."""

import json

from dataset_writer import (
    HEIGHT,
    JOINTS,
    WIDTH,
    box,
    coco,
    corner_lines,
    dealt,
    of,
    pose,
    ratio,
    room_json,
    voc_xml,
    yolo_line,
)

CLASSES = ["bolt", "nut"]
SPLITS = ("train", "val", "test")
ROWS = dealt(CLASSES, train=4, val=2, test=2)

SETS = {}


def for_recipe(recipe):
    def add(write):
        SETS[write.__name__] = recipe, write
        return write

    return add


def _table(data, file, suffix):
    lines = ["file,label,split,group"]
    for number, name, split in ROWS:
        data.sample(path := f"media/shot_{number}.{suffix}", name, split, group := f"day {(number - 1) // 2}")
        lines.append(f"{path},{name},{split},{group}")
    data.text(file, lines)


@for_recipe("classify")
def table(data):
    _table(data, "labels.csv", "jpg")


@for_recipe("classify")
def table_of_bare_names(data):
    for number, name, _ in ROWS:
        data.sample(f"photos/shot_{number}.jpg", name)
    data.text("shop.tsv", ["id\tcategory", *(f"shot_{number}\t{name}" for number, name, _ in ROWS)])


@for_recipe("classify")
def table_that_does_not_say_labels(data):
    for number, name, _ in ROWS:
        data.sample(f"images/shot_{number}.jpg", name)
    data.text("parts.csv", ["photo,kind", *(f"shot_{number}.jpg,{name}" for number, name, _ in ROWS)])


@for_recipe("classify")
def cub(data):
    lists = {"images.txt": [], "image_class_labels.txt": [], "train_test_split.txt": []}
    for number, name, split in of("train test", ROWS):
        data.sample(f"images/{name}/shot_{number}.jpg", name, split)
        values = f"{name}/shot_{number}.jpg", CLASSES.index(name) + 1, int(split == "train")
        for lines, value in zip(lists.values(), values, strict=True):
            lines.append(f"{number} {value}")
    for file, lines in lists.items():
        data.text(file, lines)
    data.text("classes.txt", [f"{at} {name}" for at, name in enumerate(CLASSES, 1)])


@for_recipe("classify")
def json_lines(data):
    for number, name, split in ROWS:
        data.sample(f"{split}/shot_{number}.jpg", name, split)
    for split in SPLITS:
        rows = [{"file_name": f"shot_{number}.jpg", "label": name} for number, name, _ in of(split, ROWS)]
        data.text(f"{split}/metadata.jsonl", map(json.dumps, rows))


@for_recipe("classify")
def numbered_lists(data):
    for number, name, split in ROWS:
        data.sample(f"images/shot_{number}.jpg", name, split)
    for split in SPLITS:
        data.text(f"{split}.txt", [f"images/shot_{n}.jpg {CLASSES.index(name)}" for n, name, _ in of(split, ROWS)])
    data.text("classes.txt", CLASSES)


def _objects(data, path, label_of=box):
    for number, name, split in ROWS:
        data.sample(path.format(split=split, number=number), ((name, label_of(number)),), split)


def _coco(data, kind, with_joints):
    _objects(data, "{split}2017/shot_{number}.jpg", pose if with_joints else box)
    for split in SPLITS:
        rows = [(f"shot_{number}.jpg", name, number) for number, name, _ in of(split, ROWS)]
        data.json(f"annotations/{kind}_{split}2017.json", coco(rows, CLASSES, with_joints))


@for_recipe("detect")
def coco_boxes(data):
    _coco(data, "instances", with_joints=False)


@for_recipe("keypoints")
def coco_joints(data):
    _coco(data, "person_keypoints", with_joints=True)


@for_recipe("detect")
def voc(data):
    _objects(data, "JPEGImages/shot_{number}.jpg")
    for number, name, _ in ROWS:
        data.text(f"Annotations/shot_{number}.xml", voc_xml(f"shot_{number}.jpg", [(name, box(number))]))
    for split in SPLITS:
        data.text(f"ImageSets/Main/{split}.txt", [f"shot_{number}" for number, _, _ in of(split, ROWS)])


def _yolo(data, with_joints):
    _objects(data, "images/{split}/shot_{number}.jpg", pose if with_joints else box)
    for number, name, split in ROWS:
        data.text(f"labels/{split}/shot_{number}.txt", [yolo_line(CLASSES.index(name), number, with_joints)])
    places = [f"{split}: images/{split}" for split in SPLITS]
    data.text("data.yaml", [*places, f"names: {CLASSES}", "kpt_shape: [3, 3]" * with_joints])


@for_recipe("detect")
def yolo(data):
    _yolo(data, with_joints=False)


@for_recipe("keypoints")
def yolo_pose(data):
    _yolo(data, with_joints=True)


@for_recipe("detect")
def yolo_beside_images(data):
    for number, name, _ in ROWS:
        data.sample(f"photos/shot_{number}.jpg", ((name, box(number)),))
        data.text(f"photos/shot_{number}.txt", [yolo_line(CLASSES.index(name), number)])
    data.text("photos/classes.txt", CLASSES)


def _cvat(data, label_of, element_of):
    images = []
    for number, name, split in ROWS:
        data.sample(f"images/{split}/shot_{number}.jpg", label_of(name, number), split)
        facts = f'id="{number}" name="shot_{number}.jpg" subset="{split}" width="{WIDTH}" height="{HEIGHT}"'
        images.append(f"<image {facts}>{element_of(name, number)}</image>")
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    head = f"<annotations><version>1.1</version><meta><project><labels>{labels}</labels></project></meta>"
    data.text("annotations.xml", [head, *images, "</annotations>"])


@for_recipe("classify")
def cvat_tags(data):
    _cvat(data, lambda name, _: name, lambda name, _: f'<tag label="{name}" source="manual"/>')


@for_recipe("detect")
def cvat_boxes(data):
    element = '<box label="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    _cvat(data, lambda name, n: ((name, box(n)),), lambda name, n: element.format(name, *box(n)))


@for_recipe("keypoints")
def cvat_skeletons(data):
    def element_of(name, number):
        joints = zip(JOINTS, pose(number), strict=True)
        points = "".join(
            f'<points label="{joint}" outside="0" occluded="0" points="{x},{y}"/>' for joint, (x, y) in joints
        )
        return f'<skeleton label="{name}">{points}</skeleton>'

    _cvat(data, lambda name, number: ((name, pose(number)),), element_of)


@for_recipe("detect")
def labelme(data):
    for number, name, _ in ROWS:
        data.sample(f"photos/shot_{number}.jpg", ((name, box(number)),))
        shape = {"label": name, "shape_type": "rectangle", "points": [box(number)[:2], box(number)[2:]]}
        image = {"imagePath": f"shot_{number}.jpg", "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
        data.json(f"photos/shot_{number}.json", {"version": "5.4.1", "flags": {}, "shapes": [shape]} | image)


def _label_studio(data, label_of, result_of):
    tasks = []
    for number, name, _ in ROWS:
        data.sample(f"images/shot_{number}.jpg", label_of(name, number))
        result = {"id": f"r{number}", "from_name": "label", "to_name": "image"} | result_of(name, number)
        annotation = {"id": number, "was_cancelled": False, "result": [result]}
        tasks.append(
            {"id": number, "annotations": [annotation], "data": {"image": f"/data/upload/3/shot_{number}.jpg"}}
        )
    data.json("project-3-at-2024-05-06.json", tasks)


@for_recipe("classify")
def label_studio_choices(data):
    _label_studio(data, lambda name, _: name, lambda name, _: {"type": "choices", "value": {"choices": [name]}})


@for_recipe("detect")
def label_studio_boxes(data):
    def result_of(name, number):
        left, top, right, bottom = (100 * at / side for at, side in zip(box(number), (WIDTH, HEIGHT) * 2, strict=True))
        value = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rectanglelabels": [name]}
        return {"type": "rectanglelabels", "original_width": WIDTH, "original_height": HEIGHT, "value": value}

    _label_studio(data, lambda name, number: ((name, box(number)),), result_of)


@for_recipe("video")
def video_table(data):
    _table(data, "labels.csv", "mp4")


@for_recipe("video")
def kinetics(data):
    for split in SPLITS:
        lines = ["label,youtube_id,time_start,time_end,split"]
        for number, name, _ in of(split, ROWS):
            data.sample(f"videos/youtube{number:04}_000005_000015.mp4", name, split)
            lines.append(f"{name},youtube{number:04},5,15,{split}")
        data.text(f"annotations/{split}.csv", lines)


@for_recipe("video")
def ucf101(data):
    lists = {"train": [], "test": []}
    for number, name, split in dealt(CLASSES, train=4, test=4):
        group = f"v_{name}_g{(number - 1) // 4:02}"
        data.sample(f"UCF-101/{name}/{group}_c{number:02}.avi", name, split, group)
        lists[split].append(f"{name}/{group}_c{number:02}.avi" + f" {CLASSES.index(name) + 1}" * (split == "train"))
    for split, lines in lists.items():
        data.text(f"ucfTrainTestlist/{split}list01.txt", lines)
    data.text("ucfTrainTestlist/classInd.txt", [f"{at} {name}" for at, name in enumerate(CLASSES, 1)])


@for_recipe("layout")
def rooms_as_json(data):
    for number, _, split in ROWS:
        data.sample(f"image/shot_{number}.png", ratio(number), split)
        data.json(f"label/shot_{number}.json", room_json(number))
    for split in SPLITS:
        data.text(f"split/{split}.txt", [f"shot_{number}" for number, _, _ in of(split, ROWS)])


@for_recipe("layout")
def rooms_as_text(data):
    for number, _, split in ROWS:
        data.sample(f"{split}/img/shot_{number}.png", ratio(number), split)
        data.text(f"{split}/label_cor/shot_{number}.txt", corner_lines(number))
