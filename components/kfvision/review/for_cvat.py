"""The model's answers as "CVAT for images 1.1", the labels that they fit, and a zip that makes the task."""

import json
import math
import re
import zipfile
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring

from kfvision.data.labels.rounds import NOTHING, UNCHECKED
from kfvision.errors import InputError, printable
from kfvision.media import IMAGES
from kfvision.review.labelling_tool import Filled, LabellingTool, xml_of
from kfvision.storage import Store
from kfvision.tasks.prelabeller import Mark, Prelabeller

ZIP = "images.zip"

_START = b"<annotations>\n  <version>1.1</version>\n  <meta>\n    <written_by>kfvision<"
_LONGEST_NAME = 64
# If no image has the name, CVAT gives the shapes to the frame with this id. No task has that many, so it stops.
_FIRST_ID = 10**9


class Cvat(LabellingTool):
    name, title = "cvat", "CVAT"

    def __init__(self, prelabeller: Prelabeller, classes: Sequence[str]) -> None:
        super().__init__(prelabeller, classes)
        remedy = "Give an --output that ends in .json, for Label Studio."
        if self.medium is not IMAGES:
            raise InputError(f"CVAT cannot give each of several videos a class. {remedy}")
        for name in (*(label["name"] for label in self._labels()), *self.joints):
            if len(name) > _LONGEST_NAME:
                raise InputError(f"CVAT cannot hold the name '{name}', of over {_LONGEST_NAME} characters. {remedy}")
        for name in self.joints:
            if re.search('[<>&"]', name):  # it matches them, unescaped, in the skeleton's drawing
                raise InputError(f"CVAT cannot hold a joint with the name '{name}'. {remedy}")

    @staticmethod
    def is_untouched(content: bytes) -> bool:
        try:
            images = fromstring(content).findall("image") if content.startswith(_START) else []
        except ParseError:
            return False
        are_unchecked = (image.find(f"tag[@label='{UNCHECKED}']") is not None for image in images)
        return bool(images) and (all(are_unchecked) or not any(map(len, images)))  # some tasks fill in nothing

    def settings(self) -> bytes:
        return json.dumps(self._labels(), indent=1, ensure_ascii=False).encode()

    def write(self, files: Sequence[Filled], copies: Store, url: str) -> bytes:
        with copies.parent().writing(ZIP) as path, zipfile.ZipFile(path, "w") as archive:
            for file in files:  # an upload of single files would lose their folders
                archive.writestr(zipfile.ZipInfo(file.name), copies.read(file.name))
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        root.append(self._meta())
        for number, (name, (width, height), marks, _) in enumerate(files, _FIRST_ID):
            image = SubElement(root, "image", id=str(number), name=name, width=str(width), height=str(height))
            for group, mark in enumerate(marks, 1):
                self._add(image, mark, group)
            for tag in [NOTHING] * (not marks) + [UNCHECKED] if self.kind else ():
                SubElement(image, "tag", label=tag, source="auto")
        return xml_of(root)

    def steps(self, output: str, settings: str, copies: Store, url: str) -> list[str]:
        folder = copies.parent()
        make = f"In CVAT, make a task of {printable(folder.uri_of(ZIP))}"
        if not settings:
            return [f"{make}, and label it"]
        return [
            f"{make}, with {settings} as its raw labels",
            f"Upload {output} as its annotations, in the format CVAT 1.1",
            f"Correct each image, and delete its tag '{UNCHECKED}'",
            f"Export as CVAT for images 1.1, and unpack that into {printable(folder.uri)}",
        ]

    def _labels(self) -> list[dict[str, Any]]:
        def label(name: str, kind: str) -> dict[str, Any]:
            return {"name": name, "type": kind, "attributes": []}

        if self.kind == "poses":
            parts = {"sublabels": [label(name, "points") for name in self.joints], "svg": self._drawing()}
            own = [label(name, "skeleton") | parts for name in self.classes]
            own += [label(_box_of(name), "rectangle") for name in self.classes]
        else:
            own = [label(name, "rectangle" if self.kind == "boxes" else "tag") for name in self.classes]
        return [*own, *[label(NOTHING, "tag")] * (self.kind != "class"), label(UNCHECKED, "tag")]

    def _meta(self) -> Element:
        """CVAT skips it, but other readers of the format need the labels."""
        meta = Element("meta")
        SubElement(meta, "written_by").text = "kfvision"
        listed = SubElement(SubElement(meta, "task"), "labels")
        for own in self._labels():
            for one in (own, *(part | {"parent": own["name"]} for part in own.get("sublabels", ()))):
                label = SubElement(listed, "label")
                for key in (key for key in ("name", "type", "parent", "svg") if key in one):
                    SubElement(label, key).text = one[key]
        return meta

    def _drawing(self) -> str:
        """A new skeleton starts in this shape, a ring. It is also where CVAT keeps the limbs."""
        numbers = {name: at for at, name in enumerate(self.joints, 1)}
        turns = {name: math.tau * at / len(numbers) for at, name in enumerate(numbers)}
        x = {name: f"{50 + 40 * math.sin(turn):.1f}" for name, turn in turns.items()}
        y = {name: f"{50 - 40 * math.cos(turn):.1f}" for name, turn in turns.items()}
        lines = (
            f'<line x1="{x[one]}" y1="{y[one]}" x2="{x[two]}" y2="{y[two]}" data-type="edge" '
            f'data-node-from="{numbers[one]}" data-node-to="{numbers[two]}"></line>'
            for one, two in self.limbs
        )
        circles = (
            f'<circle r="0.75" cx="{x[name]}" cy="{y[name]}" data-type="element node" data-element-id="{at}" '
            f'data-node-id="{at}" data-label-name="{name}"></circle>'
            for name, at in numbers.items()
        )
        return "\n".join([*lines, *circles])

    def _add(self, image: Element, mark: Mark, group: int) -> None:
        if not mark.box:
            SubElement(image, "tag", label=mark.label, source="auto")
            return
        corners = {name: f"{value:.2f}" for name, value in zip(("xtl", "ytl", "xbr", "ybr"), mark.box, strict=True)}
        box = SubElement(image, "box", corners, label=mark.label, source="auto", occluded="0")
        if self.kind != "poses":
            return
        box.attrib |= {"label": _box_of(mark.label), "group_id": str(group)}
        skeleton = SubElement(image, "skeleton", label=mark.label, source="auto", group_id=str(group))
        middle = sum(mark.box[::2]) / 2, sum(mark.box[1::2]) / 2
        for name in self.joints:
            place, is_outside = "{:.2f},{:.2f}".format(*mark.joints.get(name, middle)), name not in mark.joints
            SubElement(skeleton, "points", label=name, points=place, outside=f"{is_outside:d}", occluded="0")


def _box_of(name: str) -> str:
    """A skeleton's label can be no rectangle's. Read back, a box takes the class of the skeleton in its group."""
    return f"{name} (box)"
