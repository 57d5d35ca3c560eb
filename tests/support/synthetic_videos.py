"""Generated videos."""

import io
import math
from fractions import Fraction
from random import Random

import av
import numpy as np

from helpers import texture, write_files

DIRECTIONS = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}
KINDS = {  # by suffix: the container and the codec
    "mpg": ("mpeg", "mpeg1video"),
    "vob": ("vob", "mpeg2video"),
    "ts": ("mpegts", "libx264"),
    "m2ts": ("mpegts", "mpeg2video"),
    "flv": ("flv", "flv"),
    "wmv": ("asf", "wmv2"),
    "asf": ("asf", "libx264"),
    "ogv": ("ogg", "libvpx"),
    "3gp": ("3gp", "mpeg4"),
    "mxf": ("mxf", "mpeg2video"),
    "dv": ("dv", "dvvideo"),
    "y4m": ("yuv4mpegpipe", "rawvideo"),
    "h264": ("h264", "libx264"),
    "hevc": ("hevc", "libx265"),
    "m4v": ("m4v", "mpeg4"),
    "m2v": ("mpeg2video", "mpeg2video"),
    "mjpeg": ("mjpeg", "mjpeg"),
    "ivf": ("ivf", "libvpx"),
    "nut": ("nut", "ffv1"),
    "rm": ("rm", "rv20"),
    "swf": ("swf", "flv"),
    "gif": ("gif", "gif"),
    "apng": ("apng", "apng"),
}


def movie(
    frames, container="mp4", codec="libx264", rate=30, stamps=None, pixel_format="yuv420p", set_up=None, **options
):
    """`stamps` count in frames of the rate."""
    with av.open(file := io.BytesIO(), "w", container, options=options) as output:
        stream = output.add_stream(codec, rate, {"crf": "18", "threads": "1"} if codec == "libx264" else {})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixel_format
        if set_up:
            set_up(stream)
        for pixels, stamp in zip(frames, stamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def movie_of_kind(kind, count, grain=0):
    """Numbered frames, 25 in a second."""
    container, codec = KINDS[kind]
    pixel_format = {"gif": "rgb8", "apng": "rgb24", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
    settings = {"mpeg2video": {"bf": "2"}, "libx265": {"x265-params": "log-level=none:pools=none"}}.get(codec, {})
    return movie(
        grainy(numbered(count, *((576, 720) if kind == "dv" else ())), grain),
        container,
        codec,
        rate=25,
        pixel_format=pixel_format,
        set_up=lambda stream: stream.codec_context.options.update(settings),
        **({"mpegts_m2ts_mode": "1"} if kind == "m2ts" else {}),
    )


def grainy(frames, most):
    """Three in seven get noise, so that their packets differ in size as a camera's do."""
    random = np.random.default_rng(0)
    return [
        (frame + random.integers(-most, most + 1, frame.shape) * (at % 7 < 3)).clip(0, 255).astype(np.uint8)
        for at, frame in enumerate(frames)
    ]


def numbered(count, height=32, width=64):
    """Each shows its number in binary, as eight stripes."""
    stripes = np.arange(width) * 8 // width
    return [
        np.tile((number >> stripes & 1)[:, None] * np.uint8(255), (height, 1, 3)).astype(np.uint8)
        for number in range(count)
    ]


def number_of(pixels):
    levels = np.asarray(pixels, float).mean((0, 2))
    return sum(int(levels[(2 * bit + 1) * len(levels) // 16] > 127) << bit for bit in range(8))


def moving(seed, direction, count=48, side=96):
    """Discs drift over a still texture and come back in at the far side, so no single frame tells their direction."""
    random = Random(f"{seed}{direction}")
    ground, speed = np.array(texture(random.getrandbits(30), side, side)) // 2, random.uniform(0.5, 1.2) * side / 96
    discs = [
        (random.uniform(0, side), random.uniform(0, side), [random.randint(140, 255) for _ in "rgb"]) for _ in range(3)
    ]
    (down, across), (step_x, step_y), frames = np.mgrid[:side, :side], DIRECTIONS[direction], []
    for number in range(count):
        frames.append(pixels := ground.copy())
        for x, y, colour in discs:
            apart = (across - x - step_x * speed * number, down - y - step_y * speed * number)
            pixels[np.hypot(*((one + side / 2) % side - side / 2 for one in apart)) < math.ceil(side / 10)] = colour
    return frames


def write_motions(folder, per_class, **shape):
    clips = ((name, seed) for name in DIRECTIONS for seed in range(per_class))
    return write_files(folder, {f"{name}/{seed}.mp4": movie(moving(seed, name, **shape)) for name, seed in clips})
