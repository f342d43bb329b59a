"""The factor backend, against the reference E-step on the equivalent full covariances."""

import numpy as np
import pytest

from mixtura._utils.blocks import DataBlock
from mixtura.backends import factor_distances, reference
from mixtura.backends.dispatch import select_backend
from mixtura.backends.factor import accumulate_moments
from mixtura.backends.packing import pack_parameters
from mixtura.backends.protocol import Output
from mixtura.model.factors import join_factors, split_factors
from mixtura.model.layouts import FACTOR, get_diagonals, get_layout, to_full_matrices
from mixtura.model.parameters import NO_BOX, Parameters

K = 3


def make_models(d, q, dtype, separation=1.0, loading_scale=1.0, noise=False, student=False):
    """Return rows, and the same mixture packed in the factor layout and in float64 full layout."""
    rng = np.random.default_rng(0)
    means = 50 + separation * rng.normal(size=(K, d))
    factors = loading_scale * rng.normal(size=(K, q, d))
    variances = rng.uniform(0.5, 2, (K, d))
    labels = rng.integers(K, size=300)
    X = means[labels] + np.einsum("nq,nqd->nd", rng.normal(size=(300, q)), factors[labels])
    X += np.sqrt(variances[labels]) * rng.normal(size=X.shape)
    parameters = Parameters(np.array([0.5, 0.3, 0.2]), means, join_factors(variances, factors))
    box = NO_BOX
    if noise:
        box = np.array([X.min(0) - 1, X.max(0) + 1])
        parameters = parameters._replace(weights=0.7 * parameters.weights)
    if student:
        parameters = parameters._replace(degrees_of_freedom=np.array([2.0, 8.0, 300.0]))
    full = parameters._replace(covariances=to_full_matrices(parameters.covariances))
    model = pack_parameters(parameters, np.dtype(dtype), box)
    return X.astype(dtype), model, pack_parameters(full, np.dtype(np.float64), box)


def make_block(X, missing_fraction):
    X[np.random.default_rng(1).random(X.shape) < missing_fraction] = np.nan
    return DataBlock(X, missing_per_row=float(np.isnan(X).any()))


@pytest.mark.parametrize("d", range(1, 6))
@pytest.mark.parametrize("q", range(1, 7))
def test_factor_shape_is_never_that_of_another_layout(d, q):
    factors = np.random.default_rng(0).normal(size=(K, q, d))
    stored = join_factors(np.ones((K, d)), factors)
    assert get_layout(stored) is FACTOR
    np.testing.assert_array_equal(split_factors(stored)[1], factors)
    full = factors.mT @ factors + np.eye(d)
    np.testing.assert_allclose(get_diagonals(stored), get_diagonals(full))
    log_dets = FACTOR.compute_log_determinants(FACTOR.compute_precision_cholesky(stored))
    np.testing.assert_allclose(log_dets, -np.linalg.slogdet(full)[1] / 2)


@pytest.mark.parametrize("output", list(Output))
@pytest.mark.parametrize("missing_fraction", [0, 0.1, 0.7])
@pytest.mark.parametrize(("noise", "student"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("d", "q"), [(2, 1), (12, 3)])
def test_row_outputs_equal_those_of_full_covariances(
    output, missing_fraction, noise, student, d, q
):
    X, model, full_model = make_models(d, q, np.float64, noise=noise, student=student)
    block = make_block(X, missing_fraction)
    actual = select_backend(block, model).evaluate_rows(block, model, output)
    expected = select_backend(block, full_model).evaluate_rows(block, full_model, output)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 2e-4)])
@pytest.mark.parametrize(("separation", "loading_scale"), [(1, 1), (300, 1), (1, 100)])
@pytest.mark.parametrize("row_count", [1, 300])
def test_log_density_is_accurate_despite_cancellation(
    dtype, tolerance, separation, loading_scale, row_count
):
    X, model, full_model = make_models(40, 4, dtype, separation, loading_scale)
    block = DataBlock(X[:row_count])
    actual = select_backend(block, model).evaluate_rows(block, model, Output.LOG_DENSITY)
    expected = reference.compute_log_joint(block.rows.astype(np.float64), full_model)
    np.testing.assert_allclose(actual, np.logaddexp.reduce(expected, axis=1), rtol=tolerance)


@pytest.mark.parametrize("missing_fraction", [0, 0.1, 0.7])
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(("noise", "student"), [(False, False), (True, False), (True, True)])
def test_moments_are_projections_of_full_scatter(missing_fraction, hard, noise, student):
    X, model, full_model = make_models(9, 2, np.float64, noise=noise, student=student)
    rng = np.random.default_rng(2)
    block = make_block(X, missing_fraction)._replace(
        weights=rng.uniform(0.5, 3, len(X)), labels=rng.choice([-1, -1, -1, 0, 2], len(X))
    )
    moments = accumulate_moments(block, model, hard)
    actual = moments.to_statistics(model)
    expected = reference.accumulate_statistics(block, full_model, hard)
    diagonal_expected = expected._replace(scatter=get_diagonals(expected.scatter)[:, None])
    for name in actual._fields:
        np.testing.assert_allclose(
            getattr(actual, name), getattr(diagonal_expected, name), rtol=1e-8, err_msg=name
        )
    scales, axes = split_factors(model.precision_cholesky)
    shifts = expected.means - model.centers
    outer_products = moments.scale_sums[:, None, None] * shifts[:, None] * shifts[..., None]
    second_moments = (expected.scatter + outer_products) * scales[:, None] * scales[..., None]
    np.testing.assert_allclose(moments.projections, axes @ second_moments, rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("separation", [1.5, 4.0, 1e3])
@pytest.mark.parametrize("has_labels", [False, True])
def test_pruning_leaves_moments_unchanged(dtype, separation, has_labels, monkeypatch):
    rng = np.random.default_rng(0)
    k, q, d = 32, 3, 100
    means = 100 + separation * rng.normal(size=(k, d))
    means[1] = means[0] + 0.1  # These two overlap.
    factors = rng.normal(size=(k, q, d))
    factors[1] = factors[0]
    labels = rng.integers(k, size=400)
    X = means[labels] + np.einsum("nq,nqd->nd", rng.normal(size=(400, q)), factors[labels])
    X += rng.normal(size=X.shape)
    parameters = Parameters(np.full(k, 1 / k), means, join_factors(np.ones((k, d)), factors))
    model = pack_parameters(parameters, np.dtype(dtype))
    block = DataBlock(X.astype(dtype), rng.choice([-1, -1, 5], 400) if has_labels else None)
    expected = accumulate_moments(block, model, hard=False)
    monkeypatch.setattr(factor_distances, "MIN_PRUNED_FLOPS", 0)
    assert factor_distances._choose_bound_columns(block, model)
    actual = accumulate_moments(block, model, hard=False)
    tolerance = 1e-9 if dtype == np.float64 else 1e-3
    for values, expected_values in zip(actual, expected, strict=True):
        assert np.abs(values - expected_values).max() <= tolerance * np.abs(expected_values).max()
