"""Check the block Lanczos stopping rule against LAPACK on seeded drawings, text, staircases and spectra.

The arguments are a range of seeds, by default the first 10,000. The rule was developed on seeds below
100,000, so the full run is `stopping.py 100000 200000`, which takes about six minutes on one core.
The matrices are small, so thresholds are patched to also exercise the operands and block sizes of large ones.
Every third matrix is smaller still and has the solver's own plan, which usually filters the start block.
"""

import string
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest.mock import patch

import numpy as np
from common import print_header, print_row
from PIL import Image, ImageDraw, ImageFont
from threadpoolctl import threadpool_limits

import imgsvd
from imgsvd.linalg import integer, svd
from imgsvd.linalg.lanczos import LanczosPlan
from imgsvd.linalg.tolerance import TOLERANCES, estimate_rounding_error
from imgsvd.utils.threads import get_thread_count

RANKS = [1, 2, 2, 3, 4, 5, 7, 8, 10, 14, 16, 20, 30]
PLANS = [
    LanczosPlan(8),
    LanczosPlan(8, uses_low_precision=True),
    LanczosPlan(8, uses_low_precision=True),
    LanczosPlan(16),
]
load_font = cache(ImageFont.load_default)


def create_canvas(rng, shape):
    background, foreground = [(255, 0), (0, 255), rng.integers(0, 256, 2).tolist()][rng.integers(3)]
    image = Image.new("L", shape[::-1], background)
    return image, ImageDraw.Draw(image), foreground


def generate_drawing(rng, shape):
    """Return an image of one to five thin lines, rectangles and ellipses, mostly lines."""
    image, draw, foreground = create_canvas(rng, shape)
    for _ in range(rng.integers(1, 6)):
        endpoints = rng.integers(0, shape[::-1], (2, 2))
        kind, width = rng.random(), int(rng.integers(1, 4))
        if kind < 0.8:
            draw.line(endpoints.ravel().tolist(), foreground, width)
        else:
            (draw.ellipse if kind < 0.9 else draw.rectangle)(
                np.sort(endpoints, 0).ravel().tolist(), None, foreground, width
            )
    return np.asarray(image)


def generate_text(rng, shape):
    """Return an image of a few lines of random letters, or of one line repeated."""
    image, draw, foreground = create_canvas(rng, shape)
    size, is_repeated, slant = int(rng.integers(8, 28)), rng.random() < 0.3, int(rng.integers(0, 12))
    lines = ["".join(rng.choice(list(string.ascii_letters + " " * 9), 14)) for _ in range(rng.integers(1, 8))]
    for index in range(len(lines)):
        draw.text(
            (slant * index, 1.2 * size * index),
            lines[0 if is_repeated else index],
            foreground,
            load_font(size),
        )
    return np.asarray(image)


def generate_staircase(rng, shape):
    """Return diagonal blocks of a few levels, optionally filled below, so that singular values repeat."""
    y, x = np.indices(shape) // rng.integers(1, 9, (2, 1, 1))
    levels = rng.integers(1, 256, rng.integers(1, 4))
    steps = ((x == y) if rng.random() < 0.7 else (x <= y)) & (y < rng.integers(3, 100))
    pixels = steps * levels[y % len(levels)] + (rng.random(shape) < rng.choice([0, 1e-3, 0.1]))
    pixels = np.minimum(pixels, 255).astype(np.uint8)
    return 255 - pixels if rng.random() < 0.5 else pixels


def generate_planted(rng, shape):
    """Return a matrix whose spectrum is a power law with a random cluster and a few values just above it."""
    side = min(shape)
    values = np.arange(1.0, side + 1) ** -rng.uniform(0, 2.5)
    start, length = rng.integers(0, 12), rng.integers(1, side // 2)
    values[start : start + length] = values[start] * (1 + rng.random(length) * 10 ** rng.uniform(-6, -1))
    values[start : start + rng.integers(0, 3)] *= 1 + 10 ** rng.uniform(-2.5, 0)
    return (generate_orthogonal(shape[0], rng)[:, :side] * values) @ generate_orthogonal(shape[1], rng)[
        :side
    ] + rng.choice([0, 0, 0.1, 10])


@cache
def generate_rotation(side):
    return np.linalg.qr(np.random.default_rng(side).standard_normal((side, side)))[0]


def generate_orthogonal(side, rng):
    """Return an orthogonal matrix (side, side): a cached random rotation with permuted rows and columns."""
    return generate_rotation(side)[rng.permutation(side)][:, rng.permutation(side)]


GENERATORS = [generate_drawing, generate_drawing, generate_text, generate_staircase, generate_planted]


def run_trial(seed):
    """Return the matrix type for `seed`, and the fraction of the tolerance used in each norm."""
    rng = np.random.default_rng(seed)
    generate_matrix, rank = GENERATORS[seed % len(GENERATORS)], int(rng.choice(RANKS))
    is_tiny = seed % 3 == 0
    sides = rng.integers(max(24, 2 * rank), [100, 160]) if is_tiny else rng.integers(100, [160, 260])
    matrix = generate_matrix(rng, tuple(sides[:: rng.choice([1, -1])].tolist()))
    plan, min_samples = PLANS[rng.integers(len(PLANS))], rng.choice([0, integer.MIN_SAMPLES])
    with (
        patch.object(LanczosPlan, "choose_for", LanczosPlan.choose_for if is_tiny else lambda *_: plan),
        patch.object(svd, "MAX_DIRECT_ENTRIES", 0),
        patch.object(integer, "MIN_SAMPLES", min_samples),
        patch.object(svd, "ONE_PASS_SAMPLES", rng.choice([0, svd.ONE_PASS_SAMPLES])),
    ):
        u, s, vt = imgsvd.truncated_svd(matrix, rank=rank)
    values = np.linalg.svd(matrix.astype(float), compute_uv=False)
    residual = matrix - (u * s) @ vt
    gram = residual @ residual.T if len(u) < vt.shape[1] else residual.T @ residual
    errors = np.sqrt([np.trace(gram), np.linalg.eigvalsh(gram)[-1]])
    optimal_errors = np.array([np.linalg.norm(values[rank:]), values[rank]])
    allowed_excess = optimal_errors * TOLERANCES["auto"] + estimate_rounding_error(
        matrix.shape, values[0] or 1
    )
    return generate_matrix.__name__.removeprefix("generate_"), (errors - optimal_errors) / allowed_excess


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:] or [10_000]))
    fractions_by_type = defaultdict(list)
    with ProcessPoolExecutor(get_thread_count(), initializer=threadpool_limits, initargs=(1,)) as pool:
        for seed, (name, fractions) in zip(seeds, pool.map(run_trial, seeds, chunksize=100), strict=True):
            fractions_by_type[name].append(fractions)
            if not fractions.max() <= 1:
                print(f"seed {seed} misses: {name}, {fractions.round(2)}", flush=True)
    print_header("matrices", "cases", "misses", "most of the Frobenius tolerance used", "of the 2-norm's")
    for name, fractions in fractions_by_type.items():
        miss_count = np.count_nonzero(~(np.max(fractions, axis=1) <= 1))
        print_row(
            name,
            f"{len(fractions):,}",
            miss_count,
            *(f"{maximum:.2f}" for maximum in np.max(fractions, axis=0)),
        )
