"""The pod that scores gets a GPU if the run has GPUs and a new model. No cluster takes part, and no GPU."""

import json
from types import SimpleNamespace

import pytest
import yaml
from cluster import argo_controller
from cluster.kfp_driver import KfpRun
from kfp import dsl, kubernetes

from helm import rendered, settings_of
from helpers import SMALL_NET, tiny_task, train_here
from kfp_api import check_documents
from kfvision.launch.kubernetes.site import Site
from kfvision.steps.evaluate import evaluate
from kfvision.steps.place import place
from kfvision_pipelines import components
from kfvision_pipelines.pipeline import MessageToDict

pytestmark = pytest.mark.tools

VALUES = {
    "image": {"repository": "ours", "tag": "cpu"},
    "gpuResource": "example.com/gpu",
    "steps": {"nodeSelector": {"small": "yes"}},
    "worker": {"image": "ours:cuda", "nodeSelector": {"large": "yes"}, "tolerations": [{"key": "gpu"}]},
    "argo": {"enabled": True},
    "pipeline": {"upload": "kubernetes"},
}
LIKE_A_WORKER = "ours:cuda", {"large": "yes"}, {"example.com/gpu": "1"}
LIKE_A_STEP = "ours:cpu", {"small": "yes"}, None


@pytest.fixture(scope="module")
def objects():
    return rendered(VALUES)


def kfp_documents(objects):
    return check_documents(*yaml.safe_load_all(objects["ConfigMap", "kfvision-pipeline"]["data"]["pipeline.yaml"]))


def argo_step(objects):
    (step,) = (one for one in objects["WorkflowTemplate", "kfvision"]["spec"]["templates"] if one["name"] == "evaluate")
    return step


def pods_that_score(objects, placement, folder):
    """As the stand-ins for KFP and for Argo make them, with every other step's outputs made up."""
    pods = []

    def run(step, pod):
        outputs = {"snapshot": "s", "recipe": "r", "Output": [] if step == "snapshot" else "o", **placement._asdict()}
        (folder / "executor_output.json").write_text(json.dumps({"parameterValues": outputs}))
        for name, value in outputs.items():
            (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
        if step == "evaluate":
            (main,) = pod["containers"]
            pods.append((main["image"], pod["nodeSelector"], main["resources"].get("limits")))
        return folder

    workflow, spec = SimpleNamespace(run=run), objects["WorkflowTemplate", "kfvision"]["spec"]
    assert KfpRun(workflow, *kfp_documents(objects)).execute({"data": "d"})
    argo_controller._run(workflow, spec, spec["entrypoint"], {"data": "d"})
    return pods


def test_it_is_like_a_worker_only_with_gpus_and_a_model_to_score(objects, new_dataset, tmp_path, monkeypatch):
    own = {"spec": {"nodeSelector": {"small": "yes"}, "containers": [{"name": "main", "image": "ours:cpu"}]}}
    monkeypatch.setattr(Site, "_own_pod", own)
    dataset, site = new_dataset(), Site(None, settings_of(objects))
    uris = train_here(tiny_task(SMALL_NET, "train.max_steps=1"), dataset).folder.bundle.uri, dataset.store.uri
    assert pods_that_score(objects, place(site, *uris, 8), tmp_path) == [LIKE_A_WORKER] * 2
    assert pods_that_score(objects, place(site, *uris, 0), tmp_path) == [LIKE_A_STEP] * 2
    evaluate(*uris)
    assert pods_that_score(objects, place(site, *uris, 8), tmp_path) == [LIKE_A_STEP] * 2
    assert (argo_step(objects)["nodeSelector"], argo_step(objects)["tolerations"]) == ({}, [{"key": "gpu"}])


def test_it_tolerates_what_the_workers_template_does():
    template = {"spec": {"nodeSelector": {"pool": "gpu"}, "tolerations": [{"key": "pool"}]}}
    objects = rendered(VALUES | {"worker": VALUES["worker"] | {"podTemplate": template}})
    assert argo_step(objects)["tolerations"] == [{"key": "gpu"}, {"key": "pool"}]


def test_the_chart_binds_it_as_kfps_sdk_would(objects):
    @dsl.pipeline
    def by_the_sdk():
        placed = components.place(model="", dataset="").outputs
        task = components.evaluate(model="", dataset="").set_container_image(placed["image"])
        task.set_accelerator_type("example.com/gpu").set_accelerator_limit(placed["gpus"])
        kubernetes.add_node_selector_json(task, placed["node_selector"])

    def binding(pipeline, platform, dag):
        container = pipeline["deploymentSpec"]["executors"]["exec-evaluate"]["container"]
        pod = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-evaluate"]
        inputs = dag["dag"]["tasks"]["evaluate"]["inputs"]["parameters"]
        return (
            {key: value for key, value in inputs.items() if key not in ("model", "dataset", "recipe")},
            [container["resources"]["accelerator"][key] for key in ("resourceType", "resourceCount")],
            container["image"],
            pod["nodeSelector"],
            "place" in dag["dag"]["tasks"]["evaluate"]["dependentTasks"],
        )

    (pipeline, platform), theirs = kfp_documents(objects), MessageToDict(by_the_sdk.pipeline_spec)
    expected = binding(theirs, MessageToDict(by_the_sdk.platform_spec), theirs["root"])
    assert binding(pipeline, platform, pipeline["components"]["comp-exit-handler-1"]) == expected


@pytest.mark.parametrize(
    ("values", "image", "gpus"),
    [
        ({"evaluate": {"gpus": 2}}, "ours:cuda", "2"),
        ({"evaluate": {"gpus": 0}}, "ours:cpu", None),
        ({"training": {"queue": "gpus"}}, "ours:cpu", None),
        ({"worker": {"podTemplate": {"spec": {"runtimeClassName": "nvidia"}}}}, "ours:cpu", None),
        ({"evaluate": {"resources": {"limits": {"ephemeral-storage": "9Gi"}}}}, "ours:cpu", None),
    ],
)
def test_with_these_values_it_is_the_same_in_every_run(values, image, gpus):
    objects = rendered(VALUES | values)
    for_kfp = kfp_documents(objects)[0]["deploymentSpec"]["executors"]["exec-evaluate"]["container"]
    for_argo = argo_step(objects)["container"]
    assert (for_kfp["image"], for_argo["image"]) == (image, image) and "podSpecPatch" not in argo_step(objects)
    assert for_argo["resources"].get("limits", {}).get("example.com/gpu") == gpus
    assert ("example.com/gpu" in str(for_kfp["resources"])) == bool(gpus)
