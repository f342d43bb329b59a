"""Queries of mixtures of t distributions, compared with SciPy and numerical integration."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp, softmax

from mixtura import Mixture
from tests.distribution.support import (
    assert_sample_moments,
    make_test_mixture,
    parametrize_mixtures,
    replace_arguments,
)

DEGREES_OF_FREEDOM = [9.0, 14.0, 40.0]


def make_t_mixture(base=None, degrees_of_freedom=DEGREES_OF_FREEDOM):
    return replace_arguments(base or make_test_mixture(), degrees_of_freedom=degrees_of_freedom)


def test_densities_equal_scipy():
    mixture = make_t_mixture(degrees_of_freedom=[0.7, 3, 50])
    rows = mixture.sample(40, seed=0)
    components = zip(mixture.means, mixture.covariances, mixture.degrees_of_freedom, strict=True)
    log_joint = np.log(mixture.weights) + np.transpose(
        [stats.multivariate_t(*component).logpdf(rows) for component in components]
    )
    np.testing.assert_allclose(mixture.logpdf(rows), logsumexp(log_joint, 1), rtol=1e-10)
    np.testing.assert_allclose(mixture.responsibilities(rows), softmax(log_joint, 1), atol=1e-10)
    assert (mixture.predict(rows) == log_joint.argmax(1)).all()


@parametrize_mixtures
def test_conditional_density_is_joint_over_marginal(mixture):
    mixture = make_t_mixture(mixture, [0.7, 3, 50])
    rows = np.c_[np.full((9, 2), [2.0, -1.0]), mixture.sample(9, seed=0)[:, 2:]]
    expected = mixture.logpdf(rows) - mixture.marginal([0, 1]).logpdf(rows[:, :2])
    conditional = mixture.condition({0: 2.0, 1: -1.0})
    np.testing.assert_allclose(conditional.logpdf(rows[:, 2:]), expected, rtol=1e-9)
    assert conditional.degrees_of_freedom.tolist() == [2.7, 5, 52]


@parametrize_mixtures
def test_samples_have_the_mean_and_covariance(mixture):
    mixture = make_t_mixture(mixture)
    assert_sample_moments(mixture.sample(100_000, seed=0), mixture.mean(), mixture.covariance())


@parametrize_mixtures
def test_regression_and_imputation_equal_conditioning(mixture):
    mixture = make_t_mixture(mixture)
    inputs = np.array([[1.0, 2.0], [np.nan, -6.0], [np.nan, np.nan]])
    means, covariances = mixture.regress(inputs, [3, 2])
    rows = np.c_[inputs, np.full((3, 2), np.nan)]
    np.testing.assert_allclose(mixture.impute(rows)[:, [3, 2]], means, rtol=1e-8)
    for index, given in enumerate([{0: 1.0, 1: 2.0}, {1: -6.0}, {}]):
        conditional = mixture.condition(given).marginal([-1, -2])
        np.testing.assert_allclose(means[index], conditional.mean(), rtol=1e-8)
        np.testing.assert_allclose(covariances[index], conditional.covariance(), atol=1e-8)
    draws = mixture.impute(np.tile(rows[1], (40_000, 1)), draw=True, seed=0)
    assert_sample_moments(draws[:, [3, 2]], means[1], covariances[1])


def test_moments_that_do_not_exist_are_infinite_or_refused():
    mixture = make_t_mixture(degrees_of_freedom=[2, 5, 5])
    assert np.isfinite(mixture.mean()).all()
    assert (np.diag(mixture.covariance()) == np.inf).all()
    cauchy = make_t_mixture(degrees_of_freedom=1)
    for query in cauchy.mean, cauchy.covariance, lambda: cauchy.impute([[np.nan] * 4]):
        with pytest.raises(ValueError, match=r"does not exist.*freedom exceed 1"):
            query()
    means, covariances = cauchy.marginal([0, 1]).regress([1.0], 1)
    assert np.isfinite(means).all()
    assert covariances.item() == np.inf


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("noise", [False, True])
def test_cdf_integrates_the_density_and_quantile_inverts_it(upper, noise):
    mixture = make_t_mixture(make_test_mixture(noise=noise), [1.5, 3, 1e4]).marginal(0)
    probability, _ = integrate.quad(lambda x: mixture.pdf([x])[0], -3, 4)
    assert abs(np.diff(mixture.cdf([-3, 4], upper=upper))) == pytest.approx(probability)
    p = np.r_[10.0 ** np.arange(-300, 0, 13), 0.3, 0.5, 0.9, 1 - 1e-12]
    quantiles = mixture.quantile(p, upper=upper)
    np.testing.assert_allclose(mixture.cdf(quantiles, upper=upper), p, rtol=1e-9)
    limits = mixture.quantile([0, 1, np.nan], upper=upper)
    np.testing.assert_array_equal(limits * (-1 if upper else 1), [-np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(mixture.cdf(limits, upper=upper), [0, 1, np.nan])


def test_cauchy_quantiles_have_relative_accuracy_in_both_tails():
    mixture = Mixture([1], [0], [4], degrees_of_freedom=1)
    p = np.array([1e-300, 1e-160, 1e-20, 0.25])
    np.testing.assert_allclose(mixture.quantile(p), -2 / np.tan(np.pi * p), rtol=1e-11)
    np.testing.assert_allclose(mixture.quantile(1 - 2.0**-50), 2**51 / np.pi, rtol=1e-11)


@pytest.mark.parametrize("degrees_of_freedom", [0.5, 4, 1e6])
def test_tail_probability_of_one_component_is_the_f_tail(degrees_of_freedom):
    mixture = Mixture([1], [[0, 0, 0]], [[1, 1, 1]], degrees_of_freedom=degrees_of_freedom)
    radii = np.geomspace(0.1, 1e8 if degrees_of_freedom < 10 else 12, 30)
    expected = stats.f(3, degrees_of_freedom).sf(radii**2 / 3)
    actual = mixture.tail_probability(np.outer(radii, [1, 0, 0]))
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@parametrize_mixtures
def test_tail_probability_is_uniform(mixture):
    mixture = make_t_mixture(mixture, [1, 3, 50])
    assert stats.kstest(mixture.tail_probability(mixture.sample(20_000, 0)), "uniform")[0] < 0.012


@pytest.mark.parametrize("value", [0, -1, np.inf, np.nan, [3, 4]])
def test_invalid_degrees_of_freedom_are_rejected(value):
    with pytest.raises(ValueError, match="degrees_of_freedom must"):
        make_t_mixture(degrees_of_freedom=value)


def test_summary_shows_degrees_of_freedom():
    lines = make_t_mixture(make_test_mixture(noise=True)).summary().splitlines()
    assert [line.split()[2] for line in lines[:4]] == ["df", "9", "14", "40"]
