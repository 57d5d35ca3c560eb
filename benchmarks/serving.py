"""`kfvision serve` beside `mlflow models serve`, with one ResNet-18 bundle on loopback.

    python benchmarks/serving.py [PHOTOS] [--count 112] [--rounds 3] [--size 160]

The bundle is classify-resnet-small with its published weights and their 1,000 classes. Every server gets the same JSON
at /invocations, one photo in a request, from clients that each wait for their answer and share the machine's cores.
Leave OMP_NUM_THREADS unset, so that the servers run with their defaults. The ratios are to MLflow's default.
"""

import argparse
import base64
import http.client
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from kfvision.inference.weights import write_bundle
from kfvision.registry.packaging import save_model
from kfvision.storage import open_store
from kfvision.system.machine import usable_cores
from kfvision.tasks import load_task
from measuring import compare, processor
from photos import DEFAULT_PHOTOS

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import KFVISION, free_port, serving

CLIENTS = 16
ROUNDING = 1e-5  # of a score, between batches of different sizes


def published_model(scratch: Path, size: int) -> Path:
    task, weights = load_task("classify-resnet-small", [f"data.size={size}"]), open_store(str(scratch / "weights"))
    classes = [f"class {number}" for number in range(1000)]
    method, recipe = task.method(classes), task.recipe.model_dump(mode="json")
    tensors = method.read_published(weights.local_path(method.fetch_published(weights)))
    bundle = write_bundle(open_store(str(scratch / "own")), tensors, recipe, classes, np.zeros((0, 32), np.uint8), {})
    return save_model(bundle, None, scratch)


def cpu_seconds(group: int) -> float:
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # The process has just ended.
            fields = file.read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12]) if int(fields[2]) == group else 0
    return ticks / os.sysconf("SC_CLK_TCK")


class Server:
    def __init__(self, port: int, group: int, bodies: list[bytes]) -> None:
        self._port, self._group, self._bodies = port, group, bodies
        self.answers, self.cpu_ms = defaultdict(list), []

    def images_a_second(self) -> float:
        waiting, cpu, started = iter(self._bodies), cpu_seconds(self._group), time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(self._ask, [waiting] * CLIENTS))
        seconds = time.perf_counter() - started
        self.cpu_ms.append(1000 * (cpu_seconds(self._group) - cpu) / len(self._bodies))
        return len(self._bodies) / seconds

    def median_ms(self) -> float:
        return 1000 * statistics.median(self._ask(self._bodies[: max(1, len(self._bodies) // 4)]))

    def _ask(self, bodies) -> list[float]:
        seconds = []
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            for body in bodies:
                started = time.perf_counter()
                connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
                answer = connection.getresponse().read()
                seconds.append(time.perf_counter() - started)
                self.answers[body] += json.loads(answer)["predictions"]
        return seconds


def check_same_answers(servers: list[Server]) -> None:
    count, largest = 0, 0.0
    for body, (first, *_) in servers[0].answers.items():
        for answer in (one for server in servers for one in server.answers[body]):
            assert answer.keys() == first.keys() and answer["label"] == first["label"], (answer, first)
            pairs = zip(answer["top5"], first["top5"], strict=True)
            count, largest = count + 1, max(largest, *(abs(one["score"] - two["score"]) for one, two in pairs))
    print(f"All {count:,} answers have the same labels, and their top five scores differ by at most {largest:.1g}.")
    assert largest < ROUNDING


def main(scratch: Path, options: argparse.Namespace) -> None:
    photos = sorted(options.photos.rglob("*.jpg")) or sys.exit(f"{options.photos} holds no .jpg files.")
    texts = (base64.b64encode(photo.read_bytes()).decode() for photo in islice(cycle(photos), options.count))
    bodies = [json.dumps({"dataframe_records": [{"image": text}]}).encode() for text in texts]
    model, cores = published_model(scratch, options.size), usable_cores()
    mlflow = sys.executable, "-m", "mlflow", "models", "serve", "-m", model, "--env-manager", "local"
    rivals = {
        "mlflow models serve": (mlflow, {}),
        f"the same, {cores} workers of one thread": ((*mlflow, "--workers", cores), {"OMP_NUM_THREADS": "1"}),
        "kfvision serve": ((KFVISION, "serve", model), {}),
    }
    common = {"PATH": f"{KFVISION.parent}{os.pathsep}{os.environ['PATH']}", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with ExitStack() as stack, (scratch / "log").open("w") as log:
        servers = {}
        for name, (command, variables) in rivals.items():
            port, keywords = free_port(), {"env": os.environ | common | variables, "cwd": scratch}
            started = serving([*command, "--port", port], port, "/ping", stdout=log, stderr=log, **keywords)
            servers[name] = Server(port, stack.enter_context(started).pid, bodies)
        threads = os.environ.get("OMP_NUM_THREADS", "unset")
        print(f"{processor()}, {cores} cores, OMP_NUM_THREADS {threads}, {options.size} px\n")
        table = partial(compare, rounds=options.rounds)
        table({name: one.images_a_second for name, one in servers.items()}, unit=f"images/s, {CLIENTS} clients")
        table({name: one.median_ms for name, one in servers.items()}, unit="median ms, one client")
    for name, server in servers.items():
        print(f"{name}: {statistics.median(server.cpu_ms[1:]):.1f} ms of CPU for an image, with {CLIENTS} clients")
    check_same_answers(list(servers.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=112, help="requests in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, default=160, help="the side of the model's input")
    parser.add_argument("photos", nargs="?", type=Path, default=DEFAULT_PHOTOS)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args())
