"""A checkpoint is one safetensors file. Its metadata holds the record, and a checksum of that and the tensors."""

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from kfvision.storage import Store
from kfvision.storage.records import Damaged, dump_record, parse_record

if TYPE_CHECKING:
    from torch import Tensor

_RECORD, _CHECKSUM = "kfvision.checkpoint", "sha256"
_NAME = re.compile(r"step-(\d{9})\.safetensors")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.partial|\.tmp[0-9A-Za-z]{6}")


class DamagedCheckpoint(Damaged):
    def __init__(self, uri: str) -> None:
        super().__init__(f"The checkpoint {uri} is damaged or missing. Choose another.")


def key_of(step: int) -> str:
    return f"step-{step:09}.safetensors"


def saved_steps(store: Store) -> list[int]:
    found = (_NAME.fullmatch(entry.key) for entry in store.walk())
    return sorted(int(match[1]) for match in found if match)


def delete_checkpoints(store: Store, but_for: Collection[int] = ()) -> None:
    """With the drafts that a killed save left, ours or safetensors'. Files of other names are a user's."""
    kept = set(map(key_of, but_for))
    for entry in list(store.walk()):
        if entry.key not in kept and (_NAME.fullmatch(entry.key) or _DRAFT.fullmatch(entry.key)):
            store.delete(entry.key)


def under(prefix: str, tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def write_checkpoint(store: Store, key: str, tensors: dict[str, "Tensor"], record: Mapping[str, Any]) -> None:
    """The tensors must be contiguous and on the host. safetensors.torch would check that, holding the GIL."""
    specs = {
        name: TensorSpec(
            dtype=str(one.dtype).removeprefix("torch."), shape=one.shape, data_ptr=one.data_ptr(), data_len=one.nbytes
        )
        for name, one in tensors.items()
    }
    text = dump_record("checkpoint", record)
    with store.writing(key) as path:
        try:
            serialize_file(specs, path, {_RECORD: text, _CHECKSUM: _checksum(tensors, text)})
        except SafetensorError as error:
            raise OSError(str(error).rpartition(": ")[2]) from error


def read_checkpoint_record(store: Store, key: str) -> dict[str, Any] | None:
    """Without torch, and its tensors unverified. None for a safetensors file that is no checkpoint."""
    with store.reading(key) as path, safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get(_RECORD)
    try:
        return None if text is None else parse_record(text, "checkpoint", store.uri_of(key))
    except Damaged as error:
        raise DamagedCheckpoint(store.uri_of(key)) from error


def read_checkpoint(store: Store, key: str, shown_as: str = "") -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    uri = shown_as or store.uri_of(key)
    try:
        with store.reading(key) as path, safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedCheckpoint(uri) from error
    if _checksum(tensors, metadata.get(_RECORD, "")) != metadata.get(_CHECKSUM):
        raise DamagedCheckpoint(uri)
    return tensors, parse_record(metadata[_RECORD], "checkpoint", uri)


def _checksum(tensors: Mapping[str, "Tensor"], text: str) -> str:
    from kfvision.inference.weights import weights_sha256

    return hashlib.sha256((weights_sha256(tensors) + text).encode()).hexdigest()
