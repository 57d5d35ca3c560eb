"""The server's OpenAPI description, and a page of it that needs no script and no network.

The paths read their own bodies, to count them as they arrive. So FastAPI cannot tell their schemas, which are here.
"""

import re
from collections.abc import Collection
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from jinja2 import Environment, PackageLoader

from kfvision import __version__
from kfvision.server.open_inference import InferenceRequest

Schema = dict[str, Any]

_SCHEMAS = "#/components/schemas/"


def _named(name: str) -> Schema:
    return {"$ref": _SCHEMAS + name}


def _text(description: str = "", **more: Any) -> Schema:
    return {"type": "string", "description": description, **more}


def _list(items: Schema, description: str = "") -> Schema:
    return {"type": "array", "items": items, "description": description}


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _json(schema: str, description: str) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": _named(schema)}}}


def _predicting(answer: str, bodies: dict[str, Schema]) -> Schema:
    return {
        "requestBody": {"required": True, "content": {kind: {"schema": schema} for kind, schema in bodies.items()}},
        "responses": {
            "200": _json(answer, "At least one file was predicted."),
            "400": _json("Error", "The request is malformed, or none of its files can be read."),
            "413": _json("Error", "The request is too large, or has too many files."),
            "503": _json("Error", "The server is full, or its model is not loaded yet. Try again."),
        },
    }


_FILE = _text("An image or a video.", format="binary")
_GREY_PIXEL = "UDUgMSAxIDI1NSCA"
_BASE64 = _text("A file in base64, and never a path or an address.", contentEncoding="base64", examples=[_GREY_PIXEL])
_BOXES = "For keypoints: JSON such as [[x1, y1, x2, y2]]."
_COMPONENTS = {
    "Form": _object(
        image=_list(_FILE, "Any number of files. The field may have any name."),
        boxes=_list(_text(), f"{_BOXES} One field for each file."),
    ),
    "Record": _object(
        image=_BASE64,
        video=_text("In place of image, for a video model.", contentEncoding="base64"),
        boxes={"anyOf": [_text(), _list(_list({"type": "number"}))], "description": _BOXES},
    ),
    "Invocation": {
        **_object(
            dataframe_records=_list(_named("Record"), "Send exactly one of these four."),
            dataframe_split=_object("data", columns=_list(_text()), data=_list(_list(_text())))
            | {"description": 'Like {"columns": ["image"], "data": [["BASE64"]]}.'},
            instances=_list(_named("Record")),
            inputs=_object(image=_list(_BASE64), video=_list(_BASE64), boxes=_list(_text()))
            | {"description": 'Like {"image": ["BASE64"]}.'},
        ),
        "oneOf": [{"required": [one]} for one in ("dataframe_records", "dataframe_split", "instances", "inputs")],
    },
    "Answer": _object(
        "predictions",
        "model",
        predictions=_list({"type": "object"}, "For each file, what `kfvision predict` gives, or else an `error`."),
        model=_object("name", "version", name=_text(), version={"type": ["integer", "null"]})
        | {"description": "The `name` and `version` that answered. A bundle that is not registered has no version."},
    ),
    "InferenceResponse": _object(
        *("model_name", "id", "outputs"),
        model_name=_text(),
        model_version=_text(),
        id=_text(),
        outputs=_list({"type": "object"}, "One BYTES tensor, `predictions`, with JSON for each file."),
    ),
    "Error": _object("error", error=_text("The cause, and what to change.")),
}

PREDICT = _predicting("Answer", {"application/octet-stream": _FILE, "multipart/form-data": _named("Form")}) | {
    "parameters": [{"name": "boxes", "in": "query", "schema": _text(), "description": f"{_BOXES} With a single file."}]
}
INVOCATIONS = _predicting("Answer", {"application/json": _named("Invocation")})
INFER = _predicting("InferenceResponse", {"application/json": _named("InferenceRequest")})


def describe(app: FastAPI, open_paths: Collection[str] | None) -> Schema:
    """`open_paths` need no token. None: there is no token."""
    spec = get_openapi(title="kfvision serve", version=__version__, routes=app.routes)
    request = InferenceRequest.model_json_schema(ref_template=_SCHEMAS + "{model}")
    tensors = request.pop("$defs")
    spec["components"] = {"schemas": {**_COMPONENTS, "InferenceRequest": request, **tensors}}
    if open_paths is not None:
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            for name in re.findall(r"{(\w+)}", path):
                parameter = {"name": name, "in": "path", "required": True, "schema": _text()}
                operation.setdefault("parameters", []).append(parameter | {"description": f"The model's {name}."})
                operation["responses"]["404"] = _json("Error", "The server has another model or version.")
            if open_paths is not None and path not in open_paths:
                operation["security"] = [{"token": []}]
                operation["responses"]["401"] = _json("Error", "The bearer token is missing or wrong.")
    return spec


def page(spec: Schema) -> str:
    templates = Environment(loader=PackageLoader("kfvision.server", "."), autoescape=True)
    return templates.get_template("openapi.html.j2").render(spec=spec)
