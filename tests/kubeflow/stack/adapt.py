"""The few changes that upstream's objects need on this node. None touches rights, webhooks, retries or TTLs."""

import base64
import os
import subprocess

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


def with_certificates(objects):
    """Does cert-manager's work for KServe's webhooks."""
    authorities = {}
    for wanted in [one for one in objects if one["kind"] == "Certificate"]:
        namespace, (host,) = wanted["metadata"]["namespace"], wanted["spec"]["dnsNames"]
        words = ["-newkey", "rsa:2048", "-nodes", "-keyout", "-", "-subj", "/CN=webhook"]
        command = ["openssl", "req", "-x509", *words, "-addext", f"subjectAltName=DNS:{host}"]
        key, start, rest = subprocess.check_output(command, stderr=subprocess.DEVNULL).partition(b"-----BEGIN CERT")
        data = {"tls.key": base64.b64encode(key).decode(), "tls.crt": base64.b64encode(start + rest).decode()}
        authorities[f"{namespace}/{wanted['metadata']['name']}"] = data["tls.crt"]
        metadata = {"name": wanted["spec"]["secretName"], "namespace": namespace}
        yield {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
    for one in objects:
        if authority := authorities.get(one["metadata"].get("annotations", {}).get("cert-manager.io/inject-ca-from")):
            for webhook in one.get("webhooks", ()):
                webhook["clientConfig"]["caBundle"] = authority
        if one["kind"] != "Certificate":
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
    (container,) = pod["containers"] = [one for one in pod["containers"] if one["name"] != "kube-rbac-proxy"]
    if "--leader-elect" in container.get("args", ()):
        container["args"].remove("--leader-elect")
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
