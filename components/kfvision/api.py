"""The names that users' own code is written against. Everything else in this package is internal."""

from kfvision.data.labels.validation import BadLabel
from kfvision.data.loading.plan import Region, SamplePlan, View, Warp
from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.errors import InputError, KfvisionError
from kfvision.media.videos import Timeline
from kfvision.storage.sync import copy_parallel, sync
from kfvision.tasks.protocol import Exportable, Method, Task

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
