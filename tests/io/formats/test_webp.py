import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

import imgsvd
from imgsvd import Picture
from imgsvd.io import to_bytes


def read_frames_with_pillow(file, mode):
    return np.stack([np.asarray(frame.convert(mode)) for frame in ImageSequence.Iterator(Image.open(file))])


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("lossless", [False, True])
def test_read_composites_frames_like_libwebp(thumbnail, mode, lossless):
    frames = np.zeros((5, 60, 91, 4), np.uint8)
    for index, frame in enumerate(frames):
        region = np.s_[8 * index : 8 * index + 20, 10:70]
        frame[region] = np.dstack([thumbnail[region], np.full((20, 60), 255)])
    first, *others = (Image.fromarray(frame).convert(mode) for frame in frames)
    first.save(file := io.BytesIO(), "WEBP", save_all=True, append_images=others, lossless=lossless)
    picture = imgsvd.read(io.BytesIO(file.getvalue()))
    expected = read_frames_with_pillow(file, "RGBA" if picture.has_alpha else "RGB")
    visible = expected[..., 3] > 0 if picture.has_alpha else ...
    assert np.array_equal(picture.pixels[visible], expected[visible])
    assert picture.alpha is None or np.array_equal(picture.alpha, expected[..., 3])


@pytest.mark.parametrize("frame_count", [1, 2])
def test_lossy_write_preserves_alpha_exactly(rng, frame_count):
    picture = Picture(rng.integers(0, 256, (frame_count, 20, 30, 4), np.uint8), is_stack=True)
    file = io.BytesIO(to_bytes(picture, ".webp", quality=50))
    assert np.array_equal(imgsvd.read(file).alpha, picture.alpha)
    assert np.array_equal(read_frames_with_pillow(file, "RGBA")[..., 3], picture.alpha)
