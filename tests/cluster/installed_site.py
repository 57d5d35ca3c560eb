"""A namespace that enforces "restricted", with the chart installed in it."""

import base64
import contextlib
import json
import os
from pathlib import Path

import yaml
from cluster.kfp_driver import KfpRun
from cluster.operators import Api, running_operators
from cluster.step_pods import OUTPUTS, Workflow, kubectl
from kubernetes import client, config

from helm import CHART, helm
from helpers import wait_for
from kfp_api import KfpApi
from s3_server import BUCKET, KEYS, running_minio

NAMESPACE = "team"
VOLUME = Path("/tmp/volume")  # pods have it at /volume

_SMALL = {"requests": {"cpu": "50m", "memory": "64Mi"}}


class InstalledSite:
    namespace, root = NAMESPACE, f"s3://{BUCKET}"

    def __init__(self, s3_endpoint):
        config.load_kube_config(os.environ["KUBECONFIG"], client_configuration=(settings := client.Configuration()))
        self.api, self.runs = Api(client.ApiClient(settings), NAMESPACE), []
        self.kfp = KfpApi(self._execute)
        repository, _, tag = os.environ["NODE_IMAGE"].partition(":")
        variables = {"OMP_NUM_THREADS": "1", "UPDATES": "/volume/updates", "SLOW_WHILE": "/volume/slow"}
        self._values = {
            "image": {"repository": repository, "tag": tag},
            "workspace": f"{self.root}/workspace",
            "s3": {"endpoint": s3_endpoint, "existingSecret": "s3-keys"},
            "mlflow": {"server": {"enabled": True, "existingClaim": "mlflow", "resources": _SMALL}},
            "env": [{"name": "PYTHONPATH", "value": "/opt/kfvision/tests/support"}],  # for the workers' small_net
            "steps": {"resources": _SMALL},
            "serving": {"resources": _SMALL},
            "prepare": {"filesPerPart": 60},
            "worker": {"resources": _SMALL, "env": [{"name": key, "value": value} for key, value in variables.items()]},
            "argo": {"enabled": True},
        }

    def install(self, *settings, hooks=False):
        """`settings` are helm's --set, and last until the next call."""
        values = self._values | {"pipeline": {"upload": "api", "host": self.kfp.address}}
        words = ["--wait", "--timeout=3m"] if hooks else ["--no-hooks"]
        words += [f"--set={setting}" for setting in settings]
        return helm("upgrade", "--install", "kfvision", CHART, "-n", NAMESPACE, *words, values=values)

    def new_run(self, account="pipeline-runner"):
        """Of the pipeline that is installed now, for a test that starts single steps."""
        text = self.kubectl("get", "configmap", "kfvision-pipeline", "-o", r"jsonpath={.data.pipeline\.yaml}")
        return self._run_of(*yaml.safe_load_all(text), account)

    def kubectl(self, *words, body=None):
        return kubectl("-n", NAMESPACE, *words, body=body)

    def jobs(self):
        return [job for kind in ("PyTorchJob", "TrainJob") for job in self.api.call("GET", kind)["items"]]

    def workers(self):
        pods = self.api.call("GET", "Pod", labelSelector="app.kubernetes.io/component=worker")["items"]
        return {pod["metadata"]["name"]: pod for pod in pods}

    def wait_until_no_job(self, seconds=60):
        wait_for(lambda: not self.jobs() and not self.workers(), seconds)

    def _run_of(self, pipeline, platform, account="pipeline-runner"):
        self.runs.append(KfpRun(Workflow(self.api), pipeline, platform, account))
        return self.runs[-1]

    def _execute(self, pipeline, platform, values):
        return self._run_of(pipeline, platform).execute(values)


@contextlib.contextmanager
def running_site(scratch, patch):
    node = os.environ["NODE_ADDRESS"]
    with running_minio(scratch, node) as s3:
        site = InstalledSite(s3["AWS_ENDPOINT_URL"])
        kubectl("apply", "-f", "-", body={"apiVersion": "v1", "kind": "List", "items": list(_what_an_admin_makes())})
        with site.kfp.serving(node), running_operators(NAMESPACE):
            site.install(hooks=True)
            mlflow = site.kubectl("get", "pod", "-l", "app.kubernetes.io/component=mlflow", "-o", "jsonpath={..podIP}")
            others = {"MLFLOW_TRACKING_URI": f"http://{mlflow}:5000", "KF_PIPELINES_ENDPOINT": site.kfp.address}
            secret = json.loads(site.kubectl("get", "secret", "kfvision-mlflow", "-o", "json"))
            login = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            for name, value in (s3 | others | login).items():
                patch.setenv(name, value)
            yield site


def _what_an_admin_makes():
    def made(kind, name, **fields):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": NAMESPACE}, **fields}

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    yield made("Namespace", NAMESPACE) | {"metadata": {"name": NAMESPACE, "labels": labels}}
    yield from (made("ServiceAccount", name) for name in ("pipeline-runner", "default-editor", "outsider"))
    yield made("Secret", "s3-keys", stringData=KEYS)
    for folder in (OUTPUTS, VOLUME, Path("/tmp/mlflow")):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        yield made("PersistentVolume", folder.name, spec=modes | {"capacity": size, "hostPath": {"path": str(folder)}})
        claim = modes | {"volumeName": folder.name, "resources": {"requests": size}}
        yield made("PersistentVolumeClaim", folder.name, spec=claim)
