import io

import numpy as np
import pytest
from PIL import GifImagePlugin, Image

from imgsvd import Picture, read
from imgsvd.io import to_bytes

RED, GREEN, TRANSPARENT = 0, 1, 2


@pytest.fixture
def animation_reader(tmp_path):
    """Return a function that writes and reads a 3 × 1 GIF from frames given as (left, indices, options)."""

    def read_animation(*frames, palette=(255, 0, 0, 0, 255, 0, 0, 0, 255, 9, 9, 9)):
        parts = [b"GIF89a\3\0\1\0\0\0\0"]
        for left, indices, options in frames:
            image = Image.fromarray(np.uint8([indices]))
            image.putpalette(palette)
            parts += GifImagePlugin.getdata(image, (left, 0), include_color_table=True, **options)
        (tmp_path / "a.gif").write_bytes(b"".join(parts) + b";")
        return read(tmp_path / "a.gif")

    return read_animation


def test_read_keeps_transparency_that_starts_in_later_frame(animation_reader):
    picture = animation_reader(
        (0, [RED] * 3, {"disposal": 2}),
        (1, [GREEN, TRANSPARENT], {"disposal": 1, "transparency": TRANSPARENT}),
        (2, [RED], {"disposal": 3}),
        (0, [RED], {"disposal": 1}),
    )
    assert picture.alpha[:, 0].tolist() == [[255, 255, 255], [0, 255, 0], [0, 255, 255], [255, 255, 0]]
    assert picture.pixels[3, 0, :2].tolist() == [[255, 0, 0, 255], [0, 255, 0, 255]]


def test_read_omits_alpha_when_composited_frames_are_opaque(animation_reader):
    picture = animation_reader(
        (0, [RED] * 3, {"disposal": 1}), (0, [TRANSPARENT, GREEN, TRANSPARENT], {"transparency": TRANSPARENT})
    )
    assert picture.pixels[1, 0].tolist() == [[255, 0, 0], [0, 255, 0], [255, 0, 0]]


def test_read_does_not_inherit_disposal_from_previous_frame(animation_reader):
    picture = animation_reader((0, [RED] * 3, {"disposal": 2}), (0, [GREEN] * 3, {}), (0, [RED], {}))
    assert picture.pixels[2, 0].tolist() == [[255, 0, 0], [0, 255, 0], [0, 255, 0]]


def test_read_does_not_apply_transparent_index_to_later_frames(animation_reader):
    grays = np.arange(256, dtype="u1").repeat(3).tobytes()
    picture = animation_reader((0, [5, 6, 7], {"transparency": 5}), (1, [5, 5], {}), palette=grays)
    assert picture.pixels[:, 0].tolist() == [[[5, 0], [6, 255], [7, 255]], [[5, 0], [5, 255], [5, 255]]]


def test_read_accepts_gray_frame_before_color_frame(tmp_path):
    gray = Image.fromarray(np.arange(256, dtype="u1").reshape(16, 16))
    gray.save(path := tmp_path / "a.gif", save_all=True, append_images=[Image.new("RGB", (16, 16), "green")])
    assert read(path).pixels[:, 0, 7].tolist() == [[7, 7, 7], [0, 128, 0]]


def test_interlaced_image_of_200_colors_round_trips_exactly(tmp_path, thumbnail):
    image = Image.fromarray(thumbnail).quantize(200, Image.Quantize.MEDIANCUT)
    image.save(path := tmp_path / "a.gif", interlace=True)
    assert np.array_equal(picture := read(path), image.convert("RGB"))
    assert np.array_equal(Image.open(io.BytesIO(to_bytes(picture, ".gif"))).convert("RGB"), picture)


def test_read_parses_embedded_icc_profile():
    data = to_bytes(Picture(np.zeros((1, 1, 3), "u1")), ".gif")
    assert (
        read(io.BytesIO(data[:13] + b"!\xff\x0bICCRGBG1012\3pro\4file\0" + data[13:])).icc_profile
        == b"profile"
    )
