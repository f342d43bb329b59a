"""The log-likelihood that a population gains from the shape of a discrete or clipped column.

Several components can trace the levels of a count or the pile at a clipping limit, although they
describe one population. In each such column, the marginal log-likelihood of the population's
components is compared with that of one component with the same moments. The excess is no evidence
for clusters. In a column that is continuous except for its piles, the gain on the other values is.
"""

import math
import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.dispatch import write_row_outputs
from mixtura.backends.packing import PackedMixture, estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.em.recording import Recording
from mixtura.model.layouts import get_diagonals
from mixtura.model.student import compute_log_constant
from mixtura.search.populations import Populations
from mixtura.search.tuning import (
    CLIPPED_DEPENDENCE_FACTOR,
    MARGINAL_GAIN_FACTOR,
    NEGLIGIBLE_RESPONSIBILITY,
)

FLOPS_PER_DENSITY = 40  # of one component at one value
PILE_TOLERANCE = 1e-6  # relative to the magnitude of a value, for rows in float32
QUADRATURE_POINTS = (np.arange(512) + 0.5) / 512  # the midpoint rule on the unit interval
QUADRATURE_RADIUS = 8  # standard deviations
NEWTON_ITERATIONS = 6  # for a truncated Gaussian


class ColumnSums(NamedTuple):
    """Weighted sums over the values of one population in one column."""

    gain: float  # in log-density, of the marginal mixture over the merged component
    pile_weight: float
    # The remaining sums are over the values outside the piles, relative to the merged mean.
    weight: float = 0.0
    first_moment: float = 0.0
    second_moment: float = 0.0
    log_likelihood: float = 0.0  # under the marginal mixture


class Marginal(NamedTuple):
    """A mixture of m components over one column. All arrays have shape (m,)."""

    weights: FloatArray
    means: FloatArray
    variances: FloatArray
    loading: FloatArray
    degrees_of_freedom: FloatArray  # empty for Gaussians; otherwise `variances` are squared scales

    def merge_components(self) -> "Marginal":
        """Return one component with the same moments, and only the loading that all share."""
        mean = self.weights @ self.means
        shared_loading = self.loading.min()
        variances = np.maximum(self.variances - self.loading, 0) + np.square(self.means - mean)
        variance = max(self.weights @ variances + shared_loading, self.variances.min())
        moments = np.array([[1.0], [mean], [variance], [shared_loading]])
        degrees_of_freedom = self.degrees_of_freedom
        if degrees_of_freedom.size:
            degrees_of_freedom = 1 / (self.weights / degrees_of_freedom).sum(keepdims=True)
        return Marginal._make([*moments, degrees_of_freedom])

    def compute_log_densities(
        self, values: FloatArray, error_variances: FloatArray | float = 0.0
    ) -> FloatArray:
        """Return the log-densities of the (n,) `values`, including the penalty for `loading`."""
        variances = self.variances[:, None] + error_variances
        log_joint: FloatArray = np.square(values - self.means[:, None])
        log_normalizers = np.log(self.weights[:, None] / np.sqrt(2 * math.pi * variances))
        if self.degrees_of_freedom.size:
            nu = self.degrees_of_freedom[:, None]
            log_joint = -(nu + 1) / 2 * np.log1p(log_joint / (nu * variances))
            log_normalizers += [[compute_log_constant(value, 1)] for value in nu[:, 0].tolist()]
        else:
            log_joint *= -0.5 / variances
        log_joint += log_normalizers - 0.5 * self.loading[:, None] / variances
        maxima: FloatArray = log_joint.max(0)
        if len(log_joint) > 1:
            log_joint -= maxima
            # The exponential is slow where it underflows.
            maxima += np.log(np.exp(np.maximum(log_joint, -50, out=log_joint)).sum(0))
        return maxima


class Comparison(NamedTuple):
    """The marginal of one population in one column, and the single component to compare it with."""

    column: int
    recording: Recording
    marginal: Marginal
    merged: Marginal


class Population(NamedTuple):
    """A population of several components."""

    components: IntArray
    comparisons: list[Comparison]


def compute_shape_gains(problem: Problem, result: EMResult, populations: Populations) -> FloatArray:
    """Return the (g, d) gains, in nats, of the g `populations` of `result` in each column.

    They take one pass over the rows of `problem`, unless each population has one component.
    """
    gains = np.zeros(populations.variances.shape)
    indices = [g for g, components in enumerate(populations.components) if len(components) > 1]
    if not indices:
        return gains
    compared = [_prepare_comparisons(problem, result, populations.components[g]) for g in indices]
    packed_model = result.pack_model(problem)
    row_flops = estimate_row_flops(packed_model.precision_cholesky.shape)
    row_flops += FLOPS_PER_DENSITY * len(result.model.weights) * len(problem.recordings)
    sum_block = partial(_sum_block, packed_model, compared)
    all_sums = problem.dataset.map_reduce(sum_block, operator.add, row_flops).tolist()
    for g, population, records in zip(indices, compared, all_sums, strict=True):
        for comparison, sums in zip(
            population.comparisons, map(ColumnSums._make, records), strict=True
        ):
            a = comparison.column
            gains[g, a] = MARGINAL_GAIN_FACTOR * _compute_excess(comparison, sums)
            if sums.pile_weight:
                # The regression of a bounded column on the others is not linear.
                r_squared = populations.squared_correlations[g, a]
                nonlinearity = -r_squared * math.log1p(-r_squared)
                gains[g, a] += CLIPPED_DEPENDENCE_FACTOR * sums.pile_weight * nonlinearity
    return gains


def _extract_marginal(result: EMResult, components: IntArray, column: int) -> Marginal:
    """Return the mixture of the `components` of `result` over one `column`."""
    model = result.model
    degrees_of_freedom = model.degrees_of_freedom
    if degrees_of_freedom.size:
        degrees_of_freedom = degrees_of_freedom[components]
    weights = model.weights[components]
    return Marginal(
        weights=weights / weights.sum(),
        means=model.means[components, column],
        variances=get_diagonals(model.covariances)[components, column],
        loading=result.regularizer.diagonal_loading[components, column],
        degrees_of_freedom=degrees_of_freedom,
    )


def _prepare_comparisons(problem: Problem, result: EMResult, components: IntArray) -> Population:
    """Return the population of the `components` of `result`, with each of `problem.recordings`."""
    comparisons = []
    for a, recording in problem.recordings.items():
        marginal = _extract_marginal(result, components, a)
        comparisons.append(Comparison(a, recording, marginal, marginal.merge_components()))
    return Population(components, comparisons)


def _sum_block(
    packed_model: PackedMixture, populations: list[Population], block: DataBlock, _: slice
) -> FloatArray:
    """Return the `ColumnSums` of `block`, with shape (populations, comparisons, fields)."""
    n = len(block.rows)
    component_count = len(packed_model.log_normalizers)
    if len(populations[0].components) == component_count:
        memberships = np.ones((1, n))
    else:
        responsibilities = np.empty((n, component_count))
        write_row_outputs(
            block._replace(weights=None), packed_model, Output.RESPONSIBILITIES, responsibilities
        )
        indicators = np.zeros((len(populations), component_count))
        for g, population in enumerate(populations):
            indicators[g, population.components] = 1
        memberships = indicators @ responsibilities.T

    sums = []
    for population, membership in zip(populations, memberships, strict=True):
        indices = np.flatnonzero(membership > NEGLIGIBLE_RESPONSIBILITY)
        weights = membership[indices]
        if block.weights is not None:
            weights *= block.weights[indices]
        sums.append([_sum_column(item, block, indices, weights) for item in population.comparisons])
    return np.array(sums)


def _sum_column(
    comparison: Comparison, block: DataBlock, indices: IntArray, weights: FloatArray
) -> ColumnSums:
    """Return the sums of `comparison` over the rows of `block` at `indices`, with `weights`."""
    column, recording, marginal, merged = comparison
    values = np.asarray(block.rows[:, column].take(indices), np.float64)
    if block.missing_per_row or block.censoring is not None:
        is_exact = ~np.isnan(values)
        if block.censoring is not None:  # The likelihood of a censored value is a probability.
            is_exact &= block.censoring[indices, column] == 0
        values, weights, indices = values[is_exact], weights[is_exact], indices[is_exact]
    error_variances: FloatArray | float = 0.0
    if block.error_covariances is not None:
        error_variances = get_diagonals(block.error_covariances)[indices, column]
    log_densities = marginal.compute_log_densities(values, error_variances)
    gain = float(weights @ (log_densities - merged.compute_log_densities(values, error_variances)))
    is_at_pile = recording.is_at_pile(values, PILE_TOLERANCE * np.abs(values))
    pile_weight = float(weights @ is_at_pile)
    if recording.is_discrete:
        return ColumnSums(gain, pile_weight)
    other_weights = np.where(is_at_pile, 0, weights)
    centered = values - merged.means[0]
    return ColumnSums(
        gain=gain,
        pile_weight=pile_weight,
        weight=other_weights.sum(),
        first_moment=other_weights @ centered,
        second_moment=other_weights @ np.square(centered),
        log_likelihood=float(other_weights @ log_densities),
    )


def _compute_excess(comparison: Comparison, sums: ColumnSums) -> float:
    """Return the part of the marginal gain in `sums` that is due to levels or piles, in nats."""
    if not sums.gain > 0:
        return 0.0
    if comparison.recording.is_discrete:
        return sums.gain
    if sums.pile_weight < 1:
        return 0.0
    return max(sums.gain - max(_compute_truncated_gain(comparison, sums), 0), 0)


def _compute_truncated_gain(comparison: Comparison, sums: ColumnSums) -> float:
    """Return the gain of the marginal mixture over the best Gaussian, outside the piles.

    Both are truncated at the clipping limits, so the gain is about 0 for one clipped Gaussian.
    """
    if sums.weight < 1:
        return 0.0
    offset = sums.first_moment / sums.weight
    variance = sums.second_moment / sums.weight - offset * offset
    if not variance > 0:
        return 0.0
    mean = comparison.merged.means[0] + offset
    std = math.sqrt(variance)
    limits = (np.array(comparison.recording.limits) - mean) / std
    low, high = limits.clip(-QUADRATURE_RADIUS, QUADRATURE_RADIUS)
    points = low + (high - low) * QUADRATURE_POINTS
    log_densities = comparison.marginal.compute_log_densities(mean + std * points)
    log_normalizer = np.logaddexp.reduce(log_densities)
    gaussian_log_likelihood = _fit_truncated_gaussian(points)
    return float(sums.log_likelihood - sums.weight * (log_normalizer + gaussian_log_likelihood))


def _fit_truncated_gaussian(points: FloatArray) -> float:
    """Return the maximum mean log-probability of standardized values, for a Gaussian on `points`.

    The probabilities sum to 1 over `points`. The log-likelihood is concave in the two natural
    parameters, and depends on the values only through their mean 0 and variance 1.
    """
    features = np.array([points, np.square(points) - 1])
    parameters = np.array([0, -0.5])
    best = -math.inf
    for _ in range(NEWTON_ITERATIONS):
        exponents = parameters @ features
        probabilities = np.exp(exponents - exponents.max())
        total = probabilities.sum()
        log_likelihood = -float(exponents.max()) - math.log(total)
        if not log_likelihood > best:
            break
        best = log_likelihood
        probabilities /= total
        means = features @ probabilities
        hessian = (features * probabilities) @ features.T - np.outer(means, means)
        parameters = parameters - np.linalg.solve(hessian + 1e-9 * np.eye(2), means)
    return best
