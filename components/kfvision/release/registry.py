"""One registered model in MLflow: its versions, one for each training, and the alias `champion`."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from kfvision.errors import InputError, without_secrets
from kfvision.identity import content_id
from kfvision.release.bundle import RECORD, Bundle
from kfvision.storage import open_store
from kfvision.storage.formats import VERSIONS
from kfvision.tracking.client import check_has_somewhere_to_track, connect, has_registry, server_uri
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

CHAMPION = "champion"
BUNDLE_IN_MODEL = "data/bundle"
REGISTERED = "registered-"

# Only these mean "there is none". Any other failure must not be taken for an empty registry.
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_TAG = "kfvision."


class Version(NamedTuple):
    number: int
    tags: dict[str, str]  # ours, without their prefix


class Registry:
    def __init__(self, client: "MlflowClient", name: str) -> None:
        self._client, self.name = client, name

    def find(self, alias: str | None = None, number: str | None = None) -> Version | None:
        from mlflow.exceptions import MlflowException

        try:
            if alias:
                return _version(self._client.get_model_version_by_alias(self.name, alias))
            return _version(self._client.get_model_version(self.name, str(number)))
        except MlflowException as error:
            if error.error_code in _NOT_THERE:
                return None
            raise

    def champion(self) -> Version | None:
        return self.find(alias=CHAMPION)

    def version_of(self, training_id: str) -> Version | None:
        query = f"name = '{self.name}' and tags.`{_TAG}training` = '{training_id}'"
        return min(map(_version, self._client.search_model_versions(query)), default=None)

    def add_version(self, source: str, run_id: str, tags: Mapping[str, object]) -> Version:
        from mlflow.exceptions import MlflowException

        try:
            self._client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        stamped = {
            _TAG + key: str(value) for key, value in {**tags, "format_version": VERSIONS["registry-entry"]}.items()
        }
        return _version(self._client.create_model_version(self.name, source, run_id, tags=stamped))

    def tag(self, version: Version, tags: Mapping[str, object]) -> None:
        for key, value in tags.items():
            self._client.set_model_version_tag(self.name, str(version.number), _TAG + key, str(value))

    def promote(self, version: Version) -> None:
        self._client.set_registered_model_alias(self.name, CHAMPION, str(version.number))

    @contextmanager
    def bundle(self, version: Version) -> Iterator[Bundle]:
        """Only the bundle is fetched. The code that is stored beside it is never run here."""
        from mlflow.artifacts import download_artifacts

        label = f"Version {version.number} of '{self.name}'"
        if "training" not in version.tags:
            raise InputError(f"{label} was not registered by kfvision. Use a model with another name.")
        source = self._client.get_model_version_download_uri(self.name, str(version.number))
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            path = download_artifacts(
                f"{source}/{BUNDLE_IN_MODEL}", dst_path=folder, tracking_uri=self._client.tracking_uri
            )
            yield Bundle(open_store(path))


@contextmanager
def open_model(reference: str, workspace_uri: str) -> Iterator[Bundle]:
    """`models:/NAME@ALIAS`, `models:/NAME/VERSION`, a bundle's folder, or that of an MLflow model of ours."""
    if not reference.startswith("models:"):
        store = open_store(reference)
        yield Bundle(store.child(BUNDLE_IN_MODEL) if store.exists(f"{BUNDLE_IN_MODEL}/{RECORD}") else store)
        return
    parts = re.fullmatch(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+))", reference)
    if not parts:
        raise InputError(f"'{reference}' names no model. Write models:/NAME@champion or models:/NAME/VERSION.")
    workspace = Workspace(open_store(workspace_uri))
    if not has_registry(workspace):
        raise InputError(
            f"{reference} cannot be found: the workspace {workspace.store.uri} has no registry. "
            "Give the --workspace of the run, or set MLFLOW_TRACKING_URI."
        )
    with connect(workspace) as client:
        registry = Registry(client, parts[1])
        version = registry.find(alias=parts[2], number=parts[3])
        if version is None:
            names = ", ".join(model.name for model in client.search_registered_models(max_results=20)) or "none"
            raise InputError(f"{reference} is not in the registry (its models: {names}). `kfvision ui` shows versions.")
        with registry.bundle(version) as bundle:
            yield bundle


def registration_mark() -> str:
    """The name of the empty file, in a training's folder, that says that it is in this registry."""
    return REGISTERED + content_id(without_secrets(server_uri() or "").rstrip("/"))


def registered_trainings(workspace: Workspace) -> dict[str, str]:
    """The dataset of each, over all models."""
    check_has_somewhere_to_track(workspace)
    found: dict[str, str] = {}
    if has_registry(workspace):
        with connect(workspace) as client:
            token = None
            while page := client.search_model_versions(max_results=1000, page_token=token):
                found |= {tags["training"]: tags["dataset"] for _, tags in map(_version, page) if "training" in tags}
                if not (token := page.token):
                    break
    return found


def _version(version: "ModelVersion") -> Version:
    tags = {key.removeprefix(_TAG): value for key, value in version.tags.items() if key.startswith(_TAG)}
    return Version(int(version.version), tags)
