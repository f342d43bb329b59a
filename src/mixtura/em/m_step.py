"""The M-step: parameters from sufficient statistics."""

from typing import NamedTuple

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.signatures import Float3D
from mixtura._utils.dtypes import FloatArray
from mixtura._utils.threads import ThreadPool
from mixtura.em.constraints import (
    COVARIANCE_ROW,
    MEAN_ROW,
    WEIGHT_ROW,
    find_fixed_covariance_source,
    is_fixed,
)
from mixtura.em.degeneracy import Regularizer, check_covariances
from mixtura.em.variational import PriorParams, add_prior
from mixtura.model.covariance_estimation import estimate_covariances
from mixtura.model.linalg import (
    add_outer_product,
    fill_precision_cholesky,
    get_diagonal_row,
    scale_and_add,
    sum_values,
)
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics, get_scale_sum
from mixtura.model.structures import CovarianceStructure
from mixtura.model.student import estimate_degrees_of_freedom

EMPTY_COUNT = 1e-8  # A component with a smaller count is empty.
MIN_MEAN_COUNT = 2 * EMPTY_COUNT  # It ensures that some component is large enough to split.
NEGLIGIBLE_COUNT = 1e-20  # below the rounding error of any sum of counts
MIN_ACTIVE_COUNT = 0.5  # Under a prior, a component with a smaller count is unused.
MIN_NOISE_FRACTION = 1e-12  # The noise weight is 1 − Σ weights, which must keep some digits.
# The pseudo-count of a fixed covariance, per row. It determines the factors that are shared.
FIXED_COVARIANCE_WEIGHT = 1e11
PARALLEL_FACTORIZATION_FLOPS = 3e7  # about three times the multiply-adds of the factorizations
# Generalized EM requires only that an iterative M-step increase the objective.
PARTIAL_M_STEP_ITERATIONS = 2
EXACT_M_STEP_ITERATIONS = 1000


class StepParams(NamedTuple):
    """The settings of one iteration, for compiled code. `Problem.step_params` builds it."""

    structure: CovarianceStructure
    is_hard: bool
    ridge: float  # added to every variance, before the structure is imposed
    min_count: float  # The M-step fails for a smaller count, unless the mean is fixed.
    m_step_iterations: int
    has_noise: bool
    fixed: Float3D  # from `FixedParameters.pack_values`
    prior: PriorParams
    pool_scatter: bool


@jit_internal
@optimize_for_size
def _estimate_weights(statistics: Statistics, params: StepParams, out: FloatArray) -> None:
    """Write the mixture weights to `out`. Free weights are proportional to `statistics.counts`."""
    free_count = 0.0
    if params.has_noise:
        total_count = sum_values(statistics.counts) + statistics.noise_count
        free_count = max(statistics.noise_count, MIN_NOISE_FRACTION * total_count)
    free_weight = 1.0
    free_component_count = 0
    for j in range(out.size):
        if is_fixed(params.fixed, j, WEIGHT_ROW):
            free_weight -= params.fixed[j, WEIGHT_ROW, 0]
        else:
            free_count += statistics.counts[j]
            free_component_count += 1
    for j in range(out.size):
        if is_fixed(params.fixed, j, WEIGHT_ROW):
            out[j] = params.fixed[j, WEIGHT_ROW, 0]
        elif free_count > 0:
            out[j] = free_weight * statistics.counts[j] / free_count
        else:
            out[j] = free_weight / free_component_count


@jit
@optimize_for_size
def _estimate_moments(
    statistics: Statistics,
    params: StepParams,
    regularizer: Regularizer,
    previous_covariances: Float3D,
    out: FactorizedParameters,
) -> bool:
    """Write the means and covariances to `out`, and return whether no component is empty.

    `out.weights` receives the counts for the degeneracy check of `_finalize_model`, with 0 for a
    covariance that is not checked.
    """
    counts = statistics.counts
    fixed = params.fixed
    k, d = out.means.shape
    is_variational = params.prior.component_count > 0
    for j in range(k):
        # A quasi-Newton step can yield a negative count, and a prior allows a count of zero.
        if is_variational and counts[j] < 0:
            counts[j] = 0.0
            scale_and_add(statistics.scatter[j], 0.0, 0.0, params.prior.scatter)
    total_count = sum_values(counts)
    if not total_count >= k * MIN_MEAN_COUNT:
        return False
    for j in range(k):
        has_fixed_mean = is_fixed(fixed, j, MEAN_ROW)
        min_count = 0.0 if has_fixed_mean else params.min_count
        if not counts[j] >= min_count:
            return False
        for a in range(d):
            out.means[j, a] = fixed[j, MEAN_ROW, a] if has_fixed_mean else statistics.means[j, a]

    # The counts and scatters with regularization and prior, in memory that is not yet in use.
    augmented_counts = out.weights
    scatter = out.precision_cholesky
    mean_offset = regularizer.workspace
    for j in range(k):
        shrinkage_count = regularizer.shrinkage_counts[j]
        augmented_counts[j] = counts[j] + shrinkage_count
        scale_and_add(scatter[j], 0.0, 1.0, statistics.scatter[j])
        for a in range(d):
            loading = counts[j] * regularizer.diagonal_loading[j, a]
            shrinkage = shrinkage_count * regularizer.shrinkage_target[a]
            ridge = counts[j] * params.ridge  # The shrinkage target includes its own.
            scatter[j, get_diagonal_row(scatter, a), a] += loading + shrinkage + ridge
            mean_offset[a] = statistics.means[j, a] - out.means[j, a]
        if is_fixed(fixed, j, MEAN_ROW):
            add_outer_product(scatter[j], get_scale_sum(statistics, j), mean_offset)
        if is_fixed(fixed, j, COVARIANCE_ROW):
            augmented_counts[j] = FIXED_COVARIANCE_WEIGHT * total_count
            scale_and_add(scatter[j], 0.0, augmented_counts[j], fixed[j, COVARIANCE_ROW:])
    if is_variational:
        add_prior(params.prior, counts, augmented_counts, out.means, scatter, regularizer.workspace)
    for j in range(k):
        if augmented_counts[j] == 0:  # An empty component gets the pooled covariance.
            augmented_counts[j] = NEGLIGIBLE_COUNT
            for other in range(k):
                scale = NEGLIGIBLE_COUNT / sum_values(augmented_counts)
                scale_and_add(scatter[j], 1.0, scale, scatter[other])

    initial_covariances = previous_covariances if len(previous_covariances) else scatter
    estimate_covariances(
        augmented_counts,
        scatter,
        params.structure,
        initial_covariances,
        params.m_step_iterations,
        out.covariances,
    )
    for j in range(k):
        source_index = find_fixed_covariance_source(fixed, params.structure, j)
        if source_index >= 0:
            scale_and_add(out.covariances[j], 0.0, 1.0, fixed[source_index, COVARIANCE_ROW:])
        # A covariance that is fixed, or comes from the prior alone, is not checked.
        skips_degeneracy_check = source_index >= 0 or (
            is_variational and counts[j] < MIN_ACTIVE_COUNT
        )
        out.weights[j] = 0.0 if skips_degeneracy_check else counts[j]
    return True


@jit
@optimize_for_size
def _finalize_model(
    statistics: Statistics, params: StepParams, regularizer: Regularizer, out: FactorizedParameters
) -> bool:
    """Write the weights and any degrees of freedom to `out`; return if it is non-degenerate."""
    is_valid = check_covariances(
        out.weights, out.means, out.covariances, out.precision_cholesky, regularizer
    )
    _estimate_weights(statistics, params, out.weights)
    for j in range(out.degrees_of_freedom.size):
        out.degrees_of_freedom[j] = estimate_degrees_of_freedom(
            statistics.scale_means[j], statistics.log_scale_means[j]
        )
    return is_valid


@jit
@optimize_for_size
def run_m_step(
    statistics: Statistics,
    params: StepParams,
    regularizer: Regularizer,
    previous_covariances: Float3D,
    out: FactorizedParameters,
) -> bool:
    """Write the maximizer of the penalized objective, or the variational posterior, to `out`.

    An iterative estimate starts from `previous_covariances`, unless that array is empty. Returns
    False, and leaves `out` unusable, if a component is empty or degenerate.
    """
    if not _estimate_moments(statistics, params, regularizer, previous_covariances, out):
        return False
    fill_precision_cholesky(out.covariances, out.precision_cholesky)
    return _finalize_model(statistics, params, regularizer, out)


def needs_parallel_factorization(params: StepParams, model: FactorizedParameters) -> bool:
    """Return whether the covariances of `model` are large enough to factorize on threads."""
    k, stored_rows, d = model.covariances.shape
    flops = (k - 1) * stored_rows * stored_rows * d
    return flops > PARALLEL_FACTORIZATION_FLOPS and not params.structure.is_tied


def run_parallel_m_step(
    pool: ThreadPool,
    statistics: Statistics,
    params: StepParams,
    regularizer: Regularizer,
    previous_covariances: FloatArray,
    out: FactorizedParameters,
) -> bool:
    """Return the result of `run_m_step`, with large covariances factorized on the thread `pool`.

    The parameters written to `out` are bit-identical to those of `run_m_step`.
    """
    if not needs_parallel_factorization(params, out):
        return run_m_step(statistics, params, regularizer, previous_covariances, out)
    if not _estimate_moments(statistics, params, regularizer, previous_covariances, out):
        return False

    def factorize_component(j: int) -> None:
        fill_precision_cholesky(out.covariances[j : j + 1], out.precision_cholesky[j : j + 1])

    pool.map_items(factorize_component, range(len(out.weights)))
    return _finalize_model(statistics, params, regularizer, out)
