"""A page of pictures with a few lines under each, as review, suggest and drift write it. It loads nothing else."""

import base64
import io
from collections.abc import Sequence
from typing import Literal, NamedTuple

from PIL import Image

from kfvision.errors import printable
from kfvision.identity import content_id
from kfvision.reports.rendering import template
from kfvision.workspace import Workspace, mark_in_use

_SIDE = 640


class Card(NamedTuple):
    jpeg_base64: str  # empty if the file can no longer be read
    path: str
    lines: Sequence[str]  # the first is bold


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Gallery(NamedTuple):
    title: str
    headline: str  # the answer, in a sentence
    tone: Literal["good", "doubtful", "bad"]
    paragraphs: Sequence[str]
    heading: str  # of the cards
    cards: Sequence[Card]
    table: Table | None = None
    is_large: bool = False  # for pictures with small marks


def card(picture: Image.Image | None, path: str, *lines: str) -> Card:
    file = io.BytesIO()
    if picture:
        picture.thumbnail((_SIDE, _SIDE))
        picture.save(file, "JPEG", quality=85)
    return Card(base64.b64encode(file.getvalue()).decode(), printable(path), lines)


def write_gallery(workspace: Workspace, gallery: Gallery) -> str:
    """Gives its address."""
    page = template("gallery.html.j2").render(gallery._asdict())
    store = workspace.page(content_id(page))
    mark_in_use(store)
    store.write("page.html", page.encode(errors="backslashreplace"))
    return store.uri_of("page.html")
