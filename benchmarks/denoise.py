"""Benchmark `denoise` against BM3D on white noise, and on high-ISO photographs, clean images and stacks.

BM3D takes minutes, so its PSNRs are cached in the temporary directory; each run times it on one crop.
Name sections to run only those. `--movie FILE` adds the time and peak memory of the command on a large stack.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import bm3d
import numpy as np
from common import DATA_DIRECTORY, print_header, print_row, run_command
from PIL import Image
from skimage import data as sample_images
from threadpoolctl import threadpool_limits

import imgsvd

KODAK_PATHS = sorted((DATA_DIRECTORY / "kodak").glob("*.png"))
CACHE_PATH = Path(tempfile.gettempdir()) / "imgsvd-bm3d-psnr.json"


def compute_rmse(pixels, clean):
    return np.sqrt(np.mean((np.asarray(pixels, np.float64) - np.asarray(clean)) ** 2))


def compute_psnr(pixels, clean):
    return 20 * np.log10(255 / max(compute_rmse(np.clip(pixels, 0, 255), clean), 1e-3))


def time_call(function, *arguments):
    """Return the result of `function(*arguments)` and its CPU time, which varies less than wall time."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def denoise_with_bm3d(noisy, sigma):
    return (bm3d.bm3d_rgb if noisy.ndim == 3 else bm3d.bm3d)(noisy, sigma)


def make_noisy_crop(kodak_number, mode, sigma):
    clean = np.asarray(Image.open(KODAK_PATHS[kodak_number - 1]).convert(mode), np.float64)
    y, x = (side // 2 - 128 for side in clean.shape[:2])
    clean = clean[y : y + 256, x : x + 256]
    return clean + np.random.default_rng(kodak_number).normal(0, sigma, clean.shape), clean


def benchmark_white_noise():
    """Compare on white Gaussian noise. imgsvd estimates σ, whereas BM3D receives the true value."""
    cached_psnrs = json.loads(CACHE_PATH.read_text()) if CACHE_PATH.exists() else {}
    print_header("8 Kodak crops", "σ", "imgsvd, dB", "BM3D, dB", "gain", "times as fast")
    for mode, name in (("RGB", "color"), ("L", "gray")):
        peer_seconds = time_call(denoise_with_bm3d, make_noisy_crop(1, mode, 20)[0], 20)[1]
        for sigma in (10, 20, 40):
            results = []
            for kodak_number in range(1, 25, 3):
                noisy, clean = make_noisy_crop(kodak_number, mode, sigma)
                if (key := f"{mode} {kodak_number} {sigma}") not in cached_psnrs:
                    cached_psnrs[key] = compute_psnr(denoise_with_bm3d(noisy, sigma), clean)
                    CACHE_PATH.write_text(json.dumps(cached_psnrs))
                result, seconds = time_call(imgsvd.denoise, noisy)
                results.append((compute_psnr(result.pixels, clean), cached_psnrs[key], seconds))
            imgsvd_psnr, bm3d_psnr, seconds = np.mean(results, axis=0)
            print_row(
                name,
                sigma,
                f"{imgsvd_psnr:.2f}",
                f"{bm3d_psnr:.2f}",
                f"{imgsvd_psnr - bm3d_psnr:+.2f}",
                f"{peer_seconds / seconds:.0f}",
            )


def benchmark_real_noise():
    print_header("high-ISO photographs", "mean gain, dB", "least", "most")
    gains = []
    for path in sorted((DATA_DIRECTORY / "noisy").glob("*_noisy.jpg")):
        noisy, clean = imgsvd.read(path), imgsvd.read(path.with_name(path.name.replace("_noisy", "_clean")))
        gains.append(compute_psnr(imgsvd.denoise(noisy).pixels, clean) - compute_psnr(noisy.pixels, clean))
    print_row(len(gains), *(f"{summary(gains):.2f}" for summary in (np.mean, min, max)))


def dither_image(pixels, color_count):
    image = Image.fromarray(pixels)
    palette = image.quantize(color_count, Image.Quantize.MEDIANCUT)
    return np.asarray(image.quantize(palette=palette, dither=Image.Dither.FLOYDSTEINBERG).convert("RGB"))


def benchmark_clean_images():
    print_header("clean input", "lowest PSNR after denoise, dB")
    kodak = [imgsvd.read(path).pixels for path in KODAK_PATHS]
    pan = np.stack([kodak[12][100:356, step : step + 256] for step in range(0, 40, 2)])
    pages = np.stack([pixels[:256, :256] for pixels in kodak])
    for name, pictures in {
        "24 Kodak photographs": [imgsvd.Picture(pixels) for pixels in kodak],
        "24 textures of 64 to 512 pixels": [
            imgsvd.Picture(np.asarray(Image.fromarray(load_texture()).resize((side, side), resampling)))
            for load_texture in (sample_images.gravel, sample_images.grass, sample_images.brick)
            for side in (64, 128, 256, 512)
            for resampling in (Image.Resampling.LANCZOS, Image.Resampling.NEAREST)
        ],
        "6 dithered photographs": [
            imgsvd.Picture(dither_image(pixels, color_count))
            for pixels in kodak[::8]
            for color_count in (16, 256)
        ],
        "a screenshot": [imgsvd.read(DATA_DIRECTORY / "large" / "screenshot_editor_rgba.png")],
        "2 animations": [
            imgsvd.read(path) for path in (DATA_DIRECTORY / "formats" / "gif").glob("animated*")
        ],
        "a pan of 20 frames": [imgsvd.Picture(pan, is_stack=True)],
        "24 unrelated pages": [imgsvd.Picture(pages, is_stack=True)],
    }.items():
        min_psnr = min(compute_psnr(imgsvd.denoise(picture).color, picture.color) for picture in pictures)
        print_row(name, "unchanged" if min_psnr > 100 else f"{min_psnr:.1f}")


def compute_best_rank_rmse(noisy, clean):
    u, s, vt = np.linalg.svd(noisy.reshape(len(noisy), -1), full_matrices=False)
    return min(
        compute_rmse((u[:, :rank] * s[:rank]) @ vt[:rank], clean.reshape(len(clean), -1))
        for rank in range(1, 11)
    )


def benchmark_stacks():
    rng = np.random.default_rng(0)
    photos = np.stack([np.asarray(Image.open(path).convert("L"))[:192, :192] for path in KODAK_PATHS[:5]])
    clean = 500 + np.tensordot(rng.random((100, 5)), photos, 1)
    noisy, uniform, empty_mask = clean + rng.normal(0, 20, clean.shape), rng.random(clean.shape), clean < 0
    repeated_order = np.arange(100) - (np.arange(100) % 10 == 1)
    print_header("100 frames of rank 5, σ = 20", "estimated σ", "RMSE of the other samples")
    print_row("the best truncated SVD", "", f"{compute_best_rank_rmse(noisy, clean):.2f}")
    for name, (mask, value, order) in {
        "unmodified": (empty_mask, 0, slice(None)),
        "0.05% spikes": (uniform < 5e-4, 60000, slice(None)),
        "every tenth frame repeated": (empty_mask, 0, repeated_order),
        "half of each frame set to zero": (empty_mask | (np.arange(192) < 96), 0, slice(None)),
        "20% missing": (uniform < 0.2, np.nan, slice(None)),
    }.items():
        stack = imgsvd.Picture(np.where(mask, value, noisy[order]), is_stack=True)
        error = compute_rmse(imgsvd.denoise(stack).pixels[~mask], clean[order][~mask])
        print_row(name, f"{imgsvd.estimate_noise(stack):.1f}", f"{error:.2f}")


def benchmark_bands():
    rng = np.random.default_rng(0)
    print_header("bands of 64×64, rank 5", "seconds", "ms for each band")
    photos = np.stack(
        [np.asarray(Image.open(path).convert("L"))[200:264, 200:264] for path in KODAK_PATHS[:5]], -1
    )
    for band_count in (100, 300, 1000, 3000):
        cube = photos @ rng.random((5, band_count)) + rng.normal(0, 10, (64, 64, band_count))
        seconds = time_call(imgsvd.denoise, imgsvd.Picture(cube))[1]
        print_row(band_count, f"{seconds:.2f}", f"{1000 * seconds / band_count:.1f}")


def remove_sensor_noise(cube):
    """Return the prediction of each band of `cube` by regression on all other bands, as in HySime."""
    centered = (cube - cube.mean(axis=(0, 1))).reshape(-1, cube.shape[2])
    precision = np.linalg.inv(centered.T @ centered)
    return cube - (centered @ precision / precision.diagonal()).reshape(cube.shape)


def select_random_crop(shape, rng):
    """Return the index of 3 to 12 adjacent or scattered bands of 24 to 64 pixels on a side."""
    band_count, sides = rng.integers(3, 13), rng.integers(24, 65, 2)
    corner = rng.integers(shape[:2] - sides + 1)
    scattered = np.sort(rng.choice(shape[2], band_count, replace=False))
    adjacent = rng.integers(shape[2] - band_count) + np.arange(band_count)
    return *map(slice, corner, corner + sides, strict=True), scattered if rng.random() < 0.5 else adjacent


def benchmark_small_crops(trial_count=300):
    """Count the small crops of real cubes whose error `denoise` increases.

    A recorded cube has sensor noise of its own. Against the recorded crop, removing that counts as an error.
    """
    rng, directory = np.random.default_rng(0), DATA_DIRECTORY / "stacks"
    cubes = (
        np.load(directory / "indian_pines_145x145x200.npy"),
        imgsvd.read(directory / "jasper_ridge_cube.tif").color[0],
    )
    pairs = [(remove_sensor_noise(cube), cube) for cube in cubes]
    ratios = []
    for trial in range(trial_count):
        index = select_random_crop(cubes[trial % 2].shape, rng)
        references = [cube[index] for cube in pairs[trial % 2]]
        sigma = references[1].std(axis=(0, 1)).mean() * 0.05 ** rng.random()
        noisy = references[1] + rng.normal(0, sigma, references[1].shape)
        result = imgsvd.denoise(noisy, axes="YXC").pixels
        ratios.append([compute_rmse(result, crop) / compute_rmse(noisy, crop) for crop in references])
    print_header(
        f"reference for {trial_count} crops", "mean gain, dB", "unchanged", "worse", "largest RMSE ratio"
    )
    for name, values in zip(("without sensor noise", "as recorded"), np.transpose(ratios), strict=True):
        gain = -20 * np.log10(values).mean()
        print_row(name, f"{gain:.2f}", np.sum(values == 1), np.sum(values > 1), f"{values.max():.2f}")


def benchmark_low_counts():
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:64, :64]
    fraction = 0.5 + 0.4 * np.sin(x / 6) * np.cos(y / 9)
    spectra = np.exp(-((np.arange(128) - np.array([[20], [60], [100]])) ** 2) / 8) + 0.02
    cube = np.dstack([fraction, 1 - fraction, fraction.T**2]) @ spectra
    print_header("Poisson counts", "mean count", "change of the mean, %", "gain, dB")
    for axes, pattern in {
        "YX": np.tile(fraction, (2, 2)),
        "TYX": np.tile(fraction, (50, 1, 1)),
        "YXC": cube,
    }.items():
        for mean_count in (0.03, 0.3, 3):
            expected = mean_count * pattern / pattern.mean()
            counts = rng.poisson(expected).astype(np.float32)
            result = imgsvd.denoise(counts, axes=axes).pixels
            gain = 20 * np.log10(compute_rmse(counts, expected) / compute_rmse(result, expected))
            print_row(axes, mean_count, f"{100 * abs(result.mean() / counts.mean() - 1):.3f}", f"{gain:.1f}")


def benchmark_movie(path):
    print_header("imgsvd denoise", "seconds", "peak memory, MB")
    with tempfile.TemporaryDirectory() as directory:
        seconds, megabytes = run_command(sys.executable, "-m", "imgsvd", "denoise", path, "-o", directory)
    print_row(path.name, f"{seconds:.0f}", f"{megabytes:.0f}")


SECTIONS = {
    "white": benchmark_white_noise,
    "real": benchmark_real_noise,
    "clean": benchmark_clean_images,
    "crops": benchmark_small_crops,
    "counts": benchmark_low_counts,
    "stacks": benchmark_stacks,
    "bands": benchmark_bands,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--movie", type=Path)
    arguments = parser.parse_args()
    if arguments.movie:  # first, because a child process inherits this peak memory
        benchmark_movie(arguments.movie)
    warnings.simplefilter("ignore", imgsvd.ImgsvdWarning)
    with threadpool_limits(1):
        for name in arguments.sections or SECTIONS:
            SECTIONS[name]()


if __name__ == "__main__":
    main()
