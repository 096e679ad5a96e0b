"""Benchmark `quality` against slow AVIF, JPEG XL and JPEG in several quality metrics.

`python benchmarks/perceptual.py [kodak|other]` selects the photographs.

The quantization steps were fitted to SSIMULACRA2, so the other metrics show how much of the gain is
specific to it. Needs `butteraugli_main` from libjxl (Debian: `apt-get install libjxl-devtools`).

MS-SSIM: Wang, Simoncelli and Bovik (2003), "Multiscale structural similarity for image quality assessment".
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import DATA_DIRECTORY, ROOT_DIRECTORY, compute_geometric_mean, print_header, print_row
from peers import interpolate_curve
from PIL import Image
from quality import SCORES, TRAINING_NUMBERS, compute_score, read_rgb, run_round_trip
from skimage.metrics import structural_similarity
from skimage.transform import downscale_local_mean
from threadpoolctl import threadpool_limits

import imgsvd

# Every second Kodak image outside the training set, since one slow AVIF encoding takes up to 15 s.
IMAGE_NUMBERS = [number for number in range(1, 25) if number not in TRAINING_NUMBERS][::2]
# No size is extrapolated, so the settings span imgsvd's scores wherever the peer can reach them.
PEER_SETTINGS = {
    "slow AVIF": (28, 45, 60, 74, 86, 96),
    "JPEG XL": (6.0, 4.0, 2.4, 1.5, 0.7),
    "JPEG": (15, 35, 70, 88, 97, 100),
}
METRICS = "SSIMULACRA2", "Butteraugli 3-norm", "Butteraugli maximum", "MS-SSIM", "PSNR"
MS_SSIM_EXPONENTS = 0.0448, 0.2856, 0.3001, 0.2363, 0.1333  # from the finest scale to the coarsest
LUMA_WEIGHTS = 0.299, 0.587, 0.114


def compute_butteraugli(original, decoded):
    """Return the 3-norm and the maximum of the Butteraugli distance map."""
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "original.ppm"), Path(directory, "decoded.ppm")
        for pixels, path in zip((original, decoded), paths, strict=True):
            Image.fromarray(pixels).save(path)
        command = ["butteraugli_main", *paths, "--pnorm", "3"]
        maximum, _, norm = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return float(norm), float(maximum)


def compute_ms_ssim(original, decoded):
    """Return the MS-SSIM of the luma of two 8-bit RGB images."""
    planes, score = np.stack([original, decoded]) @ LUMA_WEIGHTS, 1.0
    options = {"data_range": 255, "gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    for scale, exponent in enumerate(MS_SSIM_EXPONENTS, 1):
        # Only the coarsest scale has a luminance term. A large K1 makes that term 1 at the other scales.
        k1 = 0.01 if scale == len(MS_SSIM_EXPONENTS) else 1e6
        score *= structural_similarity(*planes, K1=k1, K2=0.03, **options) ** exponent
        planes = downscale_local_mean(planes, (1, 2, 2))
    return score


def measure_curve(pixels, codec, settings):
    """Return a row for each setting: the logarithms of the size and of the distortion in each metric."""
    rows = []
    for setting in settings:
        size, decoded = run_round_trip(pixels, codec, setting)
        distortions = (
            100 - compute_score(pixels, decoded),
            *compute_butteraugli(pixels, decoded),
            1 - compute_ms_ssim(pixels, decoded),
            imgsvd.compare_images(pixels, decoded).rmse,
        )
        rows.append(np.log([size, *distortions]))
    return np.array(rows)


def compute_size_ratios(curve, peer_curve):
    """Return the sizes of `curve` over the peer's at equal score, with the shape (metric, setting)."""
    peer_log_sizes = [
        interpolate_curve(peer_scores, peer_curve[:, 0], scores)
        for scores, peer_scores in zip(curve.T[1:], peer_curve.T[1:], strict=True)
    ]
    return np.exp(curve[:, 0] - peer_log_sizes)


def iter_images(image_set):
    if image_set == "kodak":
        for number in IMAGE_NUMBERS:
            yield read_rgb(DATA_DIRECTORY / "kodak" / f"kodim{number:02}.png")
        return
    for name in "astronaut", "chelsea", "coffee":
        yield read_rgb(ROOT_DIRECTORY / "samples" / f"{name}.png")
    for path in sorted(DATA_DIRECTORY.glob("large/photo_*")):  # reduced, which removes JPEG's artifacts
        image = Image.fromarray(read_rgb(path))
        image.thumbnail((768, 768), Image.Resampling.LANCZOS)
        yield np.asarray(image)


def main(image_set):
    ratios = {peer: [] for peer in PEER_SETTINGS}
    with threadpool_limits(1):
        for pixels in iter_images(image_set):
            curve = measure_curve(pixels, "imgsvd", SCORES)
            for peer, settings in PEER_SETTINGS.items():
                ratios[peer].append(compute_size_ratios(curve, measure_curve(pixels, peer, settings)))
    print_header("peer", "at equal", *(f"quality {score}" for score in SCORES), "mean", "range")
    for peer, image_ratios in ratios.items():
        for metric, values in zip(METRICS, np.swapaxes(image_ratios, 0, 1), strict=True):
            if np.isnan(values).any():
                print_row(peer, metric, *[""] * len(SCORES), "", "not reached on every image")
                continue
            means = (f"{compute_geometric_mean(column):.2f}" for column in (*values.T, values))
            print_row(peer, metric, *means, f"{values.min():.2f} to {values.max():.2f}")


if __name__ == "__main__":
    main([*sys.argv, "kodak"][1])
