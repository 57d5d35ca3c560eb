"""What each release of KFP can do. It refuses a whole pipeline for one field that it does not know."""

import copy
import re
from typing import Any, NamedTuple

from kfvision.errors import InputError

Documents = tuple[dict[str, Any], dict[str, Any]]  # the graph, and what Kubernetes adds to its steps


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


_OLDEST_THAT_CAN_RUN = Release(2, 4)  # earlier ones cannot retry a step, or order one after a loop
_OLDEST_TESTED = Release(2, 15)
_WITH_SECURITY_CONTEXT = Release(2, 16)
_WITH_ORPHANS = Release(2, 16)
_WITH_OTHER_RETRY_DEFAULT = Release(2, 17)
_WITH_RETRY_POLICY = Release(2, 18)


def release_of(tag: str) -> Release | None:
    """None if the tag is no version. The images of 2.15 were built with `unknown`."""
    numbers = re.match(r"v?(\d+)\.(\d+)\.", tag)
    return Release(int(numbers[1]), int(numbers[2])) if numbers else None


def check_release(release: Release | None) -> str:
    """Says what to expect of it."""
    if release is None:
        return (
            f"Kubeflow Pipelines does not tell its version, as 2.15 does not. It has to be {_OLDEST_TESTED} or later."
        )
    if release < _OLDEST_THAT_CAN_RUN:
        raise InputError(
            f"Kubeflow Pipelines {release} cannot run this pipeline, which has a step after a loop. "
            f"Upgrade it to {_OLDEST_TESTED} or later, or use the chart's argo.enabled."
        )
    if release >= _WITH_RETRY_POLICY:
        retries = "retries a step that fails or whose pod vanishes"
    elif release >= _WITH_OTHER_RETRY_DEFAULT:
        retries = "retries a step whose pod vanishes, but by default none that fails"
    else:
        retries = "retries a step that fails, but by default none whose pod vanishes"
    untested = f" The pipeline is tested from {_OLDEST_TESTED} on." if release < _OLDEST_TESTED else ""
    return f"Kubeflow Pipelines {release} {retries}.{untested}"


def spares_runs_of_deleted_schedules(release: Release | None) -> bool:
    return release is not None and release >= _WITH_ORPHANS


def fitted(documents: Documents, release: Release | None) -> Documents:
    """With all that this release can do for the steps, and nothing that it would refuse."""
    if release is None:
        return documents
    pipeline, platform = copy.deepcopy(documents)
    for pod in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        pod.pop("securityContext", None)
    if release >= _WITH_SECURITY_CONTEXT:
        platform = as_non_root(platform)
    for component in pipeline["components"].values():
        for task in component.get("dag", {}).get("tasks", {}).values():
            if "retryPolicy" in task and release >= _WITH_RETRY_POLICY:
                task["retryPolicy"]["policy"] = "POLICY_ALWAYS"
            elif "retryPolicy" in task:
                task["retryPolicy"].pop("policy", None)
    return pipeline, platform


def as_non_root(platform: dict[str, Any]) -> dict[str, Any]:
    """The "restricted" Pod Security level wants this said."""
    platform = copy.deepcopy(platform)
    for pod in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        pod["securityContext"] = {"runAsNonRoot": True}
    return platform
