"""Independent tasks on a thread pool, with BLAS limited to one thread.

Thin matrix products scale poorly inside BLAS, whose threads spin while they wait for each other; on a busy
machine that costs several times the computation. Whole channels, and row blocks of a product, scale well.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

from imgsvd.utils.progress import track_progress

# With fewer samples in an item, threads lose more time waiting for the GIL than they gain.
MIN_THREADED_SAMPLES = 100_000

THREADS_VARIABLE = "IMGSVD_THREADS"
# The BLAS builds of NumPy and SciPy read these as they load.
BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class _ThreadState(threading.local):
    size = 0  # the thread count, including the current thread; 0 outside `limit_blas_threads`
    pending: Sized = ()  # the items of the enclosing `map_threaded` that no thread has started


_thread_state = _ThreadState()
_blas_lock = threading.Lock()  # so that the thread that read BLAS's original limit restores it


def count_available_cores() -> int:
    """Return the number of cores that this process may be scheduled on."""
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """Return the number of threads to use: IMGSVD_THREADS, or else BLAS's limit, or else the core count."""
    limits = _read_limits([THREADS_VARIABLE])
    limits = limits or [library.num_threads for library in _get_blas_controller().lib_controllers]
    return max(limits) if limits else min([count_available_cores(), *_read_limits(BLAS_VARIABLES)])


def set_process_threads(max_count: int) -> None:
    """Limit this process to `max_count` threads or the user's lower limit, and BLAS to one thread.

    Call it at startup, before NumPy loads. Child processes inherit the limit, and may lower it.
    """
    count = min([max_count, *(_read_limits([THREADS_VARIABLE]) or _read_limits(BLAS_VARIABLES))])
    os.environ.update(dict.fromkeys(BLAS_VARIABLES, "1") | {THREADS_VARIABLE: str(count)})


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Within the block, BLAS has one thread and `map_threaded` has no setup cost. Blocks may nest."""
    if _thread_state.size or not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        _thread_state.size = get_thread_count()
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _thread_state.size = 0
        _blas_lock.release()


def map_threaded[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    samples: int = MIN_THREADED_SAMPLES,
    label: str | None = None,
) -> list[Result]:
    """Apply `function` to each item, in parallel if one item's `samples` justify the overhead.

    Calls may nest: a thread that has finished its channel joins the products of the last one. Until then a
    nested call is serial, which avoids contention for the GIL. With a `label`, progress is reported under it.
    """
    indices = range(len(items))
    tracked_indices = indices if label is None else track_progress(indices, label)
    if samples < MIN_THREADED_SAMPLES or len(items) < 2 or _thread_state.pending:
        return [function(items[index]) for index in tracked_indices]
    pending = dict.fromkeys(indices, True)
    results: list[Any] = [None] * len(items)

    def process_items(candidates: Iterable[int]) -> None:
        enclosing, _thread_state.pending = _thread_state.pending, pending
        try:
            for index in candidates:
                if pending.pop(index, False):
                    results[index] = function(items[index])
        finally:
            pending.clear()  # after an error or Ctrl-C, other threads start no further item
            _thread_state.pending = enclosing

    def run_worker(size: int) -> None:
        if not _thread_state.size:
            # With OpenMP and MKL the limit is per thread. A process-wide limit is already 1 here, unlike in
            # a pool's initializer, which may run after the caller has restored it.
            _thread_state.size = size
            _get_blas_controller().limit(limits=1)
        process_items(indices)

    with limit_blas_threads():
        size = _thread_state.size
        # Three items on two threads would leave one idle for half the time, so all three start at once.
        thread_count = len(items) if len(items) < 2 * size else size
        futures = [_get_pool(size).submit(run_worker, size) for _ in range(thread_count - 1)]
        try:
            process_items(tracked_indices)
        finally:  # no thread may set the limit after it is restored
            wait(started := [future for future in futures if not future.cancel()])
        for future in started:
            future.result()
    return results


def _read_limits(variables: Iterable[str]) -> list[int]:
    """Return the positive integer values of these environment `variables`."""
    values = (os.environ.get(name, "") for name in variables)
    return [int(value) for value in values if value.isdecimal() and int(value)]


@cache
def has_avx512() -> bool:
    """Return whether BLAS is OpenBLAS with its AVX-512 kernels."""
    architectures = {library.get("architecture") for library in _get_blas_controller().info()}
    return not architectures.isdisjoint({"SkylakeX", "Cooperlake", "SapphireRapids"})


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@cache
def _get_pool(size: int) -> ThreadPoolExecutor:
    """Return the worker pool for a thread count of `size`. Starting one takes 10% of a small SVD."""
    return ThreadPoolExecutor(2 * size - 2, "imgsvd")


if hasattr(os, "register_at_fork"):  # a forked process has none of its parent's threads
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
