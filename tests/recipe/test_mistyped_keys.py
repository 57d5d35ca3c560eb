"""What a user is told of a key that does not exist, and of one that has no effect."""

import re
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from kfvision.errors import InputError
from kfvision.recipe.settings import builtin_recipes, schema_keys
from kfvision.tasks import TASKS, load_task
from kfvision_pipelines.cli.main import app

# By the recipe and the key that was meant. None: no key does that, so any suggestion would mislead.
SLIPS = {
    ("classify", "data.drop_classes"): (
        "data.classes data.ignore_classes data.exclude_classes data.remove_labels "
        "data.skip_classes data.drop data.excluded_labels data.filter_classes"
    ),
    ("classify", "data.merge_classes"): (
        "data.class_map data.label_map.kitten data.rename.kitten data.merge data.class_mapping.a data.combine_classes.a"
    ),
    ("classify", "data.group_column"): "data.group_by data.group data.group_col data.groupby data.group_key",
    ("classify", "data.path_column"): "data.image_column data.filename_column data.file_col data.img_col",
    ("classify", "data.label_column"): "data.class_column data.target_column data.label data.label_field",
    ("classify", "data.root"): ("data.image_root data.image_dir data.images_folder data.root_dir data.img_path"),
    ("classify", "data.delimiter"): "data.sep data.separator data.delimeter data.csv_delimiter",
    ("classify", "data.text_encoding"): "data.charset data.csv_encoding",
    ("classify", "data.val_share"): "data.val_split data.validation_split data.val_size data.valid_pct",
    ("classify", "data.test_share"): "data.test_size data.test_ratio data.test_fraction",
    ("classify", "data.exclude"): "data.ignore data.exclude_dirs",
    ("classify", "data.format"): "data.type",
    ("classify", "data.size"): "data.image_size data.img_size data.resolution imgsz data.input_size",
    ("classify", "train.batch_size"): "data.batch_size batch train.bs train.batchsize train.batchSize",
    ("classify", "optimizer.lr"): (
        "train.lr learning_rate train.learning_rate optimizer.learning_rate lr0 optim.base_lr"
    ),
    ("classify", "train.epochs"): "epochs train.epoch train.num_epochs trainer.max_epochs training.n_epochs",
    ("classify", "train.max_steps"): "train.steps train.iterations train.max_iter",
    ("classify", "early_stop.patience"): "train.patience early_stopping.patience train.early_stopping",
    ("classify", "early_stop.min_gain"): "early_stop.min_delta",
    ("classify", "optimizer.weight_decay"): "train.wd train.weightdecay",
    ("classify", "optimizer.name"): "train.optimizer optimizer optimizer.type",
    ("classify", "schedule.name"): "scheduler.name train.lr_scheduler",
    ("classify", "schedule.warmup_epochs"): "train.warmup_epochs train.warmup",
    ("classify", "optimizer.clip_norm"): "train.grad_clip",
    ("classify", "train.accumulate"): "train.gradient_accumulation_steps",
    ("classify", "train.precision"): "train.amp train.fp16",
    ("classify", "train.resume_from"): "train.resume",
    ("classify", "train.seed"): "trian.seed train.random_seed",
    ("classify", "model.name"): "model model.arch model.backbone",
    ("classify", "model.pretrained"): "model.weights model.pretrain",
    ("classify", "model.options"): "model.dropout",
    ("classify", "augment.flip"): "augment.hflip augmentation.flip",
    ("classify", "mix.mixup_alpha"): "train.mixup",
    ("classify", "loss.label_smoothing"): "train.label_smoothing",
    ("classify", "gate.floors"): "gate.min_accuracy",
    ("classify", None): (
        "model.num_classes data.num_classes data.num_workers train.gpus data.path data.shuffle data.train_dir "
        "data.train_split loss.class_weights augment.rotation augment.color_jitter model.queries data.clip_frames "
        "data.max_size output_dir data.max_images data.cache train.verbose augment.brightness data.min_size "
        "data.val_dir model.head data.class_names"
    ),
    (
        "detect",
        None,
    ): "data.label_column data.group_by model.trained_stages model.conf model.iou_threshold augment.mosaic",
    ("detect", "model.queries"): "model.num_queries",
    ("detect", "model.detections"): "model.max_det",
    ("video", "data.frame_rate"): "data.fps",
    ("video", "data.clip_frames"): "data.num_frames data.frames",
    ("keypoints", "data.joints"): "data.keypoints",
    ("keypoints", "data.flip_pairs"): "data.flip_idx",
    ("keypoints", "data.size"): "data.height",
    ("classify", "optimizer.momentum"): "optimiser.momentun",
    ("classify", "model.freeze"): "model.freeze_layers",
    ("classify", "ema.decay"): "train.ema",
    ("classify", "select.metric"): "select.monitor",
    ("classify", "gate.policy"): "gate.polcy",
    ("video", "data.frame_interval"): "data.stride",
}


def refusal(recipe, *overrides):
    with pytest.raises(InputError) as caught:
        load_task(str(recipe), overrides)
    return str(caught.value)


def suggested(message):
    return re.findall(r"'([\w.]+)'", message.partition("Did you mean")[2])


@pytest.mark.parametrize(("recipe", "meant"), SLIPS)
def test_a_slip_gets_the_key_that_was_meant_or_none(recipe, meant):
    slips = SLIPS[recipe, meant].split()
    lines = refusal(recipe, *(f"{slip}=1" for slip in slips)).splitlines()
    assert dict(zip(slips, map(suggested, lines), strict=True)) == {slip: [meant] if meant else [] for slip in slips}


def test_a_text_encoding_for_the_shards_encoding():
    assert suggested(refusal("classify", "data.encoding=cp1252")) == ["data.text_encoding"]
    assert "'compressed' or 'raw'" in refusal("classify", "data.encoding=jpeg")


def test_without_a_suggestion_the_sections_keys_are_listed():
    assert "The keys of 'ema' are: decay, warmup." in refusal("classify", "ema.every=2")
    assert "of the task 'classify', only of: detect." in refusal("classify", "model.queries=2")
    assert "A group has: match, lr_scale" in refusal("classify", "optimizer.groups=[{match: fc, lr: 2}]")


def test_the_command_that_is_named_shows_every_key_though_the_users_file_cannot_be_read(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: keypoints-small\nverbose: true")
    command = shlex.split(re.search(r"`kfvision (.*)` shows every key", refusal(tmp_path / "own.yaml"))[1])
    shown = yaml.safe_load(CliRunner().invoke(app, command).stdout)
    for path, _ in schema_keys(load_task("keypoints-small").recipe_type):
        assert path[-1] in (shown[path[0]] if path[1:] else shown)
    assert set(TASKS) <= set(builtin_recipes())


@pytest.mark.parametrize(
    ("recipe", "void", "cure"),
    [
        ("digits", "model.trained_stages=0", "model.pretrained=true"),
        ("digits", "model.reset=fc", "model.pretrained=true"),
        ("video-small", "model.frozen_stages=3", "model.pretrained=true"),
        ("classify", "early_stop.min_gain=0.01", "early_stop.patience=3"),
        ("classify", "validation.every_epochs=null early_stop.patience=3", "validation.every_steps=9"),
        ("classify", "validation.every_epochs=null select.step=best", "validation.every_steps=9"),
        ("classify", "mix.probability=0.5", "mix.cutmix_alpha=1"),
        ("classify", "ema.warmup=false", "ema.decay=0.9"),
        ("classify", "schedule.warmup_epochs=0 schedule.warmup_from=0.1", "schedule.warmup_steps=9"),
        ("classify", "profile.steps=2", "profile.start_step=3"),
    ],
)
def test_a_key_without_effect_names_the_one_that_gives_it_some(recipe, void, cure):
    key = void.split()[-1].partition("=")[0]
    assert re.search(f"'{key}' has no effect without .*{cure.partition('=')[0]}", refusal(recipe, *void.split()))
    load_task(recipe, [*void.split(), cure])


def test_a_recipes_own_keys_may_be_switched_off_and_then_be_stored(tmp_path):
    (own := tmp_path / "own.yaml").write_text("extends: classify-small\nema: {decay: 0.9, warmup: false}")
    recipe = load_task(str(own), ["ema.decay=null", "model.pretrained=false"]).recipe
    own.write_text(recipe.to_yaml())
    assert load_task(str(own)).recipe == recipe
