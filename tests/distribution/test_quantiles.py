"""The CDF and the quantile function of a univariate mixture."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import quad

from mixtura import Mixture

TAIL_PROBABILITIES = np.geomspace(1e-300, 0.5, 200)
PROBABILITIES = np.r_[
    TAIL_PROBABILITIES, np.linspace(0.001, 0.999, 999), 1 - np.geomspace(1e-15, 0.5, 50)
]
MIXTURES = {
    "single": Mixture([1], [3], [4]),
    "overlapping": Mixture([0.2, 0.5, 0.3], [-1, 0, 4], [0.3, 2, 9]),
    "separated": Mixture([0.25, 0.25, 0.5], [-500, -480, 300], [1, 1, 4]),
    "near point mass": Mixture([0.5, 0.5 - 1e-9, 1e-9, 0], [0, 0, 9, 1], [1e-20, 1, 1e6, 1]),
    "tiny": Mixture([0.4, 0.6], [1e-100, 3e-100], [1e-200, 2e-200]),
    "noise": Mixture([0.4, 0.6], [0, 7], [1, 4], noise_weight=0.3, noise_box=[-3, 9]),
    "many": Mixture(np.full(200, 0.005), np.arange(200.0) ** 1.5, np.ones(200)),
}
parametrize_mixtures = pytest.mark.parametrize("mixture", MIXTURES.values(), ids=list(MIXTURES))


def evaluate_with_scipy(mixture, x, method_name):
    gaussians = stats.norm(mixture.means[:, 0], np.sqrt(mixture.variances[:, 0]))
    result = getattr(gaussians, method_name)(x[:, None]) @ mixture.weights
    if mixture.noise_box is not None:
        low, high = mixture.noise_box[:, 0]
        result += mixture.noise_weight * getattr(stats.uniform(low, high - low), method_name)(x)
    return result


@parametrize_mixtures
@pytest.mark.parametrize("upper", [False, True])
def test_cdf_matches_scipy_and_quantile_inverts_it(mixture, upper):
    x = mixture.quantile(PROBABILITIES, upper=upper)
    np.testing.assert_allclose(mixture.cdf(x, upper=upper), PROBABILITIES, rtol=1e-9)
    np.testing.assert_allclose(
        evaluate_with_scipy(mixture, x, "sf" if upper else "cdf"), PROBABILITIES, rtol=1e-9
    )


@parametrize_mixtures
def test_quantile_is_monotone_and_accurate_in_upper_tail(mixture):
    assert (np.diff(mixture.quantile(np.unique(PROBABILITIES))) >= 0).all()
    p = 1 - np.geomspace(1e-15, 0.01, 30)
    np.testing.assert_allclose(
        evaluate_with_scipy(mixture, mixture.quantile(p), "sf"), 1 - p, rtol=1e-9
    )


@given(st.integers(0, 10**6))
def test_quantile_is_accurate_to_floating_point_spacing(seed):
    rng = np.random.default_rng(seed)
    k = rng.integers(1, 8)
    means = rng.normal(size=k) * 10 ** rng.uniform(-2, 4)
    variances = 10 ** rng.uniform(-8, 8, k)
    mixture = Mixture(rng.dirichlet(np.full(k, 0.3)), means, variances)
    p = np.r_[
        PROBABILITIES[::20], mixture.weights[np.argsort(means)].cumsum()[:-1].clip(1e-99, 1 - 1e-9)
    ]
    x = mixture.quantile(p)
    tolerance = 2 * np.abs(np.spacing(x))
    assert (mixture.cdf(x - tolerance) <= p * (1 + 1e-11)).all()
    assert (mixture.cdf(x + tolerance) >= p * (1 - 1e-11)).all()


def test_quantile_is_accurate_at_noise_boundary():
    mixture = Mixture([1], [100], [1], noise_weight=0.5, noise_box=[0, 200])
    assert mixture.quantile(TAIL_PROBABILITIES[:-9]) == pytest.approx(
        400 * TAIL_PROBABILITIES[:-9], rel=1e-12, abs=0
    )
    assert mixture.quantile(1 / 400, upper=True) == pytest.approx(199, rel=1e-14)


def test_cdf_equals_integral_of_pdf():
    mixture = MIXTURES["noise"]
    integral = quad(lambda x: mixture.pdf([x])[0], -40, 8.5, points=[-3, 0])[0]
    assert mixture.cdf(8.5) == pytest.approx(integral, rel=1e-10)


@pytest.mark.parametrize("offset", [10, 30, 1000])
def test_median_of_symmetric_clusters_is_midpoint(offset):
    median = Mixture([0.5, 0.5], [-offset, offset], [1, 1]).quantile(0.5)
    assert median == pytest.approx(0, abs=1e-9)


def test_quantile_equals_mean_if_std_is_below_spacing():
    assert Mixture([1], [1e18], [1]).quantile(PROBABILITIES) == pytest.approx(1e18, rel=1e-15)


def test_endpoints_are_exact_and_nan_propagates():
    mixture = MIXTURES["many"]
    endpoints = [-np.inf, np.inf, np.nan]
    np.testing.assert_equal(mixture.cdf(endpoints), [0, 1, np.nan])
    np.testing.assert_equal(mixture.quantile([0, 1, None]), endpoints)
    np.testing.assert_equal(mixture.quantile([1, 0, None], upper=True), endpoints)


def test_output_shape_matches_input():
    mixture = Mixture([1], [0], [1], names=["x"])
    assert isinstance(mixture.cdf(0), float)
    assert mixture.cdf(0) == mixture.quantile(0.5) + 0.5 == 0.5
    assert mixture.cdf(np.zeros((2, 3))).shape == mixture.quantile(np.zeros((2, 3))).shape == (2, 3)
    assert mixture.cdf(mixture.sample(5)).shape == (5,)
    assert mixture.cdf([]).shape == mixture.quantile([]).shape == (0,)
    assert mixture.cdf(pd.DataFrame({"w": [5], "x": [0]})).tolist() == [0.5]


def test_invalid_input_raises_descriptive_error():
    with pytest.raises(ValueError, match="lacks the model's columns"):
        Mixture([1], [0], [1], names=["x"]).cdf(pd.Series([1.0], name="y"))
    with pytest.raises(ValueError, match="from 0 to 1, not 95"):
        MIXTURES["single"].quantile([0.5, 95])
    with pytest.raises(ValueError, match=r"has 2\. Choose one first, with marginal"):
        Mixture([1], [[0, 0]], [[1, 1]]).cdf(0)
    with pytest.raises(ValueError, match="no file '1'"):
        MIXTURES["single"].cdf("1")
