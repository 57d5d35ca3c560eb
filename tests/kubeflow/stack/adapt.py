"""The few changes that upstream's objects need on this node. None touches rights, webhooks, retries or TTLs."""

import os

STORE_PORT = 8333  # SeaweedFS's, on which a MinIO of the node answers instead
_UNUSED_GROUPS = ("istio.io", "metacontroller.k8s.io", "app.k8s.io")
_UNUSED_KINDS = ("StatefulSet", "PersistentVolumeClaim", "NetworkPolicy", "Job")
_UNUSED_CRDS = ("jaxjobs", "mpijobs", "paddlejobs", "tfjobs", "xgboostjobs", "viewers")
_VARIABLES = {"workflow-controller": {"DEFAULT_REQUEUE_TIME": "1s", "LEADER_ELECTION_DISABLE": "true"}}


def for_this_node(objects, commands):
    for one in objects:
        kind, name = one["kind"], one["metadata"]["name"]
        if _is_unused(one) or (kind == "Deployment" and name not in commands):
            continue
        if kind == "Deployment":
            _run_program(one["spec"]["template"]["spec"], commands[name], _VARIABLES.get(name, {}))
        if kind == "ConfigMap":  # a controller that waits long for a core would lose its lease, and exit
            data = one.get("data", {})
            data |= {key: text.replace("leaderElect: true", "leaderElect: false") for key, text in data.items()}
        if kind == "Service" and one["spec"]["selector"].get("app") == "seaweedfs":
            del one["spec"]["selector"]
            yield _endpoints_on_node(one)
        yield one


def _is_unused(one):
    if one["kind"] == "CustomResourceDefinition":
        return one["spec"]["group"].endswith(_UNUSED_GROUPS) or one["spec"]["names"]["plural"] in _UNUSED_CRDS
    return one["apiVersion"].partition("/")[0].endswith(_UNUSED_GROUPS) or one["kind"] in _UNUSED_KINDS


def _run_program(pod, command, variables):
    pod.pop("initContainers", None)  # they wait for other programs, which start.py does
    for volume in pod.get("volumes", []):
        if volume.pop("persistentVolumeClaim", None):
            volume["emptyDir"] = {}
    (container,) = pod["containers"]
    container |= {"command": command, "imagePullPolicy": "Never", "resources": {}}
    container.setdefault("env", []).extend({"name": name, "value": value} for name, value in variables.items())
    # On a busy node, probes that go on would take healthy programs out of service.
    container.pop("livenessProbe", None)
    probe = container.pop("readinessProbe", None)
    if not probe and command == ["start-mysql"]:
        probe = {"tcpSocket": {"port": 3306}}
    if probe:
        container["startupProbe"] = probe | {"initialDelaySeconds": 0, "periodSeconds": 1, "failureThreshold": 600}


def _endpoints_on_node(service):
    name, ports = service["metadata"]["name"], service["spec"]["ports"]
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": "kubeflow", "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [os.environ["NODE_ADDRESS"]]}],
        "ports": [
            {"name": port.get("name", ""), "port": STORE_PORT} for port in ports if port["targetPort"] == STORE_PORT
        ],
    }
