"""Variational Bayes (Bishop 2006, section 10.2), as changes to the M-step and to the log weights.

The posterior of a component is Normal-Wishart. A model stores its mean m and the inverse Σ of its
expected precision. Instead of a weight it stores the fraction of the rows, N/n, which determines
the other posterior parameters. The M-step then only adds the prior's pseudo-observations, which is
valid for every covariance structure, and the E-step differs only in its log weights.

A model may have fewer components than the prior. The omitted components have a count of zero.
"""

import math
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array, allocate_zeros
from mixtura._jit.signatures import Arena, ArrayType, Float1D, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray, RecordArray
from mixtura.model.layouts import compute_precision_cholesky, get_matrix_layout
from mixtura.model.linalg import (
    add_outer_product,
    compute_dot_product,
    get_diagonal_row,
    get_first_stored_column,
    is_diagonal,
    scale_and_add,
    sum_values,
)
from mixtura.model.parameters import FactorizedParameters

# The posterior of one component. Its weight, or under a Dirichlet process its stick-breaking
# fraction, is Beta(alpha, beta).
POSTERIOR_DTYPE = np.dtype(
    [
        ("alpha", np.float64),
        ("beta", np.float64),
        ("mean_precision", np.float64),  # β
        ("degrees_of_freedom", np.float64),  # ν
        ("half_log_det_precision", np.float64),  # −½ ln det Σ
    ]
)
PosteriorRecords: TypeAlias = Annotated[RecordArray, ArrayType(POSTERIOR_DTYPE, 1)]


class PriorParams(NamedTuple):
    """The hyperparameters of a prior, as a flat record for compiled code."""

    component_count: int = 0  # 0 if there is no prior
    is_dirichlet_process: bool = False  # Otherwise the weights have a Dirichlet distribution.
    has_shared_covariance: bool = False  # whether all components have one Wishart posterior
    concentration: float = 1.0
    mean_precision: float = 1.0  # β₀
    degrees_of_freedom: float = 1.0  # ν₀
    half_log_det_precision: float = 0.0  # −½ ln det(Ψ₀/ν₀)
    total_weight: float = 0.0  # n, of all the data that the rows of an E-step represent
    sample_expansion: float = 1.0  # n over the weight of those rows; above 1 for a subsample
    mean: Float1D = np.empty(0)  # (d,) m₀
    scatter: Float2D = np.empty((0, 0))  # Ψ₀, in the layout of a covariance

    def with_scatter(self, scatter: FloatArray) -> "PriorParams":
        """Return a copy with Ψ₀ = `scatter` and the corresponding `half_log_det_precision`."""
        scatter = np.array(scatter, order="C")
        factors = compute_precision_cholesky(scatter[None] / self.degrees_of_freedom)
        half_log_det = float(get_matrix_layout(factors).compute_log_determinants(factors)[0])
        return self._replace(scatter=scatter, half_log_det_precision=half_log_det)


NO_PRIOR = PriorParams()


@jit_internal
@optimize_for_size
def _compute_digamma(x: float) -> float:
    """Return ψ(x) for x > 0, by the recurrence ψ(x) = ψ(x + 1) − 1/x and the asymptotic series."""
    offset = 0.0
    while 0 < x < 16:
        offset -= 1 / x
        x += 1
    y = 1 / (x * x)
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y * (1 / 240 - y / 132))))
    return offset + math.log(x) - 0.5 / x - series


@jit_internal
@optimize_for_size
def _compute_log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


@jit_internal
def _get_wishart_multiplicity(prior: PriorParams, k: int) -> float:
    """Return the number of Wishart terms of `prior` per component, in a model of `k` components.

    With a shared covariance, the terms of the omitted components are divided among the `k`.
    """
    return prior.component_count / k if prior.has_shared_covariance else 1.0


@jit_internal
@optimize_for_size
def add_prior(
    prior: PriorParams,
    counts: FloatArray,
    augmented_counts: FloatArray,
    means: FloatArray,
    scatter: FloatArray,
    workspace: FloatArray,
) -> None:
    """Add the pseudo-observations of `prior` to the statistics (Bishop, 10.60 to 10.63).

    `augmented_counts`, `means` and `scatter` are updated in place to ν, m and νΣ.
    """
    multiplicity = _get_wishart_multiplicity(prior, len(counts)) / prior.sample_expansion
    mean_precision = prior.mean_precision / prior.sample_expansion
    mean_offset = workspace
    for j in range(len(counts)):
        prior_fraction = mean_precision / (mean_precision + counts[j])
        for a in range(mean_offset.size):
            mean_offset[a] = means[j, a] - prior.mean[a]
            means[j, a] -= prior_fraction * mean_offset[a]
        augmented_counts[j] += multiplicity * prior.degrees_of_freedom
        scale_and_add(scatter[j], 1.0, multiplicity, prior.scatter)
        add_outer_product(scatter[j], prior_fraction * counts[j], mean_offset)


@jit
@optimize_for_size
def fill_posterior(
    prior: PriorParams, row_fractions: Float1D, precision_cholesky: Float3D, out: PosteriorRecords
) -> None:
    """Write the (k,) `POSTERIOR_DTYPE` records of a model with weights `row_fractions` to `out`."""
    total_count = sum_values(row_fractions) * prior.total_weight
    later_count = 0.0
    for j in range(len(row_fractions) - 1, -1, -1):
        component = out[j]
        count = row_fractions[j] * prior.total_weight
        if prior.is_dirichlet_process:
            component["alpha"] = 1 + count
            component["beta"] = prior.concentration + later_count
        else:
            other_concentration = (prior.component_count - 1) * prior.concentration
            component["alpha"] = prior.concentration + count
            component["beta"] = other_concentration + total_count - count
        later_count += count
        wishart_count = (
            total_count / prior.component_count if prior.has_shared_covariance else count
        )
        half_log_det = 0.0
        for a in range(precision_cholesky.shape[2]):
            row = get_diagonal_row(precision_cholesky, a)
            half_log_det += math.log(precision_cholesky[j, row, a])
        component["mean_precision"] = prior.mean_precision + count
        component["degrees_of_freedom"] = prior.degrees_of_freedom + wishart_count
        component["half_log_det_precision"] = half_log_det


@jit
@optimize_for_size
def fill_log_weights(
    posterior: PosteriorRecords, is_dirichlet_process: bool, d: int, out: Float1D
) -> None:
    """Write the E-step's log weights under `posterior` to `out` (Bishop, 10.67).

    Each is E ln w + ½ (E ln det Λ − ln det E Λ − d/β), for `d` columns.
    """
    log_remaining_stick = 0.0
    for j in range(len(posterior)):
        component = posterior[j]
        degrees_of_freedom = component["degrees_of_freedom"]
        total_digamma = _compute_digamma(component["alpha"] + component["beta"])
        log_weight = log_remaining_stick + _compute_digamma(component["alpha"]) - total_digamma
        out[j] = log_weight - 0.5 * d / component["mean_precision"]
        for a in range(d):
            digamma = _compute_digamma((degrees_of_freedom - a) / 2)
            out[j] += 0.5 * (digamma - math.log(degrees_of_freedom / 2))
        if is_dirichlet_process:
            log_remaining_stick += _compute_digamma(component["beta"]) - total_digamma


@jit_internal
@optimize_for_size
def _compute_log_normalizer(posterior: PosteriorRecords, prior: PriorParams) -> float:
    """Return the log of the normalizing constant of `posterior`, without the powers of π."""
    k = len(posterior)
    d = prior.mean.size
    log_normalizer = 0.0
    if not prior.is_dirichlet_process:
        log_normalizer = -math.lgamma(posterior[0]["alpha"] + posterior[0]["beta"])
    for j in range(k):
        component = posterior[j]
        if prior.is_dirichlet_process:
            log_normalizer += _compute_log_beta(component["alpha"], component["beta"])
        else:
            log_normalizer += math.lgamma(component["alpha"])
        log_normalizer -= 0.5 * d * math.log(component["mean_precision"])
        degrees_of_freedom = component["degrees_of_freedom"]
        log_scale = 0.5 * d * math.log(degrees_of_freedom / 2)
        wishart_term = degrees_of_freedom * (component["half_log_det_precision"] - log_scale)
        for a in range(d):
            wishart_term += math.lgamma((degrees_of_freedom - a) / 2)
        log_normalizer += _get_wishart_multiplicity(prior, k) * wishart_term
    return log_normalizer


@jit
@optimize_for_size
def compute_prior_log_normalizer(arena: Arena, prior: PriorParams, k: int) -> float:
    """Return the log normalizer of `prior` for `k` components, without the powers of π."""
    posterior = allocate_array(arena, (k,), POSTERIOR_DTYPE)
    no_factors = allocate_array(arena, (k, 0, 0), np.float64)
    fill_posterior(prior, allocate_zeros(arena, (k,), np.float64), no_factors, posterior)
    for j in range(k):
        posterior[j]["half_log_det_precision"] = prior.half_log_det_precision
    return _compute_log_normalizer(posterior, prior)


@jit
@optimize_for_size
def compute_log_evidence(arena: Arena, prior: PriorParams, model: FactorizedParameters) -> float:
    """Return ln p(rows, assignments) + ½ n d ln 2π under `prior`, given the posterior `model`."""
    k = model.weights.size
    posterior = allocate_array(arena, (k,), POSTERIOR_DTYPE)
    fill_posterior(prior, model.weights, model.precision_cholesky, posterior)
    return _compute_log_normalizer(posterior, prior) - compute_prior_log_normalizer(prior, k)


@jit_internal
@optimize_for_size
def _compute_prior_trace(
    prior: PriorParams, multiplicity: float, mean: FloatArray, factor: FloatArray
) -> float:
    """Return tr(Σ⁻¹ (cΨ₀ + β₀ (m − m₀)(m − m₀)ᵀ)) for the hyperparameters of `prior`.

    Here c is `multiplicity`, m is `mean`, and Σ⁻¹ = FᵀF for the Cholesky `factor` F.
    """
    trace = 0.0
    for a in range(factor.shape[1]):
        factor_row = factor[get_diagonal_row(factor, a)]
        residual = 0.0
        for b in range(get_first_stored_column(factor, a), a + 1):
            residual += factor_row[b] * (mean[b] - prior.mean[b])
            if is_diagonal(factor):
                product = factor_row[a] * prior.scatter[0, a]
            else:
                product = compute_dot_product(factor_row[: a + 1], prior.scatter[b])
            trace += multiplicity * factor_row[b] * product
        trace += prior.mean_precision * residual * residual
    return trace


@jit
@optimize_for_size
def compute_variational_terms(
    arena: Arena, prior: PriorParams, model: FactorizedParameters, log_weights: Float1D
) -> float:
    """Write the E-step's `log_weights` for the posterior `model`; return KL(posterior ‖ `prior`).

    Any noise component is last in `log_weights`. The lower bound is the log-likelihood under those
    weights minus the divergence. As the posterior is proportional to the prior times the
    likelihood, the divergence is the expected log-likelihood minus the log evidence.
    """
    k, d = model.means.shape
    multiplicity = _get_wishart_multiplicity(prior, k)
    posterior = allocate_array(arena, (k,), POSTERIOR_DTYPE)
    fill_posterior(prior, model.weights, model.precision_cholesky, posterior)
    fill_log_weights(posterior, prior.is_dirichlet_process, d, log_weights)
    divergence = -compute_log_evidence(prior, model)
    for j in range(k):
        component = posterior[j]
        count = model.weights[j] * prior.total_weight
        divergence += count * (log_weights[j] + component["half_log_det_precision"])
        factor = model.precision_cholesky[j]
        trace = _compute_prior_trace(prior, multiplicity, model.means[j], factor)
        divergence += 0.5 * (trace - multiplicity * component["degrees_of_freedom"] * d)

    if log_weights.size > k:  # The noise weight is the first stick-breaking fraction, Beta(1, 1).
        gaussian_count = sum_values(model.weights) * prior.total_weight
        noise_count = prior.total_weight - gaussian_count
        total_digamma = _compute_digamma(2 + prior.total_weight)
        log_noise_weight = _compute_digamma(1 + noise_count) - total_digamma
        log_gaussian_weight = _compute_digamma(1 + gaussian_count) - total_digamma
        log_weights[k] = log_noise_weight
        for j in range(k):
            log_weights[j] += log_gaussian_weight
        divergence += (
            noise_count * log_noise_weight
            + gaussian_count * log_gaussian_weight
            - _compute_log_beta(1 + noise_count, 1 + gaussian_count)
        )
    return float(divergence / prior.sample_expansion)
