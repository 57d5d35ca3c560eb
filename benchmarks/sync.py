"""`kfvision sync` beside rclone, against a server on this machine. `make bench-data` installs both.

Each is timed as a whole command, into an empty target, and its copy is compared with the source.
"""

import argparse
import filecmp
import itertools
import os
import random
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from commands import KFVISION, measure
from measuring import compare

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import REPOSITORY
from s3_server import BUCKET, KEYS, running_minio, running_seaweedfs

SERVERS = {"minio": running_minio, "seaweedfs": running_seaweedfs}
TREES = {"small": (3000, 20_000), "large": (2, 200_000_000)}
COMMANDS: dict[str, Callable[[str, str], list[object]]] = {
    "rclone sync": lambda *ends: [
        *(REPOSITORY / ".peers/bin/rclone", "sync", "--transfers=16", "--checkers=16", "--s3-no-check-bucket"),
        *(end.replace("s3://", "server:") for end in ends),
    ],
    "kfvision sync": lambda source, target: [KFVISION, "sync", source, target],
}


def compare_on_tree(scratch: Path, count: int, size: int, rounds: int) -> None:
    source, names = scratch / "source", [f"{number % 10}/{number}.bin" for number in range(count)]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(random.randbytes(size))
    numbers, uploaded, usages = itertools.count(), {}, defaultdict(list)

    def timed(rival: str, origin: str, target: str) -> float:
        os.sync()
        done = measure(*COMMANDS[rival](origin, target))
        usages[rival].append((done.cpu_seconds, done.peak_mib))
        return count * size / 1e6 / done.seconds

    def up(rival: str) -> float:
        uploaded[rival] = f"s3://{BUCKET}/{scratch.name}/{next(numbers)}"
        return timed(rival, str(source), uploaded[rival])

    def down(rival: str) -> float:
        target = scratch / f"down-{next(numbers)}"
        speed = timed(rival, uploaded[rival], str(target))
        assert filecmp.cmpfiles(source, target, names, shallow=False)[0] == names, rival
        shutil.rmtree(target)
        return speed

    for direction in (up, down):
        print(f"{count:,} files of {size / 1000:,.0f} kB, {direction.__name__}\n", flush=True)
        compare({rival: partial(direction, rival) for rival in COMMANDS}, rounds, "MB per second")
        for rival in COMMANDS:
            cpu_s, peaks = zip(*usages.pop(rival), strict=True)
            print(f"{rival}: {sum(cpu_s) / len(cpu_s):.1f} CPU-seconds, peak {max(peaks):.0f} MiB\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=SERVERS, default="minio")
    parser.add_argument("--files", choices=TREES, nargs="+", default=list(TREES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for variable in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_", "S3_"))]:
            del os.environ[variable]
        os.environ.update(KEYS, HOME=folder, AWS_EC2_METADATA_DISABLED="true", AWS_REGION="us-east-1")
        os.environ.update(KFVISION_CACHE=f"{folder}/cache", NO_PROXY="127.0.0.1", RCLONE_S3_ENV_AUTH="true")
        provider = {"minio": "Minio", "seaweedfs": "SeaweedFS"}[options.server]
        os.environ.update(RCLONE_CONFIG_SERVER_TYPE="s3", RCLONE_CONFIG_SERVER_PROVIDER=provider)
        with SERVERS[options.server](Path(folder)) as settings:
            os.environ.update(settings, RCLONE_CONFIG_SERVER_ENDPOINT=settings["AWS_ENDPOINT_URL"])
            for tree in options.files:
                compare_on_tree(Path(folder, tree), *TREES[tree], options.rounds)
