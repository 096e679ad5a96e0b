"""Benchmark the solver against the fastest peer whose error is within 1e-4 of the optimum.

Arguments select parts, by default all: `python benchmarks/solver.py float batches`. Calls alternate between
imgsvd and the peer, and the shortest run of each counts. On a CPU with AVX-512 VNNI, 8-bit input is
timed with and without it.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numkong
import numpy as np
from common import (
    DATA_DIRECTORY,
    compute_geometric_mean,
    print_header,
    print_row,
    run_command,
    time_interleaved,
)
from scipy.sparse.linalg import svds
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

import imgsvd
from imgsvd.utils.threads import count_available_cores

PHOTOS = ["kodak/kodim05.png", "large/photo_clic_0c49a5.png", "large/photo_mr_lee_13mp.jpg"]
RANKS = [10, 50, 200]
BATCHES = [(64, 224, 10), (64, 224, 50), (256, 64, 10), (1024, 32, 5)]  # image count, side, rank
LUMA_WEIGHTS = [0.299, 0.587, 0.114]
TOLERANCE = 1e-4
# A peer that takes this many times as long as the fastest in one run is not timed again.
MAX_PEER_RATIO = 1.5
INTEGER_KERNELS = ["icelake", "alder", "sierra", "sapphireamx"]
HAS_VNNI = numkong.get_capabilities()["icelake"]
KERNEL_TITLES = ["with VNNI", "without VNNI"] if HAS_VNNI else ["without VNNI"]


def solve_by_gram(batch, rank, dtype):
    batch = batch.astype(dtype)
    vt = np.linalg.eigh(batch.mT @ batch)[1].mT[..., : -rank - 1 : -1, :]
    return batch @ vt.mT, np.ones(rank), vt


def solve_by_lapack(batch, rank):
    u, s, vt = np.linalg.svd(batch.astype(np.float32), full_matrices=False)
    return u[..., :rank], s[..., :rank], vt[..., :rank, :]


MATRIX_PEERS = {
    "PROPACK": lambda a, rank: svds(np.asarray(a, np.float32), rank, solver="propack", rng=0),
    "ARPACK": lambda a, rank: svds(np.asarray(a, np.float32), rank, solver="arpack", rng=0),
    "randomized_svd": lambda a, rank: randomized_svd(np.asarray(a, np.float32), rank, random_state=0),
}
BATCH_PEERS = {
    "eigh, float32": partial(solve_by_gram, dtype=np.float32),
    "eigh, float64": partial(solve_by_gram, dtype=np.float64),
    "svd": solve_by_lapack,
}


def call_without_vnni(function):
    enabled = [name for name in INTEGER_KERNELS if numkong.get_capabilities()[name]]
    for name in enabled:
        numkong.disable_capability(name)
    result = function()
    for name in enabled:
        numkong.enable_capability(name)
    return result


def list_kernel_variants(function):
    """Return `function` for each of `KERNEL_TITLES`."""
    return [function, partial(call_without_vnni, function)] if HAS_VNNI else [function]


@cache
def load_photo(name):
    return imgsvd.read(DATA_DIRECTORY / name).pixels


@cache
def load_gray_photo(name):
    return np.rint(load_photo(name) @ LUMA_WEIGHTS * 257).astype(np.uint16)


def load_crops(count, side):
    """Return seeded random crops (count, side, side, 3) of the Kodak photographs."""
    paths, rng = sorted((DATA_DIRECTORY / "kodak").glob("*.png")), np.random.default_rng(0)
    photos = [load_photo(paths[index % len(paths)]) for index in range(count)]
    corners = [rng.integers(0, np.subtract(photo.shape[:2], side)) for photo in photos]
    return np.array(
        [photo[y : y + side, x : x + side] for photo, (y, x) in zip(photos, corners, strict=True)]
    )


def compute_squared_values(matrices):
    """Return all σ² of `matrices` (..., m, n), descending."""
    wide = np.asarray(matrices if matrices.shape[-2] < matrices.shape[-1] else matrices.mT, float, order="C")
    return np.maximum(np.linalg.eigvalsh(wide @ wide.mT)[..., ::-1], 0)


def compute_excess_error(matrices, factors, squared_values):
    """Return the maximum over `matrices` (..., m, n) of the Frobenius error over its optimum, minus 1."""
    u, s, vt = (np.asarray(factor, float) for factor in factors)
    errors = np.linalg.norm(matrices - (u * s[..., np.newaxis, :]) @ vt, axis=(-2, -1))
    optimal_errors = np.sqrt(squared_values[..., s.shape[-1] :].sum(axis=-1))
    is_resolved = optimal_errors**2 > 1e-10 * squared_values[..., 0]  # excludes matrices of lower rank
    return np.max(errors[is_resolved] / optimal_errors[is_resolved]) - 1


def select_peers(peers, matrices, rank, squared_values):
    """Return those of `peers` that are accurate on `matrices`, and nearly as fast as any accurate one."""
    with threadpool_limits(1):
        times, results = time_interleaved([partial(solve, matrices, rank) for solve in peers.values()], 1)
    times[[compute_excess_error(matrices, result, squared_values) > TOLERANCE for result in results]] = np.inf
    return {
        name: peers[name] for name, t in zip(peers, times, strict=True) if t <= MAX_PEER_RATIO * min(times)
    }


def compare_with_peers(functions, peers):
    """Return the fastest of `peers`, the speed-ups of `functions` over it, their times and their results."""
    times, results = time_interleaved([*functions, *peers.values()])
    times, peer_times = np.split(times, [len(functions)])
    return list(peers)[peer_times.argmin()], peer_times.min() / times, times, results


def format_ratios(ratios):
    return [f"{ratio:.2f}×" for ratio in ratios]


def summarize_ratios(title, column_titles, ratios):
    """Return a row of the summary for each column of `ratios`."""
    return [
        (title, column_title, *format_ratios([compute_geometric_mean(column), min(column)]))
        for column_title, column in zip(column_titles, np.transpose(ratios), strict=True)
    ]


def benchmark_color():
    """Time `decompose` of 8-bit photographs with default threads. Each peer has its best thread count."""

    def solve_channels(solve, channels, rank, thread_count):
        with threadpool_limits(thread_count):
            return [solve(channel, rank) for channel in channels]

    print_header("8-bit color, MP", "rank", "ms", "excess error", "fastest peer", *KERNEL_TITLES)
    all_ratios = []
    for pixels in map(load_photo, PHOTOS):
        channels = np.moveaxis(pixels, -1, 0)
        squared_values = list(map(compute_squared_values, channels))
        for rank in RANKS:
            peers = {
                f"{name}, threads={count}": partial(solve_channels, solve, channels, rank, count)
                for name, solve in select_peers(MATRIX_PEERS, channels[0], rank, squared_values[0]).items()
                for count in sorted({1, count_available_cores()})
            }
            functions = list_kernel_variants(partial(imgsvd.decompose, pixels, rank=rank))
            peer, ratios, times, results = compare_with_peers(functions, peers)
            error = max(map(compute_excess_error, channels, results[0].factors, squared_values, strict=True))
            cells = f"{channels[0].size / 1e6:.1f}", rank, f"{times[0] * 1e3:.1f}", f"{error:.0e}", peer
            print_row(*cells, *format_ratios(ratios))
            all_ratios.append(ratios)
    return summarize_ratios("8-bit color", KERNEL_TITLES, all_ratios)


@threadpool_limits.wrap(limits=1)
def benchmark_float():
    """Time gray photographs on one thread. The peers convert them to float32."""
    titles = ["truncated_svd", "decompose"]
    print_header("gray, MP", "rank", "dtype", "ms", "excess error", "fastest peer", *titles)
    all_ratios = []
    for gray in map(load_gray_photo, PHOTOS):
        squared_values = compute_squared_values(gray)
        for rank in RANKS:
            solvers = select_peers(MATRIX_PEERS, gray.astype(np.float32), rank, squared_values)
            for matrix in (gray.astype(np.float32), gray.astype(np.float64), gray):
                peers = {name: partial(solve, matrix, rank) for name, solve in solvers.items()}
                functions = [partial(getattr(imgsvd, title), matrix, rank=rank) for title in titles]
                peer, ratios, times, results = compare_with_peers(functions, peers)
                error = compute_excess_error(matrix, results[0], squared_values)
                cells = f"{gray.size / 1e6:.1f}", rank, matrix.dtype, f"{times[0] * 1e3:.1f}", f"{error:.0e}"
                print_row(*cells, peer, *format_ratios(ratios))
                all_ratios.append(ratios)
    return summarize_ratios("float32, float64 and 16-bit", titles, all_ratios)


@threadpool_limits.wrap(limits=1)
def benchmark_batches():
    """Time batches of 8-bit color crops on one thread. They are too small for the integer kernels."""
    titles = ["truncated_svd", "decompose"]
    print_header("batch", "rank", "ms", "excess error", "fastest peer", *titles)
    all_ratios = []
    for count, side, rank in BATCHES:
        crops = load_crops(count, side)
        batch = np.ascontiguousarray(np.moveaxis(crops, -1, 1))
        squared_values = compute_squared_values(batch)
        solvers = select_peers(BATCH_PEERS, batch, rank, squared_values)
        functions = [
            partial(imgsvd.truncated_svd, batch, rank=rank),
            partial(imgsvd.decompose, crops, rank=rank, axes="FYXC"),
        ]
        peers = {name: partial(solve, batch, rank) for name, solve in solvers.items()}
        peer, ratios, times, results = compare_with_peers(functions, peers)
        error = compute_excess_error(batch, results[0], squared_values)
        print_row(
            f"{count} of {side}²", rank, f"{times[0] * 1e3:.0f}", f"{error:.0e}", peer, *format_ratios(ratios)
        )
        all_ratios.append(ratios)
    return summarize_ratios("batches", titles, all_ratios)


def benchmark_energy():
    """Time `decompose` with `energy=` and `relative_error=`, relative to the ranks that they select."""
    print_header("time over rank=, MP", "ranks", "energy=", "relative_error=", "float32 gray, energy=")
    for name in PHOTOS:
        pixels, gray = load_photo(name), load_gray_photo(name).astype(np.float32)
        for rank in RANKS:
            energy = float(np.mean(imgsvd.decompose(pixels, rank=rank).energies))
            cases = [(gray, {"energy": energy}), (pixels, {"energy": energy})]
            cases.append((pixels, {"relative_error": (1 - energy) ** 0.5}))
            ratios = []
            for image, options in cases:
                ranks = imgsvd.decompose(image, **options).ranks
                functions = [partial(imgsvd.decompose, image, **rule) for rule in (options, {"rank": ranks})]
                ratios.append(np.divide(*time_interleaved(functions)[0]))
            print_row(f"{gray.size / 1e6:.1f}", ranks, *format_ratios([*ratios[1:], ratios[0]]))
    return []


def benchmark_command():
    """Time `imgsvd compress --rank`, from the start of the process to the written file."""
    print_header("compress --rank, MP", *(f"seconds at rank {rank}" for rank in RANKS))

    def run_compress(name, rank):
        with tempfile.TemporaryDirectory() as directory:
            arguments = "compress", DATA_DIRECTORY / name, "--rank", rank, "-o", f"{directory}/output.isvd"
            return run_command(
                Path(sys.executable).with_name("imgsvd"), *arguments, stderr=subprocess.DEVNULL
            )

    runs_by_name = {
        name: [min(run_compress(name, rank) for _ in range(2)) for rank in RANKS] for name in PHOTOS
    }
    for name, runs in runs_by_name.items():
        megapixels = load_photo(name)[..., 0].size / 1e6
        print_row(f"{megapixels:.1f}", *(f"{seconds:.2f}" for seconds, _ in runs))
    return []


PARTS = {
    "command": benchmark_command,
    "color": benchmark_color,
    "float": benchmark_float,
    "batches": benchmark_batches,
    "energy": benchmark_energy,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parts = parser.parse_args().parts or PARTS
    if summary := [row for part in parts for row in PARTS[part]()]:
        print_header("speed-up over the fastest peer", "", "geometric mean", "worst cell")
        for row in summary:
            print_row(*row)
