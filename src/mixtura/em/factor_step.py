"""One EM iteration for a mixture of factor analyzers, Σⱼ = Ψⱼ + LⱼLⱼᵀ.

In units where Ψ = I, the best loadings are the leading eigenvectors of a component's covariance S,
with the squared lengths λ − 1. The E-step gives only the products SU with the current directions U.
They determine the Nyström approximation SU (UᵀSU)⁻¹ UᵀS, which is below S and agrees with it on U.
Its eigenvectors therefore never lower the likelihood, and converge like a subspace iteration.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.factor import FactorMoments, accumulate_moments, merge_moments
from mixtura.backends.packing import PackedMixture, pack_factorized_parameters
from mixtura.em.e_step import estimate_e_step_flops
from mixtura.em.m_step import EMPTY_COUNT, MIN_NOISE_FRACTION
from mixtura.em.problem import Problem
from mixtura.em.regularization import VARIANCE_FLOOR_RATIO, InsufficientPrecisionError
from mixtura.em.shrinkage import compute_fade
from mixtura.model.factors import compute_whitening, join_factors, split_factors, sum_squares
from mixtura.model.parameters import FactorizedParameters, Parameters
from mixtura.model.statistics import Statistics
from mixtura.model.student import estimate_degrees_of_freedom

# The squared length, where Ψ = I, of a factor that explains nothing. It keeps its direction.
UNUSED_FACTOR_VARIANCE = 1e-10
NYSTROM_SHIFT = 1e-7  # It is added to S, which may have a lower rank than U.
MIN_SPECIFIC_FRACTION = 1e-12  # of the variance that the factors add to a column
MIN_FLOAT32_SPECIFIC_FRACTION = 1e-3  # of a variance, below which float32 moments are too coarse
MIN_PRIOR_COUNT = 4.0  # An inverse gamma prior with fewer pseudo-observations has no variance.
MAX_SHRINKAGE = 1 - 1e-6  # It keeps the pseudo-count finite.


class Expectation(NamedTuple):
    """The result of an E-step."""

    model: FactorizedParameters
    packed_model: PackedMixture
    moments: FactorMoments
    statistics: Statistics  # with diagonal scatter matrices


class Spectrum(NamedTuple):
    """The approximate leading eigenpairs of each component's covariance, in units where Ψ = I.

    If the factors are shared, the arrays have one entry in place of k, for the pooled covariance.
    """

    counts: FloatArray  # (k,)
    eigenvalues: FloatArray  # (k, p) descending
    eigenvectors: FloatArray  # (k, p, d)
    variances: FloatArray  # (k, d) the diagonal of the covariance
    units: FloatArray  # (k, d) the standard deviations √Ψ


class VariancePrior(NamedTuple):
    """The regularization of the specific variances, Ψ = max((N R + ν T) / (N − m + ν), floor).

    R is the maximum-likelihood estimate. The penalty is ν KL(N(0, T) ‖ N(0, Ψ)) − ½ m ln det Ψ/T.
    """

    pseudo_counts: FloatArray  # (k,) ν
    absorbed_counts: FloatArray  # (k,) m, the rows that a mean and its factors take from R
    targets: FloatArray  # (k, d) T
    floors: FloatArray  # (d,)

    def compute_penalty(self, covariances: FloatArray) -> float:
        """Return the penalty of the factor `covariances`, in nats."""
        if not self.pseudo_counts.any():
            return 0.0
        ratios = self.targets / split_factors(covariances)[0]
        log_ratios = np.log(ratios)
        divergences = (ratios - 1 - log_ratios).sum(1)
        return (
            float(self.pseudo_counts @ divergences + self.absorbed_counts @ log_ratios.sum(1)) / 2
        )


def _accumulate_block(
    model: PackedMixture, hard: bool, block: DataBlock, _: slice
) -> FactorMoments:
    return accumulate_moments(block, model, hard)


def run_factor_e_step(problem: Problem, parameters: Parameters) -> Expectation:
    """Return the E-step on the rows of `problem`, for `parameters` in the factor layout."""
    weights, means, covariances, degrees_of_freedom = parameters
    whitening = compute_whitening(covariances)
    model = FactorizedParameters(weights, means, covariances, whitening, degrees_of_freedom)
    dataset = problem.dataset
    packed_model = pack_factorized_parameters(
        weights,
        means,
        whitening,
        dataset.dtype,
        problem.constraints.noise_box,
        problem.constraints.component_classes,
        degrees_of_freedom,
    )
    moments = dataset.map_reduce(
        partial(_accumulate_block, packed_model, problem.spec.is_hard),
        merge_moments,
        estimate_e_step_flops(dataset, covariances.shape),
    )
    problem.report_progress(1)
    if not (np.isfinite(moments.log_likelihood) and np.isfinite(moments.squares).all()):
        if dataset.dtype == np.float32:
            raise InsufficientPrecisionError
        raise ValueError(
            "Squared distances overflow. Remove the extreme rows, or use initial means closer to "
            "the data."
        )
    return Expectation(model, packed_model, moments, moments.to_statistics(packed_model))


def compute_spectrum(problem: Problem, expectation: Expectation) -> Spectrum:
    """Return the spectrum of the rows in `expectation`, including any ridge of `problem`."""
    moments = expectation.moments
    packed_whitening = expectation.packed_model.precision_cholesky
    scales, axes = split_factors(packed_whitening.astype(np.float64, copy=False))
    counts = np.maximum(moments.counts, EMPTY_COUNT)[:, None]
    shifts = moments.sums / np.maximum(moments.scale_sums, EMPTY_COUNT)[:, None]
    pooled_counts = moments.counts
    ridges = problem.spec.ridge * scales * scales
    variances = np.maximum(moments.squares - shifts * moments.sums, 0) / counts + ridges

    inverse_lengths = np.maximum(sum_squares(axes), 1e-300)[..., None] ** -0.5
    directions = axes * inverse_lengths
    products = moments.projections - (axes @ shifts[..., None]) * moments.sums[:, None]
    products *= inverse_lengths / counts[..., None]
    products += directions * (ridges + NYSTROM_SHIFT)[:, None]
    if problem.spec.shares_factors:
        fractions = counts.T / counts.sum()
        variances, products = fractions @ variances, np.tensordot(fractions, products, 1)
        directions, scales = directions[:1], scales[:1]
        pooled_counts = pooled_counts.sum(keepdims=True)
    values, vectors = np.linalg.eigh(directions @ products.mT)
    rounding_errors = np.finfo(packed_whitening.dtype).eps * values[:, -1:]
    values = np.maximum(values, np.maximum(rounding_errors, NYSTROM_SHIFT))
    roots = (vectors / np.sqrt(values)[:, None]).mT @ products
    values, vectors = np.linalg.eigh(roots @ roots.mT)
    eigenvectors = vectors.mT[:, ::-1] @ roots
    eigenvectors *= np.maximum(sum_squares(eigenvectors), 1e-300)[..., None] ** -0.5
    return Spectrum(
        pooled_counts, values[:, ::-1] - NYSTROM_SHIFT, eigenvectors, variances, 1 / scales
    )


def estimate_factors(spectrum: Spectrum, factor_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the (k, p, d) factors and the (k, d) residual variances, in the units of the data.

    Directions of `spectrum` after the first `factor_count` become unused factors.
    """
    factor_variances = np.maximum(spectrum.eigenvalues - 1, UNUSED_FACTOR_VARIANCE)
    factor_variances[:, factor_count:] = UNUSED_FACTOR_VARIANCE
    factors = spectrum.eigenvectors * np.sqrt(factor_variances)[..., None]
    residuals = np.maximum(spectrum.variances - np.einsum("kpd,kpd->kd", factors, factors), 0)
    factors *= spectrum.units[:, None]
    return factors, residuals * np.square(spectrum.units)


def get_variance_floors(problem: Problem, k: int) -> FloatArray:
    """Return the (d,) smallest specific variances of `k` components of `problem`.

    A single component has all rows, so it cannot collapse onto a quantized value.
    """
    floors = VARIANCE_FLOOR_RATIO * problem.column_statistics.robust_variances
    return (
        np.maximum(floors, problem.limits.min_variances)
        if k > 1 or problem.spec.shares_factors
        else floors
    )


def estimate_variance_prior(
    problem: Problem, counts: FloatArray, residuals: FloatArray, factor_count: int
) -> VariancePrior:
    """Return the prior of the specific variances, for components with `counts` and `residuals`.

    By default, the target is the pooled residual variances times a scale for each component. The
    pseudo-count matches the dispersion of the variances about it, beyond their sampling error
    (empirical Bayes, as in Smyth 2004). A single component has no other to pool with.
    """
    k, d = residuals.shape
    spec = problem.spec
    floors = get_variance_floors(problem, k)
    if spec.shrinkage is not None or k == 1 or not spec.auto_regularize:
        amount = min(spec.shrinkage or 0.0, MAX_SHRINKAGE) if k > 1 else 0.0
        pooled = np.maximum(counts @ residuals / max(counts.sum(), EMPTY_COUNT), floors)
        return VariancePrior(
            counts * amount / (1 - amount), np.zeros(k), np.tile(pooled, (k, 1)), floors
        )

    row_weight = problem.limits.duplication_factor / problem.limits.observed_fraction
    row_counts = np.maximum(counts / row_weight, EMPTY_COUNT)
    # The mean and each factor absorb one row, and their errors add as much to the residuals of a
    # new row. Factors that fill most of the columns leave no such residuals.
    # In the t family, the latent scales would cancel that correction.
    absorbed_rows = 0.0 if spec.is_student else 1 + factor_count * max(1 - factor_count / d, 0)
    freedoms = row_counts * np.square(np.maximum(1 - absorbed_rows / row_counts, 0.03))
    scatter = row_counts[:, None] * residuals
    pooled = np.maximum(scatter.sum(0) / freedoms.sum(), floors)
    is_estimable = row_counts > absorbed_rows + 1
    if not is_estimable.any():  # The factors reproduce the rows, so use the column variances.
        pooled = np.maximum(problem.column_statistics.robust_variances, floors)
    scales = ((scatter / pooled).mean(1) + 1) / (freedoms + 1)
    targets = np.maximum(scales[:, None] * pooled, floors)

    estimates = np.maximum(scatter / freedoms[:, None], floors)
    free_rows = row_counts - absorbed_rows
    dispersions = (estimates / targets).var(1) * free_rows
    independent_fractions = 1 - freedoms / freedoms.sum()  # The target includes the component.
    excess = (dispersions - 2 * independent_fractions)[is_estimable].sum()
    information = ((free_rows + 2) * independent_fractions)[is_estimable].sum()
    prior_count = MIN_PRIOR_COUNT + 2 * information / excess if excess > 0 else np.inf
    pseudo_counts = np.minimum(prior_count, row_counts / (1 - MAX_SHRINKAGE) + MIN_PRIOR_COUNT)
    fades = np.array([compute_fade(count, d) for count in row_counts.tolist()])
    fades[(residuals <= floors).any(1)] = 1  # A variance would collapse.
    # The fade applies to the weight of the target, which is bounded.
    amounts = fades * pseudo_counts / (pseudo_counts + row_counts)
    pseudo_counts = row_weight * row_counts * amounts / (1 - amounts)
    absorbed_counts = row_weight * fades * (row_counts - freedoms)
    return VariancePrior(pseudo_counts, absorbed_counts, targets, floors)


def estimate_weights(problem: Problem, statistics: Statistics) -> FloatArray:
    """Return the (k,) weights for `statistics`, which leave room for any noise component."""
    total_count = statistics.counts.sum() + statistics.noise_count
    if problem.spec.has_noise:
        total_count += max(MIN_NOISE_FRACTION * total_count - statistics.noise_count, 0)
    weights: FloatArray = statistics.counts / total_count
    if weights.sum() < EMPTY_COUNT:  # The noise has every row.
        weights[:] = EMPTY_COUNT
    return weights


def run_factor_m_step(
    problem: Problem,
    expectation: Expectation,
    spectrum: Spectrum,
    factor_count: int,
    prior: VariancePrior | None = None,
) -> tuple[Parameters, VariancePrior]:
    """Return the parameters with `factor_count` factors that follow `expectation`, and their prior.

    If `prior` is None, it is estimated. An empty component keeps its covariance.
    """
    statistics = expectation.statistics
    counts = spectrum.counts
    factors, residuals = estimate_factors(spectrum, factor_count)
    scale_means, log_scale_means = statistics.scale_means, statistics.log_scale_means
    if problem.spec.is_student and not (prior and prior.pseudo_counts.any()):
        # Parameter expansion (Liu, Rubin and Wu 1998): in many columns, EM hardly moves the scale.
        expansions = scale_means
        if problem.spec.shares_factors:
            expansions = np.average(scale_means, 0, statistics.counts + EMPTY_COUNT, keepdims=True)
        factors /= np.sqrt(expansions)[:, None, None]
        residuals /= expansions[:, None]
        scale_means = scale_means / expansions
        log_scale_means = log_scale_means - np.log(expansions)
    prior = prior or estimate_variance_prior(problem, counts, residuals, factor_count)
    scatter = counts[:, None] * residuals + prior.pseudo_counts[:, None] * prior.targets
    # A component that has lost rows since the prior was estimated cannot absorb as many.
    freedoms = np.maximum(
        counts - prior.absorbed_counts + prior.pseudo_counts, prior.pseudo_counts / 4 + EMPTY_COUNT
    )
    floors = np.maximum(
        prior.floors, MIN_SPECIFIC_FRACTION * np.einsum("kpd,kpd->kd", factors, factors)
    )
    variances = np.maximum(scatter / freedoms[:, None], floors)
    if problem.dataset.dtype == np.float32:
        total_variances = spectrum.variances * np.square(spectrum.units)
        if (variances < MIN_FLOAT32_SPECIFIC_FRACTION * total_variances).any():
            raise InsufficientPrecisionError
    covariances = join_factors(variances, factors)
    if problem.spec.shares_factors:
        covariances = covariances.repeat(len(statistics.counts), 0)
    else:
        is_empty = counts < EMPTY_COUNT
        covariances[is_empty] = expectation.model.covariances[is_empty]
    scales = scale_means.tolist(), log_scale_means.tolist()
    degrees_of_freedom = np.array(list(map(estimate_degrees_of_freedom, *scales)))
    weights = estimate_weights(problem, statistics)
    return Parameters(weights, statistics.means, covariances, degrees_of_freedom), prior
