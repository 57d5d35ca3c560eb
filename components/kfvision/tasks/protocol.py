"""All that differs between tasks. `Task` needs no torch; `Method` is its half that does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from pathlib import Path
    from random import Random

    import pyarrow as pa
    from torch import Tensor, nn

    from kfvision.datasets.manifest import Sample
    from kfvision.datasets.source import Found, Label, Source
    from kfvision.loading.batch import Batch
    from kfvision.loading.plan import SamplePlan
    from kfvision.recipe.schema import Recipe
    from kfvision.storage import Store

Prediction = dict[str, Any]  # JSON, with classes by name and positions in the source file's pixels


class Task(Protocol):
    recipe_type: ClassVar[type[Recipe]]
    main_metric: ClassVar[str]  # higher is better
    nominal_classes: ClassVar[int]  # the head's size where no data is at hand, to count parameters

    def __init__(self, recipe: Any) -> None: ...

    @property
    def recipe(self) -> Recipe: ...

    def find_files(self, source: Source) -> Found:
        """Recognise the layout, and label each file."""

    def classes_in(self, label: Label) -> Sequence[str]:
        """One class name for each thing that the label holds."""

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        """Raise InputError if a model cannot be trained on these classes."""

    def merge_labels(self, labels: Sequence[Label]) -> Label | None:
        """The label of a file that is present several times; None leaves all its copies out."""

    def stored_sides(self) -> tuple[int, int]:
        """The largest short and long side that shards need to hold."""

    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        """One sample's row of scores. Rows from any workers, and any subset of them, make a table for `metrics`."""

    def metrics(self, scores: pa.Table) -> dict[str, float]: ...

    def class_metrics(self, scores: pa.Table) -> dict[str, dict[str, float]]: ...

    def describe(self, prediction: Prediction) -> str:
        """One line for a person."""

    def method(self, classes: Sequence[str]) -> Method: ...


class Method(Protocol):
    def resolve_model(self, weights: Store) -> tuple[dict[str, Any], str | None]:
        """Check that the model can be built, and put its starting weights in `weights`.

        Gives the `model` section with nothing left that could resolve differently later, and the weights' key.
        """

    def build_model(self, starting_weights: Path | None = None) -> nn.Module:
        """A model that takes uint8 images. Its state holds every tensor that prediction needs."""

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        """The views and targets of one sample, drawing on `random` alone."""

    def plan_inference(self, sample: Sample) -> SamplePlan: ...

    def counts(self, batch: Batch) -> Mapping[str, float]:
        """What each loss is a sum over, from the batch's plans. The loop adds these up over all workers."""

    def losses(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        """Sums, not means, under the names of `counts`. The loop divides."""

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]: ...
