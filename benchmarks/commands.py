"""Runs a whole command, and measures it with its children."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

KFVISION = Path(sys.executable).with_name("kfvision")
FLOWERS = Path(__file__).resolve().parents[1].parent / "shared/data/flowers"


class Measured(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_mib: float  # of its largest process


# A process's peak starts at its parent's, so a small one stands between a benchmark and the command.
_BETWEEN = """
import json, os, subprocess, sys, time
words = json.loads(sys.argv[1])
started, child = time.perf_counter(), subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
output, (_, status, used) = child.stdout.read(), os.wait4(child.pid, 0)
print(json.dumps([output, time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))
sys.exit(bool(status))
"""


def measure(*words: object, **environment: str) -> Measured:
    command = [sys.executable, "-c", _BETWEEN, json.dumps(list(map(str, words)))]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{words[0]} failed.")
    return Measured(*json.loads(done.stdout))


def class_folders() -> Path:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else FLOWERS
    if not folder.is_dir():
        sys.exit(f"{folder} is not there. Name a folder of class folders: make bench DATA=photos")
    return folder.absolute()
