import os
import threading
from contextlib import nullcontext

import pytest
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from imgsvd.utils import threads
from imgsvd.utils.progress import report_progress_to
from imgsvd.utils.threads import get_thread_count, map_threaded, set_process_threads


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """An isolated environment without thread limits."""
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_map_threaded_is_serial_with_one_blas_thread():
    with threadpool_limits(1):
        assert set(map_threaded(lambda _: threading.get_ident(), range(3), 10**9)) == {threading.get_ident()}


def test_map_threaded_keeps_order_and_restores_limit_after_error():
    with threadpool_limits(2):
        before = threadpool_info()
        assert map_threaded(lambda x: 1 / x, [1, 2, 4], 10**9) == [1, 0.5, 0.25]
        with pytest.raises(ZeroDivisionError):
            map_threaded(lambda x: 1 / x, [1, 0, 4], 10**9)
        assert threadpool_info() == before


def test_map_threaded_supports_nesting():
    def sum_range(count):
        return sum(map_threaded(abs, range(count), 10**9))

    with threadpool_limits(2):
        assert map_threaded(sum_range, range(40), 10**9) == [count * (count - 1) // 2 for count in range(40)]


def test_nested_map_threaded_is_serial_while_outer_items_are_pending(monkeypatch, environment):
    get_pool, pool_requests = threads._get_pool, []
    monkeypatch.setattr(threads, "_get_pool", lambda size: pool_requests.append(size) or get_pool(size))
    environment["IMGSVD_THREADS"] = "2"
    assert map_threaded(lambda item: sum(map_threaded(abs, [item, -item])), range(9)) == [*range(0, 18, 2)]
    assert len(pool_requests) <= 3  # the outer call, and at most the last item of each of its threads


def test_map_threaded_uses_threads_without_controllable_blas(monkeypatch, environment):
    monkeypatch.setattr(
        threads, "_get_blas_controller", lambda: ThreadpoolController().select(user_api="none")
    )
    monkeypatch.setattr(threads, "count_available_cores", lambda: 2)
    barrier = threading.Barrier(2, timeout=10)
    assert sorted(map_threaded(lambda _: barrier.wait(), range(2))) == [0, 1]
    environment["VECLIB_MAXIMUM_THREADS"] = "1"
    assert get_thread_count() == 1


@pytest.mark.parametrize(
    ("variables", "count"), [({}, 4), ({"OMP_NUM_THREADS": "3"}, 3), ({"IMGSVD_THREADS": "2"}, 2)]
)
def test_set_process_threads_respects_user_limit(environment, variables, count):
    environment.update(variables)
    set_process_threads(4)
    assert (get_thread_count(), environment["OPENBLAS_NUM_THREADS"]) == (count, "1")


def test_map_threaded_reports_every_step():
    reports = []
    with threadpool_limits(2), report_progress_to(lambda *report: reports.append(report)):
        map_threaded(abs, range(5), label="rows")
    assert reports == [("rows", done, 5) for done in range(6)]


def test_map_threaded_applies_per_thread_limit_in_pool_threads(monkeypatch, environment):
    class OpenMPController(threading.local):
        thread_count = 5

        def limit(self, limits):
            self.thread_count = limits
            return nullcontext()

    controller, barrier = OpenMPController(), threading.Barrier(2, timeout=10)
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: controller)
    environment["IMGSVD_THREADS"] = "5"

    def read_limit(_):
        barrier.wait()
        return controller.thread_count

    assert map_threaded(read_limit, range(2)) == [1, 1]
