"""What an admin makes before the chart is installed, and values for the chart that suit this node."""

import os
from pathlib import Path

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret-0123"}
BUCKET = "tests"
PROFILE = "team"
OWNER = "profile-owner"  # a service account of the namespace `default`, so that both API servers take its tokens

_RBAC = "rbac.authorization.k8s.io"


def values(s3_endpoint):
    repository, _, tag = os.environ["NODE_IMAGE"].partition(":")

    def small():
        return {"resources": {"requests": {"cpu": "50m", "memory": "64Mi"}}}

    return {
        "image": {"repository": repository, "tag": tag},
        "workspace": f"s3://{BUCKET}/workspace",
        "s3": {"endpoint": s3_endpoint, "existingSecret": "s3-keys"},
        "mlflow": {"server": {"enabled": True, "existingClaim": "mlflow", **small()}},
        "steps": small(),
        "serving": small(),
        "worker": {**small(), "env": [{"name": "OMP_NUM_THREADS", "value": "1"}]},
    }


def for_the_chart(namespace):
    yield _made("Secret", "s3-keys", namespace, stringData=KEYS)
    for folder in (Path("/tmp/mlflow"), Path("/tmp/volume")):
        folder.mkdir()
        folder.chmod(0o777)
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = modes | {"capacity": size, "hostPath": {"path": str(folder)}}
        yield _made("PersistentVolume", folder.name, None, spec=volume)
        claim = modes | {"volumeName": folder.name, "resources": {"requests": size}}
        yield _made("PersistentVolumeClaim", folder.name, namespace, spec=claim)


def profile(artifact_keys):
    """As Kubeflow's and KFP's profile controllers make it, without what is Istio's."""
    namespace = _made("Namespace", PROFILE, None)
    namespace["metadata"]["labels"] = {
        "app.kubernetes.io/part-of": "kubeflow-profile",
        "pipelines.kubeflow.org/enabled": "true",
        "pod-security.kubernetes.io/enforce": "baseline",
    }
    yield namespace
    for account, home, role in [
        (OWNER, "default", "kubeflow-admin"),
        ("default-editor", PROFILE, "kubeflow-edit"),
        ("default-viewer", PROFILE, "kubeflow-view"),
    ]:
        yield _made("ServiceAccount", account, home)
        subjects = [{"kind": "ServiceAccount", "name": account, "namespace": home}]
        granted = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role}
        yield _made("RoleBinding", account, PROFILE, apiVersion=f"{_RBAC}/v1", subjects=subjects, roleRef=granted)
    yield _made("Secret", "mlpipeline-minio-artifact", PROFILE, stringData=artifact_keys)
    root = f"minio://mlpipeline/private-artifacts/{PROFILE}/v2/artifacts"
    yield _made("ConfigMap", "kfp-launcher", PROFILE, data={"defaultPipelineRoot": root})
    metadata = {"METADATA_GRPC_SERVICE_HOST": "metadata-grpc-service.kubeflow", "METADATA_GRPC_SERVICE_PORT": "8080"}
    yield _made("ConfigMap", "metadata-grpc-configmap", PROFILE, data=metadata)


def _made(kind, name, namespace, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, **fields}
