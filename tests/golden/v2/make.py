"""The images of the golden files of format version 2, which release 2.0 wrote.

A file is never regenerated: it verifies that what a release wrote still decodes to the same pixels.
"""

from pathlib import Path

import numpy as np

import imgsvd
from imgsvd import Picture

GOLDEN_DIRECTORY = Path(__file__).parent
SAMPLES_DIRECTORY = GOLDEN_DIRECTORY.parents[2] / "samples"


def make_movie(frames, height, width, noise=12):
    """Return a uint16 stack (frames, height, width) of rank 3, with noise that is correlated along rows."""
    rng, camera = np.random.default_rng(0), imgsvd.read(SAMPLES_DIRECTORY / "camera.png").pixels
    scenes = np.array([camera[top : top + height, 150 : 150 + width] for top in (60, 180, 300)])
    time_courses = 4 + np.sin(np.outer(np.arange(frames), [0.05, 0.3, 0.9]) + np.arange(3)) * [1, 3, 2]
    white_noise = rng.normal(0, noise, (frames, height, width + 1))
    return np.rint(
        500 + np.einsum("fk,kyx->fyx", time_courses, scenes) + white_noise[..., 1:] + white_noise[..., :-1]
    ).astype("u2")


def make_volume(shape):
    """Return a volume of `shape` that is equally smooth along every axis."""
    rng, coordinates = np.random.default_rng(0), np.indices(shape)
    centers = rng.uniform(0, shape, (60, 3))
    return sum(rng.normal() * np.exp(-np.square(coordinates.T - center).sum(-1).T / 9) for center in centers)


def iter_cases():
    """Yield each file's name, image and target."""
    cat = imgsvd.read(SAMPLES_DIRECTORY / "chelsea.png").pixels[90:135, 130:190]
    counts, smooth = make_movie(21, 19, 26), make_volume((20, 21, 18))
    yield "colour.patch", Picture(cat, dpi=(72, 72), gamma=0.45455), {"quality": 70}
    yield "gray.patch", Picture(cat[..., 1]), {"quality": 85}
    yield "animation.patch", Picture([cat] * 3, is_stack=True, durations=(40, 50, 60), loop=2), {}
    yield "psnr.patch", Picture(np.dstack([cat, cat[..., 0]])), {"psnr": 33}
    yield "alpha.lossless", Picture(np.dstack([cat, cat[..., 0]])[:20]), {"max_error": 0}
    yield "centred.rank", Picture(cat), {"rank": 3, "center": True}

    yield "movie.stack", Picture(counts, axes="TYX", spacing={"T": (0.5, "s")}), {"max_error": 20}
    yield "movie.lossless", Picture(counts.astype("i2") - 2000, axes="TYX"), {}
    yield "both.stack", Picture(counts, axes="TYX"), {"max_error": 30, "rmse": 8}
    yield "image.stack", Picture(cat[..., 0]), {"max_error": 2}
    yield "volume.stack", Picture(smooth.astype("f4"), axes="ZYX"), {"max_error": 0.003}
    yield "fine.stack", Picture(smooth[:12], axes="ZYX"), {"max_error": 1e-9}
    yield "rmse.stack", Picture(make_movie(40, 24, 24, noise=1).astype("f4"), axes="TYX"), {"rmse": 2}
    yield "spatial.stack", Picture(smooth.astype("f2"), axes="ZYX"), {"max_error": 0.02}
    yield (
        "separable.stack",
        Picture(np.sin(np.arange(1100) / 9)[:, None, None] * cat[:3, :3, 0], axes="TYX"),
        {"max_error": 0.5},
    )
    yield "table.lossless", Picture((np.rint(smooth * 6) / 7).astype("f4"), axes="ZYX"), {}
    yield "tiers.stack", Picture(make_movie(36, 150, 150, noise=0), axes="TYX"), {"max_error": 25}
    yield "dense.stack", Picture(make_movie(20, 60, 60), axes="TYX"), {"max_error": 14}

    gaps = np.where(counts % 97 == 0, np.nan, np.where(counts < 1500, -9999.0, counts)).astype("f4")
    yield "gaps.stack", Picture(gaps[:5], axes="CYX", nodata=-9999, channel_names="abcde"), {"max_error": 9}
    hyperstack = make_movie(24, 30, 22).reshape(4, 2, 3, 30, 22)
    mask = np.broadcast_to(np.tri(30, 22, -20, dtype=bool), hyperstack.shape)
    annotated = Picture(hyperstack, axes="TCZYX", mask=mask, lookup_tables=bytes(range(256)) * 6)
    yield "chunks.stack", annotated, {"max_error": 40}

    color_space = {"icc_profile": bytes(range(200)), "cicp": (9, 16, 0, 1), "exif": b"Exif\0\0II*\0"}
    yield "size.patch", Picture(cat, **color_space), {"size": 700}
    frames = np.dstack([cat, cat[..., 0]]).reshape(3, 15, 60, 4)
    yield "energy.rank", Picture(frames, is_stack=True), {"energy": 0.99}
    yield "ranks.lossless", Picture(cat[:8, :9]), {"rank": 8}
    yield "groups.lossless", Picture(np.arange(1100, dtype="i8")[:, None, None] // 100 << 60, axes="TYX"), {}
