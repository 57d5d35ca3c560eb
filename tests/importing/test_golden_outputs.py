"""Imported checkpoints give what the authors' own code gave for the same generated weights and inputs."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from mlflow import pyfunc
from safetensors.torch import load_file
from torch.nn.functional import pad

from authors_checkpoints import golden_state, picture, published, save_as_glore, with_class_names
from helpers import SHARED_DATA, prepared, start_run, train_here
from kfvision.api import evaluate, import_model, load_model
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import load_module
from kfvision.storage import open_store
from kfvision.tasks import load_task
from synthetic_rooms import write_rooms
from synthetic_videos import write_motions

pytestmark = pytest.mark.shared_data

DETR = {"model.attending": 20}


@pytest.fixture
def home(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # up to 2 GB


@pytest.fixture(autouse=True)
def only_the_long_tests_register(request, monkeypatch):
    """Copying models of this size into MLflow would take half of the time."""
    if not request.node.get_closest_marker("long"):
        version = {"name": "net", "version": 1, "reused": False}
        monkeypatch.setattr("kfvision.steps.import_model._register", lambda *_: version)


def saved(state, home):
    torch.save(state, home / "weights.pth")
    return home / "weights.pth"


def imported(recipe, file, overrides=None, **keywords):
    result = import_model(recipe, file, workspace=file.parent / "ws", name="net", overrides=overrides, **keywords)
    bundle = Bundle(open_store(result.bundle))
    method = bundle.task.method(bundle.classes)
    return result, method, load_module(bundle, method).requires_grad_(False)


def imagenet(images):
    return (images / 255 - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]


def assert_recorded(ours, recorded):
    assert ours.flatten().tolist() == pytest.approx(np.ravel(recorded).tolist(), abs=1e-4)


def coco_categories():
    return json.loads((SHARED_DATA / "coco-tiny/annotations/instances_val2017.json").read_text())["categories"]


@pytest.mark.parametrize("name", ["fastpose-se-resnet50", "fastpose-resnet50"])
def test_fastpose(home, name):
    result, method, model = imported("fastpose-coco", saved(golden_state(name), home))
    maps, joints = published(f"golden/{name}")["eval"].values()
    crops = picture("input", (2, 3, 256, 192))[:1]
    assert_recorded(model(imagenet(crops))[0, :, 3::16, 5::12], maps)
    if result.imported.start_with["model.squeeze_excite"]:  # AlphaPose subtracts these, and divides by nothing
        torch.testing.assert_close(
            method.normalised(crops), crops / 255 - torch.tensor([0.406, 0.457, 0.48])[:, None, None]
        )
    else:
        assert_recorded(method.for_export(model, (256, 192)).module(crops)[0] - torch.tensor([0.5, 0.5, 0]), joints)

    annotations = json.loads((SHARED_DATA / "coco-tiny/annotations/person_keypoints_val2017.json").read_text())
    (person,), data = annotations["categories"], method.recipe.data
    assert list(data.joints) == person["keypoints"] and result.imported.classes == ["person"]
    limbs = {frozenset(person["keypoints"][at - 1] for at in limb) for limb in person["skeleton"]}
    assert set(map(frozenset, data.limbs)) == limbs


@pytest.mark.parametrize("name", ["glore-resnet50", "glore-resnet101"])
def test_glore(home, name):
    """The recipe `video` has another trunk, and units that average."""
    recipe = "glore-kinetics" if name == "glore-resnet50" else "video"
    result, method, model = imported(recipe, save_as_glore(golden_state(name), home / "weights.pth"))
    logits = []
    model.register_forward_hook(lambda _, __, output: logits.append(output))
    method.for_export(model, (64, 64)).module(picture("input", (2, 8, 3, 64, 64)))
    assert_recorded(logits[0][:, ::2], published(f"golden/{name}")["eval"]["logits[:, ::2], flattened"])
    assert result.imported.classes == published("keys/glore-kinetics-classes")


def test_lgt_net(home):
    scores = {"accuracy": np.float64(0.8), "acc_d": {"full_3d": np.float32(0.8)}}
    _, method, model = imported("lgt-net-mp3d", saved({"net": golden_state("lgt-net-resnet50"), **scores}, home))
    depths, ratio = model(method.normalised(picture("input", (1, 3, 512, 1024))))
    recorded = published("golden/lgt-net-resnet50")["eval"]
    assert_recorded(depths, recorded["depth (raw, before abs)"])
    assert_recorded(ratio, recorded["ratio"])


@pytest.mark.parametrize("stores_names", [True, False])
def test_salience_detr(home, stores_names):
    """A file that names no classes is of COCO, 11 of whose 91 rows have none. Those rows still rank the tokens."""
    state, ids = golden_state("salience-detr-resnet50"), {one["name"]: one["id"] for one in coco_categories()}
    if stores_names:
        ids = {f"třída {row}": row for row in range(91)}
        state = with_class_names(state, ids)
    result, method, model = imported("salience-detr-coco", saved(state, home), DETR)
    assert result.imported.classes == sorted(ids) and method.recipe.data.category_ids == ids

    image = pad(method.normalised(picture("image1", (3, 150, 203))[None]), (0, 21, 0, 10))
    outputs, recorded = model(image, [(150, 203)]), published("golden/salience-detr-resnet50")["eval"]
    assert_recorded(outputs.boxes[-1], recorded["last layer boxes[0] (cx cy w h), flattened"])
    assert_recorded(outputs.salience[0, ::10], recorded["salience[0, ::10] (levels fine to coarse, row-major)"])
    rows = [ids[name] for name in result.imported.classes]
    logits, known = np.reshape(recorded["last layer logits[0, :, ::15], flattened"], (30, 7)), range(0, 91, 15)
    ours = outputs.logits[-1, 0][:, [rows.index(row) for row in known if row in rows]]
    assert_recorded(ours, logits[:, [row in rows for row in known]])
    if stores_names:
        scores, places = outputs.logits[-1].sigmoid().flatten().topk(10)
        assert_recorded(outputs.proposal_logits.amax(-1), recorded["proposal best logits"])
        assert_recorded(scores, recorded["top 10 scores"])
        assert [rows[place % 91] for place in places] == recorded["top 10 labels"]


def test_a_salience_detr_may_have_more_rows_than_its_trainer_named(home):
    """Its authors advise any num_classes that is large enough."""
    file = saved(with_class_names(golden_state("salience-detr-resnet50"), ["none", "dog", "cat"]), home)
    result, method, _ = imported("salience-detr-coco", file)
    assert result.imported.classes == ["cat", "dog"] and method.recipe.model.spare_classes == 89
    assert method.recipe.data.category_ids == {"dog": 1, "cat": 2}

    (home / "names.txt").write_text("none\n" * 91)
    with pytest.raises(InputError, match=r"weights\.pth would have no class"):
        imported("salience-detr-coco", file, classes=home / "names.txt")


def test_glores_2d_weights_start_the_published_recipe(home):
    whole = golden_state("glore-resnet50")
    flat = {key: one[:, :, 0] if one.ndim == 5 else one for key, one in whole.items() if "_extra" not in key}
    flat |= {"classifier.weight": torch.ones(1000, 2048), "classifier.bias": torch.ones(1000)}
    result = import_model("glore-kinetics", saved(flat, home), workspace=home / "ws")
    assert result.model is None and result.bundle is None

    settings = {"data.size": 32, "data.stored_size": 48, "train.batch_size": 2, "data.test_share": 0.2}
    task = load_task("glore-kinetics", settings | result.imported.start_with)
    run = start_run(task, prepared(task, write_motions(home / "clips", 5, count=24, side=48), home / "ws")[0])
    assert {name.partition(".")[0] for name in run.loaded.not_loaded} == {"units", "head"} and not run.loaded.unused
    kernel = run.learner.model.state_dict()["stages.3.1.temporal.conv.weight"]
    torch.testing.assert_close(kernel, flat["conv5.B02.conv_m1.conv.weight"][:, :, None].expand(-1, -1, 3, -1, -1) / 3)


@pytest.mark.long
def test_a_glore_of_other_classes_needs_their_names(home):
    state = golden_state("glore-resnet50")
    file = saved(state | {key: state[key][:2] for key in ("classifier.weight", "classifier.bias")}, home)
    with pytest.raises(InputError, match=r"weights\.pth has rows for 2 classes, and does not name them.*--classes"):
        imported("glore-kinetics", file)
    (home / "names.txt").write_text("up\ndown\n")
    result, _, model = imported("glore-kinetics", file, classes=home / "names.txt")
    assert result.imported.classes == ["up", "down"] and torch.equal(model.head.bias, state["classifier.bias"][:2])


def write_actions(folder):
    write_motions(folder, 5, count=24, side=48)
    for own, name in zip(sorted(folder.iterdir()), published("keys/glore-kinetics-classes"), strict=False):
        own.rename(folder / name)
    return folder


LIVES = {
    "salience-detr-resnet50": ("salience-detr-coco", {"data.size": 128}, lambda _: SHARED_DATA / "coco-tiny", "*.jpg"),
    "fastpose-se-resnet50": (
        "fastpose-coco",
        {"data.size": 64, "data.width": 64},
        lambda _: SHARED_DATA / "coco-tiny",
        "*.jpg",
    ),
    "glore-resnet50": ("glore-kinetics", {"data.size": 32, "data.stored_size": 48}, write_actions, "*.mp4"),
    "lgt-net-resnet50": ("lgt-net-mp3d", {}, lambda folder: write_rooms(folder, 8, 96), "*.[jp][pn]g"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LIVES)
def test_a_version_predicts_serves_evaluates_and_starts_a_training(home, name, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))  # MLflow adds the package's code
    recipe, settings, write, pattern = LIVES[name]
    state, data, workspace = golden_state(name), write(home / "data"), home / "ws"
    if "detr" in name:  # COCO's images have more objects than the golden file has queries
        state["transformer.tgt_embed.weight"] = state["transformer.tgt_embed.weight"].repeat(3, 1)
    result, *_ = imported(recipe, saved(state, home), settings)
    file, task = min(data.rglob(pattern)), load_task(recipe)
    with load_model("models:/net/1", workspace=workspace) as model:
        (answer,) = model.predict([file.read_bytes()])
    package = pyfunc.load_model(str(next(workspace.glob("mlflow/**/MLmodel")).parent))
    assert package.predict({task.medium.noun: [file.read_bytes()]}) == [
        {key: answer[key] for key in answer.keys() - {"path"}}
    ]
    assert task.main_metric in evaluate("models:/net/1", data=data, workspace=workspace).metrics

    one_step = {"train.max_steps": 1, "train.batch_size": 1 if "lgt" in name else 2, "train.precision": "fp32"}
    one_step |= {"data.test_share": 0.2, "train.precise_bn_batches": 0, "data.val_share": 0, "select.step": "last"}
    one_step["optimizer.lr"] = 1e-6
    task = load_task(recipe, settings | one_step | result.imported.start_with)
    run = train_here(task, prepared(task, data, workspace)[0])
    before, after = (load_file(f"{bundle}/weights.safetensors") for bundle in (result.bundle, run.folder.bundle.uri))
    largest = max(after, key=lambda key: after[key].numel())
    assert not run.loaded.not_loaded and (after[largest] - before[largest]).abs().max() < 0.1 * before[largest].max()
