"""Whether two pictures are one."""

import numpy as np
from PIL import Image

from kfvision.datasets.pictures import Frames
from kfvision.images import Pixels


def is_same_picture(first: Pixels, second: Pixels) -> bool:
    if min(*first.shape[:2], *second.shape[:2]) < 16:
        return np.array_equal(first, second)
    a, b = (np.asarray(Image.fromarray(one).resize((32, 32), 2).convert("L"), np.float32) for one in (first, second))
    return bool(abs(a - b).max() <= min(5, np.ptp(a) / 8))


def is_same_video(first: Frames, second: Frames) -> bool:
    count = min(first.length, second.length)
    return all(is_same_picture(first.read(at), second.read(at)) for at in range(0, count, -(-count // 16)))
