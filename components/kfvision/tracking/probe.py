"""Writes a small file among the artifacts, reads it back, and takes it away again."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kfvision.errors import KfvisionError
from kfvision.tracking.artifact_roots import folder_of, repository_at
from kfvision.tracking.client import set_quiet_defaults, shown
from kfvision.tracking.waiting import timeout_s, within

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository


class ProbeFailed(KfvisionError):
    """The message is only the cause."""


def probe(location: str, server: str | None = None) -> None:
    if folder := folder_of(location):
        # Missing folders are not made: taking them away again could trip another run that is starting.
        with probe_in(next(filter(os.path.lexists, (folder, *folder.parents)))):
            return
    set_quiet_defaults()
    try:
        repository = repository_at(location, server)
        within(2 * timeout_s(), lambda: _round_trip(repository))  # botocore alone would wait five minutes
    except Exception as error:  # MLflow passes on those of each artifact store
        raise ProbeFailed(shown(error)) from None


@contextmanager
def probe_in(folder: Path) -> Iterator[str]:
    """Gives the name of a new subfolder, which holds the file until the block ends. It needs no MLflow."""
    name = _new_name()
    file, made = folder / name / name, []
    try:
        try:
            made = [parent for parent in file.parents if not parent.exists()]
            file.parent.mkdir(parents=True)
            file.write_text(name)
            _check_content(file, name)
        except OSError as error:
            raise ProbeFailed(error.strerror or str(error)) from None
        yield name
    finally:
        with suppress(OSError):
            file.unlink()
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def _round_trip(repository: "ArtifactRepository") -> None:
    name = _new_name()
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        (file := Path(scratch, name)).write_text(name)
        repository.log_artifact(str(file))
        file.unlink()
        try:
            _check_content(Path(repository.download_artifacts(name, scratch)), name)
        finally:
            with suppress(Exception):  # a model can be stored without the right to delete
                repository.delete_artifacts(name)


def _check_content(file: Path, name: str) -> None:
    if file.read_bytes() != name.encode():
        raise OSError("it does not give back what was written")


def _new_name() -> str:
    return f"kfvision-check-{uuid.uuid4().hex}"
