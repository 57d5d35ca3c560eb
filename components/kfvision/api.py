"""The names that users' own code is written against. Everything else in this package is internal."""

from kfvision.datasets.samples import Sample
from kfvision.datasets.settling import BadLabel
from kfvision.datasets.source import Found, LabelledFile, Source
from kfvision.errors import InputError, KfvisionError
from kfvision.loading.plan import Region, SamplePlan, View, Warp
from kfvision.sync.trees import copy_parallel, sync
from kfvision.tasks.protocol import Exportable, Method, Task
from kfvision.videos import Timeline

__all__ = [
    "BadLabel",
    "Exportable",
    "Found",
    "InputError",
    "KfvisionError",
    "LabelledFile",
    "Method",
    "Region",
    "Sample",
    "SamplePlan",
    "Source",
    "Task",
    "Timeline",
    "View",
    "Warp",
    "copy_parallel",
    "sync",
]
