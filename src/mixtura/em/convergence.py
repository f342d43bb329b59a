"""The stopping rule of an EM run."""

import math
from enum import IntEnum
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.signatures import ArrayType
from mixtura._utils.dtypes import RecordArray

# The gain is checked at intervals of this fraction of the iterations so far, up to a maximum.
CHECK_INTERVAL_FRACTION = 1 / 4
MAX_CHECK_INTERVAL = 16
RELAXATION_EXPONENT = 6.0  # of the growth of the tolerance toward `final_tol`
MIN_RELAXATION_ITERATIONS_ON_RESUME = 6.0
# A run stops if its gain between checks is below (incumbent objective − objective) / this divisor.
INCUMBENT_DEFICIT_DIVISOR = 5
# A predicted gain below this fraction of `initial_tol` is sufficient for convergence.
NEGLIGIBLE_GAIN_FRACTION = 1e-2

CONVERGENCE_STATE_DTYPE = np.dtype(
    [
        ("iteration", np.int64),  # of the last accepted model; 0 for the initialization
        ("objective", np.float64),  # of that model
        ("next_check_iteration", np.float64),
        ("last_check_objective", np.float64),
        ("is_m_step_done", np.bool_),  # whether Python has already run the next M-step
        ("is_m_step_valid", np.bool_),  # whether that M-step succeeded
    ],
    align=True,
)
ConvergenceState: TypeAlias = Annotated[RecordArray, ArrayType(CONVERGENCE_STATE_DTYPE, 1)]


class EMStatus(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    MAX_ITER_REACHED = 2
    DEGENERATE = 3


class StoppingCriteria(NamedTuple):
    """The stopping criteria of an EM run. Tolerances are in nats, summed over all rows.

    The tolerance grows from `initial_tol` to `final_tol` over `relaxation_iterations`. A run that
    converges quickly is therefore precise, and a run on a flat objective stops once the remaining
    gain is small relative to sampling noise.
    """

    max_iter: int
    initial_tol: float = 0.0
    final_tol: float = 0.0
    relaxation_iterations: float = 1.0
    incumbent_objective: float = -math.inf  # A run that is unlikely to exceed it stops early.
    # If not NaN, the run stops when one iteration gains less. With 0, it runs to `max_iter`.
    min_gain: float = math.nan

    def get_resumed_criteria(self, iteration_count: int) -> "StoppingCriteria":
        """Return the criteria for resuming a run after `iteration_count` iterations."""
        remaining = self.relaxation_iterations - iteration_count
        return self._replace(
            relaxation_iterations=max(remaining, MIN_RELAXATION_ITERATIONS_ON_RESUME)
        )


@jit
def reset_convergence_state(convergence: ConvergenceState) -> None:
    """Reset the single record in `convergence` to the state before the first E-step."""
    state = convergence[0]
    state["iteration"] = -1
    state["objective"] = math.nan
    state["next_check_iteration"] = 0.0
    state["last_check_objective"] = math.nan
    state["is_m_step_done"] = False
    state["is_m_step_valid"] = False


def create_convergence_state() -> RecordArray:
    """Return an array of one `CONVERGENCE_STATE_DTYPE` record, for a new run."""
    convergence = np.empty(1, CONVERGENCE_STATE_DTYPE)
    reset_convergence_state(convergence)
    return convergence


@jit_internal
@optimize_for_size
def check_convergence(
    convergence: ConvergenceState,
    objective: float,
    predicted_gain: float,
    is_hard: bool,
    criteria: StoppingCriteria,
) -> int:
    """Record in `convergence` an iteration that reached `objective`, and return an `EMStatus`.

    `predicted_gain` is the remaining gain under the quasi-Newton model, or NaN. That model can
    underestimate the gain along a direction of low curvature, so the observed gain between two
    checks must also be below the tolerance of `criteria`.
    """
    state = convergence[0]
    iteration = state["iteration"] + 1
    gain = objective - state["objective"]
    state["iteration"] = iteration
    state["objective"] = objective

    is_relaxing = iteration < criteria.relaxation_iterations
    if is_hard and is_relaxing:
        tolerance = criteria.initial_tol
    else:
        progress = min(1.0, iteration / criteria.relaxation_iterations)
        relaxed_tol = criteria.final_tol * math.pow(progress, RELAXATION_EXPONENT)
        tolerance = max(criteria.initial_tol, relaxed_tol)
    deficit = criteria.incumbent_objective - objective
    tolerance = max(tolerance, deficit / INCUMBENT_DEFICIT_DIVISOR)

    converged = predicted_gain < NEGLIGIBLE_GAIN_FRACTION * criteria.initial_tol
    converged = converged or (is_hard and gain == 0)
    if not math.isnan(criteria.min_gain):
        converged = converged or abs(gain) < criteria.min_gain
    elif iteration >= state["next_check_iteration"]:
        interval_gain = abs(objective - state["last_check_objective"])
        expects_more_gain = is_relaxing and predicted_gain > tolerance
        converged = converged or (interval_gain < tolerance and not expects_more_gain)
        interval = min(CHECK_INTERVAL_FRACTION * iteration + 1.5, MAX_CHECK_INTERVAL)
        state["last_check_objective"] = objective
        state["next_check_iteration"] = iteration + interval

    is_last_iteration = iteration >= criteria.max_iter
    if converged and (is_last_iteration or criteria.min_gain != 0):
        return EMStatus.CONVERGED.value
    return EMStatus.MAX_ITER_REACHED.value if is_last_iteration else EMStatus.RUNNING.value
