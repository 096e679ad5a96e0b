"""Benchmark every function and command against a peer on one thread, on images of several sizes and dtypes.

A cell gives CPU seconds, the process's peak memory, and the speedup over the peer. A peer is terminated
after three times imgsvd's time. Arguments select tasks by name; "others" selects the remaining commands.
"""

import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import DATA_DIRECTORY, print_header, print_row
from tasks import TASKS

import imgsvd

INPUT_NAMES = ["128² RGB 8", "3 MP gray 16", "12 MP RGB 8", "100 × 128² stack", "600 × 256² stack"]
SINGLE_THREAD_ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1", "IMGSVD_THREADS": "1"}


def write_inputs(directory):
    rng = np.random.default_rng(0)
    photo_12mp = imgsvd.read(DATA_DIRECTORY / "large" / "photo_martin_adams_24mp.jpg").pixels[
        500:3500, 1000:5000
    ]
    photo_3mp = imgsvd.read(DATA_DIRECTORY / "large" / "photo_ashim_dsilva_6mp.jpg").pixels[
        200:1700, 500:2500
    ]
    uint16_pixels = photo_3mp[..., 1].astype(np.uint16) * 256 + rng.integers(
        0, 256, photo_3mp.shape[:2], np.uint16
    )

    def generate_stack(frame_count, step):
        scene = photo_3mp[:1280:step, :1280:step, 1]
        flicker = 1 + 0.2 * rng.standard_normal((frame_count, 1, 1)) * rng.random(scene.shape)
        return imgsvd.Picture(rng.poisson(scene * flicker.clip(0) + 5).astype(np.uint16), is_stack=True)

    pictures = [
        photo_3mp[:1408:11, :1408:11],
        uint16_pixels,
        photo_12mp,
        generate_stack(100, 10),
        generate_stack(600, 5),
    ]
    for name, picture in zip(INPUT_NAMES, pictures, strict=True):
        imgsvd.write(directory / f"{name}.tif", picture)


def run_python(arguments, cpu_limit=3600):
    """Run Python; return its CPU seconds, its peak MB, and the fields of its last output line or None."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_CPU, (int(cpu_limit), int(cpu_limit)))

    arguments = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, env=SINGLE_THREAD_ENVIRONMENT, preexec_fn=set_limit
    ) as process:
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
    if os.WIFEXITED(status) and os.WEXITSTATUS(status):
        raise SystemExit(f"failed: {arguments}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3, lines[-1].split() if lines else None


def format_cell(seconds, megabytes, peer_seconds=None, timed_out=False):
    ratio = "" if peer_seconds is None else f", {'>' * timed_out}{peer_seconds / seconds:.1f}×"
    return f"{seconds:.2g} s, {megabytes:.0f} MB{ratio}"


def measure_command(command_line, path):
    name, *options = command_line.split()
    output = [] if name in ("info", "report", "verify") else ["-o", path.with_suffix(".out"), "--overwrite"]
    return run_python(["-m", "imgsvd", name, path, *options, *output, "--quiet"])[:2]


def measure_task(name, task, path):
    """Return the cells for input `path`: the function, then each command against the peer's process."""
    script = Path(__file__).with_name("tasks.py")
    process_seconds, megabytes, (seconds, _) = run_python([script, name, "imgsvd", path])
    peer_total_seconds, _, peer_times = run_python(
        [script, name, "peer", path], cpu_limit=3 * process_seconds + 3
    )
    peer_call_seconds, peer_process_seconds = (
        map(float, peer_times)
        if peer_times
        else (peer_total_seconds - (process_seconds - float(seconds)), peer_total_seconds)
    )
    commands = [
        format_cell(*measure_command(command_line, path), peer_process_seconds, not peer_times)
        for command_line in task.commands
    ]
    return [format_cell(float(seconds), megabytes, peer_call_seconds, not peer_times), *commands]


def measure_other_commands(path):
    measure_command("compress", path)
    isvd_path = path.with_suffix(".out") / f"{path.name}.isvd"
    return [
        format_cell(*measure_command(*invocation))
        for invocation in [("decompress", isvd_path), ("info", path), ("denoise", path)]
    ]


def print_rows(labels, peer, columns):
    for index, label in enumerate(labels):
        print_row(label, peer, *(column[index] if column else "" for column in columns))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        with ProcessPoolExecutor(1) as pool:  # a child process inherits its parent's peak memory
            pool.submit(write_inputs, Path(temp_directory)).result()
        paths = [Path(temp_directory, f"{name}.tif") for name in INPUT_NAMES]
        print_header("", "peer", *INPUT_NAMES)
        names = sys.argv[1:] or [*TASKS, "others"]
        for name in filter(TASKS.get, names):
            task = TASKS[name]
            columns = [
                index in task.input_indices and measure_task(name, task, path)
                for index, path in enumerate(paths)
            ]
            print_rows(
                [f"`{name}`", *(f"`imgsvd {command_line}`" for command_line in task.commands)],
                task.peer_name,
                columns,
            )
        if "others" in names:
            print_rows(
                ["`imgsvd decompress`", "`imgsvd info`", "`imgsvd denoise`"],
                "",
                list(map(measure_other_commands, paths)),
            )
