"""Which kind of job this cluster takes."""

from kfvision.cluster.api import Object, Refused
from kfvision.cluster.manifests import KINDS, RUNTIMES, TRAIN_JOB, JobKind, JobRequest
from kfvision.cluster.site import NAME, Site
from kfvision.cluster.versions import TRAINER_TOO_OLD, UPGRADE_TRAINER, operator_of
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
        or f"The cluster has no CRD {missing}. Install Kubeflow Trainer 2.1 or later for TrainJobs, or the Training "
        "Operator for PyTorchJobs, and check the chart's training.kind."
    )


def _obstacle(site: Site, kind: JobKind, request: JobRequest) -> str | None:
    try:
        if kind is TRAIN_JOB and (obstacle := _trainers_obstacle(site, request)):
            return obstacle
        site.api.create(kind.resource, kind.manifest(request, site.settings), dry_run=True)
    except Refused as error:
        if error.status != 409:  # the job is there already
            return f"No {kind.name} can be created. {error}"
    return None


def _trainers_obstacle(site: Site, request: JobRequest) -> str | None:
    if operator_of(site.api, TRAIN_JOB) == TRAINER_TOO_OLD:
        return UPGRADE_TRAINER
    if site.api.get(RUNTIMES, NAME) is None:
        return f"The TrainingRuntime '{NAME}' is missing. Run `helm upgrade` now that Kubeflow Trainer is installed."
    if request.grace_s > site.settings.max_grace_seconds:
        return (
            f"faults.grace_s is {request.grace_s:g}, but a TrainJob's pods are killed after "
            f"{site.settings.max_grace_seconds} s. Lower it, or raise the chart's training.maxGraceSeconds."
        )
    return None


def list_jobs(site: Site, label_selector: str) -> list[tuple[JobKind, Object]]:
    kinds = [kind for kind in KINDS if site.api.serves(kind.resource) and site.api.allows("list", kind.resource)]
    return [(kind, job) for kind in kinds for job in site.api.list(kind.resource, labelSelector=label_selector)]
