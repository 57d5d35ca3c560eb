from random import Random

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import small_net
from helpers import COLOURS, SMALL_NET, manifest, prepared, start_run, tiny_task, train_here, write_shapes
from kfvision.data.prepared.samples import Sample
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.training.checkpoint_files import key_of


def used(model):
    model(torch.randn(8, 3, 32, 32))  # so that its running statistics are not those of a new model
    return model.state_dict()


def changed(run, before):
    after = run.learner.model.state_dict()
    return {name for name in after if not torch.equal(after[name], before[name])}


def layers(names):
    return {name.split(".")[0] for name in names}


@pytest.fixture
def weights(tmp_path):
    save_file(used(small_net.build(3)), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize("source", ["true", "timm/test_resnet.r160_in1k", "hf-hub:timm/test_resnet.r160_in1k"])
def test_frozen_stages_keep_the_published_weights_and_statistics(new_dataset, source):
    task, dataset = (
        tiny_task(f"model.pretrained={source}", "model.trained_stages=1", "train.max_steps=3"),
        new_dataset(),
    )
    path = dataset.workspace.weights().local_path("test_resnet.r160_in1k.safetensors")
    path.parent.mkdir()
    save_file(published := used(timm.create_model("test_resnet", zero_init_last=False)), path)
    run = train_here(task, dataset)
    assert layers(changed(run, published)) == {"layer4", "fc"}
    assert run.folder.read_result()["not_loaded"] == ["fc.weight", "fc.bias"]
    timm.create_model("test_resnet", num_classes=3).load_state_dict(
        load_file(run.folder.bundle.local_path("weights.safetensors"))
    )

    save_file({name: tensor + 1 for name, tensor in published.items()}, path)
    assert start_run(task, dataset).job.id != run.job.id


def test_freeze_unfreeze_and_reset_and_a_resume_resets_nothing(new_dataset, weights):
    task = tiny_task(
        SMALL_NET, f"model.pretrained={weights}", "model.freeze=*", "model.unfreeze=[head, body.0]", "model.reset=head"
    )
    dataset, before = new_dataset(), load_file(weights)
    assert changed(start_run(task, dataset), before) == {"head.weight", "head.bias"}
    stopped = train_here(task, dataset, stop_after=4)
    assert changed(stopped, before) == {"head.weight", "head.bias", "body.0.weight"}
    assert not changed(start_run(task, dataset), stopped.learner.model.state_dict())


def test_frozen_batchnorm_stays_so_through_validation_and_precise_bn(new_dataset, weights):
    task = tiny_task(SMALL_NET, f"model.pretrained={weights}", "model.freeze_bn=true", "train.precise_bn_batches=1")
    run = train_here(task, new_dataset())
    assert changed(run, load_file(weights)) == {"stem.0.weight", "body.0.weight", "head.weight", "head.bias"}
    assert run.folder.read_result()["trained_parameters"] == 216 + 1152 + 51


def test_kept_statistics_leave_the_norms_weights_to_learn_and_need_a_pretrained_model(new_dataset, weights):
    keys = SMALL_NET, "model.keep_bn_statistics=true"
    names = changed(train_here(tiny_task(*keys, f"model.pretrained={weights}"), new_dataset()), load_file(weights))
    assert {"stem.1.weight", "body.1.bias"} <= names and not any("running" in name for name in names)
    task = tiny_task(*keys, "model.pretrained=true")
    model = task.recipe.model.model_copy(update={"pretrained": False})  # as when the key comes from a built-in recipe
    from_scratch = type(task)(task.recipe.model_copy(update={"model": model}))
    assert train_here(from_scratch, new_dataset()).learner.model.stem[1].running_mean.any()


@pytest.mark.parametrize("reset", [True, False])
def test_only_a_new_head_starts_at_zero(new_dataset, weights, reset):
    keys = SMALL_NET, f"model.pretrained={weights}", "model.zero_head=true", *(["model.reset=head"] if reset else [])
    head = start_run(tiny_task(*keys), new_dataset()).learner.model.head.weight
    assert torch.equal(head, load_file(weights)["head.weight"] * (not reset))


@pytest.mark.parametrize(
    ("name", "size", "side"), [("test_resnet", 160, 128), ("test_resnet", 50, 40), ("test_vit", 160, 160)]
)
def test_training_crops_are_smaller_only_for_a_model_that_takes_any_size(name, size, side):
    method = tiny_task(f"model.name={name}", f"data.size={size}", "augment.size_share=0.8").method(["a", "b"])
    sample = Sample("a", (200, 300), (200, 300))
    assert method.plan_training(sample, Random(0)).views[0].size == (side, side)
    assert method.plan_inference(sample).views[0].size == (size, size)


def test_a_model_that_cannot_take_the_smaller_crops_is_refused_before_any_work():
    task = tiny_task("model.name=halonet26t", "data.size=256", "augment.size_share=0.8")
    with pytest.raises(InputError, match=r"crops of 192 px.*augment\.size_share=1"):
        task.method(["a", "b"]).resolve_model()


def test_what_did_not_load_is_listed_and_the_place_of_a_file_is_no_part_of_the_id(new_dataset, weights, tmp_path):
    dataset, tensors = new_dataset(), load_file(weights) | {"extra": torch.zeros(1), "body.0.weight": torch.zeros(2)}
    for name in ("a", "b"):
        save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, tmp_path / f"{name}.safetensors")
    one, other = (
        start_run(tiny_task(SMALL_NET, f"model.pretrained={tmp_path}/{n}.safetensors"), dataset) for n in "ab"
    )
    assert changed(one, tensors) == {"body.0.weight"} and one.job.id == other.job.id
    assert one.loaded.notes() == ["Not loaded, so new: body.0.weight.", "Not used from the starting weights: extra."]


@pytest.mark.parametrize("part", ["bundle", "bundle/weights.safetensors", f"checkpoints/{key_of(2)}"])
def test_a_changed_class_list_keeps_the_rows_of_known_classes_and_the_ancestors_samples(new_dataset, tmp_path, part):
    parent = train_here(tiny_task(SMALL_NET, "train.max_steps=2"), new_dataset())
    colours = {"amber": (250, 190, 0), "blue": COLOURS["blue"], "red": COLOURS["red"]}  # as many as before
    task = tiny_task(SMALL_NET, f"model.pretrained={parent.folder.store.uri_of(part)}", "train.max_steps=1")
    dataset, _ = prepared(task, write_shapes(tmp_path / "new", 10, 100, colours), tmp_path / "other")
    child = start_run(task, dataset)
    old, new = parent.learner.model.head, child.learner.model.head
    assert changed(child, parent.learner.model.state_dict()) == {"head.weight", "head.bias"}
    assert torch.equal(new.weight[1:], old.weight[[0, 2]]) and torch.equal(new.bias[1:], old.bias[[0, 2]])
    assert not any(torch.equal(new.weight[0], row) for row in old.weight) and child.loaded.kept_classes == [
        "blue",
        "red",
    ]

    trained_on = {row["key"] for one in (parent.dataset, dataset) for row in manifest(one) if row["split"] == "train"}
    assert Bundle(train_here(task, dataset).folder.bundle).trained_keys() == trained_on


def test_weights_that_cannot_be_used_are_named(new_dataset, weights, tmp_path):
    torch.save(load_file(weights), tmp_path / "weights.pth")
    with pytest.raises(InputError, match=r"weights\.pth is not a whole safetensors file\. Pickles"):
        start_run(tiny_task(SMALL_NET, f"model.pretrained={tmp_path}/weights.pth"), new_dataset())
    with pytest.raises(InputError, match="does not fit test_resnet"):
        start_run(tiny_task(f"model.pretrained={weights}"), new_dataset())
    with pytest.raises(InputError, match="is not a model"):
        start_run(tiny_task(f"model.pretrained={tmp_path}"), new_dataset())
