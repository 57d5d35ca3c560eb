"""All that needs a GPU: its tests, each task from files to scores, and ResNet-50's speed beside a plain script.

It goes on after a part that fails, and ends with a table of all parts. It needs no network.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import gpu_loop
from kfvision.system.machine import has_dali, usable_cores
from kfvision.tasks import load_task
from measuring import processor
from photos import DEFAULT_PHOTOS

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import KFVISION, options
from tiny_tasks import TINY_TASKS

TESTS = Path(__file__).resolve().parents[1] / "tests"
# Each task's recipe for a GPU, at its full size, for a few steps from new weights.
SHORT = "model.pretrained=false", "train.max_steps=20", "data.test_share=0.2", "data.val_share=0.2"
LONGEST_COMMAND_S = 1200


def run_tests(rehearses: bool) -> str:
    """Only their own files are collected, since the others import what this machine may lack."""
    files = [path for path in sorted(TESTS.rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--continue-on-collection-errors", *files]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if rehearses else {}
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | hidden, timeout=3600)
    print(done.stdout)
    counts = re.sub(r" in [\d.]+s.*", "", done.stdout.strip().rpartition("\n")[2])
    if done.returncode:
        raise RuntimeError(counts)
    return counts


def run_task(name: str, rehearses: bool, scratch: Path) -> str:
    tiny, device = TINY_TASKS[name], "cpu" if rehearses else "cuda"
    recipe, settings = (tiny.recipe, tiny.settings) if rehearses else (name, SHORT)
    where = "--data", tiny.write(scratch / "data"), "--workspace", scratch / "workspace"

    def kfvision(*words: object) -> dict:
        output = subprocess.check_output([KFVISION, *words, *where, "--json"], timeout=LONGEST_COMMAND_S)
        return json.loads(output)

    words = recipe, *options(*settings, f"train.device={device}")
    kfvision("prepare", *words)
    training = kfvision("train", *words)["training"]
    scores = kfvision("evaluate", training["bundle"])
    metric = load_task(recipe).main_metric
    facts = "{steps} steps on {device} in {precision}, {loader} loader, {restarts} restarts".format(**training)
    if training["restarts"]:  # a fallback would hide what this is meant to find
        raise RuntimeError(facts)
    return f"{facts}; {metric} {scores['metrics'][metric]:.3f} on {scores['evaluation']['samples']} samples"


def parts_of(rehearses: bool, photos: Path) -> dict[str, Callable[[Path], str]]:
    size = gpu_loop.REHEARSAL if rehearses else gpu_loop.FULL
    return {
        "tests": lambda _: run_tests(rehearses),
        **{name: partial(run_task, name, rehearses) for name in TINY_TASKS},
        "speed": partial(gpu_loop.compare_speeds, size, False, photos),
        "speed-compiled": partial(gpu_loop.compare_speeds, size, True, photos),
    }


def attempt(part: Callable[[Path], str]) -> tuple[bool, str]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return True, part(Path(scratch))
    except subprocess.CalledProcessError as error:
        return False, f"`{Path(error.cmd[0]).name} {Path(error.cmd[1]).name}` ended with status {error.returncode}"
    except Exception as error:
        traceback.print_exc()
        return False, " ".join(str(error).split())[:200]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, default=DEFAULT_PHOTOS, help="a folder of .jpg files")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on the CPU, at a tiny size")
    parser.add_argument("--only", action="append", choices=parts_of(False, DEFAULT_PHOTOS), help="may be repeated")
    asked = parser.parse_args()
    if not asked.rehearse and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device. To try this on the CPU, add --rehearse.")
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "KFVISION_WEBHOOK"))]:
        del os.environ[name]  # these runs are not for the user's own server
    sys.stdout.reconfigure(line_buffering=True)

    rows, failures = [], 0
    for name, part in parts_of(asked.rehearse, asked.photos).items():
        if name in (asked.only or [name]):
            print(f"\n## {name}\n")
            started = time.monotonic()
            passed, outcome = attempt(part)
            failures += not passed
            rows.append(f"| {name} | {'ok' if passed else 'FAILED'} | {time.monotonic() - started:.0f} | {outcome} |")

    device = "A rehearsal without a GPU" if asked.rehearse else torch.cuda.get_device_name()
    libraries = f"torch {torch.__version__}, {'with' if has_dali() else 'without'} DALI"
    print(f"\n{device}, {usable_cores()} cores of {processor()}, {libraries}\n")
    print("| part | | seconds | outcome |", "|---|---|---:|---|", *rows, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
