"""The grouping of components into populations, for data with discrete or clipped columns.

The levels of one such column never separate two populations. A minimum of its density does, and so
does a large enough distance in the remaining columns.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import cached_property
from mixtura.em.e_step import run_e_step, run_full_e_step
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.model.layouts import get_diagonals, get_matrix_layout
from mixtura.model.statistics import Statistics
from mixtura.search.tuning import (
    LEVEL_SPLIT_FRACTION,
    MIN_POPULATION_SEPARATION,
    SEPARATION_VARIANCE_FACTOR,
)

MAX_PAIR_VALUES = 2**20  # covariance entries of the pairs that are compared at a time
MAX_FULL_COVARIANCE_COLUMNS = 64  # up to which the rows of a diagonal model get full covariances
JITTER = 1e-9  # fraction of a variance, which keeps a sample covariance invertible
MIN_COUNT = 1e-300  # as a divisor


@dataclass(frozen=True)
class Populations:
    """A partition of k components into g populations, with the moments of their rows.

    Attributes:
        labels: (k,) The population of each component.
        level_partners: (k,) For each component, the most similar one that differs from it mainly in
            one discrete or clipped column, or −1.
        statistics: The statistics of the rows of each component, with unconstrained scatters.
    """

    labels: IntArray
    level_partners: IntArray
    statistics: Statistics

    @cached_property
    def components(self) -> list[IntArray]:
        """The component indices of each population."""
        return [np.flatnonzero(self.labels == g) for g in range(self.labels.max() + 1)]

    @cached_property
    def sample_covariances(self) -> FloatArray:
        """The covariance of the rows of each component."""
        return _compute_covariances(self.statistics)

    @cached_property
    def _merged(self) -> Statistics:
        return _merge_statistics(self.statistics, self.labels)

    @property
    def counts(self) -> FloatArray:
        """The (g,) total weight of the rows of each population."""
        return self._merged.counts

    @cached_property
    def variances(self) -> FloatArray:
        """The (g, d) variances of the rows of each population."""
        return get_diagonals(_compute_covariances(self._merged))

    @cached_property
    def total_variances(self) -> FloatArray:
        """The (d,) variances of all rows."""
        merged = _merge_statistics(self.statistics, np.zeros_like(self.labels))
        return np.asarray(get_diagonals(_compute_covariances(merged))[0])

    @cached_property
    def squared_correlations(self) -> FloatArray:
        """The (g, d) fraction of each column's variance that the other columns explain."""
        if self.statistics.layout.is_diagonal:
            return np.zeros(self.variances.shape)
        precisions = _invert_correlations(_compute_covariances(self._merged))
        return np.maximum(1 - 1 / np.maximum(get_diagonals(precisions), 1), 0)


def _compute_covariances(statistics: Statistics) -> FloatArray:
    return statistics.scatter / np.maximum(statistics.counts, MIN_COUNT)[:, None, None]


def _merge_statistics(statistics: Statistics, labels: IntArray) -> Statistics:
    """Return the counts, means and scatters of the groups of components with equal `labels`."""
    indicators = (labels == np.arange(labels.max() + 1)[:, None]).astype(np.float64)
    counts = indicators @ statistics.counts
    weights = indicators * statistics.counts / np.maximum(counts, MIN_COUNT)[:, None]
    means = weights @ statistics.means
    outer_products = statistics.layout.compute_outer_products(statistics.means - means[labels])
    scatter = statistics.scatter + statistics.counts[:, None, None] * outer_products
    scatter = (indicators @ scatter.reshape(len(labels), -1)).reshape(-1, *scatter.shape[1:])
    return statistics._replace(counts=counts, means=means, scatter=scatter)


def _invert_correlations(covariances: FloatArray) -> FloatArray:
    """Return the inverses of the correlation matrices of the (m, d, d) `covariances`."""
    stds = np.sqrt(np.abs(get_diagonals(covariances)))
    stds[stds == 0] = 1
    correlations = covariances / stds[:, None] / stds[:, :, None]
    return np.linalg.inv(correlations + JITTER * np.eye(stds.shape[1]))


def _compute_unconstrained_statistics(problem: Problem, result: EMResult) -> Statistics:
    """Return the statistics of `result` with a separate and, if affordable, full scatter each.

    A constrained model can tile one population with components that are narrower than their rows.
    """
    d = problem.dataset.shape[1]
    if result.model.layout.is_diagonal and 1 < d <= MAX_FULL_COVARIANCE_COLUMNS:
        return run_full_e_step(problem.dataset, result.pack_model(problem))
    if problem.pool_scatter:
        return run_e_step(problem.dataset, result.pack_model(problem), hard=False)
    return result.statistics


def _find_linkable_pairs(problem: Problem, result: EMResult) -> NDArray[np.bool_]:
    """Return the (k, k) mask of the pairs that neither a basin nor the constraints keep apart."""
    model = result.model
    is_nonempty = model.weights > 0
    is_linkable = np.triu(is_nonempty[:, None] & is_nonempty, 1)
    for a, recording in problem.recordings.items():
        basins = recording.find_basins(model.means[:, a])
        is_linkable &= basins[:, None] == basins
    classes = problem.constraints.component_classes
    if classes.size:
        is_linkable &= classes[:, None] == classes
    elif problem.constraints.identifies_components:
        is_pinned = problem.constraints.get_pinned_mask(len(model.weights))
        is_linkable &= ~(is_pinned[:, None] & is_pinned)
    return is_linkable


def find_populations(problem: Problem, result: EMResult) -> Populations:
    """Return the populations of the components of `result`, which may take a pass over the rows.

    Two components are linked if their means share a basin in each of `problem.recordings`, and they
    are less than `MIN_POPULATION_SEPARATION` apart. A population is a connected set of components.
    """
    model = result.model
    statistics = _compute_unconstrained_statistics(problem, result)
    added_variances = JITTER * get_diagonals(model.covariances)
    for a, recording in problem.recordings.items():
        level_variances = recording.get_level_variances(model.means[:, a])
        added_variances[:, a] += SEPARATION_VARIANCE_FACTOR * level_variances
    covariances = _compute_covariances(statistics)
    covariances += statistics.layout.from_diagonals(added_variances)

    pairs = np.argwhere(_find_linkable_pairs(problem, result))
    labels = np.arange(len(model.weights))
    split_distances = np.full((len(labels), len(labels)), np.inf)
    is_discrete = [recording.is_discrete for recording in problem.recordings.values()]
    batch_size = max(MAX_PAIR_VALUES // covariances[0].size, 1)
    for start in range(0, len(pairs), batch_size):
        batch = pairs[start : start + batch_size]
        first, second = batch.T
        squared_distances, remainders = _compute_squared_distances(
            model.means[first] - model.means[second],
            (covariances[first] + covariances[second]) / 2,
            list(problem.recordings),
        )
        # A discrete column may add nothing to a distance, and a clipped one as much as the others.
        capped_distances = np.where(is_discrete, 1, 2) * remainders
        is_linked = (
            np.minimum(capped_distances.min(1), squared_distances) < MIN_POPULATION_SEPARATION**2
        )
        marginal_distances = remainders.min(1)
        is_level_split = marginal_distances < LEVEL_SPLIT_FRACTION * squared_distances
        distances = np.where(is_linked & is_level_split, marginal_distances, np.inf)
        split_distances[first, second] = split_distances[second, first] = distances
        for i, j in batch[is_linked].tolist():
            if labels[i] != labels[j]:
                labels[labels == labels[j]] = labels[i]
    partners = np.where(np.isfinite(split_distances).any(1), split_distances.argmin(1), -1)
    return Populations(np.unique(labels, return_inverse=True)[1], partners, statistics)


def _compute_squared_distances(
    differences: FloatArray, covariances: FloatArray, columns: list[int]
) -> tuple[FloatArray, FloatArray]:
    """Return the squared Mahalanobis norms of the (m, d) `differences` under `covariances`.

    The second array, of shape (m, len(columns)), holds the norms without each of `columns`.
    """
    standardized = differences / np.sqrt(np.abs(get_diagonals(covariances)))
    if get_matrix_layout(covariances).is_diagonal:
        gradients = standardized
        contributions = np.square(standardized)
    else:
        precisions = _invert_correlations(covariances)
        gradients = (precisions @ standardized[:, :, None])[:, :, 0]
        contributions = np.square(gradients) / get_diagonals(precisions)
    squared_distances = (gradients * standardized).sum(1)
    return squared_distances, squared_distances[:, None] - contributions[:, columns]
