"""Generated figures of 13 joints, as COCO keypoints.

Left and right differ in one of two ways. With `facing`, a figure is seen from the front or from behind, and only its
face tells which. With `colours`, it faces us, and its left limbs have another colour than its right ones.
"""

import json
import math
from random import Random

import numpy as np
from PIL import ImageDraw

from helpers import encoded, texture, write_files

CHAINS = [
    [f"{side}_{part}" for part in parts]
    for side in ("left", "right")
    for parts in (("shoulder", "elbow", "wrist"), ("hip", "knee", "ankle"))
]
JOINTS = ["head", *(joint for chain in CHAINS for joint in chain)]
LIMBS = [pair for first, middle, last in CHAINS for pair in ((first, middle), (middle, last))]
SIZE = 192, 160


def _pose(random, faces_us):
    """In lengths of the trunk."""
    joints = {"head": np.array([random.uniform(-0.1, 0.1), -0.85])}
    for first, *rest in CHAINS:
        outwards, is_arm = 1 if first.startswith("left") == faces_us else -1, "shoulder" in first
        place = joints[first] = np.array([0.3 * outwards, -0.5] if is_arm else [0.2 * outwards, 0.5])
        angle = random.uniform(0.2, 2.3) if is_arm else random.uniform(0, 0.8)
        for joint in rest:
            place = joints[joint] = place + 0.55 * np.array([outwards * math.sin(angle), math.cos(angle)])
            angle += random.uniform(-0.2, 1) if is_arm else random.uniform(-0.5, 0.3)
    return joints


def figure(seed, differ_by):
    random = Random(seed)
    faces_us, unit, tilt = (
        differ_by == "colours" or random.random() < 0.5,
        random.uniform(26, 36),
        random.uniform(-0.3, 0.3),
    )
    turn = unit * np.array([[math.cos(tilt), -math.sin(tilt)], [math.sin(tilt), math.cos(tilt)]])
    centre = random.uniform(60, 132), random.uniform(66, 90)
    joints = {name: tuple(turn @ place + centre) for name, place in _pose(random, faces_us).items()}
    draw = ImageDraw.Draw(image := texture(seed, *SIZE).point(lambda level: 40 + level // 3))
    clothes = tuple(random.randint(150, 255) for _ in "rgb")
    draw.polygon([joints[name] for name in ("left_shoulder", "right_shoulder", "right_hip", "left_hip")], clothes)
    for ends in LIMBS:
        colour = clothes if differ_by == "facing" else "red" if ends[0].startswith("left") else "cyan"
        draw.line([joints[end] for end in ends], colour, round(unit / 6))
        draw.circle(joints[ends[1]], unit / 8, colour)
    draw.circle(joints["head"], unit / 4, "bisque" if faces_us else "black")
    return image, joints, unit


def write_figures(folder, count, differ_by="facing"):
    files, images, annotations = {}, [], []
    for number in range(count):
        image, joints, unit = figure(number, differ_by)
        points = np.array([joints[name] for name in JOINTS]) + 0.5  # Pillow draws at the pixels' centres
        low, high = points.min(0) - unit / 4, points.max(0) + unit / 4
        files[f"{number}.jpg"] = encoded(image, "JPEG", quality=92)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": SIZE[0], "height": SIZE[1]})
        keypoints = np.column_stack([points, np.full(len(points), 2)]).round(2).ravel().tolist()
        annotations.append(
            {"id": number, "image_id": number, "category_id": 1, "bbox": [*low, *(high - low)], "keypoints": keypoints}
        )
    skeleton = [[JOINTS.index(end) + 1 for end in ends] for ends in LIMBS]
    categories = [{"id": 1, "name": "figure", "keypoints": JOINTS, "skeleton": skeleton}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_files(folder, files | {"keypoints.json": json.dumps(content).encode()})
