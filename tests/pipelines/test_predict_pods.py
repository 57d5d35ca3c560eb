"""The chart's kfvision-predict under the stand-ins for KFP and Argo. Its steps run in this process, and no pod does."""

import json
import threading
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from cluster import argo_controller
from cluster.kfp_driver import KfpRun
from kfp import dsl, kubernetes
from kfp.dsl.executor import Executor

from helm import rendered, settings_of
from helpers import write_shapes
from kfp_api import KfpApi, check_documents
from kfvision.launch.kubernetes.site import Site
from kfvision_pipelines import argo_step, chart_jobs, components, runtime
from kfvision_pipelines.pipeline import MessageToDict

pytestmark = pytest.mark.tools

VALUES = {
    "image": {"repository": "ours", "tag": "cpu"},
    "gpuResource": "example.com/gpu",
    "steps": {"nodeSelector": {"small": "yes"}},
    "predict": {"maxParts": 3, "filesPerPart": 8, "minFilesForGpu": 10},
    "worker": {"image": "ours:cuda", "nodeSelector": {"large": "yes"}, "tolerations": [{"key": "gpu"}]},
    "argo": {"enabled": True},
    "pipeline": {"upload": "api"},
}
LIKE_A_WORKER = "ours:cuda", {"large": "yes"}, {"example.com/gpu": "1"}
LIKE_A_STEP = "ours:cpu", {"small": "yes"}, None


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return rendered(VALUES | {"claims": [{"name": "all", "mountPath": str(tmp_path_factory.getbasetemp())}]})


def kfp_documents(objects):
    return check_documents(*yaml.safe_load_all(objects["ConfigMap", "kfvision-pipeline"]["data"]["predict.yaml"]))


class PodsHere:
    """Runs each pod's component, one at a time, and notes where the parts would have run."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._patch, self._turn, self.steps, self.parts = folder, monkeypatch, threading.Lock(), [], []

    def run(self, step, pod):
        (main,) = pod["containers"]
        with self._turn:
            self.steps.append(step)
            (folder := self._folder / str(len(self.steps))).mkdir(parents=True)
            if step == "predict-part":
                self.parts.append((main["image"], pod["nodeSelector"], main["resources"].get("limits")))
            else:
                assert main["image"] == "ours:cpu" and "limits" not in main["resources"]
            if "--executor_input" in main["args"]:
                after = dict(pairwise(main["args"]))
                given, name = after["--executor_input"], after["--function_to_execute"]
                Executor(json.loads(given.replace("/tmp/outputs", str(folder))), components.COMPONENTS[name]).execute()
            else:
                self._patch.setattr(argo_step, "OUTPUTS", str(folder))
                argo_step.main(main["command"][-1], *main["args"])
        return folder


@pytest.fixture
def in_a_pod(objects, monkeypatch, tmp_path):
    own = {"nodeSelector": {"small": "yes"}, "containers": [{"name": "main", "image": "ours:cpu"}]}
    monkeypatch.setattr(Site, "_own_pod", {"metadata": {}, "spec": own})
    monkeypatch.setattr(runtime, "is_in_pod", lambda: True)
    monkeypatch.setattr(runtime, "_set_up_pod", lambda: Site(None, settings_of(objects)))
    monkeypatch.setattr(runtime, "_TERMINATION_LOG", tmp_path / "last-words")
    monkeypatch.setattr(runtime, "stop_on_signals", nullcontext)  # the stand-ins run a loop in threads
    monkeypatch.setattr(runtime, "tune_garbage_collector", lambda: None)


def under_kfp(objects, pods, values):
    assert KfpRun(pods, *kfp_documents(objects)).execute(values)


def under_argo(objects, pods, values):
    spec = objects["WorkflowTemplate", "kfvision-predict"]["spec"]
    argo_controller._run(pods, spec, spec["entrypoint"], {name: str(value) for name, value in values.items()})


@pytest.mark.parametrize("engine", [under_kfp, under_argo])
def test_parts_get_gpus_only_for_many_new_files(objects, in_a_pod, trained, photos, tmp_path, monkeypatch, engine):
    def night(name, **more):
        pods, table = PodsHere(tmp_path / name, monkeypatch), tmp_path / f"{name}.jsonl"
        values = {"model": trained, "data": f" {photos} ", "output": str(table), "workspace": str(tmp_path / "ws")}
        engine(objects, pods, values | more)
        assert pods.steps[-2:] == ["write-predictions", "check-drift"]
        assert len(table.read_text().splitlines()) == len(list(photos.rglob("*.png")))
        return pods.parts

    assert night("first") == [LIKE_A_WORKER] * 3
    assert "level 0.05" in (tmp_path / "first/9/page").read_text()
    assert night("quiet", drift_level=0.25) == [LIKE_A_STEP]
    assert "level 0.25" in (tmp_path / "quiet/5/page").read_text()
    night = partial(night, drift_level=0)
    write_shapes(photos, 3, first_seed=600)
    assert night("few") == [LIKE_A_STEP] * 2
    write_shapes(photos, 4, first_seed=700)
    assert night("no-gpus", gpus_per_part=0, parts=50) == [LIKE_A_STEP] * 3


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [({"output": "/home/table.csv"}, "on no volume that the pods share"), ({"drift_level": "5%"}, "must be a number")],
)
def test_a_mistake_starts_no_part(objects, in_a_pod, trained, photos, tmp_path, monkeypatch, capsys, wrong, expected):
    pods = PodsHere(tmp_path / "pods", monkeypatch)
    values = {"model": trained, "data": photos, "output": f"{tmp_path}/out/", "workspace": tmp_path / "ws"}
    with pytest.raises(SystemExit, match="2"):
        under_argo(objects, pods, values | wrong)
    assert pods.steps == ["plan-prediction"] and expected in capsys.readouterr().err


def test_the_chart_binds_a_part_as_kfps_sdk_would(objects):
    @dsl.pipeline
    def by_the_sdk():
        with dsl.ParallelFor(components.plan_prediction(model="", data="", output="").outputs["Output"]) as part:
            placed = components.place_part(part=part).outputs
            task = components.predict_part(part=part).set_container_image(placed["image"])
            task.set_accelerator_type("example.com/gpu").set_accelerator_limit(placed["gpus"])
            kubernetes.add_node_selector_json(task, placed["node_selector"])

    def binding(pipeline, platform):
        container = pipeline["deploymentSpec"]["executors"]["exec-predict-part"]["container"]
        pod = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-predict-part"]
        task = pipeline["components"]["comp-for-loop-1"]["dag"]["tasks"]["predict-part"]
        accelerator = [container["resources"]["accelerator"][key] for key in ("resourceType", "resourceCount")]
        return task["inputs"], task["dependentTasks"], accelerator, container["image"], pod["nodeSelector"]

    theirs = MessageToDict(by_the_sdk.pipeline_spec), MessageToDict(by_the_sdk.platform_spec)
    assert binding(*kfp_documents(objects)) == binding(*theirs)


@pytest.mark.parametrize(
    ("values", "image", "gpus"),
    [
        ({"predict": {"gpus": 1}, "evaluate": {"gpus": 0}}, "ours:cuda", "1"),
        ({"predict": {"gpus": 0}, "evaluate": {"gpus": 2}}, "ours:cpu", None),
        ({"training": {"queue": "gpus"}}, "ours:cpu", None),
    ],
)
def test_with_these_values_a_part_is_the_same_in_every_run(values, image, gpus):
    objects = rendered(VALUES | values)
    for_kfp = kfp_documents(objects)[0]["deploymentSpec"]["executors"]["exec-predict-part"]["container"]
    templates = objects["WorkflowTemplate", "kfvision-predict"]["spec"]["templates"]
    (for_argo,) = (one for one in templates if one["name"] == "predict-part")
    assert (for_kfp["image"], for_argo["container"]["image"]) == (image, image) and "podSpecPatch" not in for_argo
    assert for_argo["container"]["resources"].get("limits", {}).get("example.com/gpu") == gpus
    assert for_kfp["resources"].get("accelerator", {}).get("resourceCount") == gpus


@pytest.mark.shared_data
def test_the_charts_hook_uploads_both_pipelines_once(objects, tmp_path, monkeypatch, capsys):
    for name, text in objects["ConfigMap", "kfvision-pipeline"]["data"].items():
        (tmp_path / name).write_text(text)
    command = objects["Job", "kfvision-upload"]["spec"]["template"]["spec"]["containers"][0]["command"]
    words = [str(tmp_path / Path(word).name) if word.startswith("/pipeline/") else word for word in command[4:]]
    monkeypatch.setattr(chart_jobs, "Api", lambda: None)
    monkeypatch.setattr(chart_jobs, "check_operators", lambda _: "")
    with KfpApi().serving() as api:
        monkeypatch.setenv("KF_PIPELINES_ENDPOINT", api.address)
        for expected in (" now.", " already."):
            chart_jobs._upload_hook(*words)
            assert capsys.readouterr().out.count(expected) == 2
    assert [one["display_name"] for one in api.pipelines] == ["kfvision", "kfvision-predict"]
    for pipeline in api.pipelines:
        newest = [one for one in api.versions if one["pipeline_id"] == pipeline["pipeline_id"]][-1]
        assert api.documents[newest["pipeline_version_id"]][0]["pipelineInfo"]["name"] == pipeline["display_name"]
        assert newest["display_name"].startswith(f"{pipeline['display_name']}-0-")
