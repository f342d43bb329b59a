"""Each layout's operations agree with dense linear algebra."""

import numpy as np
import pytest
from scipy.linalg import eigh

from mixtura.model.layouts import DIAGONAL, FULL, get_matrix_layout

every_layout = pytest.mark.parametrize("layout", [DIAGONAL, FULL], ids=["diagonal", "full"])


def make_covariances(layout, d, k=2):
    """Return `k` covariances in `layout`, and the same as (k, d, d) matrices."""
    rows = np.random.default_rng(d).normal(size=(k, 3 * d, d))
    dense = rows.mT @ rows
    if layout.is_diagonal:
        dense *= np.eye(d)
    return np.ascontiguousarray(layout.convert_matrices(dense)), dense


def assert_matrices_close(layout, actual, expected):
    np.testing.assert_allclose(layout.to_full_matrices(actual), expected, atol=1e-12)


@every_layout
@pytest.mark.parametrize("d", [*range(1, 14), 64, 67])
def test_cholesky_factors_match_lapack(layout, d):
    covariances, dense = make_covariances(layout, d)
    lower = np.linalg.cholesky(dense)
    precision_cholesky = layout.compute_precision_cholesky(covariances)
    assert_matrices_close(layout, layout.compute_cholesky(covariances), lower.mT)
    assert_matrices_close(layout, precision_cholesky, np.linalg.inv(lower))
    np.testing.assert_allclose(
        layout.compute_log_determinants(precision_cholesky), -0.5 * np.linalg.slogdet(dense)[1]
    )


@every_layout
def test_matrix_operations_match_dense_algebra(layout):
    covariances, dense = make_covariances(layout, 4)
    factors = layout.compute_precision_cholesky(covariances)
    dense_factors = layout.to_full_matrices(factors)
    vectors = np.random.default_rng(0).normal(size=(2, 4))
    columns = [3, 0]
    outer_products = layout.convert_matrices(vectors[:, :, None] * vectors[:, None])
    assert_matrices_close(layout, layout.invert_matrices(covariances), np.linalg.inv(dense))
    assert_matrices_close(layout, layout.compute_gram_matrices(factors), np.linalg.inv(dense))
    assert_matrices_close(layout, layout.transpose_matrices(factors), dense_factors.mT)
    assert_matrices_close(layout, layout.from_diagonals(vectors), vectors[:, None] * np.eye(4))
    assert_matrices_close(
        layout, layout.select_columns(covariances, columns), dense[:, columns][:, :, columns]
    )
    assert_matrices_close(
        layout, layout.multiply_matrices(factors, covariances), dense_factors @ dense
    )
    variances = np.square(vectors[0])
    eigenvalues = layout.compute_block_eigenvalues(covariances[0], variances)
    np.testing.assert_allclose(
        np.sort(eigenvalues, axis=None), eigh(dense[0], np.diag(variances), eigvals_only=True)
    )
    np.testing.assert_allclose(layout.sum_rows(factors), dense_factors.sum(2))
    np.testing.assert_allclose(layout.extract_column(covariances[0], 2), dense[0, :, 2])
    np.testing.assert_allclose(layout.compute_outer_products(vectors), outer_products)
    np.testing.assert_allclose(layout.get_diagonals(covariances), dense.diagonal(0, 1, 2))
    np.testing.assert_allclose(
        layout.multiply_vectors(factors, vectors), (dense_factors @ vectors[..., None])[..., 0]
    )
    np.testing.assert_allclose(
        layout.whiten_rows(vectors, factors[0]), vectors @ dense_factors[0].T
    )


@every_layout
def test_shape_identifies_layout_and_parameter_count(layout):
    covariances, dense = make_covariances(layout, 4)
    assert covariances.shape == layout.get_shape(2, 4)
    assert get_matrix_layout(covariances) is layout
    assert get_matrix_layout(covariances[0]) is layout
    assert layout.count_parameters(4) == np.count_nonzero(np.triu(dense[0]))


def test_single_column_has_diagonal_layout():
    assert get_matrix_layout(np.ones(FULL.get_shape(3, 1))) is DIAGONAL
