import io
import itertools

import numpy as np
import pytest
from PIL import Image

from kfvision.datasets.fingerprints import similar_pairs
from support import SHARED_DATA, encoded, prepared, texture, tiny_task, write_files, write_shapes


def test_resized_and_saved_again_copies_are_reported_and_stay(tmp_path):
    data = tmp_path / "data"
    write_shapes(data / "train", 10)
    write_shapes(data / "test", 2, first_seed=50)
    first, second = texture(1000, 300, 200), texture(1001, 300, 200)
    copies = {"train/red/a.png": first, "test/blue/half.png": first.resize((150, 100)), "test/red/b.png": second}
    write_files(data, {key: encoded(image) for key, image in copies.items()})
    write_files(data, {"test/red/c.jpg": encoded(second, "JPEG", quality=50)})
    summary = prepared(tiny_task("data.size=96", "data.val_share=0"), data, tmp_path / "ws")[1]
    assert summary["leaks"] == [{"path": "train/red/a.png", "same_as": "test/blue/half.png", "near": True}]
    assert summary["near_duplicates"] == [
        {"path": "test/red/c.jpg", "same_as": "test/red/b.png", "same_label": True},
        {"path": "train/red/a.png", "same_as": "test/blue/half.png", "same_label": False},
    ]
    assert summary["class_splits"]["red"] == {"train": 11, "val": 0, "test": 4} and summary["imbalance"] == 1.1


def test_sorting_finds_the_pairs_that_comparing_all_does():
    random = np.random.RandomState(0)
    bits = random.randint(2, size=(500, 256), dtype=np.uint8)
    bits[250:] = bits[:250] ^ (random.rand(250, 256) < 0.05)
    expected = [[a, b] for a, b in itertools.combinations(range(500), 2) if (bits[a] != bits[b]).sum() <= 32]
    assert similar_pairs([np.packbits(row).tobytes() + bytes(4) for row in bits]).tolist() == expected
    assert len(expected) == 250 and not len(similar_pairs([]))


@pytest.mark.shared_data
def test_of_real_photos_the_copies_are_found_and_no_others(tmp_path):
    paths = sorted((SHARED_DATA / "flowers").glob("*/*.jpg"))[::5]
    files = {f"train/{path.parent.name}/{number}.jpg": path.read_bytes() for number, path in enumerate(paths)}
    for key, content in list(files.items())[::4]:
        image = Image.open(io.BytesIO(content))
        files[key.replace("train", "test")] = encoded(
            image.resize((image.width // 2, image.height // 2)), "JPEG", quality=60
        )
    leaks = prepared(tiny_task("data.size=160"), write_files(tmp_path / "data", files), tmp_path / "ws")[1]["leaks"]
    assert all(leak["path"].replace("train", "test") == leak["same_as"] for leak in leaks) and len(leaks) >= 95
