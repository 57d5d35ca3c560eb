"""Video files as cameras and tools really write them. Each frame shows its own number."""

import io
import select
import socket
import tracemalloc
import zipfile
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from helpers import SHARED_DATA, encoded, texture
from kfvision.inference import predictor
from kfvision.media import VIDEOS, containers, videos
from kfvision.media.images import SNIFF_BYTES, UnreadableImage
from kfvision.media.videos import Timeline, in_frame_order, read_frames
from kfvision.tasks import load_task
from synthetic_videos import KINDS, grainy, movie, movie_of_kind, number_of, numbered


def frames_of(content, rate=30, step=1):
    return list(read_frames(content, Timeline(rate, step), lambda *size: size))


def numbers(content, rate=30, step=1):
    return [number_of(frame.pixels) for frame in frames_of(content, rate, step)]


def sound_only():
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream, frame = (
            output.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 4000), np.float32), "fltp", "mono"),
        )
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx264"),
        ("matroska", "libx264"),
        ("webm", "libvpx-vp9"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
    ],
)
def test_every_container_gives_every_frame_in_order(container, codec):
    content = movie(numbered(40), container, codec)
    assert numbers(content) == list(range(40)) and numbers(content, step=4) == list(range(0, 40, 4))
    assert VIDEOS.starts_like(content[:16])


@pytest.mark.parametrize("kind", KINDS)
def test_every_other_kind_is_read_and_is_told_by_its_name_or_its_start(kind):
    count = 5 if kind == "dv" else 20
    content = movie_of_kind(kind, count)
    assert numbers(content, rate=25) == list(range(count))
    assert VIDEOS.has_suffix(f"a.{kind}") or kind in ("apng", "swf")
    assert VIDEOS.starts_like(content[:SNIFF_BYTES]) or kind in ("gif", "apng", "swf", "mjpeg")


@pytest.mark.parametrize("kind", ["mpg", "vob", "ts", "m2ts", "flv", "wmv", "ogv", "mxf", "dv", "y4m", "h264", "gif"])
def test_half_of_a_file_is_damaged(kind):
    content = movie_of_kind(kind, 3 if kind == "dv" else 20, grain=60)
    with pytest.raises(UnreadableImage, match="damaged video"):
        numbers(content[: len(content) // 2 + 1])


@pytest.mark.parametrize(("container", "codec"), [("h264", "libx264"), ("mpeg", "libx264"), ("mpeg1video",) * 2])
def test_frames_without_times_come_at_the_rate_that_their_codec_states(container, codec):
    assert numbers(movie(numbered(40), container, codec, rate=60)) == list(range(0, 40, 2))


def test_a_program_streams_time_that_lands_on_the_wrong_frame_repeats_none():
    assert numbers(movie(grainy(numbered(60), 60), "mpeg", "libx264")) == list(range(60))


@pytest.mark.parametrize(
    ("container", "codec"), [("mpegts", "libx264"), ("flv", "flv"), ("asf", "wmv2"), ("gif", "gif")]
)
def test_a_pause_is_kept(container, codec):
    pixel_format = "rgb8" if codec == "gif" else "yuv420p"
    content = movie(numbered(6), container, codec, stamps=[0, 1, 4, 5, 6, 7], pixel_format=pixel_format)
    assert numbers(content) == [0, 1, 1, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("stamps", [[0, 1, 2, 90_000, 90_001, 90_002], range(2**33 // 3000 - 3, 2**33 // 3000 + 3)])
def test_a_broadcasts_clock_may_jump_or_wrap(stamps):
    assert numbers(movie(numbered(6), "mpegts", stamps=stamps)) == list(range(6))


@pytest.mark.parametrize("kind", ["ts", "vob", "h264"])
def test_recordings_that_were_joined_or_begun_midway(kind):
    content = movie_of_kind(kind, 20, grain=60)
    assert numbers(content + content, rate=25) == [*range(20), *range(20)]
    later = numbers(content[len(content) // 4 // 188 * 188 :] + content, rate=25)
    assert later == [*range(40 - len(later), 20), *range(20)] and len(later) < 40


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "AVIF", "MPO"])
def test_a_still_image_is_no_video(kind):
    more = {"save_all": True, "append_images": [texture(1), texture(2)]} if kind == "MPO" else {}
    texture(0).save(file := io.BytesIO(), kind, **more)
    with pytest.raises(UnreadableImage, match="still image"):
        frames_of(file.getvalue())


@pytest.mark.parametrize(
    ("rate", "expected"),
    [(60, list(range(0, 60, 2))), (15, [n // 2 for n in range(120)]), (Fraction(30000, 1001), list(range(60)))],
)
def test_other_rates_are_read_by_time(rate, expected):
    assert numbers(movie(numbered(60), rate=rate)) == expected


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_rate_that_halves_midway(container):
    content = movie(numbered(68), container, stamps=[*range(45), *range(45, 90, 2)])
    assert numbers(content) == [*range(45), *(45 + n // 2 for n in range(45))]


def test_an_avi_with_a_missing_frame_holds_the_one_before():
    assert numbers(movie(numbered(6), "avi", "mpeg4", stamps=[0, 2, 3, 4, 5, 6])) == [0, 0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("stated", [3, 500])
def test_the_headers_frame_count_is_not_believed(stated):
    content = bytearray(movie(numbered(20), "avi", "mpeg4"))
    for at in (content.index(b"avih") + 24, content.index(b"strh") + 40):
        content[at : at + 4] = stated.to_bytes(4, "little")
    assert av.open(io.BytesIO(content)).streams.video[0].frames == stated
    assert numbers(bytes(content)) == list(range(20))


def test_a_pause_before_the_last_frame_counts_once():
    assert numbers(movie(numbered(3), stamps=[0, 1, 50])) == [0, *[1] * 49, 2]


@pytest.mark.parametrize(("container", "codec"), [("avi", "mpeg4"), ("webm", "libvpx-vp9"), ("matroska", "libx264")])
def test_a_cut_between_key_frames_starts_at_the_next(container, codec):
    whole = av.open(
        io.BytesIO(
            movie(
                numbered(30),
                container,
                codec,
                set_up=lambda one: one.codec_context.options.update(
                    g="12", bf="0", sc_threshold="1000000000" if codec == "mpeg4" else "0"
                ),
            )
        )
    )
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream_from_template(whole.streams.video[0])
        for packet in [packet for packet in whole.demux() if packet.size][3:]:
            packet.stream = stream
            output.mux(packet)
    assert numbers(file.getvalue()) == list(range(12, 30))


@pytest.mark.parametrize("names", [("1.jpg", "1.png"), ("cam1_1.png", "cam2_1.png"), ("a/1.png", "b/1.png")])
def test_two_series_are_not_one_video(names):
    with pytest.raises(UnreadableImage, match="not one series"):
        in_frame_order(names)


def test_frames_that_are_named_by_their_time():
    for names in (["0.0.png", "0.25.png", "0.5.png", "10.0.png"], ["cam1_12-00-59.png", "cam1_12-01-00.png"]):
        assert in_frame_order(reversed(names)) == names


def test_a_recording_that_states_no_size():
    assert numbers(movie(numbered(9), "webm", "libvpx-vp9", live="1")) == list(range(9))


def test_a_late_start_and_a_single_frame():
    assert numbers(movie(numbered(5), "matroska", stamps=range(108_000, 108_005))) == [0, 1, 2, 3, 4]
    assert numbers(movie(numbered(1)), step=4) == [0]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_rotation_is_applied(degrees, mirrored):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    frame = frames_of(movie([pixels] * 2, set_up=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)))[
        0
    ]
    expected = np.rot90(pixels, degrees // 90)[:, :: -1 if mirrored else 1]  # FFmpeg's angle is counter-clockwise
    assert frame.source_size == expected.shape[:2] and abs(frame.pixels - expected.astype(float)).mean() < 2


def test_odd_sizes_and_wide_pixels():
    odd = frames_of(movie(numbered(3, 33, 65), "webm", "libvpx-vp9"))
    assert [(frame.pixels.shape, number_of(frame.pixels)) for frame in odd] == [((33, 65, 3), n) for n in range(3)]
    wide = movie(numbered(3), set_up=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2)))
    assert frames_of(wide)[0].pixels.shape == (32, 128, 3)


@pytest.mark.parametrize(
    ("space", "red_share", "blue_share"), [(1, 0.2126, 0.0722), (5, 0.299, 0.114)], ids=["709", "601"]
)
@pytest.mark.parametrize("is_full", [False, True])
def test_colours_follow_the_files_matrix_and_range(space, red_share, blue_share, is_full):
    red, green, blue = colour = 200, 60, 30
    luma = red_share * red + (1 - red_share - blue_share) * green + blue_share * blue
    chroma = np.array([(blue - luma) / (1 - blue_share), (red - luma) / (1 - red_share)]) / 2
    levels = [luma, *(128 + chroma)] if is_full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("libx264", 30, {"qp": "0"}, width=32, height=32, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(
            np.tile(np.rint(levels).astype(np.uint8)[:, None, None], (1, 32, 32)), "yuv444p"
        )
        for target in (stream.codec_context, frame):
            target.colorspace, target.color_range = space, 1 + is_full
        output.mux([*stream.encode(frame), *stream.encode()])
    assert frames_of(file.getvalue())[0].pixels.mean((0, 1)) == pytest.approx(colour, abs=2.5)


def cut_short(tmp_path):
    """Its index is at the front, and is whole."""
    with av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream("libx264", 30, width=160, height=120)
        for seed in range(20):
            output.mux(stream.encode(av.VideoFrame.from_image(texture(seed))))
        output.mux(stream.encode())
    return (content := (tmp_path / "a.mp4").read_bytes())[: len(content) // 2]


def zeroed(container, codec, start, end):
    content = bytearray(
        movie([np.array(texture(seed // 20)) + np.uint8(seed % 2) for seed in range(60)], container, codec)
    )
    place = slice(int(start * len(content)), int(end * len(content)))
    content[place] = bytes(len(content[place]))
    return bytes(content)


def half_of(container, codec):
    content = movie([np.array(texture(seed)) for seed in range(20)], container, codec)
    return content[: len(content) // 2]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda _: b"", "empty"),
        (lambda _: b"<html>Not found</html>", "not a video"),
        (lambda _: b"\x1b[1;31m Text with colours, which FFmpeg can draw \x1b[0m\n" * 99, "not a video"),
        (lambda _: encoded(texture(0), "WEBP"), "WebP image"),
        (lambda _: encoded(texture(0), "PPM"), "not a video"),
        (lambda _: half_of("mp4", "libx264"), "index is missing"),
        (cut_short, "damaged"),
        (lambda _: half_of("avi", "mpeg4"), "damaged"),
        (lambda _: half_of("matroska", "libx264"), "damaged"),
        (lambda _: zeroed("matroska", "libx264", 0.5, 1), "damaged"),
        (lambda _: zeroed("mp4", "libx264", 0.1, 0.15), "damaged"),
        (lambda _: sound_only(), "holds no video"),
        (lambda _: movie(numbered(2), "matroska", stamps=[0, 30 * 3600]), "30 minutes"),
        (lambda _: b"PK\x03\x04 and no more", "not a whole zip"),
    ],
)
def test_what_cannot_be_read_says_why(make, reason, tmp_path):
    with pytest.raises(UnreadableImage, match=reason):
        frames_of(make(tmp_path))


def growing_to(size):
    """Its header and its first frames have 64 by 32 pixels."""
    with av.open(file := io.BytesIO(), "w", "avi") as output:
        stream = output.add_stream("mjpeg", 30, width=64, height=32, pix_fmt="yuvj420p")
        for number, own in enumerate([(64, 32)] * 3 + [size]):
            packet = av.Packet(encoded(Image.new("L", own), "JPEG"))
            packet.stream, packet.pts, packet.dts, packet.is_keyframe = stream, number, number, True
            packet.time_base = Fraction(1, 30)
            output.mux(packet)
    return file.getvalue()


def test_frames_may_grow_but_not_far_past_the_memory_that_the_header_asked_for():
    assert len(frames_of(growing_to((1920, 1080)))) == 4
    with pytest.raises(UnreadableImage, match="damaged video"):
        frames_of(growing_to((5000, 4000)))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zipped_frame_is_not_unpacked_past_its_stated_size(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("1.png", bytes(8 * 2**20))
        archive.getinfo("1.png").file_size = 100
    tracemalloc.start()
    with pytest.raises(UnreadableImage):
        frames_of(file.getvalue())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize("is_allowed", [False, True], ids=["as_it_is", "had_ffmpeg_a_new_kind_of_playlist"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile a.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/a.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/a.ts\n#EXT-X-ENDLIST\n",
        "v=0\no=- 0 0 IN IP4 127.0.0.1\ns=a\nc=IN IP4 127.0.0.1\nt=0 0\nm=video {port} RTP/AVP 32\n",
        "{folder}/%d.png",
    ],
    ids=["concat", "playlist", "playlist_of_addresses", "sdp", "image_sequence"],
)
def test_a_list_opens_no_other_file_and_no_address(tmp_path, monkeypatch, text, is_allowed):
    (tmp_path / "a.ts").write_bytes(movie(numbered(3), "mpegts"))
    texture(0).save(tmp_path / "1.png")
    monkeypatch.chdir(tmp_path)
    assert not {"concat", "hls", "sdp", "image2", "rtsp", "lavfi", "tty"} & set(containers.readable().split(","))
    if is_allowed:
        monkeypatch.setattr(containers, "readable", lambda: "concat,hls,sdp,image2,mpegts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(UnreadableImage, match="not a video"):
            frames_of(text.format(folder=tmp_path, port=server.getsockname()[1]).encode())
        assert not select.select([server], [], [], 0)[0]


def test_decoding_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(videos, "MAX_DECODING_CPU_S", 0)
    with pytest.raises(UnreadableImage, match="takes longer"):
        frames_of(movie(numbered(30)))


def test_a_zip_of_frames_is_read_in_the_order_of_their_numbers():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for number, pixels in reversed(list(enumerate(numbered(12)))):
            archive.writestr(f"clip/f{number}.png", encoded(Image.fromarray(pixels)))
        for junk in ("__MACOSX/clip/._f1.png", "clip/Thumbs.db", "clip/cover.png"):
            archive.writestr(junk, b"junk")
    assert numbers(file.getvalue(), step=2) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("kept_bytes", [0, 2**27])
def test_prediction_gets_the_same_frames_whether_or_not_they_fit_in_memory(monkeypatch, kept_bytes):
    monkeypatch.setattr(predictor, "_KEPT_VIDEO_BYTES", kept_bytes)
    sample, frames = predictor._decode_video(movie(numbered(40)), load_task("glore-kinetics").stored_form())
    assert sample.frames == 10 and [number_of(frames({2, 9})[at]) for at in (2, 9)] == [8, 36]


@pytest.mark.shared_data
def test_real_clips_give_the_frames_that_they_hold():
    for path in sorted((SHARED_DATA / "video").rglob("*.mp4"))[::25]:
        expected = [frame.to_ndarray(format="rgb24") for frame in av.open(path).decode(video=0)]
        ours = np.array([frame.pixels for frame in frames_of(path.read_bytes())])
        assert len(ours) == len(expected) and abs(ours - np.array(expected, float)).mean() < 1
