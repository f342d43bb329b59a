"""The calibration and the ordering of `Mixture.tail_probability`."""

import pickle

import numpy as np
import pytest
from scipy import stats

from mixtura import Mixture, fit
from tests.distribution.support import make_test_mixture, parametrize_mixtures
from tests.support import add_missing_values, get_parameters, make_random_mixture


def assert_uniform(p):
    """Assert that `p` is uniform. For n = 100,000, the KS statistic exceeds 0.005 in 1% of runs."""
    assert stats.kstest(p, "uniform").statistic < 0.006
    assert np.mean(p < 0.002) == pytest.approx(0.002, rel=0.25)


@parametrize_mixtures
def test_tail_probability_is_uniform_on_samples(mixture):
    assert_uniform(mixture.tail_probability(mixture.sample(100_000, seed=1)))


@pytest.mark.parametrize(
    "mixture",
    [
        make_random_mixture(1, 4),
        make_random_mixture(30, 5),
        make_random_mixture(2, 60, separation=8),
        Mixture(np.full(8, 1 / 8), np.zeros((8, 2)), np.ones((8, 2))),
        Mixture([0.999, 0.001, 0], [0, 0, 1], [1e-12, 1e12, 1]),
        Mixture([1], [[0, 0]], [[1, 1]], noise_weight=0.6, noise_box=[[-1e4, -1e4], [1e4, 1e4]]),
        Mixture([1], [[0, 0]], [[1, 1]], noise_weight=0.05, noise_box=[[0, -1], [9, 1]]),
    ],
    ids=["narrow", "wide", "many", "identical", "near point mass", "flat noise", "offset noise"],
)
def test_tail_probability_is_uniform_for_edge_case_mixtures(mixture):
    assert_uniform(mixture.tail_probability(mixture.sample(100_000, seed=1)))


@parametrize_mixtures
def test_incomplete_row_uses_marginal_distribution(mixture):
    rows = add_missing_values(mixture.sample(100_000, seed=1), [0.4, 0, 0.4, 0])
    actual = mixture.tail_probability(rows)
    lacks_both_columns = np.isnan(rows[:, [0, 2]]).all(1)
    assert_uniform(actual)
    expected = mixture.marginal([1, 3]).tail_probability(rows[lacks_both_columns, 1::2])
    assert (actual[lacks_both_columns] == expected).all()
    assert mixture.tail_probability([[np.nan] * 4]) == 1


@pytest.mark.parametrize("d", [1, 2, 5, 60])
def test_single_gaussian_matches_chi_squared(d):
    mixture = make_random_mixture(d, 1)
    probabilities = np.r_[np.geomspace(1e-290, 0.9, 300), 0.999]
    direction = np.linalg.cholesky(mixture.covariances[0])[:, -1]
    rows = mixture.means + np.sqrt(stats.chi2.isf(probabilities, d))[:, None] * direction
    np.testing.assert_allclose(mixture.tail_probability(rows), probabilities, rtol=1e-8)


def test_far_tail_matches_numerical_integral():
    mixture = Mixture([0.3, 0.3, 0.4], [-1, 0, 2], [1, 3, 2.5])
    grid = np.linspace(-60, 60, 1_200_001)
    density = np.sort(mixture.pdf(grid))
    x = np.array([1, 3, 6, 9, 14, -20])
    expected = np.interp(mixture.pdf(x), density, density.cumsum() * 1e-4)
    np.testing.assert_allclose(mixture.tail_probability(x), expected, rtol=0.05)


@parametrize_mixtures
def test_tail_probability_decreases_at_any_distance(mixture):
    rows = np.geomspace(12, 1e9, 500)[:, None] * [1, -1, 1, 1]
    actual = mixture.tail_probability(rows)
    assert (np.diff(actual) < 0).all()
    assert mixture.tail_probability([[1e200, 0, 0, 0]]) == 0


def test_gaussians_break_ties_in_uniform_noise():
    mixture = Mixture([1], [[0, 0]], [[1, 1]], noise_weight=0.2, noise_box=[[-500] * 2, [500] * 2])
    distances = np.linspace(0, 600, 3000) * 2**0.5
    actual = mixture.tail_probability(distances[:, None] * [0.5**0.5, 0.5**0.5])
    assert (np.diff(actual) < 0).all()
    is_inside = (distances > 20) & (distances < 500)
    expected = 0.2 * (1 - np.pi * distances[is_inside] ** 2 / 1e6)
    np.testing.assert_allclose(actual[is_inside], expected, atol=0.002)


def test_tail_probability_is_deterministic():
    mixture = make_test_mixture(noise=True)
    rows = add_missing_values(mixture.sample(50_000, seed=0), [0.1, 0, 0, 0])
    actual = mixture.tail_probability(rows)
    restored = pickle.loads(pickle.dumps(mixture))
    assert (restored.tail_probability(rows[::-9], threads=1) == actual[::-9]).all()
    assert mixture.tail_probability(rows.astype(np.float32)) == pytest.approx(actual, abs=1e-5)
    assert mixture.tail_probability(rows[:0]).shape == (0,)


@pytest.mark.parametrize("noise", [False, True])
def test_dependent_columns_do_not_mask_anomalies(noise):
    def add_dependent_columns(rows):
        totals = [] if noise else [rows.sum(1), 2 * rows.sum(1)]
        return np.column_stack([np.full(len(rows), 7.0), rows, *totals])

    rows, test_rows = np.split(make_random_mixture(3, 2, separation=6).sample(1000, seed=0), 2)
    expected = fit(rows, 2, noise=noise).mixture.tail_probability(test_rows)
    wide_mixture = pickle.loads(
        pickle.dumps(fit(add_dependent_columns(rows), 2, noise=noise).mixture)
    )
    assert wide_mixture.tail_probability(add_dependent_columns(test_rows)) == pytest.approx(
        expected, abs=0.003
    )
    uncalibrated = Mixture(**wide_mixture.__getstate__() | {"tail_calibration": None})
    assert_uniform(uncalibrated.tail_probability(wide_mixture.sample(100_000, seed=1)))
    perturbed_columns = [0] if noise else [0, 2, 5]
    for column in perturbed_columns:
        anomalous_rows = add_dependent_columns(test_rows)
        anomalous_rows[:, column] += 0.1
        for mixture in wide_mixture, uncalibrated:
            assert mixture.tail_probability(anomalous_rows).max() < 1e-9


def test_collinearity_is_discounted_only_if_its_columns_are_present():
    rows = make_random_mixture(3, 1).sample(500, seed=0)
    rows = np.c_[rows, rows.sum(1)]
    mixture = fit(rows, 1).mixture
    expected = mixture.marginal([0, 1, 2]).tail_probability(rows[:, :3])
    for columns in [3, 2, 1, 0], [3, 0, 1]:
        actual = mixture.marginal(columns).tail_probability(rows[:, columns])
        assert actual == pytest.approx(expected, abs=1e-4)
    assert mixture.tail_probability(rows * [1, np.nan, 1, 1]) == pytest.approx(expected, abs=1e-4)
    conditional = mixture.condition({3: rows[0, 3]})
    assert conditional.tail_probability(rows[:1, :3]) == pytest.approx(
        conditional.marginal([0, 1]).tail_probability(rows[:1, :2])
    )


def test_tail_probability_is_scale_invariant():
    mixture = make_random_mixture(3, 4)
    scales = np.array([1e-60, 1, 1e90])
    weights, means, covariances = get_parameters(mixture)
    scaled = Mixture(weights, means * scales, covariances * np.outer(scales, scales))
    rows = mixture.sample(100, seed=0)
    assert scaled.tail_probability(rows * scales) == pytest.approx(mixture.tail_probability(rows))


def test_infinite_value_raises_descriptive_error():
    with pytest.raises(ValueError, match="Column 1 has an infinite value in row 1"):
        make_random_mixture(2, 2).tail_probability([[np.nan, 0], [0, np.inf]])
