"""An interruptible thread pool whose results do not depend on the number of threads."""

import operator
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import numpy as np

from mixtura._utils.validation import check_integer

Item = TypeVar("Item")
Result = TypeVar("Result")

POLL_INTERVAL_SECONDS = 0.1  # On Windows, Ctrl-C cannot interrupt a wait.
THREAD_NAME = "mixtura"
# The pool that started the current thread.
_CURRENT_POOL = ContextVar["ThreadPool | None"]("current_pool", default=None)


@lru_cache(maxsize=1)
def _count_allowed_cores(time_seconds: int) -> int:
    """Return the number of cores that CPU affinity and a CPU quota allow.

    Reading the quota takes longer than a small EM run, so it is read once for each `time_seconds`.
    """
    import joblib  # Slow to import, and a single task does not need the count.

    core_count: int = joblib.cpu_count()
    return core_count


def count_usable_cores() -> int:
    """Return the number of cores that CPU affinity, a CPU quota and OMP_NUM_THREADS allow."""
    core_count = _count_allowed_cores(int(time.monotonic()))
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # It may be a list.
    if limit.isdecimal() and int(limit) > 0:
        return min(core_count, int(limit))
    return core_count


def prefetch_items(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items` up to the first None, while a background thread computes the next one."""
    with ThreadPoolExecutor(1, THREAD_NAME) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def _resolve_future(future: Future[Result], function: Callable[[], Result]) -> None:
    """Store the result or the exception of `function` in `future`, unless `future` is cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class ThreadPool:
    """A pool of `thread_count` threads: the calling thread, and workers started on first use.

    The workers are joined when the `with` block exits, so forking after a library call is safe.
    After Ctrl-C they are not joined. They are daemon threads, unlike those of `ThreadPoolExecutor`,
    so they do not delay interpreter exit.
    """

    def __init__(self, thread_count: int | None) -> None:
        if thread_count is not None:
            thread_count = check_integer("threads", thread_count, 1)
        self._thread_count = thread_count
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops a worker.
        self._parent: ThreadPool | None = None  # Set if a task of another pool created this one.
        self._worker_count = 0
        self._is_busy = False
        self._is_cancelled = False

    @property
    def thread_count(self) -> int:
        """The number of threads. The default is resolved lazily, as counting cores reads files."""
        if self._thread_count is None:
            self._thread_count = count_usable_cores()
        return self._thread_count

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, (self.thread_count,)

    def __enter__(self) -> Self:
        self._parent = _CURRENT_POOL.get()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._is_cancelled = True
        self._queue.put(None)
        if exception_type is None or issubclass(exception_type, Exception):
            for thread in self._threads:
                thread.join()

    def _start_thread(self, function: Callable[[], None]) -> None:
        context = copy_context()
        context.run(_CURRENT_POOL.set, self)
        thread = threading.Thread(
            target=context.run, args=[function], name=THREAD_NAME, daemon=True
        )
        thread.start()
        self._threads.append(thread)

    def _run_worker(self) -> None:
        while job := self._queue.get():
            job()
        self._queue.put(None)  # Stops the next worker.

    def _submit_to_workers(
        self, function: Callable[[], None], worker_count: int
    ) -> list[Future[None]]:
        futures = [Future[None]() for _ in range(worker_count)]
        for future in futures:
            self._queue.put(partial(_resolve_future, future, function))
        while self._worker_count < worker_count:
            self._worker_count += 1
            self._start_thread(self._run_worker)
        return futures

    def check_cancelled(self) -> None:
        """Raise KeyboardInterrupt if this pool or a parent pool has been cancelled.

        Long tasks must call this periodically, because Ctrl-C reaches only the main thread.
        """
        if self._is_cancelled:
            raise KeyboardInterrupt
        if self._parent is not None:
            self._parent.check_cancelled()

    def run_interruptibly(self, function: Callable[[], Result], enabled: bool = True) -> Result:
        """Return `function()`, run on another thread so that compiled code cannot delay Ctrl-C.

        `function` is called directly if `enabled` is false or the caller is not the main thread.
        """
        if not enabled or threading.current_thread() is not threading.main_thread():
            return function()
        future = Future[Result]()
        self._start_thread(partial(_resolve_future, future, function))
        while not future.done():
            wait([future], POLL_INTERVAL_SECONDS)
        return future.result()

    def _run_on_threads(self, function: Callable[[], None], max_thread_count: int) -> None:
        """Run `function` concurrently on up to `max_thread_count` threads, including the caller.

        A worker that has not started when the caller's invocation returns is skipped.
        """
        if self._is_busy or self.thread_count == 1:  # In a nested call, the workers are occupied.
            function()
            return
        self._is_busy = True
        futures = self._submit_to_workers(function, min(self.thread_count, max_thread_count) - 1)
        try:
            function()
        except KeyboardInterrupt:
            self._is_cancelled = True
            raise
        finally:
            started_futures = [future for future in futures if not future.cancel()]
            if not self._is_cancelled:
                wait(started_futures)
            self._is_busy = False
        self.check_cancelled()
        for future in started_futures:
            future.result()

    def map_reduce(
        self,
        task: Callable[[int], Result],
        merge: Callable[[Result, Result], Result],
        task_count: int,
    ) -> Result:
        """Return `reduce(merge, map(task, range(task_count)))`, with the tasks run in parallel."""
        if task_count == 1:
            return task(0)
        lock = threading.Lock()
        results: dict[int, Result] = {}  # Entry 0 accumulates the first `merged_count` results.
        claimed_count = 0
        merged_count = 1

        def claim_task_index() -> int:
            nonlocal claimed_count
            self.check_cancelled()
            with lock:
                claimed_count += 1
                return claimed_count - 1

        def run_tasks() -> None:
            nonlocal claimed_count, merged_count
            try:
                while (index := claim_task_index()) < task_count:
                    result = task(index)
                    with lock:
                        results[index] = result
                        while 0 in results and merged_count in results:
                            results[0] = merge(results[0], results.pop(merged_count))
                            merged_count += 1
            finally:  # After an error or Ctrl-C, the other threads stop at their next task.
                with lock:
                    claimed_count = task_count

        self._run_on_threads(run_tasks, task_count)
        return results[0]

    def map_items(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `function(item)` for each of `items`, in order."""
        if not items:
            return []
        return self.map_reduce(lambda i: [function(items[i])], operator.iadd, len(items))

    def map_with_rng(
        self,
        function: Callable[[Item, np.random.Generator], Result],
        items: Sequence[Item],
        rng: np.random.Generator,
    ) -> list[Result]:
        """Return `function(item, item_rng)` for each of `items`. `rng` seeds each `item_rng`."""
        if len(items) == 1:
            return [function(items[0], rng)]
        seeds = rng.integers(2**63, size=len(items)).tolist()
        return self.map_items(
            lambda i: function(items[i], np.random.default_rng(seeds[i])), range(len(items))
        )
