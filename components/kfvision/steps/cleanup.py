"""Runs when the pipeline ends, however it ends, and deletes any job that its train step left."""

from kfvision import progress
from kfvision.cluster.manifests import OWNER_LABEL
from kfvision.cluster.operators import list_jobs
from kfvision.cluster.site import Site


def cleanup(site: Site) -> None:
    if site.owner:
        for kind, job in list_jobs(site, f"{OWNER_LABEL}={site.owner['uid']}"):
            site.api.delete(kind.resource, job)
            progress.note(f"Deleted the job {job['metadata']['name']}.")
