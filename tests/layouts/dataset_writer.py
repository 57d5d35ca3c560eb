"""Writes small datasets, and keeps beside each what a right reading of it gives."""

import functools
import io
import json
import math
from typing import Any, NamedTuple

from PIL import Image

WIDTH, HEIGHT = 128, 64  # a panorama's shape, so that it serves every task
JOINTS = ["nose", "left_eye", "right_eye"]
ANY = "any group"  # the data allows a group, and does not declare one


class Sample(NamedTuple):
    label: Any  # a class; a tuple of (class, box or joints); or a room's ceiling ratio
    split: str = "train"  # also for a file without a given split
    group: str | None = None


class Writer:
    """`samples` is the right result. `others` are results that are as right, where the data holds a choice."""

    def __init__(self):
        self.files = {}
        self.samples = {}
        self.others = []

    def text(self, path, lines):
        self.files[path] = (lines if isinstance(lines, str) else "".join(f"{line}\n" for line in lines)).encode()

    def json(self, path, content):
        self.text(path, json.dumps(content))

    def media(self, path):
        """Each file differs from all others. Finding a layout decodes nothing, so a video is only a header."""
        suffix = path.rpartition(".")[2].lower()
        self.files[path] = _content(suffix) + path.encode()

    def sample(self, path, label, split="train", group=None):
        self.media(path)
        self.samples[path] = Sample(label, split, group)

    def frames(self, folder, name="{:05}.jpg"):
        for number in range(1, 5):
            self.media(f"{folder}/{name.format(number)}")

    def save(self, folder):
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return folder


@functools.cache
def _content(suffix):
    if suffix in ("mp4", "avi", "webm"):
        return {"mp4": b"\0\0\0\x18ftypisom", "avi": b"RIFF\0\0\0\0AVI LIST", "webm": b"\x1aE\xdf\xa3"}[suffix]
    Image.new("RGB", (WIDTH, HEIGHT)).save(file := io.BytesIO(), "PNG" if suffix == "png" else "JPEG")
    return file.getvalue()


def dealt(classes, **counts):
    """A running number, a class and a split for each sample. The counts are for each class."""
    places = [(name, split) for split, count in counts.items() for _ in range(count) for name in classes]
    return [(number, name, split) for number, (name, split) in enumerate(places, 1)]


def of(split, rows):
    return [row for row in rows if row[2] in split.split()]


def box(number):
    """Another for each number, so that a label on the wrong image shows."""
    left, top = 4 + number % 40 * 2, 4 + number // 40 % 10 * 2
    return left, top, left + 32, top + 32


def pose(number):
    left, top, *_ = box(number)
    return (left + 16, top + 20), (left + 22, top + 8), (left + 10, top + 8)


def ratio(number):
    return round(0.5 + number / 100, 2)


def yolo_line(class_number, number, with_joints=False):
    left, top, right, bottom = box(number)
    values = [(left + right) / 2 / WIDTH, (top + bottom) / 2 / HEIGHT, (right - left) / WIDTH, (bottom - top) / HEIGHT]
    values += [value for x, y in pose(number) for value in (x / WIDTH, y / HEIGHT, 2)] if with_joints else []
    return " ".join(map(str, [class_number, *values]))


def voc_xml(file_name, objects):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    parts = [f"<object><name>{name}</name><bndbox>{corners.format(*at)}</bndbox></object>" for name, at in objects]
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>3</depth></size>"
    return f"<annotation>\n<filename>{file_name}</filename>\n{size}\n{''.join(parts)}\n</annotation>\n"


def coco(rows, classes, with_joints=False):
    """Each row is a file's name, its class, and the number of its box."""
    images, annotations = [], []
    for file_name, name, number in rows:
        left, top, right, bottom = box(number)
        images.append({"id": number, "file_name": file_name, "width": WIDTH, "height": HEIGHT})
        one = {"id": number, "image_id": number, "category_id": classes.index(name) + 1, "iscrowd": 0}
        one["bbox"] = [left, top, right - left, bottom - top]
        if with_joints:
            one |= {"keypoints": [value for x, y in pose(number) for value in (x, y, 2)], "num_keypoints": len(JOINTS)}
        annotations.append(one)
    skeleton = {"keypoints": JOINTS, "skeleton": [[1, 2], [1, 3]]} if with_joints else {}
    categories = [{"id": at, "name": name} | skeleton for at, name in enumerate(classes, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


_FLOOR = [(-2, -1.5), (-2, 1.5), (2, 1.5), (2, -1.5)]


def corner_lines(number):
    """A room's corners in a panorama of 1024 x 512."""
    lines = []
    for x, z in _FLOOR:
        for y in (-ratio(number), 1):
            column, row = math.atan2(x, z) / math.pi + 1, math.atan2(y, math.hypot(x, z)) / math.pi + 0.5
            lines.append(f"{column * 512 - 0.5:.2f} {row * 512 - 0.5:.2f}")
    return lines


def room_json(number):
    points = [{"xyz": [x * 1.6, 0, -z * 1.6]} for x, z in _FLOOR]
    walls = [{"pointsIdx": [at, (at + 1) % 4]} for at in range(4)]
    heights = {"cameraHeight": 1.6, "layoutHeight": 1.6 * (1 + ratio(number))}
    return heights | {"layoutPoints": {"points": points}, "layoutWalls": {"walls": walls}}
