"""Which kind of job this cluster takes."""

from functools import cache

from kfvision.errors import InputError
from kfvision.launch.kubernetes.api import Api, Object, Refused
from kfvision.launch.kubernetes.manifests import KINDS, RUNTIMES, TRAIN_JOB, JobKind, JobRequest
from kfvision.launch.kubernetes.site import NAME, Site

# MERGED: Which release of an operator a cluster has. Its CRD's fields tell, and need no rights to read.

TRAINER_TOO_OLD = "Kubeflow Trainer 2.0"
UPGRADE_TRAINER = f"{TRAINER_TOO_OLD} is too old. Upgrade it to 2.1 or later, or install the Training Operator 1.9."


@cache  # the schemas are megabytes, and one check asks twice
def operator_of(api: Api, kind: JobKind) -> str:
    """Its name, with its release if the schema is published."""
    schemas = [one for name, one in api.schemas(kind.resource).items() if name.endswith(f".{kind.name}")]
    spec = schemas[0].get("properties", {}).get("spec", {}) if schemas else {}
    if kind is not TRAIN_JOB:
        if not _has_field(spec, "runPolicy"):
            return "Training Operator"
        return f"Training Operator {'1.9' if _has_field(spec, 'managedBy') else '1.8 or older'}"
    if _has_field(spec, "podSpecOverrides"):
        return TRAINER_TOO_OLD
    if _has_field(spec, "podTemplateOverrides"):
        return "Kubeflow Trainer 2.1"
    if _has_field(spec, "runtimePatches"):
        return f"Kubeflow Trainer {'2.3 or later' if _has_field(spec, 'terminationGracePeriodSeconds') else '2.2'}"
    return "Kubeflow Trainer"


def _has_field(schema: Object, name: str) -> bool:
    """At any depth."""
    fields = schema.get("items", schema).get("properties", {})
    return name in fields or any(_has_field(field, name) for field in fields.values())


# MERGED: (the main part)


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
