"""What the benchmarks share: rivals measured in turns, the memory of a tree of processes, and the CPU's name."""

import platform
import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path


def compare(rivals: Mapping[str, Callable[[], float]], rounds: int, unit: str, peers: int = 1) -> None:
    """Print a Markdown table of each rival's median figure, and of its ratio to the peer's.

    The peer is the one with the highest figure among the first `peers` rivals. Rivals take turns, so that a change in
    the machine's speed falls on all of them. A first round warms them up, and does not count.
    """
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for round_number in range(rounds + 1):
        for name, measure in rivals.items():
            rate = measure()
            if round_number:
                rates[name].append(rate)
    peer = max(list(rates.values())[:peers], key=statistics.median)
    print(f"| | {unit} | ratio | range over {rounds} rounds |\n|---|---:|---:|---:|")
    for name, measured in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(measured, peer, strict=True)]
        rate, ratio = statistics.median(measured), statistics.median(ratios)
        print(f"| {name} | {rate:,.1f} | {ratio:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")
    print()


def process_tree_mib(root: int) -> float:
    """The memory of a process and its descendants. A page that they share counts once.

    It is 0 on a kernel that does not report the proportional set size.
    """
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # The process has just ended.
            parents[int(file.parent.name)] = int(file.read_text().rpartition(")")[2].split()[1])
    waiting, total_kib = [root], 0
    while waiting:
        pid = waiting.pop()
        waiting += [child for child, parent in parents.items() if parent == pid]
        with suppress(OSError, IndexError):
            total_kib += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return total_kib / 1024


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
