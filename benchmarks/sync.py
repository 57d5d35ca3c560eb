"""`kfvision sync` beside aws-cli, rclone and s5cmd, against MinIO on this machine. `make bench-data` installs them.

Each is timed as a whole command, into an empty target, and its copy is compared with the source.
"""

import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measuring import compare

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from s3_server import BUCKET, KEYS, running_minio
from support import KFVISION, REPOSITORY, read_files, write_files

PEERS = REPOSITORY / ".peers/bin"
TREES = {"3,000 files of 20 kB": (3000, 20_000), "2 files of 200 MB": (2, 200_000_000)}
ROUNDS = 3
COMMANDS: dict[str, Callable[[str, str], list[object]]] = {
    "aws s3 sync": lambda source, target: [PEERS / "aws", "s3", "sync", "--quiet", source, target],
    "rclone sync": lambda *ends: [
        *(PEERS / "rclone", "sync", "--transfers=16", "--checkers=16", "--s3-no-check-bucket"),
        *(end.replace("s3://", "minio:") for end in ends),
    ],
    "s5cmd sync": lambda source, target: [PEERS / "s5cmd", "--log=error", "sync", f"{source}/*", f"{target}/"],
    "kfvision sync": lambda source, target: [KFVISION, "sync", source, target],
}


def main(scratch: Path, settings: dict[str, str]) -> None:
    address, numbers = settings["AWS_ENDPOINT_URL"], itertools.count()
    os.environ.update(S3_ENDPOINT_URL=address, RCLONE_CONFIG_MINIO_ENDPOINT=address, **settings)
    for title, (count, size) in TREES.items():
        files = {f"{number % 10}/{number}.bin": random.randbytes(size) for number in range(count)}
        source, uploaded = write_files(scratch / title.replace(" ", "-"), files), {}

        def timed(name: str, origin: str, target: str, megabytes: float = count * size / 1e6) -> float:
            os.sync()
            started = time.perf_counter()
            subprocess.run(list(map(str, COMMANDS[name](origin, target))), check=True, capture_output=True)
            return megabytes / (time.perf_counter() - started)

        def up(name: str, source: Path = source, uploaded: dict[str, str] = uploaded) -> float:
            uploaded[name] = f"s3://{BUCKET}/{next(numbers)}"
            return timed(name, str(source), uploaded[name])

        def down(name: str, files: dict[str, bytes] = files, uploaded: dict[str, str] = uploaded) -> float:
            speed = timed(name, uploaded[name], str(target := scratch / f"down-{next(numbers)}"))
            assert read_files(target) == files, name
            shutil.rmtree(target)
            return speed

        for direction in (up, down):
            print(f"{title}, {direction.__name__}\n", flush=True)
            compare({name: lambda name=name, move=direction: move(name) for name in COMMANDS}, ROUNDS, "MB per second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for variable in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_", "S3_"))]:
            del os.environ[variable]
        os.environ.update(KEYS, HOME=folder, AWS_EC2_METADATA_DISABLED="true", AWS_REGION="us-east-1")
        os.environ.update(KFVISION_CACHE=f"{folder}/cache", NO_PROXY="127.0.0.1")
        os.environ.update(
            RCLONE_CONFIG_MINIO_TYPE="s3", RCLONE_CONFIG_MINIO_PROVIDER="Minio", RCLONE_S3_ENV_AUTH="true"
        )
        with running_minio(Path(folder)) as minio:
            main(Path(folder), minio)
