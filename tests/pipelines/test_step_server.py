"""A forked step ends as a process of its own would."""

import contextlib
import json
import os
import sys

import pytest

from kfvision_pipelines.step_server import StepServer


def command(body):
    source = f"import os, sys\ndef step():\n    {body}\n"
    return [
        "sh",
        "-ec",
        "",
        source,
        "--executor_input",
        json.dumps({"outputs": {"outputFile": os.devnull}}),
        "--function_to_execute",
        "step",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="steps are forked on Linux only")
def test_exit_statuses_and_what_happens_when_the_server_dies(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    anew = []
    with contextlib.closing(StepServer(sys.executable, lambda full_command: anew.append(full_command) or 0)) as run:
        assert run(command("pass")) == 0 and len(anew) == 1
        ends = {"sys.exit()": 0, "sys.exit(2)": 2, "sys.exit('needs a key')": 1, "1 / 0": 1, "os._exit(7)": 7}
        assert {body: run(command(body)) for body in ends} == ends and len(anew) == 1
        printed = capsys.readouterr().out
        assert "needs a key" in printed and "ZeroDivisionError" in printed
        assert run(command("os.kill(os.getppid(), 9); sys.exit()")) == 1
        assert run(command("pass")) == 0 and len(anew) == 2
