"""Starts the command line on small_net, with real torchrun workers."""

import json
import os
import subprocess
from pathlib import Path

from helpers import KFVISION, REPOSITORY, SMALL_NET, TINY, options, wait_for

WITH_TESTS = os.pathsep.join(filter(None, [str(REPOSITORY / "tests/support"), os.environ.get("PYTHONPATH")]))


class Training:
    def __init__(self, data, folder, *overrides, **environment):
        self.folder, self.workspace = folder, folder / "ws"
        folder.mkdir(exist_ok=True)
        self._words = ["digits", "--data", data, "--workspace", self.workspace, *options(*TINY, SMALL_NET, *overrides)]
        self._environment = {"PYTHONPATH": WITH_TESTS, "UPDATES": str(folder / "updates")} | environment

    def start(self, procs=1, fault=None, command="train"):
        if fault and fault.get("launcher"):
            fault = fault | {"launcher": str(self.folder / "launcher")}
        process = subprocess.Popen(
            [KFVISION, command, *self._words, "--procs", str(procs), "--json"],
            env=os.environ | self._environment | {"FAULT": json.dumps(fault)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        (self.folder / "launcher").write_text(str(process.pid))
        return process

    def run(self, procs=1, fault=None, status=0):
        """Its part of the JSON, and what it said."""
        process = self.start(procs, fault)
        output, errors = process.communicate()
        assert process.returncode == status and "Traceback" not in errors, errors
        return output and json.loads(output)["training"], errors

    def status(self):
        found = (json.loads(path.read_text()) for path in self.workspace.glob("trainings/*/status.json"))
        return next(found, {"step": 0, "state": None})

    def wait_for_step(self, process, step):
        def reached():
            assert process.poll() is None, process.communicate()[1]
            return (status := self.status())["step"] >= step and status["state"] == "running"

        wait_for(reached)

    def updates(self):
        """How often the optimizer has stepped, in all attempts."""
        return len((self.folder / "updates").read_text()) if (self.folder / "updates").exists() else 0

    def pids(self):
        return [json.loads(path.read_text())["pid"] for path in sorted(self.workspace.glob("trainings/*/ranks/*.json"))]


def process_facts(pid):
    """Its state and parent, or None if it is gone."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else (state, int(parent))


def wait_until_gone(pids, seconds=5):
    wait_for(lambda: not any(map(process_facts, pids)), seconds)
