"""What shrinking the files in prepare costs in accuracy: `classify-resnet-small` from shards and from full size.

python benchmarks/stored_size.py [FOLDER_OF_CLASS_FOLDERS]
"""

import statistics
import tempfile
from pathlib import Path

from commands import class_folders
from time_to_accuracy import ROUNDS, by_us

FORMS = {
    "JPEG, at the recipe's size": (),
    "raw, at full size": ("data.encoding=raw", "data.stored_size=8192", "data.decoder=pillow"),
}

if __name__ == "__main__":
    print("| shards | mean test top-1 | by seed |\n|---|---:|---:|")
    for name, overrides in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            scores = [by_us(class_folders(), Path(folder), seed, *overrides)[1] for seed in range(ROUNDS)]
        print(f"| {name} | {statistics.mean(scores):.3f} | {', '.join(f'{one:.3f}' for one in scores)} |")
