"""Conversion of covariances and precisions between scikit-learn's shapes and internal layouts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.validation import check_finite_array
from mixtura.model.layouts import get_diagonals, get_matrix_layout
from mixtura.model.structures import FACTOR_COVARIANCE, STRUCTURES_BY_NAME, CovarianceStructure

# float32 represents variances in this range, and their inverses, with a safety margin.
MIN_FLOAT32_VARIANCE = 1e-30
MAX_FLOAT32_VARIANCE = 1e30
MAX_FLOAT32_RESIDUAL_ERROR = 1e-3  # The maximum rounding error of a whitened residual.
SYMMETRY_TOLERANCE = 1e-4  # The maximum asymmetry of a matrix scaled to a unit diagonal.


@dataclass(frozen=True)
class CovarianceFormat:
    """The array shapes of `k` covariances or precisions of `covariance_type` over `d` columns."""

    covariance_type: str
    k: int
    d: int

    @property
    def has_factors(self) -> bool:
        return self.covariance_type == FACTOR_COVARIANCE

    @property
    def structure(self) -> CovarianceStructure:
        """The covariance structure; for a factor model, that of the specific variances."""
        return STRUCTURES_BY_NAME["diag" if self.has_factors else self.covariance_type]

    @property
    def has_matrices(self) -> bool:
        """Whether scikit-learn's shape holds d by d matrices, rather than only variances."""
        return not self.structure.is_diagonal

    @property
    def is_tied(self) -> bool:
        """Whether scikit-learn's shape holds one matrix for all components."""
        return self.has_matrices and self.structure.is_tied

    @property
    def sklearn_shape(self) -> tuple[int, ...]:
        """The shape of scikit-learn's `covariances_`.

        It is (k,) if spherical, (k, d) if otherwise diagonal, (d, d) if tied, and else (k, d, d).
        """
        structure = self.structure
        if structure.is_diagonal:
            return (self.k,) if structure.is_spherical else (self.k, self.d)
        return (self.d, self.d) if structure.is_tied else (self.k, self.d, self.d)

    @property
    def internal_shape(self) -> tuple[int, int, int]:
        """The shape (k, stored_rows, d) of the covariances in the internal layout."""
        return self.structure.get_covariance_shape(self.k, self.d)

    def to_sklearn(self, matrices: FloatArray) -> FloatArray:
        """Return a view of the (k, stored_rows, d) `matrices` with `sklearn_shape`."""
        structure = self.structure
        if structure.is_diagonal:
            variances = get_diagonals(matrices)
            return variances[:, 0] if structure.is_spherical else variances
        return matrices[0] if structure.is_tied else matrices

    def from_sklearn(self, values: Any, name: str) -> FloatArray:
        """Return a copy of `values` with `internal_shape`. `name` identifies them in errors."""
        array = check_parameter_array(values, name, self.sklearn_shape)
        if array.shape == self.internal_shape:
            return array
        matrices = np.empty(self.internal_shape)
        matrices[:] = array if self.has_matrices else array.reshape(self.k, 1, -1)
        return matrices

    def check_and_factorize(self, values: Any, name: str) -> tuple[FloatArray, FloatArray]:
        """Return `values` with `internal_shape`, and the Cholesky factors of their inverses.

        Raises:
            ValueError: A matrix is not symmetric and positive definite.
        """
        matrices = self.from_sklearn(values, name)
        layout = get_matrix_layout(matrices)
        precision_cholesky = layout.compute_precision_cholesky(matrices)
        is_positive_definite = layout.get_diagonals(precision_cholesky).all()
        if not (is_positive_definite and (layout.is_diagonal or _is_symmetric(matrices))):
            requirement = "symmetric and positive definite" if self.has_matrices else "positive"
            raise ValueError(
                f"{name} must be {requirement} for covariance_type={self.covariance_type!r}."
            )
        return matrices, precision_cholesky


def _is_symmetric(matrices: FloatArray) -> bool:
    scales = np.sqrt(get_diagonals(matrices))
    tolerances = SYMMETRY_TOLERANCE * scales[:, None] * scales[..., None]
    return bool((abs(matrices - matrices.mT) <= tolerances).all())


def check_parameter_array(values: Any, name: str, shape: tuple[int, ...]) -> FloatArray:
    """Return a float64 copy of `values`. Raise ValueError unless it is finite and has `shape`."""
    array = check_finite_array(values, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}.")
    return array


def is_in_float32_range(variances: FloatArray) -> bool:
    """Return whether float32 safely represents `variances` and their inverses."""
    return bool(variances.min() > MIN_FLOAT32_VARIANCE and variances.max() < MAX_FLOAT32_VARIANCE)


def is_accurate_in_float32(mixture: Mixture, precision_cholesky: FloatArray) -> bool:
    """Return whether the parameters of `mixture` remain accurate after rounding to float32.

    A bound on the rounding error of a whitened residual, computed from `precision_cholesky`, must
    be below `MAX_FLOAT32_RESIDUAL_ERROR`. For a factor model, pass the whitening scales Ψ^−½.
    """
    variances = mixture.variances
    if not is_in_float32_range(variances):
        return False
    layout = get_matrix_layout(precision_cholesky)
    magnitudes = np.abs(precision_cholesky)
    covariance_sensitivity = np.square(layout.multiply_vectors(magnitudes, np.sqrt(variances)))
    mean_sensitivity = layout.multiply_vectors(magnitudes, np.abs(mixture.means))
    max_error = (covariance_sensitivity + mean_sensitivity).max() * np.finfo(np.float32).eps
    return bool(max_error < MAX_FLOAT32_RESIDUAL_ERROR)
