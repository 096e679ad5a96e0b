"""Shared benchmark utilities: the data directory, timing, peak memory and Markdown tables."""

import os
import subprocess
import time
from pathlib import Path

import numpy as np

ROOT_DIRECTORY = Path(__file__).parent.parent
DATA_DIRECTORY = Path(os.environ.get("IMGSVD_DATA", ROOT_DIRECTORY.parent / "shared" / "data"))
ROUND_COUNT, ROUND_SECONDS = 3, 0.15  # in each round, a function is repeated for this long


def measure_best_time(function, *, budget_seconds=1.0, max_runs=15):
    """Return the shortest run time of `function` in seconds, and its last result.

    Runs stop after `budget_seconds` in total or after `max_runs`.
    """
    times = []
    while len(times) < max_runs and sum(times) < budget_seconds:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def time_interleaved(functions, round_count=ROUND_COUNT):
    """Return the shortest time in seconds of each of `functions`, and the last result of each."""
    times, results = np.full(len(functions), np.inf), [None] * len(functions)
    for _ in range(round_count):
        for index, function in enumerate(functions):
            if os.process_cpu_count() > 1:
                time.sleep(0.1)  # BLAS threads spin for a while after a call, and would slow the next one
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                results[index] = function()
                times[index] = min(times[index], time.perf_counter() - start)
        if times.max() > 20 * ROUND_SECONDS:  # long runs vary little
            break
    return times, results


def run_command(*arguments, **options):
    """Run a command with stdout discarded; return its seconds and its largest process's peak MB (Linux)."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [str(argument) for argument in arguments], stdout=subprocess.DEVNULL, **options
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
