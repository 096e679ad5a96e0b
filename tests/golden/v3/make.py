"""The golden files of format version 3. `python -m tests.golden.v3.make` writes the missing ones.

A file is never regenerated: it verifies that what a release wrote still decodes to the same pixels.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import imgsvd
from tests.golden.v2.make import SAMPLES_DIRECTORY, make_movie

GOLDEN_DIRECTORY = Path(__file__).parent
ATTRS = {"sample": "µ", "times": list(range(400))}


def write_live_file(path):
    with imgsvd.StackWriter(
        path, axes="TYX", max_error=9, chunks=(4, 8, 12), nodata=0, attrs=ATTRS
    ) as writer:
        for index, frame in enumerate(make_movie(9, 10, 12)):
            writer.append(frame)
            if index in (0, 2):
                writer.flush()


def write_jpeg_file(path):
    exif = Image.Exif()
    exif[274] = 6  # rotate by 90°
    with tempfile.TemporaryDirectory() as directory, Image.open(SAMPLES_DIRECTORY / "chelsea.png") as image:
        image.crop((130, 90, 190, 135)).save(source := Path(directory, "a.jpg"), quality=50, exif=exif)
        imgsvd.write(path, source)


def list_writers():
    """Return a function that writes each file, by its name."""
    cat = imgsvd.read(SAMPLES_DIRECTORY / "chelsea.png").pixels[90:135, 130:190]
    noise = np.random.default_rng(0).normal(size=(24, 24, 3)) * [1, 10, 100]
    noise_target, icc_profile = {"max_error": 0.5, "error_unit": "noise"}, b"\x89SVD\3" * 2
    hyperstack = make_movie(6, 9, 8).reshape(3, 2, 9, 8)
    movie, labels = make_movie(18, 20, 22), np.indices((4, 30, 30)).sum(axis=0).astype("u2") // 9 * 4001
    field = np.cos(np.indices((10, 20, 18)) / 5).prod(axis=0).astype("f4")
    write_fast = partial(imgsvd.write, effort="fast")
    return {
        "fast_bounded.stack": lambda path: write_fast(path, movie, max_error=9),
        "fast_exact.lossless": lambda path: write_fast(path, cat),
        "fast_field.stack": lambda path: write_fast(path, field, rmse=1e-3),
        "fast_labels.lossless": lambda path: write_fast(path, labels),
        "live.stack": write_live_file,
        "jpeg.lossless": write_jpeg_file,
        "ycbcr.rank": lambda path: imgsvd.write(path, cat, rank=(4, 2, 2), color_space="ycbcr"),
        "bands.stack": lambda path: imgsvd.write(path, noise.astype("f4"), axes="YXC", **noise_target),
        "tiles.lossless": lambda path: imgsvd.write(
            path, hyperstack, axes="TZYX", chunks=(4, 5, 8), icc_profile=icc_profile
        ),
    }


if __name__ == "__main__":
    for name, write_file in list_writers().items():
        if not (path := GOLDEN_DIRECTORY / f"{name}.isvd").exists():
            write_file(path)
            np.savez_compressed(GOLDEN_DIRECTORY / f"{name}.npz", pixels=imgsvd.read(path).pixels)
