import gc
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers import DALI, SHARED_DATA, encoded, needs_dali, texture
from kfvision.data.prepared.decoding import ImageDecoder
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.media.images import UnreadableImage, read_image


def shrink(decoder, files, short_side=4096):
    with ThreadPoolExecutor(2) as threads:
        return ImageDecoder(StoredForm(short_side, 8 * short_side, "bilinear", "raw", decoder), threads, 2).shrink(
            files
        )


def difference(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, int) - np.asarray(theirs, int))


@pytest.mark.parametrize("decoder", ["pillow", "draft", DALI])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_each_exif_orientation_is_applied_once(decoder, format):
    files = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files.append(encoded(texture(1, 40, 20), format, exif=exif))
    for content, shrunk in zip(files, shrink(decoder, files), strict=True):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert difference(read_image(content), upright).max() == 0
        assert difference(shrunk.pixels, upright).max() <= 1
        assert shrunk.source_size == (upright.height, upright.width)


@pytest.mark.parametrize("decoder", ["pillow", "draft", DALI])
@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("L", (16, 16), 90), "JPEG"), (90, 90, 90)),
        (encoded(Image.new("I;16", (16, 16), 32896)), (128, 128, 128)),
        (encoded(Image.new("F", (16, 16), 0.2), "TIFF"), (51, 51, 51)),
        (encoded(Image.new("1", (16, 16), 1)), (255, 255, 255)),
        (encoded(Image.new("RGBA", (16, 16), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGB", (16, 16)), transparency=(0, 0, 0)), (255, 255, 255)),
        (encoded(Image.new("RGB", (16, 16), (0, 0, 255)), "GIF"), (0, 0, 255)),
        (encoded(Image.new("RGB", (16, 16), (9, 99, 199)), "BMP"), (9, 99, 199)),
    ],
    ids=["cmyk", "grey", "16-bit", "float", "1-bit", "alpha", "colour key", "gif", "bmp"],
)
def test_colours_come_out_right(decoder, content, colour):
    for pixels in (read_image(content), shrink(decoder, [content])[0].pixels):
        assert difference(pixels, np.broadcast_to(colour, (16, 16, 3))).max() <= 2


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("size", [(301, 203), (643, 481), (1001, 1503)])
def test_a_draft_is_the_same_picture_in_the_same_place(size, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = texture(2, 90, 90).resize(size)  # no detail finer than a stored pixel, which the two blur differently
    content = encoded(picture, "JPEG", quality=95, exif=exif)
    (draft,), (full,) = shrink("draft", [content], 90), shrink("pillow", [content], 90)
    assert draft[1:] == full[1:]
    apart = difference(draft.pixels, full.pixels).mean()
    assert 0 < apart < 2 and 3 * apart < difference(draft.pixels[:, 1:], full.pixels[:, :-1]).mean()


def test_a_16_bit_ramp_is_scaled_and_not_clipped():
    ramp = Image.fromarray(np.arange(65536, dtype=np.uint16).reshape(256, 256))
    assert len(np.unique(read_image(encoded(ramp)))) == 256


def png_claiming(width, height):
    content = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def tiff_with_tiles_of(width, height):
    """An image of 16 by 16 grey pixels."""
    tile = zlib.compress(bytes(256))
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: width, 323: height, 324: 8, 325: len(tile)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(tile)) + tile + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("decoder", ["pillow", "draft", DALI])
def test_bad_files_are_refused_one_by_one_and_quietly(decoder, capfd):
    good, png = encoded(texture(0), "JPEG"), encoded(texture(0))
    bad = [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (good[: len(good) // 2], "truncated"),
        (good[: len(good) // 2] + bytes(len(good) // 2), "truncated"),
        (png[: len(png) // 2], "truncated"),
        (png_claiming(12_000, 12_000), "120,000,000 pixels"),
        (png_claiming(60_000, 60_000), "120,000,000 pixels"),
        (png_claiming(100_000_000, 1), "limit of 65,500 pixels"),
        (png_claiming(1, 100_000_000), "limit of 65,500 pixels"),
        (encoded(Image.new("L", (65_501, 2)), "TIFF"), "limit of 65,500 pixels"),
        (encoded(Image.new("RGB", (2, 65_501)), "BMP"), "limit of 65,500 pixels"),
        (tiff_with_tiles_of(32_768, 16_384), "120,000,000 pixels"),
    ]
    results = shrink(decoder, [file for content, _ in bad for file in (content, good)])
    for (_, reason), refused, kept in zip(bad, results[::2], results[1::2], strict=True):
        assert isinstance(refused, UnreadableImage) and reason in str(refused)
        assert difference(kept.pixels, Image.open(io.BytesIO(good))).max() <= 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("decoder", ["pillow", "draft", DALI])
def test_the_thinnest_images_within_the_limits_are_read(decoder):
    shapes = [(65_500, 1), (1, 65_500), (65_500, 9), (9, 65_500)]
    files = [encoded(Image.new("RGB", shape, (40, 120, 200)), format) for format in ("PNG", "JPEG") for shape in shapes]
    for shape, shrunk in zip(shapes * 2, shrink(decoder, files, 32), strict=True):
        assert shrunk.source_size == shape[::-1] and sorted(shrunk.pixels.shape[:2]) == [1, 256]
        assert abs(shrunk.pixels.astype(int) - (40, 120, 200)).max() <= 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16", "1"])
def test_a_large_image_is_converted_as_its_parts_are(mode):
    part = texture(3, 1000, 300).convert("L" if mode == "I;16" else mode).convert(mode)
    if mode == "RGBA":
        part.putalpha(texture(4, 1000, 300).convert("L"))
    whole = part.resize((1000, 1200), Image.Resampling.NEAREST)
    options = {"compress_level": 0} | ({"transparency": part.getpixel((0, 0))} if mode in ("P", "I;16") else {})
    assert np.array_equal(read_image(encoded(whole, **options)), read_image(encoded(part, **options)).repeat(4, 0))


def test_a_refusal_does_not_keep_what_was_decoded():
    content = encoded(texture(0, 171, 133))
    (refusal,) = shrink("pillow", [content[:-500]])
    gc.collect()
    kept = [one for one in gc.get_objects() if issubclass(type(one), Image.Image) and one.size == (171, 133)]
    assert "truncated" in str(refusal) and not kept


def test_a_lack_of_memory_is_not_put_down_to_the_file(monkeypatch):
    content = encoded(texture(0), "JPEG")
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: bytes(2**62))
    with pytest.raises(MemoryError):
        read_image(content)


@needs_dali
def test_dali_really_does_the_plain_files_and_shrinks_like_pillow(monkeypatch):
    monkeypatch.setattr(ImageDecoder, "_shrink_with_pillow", None)
    files = [encoded(texture(0, 300, 200), "JPEG"), encoded(texture(1, 100, 400))]
    for content, shrunk, size in zip(files, shrink("dali", files, 50), [(75, 50), (50, 200)], strict=True):
        gap = difference(shrunk.pixels, Image.open(io.BytesIO(content)).resize(size, Image.Resampling.BILINEAR))
        assert gap[1:-1, 1:-1].max() <= 2


@pytest.mark.shared_data
@needs_dali
def test_prepare_and_prediction_see_the_same_pixels_in_real_odd_files():
    paths = [path for path in sorted((SHARED_DATA / "odd-images").glob("*/*")) if path.name != "LICENSE"]
    files = [path.read_bytes() for path in paths]
    assert len(files) == 27
    for path, content, shrunk in zip(paths, files, shrink("dali", files), strict=True):
        assert difference(shrunk.pixels, read_image(content)).max() <= 1, path


def odd(name):
    return read_image((SHARED_DATA / "odd-images" / name).read_bytes())


@pytest.mark.shared_data
def test_real_odd_files_look_like_their_plain_counterparts():
    upright = odd("exif-orientation/Landscape_1.jpg")
    for number in range(2, 9):  # each has its own number drawn on it
        assert difference(odd(f"exif-orientation/Landscape_{number}.jpg"), upright).mean() < 4
    assert difference(odd("pillow/pil_sample_cmyk.jpg"), odd("pillow/pil_sample_rgb.jpg")).mean() < 25
    assert difference(odd("pillow/pil123p.png"), odd("pillow/pil123rgba.png")).mean() < 4
    assert set(np.unique(odd("pillow/i_trns.png"))) == {0, 1, 255}  # 0 to 254 of 65,535, and 255 as its colour key
    assert (
        difference(
            odd("pillow/iss634.webp"), Image.open(SHARED_DATA / "odd-images/pillow/iss634.webp").convert("RGB")
        ).mean()
        < 1
    )
    grey = np.asarray(Image.fromarray(odd("pillow/hopper_orientation_6.webp")).convert("L"))
    assert difference(grey, odd("pillow/hopper_gray.jpg")[..., 0]).mean() < 8


@pytest.mark.shared_data
def test_real_odd_files_have_the_colours_that_torchvisions_decoders_give():
    import torch
    from torchvision.io import decode_image

    paths = [path for path in sorted((SHARED_DATA / "odd-images").glob("*/*")) if path.name != "LICENSE"]
    for path in paths:
        # It neither animates nor turns WebP, and drops the colour key of a grey PNG.
        if path.name in ("iss634.webp", "hopper_orientation_6.webp", "i_trns.png"):
            continue
        is_narrow_grey = path.name[4:8] in ("0g01", "0g02", "0g04")  # it does not scale these to 8 bits
        mode = "RGB" if path.suffix == ".jpg" else "GRAY" if is_narrow_grey else "RGBA"
        image = decode_image(str(path), mode, apply_exif_orientation=True)
        levels = image.permute(1, 2, 0).to(torch.float64).numpy() / torch.iinfo(image.dtype).max
        levels /= levels.max() if is_narrow_grey else 1
        alpha = levels[..., 3:] if mode == "RGBA" else 1
        on_white = np.rint(255 * (levels[..., :3] * alpha + 1 - alpha))
        assert np.abs(read_image(path.read_bytes()) - on_white).mean() < 1, path
