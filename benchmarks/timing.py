"""Timing functions. Repeated timings report their minimum, because interference only adds time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

MAX_REPEATS = 7
MIN_BATCH_SECONDS = 0.01  # Shorter calls are repeated until their total reaches this duration.
MAX_EXTRA_ITERATIONS = 200  # In a much longer run, a small unregularized fit may collapse.
MIN_DURATION_RATIO = 1.25  # Long run / short run. A smaller ratio may be timing noise.


@dataclass(frozen=True)
class Timing:
    """The duration and the return value of a call."""

    seconds: float
    output: Any = None
    iteration_count: int | None = None  # The number of EM iterations that the library reports.


def time_call(function: Callable[[], Any]) -> Timing:
    """Return the wall-clock duration and the return value of one call of `function`."""
    start_time = time.perf_counter()
    output = function()
    return Timing(time.perf_counter() - start_time, output)


def get_faster_timing(first: Timing, second: Timing) -> Timing:
    """Return whichever of `first` and `second` has the smaller `seconds`."""
    return second if second.seconds < first.seconds else first


def repeat_timing(measure: Callable[[], Timing], budget_seconds: float) -> Timing:
    """Return the fastest of 2 to `MAX_REPEATS` timings that `measure` returns.

    The first call may compile code, so `budget_seconds` starts after it.
    """
    fastest = measure()
    deadline = time.perf_counter() + budget_seconds
    for _ in range(MAX_REPEATS - 1):
        fastest = get_faster_timing(fastest, measure())
        if time.perf_counter() >= deadline:
            break
    return fastest


def time_repeated_calls(function: Callable[[], Any], budget_seconds: float) -> Timing:
    """Return the fastest timing of `function`, repeated for about `budget_seconds`."""
    return repeat_timing(partial(_time_batch, function), budget_seconds)


def _time_batch(function: Callable[[], Any]) -> Timing:
    fastest = time_call(function)
    total_seconds = fastest.seconds
    while total_seconds < MIN_BATCH_SECONDS:
        timing = time_call(function)
        total_seconds += timing.seconds
        fastest = get_faster_timing(fastest, timing)
    return fastest


def time_iteration(run_em: Callable[[int], Timing], budget_seconds: float) -> Timing:
    """Return the marginal duration of an iteration of `run_em`, measured in `budget_seconds`.

    `run_em` takes an iteration count. Subtracting a short run from a long run cancels the setup.
    """
    short_run = repeat_timing(partial(run_em, 1), budget_seconds / 4)
    # A short run costs about two iterations, so the extra iterations take half of the budget.
    extra_count = math.ceil(budget_seconds / short_run.seconds)
    while True:
        extra_count = min(extra_count, MAX_EXTRA_ITERATIONS)
        long_run = repeat_timing(partial(run_em, 1 + extra_count), budget_seconds * 3 / 4)
        has_more_iterations = long_run.iteration_count > short_run.iteration_count
        if has_more_iterations and long_run.seconds > MIN_DURATION_RATIO * short_run.seconds:
            return _compute_marginal_timing(short_run, long_run)
        if extra_count == MAX_EXTRA_ITERATIONS:
            raise RuntimeError(
                f"The duration of {long_run.iteration_count} iterations is within noise of that "
                f"of {short_run.iteration_count}. Use a larger shape."
            )
        extra_count *= 4


def time_fixed_iterations(
    run_em: Callable[[int], Timing], short_count: int, long_count: int, repeat_count: int
) -> Timing:
    """Return the marginal duration of an iteration of `run_em`, with the long run's output.

    The two runs have `short_count` and `long_count` iterations. Each duration is the minimum over
    `repeat_count` repetitions.
    """

    def time_fastest_run(iteration_count: int) -> Timing:
        timings = (run_em(iteration_count) for _ in range(repeat_count))
        return min(timings, key=lambda timing: timing.seconds)

    return _compute_marginal_timing(time_fastest_run(short_count), time_fastest_run(long_count))


def _compute_marginal_timing(short_run: Timing, long_run: Timing) -> Timing:
    extra_count = long_run.iteration_count - short_run.iteration_count
    return Timing((long_run.seconds - short_run.seconds) / extra_count, long_run.output)


def time_interleaved(measures: list[Callable[[], Timing]], round_count: int) -> list[list[float]]:
    """Return the seconds of each of `measures` in each round, with shape (measures, rounds).

    Interleaving exposes all measurements to the same drift in the machine's speed.
    """
    seconds: list[list[float]] = [[] for _ in measures]
    for _ in range(round_count):
        for samples, measure in zip(seconds, measures, strict=True):
            samples.append(measure().seconds)
    return seconds
