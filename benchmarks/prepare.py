"""Images per CPU-second of `kfvision prepare`, against a pool of processes that shrink and save them with Pillow.

    python benchmarks/prepare.py [FOLDER_OF_CLASS_FOLDERS]

Both are whole commands, with their start. Ours also hashes, audits and writes shards. The peer lets libjpeg shrink as
it decodes, which is its best ordinary setting.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from commands import KFVISION, class_folders, measure
from measuring import compare

PEER = """
import multiprocessing, pathlib, sys
from PIL import Image

def shrink(job):
    image = Image.open(job[1])
    size = [round(side * min(1, 182 / min(image.size))) for side in image.size]
    image.draft("RGB", size)
    image.convert("RGB").resize(size, Image.Resampling.BILINEAR).save(f"{sys.argv[2]}/{job[0]}.jpg", quality=90)

with multiprocessing.get_context("fork").Pool() as pool:
    pool.map(shrink, enumerate(pathlib.Path(sys.argv[1]).rglob("*.jpg")), 32)
"""


def rival(data: Path, *words: object) -> Callable[[], float]:
    def images_per_cpu_second() -> float:
        with tempfile.TemporaryDirectory() as target:
            done = measure(*words, target)
        print(f"peak: {done.peak_mib:.0f} MiB", file=sys.stderr)
        return len(list(data.rglob("*.jpg"))) / done.cpu_seconds

    return images_per_cpu_second


if __name__ == "__main__":
    data = class_folders()
    rivals = {"Pillow pool": rival(data, sys.executable, "-c", PEER, data)}
    for decoder in ("draft", "dali", "pillow"):
        words = "prepare", "classify-small", "--data", data, f"-odata.decoder={decoder}", "--workspace"
        rivals[f"kfvision, {decoder}"] = rival(data, KFVISION, *words)
    compare(rivals, 3, "images per CPU-second")
