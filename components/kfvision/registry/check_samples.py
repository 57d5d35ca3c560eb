"""Keeps a version's check samples in its run. They are users' files, so they stay out of the model itself."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kfvision.errors import InputError
from kfvision.inference.agreement import CHECK_SAMPLES, choose_check_samples, read_check_samples, write_check_samples
from kfvision.inference.bundle import Bundle
from kfvision.inference.leakage import dataset_of
from kfvision.registry.artifacts import download
from kfvision.registry.client import allowing_for
from kfvision.registry.packaging import FAILED_CHECK
from kfvision.registry.versions import DamagedVersion, Registry, Version
from kfvision.storage import open_store
from kfvision.storage.records import Damaged

log = logging.getLogger(__name__)

COUNT = "check_samples"  # a tag. With 0, the version is served without that check


def store_check_samples(registry: Registry, version: Version, workspace_uris: Sequence[str]) -> None:
    """Once for each version, from the first of those workspaces that has its dataset."""
    if COUNT in version.tags:
        return
    if "imported" in version.tags:
        log.info(f"Version {version.number} was imported, so there are no test samples to check it on.")
        registry.tag(version, {COUNT: 0})
        return
    with registry.bundle(version) as bundle:
        dataset = next(filter(None, (dataset_of(bundle, open_store(uri)) for uri in workspace_uris)), None)
        if not (samples := dataset and choose_check_samples(bundle, dataset)):
            cause = f"its test samples are not in {' or '.join(workspace_uris)}. Give the --workspace of its run"
            if dataset and bundle.has_new_code:
                cause = "its own code has changed, and its earlier predictions are not stored. Restore that code"
            raise InputError(
                f"Version {version.number} of '{registry.name}' cannot be checked: {cause}, or do without the check "
                f"by `kfvision deploy {shlex.quote(registry.name)} --unchecked`."
            )
    with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
        write_check_samples(open_store(folder), samples)
        with allowing_for(sum(len(one.content) for one in samples)):
            registry.client.log_artifacts(_run_of(registry, version), folder)
    registry.tag(version, {COUNT: len(samples)})


@contextmanager
def bundle_to_serve(registry: Registry, version: Version) -> Iterator[Bundle]:
    """A copy of its bundle, with its check samples beside the other files if it has any."""
    if fault := version.tags.get(FAILED_CHECK):
        raise InputError(f"Version {version.number} of '{registry.name}' {fault}\nServe another version.")
    with registry.bundle(version) as bundle:
        if version.tags.get(COUNT, "0") != "0":
            _fetch(registry, version, bundle)
        yield bundle


def _fetch(registry: Registry, version: Version, bundle: Bundle) -> None:
    run_id = _run_of(registry, version)
    try:
        if not any(one.path == CHECK_SAMPLES for one in registry.client.list_artifacts(run_id)):
            raise Damaged
        uri = f"{registry.client.get_run(run_id).info.artifact_uri}/{CHECK_SAMPLES}"
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            shutil.copyfile(download(registry.client, uri, folder), Path(bundle.store.uri, CHECK_SAMPLES))
        read_check_samples(bundle.store)
    except Damaged:
        raise DamagedVersion(
            f"Version {version.number} of '{registry.name}' cannot be checked: {CHECK_SAMPLES} in its run is damaged "
            f"or missing. Delete the version's tag kfvision.{COUNT}, and `kfvision deploy` stores the file again."
        ) from None


def _run_of(registry: Registry, version: Version) -> str:
    return str(registry.client.get_model_version(registry.name, str(version.number)).run_id)
