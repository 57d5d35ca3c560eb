"""Runs when the pipeline ends, however it ends, and deletes any job that its train step left."""

from kfvision import progress
from kfvision.cluster.manifests import OWNER_LABEL
from kfvision.cluster.operators import delete_jobs
from kfvision.cluster.site import Site


def cleanup(site: Site) -> None:
    if site.owner:
        for name in delete_jobs(site, f"{OWNER_LABEL}={site.owner['uid']}"):
            progress.note(f"Deleted the job {name}.")
