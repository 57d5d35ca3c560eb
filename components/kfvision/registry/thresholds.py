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
    held_out = [key for key in HELD_OUT if bundle.store.exists(key)]
    state = content_id(threshold and asdict(threshold), held_out)
    if version.tags.get("decide.id") == state:
        return threshold
    run_id = registry.client.get_model_version(registry.name, str(version.number)).run_id
    with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
        for key in held_out:
            Path(folder, key).write_bytes(bundle.store.read(key))
        write_decision(open_store(folder), threshold)
        registry.client.log_artifacts(str(run_id), folder, f"model/{BUNDLE_IN_MODEL}")
    for key in ("precision", "threshold"):
        if (value := getattr(threshold, key, None)) is None:
            registry.untag(version, f"decide.{key}")
        else:
            registry.tag(version, {f"decide.{key}": value})
    registry.tag(version, {"decide.id": state})
    if threshold:
        log.log(logging.WARNING if threshold.threshold is None else logging.INFO, "%s", threshold.note)
    elif "decide.precision" in version.tags:
        log.warning(f"Version {version.number} no longer has a threshold, since decide.precision is not set.")
    return threshold
