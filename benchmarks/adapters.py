"""Benchmark each adapter against `imgsvd.write` and `imgsvd.read` of the same movie, and partial reads.

Times are wall-clock, and the best of interleaved runs. The movies are those of `streaming.py`.
"""

import tempfile
from functools import partial
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import xarray as xr
import zarr
from common import print_header, print_row, time_interleaved
from streaming import MAX_ERROR, generate_frames
from threadpoolctl import threadpool_limits

import imgsvd
import imgsvd.imageio
from imgsvd.napari import get_reader
from imgsvd.zarr import ISVD

SHAPES = [(32, 64, 64), (256, 256, 256)]
OPTIONS = {"max_error": MAX_ERROR, "effort": "fast"}


def time_functions(functions):
    """Return the shortest time in seconds of each of `functions`, by name."""
    return dict(zip(functions, time_interleaved(functions.values())[0], strict=True))


def write_live(path, movie):
    with imgsvd.StackWriter(path, axes="TYX", overwrite=True, **OPTIONS) as writer:
        for frame in movie:
            writer.append(frame)


def write_zarr(path, movie):
    chunks = 32, *movie.shape[1:]
    zarr.create_array(
        path, data=movie, chunks=chunks, serializer=ISVD(**OPTIONS), compressors=None, overwrite=True
    )


def read_napari(path):
    return np.asarray(get_reader(str(path))(str(path))[0][0])


def read_frame(path):
    with imgsvd.open(path) as movie:
        return movie[len(movie) // 2]


def measure_adapters(directory, movie):
    """Return each adapter's time over that of `write` or `read`."""
    path, zarr_path = directory / "movie.isvd", directory / "movie.zarr"
    write = partial(imgsvd.write, path, overwrite=True, **OPTIONS)
    writers = {
        "imageio `imwrite`": partial(iio.imwrite, path, movie, **OPTIONS),
        "`write` of a `DataArray`": partial(write, xr.DataArray(movie, dims=("time", "y", "x"))),
        "`StackWriter`": partial(write_live, path, movie),
        "Zarr, writing": partial(write_zarr, zarr_path, movie),
        "baseline": partial(write, movie),
    }
    readers = {
        "imageio `imread`": partial(iio.imread, path),
        "`xarray.load_dataarray`": partial(xr.load_dataarray, path),
        "napari's array": partial(read_napari, path),
        "Zarr, reading": lambda: zarr.open_array(zarr_path)[...],
        "`open` and one frame": partial(read_frame, path),
        "baseline": partial(imgsvd.read, path),
    }
    ratios = {}
    for seconds in map(time_functions, [writers, readers]):
        baseline = seconds.pop("baseline")
        ratios |= {name: value / baseline for name, value in seconds.items()}
    return ratios


def measure_thread_speedups(movie, effort):
    """Return the speed of encoding and decoding `movie` as one chunk on all cores, over that on one."""
    encode = partial(imgsvd.encode, movie, max_error=MAX_ERROR, effort=effort, chunks=movie.shape)
    functions = {"encode": encode, "decode": partial(imgsvd.decode, encode())}
    with threadpool_limits(1):
        serial_seconds = time_functions(functions)
    return [serial_seconds[name] / seconds for name, seconds in time_functions(functions).items()]


def main():
    frames = np.array(list(generate_frames(SHAPES[-1][0])))
    with tempfile.TemporaryDirectory() as directory:
        columns = [
            measure_adapters(Path(directory), frames[tuple(map(slice, shape))].copy()) for shape in SHAPES
        ]
    print_header("time over `write` or `read`", *(" × ".join(map(str, shape)) for shape in SHAPES))
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.2f}" for column in columns))
    print_header("one chunk, speed on all cores over one", "encoding", "decoding")
    for effort in "normal", "fast":
        speedups = measure_thread_speedups(frames[:, :128, :128].copy(), effort)
        print_row(effort, *(f"{speedup:.2f}×" for speedup in speedups))


if __name__ == "__main__":
    main()
