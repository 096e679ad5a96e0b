"""Benchmark `quality` against AVIF, JPEG XL and JPEG at equal SSIMULACRA2, and graphics against WebP."""

import io
from concurrent.futures import ProcessPoolExecutor

import imagecodecs
import numpy as np
from common import DATA_DIRECTORY, ROOT_DIRECTORY, compute_geometric_mean, print_header, print_row
from PIL import Image
from scipy.interpolate import make_interp_spline
from ssimulacra2 import compute_ssimulacra2
from threadpoolctl import threadpool_limits

import imgsvd

SCORES = 70, 80, 85
SETTINGS = {"imgsvd": SCORES, "AVIF": (58, 72, 84), "JPEG XL": (2.4, 1.55, 1.0), "JPEG": (68, 87, 94)}
AVIF_OPTIONS = {"format": "AVIF", "subsampling": "4:4:4", "max_threads": 1, "advanced": {"tune": "iq"}}
PILLOW_OPTIONS = {
    "AVIF": AVIF_OPTIONS | {"speed": 6},
    "slow AVIF": AVIF_OPTIONS | {"speed": 2},
    "JPEG": {"format": "JPEG", "subsampling": "4:2:0", "optimize": True},
}
TRAINING_NUMBERS = 2, 3, 5, 8, 9, 14, 15, 18, 20, 23  # the Kodak images used to fit the quantization steps
TILE_SIZE = 256  # scoring takes 1.5 s per megapixel, so a large image is scored on a mosaic of tiles


def save_to_buffer(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, **options)
    return file


def read_rgb(file):
    return np.asarray(Image.open(file).convert("RGB"))


def compute_score(original, decoded):
    return compute_ssimulacra2(save_to_buffer(original, format="PPM"), save_to_buffer(decoded, format="PPM"))


def run_round_trip(pixels, codec, setting):
    """Return the encoded size of `pixels` in bytes, and the decoded pixels."""
    if codec == "imgsvd":
        data = imgsvd.encode(pixels, quality=setting)
        return len(data), imgsvd.decode(data).pixels
    if codec == "JPEG XL":
        data = imagecodecs.jpegxl_encode(pixels, distance=setting, effort=7, numthreads=1)
        return len(data), imagecodecs.jpegxl_decode(data)
    file = save_to_buffer(pixels, quality=setting, **PILLOW_OPTIONS[codec])
    return file.tell(), read_rgb(file)


def measure_codecs(pixels):
    """Return each codec's sizes in bytes at `SCORES`, and imgsvd's scores at those qualities."""
    sizes, scores = {}, {}
    with threadpool_limits(1):
        for codec, settings in SETTINGS.items():
            lengths, decoded = zip(
                *(run_round_trip(pixels, codec, setting) for setting in settings), strict=True
            )
            scores[codec] = np.array([compute_score(pixels, image) for image in decoded])
            spline = make_interp_spline(-np.log(100 - scores[codec]), np.log(lengths), k=1)
            sizes[codec] = np.exp(spline(-np.log(100 - np.array(SCORES))))
    return sizes | {"the smaller": np.minimum(sizes["AVIF"], sizes["JPEG XL"])}, scores["imgsvd"]


def print_size_table(image_sets):
    peers = "the smaller", "AVIF", "JPEG XL", "JPEG"
    print_header(
        "images",
        "SSIMULACRA2",
        "over the smaller of AVIF and JPEG XL",
        *(f"over {peer}" for peer in peers[1:]),
    )
    for name, results in image_sets.items():
        for index, level in enumerate(SCORES):
            ratios = ([sizes["imgsvd"][index] / sizes[peer][index] for sizes, _ in results] for peer in peers)
            print_row(name, level, *(f"{compute_geometric_mean(peer_ratios):.3f}" for peer_ratios in ratios))
    print_header("range of scores", *(f"quality {level}" for level in SCORES))
    for name, results in image_sets.items():
        print_row(
            name,
            *(
                f"{min(scores):.1f} to {max(scores):.1f}"
                for scores in np.transpose([scores for _, scores in results])
            ),
        )


def build_mosaic(pixels, row_count, column_count):
    """Return a mosaic of `row_count` × `column_count` evenly spaced tiles of `pixels`."""
    row_indices, column_indices = (
        (
            TILE_SIZE * ((2 * np.arange(count) + 1) * (side // TILE_SIZE) // (2 * count))[:, np.newaxis]
            + np.arange(TILE_SIZE)
        ).ravel()
        for side, count in zip(pixels.shape, (row_count, column_count), strict=False)
    )
    return np.ascontiguousarray(pixels[row_indices][:, column_indices])


def measure_large_image(path):
    pixels = read_rgb(path)
    data = imgsvd.encode(pixels, quality=85)
    score = compute_score(build_mosaic(pixels, 5, 7), build_mosaic(imgsvd.decode(data).pixels, 5, 7))
    return path.name, f"{path.stat().st_size:,}", f"{len(data):,}", f"{score:.1f}"


def print_graphics_table(paths):
    targets = {"quality=85": {"quality": 85}, "psnr=40": {"psnr": 40}, "max_error=0": {"max_error": 0}}
    print_header("size over lossless WebP's", "WebP, bytes", *targets)
    for path in paths:
        pixels = imgsvd.read(path).pixels
        webp = save_to_buffer(pixels, format="WEBP", lossless=True, quality=80, method=4).tell()
        sizes = (len(imgsvd.encode(pixels, **target)) for target in targets.values())
        print_row(path.name, f"{webp:,}", *(f"{size / webp:.3f}" for size in sizes))


def main():
    large = sorted((DATA_DIRECTORY / "large").glob("photo_*"))
    others = [
        *(build_mosaic(read_rgb(path), 2, 3) for path in large),
        *map(read_rgb, sorted((ROOT_DIRECTORY / "samples").glob("*.png"))),
    ]
    with ProcessPoolExecutor() as pool:
        kodak = list(
            pool.map(measure_codecs, map(read_rgb, sorted((DATA_DIRECTORY / "kodak").glob("*.png"))))
        )
        validation_results = [
            result for number, result in enumerate(kodak, 1) if number not in TRAINING_NUMBERS
        ]
        print_size_table(
            {
                "Kodak": kodak,
                "Kodak, not tuned to": validation_results,
                "others": list(pool.map(measure_codecs, others)),
            }
        )
        print_header("quality 85", "source, bytes", ".isvd, bytes", "SSIMULACRA2")
        for cells in pool.map(measure_large_image, large):
            print_row(*cells)
    print_graphics_table(
        [*sorted((DATA_DIRECTORY / "large").glob("sc*")), ROOT_DIRECTORY / "docs" / "images" / "bounds.png"]
    )


if __name__ == "__main__":
    main()
