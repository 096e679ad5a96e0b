"""Benchmark `read` and `write` against the equivalent direct library calls."""

import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from common import DATA_DIRECTORY, measure_best_time, print_header, print_row, run_command
from PIL import Image, ImageOps, ImageSequence

import imgsvd
from imgsvd import Picture
from imgsvd.io.formats import PNG_COMPRESSION_LEVEL

LARGE_PATH = DATA_DIRECTORY / "large" / "photo_martin_adams_24mp.jpg"
BUDGET_SECONDS = 0.5  # for each measurement


def read_with_pillow(path):
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)


def read_frames_with_pillow(path):
    with Image.open(path) as image:
        return np.stack([np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)])


def make_pillow_writer(**options):
    return lambda path, pixels: Image.fromarray(pixels).save(path, **options)


def write_with_libpng(path, pixels):
    path.write_bytes(imagecodecs.png_encode(pixels, PNG_COMPRESSION_LEVEL))


def iter_cases():
    """Yield each case's name, picture and extension, and the peer's name, reader and writer."""
    photo_3mp = imgsvd.read(DATA_DIRECTORY / "large" / "photo_clic_0c49a5.png").pixels
    uint16_pixels = photo_3mp * np.uint16(256) + np.random.default_rng(0).integers(
        0, 256, photo_3mp.shape, np.uint16
    )
    faces = np.stack(
        [read_with_pillow(path) for path in sorted(DATA_DIRECTORY.glob("stacks/orl_faces/*/*.pgm"))]
    )
    png = ".png", "Pillow", read_with_pillow, make_pillow_writer(compress_level=PNG_COMPRESSION_LEVEL)
    jpeg = ".jpg", "Pillow", read_with_pillow, make_pillow_writer(quality=95, subsampling=0)
    tiff = ".tif", "tifffile", tifffile.imread, tifffile.imwrite
    yield "thumbnail", Picture(photo_3mp[:96, :128].copy()), *png
    yield "thumbnail", Picture(photo_3mp[:96, :128].copy()), *jpeg
    yield "3 MP gray", Picture(photo_3mp[..., 1].copy()), *png
    yield "3 MP", Picture(photo_3mp), *png
    yield "3 MP", Picture(photo_3mp), ".png", "Pillow, default level", read_with_pillow, make_pillow_writer()
    yield "3 MP", Picture(photo_3mp), *jpeg
    yield "3 MP", Picture(photo_3mp), ".webp", "Pillow", read_with_pillow, make_pillow_writer(lossless=True)
    yield "3 MP 16-bit", Picture(uint16_pixels), ".png", "imagecodecs", imagecodecs.imread, write_with_libpng
    yield "3 MP 16-bit", Picture(uint16_pixels), *tiff
    yield "400 frames", Picture(faces, is_stack=True), *tiff
    large = imgsvd.read(LARGE_PATH)
    yield "24 MP", large, *png
    yield "24 MP", large, *jpeg


def compare_times(imgsvd_call, peer_call):
    seconds, peer_seconds = (
        measure_best_time(function, budget_seconds=BUDGET_SECONDS)[0] for function in (imgsvd_call, peer_call)
    )
    return f"{seconds * 1000:.1f}", f"{peer_seconds / seconds:.2f}×"


def benchmark_round_trip(directory, name, picture, extension, peer_name, peer_read, peer_write):
    """Time writing and reading `picture`. Each write has a new path: overwriting can force a flush."""
    paths = (directory / f"{number}{extension}" for number in itertools.count())
    write_cells = compare_times(
        lambda: imgsvd.write(next(paths), picture), lambda: peer_write(next(paths), picture.pixels)
    )
    imgsvd_path, peer_path = directory / f"0{extension}", next(paths)
    peer_write(peer_path, picture.pixels)
    assert np.array_equal(imgsvd.read(imgsvd_path), peer_read(peer_path))
    read_cells = compare_times(lambda: imgsvd.read(peer_path), lambda: peer_read(peer_path))
    print_row(
        name,
        extension,
        peer_name,
        *read_cells,
        *write_cells,
        f"{imgsvd_path.stat().st_size / peer_path.stat().st_size:.2f}",
    )


def main():
    print_header(
        "picture", "format", "peer", "read, ms", "speed-up", "write, ms", "speed-up", "size ÷ peer's"
    )
    for case in iter_cases():
        with tempfile.TemporaryDirectory() as directory:
            benchmark_round_trip(Path(directory), *case)

    print_header("file", "read, ms", "speed-up over Pillow")
    for name, peer_read in (
        ("exif/Portrait_6.jpg", read_with_pillow),
        ("gif/animated_iss634.gif", read_frames_with_pillow),
    ):
        path = DATA_DIRECTORY / "formats" / name
        print_row(name, *compare_times(partial(imgsvd.read, path), partial(peer_read, path)))


def benchmark_memory():
    scripts = {
        "imgsvd": "import imgsvd; imgsvd.write(argv[2], imgsvd.read(argv[1]))",
        "Pillow": "import numpy; from PIL import Image; "
        "array = numpy.asarray(Image.open(argv[1])); "
        f"Image.fromarray(array).save(argv[2], compress_level={PNG_COMPRESSION_LEVEL})",
    }
    print_header("24 MP JPEG to array to PNG", "seconds", "peak MB")
    for name, script in scripts.items():
        with tempfile.TemporaryDirectory() as directory:
            program = f"from sys import argv; {script}"
            seconds, megabytes = run_command(
                sys.executable, "-c", program, LARGE_PATH, Path(directory) / "out.png"
            )
        print_row(name, f"{seconds:.2f}", f"{megabytes:.0f}")


if __name__ == "__main__":
    benchmark_memory()  # first, because a child process inherits its parent's peak memory
    main()
