"""A whole detector of `transformers`, on the hub or in a folder: which revision it is, and what it consists of.

Its description is stored in the workspace and in each recipe that uses it, so only the first use needs the hub.
"""

import hashlib
import json
import logging
import re
import shlex
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, PositiveInt

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.models.hub import WEIGHTS_FILE, NotFetched, fetch_weights, keep_weights
from kfvision.storage import Store, open_store
from kfvision.storage.records import read_sound_record, write_record

log = logging.getLogger(__name__)

PREFIX = "hf-hub:"
CONFIG, PROCESSOR, CARD = "config.json", "preprocessor_config.json", "README.md"

_NEEDED = CONFIG, PROCESSOR, WEIGHTS_FILE
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FOLDER = re.compile(r"\.{0,2}/|\w+://")


class HubCheckpoint(BaseModel):
    """All that is needed to build and feed the model, without its weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    revision: str  # a commit on the hub, or the checksum of a folder's files
    licence: str | None
    labels: tuple[str, ...]  # of the rows of its head
    settings: dict[str, Any]  # the config of `transformers`, less the labels
    has_background: bool  # a softmax over the classes and one more row, and not a sigmoid for each class
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    size: PositiveInt  # the short side that it was published with
    max_size: PositiveInt | None  # the most for its long side; None if images are stretched to a square


# A recipe holds it as one text, because a recipe's YAML would not keep the types of the settings.
CheckpointText = Annotated[
    HubCheckpoint,
    BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value),
    PlainSerializer(lambda checkpoint: json.dumps(checkpoint.model_dump(), sort_keys=True)),
]


def is_hub_detector(name: str) -> bool:
    return name.startswith(PREFIX)


def folder_of(name: str) -> str | None:
    """None for a repository on the hub, and for any other model."""
    place = name.removeprefix(PREFIX)
    return place if is_hub_detector(name) and _FOLDER.match(place) else None


def check_name(name: str) -> None:
    if not (folder_of(name) or _REPOSITORY.fullmatch(name.removeprefix(PREFIX))):
        raise ValueError(
            f"model.name is '{name}'. Write a detector on the hub as {PREFIX}OWNER/NAME, with any revision in "
            f"model.revision, and one in a folder as {PREFIX}./FOLDER"
        )


def check_is_installed(name: str) -> None:
    if not find_spec("transformers"):
        raise InputError(f"{name} needs the package transformers. Install kfvision with its extra: kfvision[hub]")


def find_checkpoint(name: str, revision: str | None, weights: Store) -> HubCheckpoint:
    """A branch means the commit of its first use in this workspace. A folder is read each time."""
    if folder := folder_of(name):
        files, found = _read_folder(name, revision, open_store(folder))
        return _described_once(weights, name, found, lambda: _describe(name, found, files))
    return _described_once(weights, name, revision, lambda: _describe(name, *_download(name, revision, weights)))


def fetch_checkpoint(checkpoint: HubCheckpoint, weights: Store) -> str:
    """The key of its weights in `weights`."""
    if folder := folder_of(checkpoint.name):
        files, _ = _read_folder(checkpoint.name, checkpoint.revision, open_store(folder))
        key = f"folder--{checkpoint.revision}.safetensors"
        keep_weights(weights, key, files[WEIGHTS_FILE], checkpoint.licence)
        return key
    try:
        return fetch_weights(checkpoint.name.removeprefix(PREFIX), weights, checkpoint.revision, checkpoint.licence)
    except NotFetched as error:
        raise _not_fetched(checkpoint.name, checkpoint.revision, error.cause, weights) from error


def _described_once(
    weights: Store, name: str, revision: str | None, describe: Callable[[], HubCheckpoint]
) -> HubCheckpoint:
    def key_of(revision: str | None) -> str:
        return f"detectors/{content_id(name, revision or 'main')}.json"

    if record := read_sound_record(weights, key_of(revision), "starting-point"):
        return HubCheckpoint.model_validate(record["checkpoint"])
    checkpoint = describe()
    for key in {key_of(revision), key_of(checkpoint.revision)}:
        write_record(weights, key, "starting-point", {"checkpoint": checkpoint.model_dump(mode="json")})
    return checkpoint


def _describe(name: str, revision: str, files: Mapping[str, bytes]) -> HubCheckpoint:
    check_is_installed(name)
    from kfvision.models.hub_detector import describe

    return describe(name, revision, files)


def _read_folder(name: str, revision: str | None, store: Store) -> tuple[dict[str, bytes], str]:
    """Its files and their revision, which must be `revision` if that is given."""
    if not store.is_folder():
        raise InputError(f"model.name is '{name}', but {store.uri} is not a folder. Check the path.")
    _check_is_whole(store.uri, store.exists)
    files = {key: store.read(key) for key in (*_NEEDED, CARD) if store.exists(key)}
    found = content_id([hashlib.sha256(files[key]).hexdigest() for key in _NEEDED])
    if revision not in (None, found):
        raise InputError(f"The files in {store.uri} are not those of model.revision. Set that key to null.")
    return files, found


def _download(name: str, revision: str | None, weights: Store) -> tuple[str, dict[str, bytes]]:
    """The commit, and its small files."""
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    repository = name.removeprefix(PREFIX)
    log.info("Looking up %s on huggingface.co.", repository)
    try:
        info = model_info(repository, revision=revision)
        present = {one.rfilename for one in info.siblings or ()}
        with disable_progress_bars():
            files = {
                key: Path(hf_hub_download(repository, key, revision=info.sha)).read_bytes()
                for key in present & {CONFIG, PROCESSOR, CARD}
            }
    except Exception as error:  # the client's errors share no base class
        raise _not_fetched(name, revision, type(error).__name__, weights) from error
    _check_is_whole(repository, present.__contains__)
    return str(info.sha), files


def _check_is_whole(where: str, has: Callable[[str], bool]) -> None:
    for key in _NEEDED:
        if not has(key):
            pickles = " Pickled weights, such as pytorch_model.bin, are never read." if key == WEIGHTS_FILE else ""
            raise InputError(
                f"model.name: {where} has no {key}.{pickles} Choose another detector, or write this one and its image "
                f"processor to a folder with save_pretrained, and name that as {PREFIX}./FOLDER."
            )


def _not_fetched(name: str, revision: str | None, cause: str, weights: Store) -> NotFetched:
    keys = ["-o", f"model.name={name}", *(["-o", f"model.revision={revision}"] if revision else [])]
    what = shlex.join(["detect-pretrained", *keys])
    return NotFetched(name.removeprefix(PREFIX), cause, weights.parent().uri, what=what)
