"""What the tests ask a run for, and how they read its result."""

import json
import os
import subprocess

from kubeflow.kubeflow_site import Run
from mlflow import MlflowClient

from helpers import KFVISION, TINY, kfvision_json, options
from kfvision.storage import open_store
from kfvision.training.training_folder import TrainingFolder

OVERRIDES = [*TINY, "data.decoder=pillow", "train.epochs=5"]  # the CPU image has no DALI


def parameters(data, folder, name, overrides=OVERRIDES, nodes=2):
    given = {"data": data, "recipe": "digits", "workspace": f"{folder}/ws", "name": name}
    return given | {"overrides": " ".join(overrides), "nodes": nodes, "gpus_per_node": 0}


def as_options(site, given):
    """For `kfvision submit` and `kfvision schedule create`."""
    words = [given["recipe"], "--namespace", site.namespace, *options(*given["overrides"].split())]
    for key in ("data", "workspace", "name", "nodes", "gpus_per_node"):
        words += [f"--{key.replace('_', '-')}", given[key]]
    return words


def submit(site, given):
    return site.run(kfvision_json("submit", *as_options(site, given))["run"]["id"])


def submit_with_kfp(site, pipeline_file, given):
    command = [KFVISION.with_name("kfp"), "--endpoint", site.endpoint, "--namespace", site.namespace, "--output=json"]
    command += ["--existing-token", site.token] if site.token else []
    command += ["run", "submit", "-e", "kfvision", "-r", given["name"], "-f", pipeline_file]
    done = subprocess.run(
        [*command, *(f"{key}={value}" for key, value in given.items())], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return site.run(json.loads(done.stdout[done.stdout.index("{") :])["run_id"])


def submit_to_argo(site, name, given, template="kfvision"):
    arguments = {"parameters": [{"name": key, "value": str(value)} for key, value in given.items()]}
    spec = {"workflowTemplateRef": {"name": template}, "arguments": arguments}
    body = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name}, "spec": spec}
    site.kubectl("create", "-f", "-", body=body)
    return Run(site, site.get("workflow", name))


def on_a_laptop(command, data, workspace, overrides, *words):
    settings = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_TRACKING")}
    words = ["--data", data, "--workspace", workspace, *options(*overrides, "train.device=cpu"), *words]
    return kfvision_json(command, "digits", *words, env=settings | {"OMP_NUM_THREADS": "1"})


def versions(name):
    """The tags of each, the oldest first."""
    found = sorted(MlflowClient().search_model_versions(f"name = '{name}'"), key=lambda one: int(one.version))
    return [{key.removeprefix("kfvision."): value for key, value in one.tags.items()} for one in found]


def training_folder(workspace, training_id):
    return TrainingFolder(open_store(workspace).child(f"trainings/{training_id}"))


def check_is_the_laptops(site, given, laptop):
    """One version, from two pods, with the dataset and the samples of the laptop's training."""
    (version,) = versions(given["name"])
    assert (version["dataset"], version["training"]) == (laptop["dataset"]["id"], laptop["training"]["id"])
    result = training_folder(given["workspace"], version["training"]).read_result()
    assert (result["workers"], result["plan_sha256"]) == (2, laptop["training"]["plan_sha256"])
    if site.is_the_test_node:  # another processor may round otherwise
        assert version["weights_sha256"] == laptop["training"]["weights_sha256"]
