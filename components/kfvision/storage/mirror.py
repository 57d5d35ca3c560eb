"""A local folder for files that grow, such as logs. If the store is remote, they are copied to it on request."""

import shutil
import tempfile
import threading
from pathlib import Path

from kfvision.storage.store import Store


class Mirror:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.folder = store.local_path("") if store.is_local else Path(tempfile.mkdtemp(prefix="kfvision-"))
        self._sent_sizes: dict[Path, int] = {}
        self._sending = threading.Lock()

    def send(self) -> None:
        with self._sending:
            for path in () if self._store.is_local else self.folder.glob("*"):
                if path.stat().st_size != self._sent_sizes.get(path):
                    content = path.read_bytes()
                    self._store.write(path.name, content)
                    self._sent_sizes[path] = len(content)

    def close(self) -> None:
        try:
            self.send()
        finally:
            with self._sending:
                if not self._store.is_local:
                    shutil.rmtree(self.folder, ignore_errors=True)
