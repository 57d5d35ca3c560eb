"""The keys that every task's recipe has. A task extends these classes with its own.

A training's id leaves out the keys that are at their default. So the default of a key that enters the id never
changes, and a new key's default is the behaviour from before the key existed.
"""

from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, model_validator

from kfvision.recipe import trainer_keys as keys
from kfvision.recipe.release_keys import GateSection, RetrainSection
from kfvision.recipe.values import ModelName, Names, NotInId, Options, Section, Share, Side, TextEncoding, TruthOrText
from kfvision.user_code import is_import_path

Interpolation = Literal["bilinear", "bicubic"]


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
    max_bad: NotInId[Share] = Field(0.05, description="Stop when more than this share of the files cannot be read.")
    test_share: NotInId[Annotated[float, Field(gt=0, le=0.5)]] = Field(
        0.1, description="Carved for test, if none is given."
    )
    val_share: NotInId[Annotated[float, Field(ge=0, lt=0.5)]] = Field(
        0.1, description="Carved for val, if none is given."
    )
    example: NotInId[Literal["digits"] | None] = Field(None, description="Built-in data to use when no data is given.")


class Recipe(Section):
    task: str = Field(
        description="`classify`, `detect`, `keypoints`, `video`, `layout`, or `module:Class` for a task of your own."
    )
    name: NotInId[ModelName] = Field(
        description="The registered model's name. The default is the recipe's own; `--name` sets it."
    )
    model: ModelSection
    data: DataSection = DataSection()
    train: keys.TrainSection = keys.TrainSection()
    optimizer: keys.OptimizerSection = keys.OptimizerSection()
    schedule: keys.ScheduleSection = keys.ScheduleSection()
    loss: keys.LossSection = keys.LossSection()
    mix: keys.MixSection = keys.MixSection()
    ema: keys.EmaSection = keys.EmaSection()
    validation: keys.ValidationSection = keys.ValidationSection()
    select: keys.SelectSection = keys.SelectSection()
    early_stop: keys.EarlyStopSection = keys.EarlyStopSection()
    checkpoint: NotInId[keys.CheckpointSection] = keys.CheckpointSection()
    distributed: NotInId[keys.DistributedSection] = keys.DistributedSection()
    faults: NotInId[keys.FaultsSection] = keys.FaultsSection()
    log: NotInId[keys.LogSection] = keys.LogSection()
    profile: NotInId[keys.ProfileSection] = keys.ProfileSection()
    retrain: NotInId[RetrainSection] = RetrainSection()
    gate: NotInId[GateSection] = GateSection()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.select.weights == "ema" and self.ema.decay is None:
            raise ValueError("select.weights is 'ema', but there is no moving average. Set ema.decay")
        if self.train.compile_mode != "default" and self.train.compile != "inductor":
            raise ValueError("train.compile_mode is for Inductor. Set train.compile=inductor")
        return self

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
