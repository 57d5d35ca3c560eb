"""Fetches a folder of artifacts."""

from typing import TYPE_CHECKING

from kfvision.tracking.artifact_roots import repository_at
from kfvision.tracking.waiting import allowing_for

if TYPE_CHECKING:
    from mlflow import MlflowClient


def download(client: "MlflowClient", uri: str, folder: str, largest_in: str = "") -> str:
    """Gives the path of the copy in `folder`. The largest file lies directly in `uri`, or in its part `largest_in`."""
    from mlflow.artifacts import download_artifacts

    files = repository_at(uri, client.tracking_uri).list_artifacts(largest_in or None)
    with allowing_for(max((file.file_size or 0 for file in files), default=0)):
        return download_artifacts(uri, dst_path=folder, tracking_uri=client.tracking_uri)
