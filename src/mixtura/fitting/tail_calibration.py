"""The estimation of a `TailCalibration` from the leave-one-out scores of training rows."""

import math
from functools import lru_cache

import numpy as np

from mixtura._utils.blas import limit_blas_threads
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray, IntArray
from mixtura._utils.records import replace
from mixtura.backends.dispatch import write_row_outputs
from mixtura.backends.packing import pack_factorized_parameters
from mixtura.backends.protocol import Output
from mixtura.backends.tails import DistanceLaws, Patterns
from mixtura.distribution.calibration import (
    MAX_STORED_VALUE,
    TailCalibration,
    list_exceedance_counts,
)
from mixtura.distribution.distances import NO_VECTOR, DistanceEvaluator
from mixtura.distribution.mixture import Mixture
from mixtura.em.constraints import GOLDEN_RATIO_CONJUGATE
from mixtura.em.initialization import EMResult
from mixtura.em.leave_one_out import (
    MIN_COMPLEMENT,
    Assignment,
    Estimation,
    compute_factor_inflations,
    estimate_elasticity,
    fill_masses,
    fill_new_distances,
    finalize_laws,
    score_new_distances,
)
from mixtura.em.problem import Problem
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.model.factors import split_factors
from mixtura.model.layouts import get_diagonals

# The sample has this share of the rows, within the limits.
SAMPLE_FRACTION = 1 / 24
MIN_SAMPLE_SIZE = 1024
MAX_SAMPLE_SIZE = 8192
MIN_WIDE_SAMPLE_SIZE = 256  # if the memory limit for samples allows fewer rows
SMALL_LEVERAGE = 0.02  # Below this mean, every row is given the mean number of copies.
# With fewer columns, a distance varies too much for the error of a slope to matter.
MIN_ELASTICITY_COLUMNS = 32
ELASTICITY_SAMPLE_SIZE = 15  # for each component
MIN_REGULARIZED_SHARE = 0.01  # of a variance. If all shares are smaller, they are not stored.
NO_EXCLUSIONS = np.empty((0, 0), np.bool_)


@lru_cache(maxsize=4)
def _list_sample_indices(row_count: int, sample_size: int) -> IntArray:
    """Return an index from each of `sample_size` strata of the rows, without any period."""
    bounds = np.arange(sample_size + 1) * row_count // sample_size
    fractions = np.arange(sample_size) * GOLDEN_RATIO_CONJUGATE % 1
    return np.asarray(bounds[:-1] + (fractions * np.diff(bounds)).astype(np.intp))


def _read_sample(problem: Problem, k: int) -> DataBlock:
    """Return a deterministic sample of the expanded rows of `problem`, in float64."""
    dataset = problem.dataset.with_dtype(FLOAT64)
    n = dataset.expanded_row_count
    sample_size = max(int(n * SAMPLE_FRACTION), MIN_SAMPLE_SIZE)
    duplication_factor = problem.limits.duplication_factor
    if duplication_factor > 1 and duplication_factor * k * dataset.shape[1] > SMALL_LEVERAGE * n:
        sample_size = n  # Each row's copies must be counted.
    sample_size = min(sample_size, MAX_SAMPLE_SIZE)
    if sample_size > MIN_WIDE_SAMPLE_SIZE and dataset.max_rows_in_memory < dataset.shape[0]:
        sample_size = min(sample_size, max(dataset.max_rows_in_memory, MIN_WIDE_SAMPLE_SIZE))
    if n <= sample_size:
        return dataset.expand_frequency_weights().read_block()
    indices = dataset.map_expanded_indices(_list_sample_indices(n, sample_size))
    return dataset.select_single_copies(indices).read_block()


def _compute_omitted_weights(problem: Problem, block: DataBlock) -> FloatArray:
    """Return the (n,) weights that leave the fit with the rows of `block`; empty if all are 1.

    If duplicates are not independent observations, all copies of a row leave together.
    """
    duplication_factor = problem.limits.duplication_factor
    if duplication_factor == 1:
        return NO_VECTOR if block.weights is None else block.weights.copy()
    weights = np.ones(len(block.rows)) if block.weights is None else block.weights
    if len(weights) < problem.dataset.expanded_row_count:
        return duplication_factor * weights
    rows = np.ascontiguousarray(block.rows)
    _, groups = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)
    return np.asarray(np.bincount(groups, weights)[groups], np.float64)


def _describe_estimation(
    prepared_fit: PreparedFit, problem: Problem, result: EMResult, block: DataBlock
) -> Estimation:
    """Return how the parameters of `result` depend on the rows, of which `block` is a sample."""
    spec = problem.spec
    k, d = result.model.means.shape
    config = prepared_fit.config
    is_fixed = np.zeros((k, 2), np.bool_)
    if config.max_iter == 0 and isinstance(config.init, Mixture):
        is_fixed[:] = True
    elif fixed := spec.constraints.fixed:
        is_fixed[: len(fixed.means)] = np.c_[fixed.has_mean, fixed.has_covariance]
    covariance_count = mean_count = 0.0
    if spec.is_variational:
        sharing_count = k if spec.prior.has_shared_covariance else 1
        covariance_count = spec.prior.degrees_of_freedom / sharing_count
        mean_count = spec.prior.mean_precision
    observed_fraction = 1.0
    if block.missing_per_row:
        column_counts = (~np.isnan(block.rows)).sum(0)
        observed_fraction = column_counts @ column_counts / column_counts.sum() / len(block.rows)
    return Estimation(
        spec.structure if d > 1 else spec.structure.to_simplest_equivalent(k, d),
        result.statistics.counts,
        result.regularizer.shrinkage_counts,
        result.regularizer.shrinkage_target,
        covariance_count,
        mean_count,
        is_fixed,
        observed_fraction,
    )


def _compute_variance_shares(problem: Problem, result: EMResult) -> FloatArray | None:
    """Return `TailCalibration.variance_shares` for the columns of `problem`."""
    loading = result.regularizer.diagonal_loading
    if not (problem.spec.ridge or np.count_nonzero(loading)):
        return None
    added_shares = (loading + problem.spec.ridge) / get_diagonals(result.model.covariances)
    return None if added_shares.max() < MIN_REGULARIZED_SHARE else np.maximum(1 - added_shares, 0)


def _describe_assignment(problem: Problem, weights: FloatArray, block: DataBlock) -> Assignment:
    """Return how `problem` assigns the rows of `block` to components with the (k,) `weights`."""
    k = len(weights)
    spec = problem.spec
    noise_log_densities = NO_VECTOR
    if spec.has_noise:
        lower, upper = spec.constraints.noise_box[:2]
        log_volumes = np.where(np.isnan(block.rows), 0, np.log(upper - lower)).sum(1)
        noise_log_densities = np.log(max(1 - weights.sum(), 0)) - log_volumes
    is_excluded = NO_EXCLUSIONS
    if block.labels is not None:
        classes = spec.constraints.component_classes
        labels = block.labels[:, None]
        is_excluded = (labels != np.r_[classes, len(classes) : k + 1]) & (labels >= 0)
        if spec.has_noise:
            noise_log_densities[is_excluded[:, k]] = -np.inf
        is_excluded = is_excluded[:, :k].copy()
    row_weights = _compute_omitted_weights(problem, block)
    return Assignment(row_weights, is_excluded, noise_log_densities, spec.is_hard)


def _estimate_pooling_count(problem: Problem, result: EMResult) -> float:
    """Return the pseudo-count of the pooled specific variances in the factor model `result`.

    It follows from the number of parameters that the pooling saves.
    """
    k, factor_count, d = split_factors(result.model.covariances)[1].shape
    unpooled_count = replace(problem.spec, factor_count=factor_count).count_parameters(k, d)
    saved_count = unpooled_count - result.count_parameters(problem, k)
    amount = min(max(saved_count / max((k - 1) * (d - 1), 1), 0.0), 1 - MIN_COMPLEMENT)
    return float(result.statistics.counts.mean()) * amount / (1 - amount)


@limit_blas_threads()
def _compute_new_factor_distances(
    problem: Problem,
    result: EMResult,
    block: DataBlock,
    distances: FloatArray,
    masses: FloatArray,
    estimation: Estimation,
) -> FloatArray:
    """Return the leave-one-out values of the (n, k) `distances` of `block`, in a factor model."""
    model = result.model
    counts = estimation.counts * estimation.observed_fraction
    pooling_count = _estimate_pooling_count(problem, result)
    variance_shares = counts * (1 + pooling_count / counts.sum()) / (counts + pooling_count)
    new_distances = distances.copy()
    for j in np.flatnonzero(masses.any(0) & ~estimation.is_fixed.all(1)).tolist():
        indices = np.flatnonzero(masses[:, j])
        rows = block.rows[indices]
        whitening = model.precision_cholesky[j]
        if block.missing_per_row:
            component = pack_factorized_parameters(
                np.ones(1), model.means[j : j + 1], whitening[None], FLOAT64
            )
            incomplete_block = DataBlock(rows.copy(), missing_per_row=block.missing_per_row)
            write_row_outputs(incomplete_block, component, Output.IMPUTED_VALUES, rows)
        rows -= model.means[j]
        rows *= split_factors(whitening)[0]
        rates = np.minimum(masses[indices, j] / counts[j], 1)
        covariance_rates, variance_share = rates, variance_shares[j]
        if problem.spec.shares_factors:
            covariance_rates, variance_share = rates * (counts[j] / counts.sum()), 1.0
        inflations = compute_factor_inflations(
            rows, whitening, covariance_rates, variance_share, estimation.observed_fraction
        )
        if problem.spec.shares_factors:  # The mean is still that of the component's own rows.
            inflations *= np.square((1 - covariance_rates) / np.maximum(1 - rates, MIN_COMPLEMENT))
        new_distances[indices, j] *= inflations
        new_distances[indices[rates > 1 - MIN_COMPLEMENT], j] = MIN_COMPLEMENT**-2
    return new_distances


@limit_blas_threads()
def _adjust_shrunk_slopes(
    result: EMResult,
    block: DataBlock,
    inflations: FloatArray,
    masses: FloatArray,
    patterns: Patterns,
    laws: DistanceLaws,
) -> None:
    """Measure how the `laws` of shrunk full covariances depend on the number of observed columns.

    That has no closed form. The laws of complete rows stay the same. `inflations` are the (n, k)
    ratios δ'/δ of `block`, and nothing changes unless its rows are complete and exact.
    """
    if len(patterns.observed_counts) > 1:
        return
    components = masses.argmax(1)
    for j in np.flatnonzero(result.regularizer.shrinkage_counts).tolist():
        indices = np.flatnonzero(components == j)
        if not len(indices):
            continue
        indices = indices[:: math.ceil(len(indices) / ELASTICITY_SAMPLE_SIZE)]
        offsets = block.rows[indices] - result.model.means[j]
        elasticity = estimate_elasticity(
            offsets, result.model.precision_cholesky[j], inflations[indices, j]
        )
        m = patterns.column_counts[0, j]
        if 0 < elasticity < m / 2:  # Otherwise the row alone determines the covariance.
            precision = laws.intercepts[j] + laws.slopes[j] * m
            laws.intercepts[j] = precision * elasticity
            laws.slopes[j] = precision * (1 - elasticity) / m


@lru_cache(maxsize=64)
def _list_neighbor_indices(row_count: int) -> tuple[IntArray, IntArray]:
    """Return the indices of the two sorted rows between which each stored quantile lies."""
    indices = row_count - list_exceedance_counts(row_count).astype(np.intp)
    return indices - 1, indices


def _compute_quantiles(
    problem: Problem, scores: FloatArray, weights: FloatArray | None
) -> tuple[int, FloatArray]:
    """Return the effective row count, and the quantiles of `scores` that a calibration stores.

    `scores` and `weights` are those of a sample from `problem`. `scores` may be sorted in place.
    """
    n = len(scores)
    duplication_factor = problem.limits.duplication_factor
    if weights is None and duplication_factor == 1:
        scores.sort()
        lower_indices, upper_indices = _list_neighbor_indices(n)
        return n, (scores[lower_indices] + scores[upper_indices]) / 2
    order = np.argsort(scores)
    weights = np.full(n, 1 / n) if weights is None else weights[order] / weights.sum()
    copy_count = 1 + (duplication_factor - 1) * n / problem.dataset.expanded_row_count
    n = max(round(1 / float(weights @ weights) / copy_count), 1)
    ranks = n * (weights.cumsum() - weights / 2)
    return n, np.interp(n - list_exceedance_counts(n), ranks, scores[order])


def _split_laws(values: FloatArray) -> DistanceLaws:
    return DistanceLaws(values[0], values[1], values[2], values[3])  # Unpacking is slower.


@np.errstate(all="ignore")
def estimate_tail_calibration(
    prepared_fit: PreparedFit, problem: Problem, result: EMResult, order: IntArray
) -> TailCalibration | None:
    """Return the calibration of `result`, for all input columns and the components in `order`.

    The result is None if the scores of the training rows overflow.
    """
    model = result.model
    nu = model.degrees_of_freedom
    block = _read_sample(problem, len(order))
    reduction = prepared_fit.column_reduction
    transforms = prepared_fit.config.observation.transforms
    if transforms is not None and reduction:
        transforms = tuple(transforms[column] for column in reduction.kept_columns)
    shares = _compute_variance_shares(problem, result)
    evaluator = DistanceEvaluator(model, transforms, shares)
    distances, patterns = evaluator.compute_distances(block)

    masses = np.empty(distances.shape)
    fill_masses(
        distances, patterns, nu, _describe_assignment(problem, model.weights, block), masses
    )
    estimation = _describe_estimation(prepared_fit, problem, result, block)
    if problem.spec.has_factors:
        new_distances = _compute_new_factor_distances(
            problem, result, block, distances, masses, estimation
        )
    else:
        new_distances = np.empty(distances.shape)
        fill_new_distances(
            block.rows, distances, masses, patterns, evaluator.components, estimation, new_distances
        )
    if problem.structure.is_tied and problem.spec.ridge:
        # The omitted row also leaves the covariance of the other components, which matters if only
        # a small ridge spans its direction.
        increments = (new_distances - distances).max(1, keepdims=True)
        new_distances = np.where(masses > 0, new_distances, distances + increments)
    law_values = np.empty((len(DistanceLaws._fields), len(order)))
    log_densities = np.empty(len(masses))
    score_new_distances(
        distances, new_distances, masses, patterns, nu, estimation, law_values, log_densities
    )
    evaluator.add_log_jacobians(block, log_densities)

    laws = _split_laws(law_values)
    if block.rows.shape[1] >= MIN_ELASTICITY_COLUMNS and not estimation.structure.is_diagonal:
        _adjust_shrunk_slopes(result, block, new_distances / distances, masses, patterns, laws)
    if len(patterns.observed_counts) == 1:  # The surprisal is monotone, so the quantiles suffice.
        row_count, quantiles = _compute_quantiles(problem, -log_densities, block.weights)
        quantiles = evaluator.compute_surprisals(-quantiles, patterns, laws)
        quantiles.sort()
    else:
        surprisals = evaluator.compute_surprisals(log_densities, patterns, laws)
        row_count, quantiles = _compute_quantiles(problem, surprisals, block.weights)
    stored_values = np.empty(law_values.shape)
    magnitude = finalize_laws(laws, estimation, order, stored_values)
    if not magnitude + sum(quantiles.tolist()) < MAX_STORED_VALUE:
        return None
    if shares is not None:
        shares = shares[order]
        if reduction:
            kept_shares, shares = shares, np.ones((len(order), len(reduction.origin)))
            shares[:, reduction.kept_columns] = kept_shares
    return TailCalibration(_split_laws(stored_values), shares, row_count, quantiles)
