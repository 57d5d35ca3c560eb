"""Label Studio's tasks, with the model's answers as predictions, and the labelling config that they fit."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

from kfvision.data.labels.rounds import SKELETON
from kfvision.errors import printable
from kfvision.review.labelling_tool import Filled, LabellingTool, xml_of
from kfvision.storage import Store

# A project shows only the predictions of the version that it met first, so every round must have the same.
_VERSION = "kfvision"
_LABEL, _JOINT = "label", "joint"


class LabelStudio(LabellingTool):
    name, title = "label-studio", "Label Studio"

    @staticmethod
    def is_untouched(content: bytes) -> bool:
        try:
            return all(
                task.keys() == {"data", "meta", "predictions"} and task["meta"]["written_by"] == _VERSION
                for task in json.loads(content) or [None]
            )
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            return False

    def settings(self) -> bytes:
        view, noun = Element("View"), self.medium.noun

        def add(control: str, name: str, item: str, values: Sequence[str], **options: str) -> None:
            element = SubElement(view, control, {"name": name, "toName": noun} | options)
            for value in values:
                shown = value.replace("$", "\u200b$\u200b")  # else it would name a task's data. The alias is saved
                SubElement(element, item, {"value": shown} | ({"alias": value} if shown != value else {}))

        if self.kind in ("class", "tags"):
            how = {"choice": "single-radio", "required": "true"} if self.kind == "class" else {"choice": "multiple"}
            add("Choices", _LABEL, "Choice", self.classes, showInline="true", **how)
        else:
            add("RectangleLabels", _LABEL, "Label", self.classes)
        if self.kind == "poses":
            add("KeyPointLabels", _JOINT, "Label", self.joints)
        SubElement(view, noun.capitalize(), name=noun, value=f"${noun}")
        return xml_of(view)

    def write(self, files: Sequence[Filled], copies: Store, url: str) -> bytes:
        meta = {"written_by": _VERSION} | (
            {SKELETON: {"joints": self.joints, "limbs": self.limbs}} if self.joints else {}
        )
        tasks = []
        for file in files:
            prediction = {"model_version": _VERSION, "score": 1 - file.uncertainty, "result": list(self._results(file))}
            data = {self.medium.noun: _address(file.name, copies, url)}
            tasks.append({"data": data, "meta": meta, "predictions": [prediction] if self.kind else []})
        return json.dumps(tasks, indent=1).encode()

    def steps(self, output: str, settings: str, copies: Store, url: str) -> list[str]:
        config = f"paste {settings} into its labelling interface" if settings else "give it a labelling interface"
        if url:
            storage = f"Check that it can open the files under {url}"
        elif copies.is_local:
            storage = (
                f"Add a source storage of local files for {printable(copies.uri)}, and do not sync it. "
                "Label Studio must run with LOCAL_FILES_SERVING_ENABLED=true"
            )
        else:
            storage = f"Add an S3 source storage for {printable(copies.uri)}, and do not sync it"
        return [
            f"In Label Studio, make a project, and {config}",
            storage,
            f"Import {output}, and correct and submit each task",
            f"Export as JSON, into {printable(copies.parent().uri)}",
        ]

    def _results(self, file: Filled) -> Iterator[dict[str, Any]]:
        width, height = file.size

        def result(name: str, control: str, kind: str, labels: list[str], **place: float) -> dict[str, Any]:
            about = {"id": name, "from_name": control, "to_name": self.medium.noun, "type": kind}
            size = {"original_width": width, "original_height": height, "image_rotation": 0} if place else {}
            return about | size | {"value": place | {kind: labels}}

        if self.kind in ("class", "tags"):
            if file.marks:
                yield result("classes", _LABEL, "choices", [mark.label for mark in file.marks])
            return
        for at, (label, box, joints) in enumerate(file.marks):
            left, top, right, bottom = (100 * value / side for value, side in zip(box, file.size * 2, strict=True))
            place = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
            yield result(f"box{at}", _LABEL, "rectanglelabels", [label], **place)
            for number, (joint, (x, y)) in enumerate(joints.items()):
                place = {"x": 100 * x / width, "y": 100 * y / height, "width": 0.5}
                yield result(f"joint{at}-{number}", _JOINT, "keypointlabels", [joint], **place) | {
                    "parentID": f"box{at}"
                }


def _address(name: str, copies: Store, url: str) -> str:
    if not url and copies.is_local:
        url = "/data/local-files/?d=" + quote(os.fsencode(copies.uri).lstrip(b"/"))
    url = url or "s3://" + copies.uri.partition("://")[2]  # OBS is reached as S3, with its own endpoint
    is_web = url.lower().startswith(("/", "http:", "https:"))
    return f"{url.rstrip('/')}/{quote(name) if is_web else name}"
