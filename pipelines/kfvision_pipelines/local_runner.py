"""Runs the pipeline on this machine through kfp.local, showing what the steps say and logging what KFP says."""

import contextlib
import io
import logging
import os
import re
import shlex
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kfvision.errors import KfvisionError, Stopped, error_of, without_secrets
from kfvision.storage import open_store
from kfvision.storage.retries import briefly
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace, end_run
from kfvision_pipelines import events
from kfvision_pipelines.parameters import as_parameter
from kfvision_pipelines.signals import handling_stop
from kfvision_pipelines.step_server import StepServer

_STEP_ENVIRONMENT = {
    events.ENABLING_VARIABLE: "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "ascii:backslashreplace",  # kfp.local fails on output that it cannot decode
    "PYTHONSAFEPATH": "1",
}


def run_pipeline(task: Task, data: str, workspace_uri: str, nodes: int, procs: int) -> dict[str, Any]:
    """Gives the steps' summaries, merged."""
    from kfp import local

    from kfvision_pipelines.pipeline import build_pipeline

    pipeline = build_pipeline(retries=0)

    workspace, output = Workspace(open_store(workspace_uri)), _StepOutput()
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        # As a file, the checked recipe passes KFP untouched, whatever text it holds.
        recipe = Path(scratch, "recipe.yaml")
        recipe.write_text(task.recipe.to_yaml(), "utf-8")
        try:
            with handling_stop(output.stop_steps), _process_set_up_for_kfp(output):
                local.init(local.SubprocessRunner(use_venv=False), pipeline_root=f"{scratch}/outputs")
                pipeline(
                    recipe=as_parameter(str(recipe)),
                    data=as_parameter(open_store(data).uri) if data else "",
                    workspace=as_parameter(workspace.store.uri),
                    nodes=nodes,
                    gpus_per_node=procs,
                )
        except RuntimeError as error:
            raise output.explain(error, workspace) from None
        finally:
            if output.snapshot_uri:
                with briefly() if sys.exception() else contextlib.nullcontext():
                    end_run(output.snapshot_uri)
    return output.summary


class _StepOutput(io.TextIOBase):
    """Stands in for standard output, where kfp.local prints its steps' lines among its own."""

    def __init__(self) -> None:
        self.summary: dict[str, Any] = {}
        self.snapshot_uri = ""
        self._log: list[str] = []
        self._unfinished_line = ""
        self._failure: dict[str, Any] | None = None
        self._step_pid: int | None = None
        self._stop_signal: int | None = None

    def write(self, text: str) -> int:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            if event := events.parse(line):
                self._handle(event.pop("kind"), event)
            elif line.strip():
                self._log.append(without_secrets(line.removeprefix("    ")))
        return len(text)

    def stop_steps(self, signal_number: int) -> None:
        """kfp.local passes no signal on. The step saves what it can, and then fails the pipeline."""
        self._stop_signal = self._stop_signal or signal_number
        if self._step_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._step_pid, signal.SIGTERM)

    def explain(self, error: RuntimeError, workspace: Workspace) -> BaseException:
        if self._failure and self._failure["exit_status"] < 128:  # before a stop: the last save may have failed
            return error_of(self._failure["exit_status"], self._failure["message"])
        if self._failure:
            return Stopped(self._stop_signal or self._failure["exit_status"] - 128, self._failure["kept"])
        if self._stop_signal:
            return Stopped(self._stop_signal)
        key = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.getpid()}.log"
        workspace.logs().write(key, "\n".join([*self._log, str(error)]).encode(errors="backslashreplace"))
        raised = [line for line in self._log if re.match(r"[\w.]+(Error|Exception)\b", line)]
        cause = raised[-1] if raised else "it was killed, or crashed without a message"
        return KfvisionError(f"A step failed: {cause}\nThe log is {workspace.logs().uri_of(key)}")

    def _handle(self, kind: str, fields: dict[str, Any]) -> None:
        match kind:
            case "started":
                self._step_pid = fields["pid"]
                if self._stop_signal:
                    self.stop_steps(self._stop_signal)
            case "ended":
                self._step_pid = None
            case "Note":
                sys.stderr.write(fields["text"] + "\n")
            case "Progress":
                sys.stderr.write("{title}: {done}/{total}, {detail}\n".format(**fields))
            case "snapshot":
                self.snapshot_uri = fields["uri"]
            case "summary":
                self.summary |= fields["parts"]
            case "failed":
                self._failure = self._failure or fields  # the exit task may fail after it


@contextlib.contextmanager
def _process_set_up_for_kfp(output: _StepOutput) -> Iterator[None]:
    executable, environment = sys.executable, dict(os.environ)
    sys.executable = shlex.quote(executable)  # kfp.local pastes it into a shell script
    os.environ.update(_STEP_ENVIRONMENT)
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(output), warnings.catch_warnings(action="ignore"), _forking_steps(executable):
            yield
    finally:
        logging.disable(logging.NOTSET)
        sys.executable = executable
        os.environ.clear()
        os.environ.update(environment)


@contextlib.contextmanager
def _forking_steps(python: str) -> Iterator[None]:
    """KFP has no public way to do this. A release that lacks the function starts each step anew, which is slower."""
    from kfp.local import subprocess_task_handler as handler

    if sys.platform != "linux" or not (run_anew := getattr(handler, "run_local_subprocess", None)):
        yield
        return
    with contextlib.closing(StepServer(python, run_anew)) as handler.run_local_subprocess:
        try:
            yield
        finally:
            handler.run_local_subprocess = run_anew
