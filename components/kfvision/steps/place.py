"""Chooses the pod of a step that runs a model: like a worker's, with one GPU, or else like any step's."""

import logging
from typing import Any, NamedTuple

from kfvision.data.prepared.manifest import Dataset
from kfvision.inference.bundle import Bundle
from kfvision.inference.scoring import is_scored
from kfvision.launch.kubernetes.site import Site
from kfvision.storage import open_store

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    gpus: str  # KFP takes a count as text, and leaves the limit out if that is empty
    image: str
    node_selector: dict[str, str]
    pod_patch: dict[str, Any]  # the same three, as Argo takes them


def place(site: Site, bundle_uri: str, dataset_uri: str, gpus_per_node: int) -> Placement:
    """A run on unchanged data has nothing to score, and must not wait for a GPU or have a node started."""
    wants_gpu = gpus_per_node > 0 and not is_scored(Bundle(open_store(bundle_uri)), Dataset.open(dataset_uri))
    log.info("The model is not scored yet, and the run has GPUs." if wants_gpu else "Scoring needs no GPU.")
    return placement(site, wants_gpu)


def placement(site: Site, wants_gpu: bool) -> Placement:
    image, node_selector = site.image_and_nodes(of_worker=wants_gpu)
    limits = {"resources": {"limits": {site.settings.gpu_resource: "1"}}} if wants_gpu else {}
    patch = {"nodeSelector": node_selector, "containers": [{"name": "main", "image": image, **limits}]}
    return Placement("1" if wants_gpu else "", image, node_selector, patch)
