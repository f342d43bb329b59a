"""The vectorized elementary functions, and the normal generator that uses them."""

import numba
import numpy as np
import pytest
from scipy.stats import kstest

from mixtura._jit.intrinsics import (
    compute_vector_exp,
    compute_vector_log,
    get_lane_count,
    load_vector,
    store_vector,
)
from mixtura.backends.sampling import sample_standard_normal


@numba.njit
def compute_exp_and_log(x):
    """Return exp of the first row of `x`, and log of the second."""
    y = np.empty_like(x)
    for r in range(0, x.shape[1], get_lane_count(x)):
        store_vector(y, 0, r, compute_vector_exp(load_vector(x, 0, r)))
        store_vector(y, 1, r, compute_vector_log(load_vector(x, 1, r)))
    return y


@pytest.mark.parametrize(("dtype", "min_exponent"), [(np.float64, -700), (np.float32, -80)])
def test_exp_and_log_are_accurate_to_four_epsilon(dtype, min_exponent):
    x = np.array([np.linspace(min_exponent, 0, 2**14), np.geomspace(1, 1e6, 2**14)], dtype)
    expected = [np.exp(x[0], dtype=np.float64), np.log(x[1], dtype=np.float64)]
    np.testing.assert_allclose(compute_exp_and_log(x), expected, rtol=4 * np.finfo(dtype).eps)


def test_sample_standard_normal_equals_box_muller_transform():
    u, v = np.random.default_rng(0).random((2, 2**15))
    radius = np.sqrt(-2 * np.log1p(-u))
    angle = 2 * np.pi * (v - 0.5)
    actual = sample_standard_normal(2, 2**15, np.random.default_rng(0))
    np.testing.assert_allclose(actual, radius * [np.cos(angle), np.sin(angle)], atol=1e-14)


def test_sample_standard_normal_passes_kolmogorov_smirnov_test():
    samples = sample_standard_normal(33_333, 3, np.random.default_rng(1))
    assert kstest(samples.ravel(), "norm").pvalue > 0.01
