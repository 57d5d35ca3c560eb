"""Generated data, and short ways to run parts of the product."""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
import venv
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED_DATA = REPOSITORY.parent / "shared/data"
SHARED_CRDS = REPOSITORY.parent / "shared/crds"
TOOLS = REPOSITORY / ".tools/bin"
# Where it is not installed, benchmarks/on_gpu.sh puts one on the PATH.
KFVISION = Path(shutil.which("kfvision", path=sysconfig.get_path("scripts")) or shutil.which("kfvision") or "kfvision")
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
TINY = [
    *("data.example=null", "data.test_share=0.2", "data.val_share=0.15"),
    *("train.batch_size=16", "train.epochs=3", "train.precision=fp32"),
]
SMALL_NET = "model.name=small_net:build"

needs_dali = pytest.mark.skipif(not (find_spec("nvidia") and find_spec("nvidia.dali")), reason="needs DALI")
DALI = pytest.param("dali", marks=needs_dali)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def texture(seed, width=160, height=120):
    """Smooth colours with detail everywhere, so that a crop that is one pixel off shows."""
    noise = np.random.RandomState(seed).randint(256, size=(height // 6 + 1, width // 6 + 1, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(1))


def write_shapes(folder, per_class, first_seed=0, colours=COLOURS):
    """A disc of the class's colour on a texture."""
    for class_number, (name, colour) in enumerate(colours.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(first_seed, first_seed + per_class):
            image = texture(number * 10 + class_number, 48 + number % 5 * 4, 48)
            ImageDraw.Draw(image).ellipse((8, 8, 40, 40), fill=colour)
            image.save(folder / name / f"{number}.png", compress_level=0)
    return folder


def write_files(folder, contents):
    for key, content in contents.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(content)
    return folder


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tiny_task(*overrides, name=""):
    from kfvision.tasks import load_task

    return load_task("digits", [*TINY, *overrides], name)


def options(*overrides):
    return [word for override in overrides for word in ("-o", override)]


def prepared(task, data, workspace, max_parts=1, ends=True):
    """The dataset, and its part of the JSON output."""
    from kfvision.data.prepared.manifest import Dataset
    from kfvision.steps.commit import commit
    from kfvision.steps.prepare import prepare
    from kfvision.steps.snapshot import snapshot
    from kfvision.workspace import end_run

    listed = snapshot(task, str(data), str(workspace), max_parts, for_training=False, files_per_part=10)
    for part in listed.parts:
        prepare(part)
    result = commit(listed.uri)
    if ends:
        end_run(listed.uri)
    return Dataset.open(result.uri), result.summary["dataset"]


def manifest(dataset):
    import pyarrow.parquet as pq

    return pq.read_table(dataset.store.local_path("manifest.parquet")).to_pylist()


def start_run(task, dataset, device="cpu"):
    """A worker's parts in this process, which saves the seconds that torchrun takes to start."""
    import torch

    from kfvision.launch.spec import describe_job
    from kfvision.training.distributed import World
    from kfvision.training.run import Run
    from kfvision.training.training_folder import TrainingFolder

    job = describe_job(task, dataset)
    folder = TrainingFolder(dataset.workspace.training(job.id))
    folder.write_job(job)
    return Run(folder, World(device=torch.device(device)))


def train_here(task, dataset, stop_after=None, device="cpu"):
    from kfvision.training.loop import train
    from kfvision.training.outcome import write_outcome

    run = start_run(task, dataset, device)
    if train(run, lambda: stop_after is not None and run.history.step >= stop_after):
        run.folder.write_result(write_outcome(run))
    return run


def batches_of(run, steps):
    """The unmixed, undivided batches of these steps, normalised as small_net takes them, with their labels."""
    import torch

    from batch_loading import step_inputs

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    for (batch,), _ in step_inputs(run, steps):
        yield (batch.images / 255 - mean) / std, batch.targets["class"]


def curve(run, name):
    from kfvision.training.metrics import read_curves

    return {point["step"]: point[name] for point in read_curves(run.folder.curves) if name in point}


def scalars(folder, name):
    """As TensorBoard reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)}


def kfvision(*words, status=0, program=KFVISION, **keywords):
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True, **keywords)
    assert done.returncode == status, done.stderr
    return done


def kfvision_json(*words, **keywords):
    return json.loads(kfvision(*words, "--json", **keywords).stdout)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


# Below those that the kernel hands out, so that no other socket takes one before its server binds it.
_PORTS = itertools.cycle(random.Random().sample(range(12_000, 30_000), 18_000))


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as server:
            return server.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, path, host="127.0.0.1", **keywords):
    """Runs a server until the block ends, and gives its process, with an `address`, once `path` answers."""
    address = f"http://{host}:{port}"
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **keywords)

    def answers():
        assert process.poll() is None, "the server ended"
        with contextlib.suppress(OSError), urllib.request.urlopen(address + path, timeout=5):
            return True

    try:
        wait_for(answers)
        process.address = address
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def environment_without_kfvision(folder):
    """A virtual environment with our dependencies and not us: a folder added by a .pth file has its own ignored."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    uvicorn = folder / "bin/uvicorn"
    uvicorn.write_text(f'#!/bin/sh\nexec "{python}" -m uvicorn "$@"\n')
    uvicorn.chmod(0o755)
    probe = subprocess.run([python, "-c", "import torch, kfvision"], capture_output=True, text=True, cwd=folder)
    assert "No module named 'kfvision'" in probe.stderr
    return python


def python_says(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
