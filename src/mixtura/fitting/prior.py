"""The public prior and posterior of variational Bayes, and their conversion from `PriorParams`.

A `Prior` has three forms. A user-supplied prior may have None in any numeric field. A validated
prior, from `check_prior`, stores its covariance as a batch of one matrix. A filled prior, from
`fill_prior`, has a value in every field, in the public shapes.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.validation import check_choice, check_positive
from mixtura.distribution.validation import check_finite_array, check_parameters
from mixtura.em.m_step import MIN_ACTIVE_COUNT
from mixtura.em.problem import Problem
from mixtura.em.variational import (
    POSTERIOR_DTYPE,
    PriorParams,
    compute_prior_log_normalizer,
    fill_posterior,
)
from mixtura.fitting.column_reduction import ColumnReduction
from mixtura.model.layouts import to_public_shape
from mixtura.model.parameters import FactorizedParameters, Parameters
from mixtura.search.empirical_bayes import PriorEstimator
from mixtura.search.initialization import fit_unconstrained_gaussian, select_fitted_columns

WEIGHT_PRIORS = ("process", "dirichlet")


@dataclass(frozen=True, eq=False, kw_only=True)
class Prior:
    """The hyperparameters for `method="variational"`.

    Each component has a Normal-Wishart prior. A value of None is estimated from the data, so the
    default prior does not depend on the units of the columns.

    Attributes:
        weights: The prior on the weights: "process" for a Dirichlet process truncated at k
            components, or "dirichlet" for a symmetric Dirichlet distribution.
        concentration: The concentration of that prior. A larger value favors more components. None
            means 1/k.
        mean: The (d,) prior mean m₀ of the component means. None means the mean of the rows that
            belong to clusters.
        mean_precision: The pseudo-count β₀ of `mean`, in rows. None means a value too small to
            inflate the covariance of even the most distant cluster.
        covariance: The prior scatter matrix, which is the inverse of the Wishart scale: a (d, d)
            matrix, (d,) variances, or one variance for all columns. None means the pooled
            within-cluster covariance times `degrees_of_freedom`, reduced where it would inflate a
            cluster.
        degrees_of_freedom: The Wishart degrees of freedom ν₀, which is the pseudo-count of
            `covariance`. It must exceed d − 1. None means d.
    """

    weights: str = "process"
    concentration: float | None = None
    mean: Any = None
    mean_precision: float | None = None
    covariance: Any = None
    degrees_of_freedom: float | None = None


class FittedPrior(Prior):
    """The prior of a fit that dropped dependent columns, which a refit must also drop."""


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior parameters of a variational fit that its mixture does not contain.

    The mixture has the expected weights and means. Its covariances are the inverses of the
    expected precisions.

    Attributes:
        prior: The prior that was used, with every value filled in.
        rows: The (k,) expected number of rows in each component.
        concentration: The (2, k) Beta parameters of each weight or, under a Dirichlet process, of
            each stick-breaking fraction.
        mean_precision: The (k,) posterior pseudo-counts β of the means.
        degrees_of_freedom: The (k,) posterior Wishart degrees of freedom ν.
        constant: The terms of the evidence lower bound that do not depend on the posterior.
            scikit-learn omits them.
    """

    prior: Prior
    rows: FloatArray
    concentration: FloatArray
    mean_precision: FloatArray
    degrees_of_freedom: FloatArray
    constant: float

    @property
    def k(self) -> int:
        """The number of active components, which have an expected count of at least 0.5 rows."""
        return int(np.count_nonzero(self.rows >= MIN_ACTIVE_COUNT))


# The posterior


def build_posterior(
    prior: Prior, prior_params: PriorParams, model: FactorizedParameters
) -> Posterior:
    """Return the posterior of `model` under `prior_params`, whose filled form is `prior`."""
    assert prior.degrees_of_freedom
    posterior = compute_posterior_parameters(prior_params, model)
    dropped_column_count = prior.degrees_of_freedom - prior_params.degrees_of_freedom
    return Posterior(
        prior=prior,
        rows=model.weights * prior_params.total_weight,
        concentration=np.array([posterior.alpha, posterior.beta]),
        mean_precision=posterior.mean_precision,
        degrees_of_freedom=posterior.degrees_of_freedom + dropped_column_count,
        constant=compute_lower_bound_constant(prior_params),
    )


class PosteriorParameters(NamedTuple):
    """The (k,) posterior hyperparameters over the fitted columns."""

    alpha: FloatArray  # A weight, or its stick-breaking fraction, is Beta(alpha, beta).
    beta: FloatArray
    mean_precision: FloatArray
    degrees_of_freedom: FloatArray


def compute_posterior_parameters(
    prior_params: PriorParams, model: FactorizedParameters
) -> PosteriorParameters:
    """Return the hyperparameters of the posterior that `model` represents under `prior_params`."""
    values = np.empty(len(model.weights), POSTERIOR_DTYPE)
    fill_posterior(prior_params, model.weights, model.precision_cholesky, values)
    return PosteriorParameters(
        alpha=values["alpha"].copy(),
        beta=values["beta"].copy(),
        mean_precision=values["mean_precision"].copy(),
        degrees_of_freedom=values["degrees_of_freedom"].copy(),
    )


def compute_expected_weights(
    prior_params: PriorParams, model: FactorizedParameters, has_noise: bool
) -> FloatArray:
    """Return the (k,) posterior means of the weights of `model` under `prior_params`.

    The weights are normalized, which compensates for the truncation of a Dirichlet process. If
    `has_noise`, they sum to the posterior mean of the Gaussians' total weight.
    """
    posterior = compute_posterior_parameters(prior_params, model)
    unnormalized = posterior.alpha
    if prior_params.is_dirichlet_process:
        totals = posterior.alpha + posterior.beta
        remaining_lengths = np.cumprod(np.r_[1, posterior.beta[:-1] / totals[:-1]])
        unnormalized = posterior.alpha / totals * remaining_lengths
    weights: FloatArray = unnormalized / unnormalized.sum()
    if has_noise:
        n = prior_params.total_weight
        weights *= (1 + model.weights.sum() * n) / (2 + n)
    return weights


def compute_lower_bound_constant(prior_params: PriorParams) -> float:
    """Return the terms of the evidence lower bound that depend only on `prior_params`, n and d."""
    value_count = prior_params.total_weight * prior_params.mean.size
    log_normalizer = compute_prior_log_normalizer(prior_params, prior_params.component_count)
    return -log_normalizer - value_count / 2 * math.log(2 * math.pi)


# The prior


def check_prior(prior: Any, k: int, d: int) -> Prior:
    """Return `prior` validated for `k` components and `d` columns, with data-independent defaults.

    None means `Prior()`. The covariance of the result is a batch of one matrix.
    """
    if prior is None:
        prior = Prior()
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be a mixtura.Prior, not {type(prior).__name__}.")
    degrees_of_freedom: float = d
    if prior.degrees_of_freedom is not None:
        degrees_of_freedom = check_positive(
            "The prior's degrees_of_freedom", prior.degrees_of_freedom
        )
    if degrees_of_freedom <= d - 1:
        raise ValueError(
            f"The prior's degrees_of_freedom must be above {d - 1}, not {degrees_of_freedom}."
        )
    mean = None if prior.mean is None else _check_prior_mean(prior.mean, d)
    weights = check_choice("prior for the weights", prior.weights, WEIGHT_PRIORS)
    concentration = 1 / k
    if prior.concentration is not None:
        concentration = check_positive("The concentration", prior.concentration)
    mean_precision = None
    if prior.mean_precision is not None:
        mean_precision = check_positive("The mean_precision", prior.mean_precision)
    covariance = None if prior.covariance is None else _check_prior_covariance(prior.covariance, d)
    return Prior(
        weights=weights,
        concentration=concentration,
        mean=mean,
        mean_precision=mean_precision,
        covariance=covariance,
        degrees_of_freedom=degrees_of_freedom,
    )


def _check_prior_mean(mean: Any, d: int) -> FloatArray:
    array = np.atleast_1d(check_finite_array(mean, "The prior's mean"))
    if array.shape != (d,):
        raise ValueError(f"The prior's mean must have the shape {(d,)}, not {array.shape}.")
    return array


def _check_prior_covariance(covariance: Any, d: int) -> FloatArray:
    array = check_finite_array(covariance, "The prior's covariance")
    if array.ndim == 0:
        array = np.full(d, array)
    try:
        return check_parameters([1], np.zeros((1, d)), array[None]).covariances
    except ValueError as error:
        raise ValueError(
            f"The prior's covariance must be a symmetric, positive definite {(d, d)} matrix, "
            f"{d} positive variances, or one variance for all columns."
        ) from error


def requires_all_columns(prior: Prior | None) -> bool:
    """Return whether `prior` has a user-specified covariance, which prevents dropping columns."""
    return prior is not None and prior.covariance is not None and not isinstance(prior, FittedPrior)


def get_prior_estimator(prior: Prior) -> PriorEstimator | None:
    """Return the empirical Bayes estimator for the fields of `prior` that are None.

    Return None if `prior` specifies both `mean_precision` and `covariance`.
    """
    if prior.mean_precision is not None and prior.covariance is not None:
        return None
    return PriorEstimator(
        mean=prior.mean is None,
        mean_precision=prior.mean_precision is None,
        covariance=prior.covariance is None,
    )


def resolve_prior_defaults(
    prior: Prior, problem: Problem, k: int, column_reduction: ColumnReduction | None
) -> tuple[Prior, PriorParams]:
    """Return the validated `prior` filled with scikit-learn's defaults, and its `PriorParams`.

    The `PriorParams` is for `k` components and only the columns of `problem`. `find_best_fit`
    replaces the defaults with empirical Bayes estimates.
    """
    assert prior.concentration
    assert prior.degrees_of_freedom
    mean, scatter = _resolve_mean_and_scatter(prior, problem)
    dropped_column_count = len(column_reduction.dropped_columns) if column_reduction else 0
    prior_params = PriorParams(
        component_count=k,
        is_dirichlet_process=prior.weights == "process",
        has_shared_covariance=problem.structure.is_tied,
        concentration=prior.concentration,
        mean_precision=prior.mean_precision or 1.0,
        # The marginal of an inverse Wishart loses one degree of freedom for each dropped column.
        degrees_of_freedom=float(prior.degrees_of_freedom - dropped_column_count),
        total_weight=float(problem.dataset.total_weight),
        mean=mean.copy(),
    ).with_scatter(scatter)
    return fill_prior(prior, prior_params, column_reduction), prior_params


def _resolve_mean_and_scatter(prior: Prior, problem: Problem) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the scatter of `prior`, for the columns and the layout of `problem`.

    The defaults are the sample mean and the unbiased sample covariance.
    """
    means = None if prior.mean is None else prior.mean[None]
    _, means, scatters = select_fitted_columns(problem, None, means, prior.covariance)
    if means is None or scatters is None:
        gaussian = fit_unconstrained_gaussian(problem)
        if means is None:
            means = gaussian.means
        if scatters is None:
            n = problem.dataset.total_weight
            scatters = gaussian.covariances * (n / max(n - 1, 1))
    d = problem.dataset.shape[1]
    scatters = problem.structure.get_layout(d).convert_matrices(scatters)
    if problem.structure.is_spherical:
        scatters = np.full(scatters.shape, scatters.mean())
    return means[0], scatters[0]


def fill_prior(
    prior: Prior, prior_params: PriorParams, column_reduction: ColumnReduction | None
) -> Prior:
    """Return the validated `prior` with the values of `prior_params`, over all columns."""
    gaussian = Parameters(
        weights=np.ones(1), means=prior_params.mean[None], covariances=prior_params.scatter[None]
    )
    if column_reduction:
        gaussian = column_reduction.restore_parameters(gaussian)
    return replace(
        prior,
        mean=gaussian.means[0] if prior.mean is None else prior.mean,
        mean_precision=prior_params.mean_precision,
        covariance=to_public_shape(gaussian.covariances)[0],
    )


def freeze_prior(filled_prior: Prior, column_reduction: ColumnReduction | None) -> Prior:
    """Return `filled_prior` in validated form, so that a refit uses its values unchanged.

    The result is a `FittedPrior` if `column_reduction` is not None.
    """
    d = len(filled_prior.mean)
    prior = replace(filled_prior, covariance=filled_prior.covariance.reshape(1, -1, d))
    return FittedPrior(**vars(prior)) if column_reduction else prior


def inherit_prior(prior: Prior, filled_prior: Prior) -> Prior:
    """Return the validated `prior` with its None fields set from an earlier `filled_prior`."""
    specified_values = {name: value for name, value in vars(prior).items() if value is not None}
    return replace(freeze_prior(filled_prior, None), **specified_values)
