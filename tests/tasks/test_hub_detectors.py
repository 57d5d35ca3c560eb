"""Detectors of transformers, against transformers' own pipeline and losses."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image

from batch_loading import step_inputs
from helpers import SHARED_DATA, encoded, prepared, start_run, texture, train_here
from kfvision import api
from kfvision.data.loading.batch import assemble
from kfvision.errors import InputError, KfvisionError
from kfvision.identity import content_id
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.launch.spec import check_early, describe_job
from kfvision.launch.starting_weights import fetch_for_later, pretrained_weights
from kfvision.models.hub import licence_of
from kfvision.steps import import_model
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.workspace import Workspace
from kfvision_pipelines import client
from synthetic_boxes import write_scenes
from tiny_detectors import KINDS, LABELS, tiny_detector, write_detector

COMMONEST = "detr", "d_fine"
TENSOR_NAMES = {"detr": "bb1a2db8ca23c8998d99", "d_fine": "6276a050346d47b01830", "rt_detr": "deb2103517a43f0d9943"}
EVERY_KIND = [kind if kind in COMMONEST else pytest.param(kind, marks=pytest.mark.long) for kind in KINDS]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    made = {}

    def of_kind(kind):
        if kind not in made:
            made[kind] = tiny_detector(kind, tmp_path_factory.mktemp(kind))
        return made[kind]

    return of_kind


@pytest.fixture(scope="module")
def dataset(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return prepared(tiny("detr").task(), write_scenes(folder / "data", 30), folder / "ws")[0]


def folder_of(tiny):
    return Path(tiny.task().recipe.model.name.removeprefix("hf-hub:"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A checkpoint that a test may change."""
    return shutil.copytree(folder_of(tiny("detr")), tmp_path / "checkpoint")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def imported(name, workspace, monkeypatch):
    """The bundle alone, since a registry takes seconds."""
    monkeypatch.setattr(import_model, "_register", lambda *_: {"name": "any", "version": 1})
    return Bundle(open_store(import_model.import_model("detect-pretrained", name, str(workspace))["bundle"]))


def by_the_pipeline(detect, image, threshold=0):
    """The best first. Its boxes are cut to whole pixels, and not to the image."""
    found = sorted(detect(image, threshold=threshold), key=lambda one: -one["score"])
    return [one | {"box": np.clip(list(one["box"].values()), 0, image.size * 2).tolist()} for one in found]


def assert_are_found(expected, prediction, score_within, box_within):
    assert expected
    for wanted in expected:
        assert any(
            one["label"] == wanted["label"]
            and abs(one["score"] - wanted["score"]) <= score_within
            and np.abs(np.subtract(one["box"], wanted["box"])).max() <= box_within
            for one in prediction["boxes"]
        ), (wanted, prediction["boxes"][:12])


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_imported_detector_gives_the_boxes_of_transformers_pipeline(kind, tiny, tmp_path, monkeypatch):
    from transformers import pipeline

    bundle = imported(tiny(kind).task().recipe.model.name, tmp_path, monkeypatch)
    detect = pipeline("object-detection", str(folder_of(tiny(kind))), device="cpu")
    images = [texture(1, 160, 120), texture(2, 100, 131)]
    if kind == "rf_detr":  # its processor resizes in another way
        images = [texture(1, 96, 96), texture(2, 96, 96)]
    assert bundle.classes == list(LABELS)
    for image, prediction in zip(images, Predictor(bundle).predict(map(encoded, images)), strict=True):
        assert_are_found(by_the_pipeline(detect, image)[:5], prediction, 2e-3, 1.01)


@pytest.mark.long
@pytest.mark.pretrained
@pytest.mark.shared_data
def test_the_published_detr_gives_the_boxes_of_transformers_pipeline(tmp_path):
    from transformers import pipeline

    result = api.import_model("detect-pretrained", "hf-hub:facebook/detr-resnet-50", workspace=tmp_path, name="detr")
    assert (result.imported.licence, result.imported.allows_commerce) == ("apache-2.0", True)
    photo = SHARED_DATA / "coco-tiny/train2017/000000391895.jpg"
    expected = by_the_pipeline(pipeline("object-detection", "facebook/detr-resnet-50"), Image.open(photo), 0.5)
    assert {"person", "motorcycle"} <= {one["label"] for one in expected}
    with api.load_model("models:/detr/1", workspace=tmp_path) as model:
        assert_are_found(expected, model.predict([photo])[0], 2e-3, 1.01)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_known_classes_keep_their_rows_and_all_else_is_loaded(kind, tiny, dataset):
    from transformers import AutoModelForObjectDetection

    run = start_run(tiny(kind).task(), dataset)
    ours = run.learner.model.state_dict()
    theirs = AutoModelForObjectDetection.from_pretrained(folder_of(tiny(kind))).state_dict()
    assert dataset.classes == ["blue", "green", "red"] and run.loaded[:3] == ([], [], ["blue", "red"])
    heads = [name for name in ours if ours[name].shape != theirs[name].shape]
    assert heads and all(torch.equal(ours[name], theirs[name]) for name in ours.keys() - heads)
    for name in heads:
        assert torch.equal(ours[name][[0, 2]], theirs[name][[LABELS.index("blue"), LABELS.index("Red")]])
        assert torch.equal(ours[name][3:], theirs[name][4:])  # such as the row for no object


@pytest.mark.parametrize(
    ("kind", "key"), [("detr", "num_queries"), pytest.param("yolos", "num_detection_tokens", marks=pytest.mark.long)]
)
def test_more_queries_keep_the_codes_of_those_that_there_are(kind, key, tiny, dataset):
    before, after = (
        start_run(tiny(kind).task(*more), dataset).learner.model.state_dict()
        for more in ((), [f"model.options.{key}=20"])
    )
    grown = [name for name in before if before[name].shape != after[name].shape]
    assert grown and all(torch.equal(after[name][..., :-8, :], before[name]) for name in grown)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_loss_of_a_batch_in_any_parts_is_transformers_loss_of_the_whole(kind, tiny, dataset):
    run = start_run(tiny(kind).task("train.batch_size=12", *tiny(kind).without_noise), dataset)
    (((batch,), _),) = step_inputs(run, [1])
    model, checkpoint = run.learner.model, run.task.recipe.model.checkpoint
    labels = [
        {"class_labels": torch.from_numpy(plan.targets["classes"]), "boxes": torch.from_numpy(plan.targets["boxes"])}
        for plan in batch.plans
    ]
    assert {0, 1, 2} <= {len(one["boxes"]) for one in labels}
    mean, std = torch.tensor([checkpoint.mean, checkpoint.std]).view(2, 3, 1, 1)
    parts = [
        assemble(batch.images[part], batch.samples[part], batch.plans[part], torch.device("cpu"))
        for part in (*(slice(at, at + 1) for at in range(9)), slice(9, 12))
    ]
    counts = run.learner.counts(parts)
    with torch.no_grad():
        whole = model(pixel_values=(batch.images / 255 - mean) / std, labels=labels).loss
        sums = [run.learner.loss_sums(model, part) for part in parts]
    assert list(counts) == list(run.task.loss_names())
    assert sum(total / counts[name] for one in sums for name, total in one.items()) == pytest.approx(
        float(whole), rel=1e-4
    )


@pytest.mark.parametrize(
    "kind", [kind if kind == "detr" else pytest.param(kind, marks=pytest.mark.long) for kind in KINDS]
)
def test_in_bf16_it_trains_and_its_boxes_lie_on_no_grid(kind, tiny, dataset):
    run = train_here(tiny(kind).task("train.precision=bf16", "train.max_steps=1"), dataset)
    assert run.folder.read_result()["steps"] == 1
    with torch.autocast("cpu"), torch.no_grad():
        boxes = run.learner.model.eval()(pixel_values=torch.randn(1, 3, 96, 96)).pred_boxes
    assert (boxes.bfloat16().float() != boxes).float().mean() > 0.5


def test_an_older_config_that_only_names_its_backbone_needs_no_hub(tiny, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_exists", lambda *_: pytest.fail("it asked the hub"))
    edit_config(folder, backbone_config=None, backbone="test_resnet", backbone_kwargs={"out_indices": [3, 4]})
    task = tiny("detr").task(f"model.name=hf-hub:{folder}").pinned(open_store(str(tmp_path / "weights")))
    assert task.method(["a"]).build_model().model.backbone.intermediate_channel_sizes[-1] == 96


def test_the_rate_falls_from_the_class_rows_to_the_backbone(tiny, dataset):
    learner = start_run(tiny("d_fine").task("optimizer.layer_decay=0.5"), dataset).learner
    scales = {one: group["lr_scale"] for group in learner.optimizer.param_groups for one in group["params"]}
    inner = learner.model.model
    layers = inner.enc_score_head, inner.decoder.class_embed, inner.decoder.layers, inner.backbone
    assert [{scales[one] for one in layer.parameters()} for layer in layers] == [{1}, {1}, {0.5}, {0.25}]


def test_outputs_that_are_not_finite_are_explained(tiny, dataset):
    run = start_run(tiny("detr").task(), dataset)
    (((batch,), _),) = step_inputs(run, [1])
    run.learner.model.model.input_projection.weight.data.fill_(torch.nan)
    with pytest.raises(KfvisionError, match=r"are not finite.*optimizer\.lr"):
        run.learner.loss_sums(run.learner.model, batch)


def test_a_folders_content_is_in_the_id_and_its_bundle_does_not_need_it(tiny, dataset, folder):
    task = tiny("detr").task(f"model.name=hf-hub:{folder}", "train.max_steps=1")
    run = train_here(task, dataset)
    ids = [run.job.id, describe_job(task, dataset).id]
    edit_config(folder, eos_coefficient=0.2)
    ids.append(describe_job(task, dataset).id)
    write_detector("detr", folder, seed=1)
    other = describe_job(task, dataset)
    assert len({*ids, other.id}) == 3 and ids[0] == ids[1] and other.start.sha256 != run.job.start.sha256

    shutil.rmtree(folder)
    (prediction,) = Predictor(Bundle(run.folder.bundle)).predict([encoded(texture(0))])
    assert len(prediction["boxes"]) == 12


def test_a_trainings_recipe_can_be_saved_and_used_again(tiny, dataset, tmp_path):
    task = tiny("d_fine").task().pinned(dataset.workspace.weights())
    (tmp_path / "saved.yaml").write_text(task.recipe.to_yaml())
    assert load_task(str(tmp_path / "saved.yaml")).recipe == task.recipe
    other = f"model.name={tiny('detr').task().recipe.model.name}", "model.revision=null"
    job = describe_job(load_task(str(tmp_path / "saved.yaml"), other), dataset)
    assert json.loads(job.recipe["model"]["checkpoint"])["has_background"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for huggingface.co, with one repository that has two commits."""
    commits = {sha: write_detector("detr", tmp_path / sha, seed=seed) for seed, sha in enumerate(("a" * 40, "b" * 40))}
    for commit in commits.values():
        (commit / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    hub = SimpleNamespace(main="a" * 40, is_up=True)

    def commit_of(repository, revision):
        if not hub.is_up or repository != "acme/finder":
            raise ConnectionError
        return commits[revision or hub.main]

    def model_info(repository, revision):
        commit = commit_of(repository, revision)
        return SimpleNamespace(sha=commit.name, siblings=[SimpleNamespace(rfilename=f.name) for f in commit.iterdir()])

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, key, revision: commit_of(name, revision) / key)
    return hub


def test_a_branch_stays_at_its_first_commit_and_a_revision_is_in_the_id(hub, tiny, dataset):
    def job(*overrides):
        return describe_job(tiny("detr").task("model.name=hf-hub:acme/finder", *overrides), dataset)

    first, hub.main = job(), "b" * 40
    newer, hub.is_up = job(f"model.revision={'b' * 40}"), False
    assert first.id == job().id == job(f"model.revision={'a' * 40}").id != newer.id
    assert first.recipe["model"]["revision"] == "a" * 40 and first.start.sha256 != newer.start.sha256
    assert licence_of(dataset.workspace.weights(), first.start.sha256) == "cc-by-nc-4.0"


def test_a_closed_site_is_told_a_fetch_that_works(hub, tiny, tmp_path):
    task, workspace = tiny("detr").task("model.name=hf-hub:acme/finder"), Workspace.create(str(tmp_path / "ws"))
    hub.is_up = False
    with pytest.raises(InputError, match=r"kfvision fetch detect-pretrained -o model\.name=hf-hub:acme/finder --"):
        check_early(task, workspace)
    hub.is_up = True
    (fetched,) = fetch_for_later(["detect-pretrained"], ["model.name=hf-hub:acme/finder"], str(tmp_path / "ws"))
    hub.is_up = False
    shutil.rmtree(tmp_path / "ws/weights/resolved")  # which ModelArts does not copy
    assert pretrained_weights(task, workspace).sha256 == fetched["sha256"]


def test_no_code_or_kernel_that_a_checkpoint_names_is_used(tiny, dataset, folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), str(folder / "kernel"))
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForObjectDetection": "own.Model"}, **kernels)
    run = start_run(tiny("detr").task(f"model.name=hf-hub:{folder}"), dataset)
    assert type(run.learner.model).__module__.startswith("transformers.models.detr.") and not (folder / "ran").exists()
    assert str(folder) not in json.dumps(run.task.recipe.model.checkpoint.settings)


FAULTS = {
    "has no model.safetensors. Pickled": lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"),
    "has no preprocessor_config.json": lambda at: (at / "preprocessor_config.json").unlink(),
    "is not a folder": shutil.rmtree,
    "is no JSON object": lambda at: (at / "config.json").write_text("{"),
    "own code is never run": lambda at: edit_config(at, model_type="own", auto_map={"AutoConfig": "own.Config"}),
    "is no object detector": lambda at: edit_config(at, model_type="resnet"),
    "transformers cannot use the config.json": lambda at: edit_config(at, d_model="wide"),
    "backbone is in another place": lambda at: edit_config(
        at, backbone_config={"model_type": "timm_backbone", "backbone": f"local-dir:{at}"}
    ),
    "described in another repository": lambda at: edit_config(at, backbone_config=None, backbone="acme/trunk"),
    "is not a safetensors file": lambda at: (at / "model.safetensors").write_bytes(b"version https://git-lfs"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_before_any_work(message, tiny, folder, tmp_path):
    FAULTS[message](folder)
    with pytest.raises(InputError, match=message):
        check_early(tiny("detr").task(f"model.name=hf-hub:{folder}"), Workspace.create(str(tmp_path / "ws")))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=hf-hub:detr", "as hf-hub:OWNER/NAME"),
        ("model.options.num_querys=5", "Did you mean 'num_queries'"),
        ("model.queries=50", "no effect on a detector from the hub"),
        ("model.revision=v1", "not those of model.revision"),
        ("data.size=100", "It was published with data.size=96"),
        ("loss.weights.giou=2", "the losses are: detection"),
    ],
)
def test_a_wrong_key_is_refused_before_any_work(override, message, tiny, tmp_path):
    with pytest.raises(InputError, match=message):
        check_early(tiny("d_fine").task(override), Workspace.create(str(tmp_path)))


def test_too_few_queries_are_refused_with_the_key_that_raises_them(tiny, dataset):
    with pytest.raises(InputError, match=r"has 3 objects.*Set -o model\.options\.num_queries=10, or"):
        describe_job(tiny("detr").task("model.options.num_queries=2"), dataset)


def test_submit_refuses_a_folder_that_pods_cannot_read():
    task = load_task("detect-pretrained", ["model.name=hf-hub:./mine"])
    request = SimpleNamespace(data="s3://bucket/photos", workspace="")
    with pytest.raises(InputError, match=r"model\.name is '\./mine', which pods cannot read"):
        client._parameters(request, task)


def test_without_transformers_the_extra_is_named(tiny, tmp_path, monkeypatch):
    task = tiny("detr").task()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"kfvision\[hub\]"):
        check_early(task, Workspace.create(str(tmp_path)))


@pytest.mark.parametrize("kind", TENSOR_NAMES)
def test_transformers_still_names_its_tensors_as_stored_bundles_do(kind, tiny, dataset):
    """If an upgrade of transformers fails this, bundles need a migration before the lock may take it."""
    state = tiny(kind).task().pinned(dataset.workspace.weights()).method(dataset.classes).build_model().state_dict()
    assert content_id({name: list(tensor.shape) for name, tensor in state.items()}) == TENSOR_NAMES[kind]
