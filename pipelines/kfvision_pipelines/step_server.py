"""Forks the steps of a local run from one process, which imports torch and MLflow once for all of them.

The runner starts `python -m kfvision_pipelines.step_server`, and writes each step as a line of its standard input.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from kfvision.registry.client import set_quiet_defaults
from kfvision.storage.retries import trust_settings
from kfvision.system.interpreter import spare_full_collections
from kfvision.system.machine import may_have_accelerator
from kfvision_pipelines import events

_LIBRARIES = ("kfp.dsl.executor_main", "kfvision_pipelines.runtime", "mlflow.store.tracking.sqlalchemy_store")
_SHELL = ["sh", "-ec"]  # KFP's command: these, a script that saves a component's source, the source, its arguments


class StepServer:
    """Stands in for the function with which kfp.local runs a command."""

    def __init__(self, python: str, run_anew: Callable[..., int]) -> None:
        self._run_anew, self._has_passed, self._turn = run_anew, False, threading.Lock()
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"_KFP_RUNTIME": "true"},
            text=True,
            errors="backslashreplace",
        )

    def __call__(self, full_command: list[str], **options: Any) -> int:
        # Until a step has passed, none waits for the imports: wrong input is to be refused at once.
        if self._has_passed and full_command[:2] == _SHELL and not any(options.values()) and not self._has_ended():
            with self._turn:  # kfp.local runs a loop's items in threads
                return self._run_forked(full_command[3:])
        exit_status = self._run_anew(full_command=full_command, **options)
        self._has_passed |= exit_status == 0
        return exit_status

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def _has_ended(self) -> bool:
        return self._process.poll() is not None

    def _run_forked(self, words: list[str]) -> int:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(words), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if (event := events.parse(line)) and event["kind"] == "exited":
                return int(event["exit_status"])
            print(line, end="")
        self._process.wait()
        return 1


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the step's and the runner's to handle
    spare_full_collections()
    set_quiet_defaults()
    trust_settings()  # a step is forked only after the first has passed
    for name in _LIBRARIES:
        import_module(name)
    for line in sys.stdin:
        source, *arguments = json.loads(line)
        with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
            (module := Path(scratch, "ephemeral_component.py")).write_text(source, "utf-8")
            if (step := os.fork()) == 0:
                os._exit(_run_step(["--component_module_path", str(module), *arguments]))
            if "train" in arguments and _starts_workers(step):
                _import_timm()  # for the later steps, while this one waits for its workers
            exit_status = os.waitstatus_to_exitcode(os.waitpid(step, 0)[1])
        events.send("exited", exit_status=exit_status)


def _starts_workers(step: int) -> bool:
    """It waits for that or for the step's end. A run with nothing to train needs no torch."""
    with suppress(OSError):
        while not os.waitid(os.P_PID, step, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if Path(f"/proc/{step}/task/{step}/children").read_text():
                return True
            time.sleep(0.02)
    return False


def _import_timm() -> None:
    if not may_have_accelerator():  # timm would start CUDA, which a forked process cannot use then
        with suppress(Exception):  # the step that needs it will say why
            import_module("timm")


def _run_step(arguments: list[str]) -> int:
    from kfp.dsl.executor_main import executor_main

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv[1:] = arguments
    atexit._clear()  # those are the server's, and one would remove the step's source
    try:
        executor_main()
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
            return 1
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
    return 0


if __name__ == "__main__":
    _serve()
