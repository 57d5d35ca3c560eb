"""Writes what CVAT, Label Studio and LabelMe export. Every image has 200 x 100 pixels unless a test says otherwise."""

import json
from xml.sax.saxutils import escape

from helpers import write_files


def folder_of(path, files):
    """Lists and dicts are saved as JSON. An image's content is its name, since none is decoded."""

    def content(name, value):
        text = name if value is None else value if isinstance(value, str | bytes) else json.dumps(value)
        return text.encode() if isinstance(text, str) else text

    return write_files(path / "data", {name: content(name, value) for name, value in files.items()})


def images(*names):
    return dict.fromkeys(names)


def cvat(*body, meta="<task><id>4</id><name>yard</name><mode>annotation</mode></task>"):
    head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
    return f"{head}  <meta>{meta}</meta>\n" + "\n".join(body) + "\n</annotations>\n"


def cvat_image(name, *shapes, more=""):
    return f'<image id="0" name="{name}" {more} width="200" height="100">{"".join(shapes)}</image>'


def cvat_box(label="cat", corners=(20, 10, 60, 50), more=""):
    places = " ".join(f'{key}="{value:.2f}"' for key, value in zip(("xtl", "ytl", "xbr", "ybr"), corners, strict=True))
    return f'<box label="{label}" source="manual" occluded="0" {places} {more} z_order="0"></box>'


def cvat_tag(label, **attributes):
    inside = "".join(f'<attribute name="{name}">{value}</attribute>' for name, value in attributes.items())
    return f'<tag label="{label}" source="manual">{inside}</tag>'


def cvat_video(number=1, size=4, start=0, step=1, subset="default", kind="task"):
    return (
        f"<{kind}><id>{number}</id><size>{size}</size><mode>interpolation</mode><subset>{subset}</subset>"
        f"<start_frame>{start}</start_frame><frame_filter>{f'step={step}' * (step > 1)}</frame_filter>"
        f"<original_size><width>200</width><height>100</height></original_size></{kind}>"
    )


def cvat_track(label, frames, outside=None, more=""):
    """The box's left side is at its frame's number."""
    shapes = "".join(
        f'<box frame="{at}" keyframe="1" outside="{int(at == outside)}" xtl="{at}" ytl="10" xbr="60" ybr="50"/>'
        for at in [*frames, *([] if outside is None else [outside])]
    )
    return f'<track id="0" label="{label}" source="manual" {more}>{shapes}</track>'


def cvat_skeleton_labels(name, joints, limbs):
    lines = "".join(f'<line data-type="edge" data-node-from="{one}" data-node-to="{two}"></line>' for one, two in limbs)
    nodes = "".join(
        f'<circle data-node-id="{at}" data-label-name="{one}"></circle>' for at, one in enumerate(joints, 1)
    )
    points = "".join(f"<label><name>{one}</name><type>points</type><parent>{name}</parent></label>" for one in joints)
    return f"<labels><label><name>{name}</name><svg>{escape(lines + nodes)}</svg></label>{points}</labels>"


def region(value, id="r", name="label", **more):
    return {
        "id": id,
        "from_name": name,
        "to_name": "image",
        "original_width": 200,
        "original_height": 100,
        "image_rotation": 0,
        "value": value,
    } | more


def rectangle(label="cat", x=10, y=10, width=20, height=40, rotation=0, **more):
    labels = {"rectanglelabels": [label]} if label else {}
    return region({"x": x, "y": y, "width": width, "height": height, "rotation": rotation} | labels, **more)


def keypoint(label, x, y, **more):
    return region({"x": x, "y": y, "width": 0.3, "keypointlabels": [label]}, **{"id": f"{label}{x}"} | more)


def choice(*chosen, name="choice", kind="choices"):
    return {"id": name, "from_name": name, "to_name": "image", "type": kind, "value": {kind: list(chosen)}}


def annotation(*results, day=1, **more):
    return {
        "id": day,
        "result": list(results),
        "was_cancelled": False,
        "ground_truth": False,
        "updated_at": f"2024-01-0{day}T10:00:00Z",
    } | more


def task(image, *annotations, key="image", **more):
    return {"id": 1, "annotations": list(annotations), "drafts": [], "predictions": [], "data": {key: image}} | more


def minimal(image, annotation_id=1, data=None, **controls):
    """A record of JSON-MIN. A region is its value, with the image's size inside."""

    def flat(result):
        return result["value"] | {"original_width": 200, "original_height": 100}

    values = {name: list(map(flat, one)) if isinstance(one, list) else one for name, one in controls.items()}
    return {"image": image, **(data or {}), "id": 1, **values, "annotator": 1, "annotation_id": annotation_id}


def labelme(image, *shapes, flags=None):
    """A shape is its type, its label, its points and perhaps its group."""
    listed = [
        {"label": label, "points": points, "group_id": group[0] if group else None, "shape_type": kind, "flags": {}}
        for kind, label, points, *group in shapes
    ]
    size = {"imageHeight": 100, "imageWidth": 200}
    return {"version": "5.4.1", "flags": flags or {}, "shapes": listed, "imagePath": image, "imageData": None} | size
