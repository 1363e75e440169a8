"""Ordinary files decode to what a person sees, and others are refused with the cause."""

import io
import socket
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from headrace.media import BadMedia
from headrace.media.pictures import decode_picture
from headrace.media.video import sample_frames
from rig.pictures import film, noise, plain, saved

RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128)


def halves(mode="RGB", left=RED, right=BLUE):
    picture = Image.new(mode, (64, 32), right)
    picture.paste(Image.new(mode, (32, 32), left))
    return picture


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(halves().rotate(90, expand=True), "JPEG", exif=exif)


def see_through_palette():
    picture = halves().quantize(2)
    return saved(picture, transparency=picture.getpixel((60, 0)))


def png(width, height, depth, kind, *chunks):
    chunks = (b"IHDR" + struct.pack(">II5B", width, height, depth, kind, 0, 0, 0), *chunks)
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def claiming(width, height):
    """A PNG file's header alone."""
    return png(width, height, 8, 2, b"IDAT")


def keyed(depth, kind, left, right, clear):
    """One colour is transparent. Pillow writes none of these; the halves of a row and that colour are in hex."""
    rows = bytes.fromhex("00" + left + right) * 32
    return png(64, 32, depth, kind, b"tRNS" + bytes.fromhex(clear), b"IDAT" + zlib.compress(rows), b"IEND")


ORDINARY = {
    "transparent": (saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0))), RED, WHITE),
    "transparent grey": (saved(halves("LA", (128, 255), (0, 0))), GREY, WHITE),
    "palette": (saved(halves().quantize(2)), RED, BLUE),
    "transparent palette": (see_through_palette(), RED, WHITE),
    "16 bits": (saved(halves("I;16", 128 * 257, 65_535)), GREY, WHITE),
    "transparent 16-bit grey": (keyed(16, 0, "8000" * 32, "1234" * 32, "1234"), GREY, WHITE),
    "transparent 16-bit colour": (keyed(16, 2, "ffff00000000" * 32, "1234" * 96, "1234" * 3), RED, WHITE),
    "transparent 4-bit grey": (keyed(4, 0, "0" * 32, "3" * 32, "0003"), (0, 0, 0), WHITE),
    "1 bit": (saved(halves("1", 0, 1)), (0, 0, 0), WHITE),
    "EXIF rotation": (sideways(), RED, BLUE),
    "broken EXIF": (saved(halves(), "JPEG", exif=b"Exif\0\0nonsense"), RED, BLUE),
    "CMYK": (saved(halves().convert("CMYK"), "JPEG"), RED, BLUE),
    "WebP": (saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP"), RED, WHITE),
    "animated GIF": (saved(halves(), "GIF", save_all=True, append_images=[halves(left=GREY)]), RED, BLUE),
    "BMP": (saved(halves(), "BMP"), RED, BLUE),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_picture_is_seen_as_a_person_sees_it(name):
    data, left, right = ORDINARY[name]
    picture = decode_picture(data, 64 * 32)
    assert (picture.mode, picture.size) == ("RGB", (64, 32))
    assert np.allclose([picture.getpixel((8, 16)), picture.getpixel((56, 16))], [left, right], atol=6)


REFUSED = {
    "empty": (b"", "is not a PNG"),
    "a page": (b"<html>", "is not a PNG"),
    "PostScript": (saved(halves(), "EPS"), "is not a PNG"),
    "half a PNG": (noise(0)[:2000], "damaged"),
    "most of a JPEG": (saved(Image.open(io.BytesIO(noise(0))), "JPEG")[:-200], "damaged"),
    "large": (claiming(2000, 1000), "2000 by 1000 pixels, and the limit is 1,000,000"),
    "vast": (claiming(60_000, 60_000), "--max-image-pixels"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_picture_is_refused_with_the_cause(name):
    data, cause = REFUSED[name]
    with pytest.raises(BadMedia, match=cause):
        decode_picture(data, 1_000_000)


def greys(data, frames=4, seconds=60, pixels=64 * 48):
    return [decode_picture(file).getpixel((32, 24))[0] for file in sample_frames(data, frames, seconds, pixels)]


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("webm", "libvpx-vp9", {"live": "1"}),  # with no duration, as browsers record
        ("avi", "mpeg4", {}),
        ("avi", "libx264", {}),
    ],
)
def test_a_video_is_sampled_evenly(format, codec, options):
    data = film(range(0, 240, 3), 10, format, codec, **options)
    assert np.allclose(greys(data), [30, 90, 150, 210], atol=9 if format == "avi" else 2)
    assert len(greys(data, frames=100)) == 8


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_a_screen_recording_is_sampled_by_time_and_a_still_is_shown_once(format, codec):
    data = film([30, *[None] * 19, 90, *[None] * 39, *[210] * 20], 10, format, codec)
    assert greys(data) == pytest.approx([30, 90, 210], abs=2)


def test_the_shortest_videos_have_a_frame_each():
    assert np.allclose(greys(film([90])), [90], atol=2)
    assert np.allclose(greys(film([0, 100, 200], rate=1)), [0, 100, 200], atol=2)


def test_a_video_filmed_sideways_is_turned_upright():
    upright, turned = (struct.pack(">9i", a, b, 0, -b, a, 0, 0, 0, 1 << 30) for a, b in ((1 << 16, 0), (0, 1 << 16)))
    head, _, tail = film([90]).rpartition(upright)  # the track's matrix
    [file] = sample_frames(head + turned + tail, 1, 60, 64 * 48)
    assert decode_picture(file).size == (48, 64)


def test_a_bad_video_is_refused_with_the_cause():
    data = film(range(80))
    for bad, limits, cause in [
        (data, {"seconds": 5}, "lasts 8.0 seconds, and the limit is 5"),
        (data, {"pixels": 3000}, "64 by 48 pixels"),
        (film([0] * 200, rate=1000), {"seconds": 1}, "120 frames a second"),
        (data[: len(data) // 2], {}, "damaged"),
        (plain("red"), {}, "is not an MP4"),
    ]:
        with pytest.raises(BadMedia, match=cause):
            greys(bad, **limits)


@pytest.mark.parametrize(("format", "codec"), [("webm", "libvpx-vp9"), ("matroska", "libx264"), ("avi", "mpeg4")])
def test_a_video_that_is_cut_short_is_refused(format, codec):
    data = film(range(0, 240, 3), 10, format, codec)
    with pytest.raises(BadMedia, match="cut short, and lacks its last 500 bytes"):
        greys(data[:-500])


def test_a_file_that_names_another_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp4").write_bytes(film([90]))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            "ffconcat version 1.0\nfile own.mp4\n",
            playlist.format(tmp_path / "own.mp4"),
            playlist.format(f"http://127.0.0.1:{listener.getsockname()[1]}/own.mp4"),
        ):
            with pytest.raises(BadMedia, match="is not an MP4"):
                greys(text.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
