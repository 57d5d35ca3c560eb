"""The keys that every task's recipe has, and the types of their values. A task extends these classes with its own.

A training's id leaves out the keys that are at their default. So the default of a key that enters the id never
changes, and a new key's default is the behaviour from before the key existed.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic.fields import FieldInfo

from kfvision.system.text import encoding_named
from kfvision.system.user_code import is_import_path

_T = TypeVar("_T")
_NOT_IN_ID = object()
# Declares a key, or a whole section, that a training's id leaves out: it changes no weights, or the dataset's id
# already holds its effect. Any other key enters the id.
NotInId = Annotated[_T, _NOT_IN_ID]
_ADDS_UP = object()
# Declares a list that each layer of a recipe adds to, so that a second `-o` keeps the first. `null` empties it.
AddsUp = Annotated[_T, _ADDS_UP]

Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=8, le=8192)]

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
OWN_SCHEDULES = ("cosine", "linear", "constant", "step")

Interpolation = Literal["bilinear", "bicubic"]

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Section(BaseModel):
    # Defaults are validated too: ids hash the values, and a default of 30 must be the 30.0 that is read back.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), validate_default=True
    )

    @classmethod
    def keys_not_in_id(cls) -> dict[str, Any]:
        """In the form of pydantic's `exclude`. A key keeps its declaration where a subclass defines it again."""
        keys: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            definitions = (base.model_fields.get(name) for base in cls.__mro__ if issubclass(base, Section))
            if any(one and _NOT_IN_ID in one.metadata for one in definitions):
                keys[name] = True
            elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                keys[name] = field.annotation.keys_not_in_id()
        return keys


def adds_up(field: FieldInfo) -> bool:
    return _ADDS_UP in field.metadata


def as_list(value: Any) -> Any:
    """Where a key takes a list, one value alone stands for a list of it."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def is_mark(character: str) -> bool:
    """Accents, and the vowel signs of many scripts, which are part of a word but not of `\\w`."""
    return unicodedata.category(character).startswith("M")


def _check_model_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w. -]{0,126}\w)?", "".join("a" if is_mark(letter) else letter for letter in name)):
        raise ValueError(
            "a model's name has up to 128 letters, digits, spaces, '.', '_' and '-', with no punctuation at its ends"
        )
    return name


ModelName = Annotated[str, AfterValidator(_check_model_name)]


def _check_text_encoding(name: str) -> str:
    try:
        encoding_named(name)
    except LookupError:
        raise ValueError(
            "it must be an encoding such as cp1250, cp1252, mac_roman, shift_jis or utf-16le. "
            "Save a file in UTF-32 as UTF-8"
        ) from None
    return name


TextEncoding = Annotated[str, AfterValidator(_check_text_encoding)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]


def _as_class_name(value: Any) -> Any:
    """A class may be a number, which Python's callers give as one."""
    return str(value) if type(value) is int else value


_ClassName = Annotated[str, BeforeValidator(_as_class_name), StringConstraints(min_length=1)]
ByClass = dict[_ClassName, _ClassName]


def _truth_or_text(value: Any) -> Any:
    if not isinstance(value, bool | str) or value == "":
        raise ValueError("it must be true, false, or where the weights are")
    return (_TRUTHS | {"1": True, "0": False}).get(value.lower(), value) if isinstance(value, str) else value


TruthOrText = Annotated[bool | str, BeforeValidator(_truth_or_text)]


def _typed_by_looks(value: Any) -> Any:
    """No schema knows these values, so text that spells a number or a truth becomes one."""
    if isinstance(value, dict):
        return {key: _typed_by_looks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed_by_looks(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?\d+", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) and math.isfinite(float(value)):
        return float(value)
    return _TRUTHS.get(value.lower(), value)


Options = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: _typed_by_looks(value) or {})]


class ModelSection(Section):
    name: str = Field(description="The architecture.")
    options: Options = Field({}, description="Arguments for the model, such as `{drop_rate: 0.2}`.")
    pretrained: TruthOrText = Field(
        False, description="`true` for the published weights, or a hub name, file, bundle or `models:/NAME@champion`."
    )
    reset: Names = Field((), description="Patterns of layers that start anew, and not from those weights.")
    freeze: Names = Field((), description="Patterns of layers that are not trained.")
    unfreeze: Names = Field((), description="Patterns of layers that are trained after all.")
    freeze_bn: bool = Field(False, description="Keep every BatchNorm's weights and statistics as they start.")
    keep_bn_statistics: bool = Field(
        False, description="Of a pretrained model, keep every BatchNorm's statistics, but train its weights."
    )
    probe: bool = Field(
        False, description="Of a pretrained model, first fit the last layer to frozen features, which are stored."
    )


class DataSection(Section):
    size: Side = Field(224, description="The side of the model's input, in pixels.")
    interpolation: Interpolation = Field("bilinear", description="The filter of every resize.")
    loader: Literal["auto", "dali", "torch"] = Field("auto", description="`auto`: DALI on a GPU, torch on a CPU.")
    decoder: NotInId[Literal["auto", "dali", "pillow", "draft"]] = Field(
        "auto",
        description="What decodes and shrinks the files in prepare. `auto`: DALI where it is installed. `draft`: "
        "libjpeg-turbo, which shrinks a JPEG as it decodes it, and Pillow.",
    )
    encoding: NotInId[Literal["compressed", "raw"]] = Field(
        "compressed", description="How shards hold pixels. `raw` loads faster and takes about nine times the space."
    )
    text_encoding: NotInId[TextEncoding | None] = Field(
        None,
        description="Of all label files and class lists that have no byte-order mark, such as `cp1250`. Empty: UTF-8.",
    )
    exclude: NotInId[AddsUp[Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(as_list)]]] = (
        Field((), description="Patterns of files and folders that are not data, such as `[previews, '*_mask.png']`.")
    )
    drop_classes: NotInId[AddsUp[Annotated[tuple[_ClassName, ...], BeforeValidator(as_list)]]] = Field(
        (), description="Classes whose labels are left out, such as `[unsure, other]`."
    )
    merge_classes: NotInId[ByClass] = Field({}, description="New names for classes, such as `{kitten: cat, Cat: cat}`.")
    max_bad: NotInId[Share] = Field(0.05, description="Stop when more than this share of the files cannot be read.")
    test_share: NotInId[Annotated[float, Field(gt=0, le=0.5)]] = Field(
        0.1, description="Carved for test, if none is given."
    )
    val_share: NotInId[Annotated[float, Field(ge=0, lt=0.5)]] = Field(
        0.1, description="Carved for val, if none is given."
    )
    example: NotInId[Literal["digits"] | None] = Field(None, description="Built-in data to use when no data is given.")


class LabelledData(DataSection):
    """For tasks that read their labels by a table of formats."""

    format: NotInId[str] = Field(
        "auto", description="The [format of the labels](data.md#formats). `auto`: it is found."
    )
    root: NotInId[str | None] = Field(
        None, description="The folder or archive that holds a label file's images. Empty: they lie with the labels."
    )


def _number_or_auto(value: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(value)
    except ValidationError:  # it would list each side of the union
        raise ValueError("it must be a number above 0, or auto") from None


class TrainSection(Section):
    epochs: Annotated[NonNegativeFloat | Literal["auto"], WrapValidator(_number_or_auto)] = Field(
        10,
        description="The training's length; may be a fraction. `auto`: one epoch, stretched to at least 50 steps. "
        "0: only `model.probe` is fitted.",
    )
    epoch_share: Annotated[float, Field(gt=0, le=1)] = Field(
        1, description="The share of the training split that counts as an epoch, in every key."
    )
    max_steps: PositiveInt | None = Field(None, description="An upper bound on steps; a cosine shrinks to fit.")
    time_budget_minutes: PositiveFloat | None = Field(
        None, description="An upper bound on the training's time. A short trial turns it into `max_steps`, once."
    )
    batch_size: PositiveInt = Field(64, description="Samples in a step, over all workers and micro-batches together.")
    accumulate: PositiveInt = Field(1, description="A worker takes its share of a batch in this many micro-batches.")
    balance: Literal["none", "classes", "auto"] = Field(
        "none",
        description="`classes`: rare ones count more. `auto`: they do if one is three times as common as another.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(0, description="Sets the order, the crops and new weights.")
    attempt: NonNegativeInt = Field(0, description="Changes only the training's id; `--fresh` sets it.")
    resume_from: NotInId[str] = Field(
        "last", min_length=1, description="`last`, `best`, `ID@last`, `ID@best`, `ID@METRIC` or a checkpoint's file."
    )
    device: NotInId[Literal["auto", "cuda", "npu", "mps", "cpu"]] = Field(
        "auto", description="`auto`: the first one present."
    )
    precision: Literal["auto", Precision] = Field(
        "auto", description="`auto`: bf16 on a GPU or x86 CPU that has it, fp32 elsewhere."
    )
    memory_format: Literal["auto", "channels_last", "contiguous"] = Field(
        "auto", description="`auto`: channels-last on a CPU, and on a GPU in mixed precision."
    )
    deterministic: bool = Field(False, description="Use deterministic kernels only, and stop where there is none.")
    cudnn_autotune: bool = Field(True, description="Let cuDNN time its kernels for each input size.")
    compile: str | None = Field(None, description="A `torch.compile` backend, such as `inductor`.")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = Field(
        "default", description="Inductor's mode."
    )
    sync_bn: bool = Field(False, description="Take BatchNorm's statistics over all workers.")
    precise_bn_batches: NonNegativeInt = Field(
        0, description="Before each validation, estimate BatchNorm's statistics anew from this many batches."
    )


class ParameterGroup(Section):
    match: Annotated[Names, Field(min_length=1)]
    lr_scale: NonNegativeFloat = 1
    weight_decay: NonNegativeFloat | None = None


class OptimizerSection(Section):
    name: str = Field("AdamW", description="A class in `torch.optim`.")
    lr: PositiveFloat = Field(1e-3, description="The peak learning rate, for the global batch.")
    weight_decay: NonNegativeFloat = Field(0, description="As the optimizer defines it.")
    decay_biases: bool = Field(True, description="Apply weight decay to biases.")
    decay_norms: bool = Field(True, description="Apply weight decay to normalisation layers.")
    momentum: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.9, description="The optimizer's momentum or first beta, if it has one."
    )
    options: Options = Field({}, description="Its other arguments, such as `{nesterov: true}`.")
    groups: Annotated[tuple[ParameterGroup, ...], BeforeValidator(as_list)] = Field(
        (), description="A list of `{match, lr_scale, weight_decay}`. A parameter is in the first that matches it."
    )
    norm_lr_scale: PositiveFloat = Field(1, description="A factor on the rate of normalisation layers.")
    head_lr_scale: PositiveFloat = Field(1, description="A factor on the rate of the model's last layer.")
    layer_decay: Annotated[float, Field(gt=0, le=1)] = Field(
        1, description="Of a pretrained model, the factor on the rate for each block further from the head."
    )
    clip_norm: PositiveFloat | None = Field(None, description="The most that the norm of all gradients may be.")


class ScheduleSection(Section):
    name: str = Field(
        "cosine", description="`cosine`, `linear`, `constant`, `step`, or a class in `torch.optim.lr_scheduler`."
    )
    milestones: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_list)] = Field(
        (), description="For `step`: where the rate is multiplied by gamma."
    )
    gamma: PositiveFloat = Field(0.1, description="For `step`: the factor at each milestone.")
    unit: Literal["epochs", "steps", "samples"] = Field(
        "epochs", description="What milestones count, and how often a torch scheduler is stepped."
    )
    options: Options = Field({}, description="A torch scheduler's arguments, such as `{step_size: 20, gamma: 0.9}`.")
    warmup_epochs: NonNegativeFloat = Field(0, description="A linear rise first; at most half of the training.")
    warmup_steps: NonNegativeInt = Field(0, description="The same in steps. If both are set, the shorter counts.")
    warmup_from: Share = Field(0, description="The share of the rate that the rise starts from.")

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        is_ours = self.name in OWN_SCHEDULES
        if (self.name == "step") != bool(self.milestones):
            raise ValueError("schedule.name=step and schedule.milestones go together. Set both, or neither")
        if is_ours and self.options:
            raise ValueError(f"schedule.options is for torch's schedulers, not '{self.name}'. Set it to null")
        if self.name != "step" and self.gamma != 0.1:
            raise ValueError("schedule.gamma is for schedule.name=step. A torch scheduler takes schedule.options.gamma")
        if not is_ours and self.unit == "samples":
            raise ValueError("a torch scheduler cannot count samples. Set schedule.unit to epochs or steps")
        return self


class LossSection(Section):
    weights: Annotated[dict[str, NonNegativeFloat], BeforeValidator(lambda value: value or {})] = Field(
        {}, description="A factor for each of the task's losses, by name; 1 if it is not listed."
    )


class MixSection(Section):
    mixup_alpha: NonNegativeFloat = Field(0, description="Blend pairs of samples, by a share from Beta(alpha, alpha).")
    cutmix_alpha: NonNegativeFloat = Field(0, description="Paste a box of one into the other. With both, half each.")
    probability: Share = Field(1, description="The share of steps that are mixed.")


class EmaSection(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] | None = Field(None, description="Keep a moving average of the weights.")
    warmup: bool = Field(True, description="At step t, use a decay of at most (1 + t) / (10 + t).")


class ValidationSection(Section):
    every_epochs: PositiveFloat | None = Field(1, description="Between validations. Empty: only after the last step.")
    every_steps: PositiveInt | None = Field(None, description="If set, it replaces every_epochs.")


class SelectSection(Section):
    metric: str | None = Field(
        None, description="The val metric that says what is best. Empty: the task's main or balanced one."
    )
    step: Literal["auto", "last", "best"] = Field(
        "auto",
        description="The step that becomes the model. `auto`: the best with early stopping or a probe, else the last.",
    )
    weights: Literal["auto", "raw", "ema"] = Field(
        "auto", description="With an EMA, which weights count. `auto`: the better on val, or the EMA without val."
    )


class EarlyStopSection(Section):
    patience: PositiveInt | None = Field(None, description="Stop after this many validations without a gain.")
    min_gain: NonNegativeFloat = Field(0, description="What a gain must exceed.")


class CheckpointSection(Section):
    every_steps: PositiveInt | None = Field(500, description="Steps between checkpoints.")
    every_epochs: PositiveFloat | None = Field(None, description="Also save after this many epochs.")
    every_minutes: PositiveFloat | None = Field(10, description="Also save when the last one is this old.")
    keep: PositiveInt = Field(2, description="How many of the newest are kept.")
    best_by: Names = Field((), description="Val metrics whose best checkpoint is kept, besides select.metric's.")


class DistributedSection(Section):
    bucket_mb: PositiveFloat = Field(25, description="The size of the buckets in which gradients are all-reduced.")
    find_unused_parameters: bool = Field(False, description="For models that use some parameters only at times.")


class FaultsSection(Section):
    timeout_s: Annotated[float, Field(ge=2)] = Field(600, description="With no progress for so long, a worker is hung.")
    restarts: NonNegativeInt = Field(3, description="How often the workers are restarted with no new checkpoint.")
    grace_s: PositiveFloat = Field(120, description="How long the workers have to save after a signal.")


class LogSection(Section):
    every_steps: PositiveInt = Field(10, description="Steps between points of the curves.")
    tensorboard: bool = Field(False, description="Also write the curves for TensorBoard.")
    per_rank: bool = Field(False, description="Also write each worker's own figures for TensorBoard.")


class ProfileSection(Section):
    start_step: PositiveInt | None = Field(None, description="Record a trace from this step on.")
    steps: PositiveInt = Field(5, description="The steps in the trace.")


class RetrainSection(Section):
    min_changed: PositiveInt = Field(
        1,
        description="Skip unless so many samples were added, removed, relabelled or moved since the last version.",
    )
    start: Literal["fresh", "champion"] = Field(
        "fresh", description="`champion`: start from its weights, if there is one. `fresh`: from `model.pretrained`."
    )


class GateSection(Section):
    policy: Literal["better", "not_worse", "always", "manual"] = Field(
        "better", description="When a new model becomes the champion."
    )
    metric: str = Field(
        "", description="The metric that is compared. Empty: the task's main one. A leading `-` means lower is better."
    )
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = Field(
        0.95, description="How sure `better` must be that there is a gain."
    )
    margin: NonNegativeFloat = Field(0.02, description="The loss in the metric that still counts as not worse.")
    min_samples: PositiveInt = Field(20, description="With fewer shared test samples or groups, a person must decide.")
    max_relabelled: Share = Field(
        0.02, description="If a larger share of the test samples changed label, a person must decide."
    )
    new_class_floor: float = Field(0.5, description="What each class that the champion lacks must score.")
    max_class_drop: NonNegativeFloat | None = Field(
        None, description="The most that a class with ten or more test samples may lose. Empty: it must not collapse."
    )
    floors: Annotated[dict[str, float], BeforeValidator(lambda value: {} if value is None else value)] = Field(
        {}, description="The least value of any metric, such as `{top1: 0.9}`."
    )
    max_latency_ms: PositiveFloat | None = Field(None, description="For one image file, on the gate's own machine.")
    max_size_mb: PositiveFloat | None = Field(None, description="Of the weights, in MiB.")


class DecideSection(Section):
    precision: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="The precision that a version's [threshold](decisions.md) must reach, such as 0.95."
    )


class DeploySection(Section):
    target: Literal["none", "kserve"] = Field(
        "none", description="With `kserve`, a run ends by [deploying](deploying.md) the model's champion."
    )


class Recipe(Section):
    task: str = Field(
        description="`classify`, `multilabel`, `detect`, `keypoints`, `video`, `layout`, or `module:Class` for a task "
        "of your own."
    )
    name: NotInId[ModelName] = Field(
        description="The registered model's name. The default is the recipe's own; `--name` sets it."
    )
    model: ModelSection
    data: DataSection = DataSection()
    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    schedule: ScheduleSection = ScheduleSection()
    loss: LossSection = LossSection()
    mix: MixSection = MixSection()
    ema: EmaSection = EmaSection()
    validation: ValidationSection = ValidationSection()
    select: SelectSection = SelectSection()
    early_stop: EarlyStopSection = EarlyStopSection()
    checkpoint: NotInId[CheckpointSection] = CheckpointSection()
    distributed: NotInId[DistributedSection] = DistributedSection()
    faults: NotInId[FaultsSection] = FaultsSection()
    log: NotInId[LogSection] = LogSection()
    profile: NotInId[ProfileSection] = ProfileSection()
    retrain: NotInId[RetrainSection] = RetrainSection()
    gate: NotInId[GateSection] = GateSection()
    decide: NotInId[DecideSection] = DecideSection()
    deploy: NotInId[DeploySection] = DeploySection()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.select.weights == "ema" and self.ema.decay is None:
            raise ValueError("select.weights is 'ema', but there is no moving average. Set ema.decay")
        if self.train.compile_mode != "default" and self.train.compile != "inductor":
            raise ValueError("train.compile_mode is for Inductor. Set train.compile=inductor")
        if not self.train.epochs and not self.has_probe():
            raise ValueError(
                "train.epochs is 0, which leaves only model.probe, and that needs a pretrained model that is not your "
                "own code. Raise train.epochs"
            )
        return self

    def unused_keys(self) -> dict[str, str]:
        """The keys that its model does not read. Each has words that follow "has no effect"."""
        return {}

    def fine_tunes_a_known_model(self) -> bool:
        """Only then are its layers known, for `model.probe` and `optimizer.layer_decay`."""
        return bool(self.model.pretrained) and not is_import_path(self.model.name)

    def has_probe(self) -> bool:
        return self.model.probe and self.fine_tunes_a_known_model()

    def with_train(self, **keys: Any) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update=keys)})

    def import_paths(self) -> list[str]:
        """The user's own code."""
        return [name for name in (self.task, self.model.name) if is_import_path(name)]

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def result_keys(self) -> dict[str, Any]:
        """The keys that change the trained weights, less those at their default and those in the dataset's id.

        Where the starting weights lie is left out too: an id holds their checksum.
        """
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=self.keys_not_in_id())
        if self.model.pretrained:
            values["model"]["pretrained"] = True
        return {name: value for name, value in values.items() if value != {}}


class UnmixedRecipe(Recipe):
    """For tasks whose labels are places in the image."""

    @model_validator(mode="after")
    def _is_not_mixed(self) -> Self:
        if self.mix.mixup_alpha or self.mix.cutmix_alpha:
            raise ValueError(
                f"the task '{self.task}' cannot mix samples. Set mix.mixup_alpha and mix.cutmix_alpha to 0"
            )
        return self
