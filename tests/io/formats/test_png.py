import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import imgsvd
from imgsvd import ImgsvdError, Picture
from imgsvd.io import to_bytes

BT2020 = (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)


def build_png_with_chunks(pixels, **chunks):
    data = to_bytes(Picture(pixels), ".png")
    named_chunks = [name.encode() + body for name, body in chunks.items()]
    extra = b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in named_chunks
    )
    return io.BytesIO(data[:33] + extra + data[33:])


def write_and_read_animation(path, colors, **options):
    first, *others = (Image.new("RGBA", (2, 2), color) for color in colors)
    first.save(path, save_all=True, append_images=others, **options)
    return imgsvd.read(path).pixels[:, 0, 0].tolist()


def test_read_blends_translucent_frames_over_canvas(tmp_path):
    composited = write_and_read_animation(tmp_path / "a.png", [(255, 0, 0, 255), (0, 0, 255, 51)], blend=1)
    assert composited == [[255, 0, 0, 255], [204, 0, 51, 255]]


def test_read_applies_frame_disposal(tmp_path):
    red, green, transparent, white = (255, 0, 0, 255), (0, 255, 0, 255), (0, 0, 0, 0), (255, 255, 255, 51)
    composited = write_and_read_animation(
        tmp_path / "a.png", [red, green, transparent, white], blend=1, disposal=[0, 2, 1, 0]
    )
    assert composited == [list(red), list(green), list(red), list(white)]


def test_read_excludes_default_image_from_frames(tmp_path):
    colors = [(9, 9, 9, 255), (1, 1, 1, 255), (2, 2, 2, 255)]
    assert write_and_read_animation(tmp_path / "a.png", colors, default_image=True) == [
        list(color) for color in colors[1:]
    ]


def test_read_composites_partial_frames_at_their_offset(tmp_path, photo):
    frames = np.stack([photo[:20, :30]] * 2)
    frames[1, 5:9, 11:14] = 0
    first, second = map(Image.fromarray, frames)
    first.save(path := tmp_path / "a.png", save_all=True, append_images=[second])
    assert np.array_equal(imgsvd.read(path), frames)


def test_read_accepts_text_above_pillow_size_limit(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    Image.new("L", (1, 1), 5).save(path := tmp_path / "a.png", pnginfo=text)
    picture = imgsvd.read(path)
    assert (picture.pixels.tolist(), picture.dropped) == ([[5]], ("XMP",))


def test_gamma_primaries_and_hdr_chunks_round_trip_exactly(thumbnail):
    chunks = {
        "gAMA": struct.pack(">I", 100_000),
        "cHRM": struct.pack(">8I", *(round(value * 1e5) for value in BT2020)),
        "mDCV": struct.pack(">8H2I", 35400, 14600, 8500, 39850, 6550, 2300, 15635, 16450, 10**7, 5),
        "cLLI": struct.pack(">2I", 10**7, 2_500_000),
    }
    picture = imgsvd.read(build_png_with_chunks(thumbnail, **chunks))
    assert (picture.gamma, picture.primaries, picture.light_levels) == (1, BT2020, (1000, 250))
    assert picture.mastering_display == (*BT2020[2:], *BT2020[:2], 1000, 0.0005)
    assert all(name.encode() + body in to_bytes(picture, ".png") for name, body in chunks.items())


@pytest.mark.parametrize(
    "chunks", [{"gAMA": (45455).to_bytes(4)}, {"gAMA": (10**5).to_bytes(4), "sRGB": b"\0"}]
)
def test_read_omits_gamma_that_matches_or_is_overridden_by_srgb(thumbnail, chunks):
    assert imgsvd.read(build_png_with_chunks(thumbnail, **chunks)).gamma is None


@pytest.mark.parametrize("chunk", ["tEXt", "zTXt", "iTXt"])
@pytest.mark.parametrize("name", ["exif", "APP1"])
def test_read_applies_exif_orientation_from_text_chunk(thumbnail, chunk, name):
    exif = Image.Exif()
    exif[274], exif[271] = 6, "Maker"
    block = exif.tobytes()
    text = f"\n{name}\n{len(block):8}\n{block[:20].hex()}\n{block[20:].hex()}\n".encode()
    stored = {"tEXt": text, "zTXt": b"\0" + zlib.compress(text), "iTXt": b"\1\0en\0\0" + zlib.compress(text)}
    file = build_png_with_chunks(thumbnail, **{chunk: f"Raw profile type {name}\0".encode() + stored[chunk]})
    picture = imgsvd.read(file)
    assert np.array_equal(picture, np.rot90(thumbnail, -1))
    assert (b"Maker" in picture.exif, picture.dropped) == (True, ())
    assert imgsvd.decompose(Image.open(file).copy(), rank=1).to_picture().shape == picture.shape


def test_read_reports_cgbi_variant_as_unsupported(thumbnail):
    with pytest.raises(ImgsvdError, match="not supported"):
        imgsvd.read(build_png_with_chunks(thumbnail, CgBI=bytes(4)))
