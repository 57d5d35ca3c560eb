"""A prepare after 1,000 nights, beside one of the same pictures after a single night.

    python benchmarks/nights.py [folder|bucket] [rolling|growing|both] [NIGHTS]

The data starts with 200 small pictures, and each night brings five. Rolling data loses its five oldest too.
gc never runs. The last three nights are real, and the others are simulated. The bucket is a MinIO on this machine.
Times are of the three steps in this process, so that the start of Python does not hide them.
"""

import contextlib
import io
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from commands import KFVISION, measure
from kfvision.storage.sync import sync
from measuring import compare

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import TINY, options, prepared, tiny_task, write_files
from s3_proxy import Proxy
from s3_server import BUCKET, running_minio
from simulated_nights import Nights

REAL_NIGHTS, ROUNDS = 3, 7


class Site:
    """Data and its workspace, with the nights that are still to come."""

    def __init__(self, nights: Nights, root: str, next_night: int) -> None:
        self._nights, self._to_come = nights, itertools.count(next_night)
        self._data, self._workspace = f"{root}/data", f"{root}/ws"

    def change(self) -> None:
        self._nights.change(self._data, next(self._to_come))

    def unchanged_ms(self) -> float:
        task, started = tiny_task(), time.perf_counter()
        prepared(task, self._data, self._workspace)
        return 1000 * (time.perf_counter() - started)

    def changed_ms(self) -> float:
        self.change()
        return self.unchanged_ms()

    def as_command(self) -> str:
        words = KFVISION, "prepare", "digits", "--data", self._data, "--workspace", self._workspace, *options(*TINY)
        if not self._data.startswith("s3://"):
            return f"{measure(*words).peak_mib:.0f} MiB at the peak"
        with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
            peak_mib = measure(*words, AWS_ENDPOINT_URL=proxy.address).peak_mib
            return f"{peak_mib:.0f} MiB at the peak, {len(proxy.requests)} requests"


def sites_after(count: int, nights: Nights, scratch: Path, place: Callable[[Path], str]) -> dict[str, Site]:
    young, old = scratch / "young", scratch / "old"
    write_files(young / "data", nights.data_on(count - 1))
    nights.simulate(old / "data", old / "ws", count - REAL_NIGHTS)
    after_one, after_all = Site(nights, place(young), count), Site(nights, place(old), count - REAL_NIGHTS)
    after_one.unchanged_ms()
    for _ in range(REAL_NIGHTS):
        after_all.changed_ms()
    return {"after one night": after_one, f"after {count:,} nights": after_all}


def run(count: int, keeps_all: bool, scratch: Path, place: Callable[[Path], str]) -> None:
    sites = sites_after(count, nights := Nights(200, 5, keeps_all), scratch, place)
    for night, timed in (("unchanged", Site.unchanged_ms), ("five new", Site.changed_ms)):
        print(f"{len(nights.data_on(count - 1)):,} pictures, {night}:\n")
        compare({name: partial(timed, site) for name, site in sites.items()}, ROUNDS, "ms")
        for name, site in sites.items():
            if timed is Site.changed_ms:
                site.change()
            print(f"The whole command, {name}: {site.as_command()}.", flush=True)
        print()


def in_bucket(folder: Path) -> str:
    sync(str(folder), uri := f"s3://{BUCKET}/{folder.parent.name}/{folder.name}", exclude=["gc.lock"])
    return uri


def main(where: str = "folder", data: str = "both", count: str = "1000") -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ.update(KFVISION_CACHE=f"{folder}/cache", AWS_EC2_METADATA_DISABLED="true")
        if where == "bucket":
            os.environ.update(stack.enter_context(running_minio(Path(folder))))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # the steps' notes
        for kind in ("rolling", "growing") if data == "both" else (data,):
            run(int(count), kind == "growing", Path(folder, kind), in_bucket if where == "bucket" else str)


if __name__ == "__main__":
    main(*sys.argv[1:])
