"""Starting from published weights where the hub cannot be reached."""

import json
import os
import re
import shlex

import pytest
import timm
import torch
from safetensors.torch import save_file

from helpers import free_port, kfvision, kfvision_json, options, prepared
from kfvision.errors import InputError
from kfvision.launch.spec import describe_job
from kfvision.launch.starting_weights import pretrained_weights
from kfvision.training.fine_tuning import load_starting_weights
from kfvision.workspace import Workspace
from tiny_tasks import TINY_TASKS

ON_THE_HUB = "model.name=resnet18.a1_in1k", "model.pretrained=true", "train.max_steps=2"


def task_of(name, *overrides):
    return TINY_TASKS[name].task(*overrides, *(["model.options=null"] if name == "video" else []))


def started_from(name, source, folder, trunk="test_resnet"):
    task, workspace = task_of(name, f"model.name={trunk}", f"model.pretrained={source}"), Workspace.create(str(folder))
    method = task.method(["a", "b"])
    torch.manual_seed(0)
    model = method.build_model()
    loaded = load_starting_weights(task, method, model, pretrained_weights(task, workspace), workspace.weights())
    return model.state_dict(), loaded.not_loaded


@pytest.mark.parametrize("name", ["detect", "keypoints", "layout", "video"])
def test_a_published_file_given_by_its_path_loads_as_the_published_weights_do(name, tmp_path):
    (path := tmp_path / "weights/test_resnet.r160_in1k.safetensors").parent.mkdir()
    save_file(published := timm.create_model("test_resnet").state_dict(), path)
    (expected, left), (found, found_left) = (started_from(name, source, tmp_path) for source in ("true", path))
    assert found_left == left and all(torch.equal(found[key], expected[key]) for key in expected)
    assert any(torch.equal(tensor.flatten(), published["layer1.0.conv2.weight"].flatten()) for tensor in found.values())


@pytest.mark.parametrize("trunk", ["test_resnet", "test_efficientnet"])  # timm refuses for one, and not for the other
def test_the_file_of_another_network_is_still_refused(trunk, tmp_path):
    save_file(timm.create_model("test_byobnet").state_dict(), path := tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=f"other.safetensors does not fit {trunk}"):
        started_from("keypoints", path, tmp_path, trunk)


def modelarts(name, data, folder, *words, status=0, **variables):
    """On a new disk, with an empty cache of the hub's client and the hub at a closed port."""
    closed = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(folder / "hub"), "MA_JOB_DIR": "/job"}
    recipe = json.dumps(task_of(name, *ON_THE_HUB).recipe.model_dump(mode="json"))
    return kfvision(
        *("modelarts", "--recipe", recipe, "--data_url", data, "--train_url", folder / "output", *words),
        *("--workspace", folder / "disk", "--json"),
        status=status,
        env=os.environ | closed | variables,
    )


@pytest.mark.pretrained
def test_the_error_names_the_step_and_the_step_ends_it(shapes, tmp_path):
    refusal = modelarts("classify", shapes, tmp_path, status=2, HF_HUB_OFFLINE="1").stderr  # or it tries for 23 s
    step = shlex.split(re.search("`kfvision (.*?)`", refusal)[1])
    assert step == ["fetch", "hf-hub:timm/resnet18.a1_in1k", "--workspace", str(tmp_path / "output")]
    kfvision(*step)
    said = modelarts("classify", shapes, tmp_path).stderr
    assert "Fetching" not in said and "set this output's Predownload to Yes" in said


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """A workspace after the step, and what the step said."""
    workspace = tmp_path_factory.mktemp("fetched")
    recipes = "classify-resnet-small", "detect-small", "keypoints-small", "layout-small", "video-small"
    return workspace, kfvision_json("fetch", *recipes, "--workspace", workspace)["weights"]


@pytest.mark.pretrained
def test_gc_leaves_what_was_fetched(fetched):
    workspace, weights = fetched
    path = workspace / "weights/resnet18.a1_in1k.safetensors"
    assert [one["path"] for one in weights] == [str(path)] * 4 + [None]  # the small video model starts from nothing
    kfvision("gc", "--workspace", workspace, "--keep-days", 0)
    closed = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(workspace / "hub")}
    again = kfvision_json(
        "fetch", "video-small", *options(*ON_THE_HUB, "model.options=null"), "--workspace", workspace, env=closed
    )
    assert again["weights"][0]["sha256"] == weights[0]["sha256"]


@pytest.mark.long
@pytest.mark.pretrained
@pytest.mark.parametrize("name", TINY_TASKS)
def test_each_task_trains_without_the_hub_under_the_id_that_it_has_with_it(name, fetched, tmp_path):
    task, data = task_of(name, *ON_THE_HUB), TINY_TASKS[name].write(tmp_path / "data")
    done = modelarts(name, data, tmp_path, "--weights_url", fetched[0])
    with_hub = describe_job(task, prepared(task, data, tmp_path / "open")[0])
    assert json.loads(done.stdout)["training"]["id"] == with_hub.id and with_hub.start.kind == "published"
    assert "Fetching" not in done.stderr and (tmp_path / "output/model/bundle.json").exists()
