"""A round of labelling: the file that a tool imports, and beside it a folder with the chosen files and the settings.

The files are copied, so that the tool needs no way into an archive or into all of the data, and so that the folder can
join the labelled data once it has the tool's export.
"""

import hashlib
import logging
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from kfvision.data.labels.rounds import SETTINGS
from kfvision.errors import InputError, printable
from kfvision.media import IMAGES, Medium
from kfvision.media.images import open_header, upright_header
from kfvision.review.for_cvat import ZIP, Cvat
from kfvision.review.for_label_studio import LabelStudio
from kfvision.review.labelling_tool import NOT_IN_XML, Filled, LabellingTool
from kfvision.storage import open_file
from kfvision.tasks.prelabeller import Mark

log = logging.getLogger(__name__)

_TOOLS: dict[str, type[LabellingTool]] = {".json": LabelStudio, ".xml": Cvat}
_COPIES = "images"  # as in an export of CVAT, which may be unpacked over them
# What XML, a URL or a folder cannot hold, or would hold as something else.
_ODD = re.compile(rf"[{NOT_IN_XML}\\%?#]|(^|/)[./\s]|\s($|/)|[^/]{{200}}")
_LONGEST_NAME = 255
_IN_BROWSERS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".avif", ".mp4", ".m4v", ".webm")


class Round:
    """Making one checks that the output may be written."""

    def __init__(self, output: str) -> None:
        self._store, self._key = open_file(output or ".")
        stem, suffix = posixpath.splitext(self._key)
        if not output or suffix.lower() not in _TOOLS or self._store.child(self._key).is_folder():
            raise InputError(
                f"--output is '{printable(output)}'. Name a file that ends in .json for Label Studio, or in .xml for "
                "CVAT, such as round1.json."
            )
        self.tool_type, self.uri = _TOOLS[suffix.lower()], self._store.uri_of(self._key)
        self._folder = self._store.child(f"{stem}-{self.tool_type.name}")
        self._copies, self._settings = self._folder.child(_COPIES), SETTINGS[self.tool_type.name]
        self._files: list[Filled] = []
        self._taken: set[str] = set()
        self._check_holds_no_work()

    def add(self, path: str, content: bytes, medium: Medium, marks: Sequence[Mark], uncertainty: float) -> str:
        """Copies the file, and gives the copy's address."""
        name = self._name_for(path, content, medium)
        self._taken.add(_folded(name))
        self._copies.write(name, content)
        height, width, _ = upright_header(content) if medium is IMAGES else (0, 0, 0)
        inside = [one for mark in marks if (one := _within(mark, width, height))]
        self._files.append(Filled(name, (width, height), inside, uncertainty))
        return self._copies.uri_of(name)

    def finish(self, tool: LabellingTool, url: str) -> dict[str, Any]:
        """The output comes last. Gives the round's part of the JSON."""
        self._check_holds_no_work()  # again, since predicting may have taken hours
        if tool.kind:
            self._folder.write(self._settings, tool.settings())
        self._store.write(self._key, tool.write(self._files, self._copies, url))
        unshown = [one.name for one in self._files if not one.name.lower().endswith(_IN_BROWSERS)]
        if unshown and isinstance(tool, LabelStudio):
            log.warning("Files that a browser may not show: %d, such as %s.", len(unshown), unshown[0])
        output, folder = printable(self.uri), printable(self._folder.uri)
        settings = f"{folder}/{self._settings}" if tool.kind else ""
        steps = tool.steps(output, settings, self._copies, url)
        steps += ["Move that folder into the labelled data, and run the training again"] * bool(tool.kind)
        return {"tool": tool.name, "output": output, "folder": folder, "settings": settings or None, "steps": steps}

    def _check_holds_no_work(self) -> None:
        remedy = "Name another --output."
        content = self._store.read(self._key) if self._store.exists(self._key) else b""
        if content.strip() and not self.tool_type.is_untouched(content):
            raise InputError(
                f"--output {printable(self.uri)} exists, and may hold people's labels: it is not as suggest wrote it. "
                f"{remedy}"
            )
        if self._store.exists(self._folder.name):
            raise InputError(
                f"{printable(self._folder.uri)} is a file, and the round's folder needs its name. {remedy}"
            )
        for entry in self._folder.walk(lambda key, _: key == _COPIES):
            if entry.key not in (self._settings, ZIP) and not entry.key.startswith((".", f"{_COPIES}/")):
                raise InputError(
                    f"{printable(self._folder.uri)} holds {printable(entry.key)}, so it may be a round that was "
                    f"labelled. {remedy}"
                )

    def _name_for(self, path: str, content: bytes, medium: Medium) -> str:
        """Its own path if that will do, so that an export also fits the original files."""
        is_plain = medium.has_suffix(path) and not _ODD.search(path) and len(path.encode()) <= _LONGEST_NAME
        is_free = is_plain and _folded(path) not in self._taken
        if is_free and (not self._copies.exists(path) or self._copies.read(path) == content):
            return path
        stem, suffix = posixpath.splitext(posixpath.basename(path))
        if not medium.has_suffix(path):
            suffix = f".{open_header(content).format}".lower().replace("mpo", "jpg") if medium is IMAGES else ".mp4"
        stem = re.sub(r"[^\w-]", "_", stem)[:40]
        return f"{stem}-{hashlib.sha256(content).hexdigest()[:16]}{suffix}"


def _folded(name: str) -> str:
    """Some file systems tell no more apart."""
    return unicodedata.normalize("NFC", name).casefold()


def _within(mark: Mark, width: int, height: int) -> Mark | None:
    """In hundredths of a pixel, which both tools keep. None if nothing of its box is left."""

    def placed(values: Sequence[float]) -> list[float]:
        return [round(min(max(value, 0), (width, height)[at % 2]), 2) for at, value in enumerate(values)]

    box = placed(mark.box)
    if box and (box[2] <= box[0] or box[3] <= box[1]):
        return None
    return Mark(mark.label, box, {name: placed(at) for name, at in mark.joints.items()})
