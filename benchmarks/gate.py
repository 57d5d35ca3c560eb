"""How often the policy `better` promotes, by the true gain and the size of the test split."""

import sys
from itertools import product
from pathlib import Path

import numpy as np

from kfvision.gate.bootstrap import paired_bootstrap
from kfvision.tasks import load_task

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from simulated_scores import simulated_groups, simulated_pair

GAINS, SIZES, PAIRS = (0, 0.01, 0.02, 0.05), (100, 300, 1000, 3000, 10_000), 1000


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


if __name__ == "__main__":
    main()
