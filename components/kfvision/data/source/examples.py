"""Built-in data, written out as the ordinary files that a user would bring."""

import io

import numpy as np
from PIL import Image

from kfvision.storage import Store

_DONE = ".complete"


def _write_digits(store: Store) -> None:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), as PNG class folders."""
    with store.lock(".lock"):
        if store.exists(_DONE):
            return
        from sklearn.datasets import load_digits

        digits = load_digits()
        for number, (levels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            file = io.BytesIO()
            # Uncompressed, so that the bytes, and with them the splits, do not depend on the version of zlib.
            Image.fromarray(np.rint(levels * 255 / 16).astype(np.uint8)).save(file, "PNG", compress_level=0)
            store.write(f"{digit}/{number:04}.png", file.getvalue())
        store.write(_DONE, b"")


EXAMPLES = {"digits": _write_digits}
