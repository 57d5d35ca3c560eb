"""Renders the report: one HTML file that loads nothing from elsewhere."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from jinja2 import Environment, StrictUndefined

from kfvision.reports.gallery import Picture

_LISTED_FILES = 200


def render_report(summary: Mapping[str, Any], pictures: Sequence[Picture] = ()) -> str:
    """`summary` has the parts of `kfvision run --json`."""
    template = (resources.files("kfvision.reports") / "report.html.j2").read_text("utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(summary, pictures=pictures, listed_files=_LISTED_FILES)
