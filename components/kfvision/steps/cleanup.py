"""Runs when the pipeline ends, however it ends, and deletes any job that its train step left."""

import logging

from kfvision.launch.kubernetes.manifests import OWNER_LABEL, list_jobs
from kfvision.launch.kubernetes.site import Site

log = logging.getLogger(__name__)


def cleanup(site: Site) -> None:
    if site.owner:
        for kind, job in list_jobs(site, f"{OWNER_LABEL}={site.owner['uid']}"):
            site.api.delete(kind.resource, job)
            log.info(f"Deleted the job {job['metadata']['name']}.")
