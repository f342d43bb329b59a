"""Protection of loading and compilation against SIGINT, fork and interpreter exit."""

import atexit
import logging  # noqa: F401, as its fork handler must run after ours: Numba takes its lock.
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

LOADER_LOCK = threading.RLock()  # Held while a kernel is looked up, compiled or linked.
# A fork waits for these in order, as a child would inherit a lock that is never released. Append
# to the list only while holding `LOADER_LOCK`.
FORK_LOCKS = [LOADER_LOCK]

_is_exiting = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _DeferringHandler:
    """A SIGINT handler that records the signal, to deliver it to `original_handler` later."""

    def __init__(self, original_handler: Callable[[int, FrameType | None], Any]) -> None:
        self.original_handler = original_handler
        self.is_pending = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self.is_pending = True

    def deliver_pending(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.original_handler(signal.SIGINT, sys._getframe())


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT until `check_cancelled` is called, or the context exits.

    A `KeyboardInterrupt` would leave Numba half imported. LLVM also calls back into Python, and
    discards an exception that is raised in such a callback.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not (_is_main_thread() and callable(handler)):
        yield
        return
    deferring_handler = _DeferringHandler(handler)
    signal.signal(signal.SIGINT, deferring_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deferring_handler.deliver_pending()


def check_cancelled() -> None:
    """Deliver a deferred SIGINT to the main thread, or end another thread at interpreter exit."""
    if _is_main_thread():
        handler = signal.getsignal(signal.SIGINT)
        if isinstance(handler, _DeferringHandler):
            handler.deliver_pending()
    elif _is_exiting:
        sys.exit()


@atexit.register
def _wait_for_loader() -> None:
    """Wait until no thread is loading. After an interrupt, a worker in LLVM would crash at exit."""
    global _is_exiting
    _is_exiting = True
    with LOADER_LOCK:
        pass


def _acquire_fork_locks() -> None:
    for lock in FORK_LOCKS:
        lock.acquire()


def _release_fork_locks() -> None:
    for lock in reversed(FORK_LOCKS):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_acquire_fork_locks,
        after_in_parent=_release_fork_locks,
        after_in_child=_release_fork_locks,
    )
