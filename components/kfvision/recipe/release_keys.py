"""The keys that say when to train again, and when a model replaces the champion."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from kfvision.recipe.values import Section, Share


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
