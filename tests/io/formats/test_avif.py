import io
import struct

import imagecodecs
import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, Picture
from imgsvd.io import to_bytes


def pack_box(name, *parts):
    body = b"".join(parts)
    return (len(body) + 8).to_bytes(4) + name + body


def build_avif_with_property(pixels, extra_property):
    """Return a lossless single-item AVIF file of `pixels`, rebuilt with the box `extra_property`."""
    data = imagecodecs.avif_encode(pixels, speed=10)
    coded = data[data.index(b"mdat") + 4 :]
    starts = [data.index(name) - 4 for name in (b"ispe", b"pixi", b"av1C", b"colr")]
    properties = [data[start : start + int.from_bytes(data[start : start + 4])] for start in starts]
    associations = struct.pack(">4xIH6B", 1, 1, 5, 1, 2, 0x83, 4, 0x85 if b"clap" in extra_property else 5)
    meta = pack_box(
        b"meta",
        bytes(4),
        pack_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        pack_box(b"pitm", struct.pack(">4xH", 1)),
        pack_box(b"iloc", struct.pack(">B3xBB5H2I", 1, 0x44, 0, 1, 1, 1, 0, 1, 0, len(coded))),
        pack_box(
            b"iinf", struct.pack(">4xH", 1), pack_box(b"infe", struct.pack(">B3xHH", 2, 1, 0), b"av01\0")
        ),
        pack_box(b"iprp", pack_box(b"ipco", *properties, extra_property), pack_box(b"ipma", associations)),
        pack_box(b"idat", coded),
    )
    return io.BytesIO(pack_box(b"ftyp", b"avif", bytes(4), b"avifmif1miaf") + meta)


@pytest.mark.parametrize("bit_depth", [10, 12])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_read_scales_10_and_12_bit_samples_to_16_bits(rng, bit_depth, channel_count):
    stored = rng.integers(0, 2**bit_depth, (9, 7, channel_count), np.uint16)
    file = io.BytesIO(imagecodecs.avif_encode(stored.squeeze(), bitspersample=bit_depth, speed=10))
    assert np.array_equal(imgsvd.read(file).frames[0], np.rint(stored / (2**bit_depth - 1) * 65535))


def test_read_parses_light_levels_and_mastering_display(thumbnail):
    assert imgsvd.read(
        build_avif_with_property(thumbnail, pack_box(b"clli", b"\3\xe8\0\xfa"))
    ).light_levels == (
        1000,
        250,
    )
    display = pack_box(
        b"mdcv", struct.pack(">8H2I", 8500, 39850, 6550, 2300, 35400, 14600, 15635, 16450, 10**7, 5)
    )
    expected = (0.708, 0.292, 0.17, 0.797, 0.131, 0.046, 0.3127, 0.329, 1000, 0.0005)
    assert imgsvd.read(build_avif_with_property(thumbnail, display)).mastering_display == expected


def test_read_crops_to_clean_aperture(thumbnail):
    aperture = pack_box(b"clap", struct.pack(">8i", 80, 1, 50, 1, -7, 2, -5, 1))
    assert np.array_equal(imgsvd.read(build_avif_with_property(thumbnail, aperture)), thumbnail[:50, 2:82])


def test_read_ignores_property_boxes_outside_meta_box(thumbnail):
    data = to_bytes(Picture(thumbnail), ".avif")
    free_box = pack_box(
        b"free", pack_box(b"colr", b"nclx\0\x09\0\x10\0\0\x80"), pack_box(b"av1C", b"\x81\0\x60\0")
    )
    picture = imgsvd.read(io.BytesIO(data + free_box))
    assert (picture.dtype, picture.cicp) == (np.uint8, None)


def test_write_preserves_gray_image_exactly(thumbnail):
    assert np.array_equal(
        imgsvd.read(io.BytesIO(to_bytes(Picture(thumbnail[..., 0]), ".avif"))), thumbnail[..., 0]
    )


def test_read_reports_overlay_as_unsupported(thumbnail):
    with pytest.raises(ImgsvdError, match=r"not supported .*'iovl'"):
        imgsvd.read(io.BytesIO(to_bytes(Picture(thumbnail), ".avif").replace(b"av01", b"iovl")))


@pytest.mark.parametrize(
    ("repeat_flag", "duration", "expected_loop"), [(0, 200, 1), (1, 600, 3), (1, 2**64 - 1, None)]
)
def test_read_parses_play_count(repeat_flag, duration, expected_loop):
    data = bytearray(to_bytes(Picture(np.zeros((2, 8, 8), "u1"), is_stack=True), ".avif"))
    data[data.index(b"elst") + 7] = repeat_flag
    struct.pack_into(">Q", data, data.index(b"tkhd") + 32, duration)
    assert imgsvd.read(io.BytesIO(data)).loop == expected_loop
