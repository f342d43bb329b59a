"""The default prior of variational Bayes, estimated from the clusters of a run (empirical Bayes).

A component's posterior covariance is (Ψ₀ + S + β₀ (x̄ − m₀)(x̄ − m₀)ᵀ) / (ν₀ + N), where S is the
scatter of its N rows. It is close to S/N only if Ψ₀/ν₀ is no wider than the cluster, and β₀ is
small relative to the cluster's inverse squared distance from m₀.

A prior that matches the narrowest cluster penalizes all wider clusters, and would merge them. The
number of components is therefore chosen under `estimate_pooled_prior`, and the parameters are then
estimated under `estimate_bounded_prior`.
"""

from typing import NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.records import replace
from mixtura.em.initialization import Initialization, initialize_from_statistics
from mixtura.em.m_step import MIN_ACTIVE_COUNT
from mixtura.em.problem import Problem
from mixtura.em.spec import ModelSpec
from mixtura.em.variational import PriorParams
from mixtura.model.layouts import (
    compute_cholesky,
    compute_precision_cholesky,
    get_diagonals,
    whiten_rows,
)
from mixtura.model.statistics import Statistics
from mixtura.search.initialization import initialize_single_gaussian
from mixtura.search.random_starts import generate_initializations
from mixtura.search.subsampling import choose_sample_size
from mixtura.search.tuning import (
    MAX_MEAN_TERM,
    MAX_PRIOR_INFLATION,
    MAX_WIDTH_RATIO,
    MIN_GROUP_ROWS,
    TIED_WIDENING_EXPONENT,
)

MAX_SQUARED_DISTANCE = 1e200  # keeps β₀ from underflowing to zero


class PriorEstimator(NamedTuple):
    """An empirical Bayes estimator of m₀ (`mean`), β₀ (`mean_precision`) and Ψ₀ (`covariance`).

    A hyperparameter is estimated if its field is True, and otherwise remains unchanged.
    """

    mean: bool
    mean_precision: bool
    covariance: bool

    def estimate_initial_prior(self, problem: Problem, rng: np.random.Generator) -> PriorParams:
        """Return the pooled prior of a k-means partition of the rows of `problem`."""
        prior = problem.spec.prior
        clusters = _estimate_initial_clusters(problem, prior.component_count, rng)
        return self.estimate_pooled_prior(prior, clusters)

    def estimate_pooled_prior(self, prior: PriorParams, clusters: Initialization) -> PriorParams:
        """Return `prior` matched to the average covariance and distance from m₀ of `clusters`."""
        if self.mean:
            prior = prior._replace(mean=clusters.average_over_components(clusters.model.means))
        if self.mean_precision:
            squared_distances = _compute_squared_distances(clusters, prior.mean)
            mean_squared_distance = float(clusters.average_over_components(squared_distances))
            prior = prior._replace(
                mean_precision=1 / max(1.0, mean_squared_distance / prior.mean.size)
            )
        if self.covariance:
            pooled_covariance = clusters.average_over_components(clusters.model.covariances)
            prior = prior.with_scatter(prior.degrees_of_freedom * pooled_covariance)
        return prior

    def estimate_bounded_prior(self, prior: PriorParams, clusters: Initialization) -> PriorParams:
        """Return the pooled estimate of `prior`, with β₀ and Ψ₀ bounded for `clusters`.

        `MAX_MEAN_TERM` and `MAX_PRIOR_INFLATION` bound the inflation of each cluster's covariance.
        """
        prior = self.estimate_pooled_prior(prior, clusters)
        if self.mean_precision:
            max_squared_distance = float(_compute_squared_distances(clusters, prior.mean).max())
            prior = prior._replace(mean_precision=MAX_MEAN_TERM / max(1.0, max_squared_distance))
        if self.covariance:
            row_counts = clusters.model.weights * prior.total_weight
            posterior_counts = prior.degrees_of_freedom + row_counts
            multiples = prior.degrees_of_freedom + MAX_PRIOR_INFLATION * posterior_counts
            prior = prior.with_scatter(_clip_scatter(prior.scatter, clusters, multiples))
        return prior

    def estimate_split_prior(self, prior: PriorParams, clusters: Initialization) -> PriorParams:
        """Return the pooled estimate of `prior`, with Ψ₀/ν₀ no wider than any of `clusters`."""
        prior = self.estimate_pooled_prior(prior, clusters)
        if not self.covariance:
            return prior
        multiples = np.full(len(clusters.model.weights), prior.degrees_of_freedom)
        return prior.with_scatter(_clip_scatter(prior.scatter, clusters, multiples))


def estimate_clusters(problem: Problem, statistics: Statistics) -> Initialization:
    """Return regularized maximum-likelihood estimates for the active components of `statistics`."""
    counts = statistics.counts
    is_active = counts >= min(MIN_ACTIVE_COUNT * problem.limits.min_row_weight, counts.max())
    active_statistics = Statistics(
        counts=counts[is_active],
        means=statistics.means[is_active],
        scatter=statistics.scatter[is_active],
        log_likelihood=0.0,
        entropy=0.0,
    )
    return initialize_from_statistics(_to_likelihood_problem(problem), active_statistics)


def compute_width_ratio(prior: PriorParams, reference: PriorParams) -> float:
    """Return the largest ratio of a conditional variance of Ψ₀, `prior` to `reference`."""
    scatters = np.array([prior.scatter, reference.scatter])
    stds, reference_stds = get_diagonals(compute_cholesky(scatters))
    return float((stds / reference_stds).max()) ** 2


def inflates_clusters(prior: PriorParams, bounded_prior: PriorParams) -> bool:
    """Return whether β₀ or Ψ₀ of `prior` is large enough to inflate a cluster's covariance.

    `bounded_prior` is the result of `estimate_bounded_prior` for the clusters.
    """
    mean_term = MAX_MEAN_TERM * prior.mean_precision / bounded_prior.mean_precision
    return (
        mean_term > MAX_PRIOR_INFLATION
        or compute_width_ratio(prior, bounded_prior) > MAX_WIDTH_RATIO
    )


def _to_likelihood_problem(problem: Problem, keep_noise: bool = False) -> Problem:
    """Return `problem` in float64, without its prior and constraints, and with regularization."""
    unconstrained = problem.without_constraints(keep_noise).to_float64()
    spec = ModelSpec(
        problem.structure,
        has_noise=keep_noise,
        constraints=unconstrained.constraints,
        ridge=problem.spec.ridge,
    )
    return unconstrained.with_model(spec)


def _estimate_initial_clusters(
    problem: Problem, k: int, rng: np.random.Generator
) -> Initialization:
    """Return at most `k` k-means groups of `problem`, with one estimated cluster covariance.

    If m groups divide one cluster, each has about m^(−2/d) of the cluster's variance. As m is
    between 1 and the number of groups, the pooled covariance is scaled by the geometric mean of the
    two extreme corrections. A tied covariance gets a larger correction: it accumulates the priors
    of all components, which would dominate the data and prevent the groups from merging.
    """
    distinct_rows = problem.dataset.total_weight / problem.limits.duplication_factor
    group_count = min(k, max(2, int(distinct_rows / MIN_GROUP_ROWS)))
    sample = problem.dataset.sample_rows(choose_sample_size(problem, k), rng)
    subproblem = _to_likelihood_problem(problem.with_subsample(sample), problem.spec.has_noise)
    partition = next(generate_initializations(subproblem, group_count, rng))

    model = partition.model
    d = model.means.shape[1]
    exponent = (TIED_WIDENING_EXPONENT if problem.structure.is_tied else 1) / d
    covariance = partition.average_over_components(model.covariances) * group_count**exponent
    covariance = _clip_scatter(covariance, initialize_single_gaussian(subproblem), np.ones(1))
    covariances = np.repeat(covariance[None], group_count, axis=0)
    model = model._replace(
        covariances=covariances, precision_cholesky=compute_precision_cholesky(covariances)
    )
    return replace(partition, model=model)


def _compute_squared_distances(clusters: Initialization, point: FloatArray) -> FloatArray:
    """Return the (k,) squared Mahalanobis distances of `point` from `clusters`."""
    model = clusters.model
    whitened = list(map(whiten_rows, model.means - point, model.precision_cholesky))
    residuals = np.array(whitened).reshape(model.means.shape)
    with np.errstate(over="ignore"):
        distances: FloatArray = np.minimum(np.square(residuals).sum(1), MAX_SQUARED_DISTANCE)
    return distances


def _clip_scatter(
    scatter: FloatArray, clusters: Initialization, multiples: FloatArray
) -> FloatArray:
    """Return `scatter`, reduced in each direction where it exceeds `multiples[j]` × Σⱼ."""
    model = clusters.model
    if model.layout.is_diagonal:
        bounds = (multiples[:, None, None] * model.covariances).min(0)
        return np.asarray(np.minimum(scatter, bounds))
    # Cholesky factors have the square root of the condition number, so they lose less precision.
    scatter_cholesky = compute_cholesky(scatter[None])[0].T
    for precision_cholesky, covariance_cholesky, multiple in zip(
        model.precision_cholesky, compute_cholesky(model.covariances), multiples, strict=True
    ):
        axes, scale_ratios, _ = np.linalg.svd(precision_cholesky @ scatter_cholesky)
        max_ratio = scale_ratios[0]
        if max_ratio**2 > multiple:
            scale_ratios = np.maximum(scale_ratios, np.finfo(np.float64).eps * max_ratio)
            clipped_ratios = np.minimum(scale_ratios, np.sqrt(multiple))
            scatter_cholesky = covariance_cholesky.T @ (axes * clipped_ratios)
    return np.asarray(scatter_cholesky @ scatter_cholesky.T)
