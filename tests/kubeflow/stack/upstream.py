"""Renders upstream's own manifests from the source trees, with no network."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from programs import PROGRAMS, SOURCES, release

COPIES = Path("/run/stack/src")
_ARGO = re.compile(r"https://github.com/argoproj/argo-workflows/(\S+)\?ref=v([\d.]+)\S*")
_JOBSET = re.compile(r"https://github.com/kubernetes-sigs/jobset/releases/download/v(\d+\.\d+)\S*")


def argo_of(kfp):
    text = (SOURCES / kfp / "manifests/kustomize/third-party/argo/base/kustomization.yaml").read_text()
    return release("argo", _ARGO.search(text)[2])


def jobset_of(trainer):
    """The latest patch of the version that Trainer installs."""
    minor = _JOBSET.search((SOURCES / trainer / "manifests/third-party/jobset/kustomization.yaml").read_text())[1]
    versions = [path.name.removeprefix("jobset-") for path in PROGRAMS.glob(f"jobset-{minor}.*")]
    return release("jobset", max(versions, default=f"{minor}.0"))


def copy_manifests(releases):
    """KFP's and Trainer's kustomizations name Argo's and JobSet's by URL. The copies name each other."""
    for name in releases:
        folder = "config" if name.startswith("jobset") else "manifests"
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
