"""The chart, through the real helm."""

import json
import subprocess

import yaml

from helpers import REPOSITORY, TOOLS

CHART = REPOSITORY / "charts/kfvision"

# Every value that adds something to the rendered objects.
EVERYTHING = {
    "image": {"repository": "registry.example/vision", "tag": "7", "pullPolicy": "Always", "pullSecrets": ["pull"]},
    "workspace": "s3://bucket/a: b #{{c}}",
    "s3": {"endpoint": "https://s3.example", "region": "eu-1", "existingSecret": "s3-keys"},
    "claims": [{"name": "photos", "mountPath": "/mnt/photos"}],
    "mlflow": {"existingSecret": "mlflow-login", "server": {"enabled": True, "storageClassName": "fast"}},
    "privateCa": {"configMap": "our-ca"},
    "proxy": {"https": "http://proxy.example:3128", "noProxy": "s3.example"},
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "gpuResource": "example.com/gpu",
    "serviceAccountAnnotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/vision"},
    "steps": {
        "retryAllFailures": True,
        "runAsNonRoot": True,
        "nodeSelector": {"pool": "steady"},
        "tolerations": [{"key": "steady", "operator": "Exists", "tolerationSeconds": 60, "effect": "NoExecute"}],
        "podLabels": {"team": "vision"},
        "podAnnotations": {"cost": "a: b"},
    },
    "gc": {"cron": "0 5 * * 0"},
    "prepare": {"resources": {"requests": {"cpu": 8}, "limits": {"memory": "9Gi"}}},
    "evaluate": {"gpus": 1},
    "training": {"queue": "gpus", "minNodes": 2},
    "worker": {
        "rdmaResources": {"rdma/hca": 1},
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "nodeSelector": {"pool": "spot"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "priorityClassName": "low",
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "rack", "whenUnsatisfiable": "ScheduleAnyway"}],
        "podTemplate": {
            "metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "rdma"}},
            "spec": {
                "runtimeClassName": "nvidia",
                "volumes": [{"name": "extra", "emptyDir": {}}],
                "containers": [
                    {
                        "name": "worker",
                        "securityContext": {"readOnlyRootFilesystem": False},
                        "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
                    }
                ],
            },
        },
    },
    "serving": {
        "enabled": True,
        "maxReplicas": 3,
        "resources": {"limits": {"example.com/gpu": 1}},
        "keep": "s3://bucket/inputs/",
        "args": ["--keep-share=0.05"],
        "env": [{"name": "OMP_NUM_THREADS", "value": "2"}],
        "predictor": {"nodeSelector": {"pool": "serving"}, "labels": {"team": "vision"}},
    },
    "pipeline": {"upload": "kubernetes"},
    "argo": {"enabled": True, "cron": "0 2 * * *", "parameters": {"data": "s3://bucket/photos", "nodes": 2}},
}


def helm(*words, values=None):
    command = [TOOLS / "helm", *map(str, words), *([] if values is None else ["--values", "-"])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(values, *words):
    """The objects, by kind and name."""
    text = helm(
        "template",
        "kfvision",
        CHART,
        "--api-versions",
        "trainer.kubeflow.org/v1alpha1/TrainingRuntime",
        *words,
        values=values,
    )
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.load_all(text, yaml.CSafeLoader) if one}


def settings_of(objects):
    from kfvision.launch.kubernetes.site import ChartSettings

    return ChartSettings.model_validate_json(objects["ConfigMap", "kfvision"]["data"]["settings.json"])
