"""What every component does around its one call."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kfvision.errors import InputError, KfvisionError, Stopped, printable, stop_on_signals, without_secrets
from kfvision.launch.kubernetes.api_server import Api, is_in_pod
from kfvision.launch.kubernetes.workflows import is_watched
from kfvision.recipe.settings import split_overrides
from kfvision.system import webhook
from kfvision.system.interpreter import spare_full_collections
from kfvision_pipelines.parameters import as_parameter

if TYPE_CHECKING:
    from kfvision.launch.kubernetes.site import Site
    from kfvision.steps import StepResult
    from kfvision.tasks.protocol import Task

_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_BYTES = 3000  # of the 4,096 that the kubelet keeps


@contextmanager
def step() -> Iterator["Site | None"]:
    """Take on the chart's settings in a pod, and end an explained failure with its message alone."""
    spare_full_collections()
    site = None
    try:
        with stop_on_signals():
            site = _site() if is_in_pod() else None
            yield site
    except (Exception, Stopped) as error:
        if not isinstance(error, Stopped):
            _tell_of(str(error) if isinstance(error, KfvisionError) else f"{type(error).__name__}. See its log.", site)
        if not isinstance(error, KfvisionError | Stopped):
            raise
        sys.stderr.write(f"error: {printable(str(error))}\n")
        raise SystemExit(error.exit_status) from None


def _tell_of(cause: str, site: "Site | None") -> None:
    """Argo copies a container's last words into the Workflow, where the watchdog finds them if the run fails."""
    if is_in_pod():
        with suppress(OSError):
            _TERMINATION_LOG.write_bytes(f"error: {without_secrets(printable(cause))}".encode()[:_TERMINATION_BYTES])
    workflow = site.workflow() if site else None
    if not (workflow and is_watched(workflow)):
        webhook.notify("failed", f"A step failed: {cause}", run=site.run_id if site else "")


def _site() -> "Site":
    from kfvision.launch.kubernetes.site import Site

    logging.getLogger().setLevel(logging.WARNING)  # KFP's executor turns on every library's chatter
    site = Site.read(Api())
    site.set_environment()
    site.keep_to_requests()
    return site


def task_of(recipe: str, overrides: str = "", name: str = "") -> "Task":
    from kfvision.tasks import load_task

    return load_task(recipe, split_overrides(overrides), name.strip())


def workspace_of(parameter: str, site: "Site | None") -> str:
    from kfvision.launch.kubernetes.site import default_workspace

    workspace = (parameter.strip() if site else parameter) or default_workspace(site)
    if not workspace:
        default = "the chart sets none" if site else "KFVISION_WORKSPACE is not set"
        raise InputError(
            f"workspace is empty, and {default}. Give s3://BUCKET/FOLDER or a folder that all steps share."
        )
    return workspace


def hand_on(result: "StepResult") -> str:
    """Report the step's summary, and give its output."""
    sys.stderr.write(json.dumps(result.summary) + "\n")
    return as_parameter(result.uri)
