"""Stores a version's threshold beside its bundle, where every way of serving finds it."""

import logging
import tempfile
from dataclasses import asdict
from pathlib import Path

from kfvision.identity import content_id
from kfvision.inference.bundle import HELD_OUT, Bundle
from kfvision.inference.decision import Calibration, Threshold, choose_threshold, write_decision
from kfvision.registry.versions import BUNDLE_IN_MODEL, Registry, Version
from kfvision.storage import open_store

log = logging.getLogger(__name__)


def store_threshold(registry: Registry, version: Version, bundle: Bundle, precision: float | None) -> Threshold | None:
    """`bundle` is the workspace's. A version that was registered without its held-out files gets those too."""
    if version.tags["weights_sha256"] != bundle.weights_sha256:  # the same training, done elsewhere
        if precision is not None or "decide.precision" in version.tags:
            log.warning(
                f"The threshold of version {version.number} stays as it is, since this workspace has other weights. "
                "To change it, run in the workspace that registered it."
            )
        return None
    threshold = choose_threshold(bundle.task, Calibration.read(bundle.store), precision)
    tags = _tags(bundle, threshold)
    if version.tags.get("decide.id") == tags["decide.id"]:
        return threshold
    if registry.is_catalog:
        log.warning(
            f"The threshold of version {version.number} stays as it is, since Unity Catalog does not let a version's "
            "files change. To change it, delete that version and run again."
        )
        stored = version.tags.get("decide.precision")
        return choose_threshold(bundle.task, Calibration.read(bundle.store), float(stored) if stored else None)
    run_id = registry.client.get_model_version(registry.name, str(version.number)).run_id
    _add_to_run(registry, str(run_id), bundle, threshold)
    for key in {"decide.precision", "decide.threshold"} - tags.keys():
        registry.untag(version, key)
    registry.tag(version, tags)
    if not threshold and "decide.precision" in version.tags:
        log.warning(f"Version {version.number} no longer has a threshold, since decide.precision is not set.")
    return threshold


def store_threshold_first(registry: Registry, run_id: str, bundle: Bundle, precision: float | None) -> dict[str, str]:
    """Unity Catalog copies the run's model once, as it makes the version. Gives the tags to make that version with."""
    if not registry.is_catalog:
        return {}
    threshold = choose_threshold(bundle.task, Calibration.read(bundle.store), precision)
    _add_to_run(registry, run_id, bundle, threshold)
    return _tags(bundle, threshold)


def _tags(bundle: Bundle, threshold: Threshold | None) -> dict[str, str]:
    """The id comes last, so a version that has it has the others too."""
    values = {key: getattr(threshold, key, None) for key in ("precision", "threshold")}
    values["id"] = content_id(threshold and asdict(threshold), _held_out(bundle))
    return {f"decide.{key}": str(value) for key, value in values.items() if value is not None}


def _held_out(bundle: Bundle) -> list[str]:
    return [key for key in HELD_OUT if bundle.store.exists(key)]


def _add_to_run(registry: Registry, run_id: str, bundle: Bundle, threshold: Threshold | None) -> None:
    with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
        for key in _held_out(bundle):
            Path(folder, key).write_bytes(bundle.store.read(key))
        write_decision(open_store(folder), threshold)
        registry.client.log_artifacts(run_id, folder, f"model/{BUNDLE_IN_MODEL}")
    if threshold:
        log.log(logging.WARNING if threshold.threshold is None else logging.INFO, "%s", threshold.note)
