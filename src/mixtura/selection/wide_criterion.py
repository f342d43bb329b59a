"""The adjustments of a criterion for factor models and for wide data."""

import math

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.fitting.result import Fit
from mixtura.model.factors import split_factors, sum_squares
from mixtura.model.layouts import compute_squared_distances
from mixtura.selection.adjustments import AdjustmentReason
from mixtura.selection.result import ResultRow


def compute_level_variance_gain(problem: Problem, result: EMResult) -> float:
    """Return the log-likelihood that factor components gain from discrete or clipped columns.

    It is the gain from specific variances that differ among the components of `result`. In such a
    column, any group of rows that lacks the rare levels has a small variance. It is also the gain
    from a variance below h²/2πe for the step h, whose entropy is that of a single level.
    """
    statistics = problem.column_statistics
    level_variances = statistics.quantization_variances * (12 / (2 * math.pi * math.e))
    is_discrete = statistics.variances < level_variances
    is_discrete[list(problem.recordings)] = True
    counts = result.statistics.counts
    variances, factors = split_factors(result.model.covariances)
    factor_scatter = counts[:, None] * sum_squares(factors.mT)
    scatter = result.statistics.scatter[:, 0] - factor_scatter
    total_count = max(counts.sum(), 1e-300)
    floors = np.minimum(level_variances, statistics.variances) - factor_scatter.sum(0) / total_count
    references = np.maximum(scatter.sum(0) / total_count, np.maximum(floors, variances.min(0)))
    gains = counts @ (np.log(references / variances) + 1) - (scatter / variances).sum(0)
    return float(gains[is_discrete].sum() / 2)


def _compute_novel_fractions(whitening: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the (k, q) fraction of each factor's squared length that no heavier component has.

    It is the part outside the span of the factors of the one such component that explains the most.
    """
    scales, axes = split_factors(whitening)
    k, q, d = axes.shape
    directions = axes * (scales.min(0) / scales)[:, None]
    directions /= np.sqrt(np.maximum(sum_squares(directions), 1e-300))[..., None]
    order = np.argsort(-weights, kind="stable")
    bases = np.linalg.qr(directions[order].mT).Q.mT.reshape(k * q, d)
    fractions = np.ones((k, q))
    for rank, j in enumerate(order[1:].tolist(), 1):
        cosines = (bases[: rank * q] @ directions[j].T).reshape(rank, q, q)
        remainders = np.maximum(1 - np.square(cosines).sum(1), 0)
        fractions[j] = remainders[remainders.sum(1).argmin()]
    return fractions


def estimate_bic_overcharge(fit: Fit, row_count: float) -> float:
    """Return the amount by which BIC overcharges the means and factors of `fit`.

    BIC charges ln n for each of the d entries of such a vector, as if the rows determined each to
    within 1/√n. Under a Gaussian prior that matches its whitened length r, a vector from N rows
    costs only 1 + ln(1 + N r²/d) for each entry, which is far less in many columns. The k means
    count as k − 1 offsets from their average, and a factor counts by the part that is new.
    `row_count` is the effective sample size n.
    """
    parameters = fit.mixture._parameters
    weights, means = parameters.gaussians[:2]
    d = parameters.column_count
    if parameters.placeholders is not None:
        d -= int(np.count_nonzero(parameters.placeholders))

    def compute_savings(squared_lengths: FloatArray, weights: FloatArray) -> FloatArray:
        costs = 1 + np.log1p(row_count * weights * squared_lengths / d)
        return np.asarray(np.maximum(math.log(row_count) - costs, 0))

    fractions = weights / max(weights.sum(), 1e-300)
    offsets = (means - fractions @ means)[:, None]
    factorizations = parameters.precision_cholesky
    freedoms = np.maximum(1 - fractions, 1e-9)
    distances = np.concatenate(list(map(compute_squared_distances, offsets, factorizations)))
    mean_savings = d * compute_savings(distances / freedoms, weights)
    if not parameters.has_factors:
        return float(freedoms @ mean_savings)

    scales, axes = split_factors(factorizations)
    squared_lengths = sum_squares(axes)
    if (factorizations == factorizations[0]).all():
        # An offset can instead be given by its q factor scores and the remainder.
        scores = (offsets[:, 0] * scales) @ axes[0].T / (1 + squared_lengths)
        remainders = np.maximum(distances - sum_squares(scores), 0)
        savings = max(d - axes.shape[1], 0) * compute_savings(remainders / freedoms, weights)
        mean_savings = np.maximum(mean_savings, savings)
        squared_lengths, weights = squared_lengths[:1], weights.sum(keepdims=True)
    else:
        squared_lengths *= _compute_novel_fractions(factorizations, weights)
    factor_savings = compute_savings(squared_lengths.T, weights).sum(1)
    return float(freedoms @ mean_savings + (d - np.arange(axes.shape[1])) @ factor_savings)


def adjust_for_many_columns(row: ResultRow, criterion: str, problem: Problem) -> ResultRow:
    """Return `row` without the overcharge of `criterion`, if that is based on BIC."""
    if row.fit is None or criterion not in ("bic", "icl"):
        return row
    row_count = max(row.fit.n_rows / problem.limits.duplication_factor, 1)
    reasons = filter(None, [row.adjustment_reason, AdjustmentReason.MANY_COLUMNS.value])
    return row._replace(
        adjusted_criterion=row.adjusted_criterion - estimate_bic_overcharge(row.fit, row_count),
        adjustment_reason=", ".join(reasons),
    )
