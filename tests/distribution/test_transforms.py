"""Column transforms, and the queries of a transformed mixture in original units."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
from scipy import integrate, special, stats

from mixtura import Mixture
from mixtura.distribution.transforms import compute_log_jacobians, parse_transform
from tests.distribution.support import assert_sample_moments, replace_arguments

TRANSFORM_TEXTS = [
    "log",
    "logit",
    "arcsinh:150",
    "power:0",
    "power:0.5",
    "power:1",
    "power:1.7",
    "yeo-johnson:0",
    "yeo-johnson:0.6",
    "yeo-johnson:2",
]
parametrize_transforms = pytest.mark.parametrize("text", TRANSFORM_TEXTS)


def make_mixture(transforms, **options):
    """Return a correlated mixture of two components, with a column for each of `transforms`."""
    d = len(transforms)
    means = np.array([[-0.6, 0.2, 0.4, -0.2], [0.7, -0.3, 0.1, 0.5]])[:, :d]
    covariances = [0.12 * (np.eye(d) + 1), 0.2 * (np.eye(d) - 0.2)]
    return Mixture([0.4, 0.6], means, covariances, transforms=transforms, **options)


def make_noise_options(d):
    return {"noise_weight": 0.2, "noise_box": np.outer([-2.5, 2], np.ones(d))}


@parametrize_transforms
def test_inverse_and_derivatives_are_consistent(text):
    transform = parse_transform(text)
    y = np.array([-5, -0.3, 0.2, 3, np.nan])
    x = transform.invert_values(y)
    np.testing.assert_allclose(transform.transform_values(x), y)
    slopes = (transform.invert_values(y + 1e-6) - transform.invert_values(y - 1e-6)) / 2e-6
    np.testing.assert_allclose(transform.compute_log_derivative(x), -np.log(slopes), atol=1e-7)
    np.testing.assert_allclose(
        transform.compute_inverse_log_derivative(y), np.log(slopes), atol=1e-7
    )


def test_arcsinh_has_relative_accuracy_at_every_magnitude():
    x = np.outer([-1, 1], np.geomspace(1e-300, 1e300, 5000))
    np.testing.assert_allclose(parse_transform("arcsinh").transform_values(x), np.arcsinh(x), 1e-13)


@pytest.mark.parametrize("scale", [1, 1e-200])
def test_log_jacobian_sums_the_log_derivatives_of_exact_values(scale):
    transforms = [parse_transform(text) for text in TRANSFORM_TEXTS * 5]
    rng = np.random.default_rng(0)
    rows = scale * rng.random((20, len(transforms)))
    rows[rng.random(rows.shape) < 0.1] = np.nan
    flags = (rng.random(rows.shape) < 0.1).astype(np.int8)
    terms = np.transpose(
        [g.compute_log_derivative(values) for g, values in zip(transforms, rows.T, strict=True)]
    )
    expected = np.nansum(np.where(flags, 0, terms), axis=1)
    np.testing.assert_allclose(compute_log_jacobians(rows, transforms, flags), expected, 1e-12)


def test_powers_equal_scipy():
    x = np.array([0.01, 0.7, 40])
    actual = parse_transform("power:0.3").transform_values(x)
    np.testing.assert_allclose(actual, special.boxcox(x, 0.3))
    for exponent in 0, 0.6, 2:
        actual = parse_transform(f"yeo-johnson:{exponent}").transform_values(x - 3)
        np.testing.assert_allclose(actual, stats.yeojohnson(x - 3, exponent))


@parametrize_transforms
def test_text_form_pickle_and_copy_keep_the_parameter(text):
    transform = parse_transform(text)
    for restored in transform, pickle.loads(pickle.dumps(transform)), copy.deepcopy(transform):
        assert restored.to_text() == text
        assert restored == transform
        assert restored in ("log", "logit", "arcsinh", "power")
    assert transform != parse_transform("arcsinh:2")


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ("power", "has no exponent"),
        ("sqrt", "Unknown transform"),
        ("log:2", "takes no parameter"),
        ("arcsinh:0", "cofactor"),
        ("power:x", "number after the colon"),
        ("power:-1", "at least 0"),
        ("yeo-johnson:3", "from 0 to 2"),
        (["log", None], "1 entries"),
        ({"absent": "log"}, "not a column"),
    ],
)
def test_invalid_transforms_are_rejected(transforms, message):
    with pytest.raises(ValueError, match=message):
        Mixture([1], [0], [1], transforms=transforms)


def test_lognormal_equals_scipy():
    mixture = Mixture([1], [1.5], [4], transforms="log")
    expected = stats.lognorm(2, scale=np.exp(1.5))
    x = np.array([-1, 0, 1e-9, 3, 1e12])
    p = np.array([0, 1e-200, 0.4, 1])
    np.testing.assert_allclose(mixture.logpdf(x), expected.logpdf(x))
    np.testing.assert_allclose(mixture.cdf(x), expected.cdf(x))
    np.testing.assert_allclose(mixture.cdf(x, upper=True), expected.sf(x))
    np.testing.assert_allclose(mixture.quantile(p), expected.ppf(p))
    np.testing.assert_allclose(mixture.quantile(p, upper=True), expected.isf(p))
    np.testing.assert_allclose(mixture.mean(), expected.mean())
    np.testing.assert_allclose(mixture.covariance(), expected.var())


@parametrize_transforms
def test_density_integrates_to_the_cdf(text):
    mixture = make_mixture([text])
    quantiles = mixture.quantile([0.2, 0.9])
    probability, _ = integrate.quad(lambda x: mixture.pdf([x])[0], *quantiles, epsabs=1e-7)
    assert probability == pytest.approx(0.7, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "location", "scale", "degrees_of_freedom"),
    [
        ("logit", 9, 12, None),
        ("logit", -3, 2, 0.6),
        ("arcsinh:5", 1, 1.5, None),
        ("power:0.02", 1, 2.5, None),
        ("power:1.7", 0.5, 1, None),
        ("power:0.5", 3, 0.5, 5),
        ("yeo-johnson:0", -1, 1.5, None),
        ("yeo-johnson:1.4", 2, 3, 4),
    ],
)
def test_moments_equal_numerical_integration(text, location, scale, degrees_of_freedom):
    mixture = Mixture(
        [1], [location], [scale**2], transforms=text, degrees_of_freedom=degrees_of_freedom
    )
    transform = parse_transform(text)
    standard = stats.t(degrees_of_freedom) if degrees_of_freedom else stats.norm()
    limit = np.inf if degrees_of_freedom else 30
    edges = np.unique([-limit, -9, 0, 9, limit, (transform.breakpoint - location) / scale])

    def integrate_power(order):
        def compute_integrand(z):
            return transform.invert_values(location + scale * z) ** order * standard.pdf(z)

        return sum(integrate.quad(compute_integrand, *pair)[0] for pair in pairwise(edges))

    mean = integrate_power(1)
    assert mixture.mean().item() == pytest.approx(mean, rel=1e-7)
    assert mixture.covariance().item() == pytest.approx(integrate_power(2) - mean**2, rel=1e-6)


MIXTURES = {
    "closed forms": make_mixture([None, "log", "arcsinh:3", "arcsinh"]),
    "quadrature": make_mixture(["log", "logit", "power:0.5", None], **make_noise_options(4)),
    "t": make_mixture([None, "logit", "yeo-johnson:0.8", "power:1.5"], degrees_of_freedom=[15, 30]),
}
parametrize_mixtures = pytest.mark.parametrize("mixture", MIXTURES.values(), ids=MIXTURES)


@parametrize_mixtures
def test_samples_have_the_mean_and_covariance(mixture):
    assert_sample_moments(mixture.sample(200_000, seed=0), mixture.mean(), mixture.covariance())


def test_covariance_by_quadrature_equals_the_closed_form():
    expected = make_mixture(["log", "log", "arcsinh", None]).covariance()
    actual = make_mixture(["power:1e-10", "power:1e-10", "arcsinh", None]).covariance()
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
    expected = make_mixture([None, None], degrees_of_freedom=3).covariance()
    actual = make_mixture(["power:1", "yeo-johnson:1"], degrees_of_freedom=3).covariance()
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


@parametrize_mixtures
def test_conditional_queries_agree(mixture):
    rows = mixture.sample(4, seed=0)
    rows[:, :2] = 0.6, 0.3
    conditional = mixture.condition({0: 0.6, 1: 0.3})
    expected = mixture.logpdf(rows) - mixture.marginal([0, 1]).logpdf(rows[:, :2])
    np.testing.assert_allclose(conditional.logpdf(rows[:, 2:]), expected, rtol=1e-9)

    rows[:, 2:] = np.nan
    rows[1, 0] = np.nan
    means, covariances = mixture.regress(rows[:, :2], [2, 3])
    np.testing.assert_allclose(means[0], conditional.mean(), rtol=1e-8)
    np.testing.assert_allclose(covariances[0], conditional.covariance(), rtol=1e-7)
    conditional = mixture.condition({1: 0.3})
    np.testing.assert_allclose(covariances[1], conditional.covariance()[1:, 1:], rtol=1e-7)
    imputed = mixture.impute(rows)
    np.testing.assert_allclose(imputed[:, 2:], means, rtol=1e-8)
    np.testing.assert_allclose(imputed[1, [0, 2, 3]], conditional.mean(), rtol=1e-8)
    assert (imputed[:, 1] == 0.3).all()
    draws = mixture.impute(np.tile(rows[0], (40_000, 1)), draw=True, seed=0)
    assert_sample_moments(draws[:, 2:], means[0], covariances[0])


def test_regression_on_transformed_inputs_equals_regression_on_their_transforms():
    mixture = make_mixture(["log", None])
    expected = replace_arguments(mixture, transforms=None).regress(np.log([0.5, 3]), 1)
    for actual, expected_moment in zip(mixture.regress([0.5, 3], 1), expected, strict=True):
        np.testing.assert_allclose(actual, expected_moment)


@parametrize_mixtures
def test_tail_probability_is_the_fraction_of_samples_with_lower_density(mixture):
    rows = mixture.sample(40_000, seed=0)
    expected = stats.rankdata(mixture.logpdf(rows)) / len(rows)
    np.testing.assert_allclose(mixture.tail_probability(rows), expected, atol=0.012)


def test_log_t_has_quantiles_and_draws_but_no_mean():
    mixture = make_mixture([None, "log"], degrees_of_freedom=1.2)
    for query in (
        mixture.mean,
        lambda: mixture.impute([[1, np.nan]]),
        lambda: mixture.regress([1], 1),
    ):
        with pytest.raises(ValueError, match=r"column 1 does not exist.*'log'"):
            query()
    assert np.isfinite(mixture.impute([[np.nan, 1]])).all()
    assert mixture.impute([[1, np.nan]], draw=True, seed=0)[0, 1] > 0
    samples = mixture.sample(20_000, seed=0)
    assert np.isfinite(mixture.logpdf(samples)).all()
    assert np.mean(samples[:, 1] < mixture.marginal(1).quantile(0.3)) == pytest.approx(0.3, 0.05)
    assert np.isfinite(mixture.tail_probability(samples)).all()


def test_value_outside_the_domain_has_zero_density_and_no_component():
    mixture = make_mixture([None, "logit"], names=["x", "p"])
    rows = np.array([[0, 0.5], [0, np.nan], [0, 1], [0, -2]])
    assert (mixture.pdf(rows) > 0).tolist() == [True, True, False, False]
    assert (mixture.tail_probability(rows) > 0).tolist() == [True, True, False, False]
    for query in mixture.predict, mixture.log_responsibilities, mixture.impute:
        with pytest.raises(ValueError, match=r"'p' has the value 1 in row 2, outside.*\(0, 1\)"):
            query(rows)
    with pytest.raises(ValueError, match="outside the domain"):
        mixture.condition({"p": 0})
    with pytest.raises(ValueError, match="infinite value in row 1"):
        mixture.logpdf([[0, 0.5], [0, np.inf]])


def test_summary_is_in_original_units():
    mixture = Mixture([1], [np.log(2000)], [np.log(2) ** 2], names=["mass"], transforms="log")
    assert "2000 (1000 to 4000)" in mixture.summary()
    assert "log for mass" in mixture.summary()
