"""Measures rivals in turns, so that a change in the machine's speed falls on all of them."""

import platform
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path


def compare(
    rivals: Mapping[str, Callable[[], float]], rounds: int, unit: str, peers: int = 1, warms_up: bool = True
) -> None:
    """Each rival gives its figure. Prints a Markdown table of medians, and of ratios to the peer.

    That is the one with the highest figure among the first `peers` rivals.
    """
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for round_number in range(0 if warms_up else 1, rounds + 1):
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


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
