"""Covariance layouts: how a batch of d by d matrices is stored, and the operations on it.

Covariances, scatter matrices and Cholesky factors have shape (k, d, d) in the full layout and
(k, 1, d) in the diagonal one. Both are 3-D, so a kernel compiles once for the two. Docstrings write
either shape as (k, stored_rows, d). With d = 1 the layouts coincide, and count as diagonal. Any
other number of stored rows is the factor layout, which `model.factors` describes.

Only `get_layout_of_shape` and the compiled `is_diagonal` infer a layout from a shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.limits import MAX_COVARIANCE_ENTRIES
from mixtura.model.factors import (
    compute_factor_distances,
    compute_half_log_precisions,
    compute_whitening,
    join_factors,
    split_factors,
    sum_squares,
)
from mixtura.model.linalg import fill_cholesky_batch, fill_precision_cholesky


def _check_expanded_size(matrices: FloatArray, layout_name: str, alternative: str) -> None:
    """Raise `ValueError`, which suggests `alternative`, if d by d `matrices` would be too large."""
    *_, stored_rows, d = matrices.shape
    entry_count = matrices.size // stored_rows * d
    if entry_count > MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"As matrices, these {layout_name} covariances would have {entry_count:,} entries, "
            f"above the limit of {MAX_COVARIANCE_ENTRIES:,}. Use {alternative}, or fewer columns."
        )


class Layout(ABC):
    """A storage format for batches of covariances."""

    is_diagonal: ClassVar[bool] = False

    @abstractmethod
    def get_diagonals(self, matrices: FloatArray) -> FloatArray:
        """Return the diagonals of `matrices`, with shape (..., d)."""

    @abstractmethod
    def to_full_matrices(self, matrices: FloatArray) -> FloatArray:
        """Return `matrices` with shape (..., d, d)."""

    @abstractmethod
    def select_columns(self, matrices: FloatArray, columns: Sequence[int] | IntArray) -> FloatArray:
        """Return the marginal covariances of `columns`, in that order, from `matrices`."""

    @abstractmethod
    def compute_precision_cholesky(self, covariances: FloatArray) -> FloatArray:
        """Return the factorization of `covariances` that backends evaluate, in the same shape."""

    @abstractmethod
    def compute_log_determinants(self, factors: FloatArray) -> FloatArray:
        """Return −½ ln det Σ for each of the `factors` from `compute_precision_cholesky`."""


class MatrixLayout(Layout):
    """A layout that stores entries of the matrices, and is therefore closed under their algebra.

    Matrix arguments and results are in this layout, and `get_diagonals` returns a view.
    """

    @abstractmethod
    def count_stored_rows(self, d: int) -> int:
        """Return the number of rows stored for a matrix over `d` columns."""

    def get_shape(self, k: int, d: int) -> tuple[int, int, int]:
        """Return the array shape of `k` matrices over `d` columns."""
        return k, self.count_stored_rows(d), d

    @abstractmethod
    def count_parameters(self, d: int) -> int:
        """Return the number of free parameters in an unconstrained covariance over `d` columns."""

    @abstractmethod
    def from_diagonals(self, diagonals: FloatArray) -> FloatArray:
        """Return the diagonal matrices with the (..., d) `diagonals`."""

    @abstractmethod
    def to_public_shape(self, matrices: FloatArray) -> FloatArray:
        """Return `matrices` in the shape that `Mixture` accepts: (k, d, d), or (k, d) variances."""

    @abstractmethod
    def convert_matrices(self, matrices: FloatArray) -> FloatArray:
        """Convert `matrices` from any layout to this one, dropping entries that are not stored."""

    @abstractmethod
    def transpose_matrices(self, matrices: FloatArray) -> FloatArray:
        """Return a view of the transposes of `matrices`."""

    @abstractmethod
    def invert_matrices(self, matrices: FloatArray) -> FloatArray:
        """Return the inverses of `matrices`."""

    @abstractmethod
    def compute_outer_products(self, vectors: FloatArray) -> FloatArray:
        """Return v vᵀ for each row v of the (k, d) `vectors`."""

    @abstractmethod
    def compute_gram_matrices(self, factors: FloatArray) -> FloatArray:
        """Return FᵀF for each F in `factors`."""

    @abstractmethod
    def multiply_vectors(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        """Return `matrices[j] @ vectors[j]` for each j, with shape (k, d)."""

    @abstractmethod
    def multiply_matrices(self, left: FloatArray, right: FloatArray) -> FloatArray:
        """Return the matrix products of `left` and `right`, which broadcast over components."""

    @abstractmethod
    def sum_rows(self, matrices: FloatArray) -> FloatArray:
        """Return the sum of each row of `matrices`, with shape (..., d)."""

    @abstractmethod
    def extract_column(self, matrix: FloatArray, index: int) -> FloatArray:
        """Return column `index` of the one symmetric `matrix`, with shape (d,)."""

    @abstractmethod
    def compute_block_eigenvalues(self, matrix: FloatArray, variances: FloatArray) -> FloatArray:
        """Return the eigenvalues of `matrix` relative to diag(`variances`).

        The shape is (blocks, block_size), with one row for each diagonal block of the layout.
        """

    @abstractmethod
    def whiten_rows(self, centered: FloatArray, precision_cholesky: FloatArray) -> FloatArray:
        """Return F z for each row z of `centered`, for a single `precision_cholesky` factor F."""

    def compute_cholesky(self, covariances: FloatArray) -> FloatArray:
        """Return the upper triangular U with UᵀU = Σ, for each Σ in `covariances`."""
        factors = np.empty(covariances.shape)
        fill_cholesky_batch(covariances, factors)
        return factors

    def compute_precision_cholesky(self, covariances: FloatArray) -> FloatArray:
        """Return the lower triangular F with FᵀF = Σ⁻¹, for each Σ in `covariances`."""
        factors = np.empty(covariances.shape)
        fill_precision_cholesky(covariances, factors)
        return factors

    def compute_log_determinants(self, factors: FloatArray) -> FloatArray:
        """Return ln det F for each triangular F in `factors`: −½ ln det Σ if FᵀF = Σ⁻¹."""
        log_dets: FloatArray = np.log(self.get_diagonals(factors)).sum(-1)
        return log_dets


class DiagonalLayout(MatrixLayout):
    """The layout that stores only the diagonals, with shape (k, 1, d)."""

    is_diagonal = True

    def count_stored_rows(self, d: int) -> int:
        return 1

    def count_parameters(self, d: int) -> int:
        return d

    def get_diagonals(self, matrices: FloatArray) -> FloatArray:
        return matrices[..., 0, :]

    def from_diagonals(self, diagonals: FloatArray) -> FloatArray:
        return diagonals[..., None, :]

    def to_full_matrices(self, matrices: FloatArray) -> FloatArray:
        d = matrices.shape[-1]
        if d == 1:
            return matrices
        _check_expanded_size(matrices, "diagonal", "the variances")
        return matrices * np.eye(d)

    def to_public_shape(self, matrices: FloatArray) -> FloatArray:
        return self.get_diagonals(matrices)

    def convert_matrices(self, matrices: FloatArray) -> FloatArray:
        return self.from_diagonals(get_diagonals(matrices))

    def select_columns(self, matrices: FloatArray, columns: Sequence[int] | IntArray) -> FloatArray:
        return matrices.take(columns, 2)

    def transpose_matrices(self, matrices: FloatArray) -> FloatArray:
        return matrices

    def invert_matrices(self, matrices: FloatArray) -> FloatArray:
        return 1 / matrices

    def compute_outer_products(self, vectors: FloatArray) -> FloatArray:
        return vectors[:, None] * vectors[:, None]

    def compute_gram_matrices(self, factors: FloatArray) -> FloatArray:
        return factors * factors

    def multiply_vectors(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        return matrices[:, 0] * vectors

    def multiply_matrices(self, left: FloatArray, right: FloatArray) -> FloatArray:
        return left * right

    def sum_rows(self, matrices: FloatArray) -> FloatArray:
        return self.get_diagonals(matrices)

    def extract_column(self, matrix: FloatArray, index: int) -> FloatArray:
        return np.where(np.arange(matrix.shape[1]) == index, matrix[0], 0.0)

    def compute_block_eigenvalues(self, matrix: FloatArray, variances: FloatArray) -> FloatArray:
        return (matrix / variances).T

    def whiten_rows(self, centered: FloatArray, precision_cholesky: FloatArray) -> FloatArray:
        return centered * precision_cholesky


class FullLayout(MatrixLayout):
    """The layout that stores all entries, with shape (k, d, d)."""

    def count_stored_rows(self, d: int) -> int:
        return d

    def count_parameters(self, d: int) -> int:
        return d * (d + 1) // 2

    def get_diagonals(self, matrices: FloatArray) -> FloatArray:
        return matrices.diagonal(0, -2, -1)

    def from_diagonals(self, diagonals: FloatArray) -> FloatArray:
        return np.where(np.eye(diagonals.shape[-1], dtype=bool), diagonals[..., None, :], 0.0)

    def to_full_matrices(self, matrices: FloatArray) -> FloatArray:
        return matrices

    def to_public_shape(self, matrices: FloatArray) -> FloatArray:
        return matrices

    def convert_matrices(self, matrices: FloatArray) -> FloatArray:
        return to_full_matrices(matrices)

    def select_columns(self, matrices: FloatArray, columns: Sequence[int] | IntArray) -> FloatArray:
        return matrices.take(columns, 1).take(columns, 2)

    def transpose_matrices(self, matrices: FloatArray) -> FloatArray:
        return matrices.mT

    def invert_matrices(self, matrices: FloatArray) -> FloatArray:
        return np.linalg.inv(matrices)

    def compute_outer_products(self, vectors: FloatArray) -> FloatArray:
        return vectors[:, None] * vectors[..., None]

    def compute_gram_matrices(self, factors: FloatArray) -> FloatArray:
        return factors.mT @ factors

    def multiply_vectors(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        products: FloatArray = np.einsum("kab,kb->ka", matrices, vectors)
        return products

    def multiply_matrices(self, left: FloatArray, right: FloatArray) -> FloatArray:
        return left @ right

    def sum_rows(self, matrices: FloatArray) -> FloatArray:
        row_sums: FloatArray = matrices.sum(-1)
        return row_sums

    def extract_column(self, matrix: FloatArray, index: int) -> FloatArray:
        column: FloatArray = matrix[index]
        return column

    def compute_block_eigenvalues(self, matrix: FloatArray, variances: FloatArray) -> FloatArray:
        stds = np.sqrt(variances)
        return np.linalg.eigvalsh(matrix / stds / stds[:, None])[None]

    def whiten_rows(self, centered: FloatArray, precision_cholesky: FloatArray) -> FloatArray:
        return centered @ precision_cholesky.T


class FactorLayout(Layout):
    """The layout of low-rank plus diagonal covariances, which stores no d by d matrix."""

    def get_diagonals(self, matrices: FloatArray) -> FloatArray:
        specific_variances, factors = split_factors(matrices)
        return specific_variances + sum_squares(factors.mT)

    def to_full_matrices(self, matrices: FloatArray) -> FloatArray:
        _check_expanded_size(matrices, "factor", "the loadings and specific variances")
        specific_variances, factors = split_factors(matrices)
        full = factors.mT @ factors
        np.einsum("...aa->...a", full)[...] += specific_variances
        return full

    def select_columns(self, matrices: FloatArray, columns: Sequence[int] | IntArray) -> FloatArray:
        specific_variances, factors = split_factors(matrices)
        return join_factors(specific_variances.take(columns, -1), factors.take(columns, -1))

    def compute_precision_cholesky(self, covariances: FloatArray) -> FloatArray:
        """Return the whitening of each of `covariances`."""
        return compute_whitening(covariances)

    def compute_log_determinants(self, factors: FloatArray) -> FloatArray:
        return compute_half_log_precisions(factors)


DIAGONAL = DiagonalLayout()
FULL = FullLayout()
FACTOR = FactorLayout()


def get_layout_of_shape(shape: tuple[int, ...]) -> Layout:
    """Return the layout of an array of matrices with `shape` (..., stored_rows, d)."""
    if shape[-2] == 1:
        return DIAGONAL
    return FULL if shape[-2] == shape[-1] else FACTOR


def get_layout(matrices: FloatArray) -> Layout:
    """Return the layout of `matrices`, which is one matrix or a batch."""
    return get_layout_of_shape(matrices.shape)


def get_matrix_layout(matrices: FloatArray) -> MatrixLayout:
    """Return the layout of `matrices`, which must be diagonal or full."""
    layout = get_layout_of_shape(matrices.shape)
    if layout is FACTOR:
        raise TypeError(f"Matrices of shape {matrices.shape} are in the factor layout.")
    return DIAGONAL if layout is DIAGONAL else FULL


def has_factor_layout(matrices: FloatArray) -> bool:
    """Return whether `matrices` are low-rank plus diagonal covariances, or their whitening."""
    return get_layout_of_shape(matrices.shape) is FACTOR


# Shorthands for calling a method on the layout of its own argument.


def get_diagonals(matrices: FloatArray) -> FloatArray:
    """Return the (..., d) diagonals of `matrices`; a view, except in the factor layout."""
    return get_layout(matrices).get_diagonals(matrices)


def to_full_matrices(matrices: FloatArray) -> FloatArray:
    """Return `matrices` with shape (..., d, d)."""
    return get_layout(matrices).to_full_matrices(matrices)


def to_public_shape(matrices: FloatArray) -> FloatArray:
    """Return `matrices` with shape (k, d, d), or (k, d) if they are in the diagonal layout."""
    return get_matrix_layout(matrices).to_public_shape(matrices)


def to_covariance_arguments(covariances: FloatArray) -> dict[str, Any]:
    """Return the keyword arguments by which `Mixture` accepts the stored `covariances`."""
    if not has_factor_layout(covariances):
        return {"covariances": to_public_shape(covariances)}
    specific_variances, factors = split_factors(covariances)
    return {"loadings": factors.mT, "specific_variances": specific_variances}


def select_columns(matrices: FloatArray, columns: Sequence[int] | IntArray) -> FloatArray:
    """Return the marginal covariances of `columns`, in that order, from `matrices`."""
    return get_layout(matrices).select_columns(matrices, columns)


def compute_gram_matrices(factors: FloatArray) -> FloatArray:
    """Return FᵀF for each F in `factors`."""
    return get_matrix_layout(factors).compute_gram_matrices(factors)


def whiten_rows(centered: FloatArray, precision_cholesky: FloatArray) -> FloatArray:
    """Return F z for each row z of `centered`, for a single `precision_cholesky` factor F."""
    return get_matrix_layout(precision_cholesky).whiten_rows(centered, precision_cholesky)


def compute_squared_distances(centered: FloatArray, precision_cholesky: FloatArray) -> FloatArray:
    """Return the (n,) squared Mahalanobis lengths of the rows of `centered`, for one component."""
    if has_factor_layout(precision_cholesky):
        scales, axes = split_factors(precision_cholesky)
        return compute_factor_distances(centered * scales, axes)
    return sum_squares(whiten_rows(centered, precision_cholesky))


def compute_cholesky(covariances: FloatArray) -> FloatArray:
    """Return the upper triangular U with UᵀU = Σ, for each Σ in `covariances`."""
    return get_matrix_layout(covariances).compute_cholesky(covariances)


def compute_precision_cholesky(covariances: FloatArray) -> FloatArray:
    """Return the lower triangular F with FᵀF = Σ⁻¹, for each Σ in `covariances`."""
    return get_layout(covariances).compute_precision_cholesky(covariances)
