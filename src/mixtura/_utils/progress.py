"""A progress bar that appears only after a delay, so that short fits print nothing."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from mixtura._utils.formatting import is_stderr_terminal
from mixtura._utils.validation import check_boolean

DELAY_SECONDS = 1.0

Item = TypeVar("Item")


def _get_delay_seconds(progress: bool | None) -> float:
    """Return the delay before the bar appears for the `progress` argument; infinity disables it."""
    if progress is not None:
        return 0.0 if check_boolean("progress", progress) else math.inf
    is_interactive = is_stderr_terminal() or "ipykernel" in sys.modules
    return DELAY_SECONDS if is_interactive else math.inf


class ProgressBar:
    """A thread-safe counter that is displayed on standard error.

    If `progress` is None, the bar appears after `DELAY_SECONDS`, only in a terminal or a notebook.
    """

    def __init__(
        self, progress: bool | None, title: str, unit: str, total: int | None = None
    ) -> None:
        self._display_time = time.monotonic() + _get_delay_seconds(progress)
        self._tqdm_options = {"desc": title, "unit": unit, "total": total}
        self._count = 0
        self._lock = threading.Lock()
        self._tqdm_bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tqdm_bar is not None:
            self._tqdm_bar.close()

    def refresh_display(self, _: int) -> None:
        """Redraw the bar. This is the iteration callback if the bar does not count iterations."""
        self.add_count(0)

    def track_items(self, items: Iterable[Item], get_size: Callable[[Item], int]) -> Iterator[Item]:
        """Yield `items`, and add `get_size(item)` to the count after each is consumed."""
        for item in items:
            yield item
            self.add_count(get_size(item))

    def add_count(self, count: int) -> None:
        """Advance the bar by `count` units."""
        with self._lock:
            self._count += count
            if time.monotonic() < self._display_time:
                return
            if self._tqdm_bar is None:
                from tqdm import tqdm  # It is slow to import, and most fits end before the delay.

                self._tqdm_bar = tqdm(**self._tqdm_options, leave=False, miniters=0)
            self._tqdm_bar.update(self._count - self._tqdm_bar.n)
