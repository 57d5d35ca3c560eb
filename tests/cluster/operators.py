"""Stand-ins for Kubeflow's training operators, which CI does not have. tests/kubeflow meets the real ones."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import urllib3
from cluster import pytorchjob_operator, trainjob_operator
from cluster.job_status import now
from kubernetes import client, config

OPERATORS = {"PyTorchJob": pytorchjob_operator.reconcile, "TrainJob": trainjob_operator.reconcile}
GROUPS = {
    "Event": "api/v1",
    "Pod": "api/v1",
    "NetworkPolicy": "apis/networking.k8s.io/v1",
    "Job": "apis/batch/v1",
    "Deployment": "apis/apps/v1",
    "InferenceService": "apis/serving.kserve.io/v1beta1",
    "PyTorchJob": "apis/kubeflow.org/v1",
    "Workflow": "apis/argoproj.io/v1alpha1",
    "WorkflowTemplate": "apis/argoproj.io/v1alpha1",
    "TrainJob": "apis/trainer.kubeflow.org/v1alpha1",
    "TrainingRuntime": "apis/trainer.kubeflow.org/v1alpha1",
}


class Api:
    """The objects of one namespace, as plain dicts."""

    def __init__(self, connection, namespace):
        self.connection, self.namespace = connection, namespace

    def call(self, method, kind, name="", body=None, **query):
        response = self.connection.call_api(
            f"/{GROUPS[kind]}/namespaces/{self.namespace}/{kind.lower().replace('policy', 'policie')}s/{name}".rstrip(
                "/"
            ),
            method,
            query_params=list(query.items()),
            header_params={"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"},
            body=body,
            auth_settings=["BearerToken"],
            _preload_content=False,
            _return_http_data_only=True,
            _request_timeout=10,
        )
        return json.loads(response.data)

    def get(self, kind, name):
        try:
            return self.call("GET", kind, name)
        except client.ApiException as error:
            if error.status != 404:
                raise
            return None

    def owned(self, kind, owner):
        """By name."""
        return {
            item["metadata"]["name"]: item
            for item in self.call("GET", kind)["items"]
            if any(entry["uid"] == owner["metadata"]["uid"] for entry in item["metadata"].get("ownerReferences", []))
        }

    def create(self, kind, owner, body):
        """A refusal becomes an event on the owner, and the next round tries again."""
        name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
        reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid}
        references = [{**reference, "controller": True, "blockOwnerDeletion": True}]
        try:
            self.call("POST", kind, body={**body, "metadata": {**body["metadata"], "ownerReferences": references}})
        except client.ApiException as error:
            if error.status in (400, 403, 422):
                event = {
                    "metadata": {"name": f"{name}.{uid}.{kind.lower()}"},
                    "involvedObject": {**reference, "namespace": self.namespace},
                    "type": "Warning",
                    "lastTimestamp": now(),
                    "reason": f"FailedCreate{kind}",
                    "message": f"Error creating: {json.loads(error.body)['message']}",
                }
                with contextlib.suppress(client.ApiException):
                    self.call("POST", "Event", body=event)
            raise

    def patch(self, kind, name, body):
        self.call("PATCH", kind, name, body)

    def delete(self, kind, item, propagation="Background"):
        if "deletionTimestamp" not in item["metadata"]:
            options = {"propagationPolicy": propagation, "preconditions": {"uid": item["metadata"]["uid"]}}
            self.call("DELETE", kind, item["metadata"]["name"], options)

    def set_status(self, job, status):
        if status != job.get("status", {}):
            self.call("PUT", job["kind"], f"{job['metadata']['name']}/status", {**job, "status": status})


@contextlib.contextmanager
def tolerating_api_errors(reported):
    try:
        yield
    except client.ApiException as error:
        if error.status not in (404, 409, 503) and error.body not in reported:
            reported.add(error.body)
            print(f"operator stand-in: {error.status} {error.body}", file=sys.stderr)
    except (OSError, urllib3.exceptions.HTTPError):
        pass  # the API server is restarting


def poll(api, operators, stop):
    reported = set()
    while not stop.wait(0.25):
        for kind, reconcile in operators.items():
            with tolerating_api_errors(reported):
                for job in api.call("GET", kind)["items"]:
                    if "deletionTimestamp" not in job["metadata"]:
                        with tolerating_api_errors(reported):
                            reconcile(api, job)


@contextlib.contextmanager
def running_operators(namespace, operators=OPERATORS):
    """Serves the namespace with $KUBECONFIG's rights. A crash of a stand-in is raised when the block ends."""
    settings = client.Configuration()
    config.load_kube_config(client_configuration=settings)
    settings.retries = False
    stop = threading.Event()
    with client.ApiClient(settings) as connection, ThreadPoolExecutor(1, "operators") as pool:
        polling = pool.submit(poll, Api(connection, namespace), operators, stop)
        try:
            yield
        finally:
            stop.set()
            polling.result()
