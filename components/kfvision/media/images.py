"""One way to read an image file, for preparation, evaluation and serving alike."""

import ctypes
import io
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

Pixels = NDArray[np.uint8]  # (height, width, 3), RGB

# HEIC and JPEG XL cannot be read, but count as images so that they are reported rather than passed over.
IMAGE_SUFFIXES = "jpe?g|jpe|jfif|png|webp|bmp|tiff?|gif|avif|p[pg]m|hei[cf]|jxl"
MAX_PIXELS = 120_000_000
MAX_SIDE = 65_500  # JPEG's own. Decoders and filters also need memory for each row and column
MAX_FILE_BYTES = 512 * 2**20
SNIFF_BYTES = 1024  # a transport stream shows itself only over several packets

# A closed list: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_JPEG_END = b"\xff\xd9"
_EXIF_ORIENTATION, _TILE_WIDTH, _TILE_HEIGHT = 0x0112, 0x0142, 0x0143
_STRIP_PIXELS = 1_000_000
_MORE_ROOM = {"WEBP": 2.25, "AVIF": 2.25, "TIFF": 2}  # their decoders hold whole copies of their own


class UnreadableImage(Exception):
    """The message is the reason, fit for the quarantine list."""

    def detached(self) -> "UnreadableImage":
        """One to keep as a result. The traceback of this one holds on to whatever was decoded."""
        return UnreadableImage(*self.args)


Content = bytes | Pixels | UnreadableImage  # a file's bytes, upright pixels, or why there are neither


class _PixelBudget:
    """The pixels that all threads together may hold at full size. A small file can unpack to a gigabyte."""

    def __init__(self) -> None:
        self._free, self._queue, self._freed = MAX_PIXELS, threading.Lock(), threading.Condition()

    @contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        """Waits until they fit. A thread must not ask again while it holds some."""
        pixels = min(pixels, MAX_PIXELS)
        with self._queue, self._freed:  # small ones must not keep overtaking a large one
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            if pixels > MAX_PIXELS // 4 and platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)  # or each thread would keep what it has freed
            with self._freed:
                self._free += pixels
                self._freed.notify()


class _PillowSettings:
    """While any thread is inside, Pillow's global settings cannot change which files are readable.

    Many notebooks let Pillow load truncated images, whose missing part would then be stored as black for good.
    """

    def __init__(self) -> None:
        self._inside, self._counting = 0, threading.Lock()
        self._callers: tuple[bool, int | None] = False, None

    def __enter__(self) -> None:
        with self._counting:
            if not self._inside:
                self._callers = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
                ImageFile.LOAD_TRUNCATED_IMAGES = False
                if Image.MAX_IMAGE_PIXELS is not None:
                    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._inside -= 1
            if not self._inside:
                ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = self._callers


room_for = _PixelBudget().room_for
_own_pillow_settings = _PillowSettings()


def starts_like_image(head: bytes) -> bool:
    is_bmp = head[:2] == b"BM" and head[6:10] == bytes(4)
    return head.startswith(_SIGNATURES) or is_bmp or head[8:12] == b"WEBP" or head[4:12] in (b"ftypavif", b"ftypheic")


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImage(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def open_header(content: bytes) -> Image.Image:
    """Identify an image by its content and check the limits, without decoding it."""
    if not content:
        raise UnreadableImage("the file is empty")
    check_file_size(len(content))
    too_large = f"the image has more than the limit of {MAX_PIXELS:,} pixels"
    file = io.BytesIO(content)
    try:
        with _own_pillow_settings:
            image = Image.open(file, formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:  # warnings may be errors
        raise UnreadableImage(too_large) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"not an image in a supported format ({', '.join(_FORMATS)})") from error
    except MemoryError:  # no fault of the file
        raise
    except Exception as error:  # Pillow's parsers raise many types
        raise UnreadableImage(f"damaged image: {error}") from error
    if _unpacked_pixels(image) > MAX_PIXELS:
        raise UnreadableImage(too_large)
    if max(image.size) > MAX_SIDE:
        raise UnreadableImage(f"a side of the image is longer than the limit of {MAX_SIDE:,} pixels; cut or shrink it")
    # Decoders take the zeros of an unfinished download for pixels. Pillow has stopped reading at the first scan.
    if image.format in ("JPEG", "MPO") and content.rfind(_JPEG_END) < file.tell():
        raise UnreadableImage("damaged JPEG image: it is truncated")
    return image


def pixels_in(content: bytes) -> int:
    """The room that reading an image takes, in pixels of a PNG, which need 7 bytes each."""
    image = open_header(content)
    is_progressive_jpeg = image.format in ("JPEG", "MPO") and "progressive" in image.info
    return int(_unpacked_pixels(image) * (2 if is_progressive_jpeg else _MORE_ROOM.get(str(image.format), 1)))


def _unpacked_pixels(image: Image.Image) -> int:
    """A TIFF's tile is unpacked whole, and may be far larger than its image."""
    tags = getattr(image, "tag_v2", {})
    width, height = tags.get(_TILE_WIDTH), tags.get(_TILE_HEIGHT)
    tile = width * height if isinstance(width, int) and isinstance(height, int) else 0
    return max(image.width * image.height, tile)


def read_image(content: bytes) -> Pixels:
    """Upright 8-bit RGB. Transparent parts become white, and an animation gives its first frame."""
    return read_oriented(content)[0]


def read_oriented(content: bytes) -> tuple[Pixels, int]:
    """The same, with the EXIF orientation that was applied."""
    image = open_header(content)
    try:
        with _own_pillow_settings:
            orientation = exif_orientation(image) if image.format == "TIFF" else None
            image.load()  # this turns a TIFF, and drops its tag
            left_to_do = exif_orientation(image)
            pixels = _rgb_pixels(image)
        image.close()  # before turning makes another copy
        return turn_upright(pixels, left_to_do), orientation or left_to_do
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:
        raise UnreadableImage(f"damaged {image.format} image: {error}") from error


def upright_pixels(image: Image.Image) -> Pixels:
    """What `read_image` gives for a file, of a Pillow image that a caller holds. The image stays open."""
    if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise UnreadableImage(f"it must have 1 to {MAX_PIXELS:,} pixels, and no side longer than {MAX_SIDE:,}")
    try:
        image.load()  # this turns a TIFF, and drops its tag
        return turn_upright(_rgb_pixels(image), exif_orientation(image))
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types
        raise UnreadableImage(f"the Pillow image is closed or damaged ({error!r})") from error


def upright_header(content: bytes) -> tuple[int, int, int]:
    """The height, width and orientation of `read_oriented`, mostly without decoding."""
    image = open_header(content)
    with _own_pillow_settings:  # a PNG is decoded to find its EXIF
        orientation = exif_orientation(image)
    is_turned = orientation >= 5 and image.format != "TIFF"  # Pillow gives a TIFF's upright size
    return *(image.size if is_turned else (image.height, image.width)), orientation


def exif_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
    except Exception:  # viewers show a photo with broken EXIF as it is stored
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels if orientation == 1 else pixels.copy()


def _rgb_pixels(image: Image.Image) -> Pixels:
    """Strip by strip, since a conversion makes up to five copies of what it is given."""
    rows = _STRIP_PIXELS // image.width
    if image.height <= rows:
        return np.array(_to_rgb(image, image.format))
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows] = np.asarray(_to_rgb(strip, image.format))
    return pixels


def _to_rgb(image: Image.Image, file_format: str | None) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        return _deep_grey_to_8_bits(image, file_format).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_grey_to_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    levels = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535
    if not (levels.min() >= 0 and levels.max() <= white):
        raise UnreadableImage(f"its pixel values lie outside 0 to {white}; save it with 8 or 16 bits a channel")
    if image.mode == "I" and file_format == "TIFF":
        raise UnreadableImage("it has signed or 32-bit pixels, whose white is unknown; save it with 8 or 16 bits")
    grey = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
