"""`ThreadPool`: ordered results, error propagation, cancellation and the default thread count."""

import operator
import threading
import time
from unittest.mock import Mock

import pytest

from mixtura._utils.threads import ThreadPool, _count_allowed_cores


@pytest.fixture(autouse=True)
def clear_core_count():
    _count_allowed_cores.cache_clear()
    yield
    _count_allowed_cores.cache_clear()


def test_map_reduce_merges_in_task_order():
    last_task_started = threading.Event()

    def run_task(index):
        if index == 9:
            last_task_started.set()
        if index == 0:
            assert last_task_started.wait(60)
        return [index]

    with ThreadPool(2) as pool:
        assert pool.map_reduce(run_task, operator.add, 10) == list(range(10))


def test_task_error_propagates_and_workers_exit():
    initial_thread_count = threading.active_count()
    with pytest.raises(ZeroDivisionError), ThreadPool(3) as pool:
        pool.map_reduce(lambda i: 1 / (i - 5), max, 50)
    assert threading.active_count() == initial_thread_count


def test_pool_supports_nested_calls():
    with ThreadPool(2) as pool:
        sums = pool.map_items(lambda n: pool.map_reduce(lambda i: i, operator.add, n), range(1, 30))
    assert sums == [n * (n - 1) // 2 for n in range(1, 30)]


def test_check_cancelled_stops_worker_after_interrupt():
    worker_started = threading.Event()
    worker_finished = threading.Event()

    def run_task(_):
        if threading.current_thread() is threading.main_thread():
            worker_started.wait(10)
            raise KeyboardInterrupt
        worker_started.set()
        for _ in range(1000):
            time.sleep(0.01)
            pool.check_cancelled()
        worker_finished.set()

    with pytest.raises(KeyboardInterrupt), ThreadPool(2) as pool:
        pool.map_items(run_task, [0, 1])
    assert worker_started.is_set()
    assert not worker_finished.is_set()


@pytest.mark.parametrize(
    ("limit", "expected"), [("3", 3), ("2,4", 2), ("99", 8), ("0", 8), ("", 8)]
)
def test_default_thread_count_respects_affinity_and_openmp(limit, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda n: n)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert ThreadPool(None).thread_count == expected
    assert ThreadPool(5).thread_count == 5


def test_default_thread_count_respects_cpu_quota(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert ThreadPool(None).thread_count == 3


def test_cpu_quota_is_read_again_after_one_second(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    thread_counts = []
    for time_seconds, core_count in (10.1, 3), (10.2, 5), (11.1, 5):
        monkeypatch.setattr("time.monotonic", Mock(return_value=time_seconds))
        monkeypatch.setattr("joblib.cpu_count", Mock(return_value=core_count))
        thread_counts.append(ThreadPool(None).thread_count)

    assert thread_counts == [3, 3, 5]


def test_single_task_does_not_read_cpu_quota(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", None)
    with ThreadPool(None) as pool:
        assert pool.map_items(abs, [-1]) == [1]
