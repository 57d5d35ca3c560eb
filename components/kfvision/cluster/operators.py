"""Which kind of job this cluster takes."""

from kfvision.cluster.api import Refused
from kfvision.cluster.manifests import KINDS, RUNTIMES, TRAIN_JOB, JobKind, JobRequest
from kfvision.cluster.site import NAME, Site
from kfvision.errors import InputError


def choose_kind(site: Site, request: JobRequest) -> JobKind:
    """The first for which the server, with its webhooks, accepts the job in a dry run."""
    wanted = [kind for kind in KINDS if site.settings.kind in ("auto", kind.name)]
    obstacles = []
    for kind in wanted:
        if site.api.serves(kind.resource):
            if (obstacle := _obstacle(site, kind, request)) is None:
                return kind
            obstacles.append(obstacle)
    missing = " or ".join(f"{kind.resource.plural}.{kind.resource.group}" for kind in wanted)
    raise InputError(
        "\n".join(obstacles)
        or f"The cluster has no CRD {missing}. Install Kubeflow Trainer 2.2 or later for TrainJobs, or the Training "
        "Operator for PyTorchJobs, and check the chart's training.kind."
    )


def _obstacle(site: Site, kind: JobKind, request: JobRequest) -> str | None:
    try:
        if kind is TRAIN_JOB and site.api.get(RUNTIMES, NAME) is None:
            return (
                f"The TrainingRuntime '{NAME}' is missing. Run `helm upgrade` now that Kubeflow Trainer is installed."
            )
        site.api.create(kind.resource, kind.manifest(request, site.settings), dry_run=True)
    except Refused as error:
        if 'unknown field "spec.runtimePatches"' in str(error):
            return "Kubeflow Trainer is older than 2.2. Upgrade it, or install the Training Operator for PyTorchJobs."
        if error.status != 409:  # the job is there already
            return f"No {kind.name} can be created. {error}"
    return None


def delete_jobs(site: Site, label_selector: str) -> list[str]:
    """Gives their names."""
    names = []
    for kind in KINDS:
        if site.api.serves(kind.resource) and site.api.allows("list", kind.resource):
            for job in site.api.list(kind.resource, labelSelector=label_selector):
                site.api.delete(kind.resource, job)
                names.append(job["metadata"]["name"])
    return names
