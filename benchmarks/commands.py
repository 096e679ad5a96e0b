"""Benchmark commands: peak memory, `verify` against NumPy, CPU contention, and frames as one stack.

Requires Linux. Arguments select parts: `python benchmarks/commands.py memory verify busy stack`.
"""

import os
import resource
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from common import DATA_DIRECTORY, measure_best_time, print_header, print_row, run_command
from tasks import compute_errors_with_numpy

import imgsvd

RANKS = [1, 2, 5, 10, 20, 50, 100, 200]
IMGSVD = (sys.executable, "-m", "imgsvd")


def benchmark_memory(temp_directory):
    print_header("24 megapixels at rank 50, file to file", "seconds", "peak MB")
    for extension in ("png", "isvd"):
        photo, output = (
            DATA_DIRECTORY / "large" / "photo_martin_adams_24mp.jpg",
            temp_directory / f"out.{extension}",
        )
        seconds, megabytes = run_command(*IMGSVD, "compress", photo, "--rank", 50, "-o", output, "--quiet")
        print_row(f"to `.{extension}`", f"{seconds:.1f}", f"{megabytes:.0f}")


def benchmark_verify(_):
    photo = DATA_DIRECTORY / "large" / "photo_clic_0c49a5.png"
    baseline_seconds, _ = measure_best_time(lambda: compute_errors_with_numpy(imgsvd.read(photo), RANKS))
    print_header("errors and bounds, 8 ranks of 2.8 megapixels", "seconds", "speed-up")
    print_row("NumPy's `svd`, and `norm` of each residual", f"{baseline_seconds:.1f}", "")
    for solver in ("exact", "auto"):
        seconds, _ = run_command(
            *IMGSVD, "verify", photo, "--rank", ",".join(map(str, RANKS)), "--solver", solver
        )
        print_row(
            f"`imgsvd verify --solver {solver}`", f"{seconds:.1f}", f"{baseline_seconds / seconds:.1f}×"
        )


def measure_cpu_seconds(*arguments):
    """Return the CPU seconds of `imgsvd` with `arguments` and its workers, with no thread variables set."""
    environment = {name: value for name, value in os.environ.items() if "THREAD" not in name}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_command(*IMGSVD, *arguments, "--quiet", "--overwrite", env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def benchmark_contention(temp_directory):
    photo, movie = (
        DATA_DIRECTORY / "large" / "photo_ashim_dsilva_6mp.jpg",
        DATA_DIRECTORY / "stacks" / "two_photon_movie.tif",
    )
    commands = {
        "`compress`, 6 megapixels": ("compress", photo, "-o", temp_directory),
        "`compress --rank 50`": ("compress", photo, "--rank=50", "-o", temp_directory),
        "`verify --rank 5,20,50`": ("verify", photo, "--rank=5,20,50"),
        "`report -o page.html`": ("report", photo, "-o", temp_directory / "page.html"),
        "`compress --max-error 200`, a movie": ("compress", movie, "--max-error=200", "-o", temp_directory),
        "`denoise`, a movie": ("denoise", movie, "-o", temp_directory),
        "`pca`, 400 faces": ("pca", DATA_DIRECTORY / "stacks" / "orl_faces", "-o", temp_directory / "faces"),
    }
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    idle_times = [measure_cpu_seconds(*arguments) for arguments in commands.values()]
    print_header("CPU seconds on two cores", "quiet", "beside two busy processes", "ratio", "target")
    with ExitStack() as load_processes:
        for _ in range(2):
            load_processes.callback(
                load_processes.enter_context(
                    subprocess.Popen([sys.executable, "-c", "while True: pass"])
                ).kill
            )
        for (name, arguments), idle_seconds in zip(commands.items(), idle_times, strict=True):
            contended_seconds = measure_cpu_seconds(*arguments)
            print_row(
                name,
                f"{idle_seconds:.2f}",
                f"{contended_seconds:.2f}",
                f"{contended_seconds / idle_seconds:.2f}×",
                "at most 1.5×",
            )


def benchmark_stack(temp_directory):
    print_header("frames as files", "target", "one by one, kB", "`--stack`, kB", "ratio")
    for name, rmse_targets in {"two_photon_movie.tif": (100, 200, 300), "escalator.avi": (4, 8)}.items():
        frames = imgsvd.read(DATA_DIRECTORY / "stacks" / name).pixels
        for index, frame in enumerate(frames):
            imgsvd.write(temp_directory / name / f"{index}.png", frame)
        for rmse in rmse_targets:
            separate_directory, stack_path = (
                temp_directory / f"{name}-{rmse}",
                temp_directory / f"{name}-{rmse}.isvd",
            )
            compress = (*IMGSVD, "compress", temp_directory / name, f"--rmse={rmse}", "--quiet")
            run_command(*compress, "-o", separate_directory)
            run_command(*compress, "--stack", "-o", stack_path)
            sizes = (
                sum(path.stat().st_size for path in separate_directory.iterdir()),
                stack_path.stat().st_size,
            )
            kilobytes = (f"{size / 1000:,.0f}" for size in sizes)
            print_row(
                f"{len(frames)} of `{name}`", f"`--rmse {rmse}`", *kilobytes, f"1/{sizes[0] / sizes[1]:.1f}"
            )


if __name__ == "__main__":
    parts = {
        "memory": benchmark_memory,
        "verify": benchmark_verify,
        "busy": benchmark_contention,
        "stack": benchmark_stack,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temp_directory:
            parts[name](Path(temp_directory))
