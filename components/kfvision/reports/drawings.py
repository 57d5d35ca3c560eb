"""Files with their predictions drawn, for `predict --draw`."""

import io
import posixpath
from collections.abc import Sequence

from kfvision.errors import InputError, printable
from kfvision.storage import open_file, open_store
from kfvision.tasks.protocol import Prediction, Task


class Drawings:
    def __init__(self, folder: str, paths: Sequence[str]) -> None:
        self._store = open_store(folder)
        if self._store.parent().exists(self._store.name):
            raise InputError(f"--draw {folder} is a file. Name a folder.")
        # The suffix keeps a drawing from replacing a photo, and a number parts files of one name.
        self._keys: dict[str, str] = {}
        taken: dict[str, int] = {}
        for path in dict.fromkeys(paths):
            stem = posixpath.splitext(open_file(path)[1])[0]
            count = taken[stem.casefold()] = taken.get(stem.casefold(), 0) + 1
            self._keys[path] = f"{stem}.drawn{count if count > 1 else ''}.jpg"

    def write(self, path: str, content: bytes, task: Task, prediction: Prediction) -> str:
        task.picture(content, prediction, None).save(file := io.BytesIO(), "JPEG", quality=90)
        self._store.write(self._keys[path], file.getvalue())
        return printable(self._store.uri_of(self._keys[path]))
