"""One registered model in MLflow: its versions, one for each training, and their aliases."""

import re
import shlex
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kfvision.errors import InputError, without_secrets
from kfvision.identity import content_id
from kfvision.inference.bundle import RECORD, Bundle
from kfvision.registry.artifacts import download, folder_of, largest_size
from kfvision.registry.client import allowing_for, connect, has_registry, registry_apart, server_uri
from kfvision.registry.databricks import DOT_IN_TAG, MAX_TAG_LENGTH, catalog_versions, check_name, in_unity_catalog
from kfvision.registry.descriptions import is_our_run_name, with_verdict
from kfvision.storage import Store, open_store
from kfvision.storage.records import VERSIONS, Damaged
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

CHAMPION, CHALLENGER = "champion", "challenger"
BUNDLE_IN_MODEL = "data/bundle"
REGISTERED = "registered-"  # how the marks in a training's folder begin

# Only these mean "there is none". Any other failure must not be taken for an empty registry.
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_TAG = "kfvision."
_IN_RUN = "runs:/"
_MAX_TAG_LENGTH = 5000


class Version(NamedTuple):
    number: int
    tags: dict[str, str]  # ours, without their prefix


class DamagedVersion(InputError):
    """The registry answers, but a version's files are not whole."""


class Registry:
    def __init__(self, client: "MlflowClient", name: str) -> None:
        check_name(name)
        self.client, self.name, self.is_catalog = client, name, in_unity_catalog()

    def find(self, alias: str | None = None, number: str | None = None) -> Version | None:
        from mlflow.exceptions import MlflowException

        try:
            if alias:
                return as_version(self.client.get_model_version_by_alias(self.name, alias))
            return as_version(self.client.get_model_version(self.name, str(number)))
        except MlflowException as error:
            if error.error_code in _NOT_THERE or (self.is_catalog and error.error_code == "NOT_FOUND"):
                return None
            raise

    def get(self, alias: str | None = None, number: str | None = None) -> Version:
        if version := self.find(alias, number):
            return version
        if alias == CHAMPION and (waiting := self.find(alias=CHALLENGER) or self._last_import()):
            raise InputError(
                f"'{self.name}' has no champion, since the gate has promoted none of its versions. Name a version, "
                f"or make one the champion, with the same --workspace: {promote_command(self.name, waiting.number)}"
            )
        names = ", ".join(model.name for model in self.client.search_registered_models(max_results=20)) or "none"
        reference = f"models:/{self.name}" + (f"@{alias}" if alias else f"/{number}")
        raise InputError(f"{reference} is not in the registry (its models: {names}). `kfvision ui` shows versions.")

    def _last_import(self) -> Version | None:
        return max((version for version in self.versions() if "imported" in version.tags), default=None)

    def champion(self) -> Version | None:
        from mlflow.exceptions import MlflowException

        try:
            return self.find(alias=CHAMPION)
        except MlflowException as error:
            # A server with permissions also refuses a model that is not there. Only creating it tells the two apart.
            if error.error_code == "PERMISSION_DENIED" and self._create():
                return None
            raise

    def _create(self) -> bool:
        """False if the model is there already."""
        from mlflow.exceptions import MlflowException

        try:
            self.client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
            return False
        return True

    def version_of(self, training_id: str) -> Version | None:
        return min(self.tagged("training", training_id), default=None)

    def tagged(self, key: str, value: str) -> list[Version]:
        return [one for one in self.versions(f" and tags.`{_TAG}{key}` = '{value}'") if one.tags.get(key) == value]

    def newer_than(self, number: int) -> list[Version]:
        return [one for one in self.versions(f" and version_number > {number}") if one.number > number]

    def versions(self, condition: str = "") -> Iterator[Version]:
        """The condition only saves work: Unity Catalog gives all versions whatever it says."""
        if self.is_catalog:
            yield from map(as_version, catalog_versions(self.client, self.name))
            return
        token = None
        while page := self.client.search_model_versions(f"name = '{self.name}'{condition}", 1000, page_token=token):
            yield from map(as_version, page)
            token = page.token
            if not token:
                break

    def add_version(self, source: str, run_id: str, tags: Mapping[str, object]) -> Version:
        """`source` is the folder `model` of that run."""
        self._create()
        stamped, size = self._as_stored({**tags, "format_version": VERSIONS["registry-entry"]}), 0
        if self.is_catalog:
            # MLflow fetches the files and hands them on. It then deletes what it fetched, which for a file:// address
            # is the original. A plain path is safe.
            source, size = str(folder_of(source) or source), largest_size(self.client, source, BUNDLE_IN_MODEL)
        elif registry_apart():  # a server refuses a path, or an address on another server
            source = f"{_IN_RUN}{run_id}/model"
        with allowing_for(size):
            version = as_version(self.client.create_model_version(self.name, source, run_id, tags=stamped))
        self.describe(version)
        return version

    def describe(self, version: Version) -> None:
        """Say in its description what its tags say by now, and name its run after it. What a person wrote stays."""
        from mlflow.exceptions import MlflowException

        number = str(version.number)
        stored = self.client.get_model_version(self.name, number)
        tags = as_version(stored).tags
        if "training" not in tags:
            return
        if (description := with_verdict(stored.description or "", tags)) != (stored.description or ""):
            self.client.update_model_version(self.name, number, description)
        with suppress(MlflowException):  # the run may be deleted, or be closed to a person who may promote
            present, wanted = self.client.get_run(str(stored.run_id)).info.run_name, f"{self.name} version {number}"
            if present != wanted and is_our_run_name(present or "", self.name, tags["training"]):
                self.client.update_run(str(stored.run_id), name=wanted)

    def tag(self, version: Version, tags: Mapping[str, object]) -> None:
        for key, value in self._as_stored(tags).items():
            self.client.set_model_version_tag(self.name, str(version.number), key, value)

    def untag(self, version: Version, key: str) -> None:
        if key in version.tags:
            self.client.delete_model_version_tag(self.name, str(version.number), self._stored_key(key))

    def _stored_key(self, key: str) -> str:
        return (_TAG + key).replace(".", DOT_IN_TAG) if self.is_catalog else _TAG + key

    def _as_stored(self, tags: Mapping[str, object]) -> dict[str, str]:
        if self.is_catalog:  # it also refuses a space at either end
            return {self._stored_key(key): str(value)[:MAX_TAG_LENGTH].strip() for key, value in tags.items()}
        return {self._stored_key(key): str(value)[:_MAX_TAG_LENGTH] for key, value in tags.items()}

    def set_alias(self, alias: str, version: Version) -> None:
        self.client.set_registered_model_alias(self.name, alias, str(version.number))

    def delete_alias(self, alias: str) -> None:
        self.client.delete_registered_model_alias(self.name, alias)

    def endpoints(self) -> list[str]:
        """Where the model is deployed, each as NAMESPACE/ID."""
        return str(self.client.get_registered_model(self.name).tags.get(self._stored_key("endpoints"), "")).split()

    def set_endpoints(self, places: Collection[str]) -> None:
        if places:
            self.client.set_registered_model_tag(self.name, self._stored_key("endpoints"), " ".join(sorted(places)))
        else:
            self.client.delete_registered_model_tag(self.name, self._stored_key("endpoints"))

    @contextmanager
    def bundle(self, version: Version) -> Iterator[Bundle]:
        """Only the bundle is fetched. The code that is stored beside it is never run here."""
        with self.download(version, BUNDLE_IN_MODEL) as path:
            try:
                bundle = Bundle(open_store(path))
                bundle.verify()
                yield bundle
            except Damaged as error:
                if path not in str(error):
                    raise
                name = str(error).partition(path)[2].split()[0].lstrip("/")
                raise self._damaged(version, f"its {name} is damaged or missing") from None

    def record(self, version: Version) -> Bundle:
        """Its recipe, classes and lineage. No other file is fetched, so the bundle's store is of no use."""
        with self.download(version, f"{BUNDLE_IN_MODEL}/{RECORD}") as path:
            return Bundle(open_store(str(Path(path).parent)))

    @contextmanager
    def download(self, version: Version, part: str = "") -> Iterator[str]:
        from mlflow.artifacts import download_artifacts
        from mlflow.exceptions import MlflowException

        if "training" not in version.tags:
            label = f"Version {version.number} of '{self.name}'"
            raise InputError(f"{label} was not registered by kfvision. Use a model with another name.")
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            uri = f"{self._source(version)}/{part}".removesuffix("/")
            try:
                if self.is_catalog:
                    path = download_artifacts(uri, dst_path=f"{folder}/model", registry_uri=registry_apart())
                else:
                    path = download(self.client, uri, folder, largest_in="" if part else BUNDLE_IN_MODEL)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                raise self._damaged(version, "its files are missing") from None
            yield path

    def _source(self, version: Version) -> str:
        """Where its files are. MLflow could follow runs:/ itself, but would then report an outage as missing files."""
        from mlflow.exceptions import MlflowException

        if self.is_catalog:  # only by this address does it lend the keys to its storage
            return f"models:/{self.name}/{version.number}"
        source: str = self.client.get_model_version_download_uri(self.name, str(version.number))
        if not source.startswith(_IN_RUN):
            return source
        run_id, _, folder = source.removeprefix(_IN_RUN).partition("/")
        try:
            return f"{self.client.get_run(run_id).info.artifact_uri}/{folder}"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            raise DamagedVersion(
                f"Version {version.number} of '{self.name}' has its files in the run {run_id}, which this tracking "
                "server lacks. Set MLFLOW_TRACKING_URI to the one that it was registered from, or use another version."
            ) from None

    def _damaged(self, version: Version, fault: str) -> DamagedVersion:
        said = f"Version {version.number} of '{self.name}' is not whole in MLflow: {fault}."
        if self.is_catalog:
            return DamagedVersion(f"{said} Delete that version and repeat the run that made it, or use another.")
        source, own_id = without_secrets(self._source(version)), version.tags["training"]
        folder = f"imports/{own_id}" if "imported" in version.tags else f"trainings/{own_id}/bundle"
        return DamagedVersion(
            f"{said} Copy the files of {folder} in its workspace to {source}/{BUNDLE_IN_MODEL}, or use another version."
        )


@contextmanager
def open_model(reference: str, workspace_uri: str) -> Iterator[Bundle]:
    """`models:/NAME@ALIAS`, `models:/NAME/VERSION`, a bundle's folder, or that of an MLflow model of ours."""
    if not reference.startswith("models:"):
        store = open_store(reference)
        yield Bundle(store.child(BUNDLE_IN_MODEL) if store.exists(f"{BUNDLE_IN_MODEL}/{RECORD}") else store)
        return
    name, alias, number = parse_reference(reference)
    with connect(workspace_with_registry(reference, workspace_uri)) as client:
        registry = Registry(client, name)
        with registry.bundle(registry.get(alias, number)) as bundle:
            yield bundle


def pinned(reference: str, workspace_uri: str) -> str:
    """With the version that an alias names now, so that a promotion cannot mix two models in one piece of work."""
    if not reference.startswith("models:"):
        return reference
    name, alias, number = parse_reference(reference)
    with connect(workspace_with_registry(reference, workspace_uri)) as client:
        return f"models:/{name}/{Registry(client, name).get(alias, number).number}"


def mark_registered(training: Store) -> None:
    """Leave an empty file for this registry. gc goes by it, since a registry can be lost, or hide versions.

    Call it before the version is made, so that no version lacks one.
    """
    training.write(REGISTERED + content_id(without_secrets(registry_apart() or server_uri() or "").rstrip("/")), b"")


def promote_command(name: str, number: int, *options: str) -> str:
    return shlex.join(["kfvision", "promote", f"models:/{name}/{number}", *options])


def parse_reference(reference: str) -> tuple[str, str | None, str | None]:
    """The name, and the alias or the version."""
    parts = re.fullmatch(r"models:/([^/@']+)(?:@([\w-]+)|/(\d+))", reference)
    if not parts:
        raise InputError(f"'{reference}' names no model. Write models:/NAME@champion or models:/NAME/VERSION.")
    return parts[1], parts[2], parts[3]


def model_name(text: str) -> str:
    """People also write the champion's reference where a command wants a name."""
    return parse_reference(f"models:/{text.removeprefix('models:/').removesuffix('@champion')}@champion")[0]


def workspace_with_registry(reference: str, workspace_uri: str) -> Workspace:
    workspace = Workspace(open_store(workspace_uri))
    if not has_registry(workspace):
        raise InputError(
            f"{reference} cannot be found: the workspace {workspace.store.uri} has no registry. "
            "Give the --workspace of the run, or set MLFLOW_TRACKING_URI."
        )
    return workspace


def as_version(version: "ModelVersion") -> Version:
    dotted = {key.replace(DOT_IN_TAG, "."): value for key, value in version.tags.items()}
    tags = {key.removeprefix(_TAG): value for key, value in dotted.items() if key.startswith(_TAG)}
    return Version(int(version.version), tags)
