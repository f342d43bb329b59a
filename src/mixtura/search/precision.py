"""The search in float32, which halves the cost of a pass and suffices to rank optima."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from mixtura.data.dataset import ALL_ROWS
from mixtura.em.final_run import run_to_convergence
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.em.regularization import InsufficientPrecisionError
from mixtura.search.tuning import MIN_FLOAT32_ENTROPY, MIN_FLOAT32_STEP_FLOPS, MIN_FLOAT32_VALUES

Result = TypeVar("Result")

FLOAT32 = np.dtype(np.float32)
MAX_SQUARED_OFFSET = 1e6  # of a median in robust standard deviations; it leaves four digits.
VARIANCE_RANGE = (1e-20, 1e20)  # within which sums of squares neither underflow nor overflow


def _is_float32_sufficient(problem: Problem) -> bool:
    statistics = problem.column_statistics
    min_variances = VARIANCE_RANGE[0] + np.square(statistics.medians) / MAX_SQUARED_OFFSET
    is_resolved = statistics.robust_variances > min_variances
    return bool((is_resolved & (statistics.variances < VARIANCE_RANGE[1])).all())


def run_in_float32(function: Callable[[Problem], Result], problem: Problem) -> Result:
    """Return `function(problem)`, with the rows in float32 if that has enough precision."""
    is_faster = (
        problem.dataset.dtype != FLOAT32 and math.prod(problem.dataset.shape) > MIN_FLOAT32_VALUES
    )
    # The pass over inexact values is always in float64.
    if is_faster and not problem.dataset.has_inexact_values and _is_float32_sufficient(problem):
        # A value that overflows makes the log-likelihood infinite, which raises the error.
        with suppress(InsufficientPrecisionError), np.errstate(over="ignore", invalid="ignore"):
            dataset = problem.dataset.with_dtype(FLOAT32)
            if dataset.shape[0] <= dataset.max_rows_in_memory:  # Cast the rows only once.
                dataset = dataset.select_rows(ALL_ROWS)
            return function(problem.with_dataset(dataset))
    return function(problem)


def converge_short_run(problem: Problem, result: EMResult, tol: float | None) -> EMResult:
    """Return the short run `result`, continued on `problem` until it converges to `tol`.

    If iterations are expensive and the clusters overlap, which makes convergence slow, most of
    them run in float32.
    """
    statistics = result.statistics
    is_slow = statistics.entropy > MIN_FLOAT32_ENTROPY * statistics.counts.sum()
    is_expensive = problem.estimate_step_flops(len(result.model.weights)) > MIN_FLOAT32_STEP_FLOPS
    is_batch_float64 = problem.dataset.dtype != FLOAT32 and not problem.sgd
    if not (is_slow and is_expensive and is_batch_float64 and tol is None):
        return run_to_convergence(problem, result, tol)
    result = run_in_float32(partial(run_to_convergence, initialization=result, tol=None), problem)
    return run_to_convergence(problem, result, None, len(result.history))
