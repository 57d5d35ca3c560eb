"""Small datasets of boxes, as files by path. The images are empty, since finding the labels decodes none."""

import json

from helpers import write_files
from remedies import read_data
from synthetic_boxes import voc_file

LINE = "0 .5 .5 .2 .2"


def xml(name="cat", left=10):
    return voc_file((100, 50), [(name, left, 5, 40, 30)])


def images(*keys):
    return dict.fromkeys(keys, "")


def yolo(*keys, line=LINE):
    return images(*keys) | {key.replace("images", "labels").replace(".jpg", ".txt"): line for key in keys}


def voc(*stems, folder=""):
    return {f"{folder}Annotations/{stem}.xml": xml() for stem in stems} | images(
        *(f"{folder}JPEGImages/{stem}.jpg" for stem in stems)
    )


def coco(objects, classes=None, **extra):
    """`objects` has the classes in each image. A class's box follows from its name, unless `extra` has a bbox."""
    classes = classes or sorted({name for names in objects.values() for name in names})
    annotations = [
        {"image_id": image, "category_id": classes.index(name) + 1, "bbox": [ord(name[0]), 5, 20, 20]} | extra
        for image, names in enumerate(objects.values())
        for name in names
    ]
    listed = [{"id": image, "file_name": name} for image, name in enumerate(objects)]
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return json.dumps({"images": listed, "annotations": annotations, "categories": categories})


def write(folder, files):
    return write_files(folder, {key: text.encode() if isinstance(text, str) else text for key, text in files.items()})


def find(folder, files, *overrides, recipe="detect", given=""):
    return read_data(write(folder, files) / given, recipe, *overrides)


def samples(found):
    """Each image's split, if it has one, and its classes, in a line."""
    return {
        file.entry.key: " ".join(
            [*filter(None, [file.given_split]), *sorted(one["label"] for one in file.label.get("objects", ()))]
        )
        for file in found.files
    }
