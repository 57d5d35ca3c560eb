"""Ready-made programs in the place of upstream's images.

The folder that on_stack.sh is given holds, readable by all:

    src/NAME-VERSION/               the source tree of each program below, for its manifests
    src/manifests-VERSION/          kubeflow/manifests, for --multi-user
    kfp-VERSION/bin/                apiserver, persistence-agent, scheduledworkflow, driver, launcher-v2
    kfp-VERSION/ui/                 client/ and server/, as in the frontend's image (optional)
    argo-VERSION/bin/               workflow-controller, argoexec
    training-operator-VERSION/bin/  training-operator
    trainer-VERSION/bin/            trainer-controller-manager
    jobset-VERSION/bin/             jobset
    kserve-VERSION/bin/             manager
    mysql/, node/, envoy/           installations, each with its bin/
    metadata/                       a virtual environment of the machine's Python, with ml-metadata
"""

import contextlib
import json
import subprocess
import sys

from cluster.node.images import POD_CHECKOUT, PROGRAMS, SYSTEM, write_image

SOURCES = PROGRAMS / "src"
_MYSQL = f"""#!/bin/sh -e
options="--no-defaults --basedir={PROGRAMS}/mysql --datadir=/var/lib/mysql --performance-schema=OFF"
[ -d /var/lib/mysql/mysql ] || mysqld $options --initialize-insecure
echo "CREATE USER IF NOT EXISTS root; GRANT ALL ON *.* TO root;" >/tmp/login.sql
exec mysqld $options --init-file=/tmp/login.sql --socket=/tmp/mysql.sock --mysqlx=OFF --skip-name-resolve "$@"
"""


def release(name, version):
    """The folder's name for that version."""
    if not (PROGRAMS / f"{name}-{version}/bin").is_dir():
        others = ", ".join(sorted(path.name for path in PROGRAMS.glob(f"{name}-*"))) or "none"
        sys.exit(f"The folder of programs has no {name}-{version}/bin. It has: {others}.")
    return f"{name}-{version}"


def commands(kfp):
    """By the name of upstream's Deployment. One that is not named here does not run."""
    front = POD_CHECKOUT / "tests/kubeflow/stack/metadata_server.py"
    found = {
        "mysql": ["start-mysql"],
        "metadata-grpc-deployment": [f"{PROGRAMS}/metadata/bin/python", str(front)],
        "ml-pipeline": ["apiserver", "--config=/config", "-logtostderr=true"],
        "ml-pipeline-persistenceagent": _as_in_image(kfp, "persistenceagent", "persistence-agent"),
        "ml-pipeline-scheduledworkflow": _as_in_image(kfp, "scheduledworkflow", "scheduledworkflow"),
        "workflow-controller": ["workflow-controller"],
        "training-operator": ["training-operator", "--enable-scheme=pytorchjob"],
        "kubeflow-trainer-controller-manager": ["trainer-controller-manager"],
        "jobset-controller-manager": ["jobset"],
        "kserve-controller-manager": ["manager"],
    }
    if (ui := PROGRAMS / kfp / "ui").is_dir():
        found["ml-pipeline-ui"] = ["node", f"{ui}/server/dist/server.js", f"{ui}/client", "3000"]
        found["metadata-envoy-deployment"] = ["envoy", "--concurrency", "1", "--disable-hot-restart", "-c"]
    return found


def import_image(names, releases, kfp):
    """One image under all those names. It only points at the programs, because each container copies its image."""
    config = json.loads((SOURCES / kfp / "backend/src/apiserver/config/config.json").read_text())
    config.pop("plugins", None)  # it names somebody else's MLflow
    entries = {
        "/tmp": None,
        "/etc/nsswitch.conf": b"hosts: files dns\n",
        "/config/config.json": json.dumps(config).encode(),
        "/scripts/start-mysql": _MYSQL.encode(),
        "/scripts/nslookup": b'#!/bin/sh\nexec getent hosts "$1"\n',  # for the Training Operator's init container
        **{path: path.readlink() for path in SYSTEM if path.is_symlink()},
    }
    folders = [f"{PROGRAMS}/{name}/bin" for name in (*releases, "mysql", "node", "envoy")]
    variables = {
        "PATH": ":".join(["/scripts", *folders, "/usr/bin", "/bin"]),
        "HOME": "/tmp",
        "TAG_NAME": "unknown" if kfp.startswith("kfp-2.15") else kfp.removeprefix("kfp-"),  # as their images have it
        "LOG_LEVEL": "info",
        "EXECUTIONTYPE": "Workflow",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOGC": "400",
    }
    with contextlib.chdir("/run/stack"):
        write_image("programs", "1", entries, User="65532", Env=[f"{key}={value}" for key, value in variables.items()])
        _ctr("import", "--snapshotter", "native", "programs.tar")
    _ctr("tag", "localhost/programs:1", *map(_full_name, names))


def _as_in_image(kfp, image, program):
    """The shell line that turns the Deployment's variables into flags, which differ between versions."""
    text = (SOURCES / kfp / f"backend/Dockerfile.{image}").read_text()
    *shell, line = json.loads(text.rpartition("\nCMD ")[2])
    return [*shell, f"exec {program} {line.partition(' ')[2]}"]


def _full_name(image):
    owner, _, name = image.partition("/")
    return image if name and "." in owner else f"docker.io/{'' if name else 'library/'}{image}"


def _ctr(*words):
    subprocess.run(["ctr", "--namespace", "k8s.io", "images", *words], check=True, stdout=subprocess.DEVNULL)
