"""The SIMD fast paths (pruning, row queues, tied covariances) match the reference."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mixtura._utils.blocks import DataBlock
from mixtura.backends import reference
from mixtura.backends.dispatch import SIMD_BACKEND, write_row_outputs
from mixtura.backends.packing import pack_parameters
from mixtura.backends.protocol import Output
from mixtura.model.parameters import Parameters
from tests.backends.problems import TOLERANCES, assert_statistics_close, make_problem, to_float64
from tests.support import assert_all_close, compute_conditional_moments


def make_separated_problem(n, d, k, covariance, separation, dtype):
    """Return rows with a few outliers, and a mixture whose means are `separation` apart."""
    rng = np.random.default_rng(n)
    means = separation * rng.normal(size=(k, d))
    factors = np.eye(d) + rng.normal(size=(k, d, d)) / d
    matrices = factors @ factors.mT
    covariances = {
        "full": matrices,
        "tied": matrices[[0] * k],
        "diag": matrices.diagonal(0, 1, 2)[:, None],
    }[covariance]
    X = means[rng.integers(k, size=n)] + rng.normal(size=(n, d))
    X[::97] = separation * rng.normal(size=X[::97].shape)
    parameters = Parameters(np.full(k, 0.9 / k), means, np.ascontiguousarray(covariances))
    noise_box = np.outer([-9.0, 9.0], [1 + separation] * d)
    return X.astype(dtype), pack_parameters(parameters, np.dtype(dtype), noise_box)


def make_unit_covariance_model(means):
    k, d = means.shape
    parameters = Parameters(np.full(k, 1 / k), means, np.tile(np.eye(d), (k, 1, 1)))
    return pack_parameters(parameters, means.dtype)


def make_integer_weights(n):
    return np.random.default_rng(0).integers(3, size=n).astype(float)


@settings(max_examples=50)
@example(
    n=1100, d=39, k=600, covariance="diag", separation=3, dtype=np.float64, order="C", hard=False
)
@example(
    n=1100, d=26, k=600, covariance="diag", separation=8, dtype=np.float32, order="F", hard=True
)
@given(
    n=st.sampled_from([1, 70, 333, 1100]),
    d=st.sampled_from([3, 9, 26, 39, 70]),
    k=st.sampled_from([3, 12, 40]),
    covariance=st.sampled_from(["full", "tied", "diag"]),
    separation=st.sampled_from([0.3, 1.5, 3, 8]),
    dtype=st.sampled_from([np.float64, np.float32]),
    order=st.sampled_from("CF"),
    hard=st.booleans(),
)
def test_fast_paths_match_reference(n, d, k, covariance, separation, dtype, order, hard):
    X, model = make_separated_problem(n, d, k, covariance, separation, dtype)
    X = np.asarray(X, order=order)
    block = DataBlock(X, weights=make_integer_weights(n))
    assert_statistics_close(
        SIMD_BACKEND.accumulate_statistics(block, model, hard),
        reference.accumulate_statistics(to_float64(block), model, hard),
        n,
        TOLERANCES[dtype],
    )
    log_joint = reference.compute_log_joint(X.astype(np.float64), model)
    responsibilities, log_density = reference.compute_responsibilities(log_joint, hard=False)
    for output, expected in [
        (Output.RESPONSIBILITIES, responsibilities),
        (Output.LOG_DENSITY, log_density),
        (Output.ASSIGNMENTS, log_joint.argmax(1)),
    ]:
        actual = np.empty(expected.shape, expected.dtype)
        assert write_row_outputs(DataBlock(X), model, output, actual)
        assert_all_close([actual], [expected], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_tied_log_density_is_accurate_at_any_separation(dtype):
    for separation in 10.0 ** np.arange(6):
        X, model = make_separated_problem(300, 8, 4, "tied", separation, dtype)
        actual = SIMD_BACKEND.evaluate_rows(DataBlock(X), model.without_noise, Output.LOG_DENSITY)
        log_joint = reference.compute_log_joint(X.astype(np.float64), model.without_noise)
        _, expected = reference.compute_responsibilities(log_joint, hard=False)
        np.testing.assert_allclose(actual, expected, rtol=1e-5 if dtype == np.float32 else 1e-12)


@settings(max_examples=40)
@given(
    n=st.sampled_from([100, 333, 1100]),
    d=st.sampled_from([6, 7, 9, 26]),
    k=st.sampled_from([3, 12]),
    separation=st.sampled_from([0.3, 1.5, 8, 1e3]),
    dtype=st.sampled_from([np.float64, np.float32]),
    hard=st.booleans(),
)
def test_pooled_scatter_has_reference_sum(n, d, k, separation, dtype, hard):
    X, model = make_separated_problem(n, d, k, "tied", separation, dtype)
    block = DataBlock(X, weights=make_integer_weights(n))
    actual = SIMD_BACKEND.accumulate_statistics(block, model, hard, pooled=True)
    expected = reference.accumulate_statistics(to_float64(block), model, hard)
    assert_statistics_close(
        actual._replace(scatter=actual.scatter.sum(0)),
        expected._replace(scatter=expected.scatter.sum(0)),
        n,
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize(("cluster_std", "expect_pooled"), [(1, True), (1e-9, False)])
def test_scatter_is_pooled_only_without_cancellation(cluster_std, expect_pooled):
    means = np.eye(3, 6) * 20
    X = means.repeat(100, 0) + cluster_std * np.random.default_rng(0).normal(size=(300, 6))
    model = make_unit_covariance_model(means)
    scatter = SIMD_BACKEND.accumulate_statistics(DataBlock(X), model, pooled=True).scatter
    assert np.allclose(scatter[0], scatter[1], atol=0) == expect_pooled
    expected = 100 * X.reshape(3, 100, 6).var(1).sum(0)
    np.testing.assert_allclose(scatter.sum(0).diagonal(), expected, 1e-5)


@pytest.mark.parametrize("pooled", [False, True])
def test_empty_component_keeps_its_mean(pooled):
    means = np.eye(3, 6) * [[1], [2], [40]]
    block = DataBlock(np.random.default_rng(0).normal(size=(300, 6)))
    model = make_unit_covariance_model(means)
    actual = SIMD_BACKEND.accumulate_statistics(block, model, pooled=pooled)
    np.testing.assert_array_equal(actual.means[2], means[2])


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_imputed_values_equal_conditional_means(missing_fraction):
    X, _, mixture, model = make_problem(40, 3, 1, False, missing_fraction=missing_fraction)
    block = DataBlock(X, missing_per_row=3 * missing_fraction)
    actual = SIMD_BACKEND.evaluate_rows(block, model, Output.IMPUTED_VALUES)
    expected = [
        compute_conditional_moments(mixture.means[0], mixture.covariances[0], row)[0] for row in X
    ]
    assert_all_close([actual], [expected], 1e-11)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize(("last_value", "expected"), [(0.0, True), (1e200, False)])
def test_write_row_outputs_reports_overflow(missing_fraction, last_value, expected):
    X, _, _, model = make_problem(40, 3, 2, False, missing_fraction=missing_fraction)
    X[-1] = last_value
    block = DataBlock(X, missing_per_row=3 * missing_fraction)
    assert write_row_outputs(block, model, Output.LOG_DENSITY, np.empty(40)) == expected
