"""How long a checkpoint of ResNet-50 with AdamW holds up the loop, against a blocking torch.save.

    python benchmarks/checkpoint.py

A background save can also hold the loop up later, through the GIL. So the main thread goes on in steps of a
millisecond until the file is written, as one that drives a GPU does, and all that those steps lose is counted too.
"""

import gc
import os
import tempfile
import time
from pathlib import Path

import timm
import torch

from kfvision.recipe.schema import CheckpointSection
from kfvision.storage import open_store
from kfvision.system.devices import choose_device
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.checkpoints import Checkpoints
from measuring import compare, processor

ROUNDS, STEP_S = 7, 0.001


def idle_step_s() -> float:
    started = time.perf_counter()
    for _ in range(200):
        time.sleep(STEP_S)
    return (time.perf_counter() - started) / 200


def main(scratch: Path) -> None:
    gc.freeze()  # as a worker has it
    device = choose_device()
    model = timm.create_model("resnet50").to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 64, 64, device=device)).sum().backward()
    optimizer.step()
    tensors = {f"raw/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"optimizer/{name}/{slot}": value for slot, value in optimizer.state[parameter].items()}
    store = open_store(str(scratch / "ours"))
    checkpoints = Checkpoints(store, CheckpointSection(keep=1))

    def save() -> None:
        checkpoints.save(max(saved_steps(store), default=0) + 1, tensors, {}, set())

    def plain() -> float:
        started = time.perf_counter()
        with (scratch / "plain.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        return 1000 * (time.perf_counter() - started)

    def blocking() -> float:
        started = time.perf_counter()
        save()
        checkpoints.wait()
        return 1000 * (time.perf_counter() - started)

    def background() -> float:
        step_s, steps, started = idle_step_s(), 0, time.perf_counter()
        save()
        while checkpoints.is_writing():
            time.sleep(STEP_S)
            steps += 1
        return 1000 * (time.perf_counter() - started - steps * step_s)

    megabytes = sum(tensor.nbytes for tensor in tensors.values()) / 2**20
    print(f"{megabytes:.0f} MiB from {device.type}, {processor()}, torch {torch.__version__}\n")
    rivals = {"torch.save and fsync": plain, "kfvision, waiting for the file": blocking, "kfvision": background}
    compare(rivals, ROUNDS, "milliseconds held up")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
