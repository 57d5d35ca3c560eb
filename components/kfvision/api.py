"""The names that a user's own task is written against. Everything else in this package is internal."""

from kfvision.datasets.manifest import Sample
from kfvision.datasets.source import Found, LabelledFile, Source
from kfvision.errors import InputError
from kfvision.loading.plan import Region, SamplePlan, View
from kfvision.tasks.protocol import Method, Task

__all__ = ["Found", "InputError", "LabelledFile", "Method", "Region", "Sample", "SamplePlan", "Source", "Task", "View"]
