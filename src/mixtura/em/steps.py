"""The EM iteration: fully compiled for a single block, and with `run_e_step` for larger data."""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.signatures import Float1D, Float2D, Int1D
from mixtura.backends.packing import (
    PackedMixture,
    allocate_packed_mixture,
    fill_component_densities,
    fill_packed_mixture,
)
from mixtura.backends.simd.backend import accumulate_statistics_into
from mixtura.backends.simd.tiles import StridedBlock, to_strided_block
from mixtura.data.dataset import Dataset
from mixtura.em.constraints import ModelConstraints
from mixtura.em.convergence import (
    NEGLIGIBLE_GAIN_FRACTION,
    ConvergenceState,
    EMStatus,
    StoppingCriteria,
    check_convergence,
    reset_convergence_state,
)
from mixtura.em.degeneracy import Regularizer, apply_penalties
from mixtura.em.e_step import estimate_e_step_flops, run_e_step
from mixtura.em.lbfgs import (
    LBFGSState,
    LineSearchState,
    apply_step,
    backtrack_step,
    reset_line_search,
    start_line_search,
    update_search_direction,
)
from mixtura.em.m_step import (
    MIN_NOISE_FRACTION,
    StepParams,
    needs_parallel_factorization,
    run_m_step,
    run_parallel_m_step,
)
from mixtura.em.variational import PriorParams, compute_variational_terms
from mixtura.model.linalg import copy_values, sum_values
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics, create_empty_statistics, replace_totals
from mixtura.model.structures import CovarianceStructure

MAX_FLOPS_PER_CALL = 2e9  # about 50 ms. Python can handle Ctrl-C only between compiled calls.
STEP_OVERHEAD_FLOPS = 1e5  # the cost of an iteration without any rows
# The fraction of the noise count that a quasi-Newton step must retain. EM increases a much smaller
# count too slowly.
MIN_RETAINED_NOISE_FRACTION = 0.05


class EMState(NamedTuple):
    """The mutable state of an EM run. Iterations modify its arrays in place."""

    model: FactorizedParameters  # for the next E-step
    next_model: FactorizedParameters  # the plain EM step from the last accepted model
    flat_parameters: Float2D  # (2, size) the memory of `model` and of `next_model`
    step_params: StepParams
    regularizer: Regularizer
    criteria: StoppingCriteria
    convergence: ConvergenceState
    lbfgs: LBFGSState
    accelerate: bool
    has_iterative_m_step: bool


class IterationResults(NamedTuple):
    status: int  # an `EMStatus`
    statistics: Statistics  # of the last E-step
    objectives: list[float]  # of each accepted model


@jit
@optimize_for_size
def iterate_em(
    state: EMState,
    packed_model: PackedMixture,
    buffers: Statistics,
    penalty: float,
    block: StridedBlock,
    objectives: Float1D,
) -> tuple[int, int, float, float, float]:
    """Iterate EM on `block` until `state.criteria` are met or the `objectives` buffer is full.

    If `block` is empty, the caller has run the E-step, whose results are `buffers` and `penalty`.
    Returns the `EMStatus`, the number of objectives written, and the log-likelihood, entropy and
    noise count of the last E-step.
    """
    params = state.step_params
    progress = state.convergence[0]
    initial_iteration = progress["iteration"]
    statistics = buffers
    while True:
        if block.row_count:
            penalty = pack_model(state.model, params.prior, state.regularizer, packed_model)
            statistics = _run_block_e_step(block, packed_model, params, buffers)
        objective = statistics.log_likelihood - penalty
        loss = progress["objective"] - objective
        if _is_step_rejected(state.lbfgs.line_search, loss):
            backtrack_step(state.lbfgs, loss)
            status = EMStatus.RUNNING.value
        else:
            status = _run_m_step_and_check_convergence(state, statistics, objective, loss)
        if status == EMStatus.RUNNING:
            _advance_model(state, statistics)

        count = progress["iteration"] - initial_iteration
        if count:
            objectives[count - 1] = progress["objective"]
        if status != EMStatus.RUNNING or objectives.size <= max(count, 1):
            return (
                status,
                count,
                statistics.log_likelihood,
                statistics.entropy,
                statistics.noise_count,
            )


@jit
@optimize_for_size
def pack_model(
    model: FactorizedParameters, prior: PriorParams, regularizer: Regularizer, out: PackedMixture
) -> float:
    """Pack `model` into `out`. Return the penalty to subtract from the E-step's log-likelihood."""
    divergence = 0.0
    if prior.component_count:
        divergence = compute_variational_terms(prior, model, out.log_normalizers)
        fill_component_densities(model.means, model.precision_cholesky, out)
    else:
        fill_packed_mixture(model.weights, model.means, model.precision_cholesky, out)
    return divergence + apply_penalties(out.log_normalizers, model.precision_cholesky, regularizer)


@jit_internal
def _run_block_e_step(
    block: StridedBlock, packed_model: PackedMixture, params: StepParams, buffers: Statistics
) -> Statistics:
    """Return the sufficient statistics of `block` under `packed_model`, stored in `buffers`."""
    log_likelihood, entropy, noise_count = accumulate_statistics_into(
        block, packed_model, params.is_hard, params.pool_scatter, buffers
    )
    return replace_totals(buffers, log_likelihood, entropy, noise_count)


@jit
def _is_step_rejected(line_search: LineSearchState, loss: float) -> bool:
    """Return whether the last step was a quasi-Newton step whose `loss` is positive or NaN."""
    return bool(line_search[0]["step_length"] > 0 and not loss <= 0)


@jit_internal
def _run_m_step_and_check_convergence(
    state: EMState, statistics: Statistics, objective: float, loss: float
) -> int:
    """Accept `state.model`, write the M-step to `state.next_model`, and return the `EMStatus`.

    `statistics` and `objective` are those of `state.model`, and `loss` is the decrease in the
    objective since the last accepted model.
    """
    params = state.step_params
    progress = state.convergence[0]
    is_valid = progress["is_m_step_valid"]
    if not progress["is_m_step_done"]:
        previous = state.model.covariances
        is_valid = run_m_step(statistics, params, state.regularizer, previous, state.next_model)
    progress["is_m_step_done"] = False

    predicted_gain = math.nan
    negligible_gain = NEGLIGIBLE_GAIN_FRACTION * state.criteria.initial_tol
    if progress["iteration"] == 0 and abs(loss) < negligible_gain:
        predicted_gain = abs(loss)  # The initialization is a fixed point, so L-BFGS is not needed.
    elif is_valid and state.lbfgs.history_size:
        predicted_gain = update_search_direction(
            state.lbfgs,
            progress["iteration"] + 1,
            statistics,
            state.model,
            state.next_model,
            state.regularizer.diagonal_loading,
            params.has_noise,
        )
        # The moments can be stationary while an iterative M-step still increases the objective.
        if state.has_iterative_m_step and -loss > predicted_gain:
            predicted_gain = -loss
    status = check_convergence(
        state.convergence, objective, predicted_gain, params.is_hard, state.criteria
    )
    if not is_valid and progress["iteration"] < state.criteria.max_iter:
        status = EMStatus.DEGENERATE.value
    elif status == EMStatus.RUNNING:
        if loss > 0 and params.ridge > 0:  # The ridge has decreased the objective.
            state.lbfgs.line_search[0]["is_disabled"] = True
        start_line_search(state.lbfgs, state.accelerate and predicted_gain > 0)
    return status


@jit_internal
def _advance_model(state: EMState, statistics: Statistics) -> None:
    """Replace `state.model` by a valid quasi-Newton iterate, or else by `state.next_model`.

    The arrays of `statistics` are overwritten.
    """
    params = state.step_params
    total_count = sum_values(statistics.counts) + statistics.noise_count
    min_noise_count = (
        MIN_RETAINED_NOISE_FRACTION * statistics.noise_count - MIN_NOISE_FRACTION * total_count
    )
    while apply_step(state.lbfgs, statistics):
        noise_count = total_count - sum_values(statistics.counts)
        if not params.has_noise or noise_count > min_noise_count:
            extrapolated = replace_totals(statistics, 0.0, 0.0, noise_count)
            previous = state.next_model.covariances
            if run_m_step(extrapolated, params, state.regularizer, previous, state.model):
                return
        backtrack_step(state.lbfgs, math.nan)
    copy_values(state.flat_parameters[0], state.flat_parameters[1])


def run_em_iterations(
    state: EMState, dataset: Dataset, constraints: ModelConstraints
) -> IterationResults:
    """Advance `state` on `dataset`, and return the status, the statistics and the objectives.

    Runs at least one iteration, and at most the number that `MAX_FLOPS_PER_CALL` allows.
    """
    params = state.step_params
    shape = state.model.covariances.shape
    packed_model = allocate_packed_mixture(
        shape,
        dataset.dtype,
        constraints.noise_box,
        constraints.component_classes,
        state.model.degrees_of_freedom,
    )
    block = None
    if not dataset.has_inexact_values:  # The compiled loop has only the backend for exact rows.
        block = dataset.get_single_block(estimate_e_step_flops(dataset, shape))
    if block:  # Python overhead would dominate an iteration on a single block.
        penalty = 0.0
        statistics = create_empty_statistics(shape, state.model.degrees_of_freedom.size > 0)
        step_flops = estimate_step_flops(dataset, shape, params.structure)
        max_count = min(int(MAX_FLOPS_PER_CALL / step_flops), state.criteria.max_iter + 1)
        objectives = np.empty(1 + max_count)
    else:
        block = dataset.read_block(slice(0))
        penalty = pack_model(state.model, params.prior, state.regularizer, packed_model)
        statistics = run_e_step(dataset, packed_model, params.is_hard, params.pool_scatter)
        objectives = np.empty(1)
        if needs_parallel_factorization(params, state.model):
            _run_m_step_on_threads(state, dataset, statistics, penalty)
    status, count, log_likelihood, entropy, noise_count = iterate_em(
        state, packed_model, statistics, penalty, to_strided_block(block), objectives
    )
    statistics = statistics._replace(
        log_likelihood=log_likelihood, entropy=entropy, noise_count=noise_count
    )
    return IterationResults(status, statistics, objectives[:count].tolist())


def _run_m_step_on_threads(
    state: EMState, dataset: Dataset, statistics: Statistics, penalty: float
) -> None:
    """Run the next M-step of `iterate_em` on `dataset.pool`, and record the result in `state`."""
    progress = state.convergence[0]
    loss = progress["objective"] - (statistics.log_likelihood - penalty)
    if _is_step_rejected(state.lbfgs.line_search, loss):
        return
    progress["is_m_step_valid"] = run_parallel_m_step(
        dataset.pool,
        statistics,
        state.step_params,
        state.regularizer,
        state.model.covariances,
        state.next_model,
    )
    progress["is_m_step_done"] = True


@jit
@optimize_for_size
def run_replicate_batch(
    state: EMState,
    packed_model: PackedMixture,
    buffers: Statistics,
    block: StridedBlock,
    weights: Float2D,
    initial_parameters: Float1D,
    objectives: Float1D,
    out_parameters: Float2D,
    statuses: Int1D,
) -> bool:
    """Run EM on `block` with each row of `weights`, starting at the flat `initial_parameters`.

    Only replicates whose entry of `statuses` is RUNNING are run, and their flat results are written
    to `out_parameters`. Returns whether all have stopped. If the `objectives` buffer fills first,
    the result is False, and another call resumes the runs.
    """
    for i in range(len(weights)):
        if statuses[i] != EMStatus.RUNNING:
            continue
        reweighted = StridedBlock(
            block.values,
            block.row_count,
            block.row_stride,
            block.column_stride,
            block.labels,
            weights[i],
            block.has_missing,
        )
        statuses[i] = iterate_em(state, packed_model, buffers, 0.0, reweighted, objectives)[0]
        if statuses[i] == EMStatus.RUNNING:
            return False
        copy_values(out_parameters[i], state.flat_parameters[1])
        copy_values(state.flat_parameters[0], initial_parameters)
        reset_convergence_state(state.convergence)
        reset_line_search(state.lbfgs)
    return True


def estimate_step_flops(
    dataset: Dataset, shape: tuple[int, ...], structure: CovarianceStructure
) -> float:
    """Return the approximate multiply-adds of one EM iteration on `dataset`.

    The covariances have the array shape `shape` and the constraints `structure`.
    """
    k, stored_rows, d = shape
    # The cost of the M-step is expressed as additional rows.
    equivalent_rows = dataset.shape[0] + 100 + 6 * stored_rows
    row_flops = estimate_e_step_flops(dataset, shape)
    rotation_flops = k * d * d * (1000 + 80 * d) if structure.requires_rotation else 0
    return STEP_OVERHEAD_FLOPS + equivalent_rows * row_flops + rotation_flops
