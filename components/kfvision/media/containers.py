"""What kinds of video file there are: how each is told from other files, and what it says of its length and times.

A `name` is that of one of FFmpeg's demuxers.
"""

import re
from functools import cache
from typing import Any

from kfvision.media.images import starts_like_image

KEPT_FRAMES = "kept-frames.zip"  # a zip of frames that a server has kept. Any other zip is an archive of data
VIDEO_SUFFIXES = (
    "mp4|m4v|f4v|mov|qt|3gp|3g2|avi|divx|mkv|webm|mpe?g|m[12]v|vob|m2ts?|wmv|asf|flv|ogv|mxf|dv|y4m|h26[1345]|hevc"
    "|mjpe?g|obu|ivf|rmvb|wtv|" + re.escape(KEPT_FRAMES)
)
# Source code, sound and pictures have these too, so the name alone does not make a file a video.
SHARED_SUFFIXES = "m?ts|mod|ogg|nut|rm|gif"

WITHOUT_HEADER = ("mpeg", "mpegts", "h264", "hevc")
WITH_JUMPING_CLOCK = ("mpeg", "mpegts", "flv", "live_flv", "dhav")
WITH_ROUGH_TIMES = ("mpeg", "mpegvideo", "mxf")  # FFmpeg may give a frame the time of its neighbour

_NAME_OTHER_FILES = "concat dash hls imf sdp vobsub webm_dash_manifest avisynth vapoursynth"
_DRAW_TEXT = "tty bin xbin adf idf"
_READ_ONE_PICTURE = "image2pipe ico fits alias_pix brender_pix frm iff msp txd"  # and those named *_pipe

_STILL_BRANDS = (b"avif", b"heic", b"heix", b"mif1")
_MATROSKA = b"\x1aE\xdf\xa3"
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SIGNATURES = (
    _MATROSKA,
    _ASF,
    b"\0\0\1\xba",  # an MPEG program stream
    b"\0\0\1\xb3",  # raw MPEG-1 or MPEG-2
    b"\0\0\1\xb0",  # raw MPEG-4
    b"\x06\x0e\x2b\x34\x02\x05\x01\x01",  # MXF
    b"\x1f\x07\0\x3f",  # DV, in NTSC and in PAL
    b"\x1f\x07\0\xbf",
    b"FLV\1",
    b"YUV4MPEG2 ",
    b"DKIF\0",
    b"nut/multimedia",
    b".RMF\0",
    b"DHAV",
)
# A start code, and then a delimiter, a message or the parameters of H.264 or of HEVC.
_RAW_H26X = re.compile(
    rb"\x00?\x00\x00\x01(\x09.\x00\x00|\x06[\x00-\x06]|[\x27\x47\x67][\x42\x4d\x58\x64\x6e\x7a\xf4]|[\x40\x46]\x01)",
    re.S,
)
# Five packets in a row. Each starts with a G.
_TRANSPORT_STREAM = re.compile(rb".{0,203}?((G.{187}){4}|(G.{191}){4}|(G.{203}){4})G", re.S)
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x1a]")


@cache
def readable() -> str:
    """For FFmpeg's `format_whitelist`: all that it can read but playlists, devices, text and still images."""
    import av

    refused = f"{_NAME_OTHER_FILES} {_DRAW_TEXT} {_READ_ONE_PICTURE}".split()
    formats = {name: av.ContainerFormat(name) for name in sorted(av.formats_available) if name not in refused}
    names = [name for name, one in formats.items() if one.is_input and not one.no_file]
    # Raw Motion JPEG is JPEGs end to end, and is mostly taken for one.
    return ",".join(name for name in names if name == "jpeg_pipe" or not name.endswith("_pipe"))


def starts_like_video(head: bytes) -> bool:
    is_mov = head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide") and head[8:12] not in (*_STILL_BRANDS, b"M4A ")
    is_ogv = head.startswith(b"OggS") and (b"\x80theora" in head or b"OVP80" in head)
    is_stream = _RAW_H26X.match(head) or (_TRANSPORT_STREAM.match(head) and _CONTROL_CHARACTER.search(head))
    return bool(is_mov or is_ogv or is_stream or head[8:12] in (b"AVI ", b"CDXA") or head.startswith(_SIGNATURES))


def fewest_frames(name: str, content: bytes) -> int:
    """With fewer, the file is a still image. A phone's JPEG holds further pictures, such as a depth map."""
    if name in ("jpeg_pipe", "mjpeg"):
        return 5
    return 2 if starts_like_image(content[:16]) or content[8:12] in _STILL_BRANDS else 1


def is_cut_short(name: str, content: bytes) -> bool:
    """FFmpeg takes the end of a half-copied file for the video's."""
    if name == "mpegts":  # packets of 188 bytes, which some recorders give 4 more before, or 16 after
        return not any(content[-last::-size][:3] == b"GGG" for size, last in ((188, 188), (192, 188), (204, 204)))
    if name == "dv":
        return len(content) % 120_000 != 0 and len(content) % 144_000 != 0
    if name == "gif":
        return b"\0;" not in content.rstrip()[-64:]
    if name == "ogg":
        return _last_ogg_page_is_cut(content)
    if name == "yuv4mpegpipe":
        first = content.find(b"\nFRAME") + 1
        second = content.find(b"FRAME\n", first + 1)
        return second > 0 and (len(content) - first) % (second - first) != 0
    return _stated_bytes(content[: 2**16]) > len(content)


def _last_ogg_page_is_cut(content: bytes) -> bool:
    page = content[content.rfind(b"OggS\0") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _stated_bytes(head: bytes) -> int:
    """Of an AVI, ASF or Matroska file. A recorder may state no size."""
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:8], "little") % (2**32 - 1)
    if head.startswith(_ASF):
        properties = head.partition(_ASF_PROPERTIES)[2]
        is_broadcast = int.from_bytes(properties[72:73]) & 1
        return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")
    size = head[:128].partition(b"\x18\x53\x80\x67")[2] if head.startswith(_MATROSKA) else b""
    length = 9 - size[0].bit_length() if size else 0
    unknown = (1 << 7 * length) - 1
    return (int.from_bytes(size[:length]) & unknown) % (unknown or 1)


def stated_seconds(container: Any, stream: Any) -> float:
    """Of the video track alone, since the sound may be longer. 0 if the file has none that can be believed.

    For most kinds, FFmpeg only estimates it, from the bit rate or from the last timestamp.
    """
    name = container.format.name.partition(",")[0]
    if name in ("mov", "mxf"):
        return float((stream.duration or 0) * stream.time_base)
    if name != "matroska":
        return 0
    whole = (container.duration or 0) / 1e6
    own = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    if own:
        whole = min(whole, 3600 * int(own[1]) + 60 * int(own[2]) + float(own[3]))
    return whole - float((stream.start_time or 0) * stream.time_base) if own or len(container.streams) == 1 else 0


def stated_times(container: Any, stream: Any, frame: Any) -> tuple[float | None, float]:
    """When a frame is shown and for how long, in seconds: None and 0 where the file does not say."""
    from av.format import Flags

    duration = float((frame.duration or 0) * stream.time_base)
    if container.format.flags & Flags.no_timestamps.value:  # a raw stream, whose times FFmpeg makes up
        return None, duration if container.format.name in WITH_ROUGH_TIMES else 0
    # These have no times of display: FFmpeg guesses them in the order of decoding.
    stamp = frame.dts if container.format.name in ("avi", "asf") else frame.pts
    return None if stamp is None else float(stamp * stream.time_base), duration
