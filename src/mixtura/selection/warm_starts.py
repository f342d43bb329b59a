"""Initializations from the run of a neighboring model, which has another structure or another k."""

from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.dispatch import select_backend, write_row_outputs
from mixtura.backends.packing import pack_factorized_parameters
from mixtura.backends.protocol import Output
from mixtura.distribution.conditioning import impute_conditional_means
from mixtura.em.initialization import Initialization, initialize_from_statistics
from mixtura.em.m_step import EMPTY_COUNT
from mixtura.em.problem import Problem
from mixtura.em.regularization import reinitialize_empty_components
from mixtura.model.statistics import create_empty_statistics
from mixtura.model.structures import VARYING
from mixtura.search.merging import compute_complete_data_losses, find_merge_targets
from mixtura.search.random_starts import initialize_from_random_rows
from mixtura.search.split_merge import apply_merges
from mixtura.search.subsampling import (
    adjust_for_missing_values,
    choose_sample_size,
    compute_log_densities,
)
from mixtura.selection.scoring import ScoredRun
from mixtura.selection.tuning import (
    BIRTH_EVALUATION_ROWS,
    BIRTH_PROPOSAL_COUNT,
    MAX_LOG_VOLUME_REDUCTION,
    SMALL_BIRTH_PENALTY,
    SOFT_COUNT_TOLERANCE,
)

MAX_LOG_DENSITY_RATIO = 80  # The exponential of this value, and of its negative, is a float32.


def initialize_from_run_statistics(
    problem: Problem, source_run: ScoredRun, k: int, attempt: int = 0
) -> Initialization:
    """Return an initialization for `problem` by an M-step on the responsibilities of `source_run`.

    If `source_run` has fewer than `k` components, the widest components are split. Each value of
    `attempt` selects different splits.
    """
    statistics = create_empty_statistics(problem.get_covariance_shape(k))
    layout = statistics.layout
    source = source_run.unpenalized_statistics if layout.is_diagonal else source_run.full_statistics
    if source.counts.sum() < SOFT_COUNT_TOLERANCE:  # The noise component has all the rows.
        rng = np.random.default_rng(attempt)
        sample = problem.dataset.sample_rows(choose_sample_size(problem, k), rng)
        return initialize_from_random_rows(problem.with_subsample(sample), k, rng)

    source_k = source_run.k
    statistics = statistics._replace(noise_count=source.noise_count)
    statistics.counts[:source_k] = source.counts
    statistics.means[:source_k] = source.means
    statistics.scatter[:source_k] = layout.convert_matrices(source.scatter)
    if k > source_k:
        is_empty = statistics.counts < EMPTY_COUNT
        reinitialize_empty_components(statistics, is_empty, problem.column_scales, attempt)
    return initialize_from_statistics(problem, statistics)


def initialize_by_merging(
    problem: Problem, source_run: ScoredRun, attempt: int = 0
) -> Initialization:
    """Return an initialization for `problem` by merging two components of `source_run`.

    Each component is paired with its merge target. The pairs are sorted by the complete-data
    log-likelihood that a merge loses, and `attempt` is an index into that order. `source_run` must
    have the layout of `problem`.
    """
    targets = find_merge_targets(source_run.result.model).tolist()
    pairs = np.array(sorted({(min(j, target), max(j, target)) for j, target in enumerate(targets)}))
    losses = compute_complete_data_losses(source_run.result.model, pairs)
    pair_index = np.argsort(losses, kind="stable")[attempt % len(pairs)]
    return apply_merges(problem, source_run.result, pairs[[pair_index]])


class Birth(NamedTuple):
    """The result of a birth move: an initialization with one added component, and its gain."""

    initialization: Initialization
    estimated_gain: float  # in the log-likelihood of all rows, before any EM iteration


def initialize_by_birth(problem: Problem, source_run: ScoredRun, rng: np.random.Generator) -> Birth:
    """Return a birth move that adds the best of several proposed components to `source_run`.

    The first proposal is centered on the row with the lowest density, and the others on random
    rows. Each has the covariance of its row's component, scaled down if volumes may vary.
    `source_run` must have the structure of `problem`.
    """
    dataset = problem.dataset
    model = source_run.result.model
    packed_model = source_run.packed_mixture
    stride = dataset.shape[0] // BIRTH_EVALUATION_ROWS + 1
    block = dataset.read_block(slice(None, None, stride))
    n, d = block.rows.shape
    log_densities = compute_log_densities(block, packed_model)

    row_draws, volume_draws = rng.random((2, BIRTH_PROPOSAL_COUNT))
    row_indices = (row_draws * n).astype(np.intp)
    variances = problem.column_statistics.robust_variances
    row_indices[0] = adjust_for_missing_values(log_densities, variances, block).argmin()
    means = np.ascontiguousarray(block.rows[row_indices])
    if block.missing_per_row:
        means = impute_conditional_means(means, packed_model)
    mean_block = DataBlock(means)
    parents = select_backend(mean_block, packed_model).evaluate_rows(
        mean_block, packed_model.without_noise, Output.ASSIGNMENTS
    )

    max_reduction = MAX_LOG_VOLUME_REDUCTION if problem.structure.volume == VARYING else 0.0
    volume_ratios = np.exp(volume_draws * -max_reduction)
    scales = (volume_ratios ** (1 / d))[:, None, None]  # of the standard deviations
    weights = model.weights[parents] * np.sqrt(volume_ratios) / 2
    weights[0] = 1 / n
    proposals = pack_factorized_parameters(
        weights,
        means,
        model.precision_cholesky[parents] / scales,
        dataset.dtype,
        degrees_of_freedom=model.select_components(parents).degrees_of_freedom,
    )
    log_joint = np.empty((n, BIRTH_PROPOSAL_COUNT))
    write_row_outputs(block, proposals, Output.LOG_JOINT, log_joint)
    gains = _estimate_birth_gains(problem, log_joint - log_densities[:, None], weights)
    best_index = gains.argmax()

    new_model = model.select_components([*range(source_run.k), parents[best_index]])
    scale = scales[best_index]
    new_model.weights[-1] = weights[best_index]
    new_model.weights[:] /= 1 + weights[best_index]
    new_model.means[-1] = means[best_index]
    new_model.covariances[-1] *= scale * scale
    new_model.precision_cholesky[-1] /= scale
    initialization = Initialization(
        model=new_model,
        regularizer=problem.limits.create_regularizer(source_run.k + 1),
        reinitialization_count=0,
    )
    return Birth(initialization, estimated_gain=float(gains[best_index]) * dataset.shape[0] / n)


def _estimate_birth_gains(
    problem: Problem, log_ratios: FloatArray, weights: FloatArray
) -> FloatArray:
    """Return the gain in log-likelihood from adding each of m proposals to a mixture.

    Args:
        problem: The problem, which sets the minimum row count of a component.
        log_ratios: The (n, m) values of ln(w N(x) / p(x)), for the density p of the mixture.
        weights: The (m,) weights w of the proposals, before all weights are renormalized.
    """
    clipped_log_ratios = np.fmax(np.fmin(log_ratios, MAX_LOG_DENSITY_RATIO), -MAX_LOG_DENSITY_RATIO)
    row_gains = np.log(1 + np.exp(clipped_log_ratios.astype(np.float32)))
    gains: FloatArray = row_gains.sum(0) - len(log_ratios) * np.log1p(weights)
    if not problem.structure.is_tied:
        # A component with too few rows is degenerate. Only a far outlier outweighs this penalty.
        row_counts = np.minimum(row_gains, 1).sum(0)
        gains[row_counts < problem.limits.min_covariance_rows] -= SMALL_BIRTH_PENALTY
    return gains
