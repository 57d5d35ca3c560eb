"""One module for each pipeline step: URIs and values in, a result out. A step first looks for its result."""

from typing import Any, NamedTuple


class StepResult(NamedTuple):
    uri: str  # for the next step
    summary: dict[str, Any]  # this step's parts of the JSON output
