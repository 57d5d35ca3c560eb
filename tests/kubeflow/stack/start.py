"""Installs Kubeflow on the node that it runs on, from upstream's manifests, and writes the command's variables.

KUBECONFIG, NAMESPACE       who installs the chart, and where
ADMIN_KUBECONFIG            a cluster admin, which without --multi-user is the same
KF_PIPELINES_ENDPOINT       the web UI if the folder has one, else the API server
KFVISION_KFP_TOKEN          with --multi-user, the owner's token for KFP
S3, AWS_*                   a folder in a MinIO other than KFP's own
VALUES                      a values file for the chart
SCREENSHOTS                 a folder that can be read from outside
NODE_ADDRESS, NODE_LOGS     as on every node; the logs of Kubeflow's programs are there too
"""

import argparse
import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import admin
import boto3
import programs
import upstream
import yaml
from adapt import STORE_PORT, for_this_node, with_certificates
from botocore.exceptions import BotoCoreError, ClientError
from cluster.node import crds

STATE, LOGS, NODE = Path("/run/stack"), Path(os.environ["NODE_LOGS"]), os.environ["NODE_ADDRESS"]
# A program that starts before those that it needs would exit, or wait ever longer.
LATER = [["ml-pipeline"], ["ml-pipeline-persistenceagent", "ml-pipeline-scheduledworkflow"]]


def main():
    options = parse_options()
    STATE.mkdir()
    kfp = programs.release("kfp", options.kfp)
    releases, paths, runtimes = upstream.plan(kfp, options)
    upstream.copy_manifests(releases)
    objects = list(for_this_node(with_certificates(upstream.render(paths)), programs.commands(kfp)))
    artifact_keys = next(one["stringData"] for one in objects if name_of(one) == "mlpipeline-minio-artifact")

    start_service_proxy()
    start_minio("mlpipeline", STORE_PORT, artifact_keys["accesskey"], artifact_keys["secretkey"])
    s3_endpoint = start_minio(admin.BUCKET, 9000, *admin.KEYS.values())
    programs.import_image(images_in(objects), releases, kfp)
    install(objects)
    if runtimes:
        wait_for("Trainer's webhook", lambda: succeeds("apply", "--server-side", "-k", runtimes))

    namespace = admin.PROFILE if options.multi_user else "kubeflow"
    create([*(admin.profile(artifact_keys) if options.multi_user else []), *admin.for_the_chart(namespace)])
    (STATE / "values.yaml").write_text(yaml.safe_dump(admin.values(s3_endpoint)))
    has_ui = "ml-pipeline-ui" in programs.commands(kfp)
    host = "ml-pipeline-ui.kubeflow.svc.cluster.local" if has_ui else "ml-pipeline.kubeflow.svc.cluster.local:8888"
    variables = {
        "ADMIN_KUBECONFIG": os.environ["KUBECONFIG"],
        "NAMESPACE": namespace,
        "KF_PIPELINES_ENDPOINT": f"http://{host}",
        "S3": f"s3://{admin.BUCKET}/suite",
        "AWS_ENDPOINT_URL": s3_endpoint,
        **admin.KEYS,
        "VALUES": str(STATE / "values.yaml"),
        "SCREENSHOTS": "/run/outbox",
        **(as_owner() if options.multi_user else {}),
    }
    (STATE / "variables").write_text("".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items()))


def parse_options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kfp", default="2.17.0")
    parser.add_argument("--trainer", default="2.3.0")
    parser.add_argument("--training-operator", default="1.9.4")
    parser.add_argument("--kserve", default="0.20.0")
    parser.add_argument("--multi-user", action="store_true")
    return parser.parse_args()


def start_service_proxy():
    """For Services with an address. In a user namespace, only the older iptables takes many rules at once."""
    for tool in ("iptables", "iptables-save", "iptables-restore"):
        (STATE / tool).symlink_to(shutil.which(tool.replace("iptables", "iptables-legacy")))
    subprocess.run(["ip", "route", "add", "10.96.0.0/24", "dev", "lo", "src", NODE], check=True)
    untouched = ["conntrack-max-per-core", "conntrack-tcp-timeout-established", "conntrack-tcp-timeout-close-wait"]
    words = [f"--kubeconfig={os.environ['KUBECONFIG']}", "--iptables-localhost-nodeports=false", "--oom-score-adj=0"]
    daemon(
        "kube-proxy",
        ["kube-proxy", *words, *(f"--{name}=0" for name in untouched)],
        PATH=f"{STATE}:{os.environ['PATH']}",
    )


def start_minio(bucket, port, key, secret):
    settings = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", f"/var/lib/minio-{bucket}", "--address", f"{NODE}:{port}", "--quiet"]
    daemon(f"minio-{bucket}", command, MINIO_ROOT_USER=key, MINIO_ROOT_PASSWORD=secret, **settings)
    endpoint = f"http://{NODE}:{port}"
    client = boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret)

    def has_bucket():
        try:
            return client.create_bucket(Bucket=bucket)
        except (BotoCoreError, ClientError):
            return False

    wait_for("MinIO", has_bucket)
    return endpoint


def images_in(objects):
    """Also those that only a controller's settings name, and the one in the Training Operator's source."""
    text = json.dumps([one for one in objects if one["kind"] == "Deployment"])
    named = re.findall(r'"((?:[a-z]+\.)+[a-z]+/[\w./-]+:[\w.-]+)"', text) + re.findall(r'"image": "([^"]+)"', text)
    return {*named, "alpine:3.10"}


def install(objects):
    def of_kind(*kinds):
        return [one for one in objects if one["kind"] in kinds]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(crds.install, map(crds.without_descriptions, of_kind("CustomResourceDefinition"))))
    namespaces = {one["metadata"].get("namespace") for one in objects} - {None}
    create([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in namespaces])
    create([one for one in objects if one["kind"] not in ("CustomResourceDefinition", "Namespace", "Deployment")])

    deployments = {name_of(one): one for one in of_kind("Deployment")}
    first = [name for name in deployments if not any(name in stage for stage in LATER)]
    for names, needed in [
        (first, ["mysql", "metadata-grpc-deployment"]),
        (LATER[0], LATER[0]),
        (LATER[1], deployments),
    ]:
        create([deployments[name] for name in names])
        wait_for(", ".join(needed), lambda needed=needed: ready_deployments() >= set(needed))


def ready_deployments():
    """Also links each one's log into NODE_LOGS."""
    ready = set()
    for pod in json.loads(crds.call("/api/v1/pods"))["items"]:
        name, namespace = name_of(pod), pod["metadata"]["namespace"]
        deployment = pod["metadata"]["generateName"].rsplit("-", 2)[0]
        for container in pod["status"].get("containerStatuses", []):
            folder = Path("/var/log/pods", f"{namespace}_{name}_{pod['metadata']['uid']}", container["name"])
            (link := LOGS / f"{deployment}.log").unlink(missing_ok=True)
            link.symlink_to(folder / f"{container['restartCount']}.log")
            if container["ready"]:
                ready.add(deployment)
            elif "running" in container["state"] and any("cert" in one["name"] for one in pod["spec"]["volumes"]):
                # An operator writes its certificate to a Secret. The kubelet shows it a minute later, or on any change.
                succeeds("-n", namespace, "annotate", "--overwrite", "pod", name, f"looked-at={time.time()}")
    return ready


def as_owner():
    def token(*words):
        return kubectl("create", "token", admin.OWNER, "--duration=168h", *words).strip()

    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    config["users"] = [{"name": "owner", "user": {"token": token()}}]
    config["contexts"][0]["context"] |= {"user": "owner", "namespace": admin.PROFILE}
    (file := STATE / "kubeconfig").write_text(yaml.safe_dump(config))
    return {"KUBECONFIG": str(file), "KFVISION_KFP_TOKEN": token("--audience=pipelines.kubeflow.org")}


def name_of(one):
    return one["metadata"]["name"]


def create(objects):
    kubectl("create", "--validate=false", "-f", "-", body={"apiVersion": "v1", "kind": "List", "items": objects})


def kubectl(*words, body=None):
    return subprocess.check_output(["kubectl", *words], input=json.dumps(body), text=True)


def succeeds(*words):
    with (LOGS / "start.log").open("w") as log:
        return subprocess.run(["kubectl", *words], stdout=log, stderr=log, check=False).returncode == 0


def daemon(name, command, **variables):
    with (LOGS / f"{name}.log").open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.Popen(command, env=os.environ | variables, start_new_session=True, **streams)


def wait_for(what, condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            subprocess.run(["tail", "-n", "8", *sorted(LOGS.glob("*.log"))], stdout=sys.stderr, check=False)
            sys.exit(f"{kubectl('get', 'pods', '--all-namespaces')}The stack gave up waiting for {what}.")
        time.sleep(1)


if __name__ == "__main__":
    gc.disable()  # it would be most of the time that loading the CRDs takes
    main()
