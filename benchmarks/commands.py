"""Runs a whole command, and measures it with its children."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

KFVISION = Path(sys.executable).with_name("kfvision")
FLOWERS = Path(__file__).resolve().parents[1].parent / "shared/data/flowers"


class Measured(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_mib: float  # of its largest process


def measure(*words: object, **environment: str) -> Measured:
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as child:
        output = child.stdout.read()
        _, child.returncode, used = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"{words[0]} failed.")
    return Measured(output, time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def class_folders() -> Path:
    if not (folder := Path(sys.argv[1]) if len(sys.argv) > 1 else FLOWERS).is_dir():
        sys.exit(f"{folder} is not there. Name a folder of class folders: make bench DATA=photos")
    return folder.absolute()
