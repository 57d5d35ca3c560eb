"""Renders upstream's own manifests from the source trees, with no network."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from programs import PROGRAMS, SOURCES, release

COPIES = Path("/run/stack/src")
_ARGO = re.compile(r"https://github.com/argoproj/argo-workflows/(\S+)\?ref=v([\d.]+)\S*")
_JOBSET = re.compile(r"https://github.com/kubernetes-sigs/jobset/releases/download/v(\d+\.\d+)\S*")


def plan(kfp, options):
    """The releases that run, the manifests that install them, and Trainer's stock runtimes."""
    releases, runtimes = [kfp, _argo_of(kfp)], None
    kustomize = COPIES / kfp / "manifests/kustomize"
    if options.multi_user:
        paths = [_platform() / "common/kubeflow-roles/base", kustomize / "env/platform-agnostic-multi-user"]
    else:
        paths = [kustomize / "cluster-scoped-resources", kustomize / "env/platform-agnostic"]
    if options.training_operator != "none":
        releases.append(operator := release("training-operator", options.training_operator))
        paths.append(COPIES / operator / "manifests/overlays" / ("kubeflow" if options.multi_user else "standalone"))
    if options.trainer != "none":
        releases += [trainer := release("trainer", options.trainer), _jobset_of(trainer)]
        overlays = COPIES / trainer / "manifests/overlays"
        paths.append(overlays / "manager")
        if options.multi_user:
            paths.append(_trainer_roles(overlays, options.trainer))
        runtimes = overlays / "runtimes"
    if options.kserve != "none":
        releases.append(kserve := release("kserve", options.kserve))
        paths += [COPIES / kserve / "config/default", COPIES / kserve / "config/configmap"]
        if options.multi_user:
            paths.append(COPIES / kserve / "config/overlays/kubeflow/cluster-role.yaml")
    return releases, paths, runtimes


def _platform():
    if not (found := max(SOURCES.glob("manifests-*"), default=None)):
        sys.exit("--multi-user needs the roles of kubeflow/manifests. Put it in the folder's src/manifests-VERSION.")
    return found


def _trainer_roles(overlays, version):
    """Kubeflow's own where it ships that version, since they give an owner less than Trainer's."""
    shipped = _platform() / "applications/trainer/upstream/overlays"
    is_shipped = f"newTag: v{version}" in (shipped / "manager/kustomization.yaml").read_text()
    return (shipped if is_shipped else overlays) / "kubeflow-platform/kubeflow-trainer-roles.yaml"


def _argo_of(kfp):
    text = (SOURCES / kfp / "manifests/kustomize/third-party/argo/base/kustomization.yaml").read_text()
    return release("argo", _ARGO.search(text)[2])


def _jobset_of(trainer):
    """The latest patch of the version that Trainer installs."""
    minor = _JOBSET.search((SOURCES / trainer / "manifests/third-party/jobset/kustomization.yaml").read_text())[1]
    versions = [path.name.removeprefix("jobset-") for path in PROGRAMS.glob(f"jobset-{minor}.*")]
    return release("jobset", max(versions, default=f"{minor}.0"))


def copy_manifests(releases):
    """KFP's and Trainer's kustomizations name Argo's and JobSet's by URL. The copies name each other."""
    for name in releases:
        folder = "config" if name.startswith(("jobset", "kserve")) else "manifests"
        shutil.copytree(SOURCES / name / folder, COPIES / name / folder)
    jobset = next((name for name in releases if name.startswith("jobset")), None)
    for file in COPIES.rglob("kustomization.yaml"):
        top = os.path.relpath(COPIES, file.parent)
        text = _ARGO.sub(rf"{top}/argo-\2/\1", file.read_text())
        file.write_text(_JOBSET.sub(f"{top}/{jobset}/config/default", text))


def render(paths):
    """The objects of those kustomizations and files. Of two with one name, the later counts."""
    with ThreadPoolExecutor(2) as pool:
        found = [one for text in pool.map(_text, paths) for one in yaml.load_all(text, yaml.CSafeLoader) if one]
    return list(
        {(one["kind"], one["metadata"].get("namespace"), one["metadata"]["name"]): one for one in found}.values()
    )


def _text(path):
    if path.is_file():
        return path.read_text()
    done = subprocess.run(["kubectl", "kustomize", path], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"Could not render {path}: {done.stderr}")
    return done.stdout
