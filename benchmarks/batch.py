"""Benchmark batches: two jobs against one and against a NumPy script, scaling with file count, and startup.

Requires Linux and two cores. Arguments select parts: `python benchmarks/batch.py speed growth start`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import DATA_DIRECTORY, ROOT_DIRECTORY, measure_best_time, print_header, print_row, run_command
from PIL import Image

from imgsvd.io.formats import PNG_COMPRESSION_LEVEL

IMGSVD = (sys.executable, "-m", "imgsvd")
CORES = sorted(os.sched_getaffinity(0))

BASELINE_SCRIPT = f"""
import sys
from pathlib import Path
import numpy as np
from PIL import Image

for path in Path(sys.argv[1]).iterdir():
    pixels = np.asarray(Image.open(path), float)
    result = np.empty_like(pixels)
    for channel in range(3):
        u, s, vt = np.linalg.svd(pixels[..., channel], full_matrices=False)
        result[..., channel] = (u[:, :50] * s[:50]) @ vt[:50]
    picture = Image.fromarray(result.round().clip(0, 255).astype(np.uint8))
    picture.save(Path(sys.argv[2], path.name), compress_level={PNG_COMPRESSION_LEVEL})
"""


def run_on_cores(core_count, *arguments, output_directory):
    """Return the seconds and peak MB of a command that writes `output_directory` on `core_count` cores."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    return run_command(
        *arguments, output_directory, preexec_fn=lambda: os.sched_setaffinity(0, CORES[:core_count])
    )


def benchmark_speed(temp_directory):
    directory, output_directory = temp_directory / "kodak", temp_directory / "out"
    directory.mkdir()
    for path in (DATA_DIRECTORY / "kodak").glob("*.png"):
        for copy_index in range(4):
            shutil.copy(path, directory / f"{copy_index}-{path.name}")
    compress = (*IMGSVD, "compress", directory, "--rank=50", "--format=png", "--quiet")
    two_job_seconds, one_job_seconds = (
        min(
            run_on_cores(jobs, *compress, f"--jobs={jobs}", "-o", output_directory=output_directory)[0]
            for _ in range(2)
        )
        for jobs in (2, 1)
    )
    baseline_seconds, _ = run_on_cores(
        2, sys.executable, "-c", BASELINE_SCRIPT, directory, output_directory=output_directory
    )

    print_header("96 Kodak-sized files at rank 50 to PNG", "seconds", "time against 2 jobs", "target")
    print_row("imgsvd, 2 jobs", f"{two_job_seconds:.2f}", "1×", "")
    print_row(
        "imgsvd, 1 job on 1 core",
        f"{one_job_seconds:.2f}",
        f"{one_job_seconds / two_job_seconds:.2f}×",
        "at least 1.7×",
    )
    print_row(
        "Pillow and `numpy.linalg.svd`",
        f"{baseline_seconds:.2f}",
        f"{baseline_seconds / two_job_seconds:.2f}×",
        "at least 4×",
    )


def benchmark_scaling(temp_directory):
    photo = np.asarray(Image.open(ROOT_DIRECTORY / "samples" / "coffee.png"))
    directory = temp_directory / "thumbnails"
    measurements = []
    for indices in (range(1000), range(1000, 10_000)):
        for index in indices:
            top, left = divmod(index, 100)
            path = directory / str(index // 1000) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo[3 * top :, 5 * left :][:32, :32]).save(path)
        compress = (*IMGSVD, "compress", directory, "--rank=5", "--format=png", "--quiet", "-o")
        measurements.append(run_on_cores(2, *compress, output_directory=temp_directory / "out"))
    (small_seconds, small_megabytes), (large_seconds, large_megabytes) = measurements

    print_header("32×32 files at rank 5 to PNG", "1,000", "10,000", "growth", "target")
    print_row(
        "seconds",
        f"{small_seconds:.2f}",
        f"{large_seconds:.2f}",
        f"{large_seconds / small_seconds:.1f}×",
        "at most 11×",
    )
    memory_growth = f"{large_megabytes - small_megabytes:.0f} MB"
    print_row(
        "peak MB of the largest process",
        f"{small_megabytes:.0f}",
        f"{large_megabytes:.0f}",
        memory_growth,
        "under 50 MB",
    )


def benchmark_startup(temp_directory):
    def time_command(*arguments):
        return measure_best_time(lambda: subprocess.run(arguments, capture_output=True, check=True))[0]

    compress = (*IMGSVD, "compress", "--rank=20", "--format=png", "--overwrite", "-o", temp_directory / "out")
    numpy_seconds = time_command(sys.executable, "-c", "import numpy")
    print_header("command", "seconds", "time against `import numpy`", "target")
    print_row('`python -c "import numpy"`', f"{numpy_seconds:.3f}", "1×", "")
    for name, arguments, target in [
        ("`imgsvd --help`", (*IMGSVD, "--help"), "at most 2×"),
        ("one sample at rank 20 to PNG", (*compress, ROOT_DIRECTORY / "samples" / "chelsea.png"), ""),
        ("all four samples", (*compress, ROOT_DIRECTORY / "samples"), ""),
    ]:
        seconds = time_command(*arguments)
        print_row(name, f"{seconds:.3f}", f"{seconds / numpy_seconds:.2f}×", target)


if __name__ == "__main__":
    parts = {"speed": benchmark_speed, "growth": benchmark_scaling, "start": benchmark_startup}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temp_directory:
            parts[name](Path(temp_directory))
