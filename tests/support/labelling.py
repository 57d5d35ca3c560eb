"""Models with random weights for `suggest`, and what each tool exports once people have accepted its answers."""

import json
from pathlib import Path
from xml.etree.ElementTree import SubElement, fromstring, tostring

import numpy as np
import torch

from kfvision.inference.weights import write_bundle
from kfvision.storage import open_store


def random_model(task, classes, folder):
    torch.manual_seed(0)
    weights, keys = task.method(classes).build_model().state_dict(), np.zeros((0, 32), np.uint8)
    write_bundle(open_store(str(folder)), weights, task.recipe.model_dump(mode="json"), classes, keys, {})
    return str(folder)


def export(written, done=slice(None)):
    """Into the round's folder. People have got to the files in `done`, and changed nothing."""
    output, folder = Path(written["output"]), Path(written["folder"])
    if written["tool"] == "cvat":
        labels = json.loads(Path(written["settings"]).read_text())
        (folder / "annotations.xml").write_bytes(from_cvat(output.read_bytes(), labels, done))
    else:
        (folder / "project-1.json").write_text(json.dumps(from_label_studio(json.loads(output.read_text()), done)))
    return folder


def from_label_studio(tasks, done=slice(None)):
    tasks = [{"id": at, "annotations": [], "drafts": []} | task for at, task in enumerate(tasks)]
    for task in tasks[done]:
        task["annotations"] = [{"result": task["predictions"][0]["result"], "was_cancelled": False}]
    return tasks


def from_cvat(content, labels, done=slice(None)):
    """It refuses a label that the task lacks, and calls all that it imports "file"."""
    root, kinds = fromstring(content), {one["name"]: one["type"] for one in labels}
    root.find("meta").clear()
    listed = SubElement(SubElement(root.find("meta"), "task"), "labels")
    for own in labels:
        for one in (own, *own.get("sublabels", ())):
            label = SubElement(listed, "label")
            for tag, text in {
                "name": one["name"],
                "svg": one.get("svg"),
                "parent": one is not own and own["name"],
            }.items():
                if text:
                    SubElement(label, tag).text = text
    for shape in root.iterfind("image/*"):
        assert kinds[shape.get("label")] == {"box": "rectangle"}.get(shape.tag, shape.tag)
        shape.set("source", "file")
    for image in root.findall("image")[done]:
        image.remove(image.find("tag[@label='kfvision: unchecked']"))
    return tostring(root)
