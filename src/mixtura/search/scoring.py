"""The penalized score that ranks the EM runs of one model.

The likelihood is unbounded at degenerate solutions, so the search maximizes, in nats,

    score = LL − V − Q − C − W − D − O

- LL is the log-likelihood, including the penalty for any diagonal loading.
- V is the gain from fitting the shape of a discrete or clipped column within one population.
- Q is the gain of narrow Gaussians from the quantization of the other columns.
- C is the gain of spurious components from their collapse.
- W is the gain from large sampling weights, which depends on the design effect.
- D is the penalty for empty and spurious components.
- O is the optimism of the unshared covariances, or the prior's penalty in a variational fit.

LL − V − Q − C − W is the adjusted log-likelihood. "Ranking score" in docs/algorithms.md defines
each term.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit, optimize_for_size
from mixtura._jit.signatures import Float1D, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray
from mixtura.em.e_step import count_effective_rows, run_e_step
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.em.recording import compute_min_point_mass_count
from mixtura.em.regularization import find_level_loading
from mixtura.em.variational import compute_variational_terms
from mixtura.model.layouts import get_diagonals
from mixtura.model.linalg import (
    compute_noise_variance_fraction,
    get_diagonal_row,
    get_first_stored_column,
)
from mixtura.model.parameters import FactorizedParameters
from mixtura.search.populations import find_populations
from mixtura.search.recording_gain import compute_recording_gains
from mixtura.search.tuning import (
    DEGENERACY_BASE_COUNT,
    DEGENERACY_ROWS_PER_NAT,
    DEGENERACY_ROWS_PER_PARAMETER,
    MAX_SELECTION_BIAS_DIMENSION,
    MAX_UNPENALIZED_DESIGN_EFFECT,
    MIN_OUTLIER_SQUARED_DISTANCE,
    NEGLIGIBLE_QUANTIZATION_RATIO,
    OUTLIER_SQUARED_DISTANCE_PER_COLUMN,
    SELECTION_BIAS_FACTOR,
    SINGULAR_LOADING_FACTOR,
    SPURIOUS_COMPONENT_PENALTY,
    SPURIOUS_VARIANCE_RATIO,
)


def compute_penalized_score(problem: Problem, result: EMResult) -> float:
    """Return the score, in nats, that ranks `result` among runs on `problem`. Higher is better."""
    if problem.spec.is_variational:
        complexity_penalty = _compute_prior_penalty(problem, result)
    else:
        complexity_penalty = _estimate_covariance_optimism(problem, result)
    log_likelihood = compute_adjusted_log_likelihood(problem, result)
    return log_likelihood - compute_degeneracy_penalty(problem, result) - complexity_penalty


def compute_adjusted_log_likelihood(problem: Problem, result: EMResult) -> float:
    """Return LL − V − Q − C − W for `result`, in nats."""
    log_likelihood = compute_nondegenerate_log_likelihood(problem, result)
    if problem.recordings:
        log_likelihood -= compute_recording_gains(problem, result).total
    return log_likelihood


def compute_nondegenerate_log_likelihood(problem: Problem, result: EMResult) -> float:
    """Return the log-likelihood of `result` minus its degenerate gains, LL − Q − C − W, in nats."""
    log_likelihood = result.statistics.log_likelihood
    log_likelihood -= compute_design_effect_penalty(problem, result)
    log_likelihood -= _compute_quantization_gain(problem, result) + compute_level_grid_gain(problem)
    if result.regularizer.is_active:
        log_likelihood += _compute_baseline_loading_penalty(problem, result)
        log_likelihood -= _compute_collapse_gain(problem, result)
    return float(log_likelihood)


# Degenerate components (C and D)


class Degeneracies(NamedTuple):
    """Boolean masks of the components and variances that are determined by regularization."""

    is_shrunk: NDArray[np.bool_]  # (k,) The component has too few rows.
    # (k, d) The variance of the column, conditional on the preceding columns, is mainly loading.
    is_singular: NDArray[np.bool_]
    is_collapsed: NDArray[np.bool_]  # (k, d) The marginal variance is mainly loading too.
    is_point_mass: NDArray[np.bool_]  # (k,) The component is singular at a frequent value.
    # (k, d) The component is on one level or pile of a population that has other components.
    is_confined: NDArray[np.bool_]

    @property
    def is_spurious(self) -> NDArray[np.bool_]:
        """The (k,) mask of the shrunk, confined or singular components, except point masses."""
        is_singular = self.is_singular.any(1) & ~self.is_point_mass
        return self.is_shrunk | self.is_confined.any(1) | is_singular


def find_degeneracies(problem: Problem, result: EMResult) -> Degeneracies:
    """Return the masks of the shrunk, singular and collapsed components of `result`."""
    counts = result.statistics.counts
    thresholds = SINGULAR_LOADING_FACTOR * result.regularizer.diagonal_loading
    is_singular = (_compute_conditional_variances(result) < thresholds) & (counts > 0)[:, None]
    is_collapsed = is_singular & (get_diagonals(result.model.covariances) < thresholds)

    # A level within a population is no point mass, and V removes the gain from a collapse onto it.
    is_level = find_level_loading(problem, result.regularizer)
    is_confined = is_level & is_collapsed
    if is_confined.any():
        labels = find_populations(problem, result).labels
        is_confined &= (np.bincount(labels)[labels] > 1)[:, None]
    for a, recording in problem.recordings.items():
        is_at_level = recording.is_at_level(result.model.means[:, a], np.sqrt(thresholds[:, a]))
        is_level[:, a] |= is_collapsed[:, a] & is_at_level
    is_singular &= ~is_level
    is_collapsed &= ~is_level

    is_point_mass = is_singular.any(1) & (counts >= compute_min_point_mass_count(counts.sum()))
    for j, column in zip(*np.nonzero(is_collapsed & is_point_mass[:, None]), strict=True):
        value = result.model.means[j, column]
        is_point_mass[j] &= problem.column_statistics.is_frequency_peak(column, value)
    return Degeneracies(
        is_shrunk=result.regularizer.required_shrinkage_counts > 0,
        is_singular=is_singular,
        is_collapsed=is_collapsed,
        is_point_mass=is_point_mass,
        is_confined=is_confined,
    )


def compute_degeneracy_penalty(problem: Problem, result: EMResult) -> float:
    """Return D, the penalty in nats for empty or spurious components of `result`; 0 if none.

    D is large but finite, so that a run with a component for a far outlier can still rank first.
    """
    counts = result.statistics.counts
    degenerate_count = 0 if problem.spec.is_variational else len(counts) - np.count_nonzero(counts)
    if result.regularizer.is_active:
        degenerate_count += np.count_nonzero(find_degeneracies(problem, result).is_spurious)
    if not degenerate_count:
        return 0.0
    duplication_factor = problem.limits.duplication_factor
    distinct_rows = counts.sum() / duplication_factor
    parameter_count = problem.structure.count_parameters(1, problem.dataset.shape[1])
    penalty = (
        SPURIOUS_COMPONENT_PENALTY * (DEGENERACY_BASE_COUNT + degenerate_count)
        + min(parameter_count, distinct_rows / DEGENERACY_ROWS_PER_PARAMETER)
        + distinct_rows / DEGENERACY_ROWS_PER_NAT
    )
    return float(duplication_factor * penalty)


def _compute_conditional_variances(result: EMResult) -> FloatArray:
    """Return the (k, d) variances in `result` of each column, given the preceding columns."""
    return get_diagonals(result.model.precision_cholesky) ** -2.0


def _compute_log_variance_deficits(result: EMResult) -> FloatArray:
    """Return max(ln(average / τ²), 0) for the (k, d) conditional variances τ² of `result`."""
    variances = _compute_conditional_variances(result)
    log_ratios = np.log(result.average_over_components(variances)) - np.log(variances)
    deficits: FloatArray = np.maximum(log_ratios, 0)
    return deficits


def _compute_collapse_gain(problem: Problem, result: EMResult) -> float:
    """Return C, the log-likelihood that spurious components of `result` gain by collapse.

    The gain is in nats, relative to components with the average conditional variances.
    """
    degeneracies = find_degeneracies(problem, result)
    deficits = _compute_log_variance_deficits(result)
    # Duplicates of a few rows count as many rows, so the shrinkage is negligible.
    is_narrow = degeneracies.is_shrunk[:, None] & (deficits > math.log(SPURIOUS_VARIANCE_RATIO))
    total_deficits = np.where(degeneracies.is_singular | is_narrow, deficits, 0.0).sum(1)
    spurious_counts = np.where(degeneracies.is_spurious, result.statistics.counts, 0.0)
    return float(0.5 * spurious_counts @ total_deficits)


def is_far_outlier(squared_distance: float, row_count: float, d: int) -> bool:
    """Return whether a row at the Mahalanobis `squared_distance` is a far outlier.

    A far outlier substantially inflates a variance of its component, which has `row_count` rows and
    `d` columns.
    """
    threshold = max(row_count / 2, MIN_OUTLIER_SQUARED_DISTANCE)
    return squared_distance > threshold + OUTLIER_SQUARED_DISTANCE_PER_COLUMN * d


@jit
@optimize_for_size
def bound_squared_distance(model: FactorizedParameters, box: Float2D) -> float:
    """Return an upper bound of the squared Mahalanobis distances within the (2, d) `box`.

    The bound holds for every component of `model`.
    """
    k, d = model.means.shape
    max_squared_distance = 0.0
    for j in range(k):
        factor = model.precision_cholesky[j]
        squared_distance = 0.0
        for a in range(d):
            max_residual = 0.0
            for b in range(get_first_stored_column(factor, a), a + 1):
                max_offset = max(model.means[j, b] - box[0, b], box[1, b] - model.means[j, b])
                max_residual += abs(factor[get_diagonal_row(factor, a), b]) * max_offset
            squared_distance += max_residual * max_residual
        max_squared_distance = max(max_squared_distance, squared_distance)
    return max_squared_distance


# Quantization (Q)


def _list_discrete_columns(problem: Problem) -> list[int]:
    return [a for a, recording in problem.recordings.items() if recording.is_discrete]


def _compute_log_grid_sums(variance_ratios: FloatArray) -> FloatArray:
    """Return ln Σ of Gaussian densities over a grid, for variances relative to step²/12.

    By the Poisson summation formula, a narrow Gaussian density sums to more than 1 over a grid.
    """
    return np.asarray(np.log1p(2 * np.exp(-(np.pi**2) / 6 * variance_ratios)))


def compute_level_grid_gain(problem: Problem) -> float:
    """Return the log-likelihood that a single Gaussian gains from the discrete columns' grids.

    Every run has this part of Q. V removes any further gain in those columns.
    """
    columns = _list_discrete_columns(problem)
    if not columns:
        return 0.0
    statistics = problem.column_statistics
    variance_ratios = statistics.variances[columns] / statistics.min_variances[columns]
    return problem.dataset.total_weight * float(_compute_log_grid_sums(variance_ratios).sum())


def _compute_quantization_gain(problem: Problem, result: EMResult) -> float:
    """Return the log-likelihood that narrow components of `result` gain from quantized columns."""
    regularizer = result.regularizer
    variances = get_diagonals(result.model.covariances)
    if not np.count_nonzero(variances < NEGLIGIBLE_QUANTIZATION_RATIO * regularizer.min_variances):
        return 0.0
    # Where the loading reaches `min_variances`, the loading penalty already offsets the gain.
    is_unloaded = regularizer.min_variances > regularizer.diagonal_loading
    is_unloaded[:, _list_discrete_columns(problem)] = False  # V covers these.
    variance_ratios = variances / np.where(is_unloaded, regularizer.min_variances, np.inf)
    log_grid_sums = _compute_log_grid_sums(variance_ratios)
    # A rare indicator's column variance can be below step²/12, so the floor is the smaller of the
    # two. The gain from a variance below the floor is removed.
    column_statistics = problem.column_statistics
    floors = np.minimum(column_statistics.quantization_variances, column_statistics.variances)
    row_gains = log_grid_sums + 0.5 * np.log(np.maximum(floors / variances, 1))
    return float((result.statistics.counts @ np.where(is_unloaded, row_gains, 0.0)).sum())


def _compute_baseline_loading_penalty(problem: Problem, result: EMResult) -> float:
    """Return the part of the loading penalty of `result` that a single Gaussian also incurs."""
    column_statistics = problem.column_statistics
    shared_loading = np.minimum(
        result.regularizer.diagonal_loading.min(0), column_statistics.quantization_variances
    )
    log_ratios = np.log1p(shared_loading / column_statistics.variances)
    log_ratios[_list_discrete_columns(problem)] = 0  # V covers these.
    return float(0.5 * result.statistics.counts.sum() * log_ratios.sum())


# Sampling weights (W)


def compute_design_effect_penalty(problem: Problem, result: EMResult) -> float:
    """Return W, the log-likelihood that components of `result` gain from large sampling weights.

    Sampling weights are scaled so that the design effect Σw²/Σw is 1 over all rows. In a component
    dominated by a few rows with large weights, the design effect is larger and multiplies the
    optimism (Rao and Scott 1981), so the component's BIC penalty is increased in proportion. W also
    removes the gain from below-average variances in components with few effective rows.
    """
    dataset = problem.dataset
    if not dataset.has_sampling_weights:
        return 0.0
    counts = result.statistics.counts
    min_reliable_rows = problem.limits.min_reliable_rows
    _, max_weight = dataset.weight_range  # an upper bound of every design effect
    has_small_weights = max_weight <= MAX_UNPENALIZED_DESIGN_EFFECT
    if has_small_weights and counts.min() >= min_reliable_rows * max_weight:
        return 0.0
    row_counts = count_effective_rows(dataset, result.pack_model(problem), problem.spec.is_hard)
    design_effects = counts / np.maximum(row_counts, 1.0)
    excess_effects = np.maximum(design_effects - MAX_UNPENALIZED_DESIGN_EFFECT, 0)
    parameters_per_component = problem.count_parameters(len(counts)) / len(counts)
    bic_penalty = 0.5 * parameters_per_component * math.log(max(dataset.total_weight, 1.0))
    total_deficits = _compute_log_variance_deficits(result).sum(1)
    has_few_rows = row_counts < min_reliable_rows
    collapse_gain = 0.5 * counts[has_few_rows] @ total_deficits[has_few_rows]
    return float(bic_penalty * excess_effects.sum() + collapse_gain)


# Optimism (O)


@jit
@optimize_for_size
def estimate_block_optimism(row_count: float, q: float, inflation: float, block_size: int) -> float:
    """Return the optimism, in nats, of a covariance block estimated from `row_count` rows.

    For N rows in q dimensions, the log-determinant of the sample covariance is biased downward by
    about Σ ln(N / (N − 1 − t)) over t = 1, …, q (Bartlett's decomposition), evaluated here as an
    integral. An empirical term adds the selection bias of a search for nearly collinear rows.

    Args:
        row_count: The number of distinct rows, N.
        q: The effective dimension, which is `block_size` unless the covariance is shrunk.
        inflation: The ratio of the count including shrinkage pseudo-observations to the row count.
        block_size: The number of columns of the block.
    """
    # The integral runs over N − 1 − t, from t = q + ½ to t = ½.
    lower_limit = max(row_count - q - 1.5, 0.5)
    upper_limit = lower_limit + q
    log_det_bias = q * (1 + math.log1p(1.5 / upper_limit)) - lower_limit * math.log1p(
        q / lower_limit
    )
    capped_size = min(block_size, MAX_SELECTION_BIAS_DIMENSION)
    selection_bias = SELECTION_BIAS_FACTOR * q * capped_size / (lower_limit + 1.5)
    return inflation * (upper_limit + 1.5) / 2 * log_det_bias + selection_bias


@jit
@optimize_for_size
def _fill_component_optimisms(
    counts: Float1D,
    row_counts: Float1D,
    precision_cholesky: Float3D,
    shrinkage_counts: Float1D,
    shrinkage_target: Float1D,
    blocks: tuple[int, int],
    out: Float1D,
) -> None:
    """Write to `out` the optimism of each covariance, given its distinct `row_counts`.

    `blocks` is the count and the size of the independent blocks of a covariance.
    """
    block_count, block_size = blocks
    d = len(shrinkage_target)
    for j in range(len(out)):
        q = float(block_size)
        inflation = 1.0
        if shrinkage_counts[j]:
            count = counts[j] + 1e-9
            trace = 0.0  # tr(Σ⁻¹Ψ)
            for a in range(d):
                trace += compute_noise_variance_fraction(precision_cholesky[j], a, shrinkage_target)
            target_fraction = trace / d * shrinkage_counts[j] / (count + shrinkage_counts[j])
            q = block_size * max(1 - target_fraction, 0.0)
            inflation = 1 + shrinkage_counts[j] / max(count, 1.0)
        out[j] = block_count * estimate_block_optimism(row_counts[j], q, inflation, block_size)


def _estimate_component_optimisms(
    problem: Problem, result: EMResult, row_counts: FloatArray
) -> FloatArray:
    """Return the optimism of each covariance of `result`, given its (k,) distinct `row_counts`."""
    optimisms = np.empty(len(row_counts))
    _fill_component_optimisms(
        result.statistics.counts,
        row_counts,
        result.model.precision_cholesky,
        result.regularizer.shrinkage_counts,
        result.regularizer.shrinkage_target,
        problem.structure.get_component_blocks(result.model.means.shape[1]),
        optimisms,
    )
    return optimisms


def _estimate_covariance_optimism(problem: Problem, result: EMResult) -> float:
    """Return O, the optimism of the covariances of `result` in nats; 0 if they are tied."""
    if problem.structure.is_tied:
        return 0.0
    counts = result.statistics.counts
    limits = problem.limits
    if problem.is_importance_sampled:
        sampled_counts = _count_sampled_rows(problem, result)
        row_counts = sampled_counts * limits.observed_fraction
        optimisms = _estimate_component_optimisms(problem, result, row_counts)
        # The factor 2: the out-of-sample loss on the represented rows equals the in-sample gain.
        return 2 * float((counts / sampled_counts) @ optimisms)
    duplication_factor = limits.duplication_factor
    row_counts = counts * limits.observed_fraction / duplication_factor
    optimisms = _estimate_component_optimisms(problem, result, row_counts)
    return float(duplication_factor * sum(optimisms.tolist()))


def _count_sampled_rows(problem: Problem, result: EMResult) -> FloatArray:
    """Return the (k,) unweighted row counts of the components of `result`, at least 1e-300."""
    unweighted = problem.dataset.load_into_memory().replace_arrays(weights=None)
    statistics = run_e_step(unweighted, result.pack_model(problem), problem.spec.is_hard)
    return np.maximum(statistics.counts, 1e-300)


def compute_prior_divergence(problem: Problem, result: EMResult) -> float:
    """Return KL(posterior ‖ prior) − ln k! for the variational `result`, in nats.

    The term ln k! corrects the evidence lower bound, which covers only one of the k! permutations
    of the components (Bishop 2006, section 10.2.4).
    """
    prior = problem.spec.prior
    k = len(result.model.weights)
    log_normalizers = np.empty(k + 1 if problem.spec.has_noise else k)
    divergence = compute_variational_terms(prior, result.model, log_normalizers)
    return divergence - math.lgamma(k + 1) / prior.sample_expansion


def _compute_prior_penalty(problem: Problem, result: EMResult) -> float:
    """Return the complexity penalty of the variational `result`, in nats, which replaces O.

    It is `compute_prior_divergence` plus a correction for subsampling. On a sample, the divergence
    is divided by `sample_expansion` and no longer offsets the optimism, so each component of p
    parameters adds (p + √p) nats times the unsampled fraction of the rows.
    """
    counts = result.statistics.counts
    p = problem.count_parameters(2) - problem.count_parameters(1)
    if problem.is_importance_sampled:
        weighted_component_count = (counts / _count_sampled_rows(problem, result)).sum()
    else:
        weighted_component_count = len(counts)
    unsampled_fraction = 1 - 1 / problem.spec.prior.sample_expansion
    optimism = unsampled_fraction * (p + math.sqrt(p)) * weighted_component_count
    return float(compute_prior_divergence(problem, result) + optimism)
