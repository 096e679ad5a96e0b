"""Benchmark `separate` against principal component pursuit, on videos with varying light and moving patches.

The baseline is the inexact ALM of Lin, Chen and Ma (2010), "The augmented Lagrange multiplier method for
exact recovery of corrupted low-rank matrices", arXiv:1009.5055.
"""

import time

import numpy as np
from common import DATA_DIRECTORY, compute_geometric_mean, print_header, print_row
from PIL import Image

import imgsvd

FRAME_COUNT, HEIGHT, WIDTH, SIGMA = 150, 120, 160, 2
Y, X = np.mgrid[0 : 1 : HEIGHT * 1j, 0 : 1 : WIDTH * 1j]
T = np.linspace(0, 1, FRAME_COUNT)[:, None, None]

ILLUMINATIONS = {
    "steady": lambda: 0.9 + 0 * T,
    "varying brightness": lambda: 0.8 + 0.2 * np.sin(9 * T),
    "varying brightness and direction": lambda: 0.75 + 0.15 * np.sin(9 * T) + 0.2 * (X - 0.5) * np.cos(5 * T),
    "a lamp switched on": lambda: 0.7 + 0.3 * (T > 0.6) * np.exp(-((X - 0.3) ** 2 + (Y - 0.4) ** 2) / 0.1),
    "a passing cloud": lambda: 1 - 0.4 * np.exp(-((X + 0.5 - 2 * T) ** 2) / 0.2),
}


def generate_scene(kodak_number, illumination, speed, seed=0):
    """Return the true background and an 8-bit video in which four patches of a quarter its height move."""
    rng = np.random.default_rng(seed)
    photo = np.asarray(
        Image.open(DATA_DIRECTORY / f"kodak/kodim{kodak_number:02}.png").convert("L").resize((WIDTH, HEIGHT))
    )
    background = photo * illumination
    video, side = background.copy(), HEIGHT // 4
    for level in (20, 90, 160, 235):
        patch = level + rng.normal(0, 8, (side, side))
        start, angle = rng.uniform(0, 1, 2) * (HEIGHT, WIDTH), rng.uniform(0, 2 * np.pi)
        for index, frame in enumerate(video):
            y, x = (start + speed * index * np.array([np.sin(angle), np.cos(angle)])).astype(int)
            frame[np.ix_((y + np.arange(side)) % HEIGHT, (x + np.arange(side)) % WIDTH)] = patch
    return background, np.clip(video + rng.normal(0, SIGMA, video.shape), 0, 255).round().astype(np.uint8)


def separate_with_pursuit(video):
    """Return the background of `video` by inexact ALM, with the paper's settings and LAPACK's SVD."""
    matrix = video.reshape(len(video), -1).T.astype(float)
    weight, spectral_norm = 1 / np.sqrt(max(matrix.shape)), np.linalg.norm(matrix, 2)
    dual, low_rank, mu = (
        matrix / max(spectral_norm, matrix.max() / weight),
        np.zeros_like(matrix),
        1.25 / spectral_norm,
    )
    while True:
        remainder = matrix - low_rank + dual / mu
        sparse = remainder - np.clip(remainder, -weight / mu, weight / mu)
        u, s, vt = np.linalg.svd(matrix - sparse + dual / mu, full_matrices=False)
        low_rank = (u * np.maximum(s - 1 / mu, 0)) @ vt
        residual = matrix - low_rank - sparse
        if np.linalg.norm(residual) < 1e-7 * np.linalg.norm(matrix):
            return low_rank.T.reshape(video.shape)
        dual, mu = dual + mu * residual, 1.5 * mu


def separate_with_imgsvd(video):
    return imgsvd.separate(imgsvd.Picture(video, is_stack=True))[0].pixels


def measure_method(method, video, truth):
    start = time.process_time()
    background = method(video)
    return time.process_time() - start, np.sqrt(np.mean((background - truth) ** 2))


def main():
    print_header("light", "RMSE", "RMSE of pursuit", "CPU seconds", "of pursuit", "faster by")
    ratios = []
    for kodak_number, (name, illumination) in enumerate(ILLUMINATIONS.items(), 1):
        truth, video = generate_scene(kodak_number, illumination(), speed=1.5)
        (seconds, error), (peer_seconds, peer_error) = (
            measure_method(method, video, truth) for method in (separate_with_imgsvd, separate_with_pursuit)
        )
        ratios.append(peer_seconds / seconds)
        print_row(
            name,
            f"{error:.2f}",
            f"{peer_error:.2f}",
            f"{seconds:.2f}",
            f"{peer_seconds:.1f}",
            f"{ratios[-1]:.0f}×",
        )
    print_row("geometric mean", "", "", "", "", f"{compute_geometric_mean(ratios):.0f}×")


if __name__ == "__main__":
    main()
