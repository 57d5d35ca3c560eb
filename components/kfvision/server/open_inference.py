"""The Open Inference Protocol's REST messages, with the binary tensor extension of Triton and KServe.

Files come as one BYTES tensor. Predictions differ in size and form, so each goes back as JSON in a BYTES tensor.
"""

import json
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError
from starlette.responses import Response

from kfvision.server.bodies import Columns, Row, parse_json, rows_of
from kfvision.server.room import Refusal, too_many_files

JSON_LENGTH = "Inference-Header-Content-Length"
EXTENSIONS = ["binary_tensor_data"]
OUTPUT = "predictions"

_PREFIX_BYTES = 4  # each binary element starts with its length, little-endian
_Name = Annotated[str, Field(max_length=1000)]


class InputTensor(BaseModel, strict=True):
    name: _Name = Field(description="`image` or `video`, or the task's extra input.", examples=["image"])
    shape: list[Annotated[int, Field(ge=0, lt=2**64)]] = Field(max_length=8, description="[FILES] or [FILES, 1].")
    datatype: _Name = Field(description="Always BYTES.", examples=["BYTES"])
    parameters: dict[str, Any] | None = Field(None, description="`binary_data_size`, if it follows the JSON.")
    data: list[Any] | None = Field(None, description="Each file in base64.")


class WantedOutput(BaseModel, strict=True):
    name: _Name = Field(description=f"Always `{OUTPUT}`.", examples=[OUTPUT])
    parameters: dict[str, Any] | None = Field(None, description="`binary_data`, to get it after the JSON.")


class InferenceRequest(BaseModel, strict=True):
    id: _Name | None = Field(None, description="It comes back in the response.")
    parameters: dict[str, Any] | None = Field(None, description="`binary_data_output`, as for one output.")
    inputs: list[InputTensor] = Field(max_length=8)
    outputs: list[WantedOutput] | None = Field(None, max_length=8)


class Wishes(NamedTuple):
    """What a request says about its response."""

    id: str
    is_binary: bool


def read_request(body: bytes, json_length: str | None, columns: Columns) -> tuple[list[Row], Wishes]:
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 20):
        raise Refusal(f"{JSON_LENGTH} must be the number of bytes that the JSON takes.")
    end = int(json_length or 0) or len(body)
    request, rest = _validated(parse_json(body[:end])), memoryview(body)[end:]
    cells: dict[str | None, list[Any]] = {}
    for tensor in request.inputs:
        if tensor.name not in (columns.file, columns.extra) or tensor.datatype != "BYTES" or tensor.name in cells:
            also = f", and may take '{columns.extra}' with JSON for each" if columns.extra else ""
            raise Refusal(
                f"The input '{tensor.name}' of {tensor.datatype} does not fit. The model takes one input "
                f"'{columns.file}' of BYTES, with a whole file in each element{also}."
            )
        if (count := math.prod(tensor.shape)) > columns.most_rows:
            raise too_many_files(columns.most_rows)
        if (size := (tensor.parameters or {}).get("binary_data_size")) is None:
            cells[tensor.name] = _flat(tensor.data or [], len(tensor.shape))
        elif type(size) is int and 0 <= size <= len(rest):
            cells[tensor.name], rest = list(_elements(rest[:size], count)), rest[size:]
        else:
            raise Refusal(f"The binary_data_size of '{tensor.name}' is not that of what follows the JSON.")
        if len(cells[tensor.name]) != count:
            raise Refusal(f"The input '{tensor.name}' does not have the {count} elements of its shape.")
    if rest:
        raise Refusal(f"The body has {len(rest):,} bytes that belong to no input. Check each binary_data_size.")
    return rows_of(cells.get(columns.file, []), cells.get(columns.extra, []), columns), _wishes(request)


def response(name: str, version: int | None, answers: Sequence[str], wishes: Wishes) -> Response:
    output: dict[str, Any] = {"name": OUTPUT, "datatype": "BYTES", "shape": [len(answers)]}
    versioned = {} if version is None else {"model_version": str(version)}
    message = {"model_name": name, **versioned, "id": wishes.id, "outputs": [output]}
    if not wishes.is_binary:
        output["data"] = answers
        return Response(json.dumps(message), media_type="application/json")
    tail = b"".join(len(one).to_bytes(_PREFIX_BYTES, "little") + one for one in map(str.encode, answers))
    output["parameters"] = {"binary_data_size": len(tail)}
    head = json.dumps(message).encode()
    return Response(head + tail, headers={JSON_LENGTH: str(len(head))}, media_type="application/octet-stream")


def model_metadata(name: str, version: int | None, columns: Columns) -> dict[str, Any]:
    def tensors(*names: str | None) -> list[dict[str, Any]]:
        return [{"name": one, "datatype": "BYTES", "shape": [-1]} for one in names if one]

    return {
        "name": name,
        "versions": [] if version is None else [str(version)],
        "platform": "kfvision",
        "inputs": tensors(columns.file, columns.extra),
        "outputs": tensors(OUTPUT),
    }


def _validated(message: Any) -> InferenceRequest:
    try:
        return InferenceRequest.model_validate(message)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the top"
        raise Refusal(f"This is no inference request. At {where:.200}: {first['msg']}.") from None


def _wishes(request: InferenceRequest) -> Wishes:
    is_binary = (request.parameters or {}).get("binary_data_output")
    for output in request.outputs or ():
        if output.name != OUTPUT:
            raise Refusal(f"The model has no output '{output.name}'. Ask for '{OUTPUT}'.")
        is_binary = (output.parameters or {}).get("binary_data", is_binary)
    return Wishes(request.id or str(uuid.uuid4()), is_binary is True)


def _flat(data: list[Any], dimensions: int) -> list[Any]:
    """A tensor's data may be flat, or nested as its shape is."""
    for _ in range(dimensions - 1):
        data = [cell for row in data for cell in (row if isinstance(row, list) else [row])]
    return data


def _elements(content: memoryview, count: int) -> Iterator[bytes]:
    """One more than `count` is enough to tell that there are too many."""
    for _ in range(count + 1):
        if not content:
            return
        end = _PREFIX_BYTES + int.from_bytes(content[:_PREFIX_BYTES], "little")
        if end > len(content):
            raise Refusal("A binary element is cut short. Put its length before each, in 4 bytes, little-endian.")
        yield bytes(content[_PREFIX_BYTES:end])
        content = content[end:]
