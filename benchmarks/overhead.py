"""The pipeline's own cost: `kfvision run digits` in an empty workspace, less the work of its steps.

    python benchmarks/overhead.py

That work is the same steps called in this process, with all imported, no workers to start, and MLflow's tables made.
Both sides train for 40 steps only, so that the noise of a long training does not drown the difference.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from commands import KFVISION, measure
from kfvision.registry.client import connect
from kfvision.tasks import load_task
from kfvision.workspace import Workspace
from measuring import processor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from release_steps import run_steps

SHORT, ROUNDS = "train.max_steps=40", 3


def work_seconds(workspace: Path) -> float:
    with connect(Workspace.create(str(workspace))):
        started = time.perf_counter()
    run_steps(load_task("digits", [SHORT]), "", workspace)
    return time.perf_counter() - started


def main(scratch: Path) -> None:
    work_seconds(scratch / "warming")
    rows = []
    for number in range(ROUNDS):
        command = KFVISION, "run", "digits", "-o", SHORT, "--workspace", scratch / f"run-{number}"
        work, first, again = work_seconds(scratch / f"work-{number}"), measure(*command), measure(*command)
        rows.append((first.seconds, work, first.seconds - work, again.seconds, first.peak_mib))
    print(f"{processor()}\n\n| | median | range over {ROUNDS} rounds |\n|---|---:|---:|")
    names = "`run`, s", "its work, s", "its own cost, s", "`run` again, s", "peak MiB"
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        print(f"| {name} | {statistics.median(values):.1f} | {min(values):.1f} to {max(values):.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
