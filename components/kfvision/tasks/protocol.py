"""All that differs between tasks. `Task` needs no torch; `Method` is its half that does.

Users subclass both, so a member that is added later needs a default.
"""

from __future__ import annotations

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL.Image import Image, fromarray

from kfvision.data.prepared.stored_form import StoredForm
from kfvision.errors import InputError
from kfvision.media import IMAGES, VIDEOS, Medium
from kfvision.media.images import read_image
from kfvision.recipe.schema import Recipe

if TYPE_CHECKING:
    from collections import Counter
    from pathlib import Path
    from random import Random

    import pyarrow as pa
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from kfvision.data.labels.validation import SourceImage
    from kfvision.data.loading.batch import Batch, Mix
    from kfvision.data.loading.plan import SamplePlan
    from kfvision.data.prepared.manifest import Dataset
    from kfvision.data.prepared.samples import Sample
    from kfvision.data.source.files import Found, Label, Source
    from kfvision.media.videos import Timeline
    from kfvision.storage import Store
    from kfvision.tasks.original import Original
    from kfvision.tasks.prelabeller import Prelabeller
    from kfvision.tasks.reviewer import Reviewer

Prediction = dict[str, Any]  # JSON, with classes by name and positions in the source file's pixels

_MAX_STORED_ASPECT = 8  # a longer strip is shrunk further


class Exportable(NamedTuple):
    module: nn.Module  # from uint8 (batch, *image_shape) to a tensor for each output
    image_shape: tuple[int, ...]
    outputs: tuple[str, ...]
    preprocessing: dict[str, Any]  # what a caller must do to an image first
    may_differ: float = 0  # the share of the outputs that rounding may change, where it can swap two near ties


class ExtraInput(ABC):
    """What a task's prediction can be told besides the file. Its value is JSON, and arrives as `Sample.extra`."""

    name: ClassVar[str]  # the served model's column
    is_optional: ClassVar[bool] = False  # the model also predicts without it, and so gets a reference for drift

    @abstractmethod
    def from_label(self, label: Label) -> Any:
        """The value that a labelled sample is scored with."""

    @abstractmethod
    def from_json(self, value: Any, where: str) -> Any:
        """The value that a caller sent, checked. Raise InputError, starting with `where`, if it is wrong."""

    def from_file(self, uri: str, classes: Sequence[str]) -> Callable[[str], Any]:
        """For `--boxes`: a function from a sample's path to its value. `classes` are the model's."""
        raise InputError(f"This model's {self.name} cannot come from a file. Leave out --boxes.")

    def from_detector(
        self, detector_task: str, detector_classes: Sequence[str], classes: Sequence[str]
    ) -> Callable[[Prediction], Any]:
        """For `--detector`: a function from that model's prediction for a sample to the sample's value."""
        raise InputError(f"This model's {self.name} cannot come from a detector. Leave out --detector.")

    def count_views(self, value: Any) -> int:
        """How many views of a sample the value leads to. Samples with many come in smaller batches."""
        return 1


class Probe(ABC):
    """How a model's last layer, which must be linear, is fitted to its frozen inputs."""

    @abstractmethod
    def targets(self, labels: Iterable[Label]) -> Tensor:
        """With a row for each label. There may be none."""

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The sum over the rows."""

    @abstractmethod
    def predict(self, model: nn.Module, logits: Tensor) -> list[Prediction]:
        """What `Method.predict` gives if the last layer puts out these."""


class Method(ABC):
    reads_whole_batch: ClassVar[bool] = False  # `fit_to_batch` is called
    skips_parameters: ClassVar[bool] = False  # a step may leave some parameters without a gradient

    def __init__(self, recipe: Recipe, classes: Sequence[str]) -> None:
        self.recipe, self.classes = recipe, classes

    def resolve_model(self) -> dict[str, Any]:
        """The keys of the `model` section that could resolve differently later, with their values of today."""
        return {}

    def fetch_published(self, weights: Store) -> str:
        """Put the weights that `model.pretrained: true` stands for in `weights`, and give their key."""
        raise InputError(f"{self.recipe.model.name} has no published weights. Set model.pretrained to a file or false.")

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        """Those weights, under the model's own names."""
        from safetensors.torch import load_file

        return load_file(path)

    def published_classes(self) -> Sequence[str] | None:
        """The names of the rows of those weights' head, if classes that it knows are to keep their rows."""
        return None

    def fit_weights(self, source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Any starting weights, reshaped where that makes them fit the model's `state`."""
        return source

    @abstractmethod
    def build_model(self) -> nn.Module:
        """With new weights. Its state holds every tensor that prediction needs."""

    def probe(self) -> Probe:
        """For `model.probe`."""
        raise InputError(f"The task '{self.recipe.task}' has no probe. Set model.probe=false.")

    def layer_depths(self, model: nn.Module) -> Mapping[str, int]:
        """For `optimizer.layer_decay`: how many blocks each parameter lies from the head, by its name."""
        raise InputError(f"The task '{self.recipe.task}' has no optimizer.layer_decay. Use optimizer.groups.")

    def balance(self, labels: Iterable[Label]) -> None:  # noqa: B027 (optional)
        """For `train.balance`: from now on, let the classes that are rare in these training labels count more."""

    def calibrate(self, model: nn.Module, scores: pa.Table) -> None:  # noqa: B027 (optional)
        """After each validation, with its scores: set buffers of the model, such as thresholds."""

    @abstractmethod
    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        """The views and targets of one sample, drawing on `random` alone."""

    def fit_to_batch(self, plan: SamplePlan, whole: Sequence[SamplePlan], random: Random) -> SamplePlan:
        """Add what depends on the step's other samples, on any worker, such as the size that all are padded to."""
        return plan

    @abstractmethod
    def plan_inference(self, sample: Sample) -> SamplePlan: ...

    @abstractmethod
    def counts(self, batch: Batch) -> Mapping[str, float]:
        """What each loss is a sum over, from the batch's plans. The loop adds these up over all workers."""

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        """Sums, not means, under the names of `counts`. The loop divides."""

    def mixed_losses(self, model: nn.Module, batch: Batch, mix: Mix) -> Mapping[str, Tensor]:
        """Under mixup or CutMix. A task can override this to save the second forward pass."""
        own, theirs = self.losses(model, batch), self.losses(model, mix.partners)
        return {name: mix.own_share * own[name] + (1 - mix.own_share) * theirs[name] for name in own}

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        """`source_size` is the height and width of the images that it will be used on. It may be left out."""
        raise InputError(f"The task '{self.recipe.task}' cannot be exported. Give its Method a for_export.")

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]: ...

    def recording_features(self, model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        """Around `predict`, for drift and suggest: a list that gets (rows, width) tensors, in the order of the views.

        Each view has a row, or each so many views have. If it stays empty, a small copy of the picture stands in.
        """
        return nullcontext([])


class Task(ABC):
    recipe_type: ClassVar[type[Recipe]] = Recipe
    reading_keys: ClassVar[tuple[str, ...]] = ()  # its own keys that say how to read labels; `evaluate` may set them
    metric_names: ClassVar[tuple[str, ...]]  # the first is the main one, for which higher is better
    mean_metrics: ClassVar[tuple[str, ...]] = ()  # each is the mean of its column of scores, so it resamples quickly
    lower_is_better: ClassVar[tuple[str, ...]] = ()  # the metrics that are errors
    class_metric: ClassVar[str | None] = None  # which of `class_metrics` the gate reads; None: the main metric's name
    balanced_metric: ClassVar[str | None] = None  # it picks the best step under `train.balance`; None: no balance
    makes_claims: ClassVar[bool] = False  # it has `claims` and `judge`, and so a calibration and decide.precision
    has_default_threshold: ClassVar[bool] = False  # most claims are wrong, so val sets a threshold unasked
    nominal_classes: ClassVar[int] = 1  # the head's size where no data is at hand, to count parameters
    extra_input: ClassVar[ExtraInput | None] = None  # what prediction can be told besides the file
    requirements: tuple[str, ...] = ()  # the packages that serving needs for this task alone
    files_at_once: int | None = None  # the most in a batch of predictions, where a file has very many views
    original: ClassVar[Original | None] = None  # the published model whose checkpoints `import` reads
    not_deterministic_on_cuda: ClassVar[str] = ""  # what its training needs that CUDA cannot do deterministically

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @property
    def main_metric(self) -> str:
        return self.metric_names[0]

    @property
    def is_pinned(self) -> bool:
        """Whether the recipe alone says how the model is built. If not, `pinned` must come before `method`."""
        return True

    def pinned(self, weights: Store) -> Self:
        """With a recipe that holds what the model's name stands for elsewhere. `weights` keeps the answer."""
        return self

    def loss_names(self) -> Sequence[str]:
        """Those of `Method.counts`, so that a built-in task's `loss.weights` can be checked without data."""
        return ()

    @abstractmethod
    def find_files(self, source: Source) -> Found:
        """Recognise the layout, and label each file."""

    def classes_in(self, label: Label) -> Sequence[str]:
        """One class name for each thing that the label holds."""
        return ()

    def rename_classes(self, found: Found, new_names: Mapping[str, str | None]) -> None:
        """Change the labels for `data.merge_classes` and `data.drop_classes`. A dropped class has None for a name."""
        if not all(isinstance(file.label, str) for file in found.files):
            raise InputError(
                f"The task '{self.recipe.task}' cannot drop or merge classes. Remove data.drop_classes and "
                "data.merge_classes, or give a task of your own a rename_classes."
            )
        renamed = (file._replace(label=new_names.get(file.label, file.label)) for file in found.files)
        found.files = [file for file in renamed if file.label is not None]

    def check_classes(self, classes: Sequence[str], where: str) -> None:  # noqa: B027 (optional)
        """Raise InputError if a model cannot be trained on these classes."""

    def check_samples(self, samples: Iterable[tuple[str, Sample]]) -> None:  # noqa: B027 (optional)
        """Before training, with each sample's path: raise InputError if this recipe's model could not answer them."""

    def advise(self, samples: Iterable[tuple[Label, tuple[int, int]]]) -> Sequence[str]:
        """Notes for prepare to give, from some labels with their source's height and width."""
        return ()

    def settle_label(self, label: Label, image: SourceImage, findings: Counter[str]) -> Label:
        """What `find_files` gave, now that the image is known. Count what the audit should list, or raise BadLabel."""
        return label

    def merge_labels(self, labels: Sequence[Label]) -> Label | None:
        """The label of a file that is present several times; None leaves all its copies out."""
        return labels[0] if all(label == labels[0] for label in labels) else None

    def stored_short_side(self) -> int:
        return self.recipe.data.size

    def stored_sides(self) -> tuple[int, int]:
        """The largest short and long side that shards need to hold."""
        return self.stored_short_side(), self.stored_short_side() * _MAX_STORED_ASPECT

    def timeline(self) -> Timeline | None:
        """Give one if the samples are videos."""
        return None

    @property
    def medium(self) -> Medium:
        return VIDEOS if self.timeline() else IMAGES

    def stored_form(self, with_dali: bool = False) -> StoredForm:
        shared = *self.stored_sides(), self.recipe.data.interpolation, self.recipe.data.encoding
        if timeline := self.timeline():
            return StoredForm(*shared, "pyav", *timeline)
        decoder = self.recipe.data.decoder
        if decoder == "auto":
            decoder = "dali" if with_dali else "pillow"
        return StoredForm(*shared, decoder)

    def count_items(self, labels: Iterable[Label]) -> Sequence[int] | None:
        """How often each training image comes in an epoch, as `Sample.item` 0, 1 and so on. None: once."""
        return None

    def training_items(self, dataset: Dataset) -> Sequence[int] | None:
        """`count_items`, for a task that needs more of the dataset than its labels."""
        return self.count_items(dataset.labels_of("train"))

    def batch_groups(self, source_sizes: Callable[[], NDArray[Any]]) -> NDArray[np.int64] | None:
        """A number for each training sample, from their heights and widths. Batches keep to one where they can."""
        return None

    def extra_of(self, label: Label) -> Any:
        """The `Sample.extra` that a labelled sample is scored with."""
        return self.extra_input.from_label(label) if self.extra_input else None

    @abstractmethod
    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        """One sample's row of scores. Rows from any workers, and any subset of them, make a table for `metrics`."""

    @abstractmethod
    def metrics(self, scores: pa.Table) -> dict[str, float]: ...

    def claims(self, prediction: Prediction) -> Sequence[dict[str, Any]]:
        """The parts of a prediction that have a `label` and a `score`, and are right or wrong. Not copies of them."""
        return ()

    def judge(self, prediction: Prediction, label: Label) -> Sequence[tuple[float, bool]]:
        """The score of each claim that the label can judge, and whether it is right."""
        return [(claim["score"], claim["label"] in self.classes_in(label)) for claim in self.claims(prediction)]

    def resampled(self, scores: pa.Table, weights: NDArray[Any], metric: str) -> NDArray[np.float64] | None:
        """That metric with each row taken so often, for `weights` of (resamples, rows). None: use `metrics`."""
        return None

    def baseline(self, samples: Sequence[Sample], /) -> Callable[[Sample], Prediction] | None:
        """A predictor that never looks at a picture, fitted to these labels. A first model must beat it."""
        return None

    def sample_quality(self, scores: pa.Table) -> Sequence[float]:
        """How well each sample went, for the report, which shows the lowest. 1 is faultless."""
        return [self.metrics(scores.slice(row, 1))[self.main_metric] for row in range(len(scores))]

    def agree(self, ours: Prediction, theirs: Prediction) -> bool | None:
        """Whether two devices gave the same but for rounding. None: compare them number by number."""
        return None

    def class_metrics(self, scores: pa.Table) -> dict[str, dict[str, float]]:
        return {}

    def confusions(self, scores: pa.Table) -> list[tuple[str, str]]:
        """The true and the predicted class of each thing, for the Kubeflow UI's confusion matrix."""
        return []

    def describe(self, prediction: Prediction) -> str:
        """One line for a person."""
        return json.dumps(prediction)

    def draw(self, image: Image, prediction: Prediction, label: Label) -> None:  # noqa: B027 (optional)
        """Mark both on the upright source image. For `predict`, the label is None."""

    def picture(self, content: bytes, prediction: Prediction, label: Label) -> Image:
        """A source file as a person is shown it."""
        image = fromarray(read_image(content))
        self.draw(image, prediction, label)
        return image

    def describe_label(self, label: Label) -> str:
        """One line for a person."""
        return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)

    def label_picture(self, image: Image, label: Label, scale: float) -> Image:
        """For the preview: the label marked on an upright image or frame, which is `scale` times its source's size."""
        return image

    def reviewer(self) -> Reviewer:
        """For `kfvision review`."""
        raise InputError(f"The labels of the task '{self.recipe.task}' cannot be reviewed. Use `kfvision evaluate`.")

    def prelabeller(self) -> Prelabeller:
        """For `kfvision suggest`. This one fills in no answers."""
        from kfvision.tasks.prelabeller import Prelabeller

        return Prelabeller(self)

    @abstractmethod
    def method(self, classes: Sequence[str]) -> Method: ...


def mean_of_known(values: Iterable[Any]) -> float:
    """Of numbers or arrays, without the NaNs. NaN if there is nothing else."""
    every = np.array(list(values), float)
    return float(np.nanmean(every)) if np.isfinite(every).any() else math.nan


def is_telling(metric: str, classes: int) -> bool:
    """The top five of five classes always hold the right one, so people are not shown that figure."""
    top = re.fullmatch(r"(?:\w+_)?top(\d+)", metric)
    return not (top and 1 < classes <= int(top[1]))


def finite_figures(figures: Mapping[str, float]) -> dict[str, float]:
    """Plain numbers, not NumPy's. A NaN, such as the AP of an absent class, is left out."""
    return {
        name: value if type(value) is int else float(value) for name, value in figures.items() if math.isfinite(value)
    }
