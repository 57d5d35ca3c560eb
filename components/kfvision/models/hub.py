"""Weights from huggingface.co: fetched once, as safetensors, and read from the workspace after that."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from kfvision import progress
from kfvision.errors import InputError
from kfvision.storage import Store


def fetch_weights(repository: str, weights: Store) -> str:
    """The key of the repository's weights in `weights`, fetched unless they have been put there."""
    key = repository.removeprefix("timm/").replace("/", "--") + ".safetensors"
    if not weights.exists(key):
        weights.write(key, _download(repository, weights.uri_of(key)).read_bytes())
    try:
        with weights.reading(key) as path:
            safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(f"{weights.uri_of(key)} is not a safetensors file. Replace or delete it.") from error
    return key


def _download(repository: str, destination: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    progress.note(f"Fetching the weights of {repository} from huggingface.co.")
    try:
        with disable_progress_bars():
            return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the client's errors share no base class
        raise InputError(
            f"The weights cannot be fetched from huggingface.co/{repository} ({type(error).__name__}). Check the name "
            f"and the connection, or save its model.safetensors as {destination}, or set model.pretrained=false."
        ) from error
