"""Where Databricks differs from MLflow's own server: experiments, and the registry in Unity Catalog."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from kfvision.errors import InputError
from kfvision.registry.client import UNITY_CATALOG, is_of, registry_apart, server_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

DOT_IN_TAG = "__"  # a tag's key may have no dot
MAX_TAG_LENGTH = 256  # the lowest of the limits that Databricks states for a tag's value
FOLDER = "KFVISION_EXPERIMENT_FOLDER"

_HIDDEN_OR_GONE = ("PERMISSION_DENIED", "RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")


def tracks_on_databricks() -> bool:
    return is_of("databricks", server_uri())


def in_unity_catalog() -> bool:
    return is_of(UNITY_CATALOG, registry_apart())


def experiment_name(model: str) -> str:
    """On Databricks it is a path. There is no default folder, since the folder decides who may read the runs."""
    if not tracks_on_databricks():
        return model
    if not (folder := os.environ.get(FOLDER, "")).startswith("/"):
        raise InputError(
            f"MLFLOW_TRACKING_URI names Databricks, which keeps experiments in folders. Set {FOLDER} to a folder "
            "that exists there, such as /Users/me@example.com (on a cluster, in the chart's env)."
        )
    return f"{folder.rstrip('/')}/{model}"


def check_name(model: str) -> None:
    if in_unity_catalog() and not re.fullmatch(r"[^. ]+\.[^. ]+\.[^. ]+", model):
        raise InputError(
            f"Unity Catalog cannot hold a model named '{model}'. Name it CATALOG.SCHEMA.MODEL, with no spaces, "
            "such as main.vision.pets."
        )


def catalog_versions(client: "MlflowClient", model: str = "") -> Iterator["ModelVersion"]:
    """Those of that model, or of all that this account may read, by name and the oldest first.

    A search there takes no condition but the name, and gives no tags, so each version costs a request.
    """
    from mlflow.exceptions import MlflowException

    for name in [model] if model else sorted(one.name for one in _pages(client.search_registered_models)):
        try:
            found = list(_pages(partial(client.search_model_versions, f"name = '{name}'")))
        except MlflowException as error:
            if error.error_code not in _HIDDEN_OR_GONE or (model and error.error_code == "PERMISSION_DENIED"):
                raise
            continue
        # A version whose upload was cut off has its tags, but never gets its files.
        for number in sorted(int(one.version) for one in found if one.status == "READY"):
            yield client.get_model_version(name, str(number))


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        yield from (page := search(max_results=100, page_token=token))
        if not (token := page.token):
            return
