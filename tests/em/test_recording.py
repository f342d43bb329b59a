"""The detection of discrete columns, clipping limits, point masses and basins."""

import numpy as np
import pytest

from mixtura._utils.threads import ThreadPool
from mixtura.em.column_statistics import compute_column_statistics, find_clipping_limits

NO_LIMITS = [-np.inf, np.inf]


def compute_statistics(make_values, n):
    rng = np.random.default_rng(n)
    rows = np.c_[make_values(rng, n), rng.normal(size=n)]
    return compute_column_statistics(rows, np.finfo(np.float64).eps, ThreadPool(1))


def impute_mean(values, rng):
    is_missing = rng.random(len(values)) < 0.15
    return np.where(is_missing, values[~is_missing].mean(), values)


def make_scale_means(rng, n):
    item_counts = np.where(rng.random(n) < 0.1, 4, 5)
    return (np.round(rng.normal(2.8, 0.7, n) * item_counts) / item_counts).clip(1, 4)


def add_zeros(values, rng):
    return values * (rng.random(len(values)) < 0.6)


@pytest.mark.parametrize("n", [400, 4000])
@pytest.mark.parametrize(
    ("make_values", "expected"),
    [
        (lambda rng, n: rng.normal(size=n).clip(-1.8, None), [-1.8, np.inf]),
        (lambda rng, n: rng.normal(size=n).clip(1.2, None), [1.2, np.inf]),
        (lambda rng, n: rng.normal(size=n).clip(-0.5, 1), [-0.5, 1]),
        (lambda rng, n: rng.normal(80, 20, n).round().clip(None, 100), [-np.inf, 100]),
        (lambda rng, n: (rng.normal(size=n) + 9 * rng.integers(2, size=n)).clip(0), [0, np.inf]),
        (lambda rng, n: rng.normal(size=n), NO_LIMITS),
        (lambda rng, n: rng.exponential(size=n).round(2), NO_LIMITS),
        (lambda rng, n: add_zeros(rng.normal(50, 10, n), rng), NO_LIMITS),
        (lambda rng, n: add_zeros(rng.lognormal(3.9, 0.5, n), rng), NO_LIMITS),
        (lambda rng, n: add_zeros(rng.poisson(3, n), rng), NO_LIMITS),
        (lambda rng, n: rng.negative_binomial(0.5, 0.1, n), NO_LIMITS),
        (lambda rng, n: rng.random(n) < 0.2, NO_LIMITS),
    ],
)
def test_find_clipping_limits_returns_piles_that_adjoin_a_population(make_values, expected, n):
    assert find_clipping_limits(compute_statistics(make_values, n))[:, 0].tolist() == expected


@pytest.mark.parametrize("n", [400, 4000])
@pytest.mark.parametrize(
    ("make_values", "step", "basin_count"),
    [
        (lambda rng, n: rng.random(n) < 0.03, 1, 1),
        (lambda rng, n: impute_mean(rng.random(n) < 0.3, rng), 1, 1),
        (lambda rng, n: impute_mean(rng.choice(5, n, p=[0.1, 0.1, 0.2, 0.4, 0.2]), rng), 1, 1),
        (make_scale_means, 0.2, 1),
        (lambda rng, n: rng.poisson(20, n), 1, 1),
        (lambda rng, n: rng.negative_binomial(1, 0.1, n), 1, 1),
        (lambda rng, n: add_zeros(rng.poisson(3, n), rng), 1, 1),
        (lambda rng, n: add_zeros(rng.poisson(12, n), rng), 1, 2),
        (lambda rng, n: rng.poisson(rng.choice([2, 20], n)), 1, 2),
    ],
)
def test_discrete_column_has_expected_step_and_basins(make_values, step, basin_count, n):
    recording = compute_statistics(make_values, n).recordings[0]

    assert recording.step == pytest.approx(step)
    assert len(recording.basin_variances) == basin_count


@pytest.mark.parametrize("n", [150, 4000])
def test_finely_rounded_column_is_continuous(n):
    assert not compute_statistics(lambda rng, n: rng.normal(5, 0.6, n).round(1), n).recordings
