"""Which release of an operator a cluster has. Its CRD's fields tell, and need no rights to read."""

from functools import cache

from kfvision.cluster.api import Api, Object
from kfvision.cluster.manifests import TRAIN_JOB, JobKind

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
