"""Weights from huggingface.co: fetched once, as safetensors, and read from the workspace after that."""

import hashlib
import logging
import re
import shlex
import zlib
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kfvision.errors import InputError
from kfvision.storage import Store
from kfvision.storage.records import Damaged, read_sound_record, write_record

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"

_PUBLISHED = re.compile(r"[^/]+\.safetensors")
_PIECES = 256  # so many that damage in some hundreds of places still leaves a quarter whole


class NotFetched(InputError):
    """`what` are the arguments of `kfvision fetch` that bring it."""

    def __init__(self, repository: str, cause: str, workspace: str, hint: str = "", what: str = "") -> None:
        self.repository, self.cause, self.what = repository, cause, what
        command = f"kfvision fetch {what or shlex.quote(f'hf-hub:{repository}')} --workspace {shlex.quote(workspace)}"
        super().__init__(
            f"The weights of {repository} are not in {workspace}, and cannot be fetched from huggingface.co ({cause}). "
            f"On a closed site, run `{command}` on a machine that reaches both.{hint} "
            f"Otherwise check the name and the connection{'' if what else ', or set model.pretrained=false'}."
        )


def fetch_weights(repository: str, weights: Store, revision: str | None = None, licence: str | None = None) -> str:
    """The key of the repository's weights in `weights`, fetched unless they have been put there."""
    name = repository.removeprefix("timm/").replace("/", "--")
    key = f"{name}--{revision}.safetensors" if revision else f"{name}.safetensors"
    download = partial(_download, repository, revision, weights)
    if not weights.exists(key):
        keep_weights(weights, key, download().read_bytes(), licence)
        return key
    try:
        checked_sha256(weights, key, licence)
    except Damaged:
        if not _restore(download, weights, key):
            raise
    return key


def keep_weights(weights: Store, key: str, content: bytes, licence: str | None) -> None:
    weights.delete(_record_of(key))
    weights.write(key, content)
    checked_sha256(weights, key, licence)


def checked_sha256(weights: Store, key: str, licence: str | None = None) -> str:
    """A published file has no checksum of its own, so the one of its first use is kept beside it.

    A whole file that differs from the first nearly everywhere is not a damaged one: a person has put it there.
    """
    uri, first = weights.uri_of(key), _first_use(weights, key)
    try:
        content = weights.read(key)
    except OSError as error:
        raise Damaged(f"{uri} cannot be read: {error.strerror}. Replace or delete it.") from error
    sha256 = hashlib.sha256(content).hexdigest()
    if first and first["sha256"] == sha256:
        return sha256
    pieces = _checksums_of_pieces(content)
    if first and 4 * sum(now == then for now, then in zip(pieces, first["pieces"], strict=True)) > _PIECES:
        raise Damaged(
            f"{uri} has changed in part since its first use, so it seems damaged. Put the first file there again. "
            f"If you changed it on purpose, delete {weights.uri_of(_record_of(key))}."
        )
    _check_is_safetensors(weights, key)
    if first:
        log.info("%s has been replaced, so trainings start from the new file.", uri)
    licence = None if first else licence or _timms_licence(key)  # nothing is known of one that has replaced the first
    write_record(weights, _record_of(key), "starting-point", {"sha256": sha256, "pieces": pieces, "licence": licence})
    return sha256


def licence_of(weights: Store, sha256: str) -> str | None:
    """That of the published file with this checksum. It was noted at the first use, so that this needs no timm."""
    for key in sorted(entry.key for entry in weights.walk(lambda *_: True) if _PUBLISHED.fullmatch(entry.key)):
        first = _first_use(weights, key)
        if first.get("sha256") == sha256:
            if "licence" not in first:  # an earlier release noted none
                first["licence"] = _timms_licence(key)
                write_record(weights, _record_of(key), "starting-point", first)
            licence: str | None = first["licence"]
            return licence
    return None


def _timms_licence(key: str) -> str | None:
    name = key.removesuffix(".safetensors")
    if "--" in name:  # another owner's repository
        return None
    from timm.models import get_pretrained_cfg

    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:  # it has no weights with that tag
        return None
    return config.license if config and config.hf_hub_id == f"timm/{name}" else None


def _record_of(key: str) -> str:
    return f"{key}.json"


def _first_use(weights: Store, key: str) -> dict[str, Any]:
    return read_sound_record(weights, _record_of(key), "starting-point") or {}


def _checksums_of_pieces(content: bytes) -> list[int]:
    ends = [len(content) * piece // _PIECES for piece in range(_PIECES + 1)]
    return [zlib.crc32(memoryview(content)[start:end]) for start, end in pairwise(ends)]


def _check_is_safetensors(weights: Store, key: str) -> None:
    try:
        with weights.reading(key) as path:
            safe_open(path, "numpy")
    except SafetensorError as error:
        raise Damaged(f"{weights.uri_of(key)} is not a safetensors file. Replace or delete it.") from error


def _restore(download: Callable[[], Path], weights: Store, key: str) -> bool:
    """Whether the hub still has the very same file. The changed one is kept, since a person may have put it there."""
    first = _first_use(weights, key)
    if not first:
        return False
    try:
        content, changed = download().read_bytes(), weights.read(key)
    except (InputError, OSError):
        return False
    if hashlib.sha256(content).hexdigest() != first["sha256"]:
        return False
    kept_as = f"{key}.changed-{hashlib.sha256(changed).hexdigest()[:8]}"
    weights.write(kept_as, changed)
    weights.write(key, content)
    log.info("%s had changed, and was fetched again. The changed file is now %s.", weights.uri_of(key), kept_as)
    return True


def _download(repository: str, revision: str | None, weights: Store) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    log.info("Fetching the weights of %s from huggingface.co.", repository)
    try:
        with disable_progress_bars():
            return Path(hf_hub_download(repository, WEIGHTS_FILE, revision=revision))
    except Exception as error:  # the client's errors share no base class
        raise NotFetched(repository, type(error).__name__, weights.parent().uri) from error
