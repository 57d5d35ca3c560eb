"""The peak memory of `kfvision serve` while small files of huge pictures come at once, with a photo among them.

    python benchmarks/serving_memory.py [COMMAND...]

The server is started through COMMAND, which can cap its memory and must then replace itself with the server, as in
`systemd-run --user --scope -p MemoryMax=2G -p MemorySwapMax=0`. The model is serving.py's ResNet-18.
"""

import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from PIL import Image

from serving import published_model

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import KFVISION, encoded, free_port, serving, texture


def ask(address: str, content: bytes) -> float:
    answer = requests.post(f"{address}/predict", content, timeout=600)
    assert "label" in answer.json()["predictions"][0], answer.text
    return answer.elapsed.total_seconds()


def main(scratch: Path, command: list[str]) -> None:
    model, photo = published_model(scratch, 160), encoded(texture(0, 640, 480), "JPEG")
    cases = {
        "idle": [],
        "twelve PNG files of 119 million pixels": [encoded(Image.new("RGB", (10_909, 10_909), "teal"))] * 12,
        "two WebP files of 53 million pixels": [encoded(Image.new("RGB", (7280, 7280), "teal"), "WEBP")] * 2,
    }
    print("| at once | peak MiB | seconds for the photo | for the last file |", "|---|---:|---:|---:|", sep="\n")
    for name, files in cases.items():
        port = free_port()
        with (
            serving([*command, KFVISION, "serve", model, "--port", port], port, "/ping") as server,
            ThreadPoolExecutor(12) as threads,
        ):
            huge = [threads.submit(ask, server.address, content) for content in files]
            time.sleep(0.5)
            seconds = ask(server.address, photo)
            last = max((one.result() for one in huge), default=seconds)
            peak_kib = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
            print(f"| {name} | {int(peak_kib) / 1024:,.0f} | {seconds:.2f} | {last:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1:])
