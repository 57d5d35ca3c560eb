"""A file as a request's cell holds it. Text may come from anyone, so it never names a file or an address."""

import base64
import binascii

from kfvision.media.images import SNIFF_BYTES, UnreadableImage, starts_like_image


def file_in(cell: object) -> bytes | UnreadableImage:
    """Text is base64. Bytes may be too, since MLflow's server decodes them only in its data frame forms."""
    if not isinstance(cell, str | bytes | bytearray):
        return UnreadableImage("its cell holds no file; send one in base64")
    content = cell.encode(errors="replace") if isinstance(cell, str) else bytes(cell)
    if starts_like_image(content[:SNIFF_BYTES]):
        return content
    try:
        return base64.b64decode(content.translate(None, b" \t\n\r\v\f"), validate=True)
    except binascii.Error:
        return content
