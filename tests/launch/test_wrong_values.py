"""Values that suit the schema and are wrong all the same. The snapshot, which decodes nothing, must refuse each."""

from typing import Literal, get_args, get_origin

import pytest
import torch
from pydantic import BaseModel
from safetensors.torch import save_file

from helpers import SMALL_NET, prepared, tiny_task, train_here, write_shapes
from kfvision import pipeline
from kfvision.errors import InputError
from kfvision.launch.preflight import check_cluster_devices
from kfvision.launch.trials import _counted_losses
from kfvision.recipe.settings import schema_keys
from kfvision.steps import train as train_step
from kfvision.steps.snapshot import snapshot
from kfvision.system.devices import count_devices
from kfvision.tasks import task_from_record
from kfvision.tasks.classify.task import Classify
from tiny_tasks import TINY_TASKS

# By task: the settings, of which the last is the wrong one, and words of the message.
WRONG = {
    "classify": {
        "task=segment": "one of: classify",
        "name=a/b": "a model's name",
        "model.name=resnet5O": "not a timm model",
        "model.options.widht=3": "model.options",
        "model.name=test_resnet model.options.act_layer=nope": "model.options",
        "model.pretrained=ture": "does not exist",
        "model.pretrained={other_weights}": "does not fit",
        "model.pretrained=models:/absent@champion": "absent",
        "retrain.start=champion model.reset=nowhere": "matches nothing",
        "model.freeze=nowhere": "matches nothing",
        "model.unfreeze=nowhere": "matches nothing",
        "data.text_encoding=klingon": "must be an encoding",
        "data.exclude=*": "leaves no file",
        "data.drop_classes=pink": "no class",
        "data.merge_classes.pink=red": "no class",
        "data.format=yolo": "must be one of",
        "data.root=nowhere": "holds no image",
        "data.label_column=colour": "data.label_column",
        "data.path_column=picture": "data.path_column",
        "data.split_column=side": "data.split_column",
        "data.group_column=shop": "data.group_column",
        "data.delimiter=ab": "one character",
        "train.resume_from=lats": "does not exist",
        f"train.resume_from={'0' * 20}@best": "no whole checkpoint",
        "train.resume_from={other_weights}": "not a checkpoint",
        "train.compile=inducter": "no backend",
        "train.compile=tvm": "needs the package",
        "train.precision=fp8": "no linear layer",
        "model.name=test_resnet data.size=16 train.batch_size=1": "needs two samples",
        "optimizer.name=AdamV": "not in torch.optim",
        "optimizer.options.nesterov=true": "no argument",
        "optimizer.name=Adam optimizer.options.differentiable=true": "Check optimizer",
        "optimizer.name=RAdam optimizer.options.betas=[0.9,0.9,0.9]": "first step",
        'optimizer.groups=[{{"match":nowhere}}]': "matches nothing",
        "schedule.name=cosin": "not in torch.optim",
        "schedule.name=StepLR schedule.options.step_size=0": "fails at step",
        "schedule.name=ExponentialLR schedule.options.gamma=-1": "the rate becomes",
        "schedule.name=ReduceLROnPlateau schedule.options.patience=null": "must be a number",
        "loss.weights.giou=2": "the losses are: cross_entropy",
        "loss.weights.cross_entropy=0": "nothing would be learnt",
        "select.metric=accuracy": "the metrics are",
        "checkpoint.best_by=loss": "the metrics are",
        "data.val_share=0 early_stop.patience=2": "val split, which is empty",
        "gate.metric=accuracy": "the metrics are",
        "gate.floors.accuracy=0.9": "the metrics are",
        "gate.floors.top1=90": "-o gate.floors.top1=0.9",
    },
    "multilabel": {
        "data.label_columns=[labels,colours]": "data.label_columns is 'colours'",
        "data.label_separator=and": "one character",
        "loss.weights.cross_entropy=2": "the losses are: binary_cross_entropy",
    },
    "detect": {
        "model.name=test_vit": "cannot be a backbone",
        "model.options.in_chans=1": "fails on its first batch",
        "model.revision=main": "unless model.name is a detector from the hub",
        "model.checkpoint=detr": "model.checkpoint",
        "loss.denoising=0 loss.weights.denoising_l1=2": "the losses are: class, l1, giou, salience",
    },
    "keypoints": {
        "data.joints=[a]": "data.joints",
        "data.flip_pairs=[[a,b]]": "data.flip_pairs",
        "data.limbs=[[a,b]]": "data.limbs",
        "data.sigmas=[0.1,0.1]": "data.sigmas",
    },
    "video": {
        "model.options=null model.name=test_vit": "ResNets",
        "model.options.depth=3": "model.options",
        "data.fold=2": "data.fold",
    },
    "layout": {
        "checkpoint.best_by=rmse": "Write -rmse",
        "gate.floors.rmse=0.5": "an error",
        "model.window=7": "window",
    },
}


@pytest.fixture(scope="module")
def data_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrong-values")

    def write(name):
        if not (folder / name).exists():
            TINY_TASKS[name].write(folder / name)
        return folder / name

    return write


@pytest.mark.parametrize(("name", "settings"), [(name, settings) for name in WRONG for settings in WRONG[name]])
def test_a_wrong_value_is_refused_before_anything_is_decoded(tmp_path, data_of, name, settings):
    save_file({"other.weight": torch.zeros(2, 2)}, weights := tmp_path / "other.safetensors")
    overrides = [*[SMALL_NET] * (name == "classify"), *settings.format(other_weights=weights).split()]
    with pytest.raises(InputError, match=WRONG[name][settings]):
        snapshot(TINY_TASKS[name].task(*overrides), str(data_of(name)), str(tmp_path / "ws"))


def takes_any_text(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return any(takes_any_text(field.annotation) for field in annotation.model_fields.values())
    return annotation is str or (
        get_origin(annotation) is not Literal and any(map(takes_any_text, get_args(annotation)))
    )


@pytest.mark.parametrize("name", TINY_TASKS)
def test_every_key_that_takes_any_text_has_a_wrong_value_above(name):
    """No schema can check such a key. So a new one needs a check before training, and a row that shows it."""
    tried = [f"{settings.split()[-1].partition('=')[0]}." for table in WRONG.values() for settings in table]
    tried.append("data.category_ids.")  # the annotations replace it, so no value is wrong
    fields = schema_keys(TINY_TASKS[name].task().recipe_type)
    keys = [".".join(path) for path, field in fields if takes_any_text(field.annotation)]
    assert "optimizer.groups" in keys and "data.loader" not in keys
    assert [key for key in keys if not any(one.startswith(f"{key}.") for one in tried)] == []


@pytest.mark.parametrize("name", ["detect", "keypoints", "layout"])
def test_a_task_declares_the_losses_that_it_counts(tmp_path, data_of, name):
    task = TINY_TASKS[name].task()
    dataset, record = prepared(task, data_of(name), tmp_path)[0], task.recipe.model_dump(mode="json")
    record["data"] |= dataset.defined
    assert list(task.loss_names()) == _counted_losses(task_from_record(record), dataset)


class OwnTask(Classify):
    pass


def no_workers(_):
    raise AssertionError("The workers were started.")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["schedule.name=OneCycleLR", "schedule.options.total_steps=4", "schedule.unit=steps"], "fails at step"),
        ([f"task={__name__}:OwnTask", "loss.weights.giou=2"], "the losses are: cross_entropy"),
    ],
)
def test_what_needs_the_dataset_is_refused_before_the_workers_start(tmp_path, data_of, settings, expected):
    task = tiny_task(SMALL_NET, "train.epochs=9", *settings)
    dataset = prepared(task, data_of("classify"), tmp_path)[0]
    with pytest.raises(InputError, match=expected):
        train_step.train(task, dataset.store.uri, group_for=no_workers)


def test_a_checkpoint_of_another_model_or_optimizer_is_refused_before_new_files_are_decoded(tmp_path):
    task, data = tiny_task(SMALL_NET, "train.max_steps=1"), write_shapes(tmp_path / "data", 6)
    resume = f"train.resume_from={train_here(task, prepared(task, data, tmp_path / 'ws')[0]).job.id}@last"
    write_shapes(data, 1, first_seed=99)
    for setting, expected in (
        ("optimizer.name=RMSprop", "Set optimizer.name"),
        ("model.name=test_resnet", "another model"),
    ):
        with pytest.raises(InputError, match=expected):
            snapshot(tiny_task(SMALL_NET, resume, setting), str(data), str(tmp_path / "ws"))


@pytest.mark.skipif(count_devices("cuda") > 0, reason="needs a machine without a GPU")
@pytest.mark.parametrize("setting", ["train.device=cuda", "train.precision=fp8"])
def test_a_device_that_this_machine_lacks_is_named_before_the_data_is_listed(tmp_path, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        pipeline.train(tiny_task(setting), str(tmp_path / "absent"), str(tmp_path / "ws"))


@pytest.mark.parametrize(
    ("setting", "gpus"), [("train.device=cpu", 1), ("train.device=npu", 1), ("train.precision=fp8", 0)]
)
def test_a_device_that_the_clusters_job_will_lack(setting, gpus):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        check_cluster_devices(tiny_task(setting), gpus, "nvidia.com/gpu")
    check_cluster_devices(tiny_task(setting), 1 - gpus, "nvidia.com/gpu")
