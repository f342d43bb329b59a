"""Control of the BLAS threads, for code that calls BLAS from the threads of a `ThreadPool`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController  # Only wide data needs it.

    return ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """A process-wide limit of one BLAS thread, which is in force while it has any holder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._limiter: Any = None

    def add_holder(self) -> None:
        with self._lock:
            if not self._holder_count:
                self._limiter = _get_blas_controller().limit(limits=1)
            self._holder_count += 1

    def remove_holder(self) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._limiter.restore_original_limits()

    def reset_after_fork(self) -> None:
        """Release the limit in a child process, which has none of the threads that held it."""
        if self._holder_count:
            self._limiter.restore_original_limits()
        self._lock = threading.Lock()
        self._holder_count = 0


_LIMIT = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LIMIT.reset_after_fork)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS and LAPACK on the calling thread alone, within the `with` block.

    Their results are then independent of the core count, and their idle threads do not busy-wait
    beside those of the pool. Blocks may nest, and may overlap on several threads.
    """
    _LIMIT.add_holder()
    try:
        yield
    finally:
        _LIMIT.remove_holder()
