"""The t family's densities and latent scales equal SciPy's."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from mixtura._utils.blocks import DataBlock
from mixtura.backends import reference
from mixtura.backends.dispatch import SIMD_BACKEND
from mixtura.backends.packing import pack_parameters
from mixtura.backends.protocol import Output
from mixtura.model.parameters import Parameters
from mixtura.model.student import (
    MAX_DEGREES_OF_FREEDOM,
    MIN_DEGREES_OF_FREEDOM,
    compute_log_constant,
    compute_prior_log_scale,
    estimate_degrees_of_freedom,
    estimate_tail_information,
)
from tests.backends.problems import assert_statistics_close, make_problem


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("missing_fraction", [0.0, 0.3])
def test_log_joint_equals_scipy(diagonal, missing_fraction):
    X, _, mixture, model = make_problem(
        40, 5, 3, diagonal, np.float64, missing_fraction, student=True
    )
    block = DataBlock(X, missing_per_row=missing_fraction)
    actual = SIMD_BACKEND.evaluate_rows(block, model, Output.LOG_JOINT)
    for row, log_joint in zip(X, actual, strict=True):
        observed = ~np.isnan(row)
        for j, nu in enumerate(model.degrees_of_freedom):
            scale = mixture.covariances[j][np.ix_(observed, observed)]
            component = stats.multivariate_t(mixture.means[j, observed], scale, nu)
            expected = np.log(mixture.weights[j]) + component.logpdf(row[observed])
            assert log_joint[j] == pytest.approx(expected, abs=1e-10)


def test_pooled_scatter_of_tied_components_equals_reference():
    X, _, mixture, model = make_problem(900, 7, 4, False, student=True)
    covariances = np.tile(25 * mixture.covariances[0], (4, 1, 1))
    arrays = np.array(mixture.weights), np.array(mixture.means), covariances
    model = pack_parameters(Parameters(*arrays, model.degrees_of_freedom), X.dtype)
    actual = SIMD_BACKEND.accumulate_statistics(DataBlock(X), model, pooled=True)
    expected = reference.accumulate_statistics(DataBlock(X), model)
    actual, expected = (s._replace(scatter=s.scatter.sum(0)) for s in (actual, expected))
    assert_statistics_close(actual, expected, len(X), 1e-10)


@pytest.mark.parametrize("nu", [0.3, 1.0, 2.5, 39.0, 41.0, 900.0])
def test_prior_log_scale_equals_digamma_and_m_step_inverts_it(nu):
    log_scale = compute_prior_log_scale(nu)
    assert log_scale == pytest.approx(special.digamma(nu / 2) - np.log(nu / 2), abs=1e-14)
    expected = np.clip(nu, MIN_DEGREES_OF_FREEDOM, MAX_DEGREES_OF_FREEDOM)
    assert estimate_degrees_of_freedom(1.0, log_scale) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("nu", [3.0, 2500.0, 1e9, 1e15])
def test_log_constant_is_accurate_for_any_degrees_of_freedom(nu):
    # Γ(x + 2) / Γ(x) = x (x + 1)
    assert compute_log_constant(nu, 4) == pytest.approx(np.log1p(2 / nu), abs=1e-14)


@pytest.mark.parametrize("nu", [2.0, 10.0, 100.0])
def test_tail_information_approximates_variance_of_score(nu):
    def compute_weighted_squared_score(x):
        upper, lower = (stats.t.logpdf(x, 1 / (1 / nu + step)) for step in (1e-5, -1e-5))
        return stats.t.pdf(x, nu) * ((upper - lower) / 2e-5) ** 2

    expected = 2 * integrate.quad(compute_weighted_squared_score, 0, np.inf)[0]
    assert estimate_tail_information(nu, 1) == pytest.approx(expected, rel=0.15)
