"""Generated pictures of coloured boxes, and one set of objects saved in each format."""

import json
from random import Random
from xml.sax.saxutils import escape

from PIL import ImageDraw

from helpers import COLOURS, encoded, texture, write_files


def scene(seed, most=3):
    """An image, and its objects as (class, x1, y1, x2, y2)."""
    random = Random(seed)
    image = texture(seed, random.choice((72, 96, 120)), random.choice((72, 96))).point(lambda level: 64 + level // 2)
    objects = []
    for _ in range(random.randint(0, most)):
        width, height, name = random.randint(16, 36), random.randint(16, 36), random.choice(list(COLOURS))
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        ImageDraw.Draw(image).rectangle((left, top, left + width - 1, top + height - 1), COLOURS[name])
        objects.append((name, left, top, left + width, top + height))
    return image, objects


def as_coco(scenes, ids=None):
    ids = ids or {name: number for number, name in enumerate(COLOURS, 1)}
    boxes = [(image, *one) for image, (_, objects) in enumerate(scenes) for one in objects]
    content = {
        "images": [
            {"id": number, "file_name": f"{number}.png", "width": image.width, "height": image.height}
            for number, (image, _) in enumerate(scenes)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, (image, name, x1, y1, x2, y2) in enumerate(boxes)
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }
    return {"labels.json": json.dumps(content, indent=1).encode()}


def voc_file(size, objects, extra=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    parts = (
        f"<object><name>{escape(name)}</name>{extra}<bndbox>{corners.format(*box)}</bndbox></object>\n"
        for name, *box in objects
    )
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n{stated}\n{''.join(parts)}</annotation>\n".encode()


def as_voc(scenes):
    return {f"xml/{number}.xml": voc_file(image.size, objects) for number, (image, objects) in enumerate(scenes)}


def as_yolo(scenes):
    files = {"data.yaml": f"names: {list(COLOURS)}\n".encode()}
    for number, (image, objects) in enumerate(scenes):
        lines = []
        for name, x1, y1, x2, y2 in objects:
            pixels = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            shares = (f"{value / side:.6f}" for value, side in zip(pixels, image.size * 2, strict=True))
            lines.append(f"{list(COLOURS).index(name)} {' '.join(shares)}\n")
        files[f"text/{number}.txt"] = "".join(lines).encode()
    return files


def write_scenes(folder, count, save=as_coco):
    scenes = [scene(seed) for seed in range(count)]
    images = {f"pictures/{number}.png": encoded(image) for number, (image, _) in enumerate(scenes)}
    return write_files(folder, images | save(scenes))
