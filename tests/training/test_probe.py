"""The probe: stored features, the head that is fitted to them, and the model of step 0."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy
from torchvision.transforms.functional import center_crop, resize

from helpers import SMALL_NET, encoded, prepared, start_run, texture, tiny_task, train_here, write_files
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.launch.spec import describe_job
from kfvision.training.features import StoredFeatures
from kfvision.training.linear_head import HeadFit, Labelled
from kfvision.training.loop import train

VIT, OPTIONS = "vit_tiny_patch16_224", {"depth": 3, "embed_dim": 24}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def probing(tmp_path_factory):
    torch.manual_seed(0)
    weights = tmp_path_factory.mktemp("vit") / "vit.safetensors"
    save_file(timm.create_model(VIT, img_size=32, num_classes=0, **OPTIONS).state_dict(), weights)
    keys = [f"model.name={VIT}", f"model.options={OPTIONS}", f"model.pretrained={weights}", "data.size=32"]
    keys += ["model.probe=true", "model.mean_of_patches=true", "train.epochs=0", "train.batch_size=16"]
    return lambda *more: tiny_task(*keys, *more)


def summed(logits, targets):
    return cross_entropy(logits, targets, reduction="sum")


def blobs(count, seed):
    random = np.random.RandomState(seed)
    classes = random.randint(3, size=count)
    features = 5 + 3 * (random.randn(count, 20) + 0.3 * np.random.RandomState(0).randn(3, 20)[classes])
    return Labelled(torch.tensor(features, dtype=torch.float32), torch.tensor(classes))


def by_scikit_learn(train, inverse_penalty):
    scale = float(train.features.var(0, correction=0).mean())
    return LogisticRegression(C=inverse_penalty / scale, tol=1e-8, max_iter=5000).fit(
        train.features.double(), train.targets
    )


def test_the_head_is_scikit_learns_with_the_penalty_that_val_prefers(monkeypatch):
    monkeypatch.setattr("kfvision.training.linear_head._ROWS_AT_ONCE", 64)
    train, val = blobs(150, 1), blobs(300, 2)
    head = HeadFit(train, 3, summed, CPU, lambda: None).best_on(val)
    theirs = {one: by_scikit_learn(train, one).predict_proba(val.features) for one in (0.003, 0.01, 0.03, 0.1, 0.3, 1)}
    best = max(theirs, key=lambda one: np.log(theirs[one][range(300), val.targets]).sum())
    assert head.inverse_penalty == best not in (0.003, 1)
    assert np.allclose((val.features @ head.weight.T + head.bias).softmax(1), theirs[best], atol=2e-3)


def test_features_are_timms_and_step_0_scores_as_the_bundle_predicts(probing, shapes, tmp_path):
    task = probing("data.encoding=raw", "data.decoder=pillow", "data.stored_size=64")
    dataset, _ = prepared(task, shapes, tmp_path)
    run = train_here(task, dataset)
    result, val = run.folder.read_result(), dataset.split("val")
    assert (result["steps"], result["selected"]["step"], result["probe"]["computed"]) == (
        0,
        0,
        120 - len(dataset.split("test")),
    )

    paths = [shapes / path for path in dataset.paths("val", range(len(val)))]
    with Predictor(Bundle(run.folder.bundle)) as predictor:
        predicted = [one["label"] for one in predictor.predict(path.read_bytes() for path in paths)]
    right = np.mean([label == path.parent.name for label, path in zip(predicted, paths, strict=True)])
    assert result["val_metrics"]["top1"] == right > 0.8

    model = timm.create_model(VIT, img_size=32, num_classes=0, **OPTIONS).eval()
    model.load_state_dict(load_file(task.recipe.model.pretrained))
    pixels = np.stack([center_crop(resize(Image.open(path).convert("RGB"), 32), 32) for path in paths])
    with torch.no_grad():
        tokens = model.forward_features(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1)
    stored = StoredFeatures(dataset.workspace.features(result["probe"]["features"]), val.keys, 48)
    stored.read()
    assert np.abs(stored.values - torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()).max() < 0.02


def test_only_new_samples_and_damaged_files_are_computed_again(probing, shapes, tmp_path):
    data, workspace = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "ws"

    def probe(*keys):
        dataset, _ = prepared(probing(*keys), data, workspace)
        facts = train_here(probing(*keys), dataset).folder.read_result()["probe"]
        return facts["computed"], dataset.split_sizes["train"] + dataset.split_sizes["val"]

    first, every = probe()
    assert first == every
    write_files(data, {f"spotted/{n}.png": encoded(texture(n)) for n in range(12)})
    computed, grown = probe()
    assert 0 < computed == grown - every
    assert probe("train.epochs=0.2", "optimizer.lr=0.1", "model.trained_stages=1", "train.seed=3")[0] == 0
    smallest = min(workspace.glob("features/*/*.parquet"), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes().replace(b"features", b"feetures", 1))
    assert probe("train.seed=1")[0] == computed
    for other in ("model.mean=[0.1, 0.1, 0.1]", "data.crop_share=0.99", "model.reset=blocks.2"):
        assert probe(other)[0] == grown


@pytest.mark.parametrize("checks", [2, 8, 10])
def test_a_stop_among_the_features_or_the_steps_ends_as_an_unbroken_run(probing, shapes, tmp_path, checks):
    task = probing("train.epochs=1", "ema.decay=0.5")
    unbroken, stopped = (prepared(task, shapes, tmp_path / name)[0] for name in "ab")
    expected, asked = train_here(task, unbroken).folder.read_result(), iter(range(1000))
    run = start_run(task, stopped)
    assert not train(run, lambda: next(asked) >= checks)
    result = train_here(task, stopped).folder.read_result()
    assert result["weights_sha256"] == expected["weights_sha256"]
    assert result["probe"]["reused"] == (3 * 16 if checks == 2 else 0) and bool(run.history.step) == (checks > 2)


def test_a_stop_is_heard_during_a_long_fit(probing, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("kfvision.training.probing._MEET_EVERY_S", 0)
    dataset, _ = prepared(probing(), shapes, tmp_path)
    run = start_run(probing(), dataset)
    assert not train(run, lambda: run.world.activity.phase == "fitting the probe")
    assert not list(tmp_path.glob("trainings/*/checkpoints/*.safetensors"))
    assert train_here(probing(), dataset).folder.read_result()["probe"]["computed"] == 0


def test_a_fit_that_runs_out_of_memory_is_not_tried_with_smaller_steps(probing, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(HeadFit, "best_on", lambda *_: bytes(2**62))
    with pytest.raises(MemoryError):
        train_here(probing(), prepared(probing(), shapes, tmp_path)[0])


def test_val_may_have_a_class_that_train_lacks(probing, shapes, tmp_path):
    classes = sorted(path for path in shapes.iterdir() if path.is_dir())
    for folder in classes:
        for number, path in enumerate(sorted(folder.iterdir())[:12]):
            split = "val" if number < 3 or folder == classes[0] else "train" if number < 10 else "test"
            write_files(tmp_path / "data", {f"{split}/{folder.name}/{path.name}": path.read_bytes()})
    task = probing("train.balance=classes")
    result = train_here(task, prepared(task, tmp_path / "data", tmp_path / "ws")[0]).folder.read_result()
    assert 0 < result["val_metrics"]["macro_recall"] <= 1 - 1 / len(classes) + 1e-9


def test_val_chooses_between_the_probe_and_the_fine_tuning(probing, shapes, tmp_path):
    dataset, _ = prepared(probing(), shapes, tmp_path)
    alone = train_here(probing(), dataset).folder
    ruined = train_here(probing("train.epochs=1", "optimizer.lr=30"), dataset)
    scores = [one["metrics"]["raw"]["top1"] for one in ruined.history.validations]
    assert scores[0] > scores[-1] and ruined.folder.read_result()["selected"]["step"] == 0
    assert Bundle(ruined.folder.bundle).weights_sha256 == Bundle(alone.bundle).weights_sha256

    without_val, _ = prepared(probing("data.val_share=0"), shapes, tmp_path)
    result = train_here(probing("train.epochs=1"), without_val).folder.read_result()
    assert result["selected"]["step"] == result["steps"] > 0


def test_patches_are_dropped_in_training_alone(probing):
    model, lengths = probing("augment.drop_patches=0.5").method(["a", "b"]).build_model(), []
    model.blocks.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    for is_training in (True, False):
        model.train(is_training)(torch.zeros(1, 3, 32, 32))
    assert lengths == [1 + 2, 1 + 4]


def test_each_block_further_from_the_head_learns_more_slowly(probing, shapes, tmp_path):
    task = probing("train.epochs=1", "optimizer.layer_decay=0.5")
    learner = start_run(task, prepared(task, shapes, tmp_path)[0]).learner
    scales = {one: group["lr_scale"] for group in learner.optimizer.param_groups for one in group["params"]}
    names = "head.weight", "norm.weight", "blocks.2.mlp.fc1.weight", "blocks.1.attn.qkv.bias", "blocks.0.norm1.weight"
    found = [scales[learner.model.get_parameter(name)] for name in (*names, "pos_embed")]
    assert found == [1, 0.5, 0.5, 0.25, 0.125, 0.0625]


@pytest.mark.parametrize("keys", [["model.pretrained=false"], [SMALL_NET, "model.options=null"]])
def test_without_known_starting_weights_there_is_no_probe_and_no_layer_decay(probing, shapes, tmp_path, keys):
    with pytest.raises(InputError, match=r"train\.epochs is 0.* Raise train\.epochs"):
        probing(*keys)
    dataset, _ = prepared(probing(), shapes, tmp_path)
    if SMALL_NET in keys:
        own = train_here(probing(*keys, "model.pretrained=false", "train.epochs=0.1"), dataset).folder.bundle
        keys = [*keys, f"model.pretrained={own.uri}"]
    run = train_here(probing(*keys, "train.epochs=0.2", "optimizer.layer_decay=0.5"), dataset)
    assert run.folder.read_result()["probe"] is None and not (tmp_path / "features").exists()
    assert {group["lr_scale"] for group in run.learner.optimizer.param_groups} == {1}


@pytest.mark.parametrize(("name", "has_probe"), [("test_resnet", True), ("deit_tiny_distilled_patch16_224", False)])
def test_a_model_that_does_not_end_in_one_linear_layer_is_only_fine_tuned(probing, name, has_probe):
    method = probing(f"model.name={name}", "model.options=null", "train.epochs=1").method(["a", "b"])
    assert method.resolve_model().get("probe", True) == has_probe


def test_balance_moves_the_head_by_the_log_of_the_shares_and_is_automatic_for_uneven_classes(probing, shapes, tmp_path):
    even, _ = prepared(probing(), shapes, tmp_path / "ws")
    assert describe_job(probing("train.balance=auto"), even).id == describe_job(probing(), even).id

    data = shutil.copytree(shapes, tmp_path / "data")
    for path in sorted(data.glob("red/*"))[5:]:
        path.unlink()
    uneven, _ = prepared(probing("data.val_share=0"), data, tmp_path / "ws")
    plain, balanced = (train_here(probing(f"train.balance={one}"), uneven) for one in ("none", "auto"))
    assert balanced.job.id == describe_job(probing("train.balance=classes"), uneven).id
    assert (plain.selection.metric, balanced.selection.metric) == ("top1", "macro_recall")
    labels = list(uneven.labels_of("train"))
    moved = (plain.learner.model.head.bias - balanced.learner.model.head.bias).detach().softmax(0)
    assert np.allclose(moved, [labels.count(name) / len(labels) for name in uneven.classes], atol=0.01)
