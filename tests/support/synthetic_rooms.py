"""Rendered rooms of 4 to 10 corners, with textures, pictures and a rug. It shares no code with the task."""

import json
from random import Random

import numpy as np
import shapely
from PIL import Image

from helpers import encoded, texture, write_files

CAMERA_M = 1.6


def plan(seed, roams=True):
    """A rectangle with up to three of its corners cut out, as (x, z) around the camera; and the ceiling above it.

    A camera that roams stands anywhere in the room, so corners may hide others.
    """
    random = Random(seed)
    (left, right), (back, front) = ((-random.uniform(1, 3), random.uniform(1, 3)) for _ in "xz")
    cut, floor = random.sample(range(4), seed % 4), []
    for number, (x, z) in enumerate([(left, back), (left, front), (right, front), (right, back)]):
        inner_x, inner_z = x * random.uniform(0.4, 0.75), z * random.uniform(0.4, 0.75)
        notch = [(inner_x, z), (inner_x, inner_z), (x, inner_z)]
        floor += [(x, z)] if number not in cut else notch[::-1] if number % 2 else notch
    camera, free = (0, 0), shapely.Polygon(floor).buffer(-0.5)
    while roams and not shapely.contains_xy(
        free, *(camera := (random.uniform(left, right), random.uniform(back, front)))
    ):
        pass
    return np.array(floor) - camera, random.uniform(0.5, 1.1)


def trace(floor, ratio, height):
    """For each pixel, what it shows (0 the floor, 1 the ceiling, then the walls), and the x, y and z of that point."""
    turn = ((np.arange(2 * height) + 0.5) / height - 1) * np.pi
    ray, reach, wall = np.stack([np.sin(turn), np.cos(turn)], 1), np.full(2 * height, np.inf), np.zeros(2 * height, int)
    for number, (start, end) in enumerate(zip(floor, np.roll(floor, -1, 0), strict=True), 2):
        systems = np.stack([ray, np.broadcast_to(start - end, ray.shape)], 2)
        distance, share = (np.linalg.inv(systems) @ start).T
        is_nearer = (distance > 0) & (distance < reach) & (share >= 0) & (share <= 1)
        reach[is_nearer], wall[is_nearer] = distance[is_nearer], number
    slope = np.tan(((np.arange(height)[:, None] + 0.5) / height - 0.5) * np.pi)
    level = np.where(slope > 0, 1, -ratio) / slope
    reach, shown = np.minimum(level, reach), np.where(level < reach, slope < 0, wall)
    return shown, reach * ray[:, 0], reach * slope, reach * ray[:, 1]


def render(seed, height=256):
    random, (shown, x, y, z) = np.random.RandomState(seed), trace(*plan(seed), height)
    pixels, paint, grain = (
        np.zeros((*shown.shape, 3)),
        random.uniform(90, 230, 3),
        np.array(texture(seed, 128, 128)) - 128.0,
    )
    for surface in np.unique(shown):
        on = shown == surface
        u, v = (x[on], z[on]) if surface < 2 else (x[on] + z[on], y[on])
        base = random.uniform(50, 230, 3) if surface < 2 else paint * random.uniform(0.7, 1.1)
        stripes = np.sign(np.sin(u * random.uniform(4, 16)))[:, None] * random.uniform(0, 14)
        colours = (
            base
            + stripes
            + grain[tuple((np.array([u, v]) * random.uniform(15, 50)).astype(int) % 128)] * random.uniform(0.1, 0.4)
        )
        middle = random.choice(u), random.uniform(-0.3, 0.3)
        colours[(abs(u - middle[0]) < 0.3) & (abs(v - middle[1]) < random.uniform(0.1, 0.4))] = random.uniform(
            0, 255, 3
        )
        pixels[on] = colours
    light = 1.15 - 0.08 * np.sqrt(x**2 + y**2 + z**2)
    return Image.fromarray((pixels * light[..., None]).clip(0, 255).astype(np.uint8))


def as_json(floor, ratio):
    points = [{"xyz": [x * CAMERA_M, 0, -z * CAMERA_M]} for x, z in floor]
    walls = [{"pointsIdx": [at, (at + 1) % len(points)]} for at in range(len(points))]
    heights = {"cameraHeight": CAMERA_M, "layoutHeight": CAMERA_M * (1 + ratio)}
    return json.dumps(
        heights | {"layoutPoints": {"points": points}, "layoutWalls": {"walls": walls}}, indent=1
    ).encode()


def as_text(floor, ratio, height=512):
    lines = []
    for x, z in floor:
        for y in (-ratio, 1):
            column, row = (
                (np.arctan2(x, z) / np.pi + 1) * height,
                (np.arctan2(y, np.hypot(x, z)) / np.pi + 0.5) * height,
            )
            lines.append(f"{column - 0.5:.3f} {row - 0.5:.3f}\n")
    return "".join(lines).encode()


def write_rooms(folder, count, height=256):
    for seed in range(count):
        image = encoded(render(seed, height), "JPEG", quality=90)
        write_files(folder, {f"image/{seed}.jpg": image, f"label/{seed}.json": as_json(*plan(seed))})
    return folder
