"""How well `train.time_budget_minutes` is kept: `kfvision train classify-small`, with budgets of 2 and 6 minutes.

    python benchmarks/time_budget.py [CLASS_FOLDERS] [--minutes 2 6] [-o KEY=VALUE]

The data is prepared and the weights are fetched beforehand. Each budget has to compute the features itself, unless
`--stored-features` is given. The time is that of the whole command, so run it on a quiet machine.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from commands import FLOWERS, KFVISION, measure
from measuring import processor


def main(options: argparse.Namespace, workspace: Path) -> None:
    overrides = [word for one in ("train.epochs=10000", *options.overrides) for word in ("-o", one)]
    common = "classify-small", "--workspace", workspace, *overrides
    on_data = *common, "--data", options.data.absolute(), "--json"
    measure(KFVISION, "fetch", *common)
    measure(KFVISION, "prepare", *on_data)
    if options.stored_features:
        measure(KFVISION, "train", *on_data, "-o", "train.epochs=0")
    rows = []
    for minutes in options.minutes:
        if not options.stored_features:
            shutil.rmtree(workspace / "features", ignore_errors=True)
        done = measure(KFVISION, "train", *on_data, "-o", f"train.time_budget_minutes={minutes}")
        training, budget_s = json.loads(done.output)["training"], 60 * minutes
        probe_s = (training["probe"] or {}).get("seconds", 0)
        rows.append(
            f"| {budget_s:.0f} | {done.seconds:.1f} | {done.seconds / budget_s - 1:+.1%} | {probe_s:.0f} "
            f"| {training['steps']:,} | {training['budget']['limited_by']} |"
        )
    print(f"{processor()}\n\n| budget, s | wall time, s | difference | features and probe, s | steps | limited by |")
    print("|---:|---:|---:|---:|---:|---|", *rows, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="?", type=Path, default=FLOWERS)
    parser.add_argument("--minutes", nargs="+", type=float, default=[2, 6])
    parser.add_argument("--stored-features", action="store_true")
    parser.add_argument("-o", dest="overrides", action="append", default=[])
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
