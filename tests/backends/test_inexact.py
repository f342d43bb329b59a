"""The E-step for measurement errors and censored values equals the equations and quadrature."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from mixtura._utils.blocks import DataBlock
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import pack_parameters
from mixtura.backends.protocol import Output
from mixtura.model.parameters import Parameters
from mixtura.model.statistics import Statistics
from tests.backends.problems import assert_statistics_close, make_problem


def condition_row(row, sides, error, mean, covariance):
    """Return ln p(row), and the true row's mean and covariance. Censored values are independent."""
    total = covariance + error
    exact = ~np.isnan(row) & (sides == 0)
    log_density = 0.0
    if exact.any():
        marginal = stats.multivariate_normal(mean[exact], total[np.ix_(exact, exact)])
        log_density = marginal.logpdf(row[exact])
    d = len(row)
    joint_mean = np.r_[mean, mean]  # of the measured row and the true row
    joint = np.block([[total, covariance], [covariance, covariance]])
    indices = np.flatnonzero(exact)
    gain = np.linalg.solve(total[np.ix_(exact, exact)], joint[indices]).T
    joint_mean = joint_mean + gain @ (row - mean)[exact]
    joint = joint - gain @ joint[indices]
    for a in np.flatnonzero(sides):
        std = joint[a, a] ** 0.5
        z = sides[a] * (joint_mean[a] - row[a]) / std
        log_density += special.log_ndtr(z)
        ratio = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
        slopes = joint[a] / std
        joint_mean = joint_mean + sides[a] * ratio * slopes
        joint = joint - ratio * (ratio + z) * np.outer(slopes, slopes)
    return log_density, joint_mean[d:], joint[d:, d:]


def make_errors(kind, n, d, rng):
    if kind == "none":
        return None, np.zeros((n, d, d))
    if kind == "diagonal":
        variances = rng.exponential(size=(n, 1, d)) * (rng.random((n, 1, d)) < 0.8)
        return variances, variances * np.eye(d)
    factors = rng.normal(size=(n, d, d)) / 2
    return factors @ factors.mT, factors @ factors.mT


@given(
    n=st.integers(1, 40),
    d=st.integers(1, 6),
    k=st.integers(1, 3),
    diagonal=st.booleans(),
    error_kind=st.sampled_from(["none", "diagonal", "full"]),
    is_censored=st.booleans(),
    missing_fraction=st.sampled_from([0.0, 0.3]),
    is_labeled=st.booleans(),
)
def test_statistics_and_outputs_equal_equations(
    n, d, k, diagonal, error_kind, is_censored, missing_fraction, is_labeled
):
    X, components, mixture, model = make_problem(n, d, k, diagonal, np.float64, missing_fraction)
    rng = np.random.default_rng(n)
    errors, error_matrices = make_errors(error_kind, n, d, rng)
    sides = rng.integers(-1, 2, (n, d), np.int8) * ~np.isnan(X) * is_censored
    if not diagonal or error_kind == "full":
        sides *= np.arange(d) == rng.integers(d, size=(n, 1))
    weights = rng.random(n)
    labels = np.where(np.arange(n) % 2, components, -1) if is_labeled else None
    censoring = sides.astype(np.int8) if is_censored or errors is None else None
    block = DataBlock(X, labels, weights, missing_fraction, errors, censoring)

    results = [
        condition_row(X[i], sides[i], error_matrices[i], mixture.means[j], mixture.covariances[j])
        for i in range(n)
        for j in range(k)
    ]
    log_densities, means, covariances = (
        np.reshape(values, (n, k, *np.shape(values[0]))) for values in zip(*results, strict=True)
    )
    log_joint = log_densities + np.log(mixture.weights)
    backend = select_backend(block, model)
    unweighted = block._replace(weights=None)
    actual = backend.evaluate_rows(unweighted, model, Output.LOG_JOINT)
    np.testing.assert_allclose(actual, log_joint, rtol=1e-10, atol=1e-10)
    actual = backend.evaluate_rows(unweighted, model, Output.IMPUTED_VALUES)
    expected = np.einsum("nk,nkd->nd", special.softmax(log_joint, 1), means)
    np.testing.assert_allclose(actual, expected, atol=1e-9)

    if is_labeled:
        log_joint[(labels[:, None] >= 0) & (labels[:, None] != np.arange(k))] = -np.inf
    probabilities = special.softmax(log_joint, 1)
    responsibilities = weights[:, None] * probabilities
    counts = responsibilities.sum(0)
    centers = np.einsum("nk,nkd->kd", responsibilities, means) / np.maximum(counts, 1e-300)[:, None]
    deltas = means - centers
    products = covariances + deltas[..., None] * deltas[..., None, :]
    scatter = model.layout.convert_matrices(np.einsum("nk,nkab->kab", responsibilities, products))
    log_likelihood = weights @ special.logsumexp(log_joint, 1)
    entropy = weights @ special.entr(probabilities).sum(1)
    expected = Statistics(counts, centers, scatter, log_likelihood, entropy)
    assert_statistics_close(backend.accumulate_statistics(block, model), expected, n, 1e-9)


def compute_censored_log_probabilities(limits, covariance):
    d = limits.shape[1]
    model = pack_parameters(
        Parameters(np.ones(1), np.zeros((1, d)), covariance[None]), limits.dtype
    )
    block = DataBlock(limits, censoring=np.full(limits.shape, -1, np.int8))
    return select_backend(block, model).evaluate_rows(block, model, Output.LOG_DENSITY)


def test_one_censored_value_is_exact_in_both_tails():
    limits = np.r_[-np.geomspace(1e-3, 1e7, 200), np.linspace(0, 50, 200)]
    actual = compute_censored_log_probabilities(limits[:, None], np.ones((1, 1)))
    np.testing.assert_allclose(actual, special.log_ndtr(limits), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("d", "correlation", "max_error"),
    [(2, 0.3, 5e-4), (2, 0.6, 5e-3), (2, 0.9, 0.035), (5, 0.6, 0.02), (5, 0.9, 0.08)],
)
def test_correlated_censored_values_are_within_stated_error(d, correlation, max_error):
    limits = np.linspace(-4, 3, 15)[:, None] * np.ones(d)
    # Equally correlated values are independent given one common factor.
    factors, weights = np.polynomial.hermite_e.hermegauss(150)
    z_scores = (limits[:, :1] - correlation**0.5 * factors) / (1 - correlation) ** 0.5
    expected = np.log(special.ndtr(z_scores) ** d @ weights / weights.sum())
    actual = compute_censored_log_probabilities(limits, correlation + (1 - correlation) * np.eye(d))
    assert np.abs(actual - expected).max() < max_error


def test_noise_density_is_integrated_over_censored_interval():
    box = np.array([[-10.0, -10.0], [30.0, 10.0]])
    parameters = Parameters(np.array([0.5]), np.zeros((1, 2)), np.ones((1, 1, 2)))
    model = pack_parameters(parameters, box.dtype, box)
    rows = np.array([[0.0, 1.0], [0.0, np.nan], [-20.0, 1.0]])
    block = DataBlock(rows, censoring=np.array([[-1, 0], [1, 0], [-1, 0]], np.int8))
    log_joint = select_backend(block, model).evaluate_rows(block, model, Output.LOG_JOINT)
    np.testing.assert_allclose(np.exp(log_joint[:, 1]), [0.5 / 4 / 20, 0.5 * 3 / 4, 0])


def test_model_above_size_limit_is_refused():
    k, d = 5, 1000
    parameters = Parameters(np.full(k, 1 / k), np.zeros((k, d)), np.ones((k, 1, d)))
    block = DataBlock(np.zeros((1, d)), error_covariances=np.eye(d)[None])
    model = pack_parameters(parameters, np.float64)
    with pytest.raises(ValueError, match="above the limit"):
        select_backend(block, model).accumulate_statistics(block, model)
