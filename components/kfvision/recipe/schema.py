"""The keys that every task's recipe has. A task extends these classes with its own.

A default is part of every stored training's id (see `result_keys`), so it never changes, and a new key's
default is the behaviour from before the key existed.
"""

import re
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

Interpolation = Literal["bilinear", "bicubic"]
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=8, le=8192)]


def _check_model_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w. -]{0,126}\w)?", name):
        raise ValueError(
            "a model's name has up to 128 letters, digits, spaces, '.', '_' and '-', with no punctuation at its ends"
        )
    return name


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class ModelSection(Section):
    name: str = Field(description="The architecture.")
    pretrained: bool = Field(False, description="Start from the published weights.")


class DataSection(Section):
    size: Side = Field(224, description="The side of the model's input, in pixels.")
    interpolation: Interpolation = Field("bilinear", description="The filter of every resize.")
    loader: Literal["auto", "dali", "torch"] = Field("auto", description="`auto`: DALI on a GPU, torch on a CPU.")
    decoder: Literal["auto", "dali", "pillow"] = Field(
        "auto", description="What decodes and shrinks the files in prepare. `auto`: DALI where it is installed."
    )
    encoding: Literal["compressed", "raw"] = Field(
        "compressed", description="How shards hold pixels. `raw` loads faster and takes about nine times the space."
    )
    max_bad: Share = Field(0.05, description="Stop when more than this share of the images cannot be read.")
    test_share: Annotated[float, Field(gt=0, le=0.5)] = Field(0.1, description="Carved for test, if none is given.")
    val_share: Annotated[float, Field(ge=0, lt=0.5)] = Field(0.1, description="Carved for val, if none is given.")
    example: Literal["digits"] | None = Field(None, description="Built-in data to use when no data is given.")


class TrainSection(Section):
    epochs: PositiveFloat = Field(10, description="Passes over the training split; may be a fraction.")
    max_steps: PositiveInt | None = Field(None, description="An upper bound on steps; the schedule shrinks to fit.")
    batch_size: PositiveInt = Field(64, description="Samples in a step, over all workers together.")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(0, description="Sets the order, the crops and new weights.")
    attempt: Annotated[int, Field(ge=0)] = Field(0, description="Changes only the training's id; `--fresh` sets it.")
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="`auto`: bf16 mixed precision on a GPU or x86 CPU that has it, fp32 elsewhere."
    )
    memory_format: Literal["auto", "channels_last", "contiguous"] = Field(
        "auto", description="`auto`: channels-last, except in fp32 on a GPU."
    )


class OptimizerSection(Section):
    name: Literal["AdamW", "Adam", "SGD"] = Field("AdamW", description="The optimizer in `torch.optim`.")
    lr: PositiveFloat = Field(1e-3, description="The peak learning rate, for the global batch.")
    weight_decay: NonNegativeFloat = Field(0, description="Applied to every trained parameter.")
    momentum: Annotated[float, Field(ge=0, lt=1)] = Field(0.9, description="SGD's momentum, or Adam's first beta.")


class ScheduleSection(Section):
    name: Literal["cosine", "constant"] = Field("cosine", description="The learning rate's course after warm-up.")
    warmup_epochs: NonNegativeFloat = Field(0, description="A linear rise first; at most half of the training.")


class CheckpointSection(Section):
    every_steps: PositiveInt = Field(500, description="Steps between checkpoints. A stop by signal also saves one.")


class LogSection(Section):
    every_steps: PositiveInt = Field(10, description="Steps between points of the loss curve.")


class GateSection(Section):
    policy: Literal["better", "always"] = Field("better", description="When a new model becomes the champion.")


class Recipe(Section):
    task: str = Field(description="What the model does.")
    name: Annotated[str, AfterValidator(_check_model_name)] = Field(
        description="The registered model's name. The default is the recipe's own; `--name` sets it."
    )
    model: ModelSection
    data: DataSection = DataSection()
    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    schedule: ScheduleSection = ScheduleSection()
    checkpoint: CheckpointSection = CheckpointSection()
    log: LogSection = LogSection()
    gate: GateSection = GateSection()

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def result_keys(self) -> dict[str, Any]:
        """The keys that change the trained weights, less those at their default and those in the dataset's id."""
        keys = self.model_dump(
            mode="json",
            exclude_defaults=True,
            exclude={
                "name": True,
                "checkpoint": True,
                "log": True,
                "gate": True,
                "data": {"decoder", "encoding", "max_bad", "test_share", "val_share", "example"},
            },
        )
        return {name: value for name, value in keys.items() if value != {}}
