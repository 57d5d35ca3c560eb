"""The classify recipes against plain_probe.py, in accuracy on the same test files and in CPU time.

    python benchmarks/against_a_probe.py [CASE ...]

A case is flowers, trashnet, thinned (trashnet at 50 to 1), digits, or a folder of class folders. Each side is a whole
command in an empty workspace, with the weights at hand. The script trains on all files that are not in test.
"""

import hashlib
import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sklearn.metrics import accuracy_score, recall_score

from commands import FLOWERS, KFVISION, measure
from kfvision.data.source.examples import EXAMPLES
from kfvision.launch.starting_weights import fetch_for_later
from kfvision.storage import open_store
from kfvision.tasks import load_task
from measuring import processor
from photos import prepared

SEEDS = range(3)
RECIPES = {"classify-probe": SEEDS[:1], "classify-small": SEEDS, "classify-resnet-small": SEEDS}  # a probe has no seed
THINNED_TO = 50


class Scored(NamedTuple):
    top1: float
    recalls: list[float]
    cpu_seconds: float


def link(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / path.parent.name / path.name).symlink_to(path)


def thinned(paths: list[Path]) -> list[Path]:
    """The largest class stays whole, and each further one is smaller by the same factor."""
    by_class = defaultdict(list)
    for path in paths:
        by_class[path.parent.name].append(path)
    classes = sorted(by_class.values(), key=len, reverse=True)
    sizes = [round(len(classes[0]) / THINNED_TO ** (rank / (len(classes) - 1))) for rank in range(len(classes))]
    return [path for own, size in zip(classes, sizes, strict=True) for path in own[:size]]


def lay_out(case: str, scratch: Path) -> Path:
    """Links to the files of kfvision's splits in train/ and test/. Gives the folder that kfvision is to read."""
    data = {"flowers": FLOWERS, "trashnet": FLOWERS.with_name("trashnet")}.get(case.replace("thinned", "trashnet"))
    if case == "digits":
        EXAMPLES["digits"](open_store(str(data := scratch / "digits")))
    data = data or Path(case).absolute()
    dataset = prepared(load_task("classify-small"), scratch, data)
    paths = {
        name: [data / one for one in dataset.paths(name, range(size))] for name, size in dataset.split_sizes.items()
    }
    rest = sorted(paths["train"] + paths["val"], key=lambda path: hashlib.sha256(path.read_bytes()).digest()[::-1])
    link(thinned(rest) if case == "thinned" else rest, scratch / "data/train")
    link(paths["test"], scratch / "data/test")
    return scratch / "data" if case == "thinned" else data


def by_the_script(scratch: Path, weights: str) -> Scored:
    done = measure(sys.executable, Path(__file__).with_name("plain_probe.py"), scratch / "data", weights)
    answers = json.loads(done.output)
    return Scored(accuracy_score(*answers), recall_score(*answers, average=None).tolist(), done.cpu_seconds)


def by_us(recipe: str, data: Path, workspace: Path, seed: int) -> Scored:
    done = measure(KFVISION, "run", recipe, "--data", data, "--workspace", workspace, f"-otrain.seed={seed}", "--json")
    result = json.loads(done.output)
    return Scored(result["metrics"]["top1"], [one["recall"] for one in result["per_class"].values()], done.cpu_seconds)


def row(case: str, name: str, runs: list[Scored], script: Scored) -> str:
    by_seed = f" ({', '.join(f'{one.top1:.3f}' for one in runs)})" * (len(runs) > 1)
    top1, seconds = (statistics.mean(getattr(one, field) for one in runs) for field in ("top1", "cpu_seconds"))
    recall, lowest = (
        statistics.mean(statistics.mean(one.recalls) for one in runs),
        min(min(one.recalls) for one in runs),
    )
    cost = f"{seconds:.0f} | {seconds / script.cpu_seconds:.2f}"
    return f"| {case} | {name} | {top1:.3f}{by_seed} | {recall:.3f} | {lowest:.2f} | {cost} |"


def compare(case: str, scratch: Path) -> None:
    data, fetched = lay_out(case, scratch), scratch / "fetched"
    weights = fetch_for_later(list(RECIPES), [], str(fetched))[0]["path"]
    script = by_the_script(scratch, str(weights))
    print(row(case, "the script", [script], script), flush=True)
    for recipe, seeds in RECIPES.items():
        runs = []
        for seed in seeds:
            workspace = scratch / f"{recipe}-{seed}"
            shutil.copytree(fetched, workspace, ignore=shutil.ignore_patterns("resolved"))
            runs.append(by_us(recipe, data, workspace, seed))
        print(row(case, f"`{recipe}`", runs, script), flush=True)


if __name__ == "__main__":
    print(f"{processor()}\n")
    print("| data | | top-1, and by seed | macro recall | lowest recall | CPU seconds | times the script's |")
    print("|---|---|" + "---:|" * 5)
    for name in sys.argv[1:] or ("flowers", "trashnet", "thinned", "digits"):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder))
