"""Images a second of `kfvision train` for ResNet-50 on one GPU, against plain_resnet.py. on_gpu.py runs it.

Each round starts each rival anew, in turns. Both take the same kind of crop, and train in bf16 and channels-last with
fused SGD. The peer reads the original files, and kfvision its shards of them.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kfvision.storage import open_store
from kfvision.system.machine import has_dali, usable_cores
from kfvision.training.metrics import read_curves
from measuring import process_tree_mib
from photos import lay_out_photos

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import KFVISION, options


class Size(NamedTuple):
    device: str
    side: int
    batch_size: int
    warm_steps: int  # enough to use up the batches that either rival loads while its first step is tuned
    timed_steps: int  # a multiple of those
    rounds: int
    backend: str  # of torch.compile


FULL, REHEARSAL = Size("cuda", 224, 256, 50, 200, 3, "inductor"), Size("cpu", 64, 8, 2, 4, 1, "eager")
MOST_PEER_PROCESSES = 24  # each loads two batches ahead


class Figures(NamedTuple):
    rate: float
    host_mb: float
    device_mb: float  # of torch's tensors, and so without DALI's pool
    remark: str = ""


def plain_script(size: Size, backend: str, scratch: Path) -> Figures:
    numbers = size.side, size.batch_size, size.warm_steps, size.timed_steps, min(usable_cores(), MOST_PEER_PROCESSES)
    script = Path(__file__).with_name("plain_resnet.py")
    result, host_mb = watched([sys.executable, script, scratch / "data/train", size.device, *numbers, backend])
    return Figures(result["rate"], host_mb, result["device_mb"])


def our_command(size: Size, backend: str, scratch: Path, *overrides: str) -> Figures:
    last = size.warm_steps + size.timed_steps
    settings = (
        *(f"train.device={size.device}", f"data.size={size.side}", f"train.batch_size={size.batch_size}"),
        *("train.precision=bf16", f"train.compile={backend or 'null'}", "augment.min_area=0.08", "optimizer.lr=0.001"),
        *("train.epochs=1000000", f"train.max_steps={last + size.warm_steps}", f"log.every_steps={size.warm_steps}"),
        *("validation.every_epochs=null", "checkpoint.every_epochs=null", "schedule.milestones=[1000000]", *overrides),
    )
    with tempfile.TemporaryDirectory() as workspace:
        words = "resnet50-imagenet", "--data", scratch / "data", "--workspace", workspace, *options(*settings), "--json"
        subprocess.run([KFVISION, "prepare", *words], stdout=subprocess.DEVNULL, check=True)
        result, host_mb = watched([KFVISION, "train", *words])
        training = result["training"]
        curves = read_curves(open_store(training["bundle"]).parent().child("curves"))
        timed = [point for point in curves if size.warm_steps < point["step"] <= last]
    rate = statistics.harmonic_mean(point["samples_per_second"] for point in timed)
    waiting = statistics.mean(point["data_wait_share"] for point in timed)
    remark = f"{training['loader']} loader, {waiting:.0%} of the time waiting for it"
    remark += f", in {training['pieces']} pieces" if training["pieces"] > 1 else ""
    return Figures(rate, host_mb, timed[-1].get("device_memory_mb", 0), remark)


def watched(command: Sequence[object]) -> tuple[Any, float]:
    """Its JSON, and the peak MiB of it and all its processes together, looked at once a second."""
    words, peak = list(map(str, command)), 0.0
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        while process.returncode is None:
            peak = max(peak, process_tree_mib(process.pid))
            with suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return json.loads(output), peak


def compare_speeds(size: Size, compiles: bool, photos: Path, scratch: Path) -> str:
    """Prints a table, and gives its gist."""
    if not any(photos.rglob("*.jpg")):
        raise FileNotFoundError(f"{photos} holds no .jpg files. Name a folder of photos.")
    lay_out_photos(scratch, photos)
    setting = size, size.backend if compiles else "", scratch
    rivals = {"plain script": partial(plain_script, *setting), "kfvision": partial(our_command, *setting)}
    if size.device == "cuda" and has_dali() and not compiles:
        rivals["kfvision, `data.loader=torch`"] = partial(our_command, *setting, "data.loader=torch")
    rounds = [{name: measure() for name, measure in rivals.items()} for _ in range(size.rounds)]

    print(f"ResNet-50 at {size.side} px, batch {size.batch_size}, {size.timed_steps} steps after {size.warm_steps}\n")
    print(f"| | images/s | ratio | range over {size.rounds} rounds | peak host MiB | peak device MiB | |")
    print("|---|---:|---:|---:|---:|---:|---|")
    gists = {}
    for name in rivals:
        rates, host_mb, device_mb, remarks = zip(*(one[name] for one in rounds), strict=True)
        ratios = [one[name].rate / one["plain script"].rate for one in rounds]
        rate, ratio = statistics.median(rates), statistics.median(ratios)
        spread, memory = f"{min(ratios):.2f} to {max(ratios):.2f}", f"{max(host_mb):,.0f} | {max(device_mb):,.0f}"
        print(f"| {name} | {rate:,.1f} | {ratio:.2f} | {spread} | {memory} | {remarks[-1]} |")
        gists[name] = f"{rate:,.1f} images/s, {ratio:.2f} times the plain script ({spread})"
    return gists["kfvision"]
