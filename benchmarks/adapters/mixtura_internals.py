"""A measurement of peak CPU throughput with SIMD intrinsics, the only internal API used here."""

from functools import partial

import numba
import numpy as np

from benchmarks.timing import time_repeated_calls
from mixtura._jit.intrinsics import get_lane_count, make_zero_vector, multiply_add, sum_lanes

LOOP_COUNT = 10**7


@numba.njit
def _run_fma_chains(template, x, loop_count):
    """Run `loop_count` iterations of six vector FMA chains, in the dtype of `template`.

    Return the number of multiply-adds, and a sum that prevents dead-code elimination. The chains
    are independent, which hides the latency of an FMA, and they fit in registers.
    """
    a = make_zero_vector(template) + x
    b = a + 1
    c = a + 2
    d = a + 3
    e = a + 4
    f = a + 5
    for _ in range(loop_count):
        a = multiply_add(x, a, x)
        b = multiply_add(x, b, x)
        c = multiply_add(x, c, x)
        d = multiply_add(x, d, x)
        e = multiply_add(x, e, x)
        f = multiply_add(x, f, x)
    return 6 * loop_count * get_lane_count(template), sum_lanes(a + b + c + d + e + f)


def measure_peak_throughput(budget_seconds: float) -> float:
    """Return the peak number of float64 multiply-adds per second on one core."""
    timing = time_repeated_calls(
        partial(_run_fma_chains, np.zeros(1), 0.5, LOOP_COUNT), budget_seconds
    )
    operation_count, _ = timing.output
    return operation_count / timing.seconds
