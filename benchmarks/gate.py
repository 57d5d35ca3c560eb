"""How often `better` promotes, by true gain and size of the test split, and its time beside SciPy's bootstrap."""

import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.stats import bootstrap

from kfvision.gate.bootstrap import Tested, compare, paired_bootstrap
from kfvision.tasks import load_task

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from simulated_scores import simulated_groups, simulated_pair

GAINS, SIZES, PAIRS = (0, 0.01, 0.02, 0.05), (100, 300, 1000, 3000, 10_000), 1000


def top1(scores: pa.Table) -> dict[str, float]:
    return {"top1": scores["top1"].to_numpy().mean()}


def main() -> None:
    task, random = load_task("classify", []), np.random.default_rng(0)
    print("| test samples | no gain | 1 point | 2 points | 5 points |\n|---:|---:|---:|---:|---:|")
    for size in SIZES:
        shares = (
            np.mean(
                [paired_bootstrap(task, *simulated_pair(random, size, gain), 0.95).gain.low > 0 for _ in range(PAIRS)]
            )
            for gain in GAINS
        )
        print(f"| {size:,} |", *(f"{share:.1%} |" for share in shares), flush=True)

    print("\n| test groups | samples in each | no gain | 10 points |\n|---:|---:|---:|---:|")
    for groups, size in product((20, 100), (1, 10, 50)):
        shares = []
        for gain in (0, 0.1):
            pairs = (simulated_groups(random, [size] * groups, gain) for _ in range(PAIRS))
            shares.append(np.mean([paired_bootstrap(task, *pair, 0.95, of).gain.low > 0 for *pair, of in pairs]))
        print(f"| {groups} | {size} |", *(f"{share:.1%} |" for share in shares), flush=True)

    tables = simulated_pair(random, 50_000, 0.01)
    gains = tables[0]["top1"].to_numpy().astype(float) - tables[1]["top1"].to_numpy()
    any_metric = type("Slow", (type(task),), {"mean_metrics": (), "metrics": staticmethod(top1)})(task.recipe)
    keys, labels = [number.to_bytes(32) for number in range(50_000)], [str(number % 1000) for number in range(50_000)]
    columns = {"key": keys, "label": labels, "predicted": labels}
    whole = [pa.table(columns | table.to_pydict()) for table in tables]
    facts = (set(labels), set(labels)), {key: Tested([label], key) for key, label in zip(keys, labels, strict=True)}
    rivals = {
        "SciPy, 1,000 resamples": lambda: bootstrap((gains,), np.mean, n_resamples=1000, batch=50, method="percentile"),
        "kfvision, a mean, 20,000 resamples": lambda: paired_bootstrap(task, *tables, 0.95),
        "kfvision, any metric, 1,000 resamples": lambda: paired_bootstrap(any_metric, *tables, 0.95),
        "kfvision, the whole comparison, 1,000 classes": lambda: compare(task, *whole, *facts),
    }
    print("\n| on 50,000 samples | CPU seconds | ratio |\n|---|---:|---:|")
    peer = None
    for name, run in rivals.items():
        started = time.process_time()
        run()
        seconds = time.process_time() - started
        peer = peer or seconds
        print(f"| {name} | {seconds:.2f} | {seconds / peer:.2f} |")


if __name__ == "__main__":
    main()
