"""Reading the model parameters from an estimator's fitted or user-assigned attributes."""

import zlib
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.validation import check_choice
from mixtura.distribution.validation import check_factors, check_finite_array
from mixtura.estimators.covariance_format import CovarianceFormat, check_parameter_array
from mixtura.model.factors import compute_whitening
from mixtura.model.layouts import get_matrix_layout
from mixtura.model.linalg import invert_transpose
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.structures import COVARIANCE_NAMES, FACTOR_COVARIANCE, STRUCTURES_BY_NAME

COVARIANCE_ATTRIBUTES = ("covariances_", "precisions_cholesky_")  # Either defines the covariances.
FACTOR_ATTRIBUTES = ("loadings_", "specific_variances_")  # Together, those of a factor model.
NO_CHECKSUMS = [None, None]
MIN_LARGE_MATRIX_COLUMNS = 256  # From here on, O(k d³) conversions of the attributes are avoided.


def get_covariance_attributes(estimator: Any) -> tuple[str, str]:
    """Return the names of the attributes that define the covariances of `estimator`."""
    has_factors = estimator.covariance_type == FACTOR_COVARIANCE
    return FACTOR_ATTRIBUTES if has_factors else COVARIANCE_ATTRIBUTES


def compute_covariance_checksums(estimator: Any) -> list[int | None]:
    """Return the CRC-32 of each of `get_covariance_attributes(estimator)`; None if unset."""
    values = (getattr(estimator, name, None) for name in get_covariance_attributes(estimator))
    return [
        None if value is None else zlib.crc32(np.ascontiguousarray(value).data) for value in values
    ]


def has_large_matrices(estimator: Any) -> bool:
    """Return whether the stored `precisions_cholesky_` has matrices that are slow to convert."""
    shape = np.shape(vars(estimator).get("precisions_cholesky_", ()))
    structure = STRUCTURES_BY_NAME.get(estimator.covariance_type)
    has_matrices = structure is not None and not structure.is_diagonal
    return has_matrices and len(shape) > 1 and shape[-1] >= MIN_LARGE_MATRIX_COLUMNS


def read_factors(estimator: Any, k: int, d: int) -> FloatArray:
    """Return the validated `FACTOR_ATTRIBUTES` of `estimator`, in the factor layout."""
    return check_factors(estimator.loadings_, estimator.specific_variances_, k, d)


def _check_is_fitted(estimator: Any, checksums: list[int | None]) -> None:
    """Raise unless `estimator`, with these covariance `checksums`, has all of its parameters."""
    has_factors = estimator.covariance_type == FACTOR_COVARIANCE
    has_covariances = None not in checksums if has_factors else checksums != NO_CHECKSUMS
    if not (has_covariances and hasattr(estimator, "weights_") and hasattr(estimator, "means_")):
        check_is_fitted(estimator)
        if has_factors:
            raise NotFittedError(
                "covariance_type='factor' requires weights_, means_, loadings_ and "
                "specific_variances_. Assign them, or call fit with warm_start=False."
            )
        raise NotFittedError(
            f"Assign weights_, means_ and {' or '.join(COVARIANCE_ATTRIBUTES)}, or call fit."
        )
    if has_factors and (
        names := [name for name in COVARIANCE_ATTRIBUTES if name in vars(estimator)]
    ):
        raise ValueError(
            f"{names[0]} was assigned, but covariance_type='factor' computes it from "
            f"{' and '.join(FACTOR_ATTRIBUTES)}. Delete it and assign those, or set "
            "covariance_type='full'."
        )


def read_fitted_parameters(estimator: Any, for_sampling: bool = False) -> FactorizedParameters:
    """Return a validated float64 copy of the parameters in the attributes of `estimator`.

    If only one of the `COVARIANCE_ATTRIBUTES` was assigned since the last fit, that attribute
    defines the covariances. If both were assigned, `covariances_` is used if `for_sampling`, and
    `precisions_cholesky_` otherwise, as in scikit-learn.
    """
    checksums = compute_covariance_checksums(estimator)
    _check_is_fitted(estimator, checksums)
    means = check_finite_array(estimator.means_, "means_")
    if means.ndim != 2:
        raise ValueError(
            f"means_ must have the shape (n_components, n_features), not {means.shape}."
        )
    k, d = means.shape
    weights = check_parameter_array(np.ravel(estimator.weights_), "weights_", (k,))
    if not (weights.min() >= 0 and weights.any()):
        raise ValueError(f"weights_ must be non-negative and not all zero, but is {weights}.")
    covariance_type = check_choice("covariance_type", estimator.covariance_type, COVARIANCE_NAMES)
    covariance_format = CovarianceFormat(covariance_type, k, d)

    checksums_at_fit = getattr(estimator, "_covariance_checksums", NO_CHECKSUMS)
    if covariance_format.has_factors:
        covariances = read_factors(estimator, k, d)
        precision_cholesky = compute_whitening(covariances)
    elif checksums == checksums_at_fit and has_large_matrices(estimator):
        # Both attributes are those of the fit, so neither needs a conversion.
        covariances = covariance_format.from_sklearn(estimator.covariances_, "covariances_")
        precision_cholesky = covariance_format.from_sklearn(
            np.asarray(estimator.precisions_cholesky_).mT, "precisions_cholesky_"
        )
    elif _should_read_covariances(checksums, checksums_at_fit, for_sampling):
        covariances, precision_cholesky = covariance_format.check_and_factorize(
            estimator.covariances_, "covariances_"
        )
    else:
        covariances, precision_cholesky = _convert_precision_factors(
            covariance_format, estimator.precisions_cholesky_
        )
    return FactorizedParameters(
        weights=weights, means=means, covariances=covariances, precision_cholesky=precision_cholesky
    )


def _should_read_covariances(
    checksums: list[int | None], checksums_at_fit: list[Any], for_sampling: bool
) -> bool:
    """Return whether `covariances_` takes precedence over `precisions_cholesky_`.

    An attribute was modified if its entries in `checksums` and `checksums_at_fit` differ.
    """
    covariance_checksum, cholesky_checksum = checksums
    covariance_checksum_at_fit, cholesky_checksum_at_fit = checksums_at_fit
    if cholesky_checksum is None:
        return True
    is_covariance_modified = covariance_checksum not in (None, covariance_checksum_at_fit)
    is_cholesky_modified = cholesky_checksum != cholesky_checksum_at_fit
    return is_covariance_modified and (for_sampling or not is_cholesky_modified)


def _convert_precision_factors(
    covariance_format: CovarianceFormat, sklearn_factors: Any
) -> tuple[FloatArray, FloatArray]:
    """Return the covariances and the precision Cholesky factors, in the internal layout.

    `sklearn_factors` may be any matrices U with UUᵀ = Σ⁻¹, whether triangular or not.
    """
    factors = covariance_format.from_sklearn(sklearn_factors, "precisions_cholesky_")
    layout = get_matrix_layout(factors)
    transposed = np.ascontiguousarray(layout.transpose_matrices(factors))
    is_lower_triangular = layout.is_diagonal or not np.triu(transposed, 1).any()
    if is_lower_triangular and layout.get_diagonals(transposed).min() > 0:
        inverses = factors.copy()
        for inverse in inverses:
            invert_transpose(inverse)
        return layout.compute_gram_matrices(layout.transpose_matrices(inverses)), transposed
    is_invertible = factors.all() if layout.is_diagonal else np.linalg.slogdet(factors).sign.all()
    if not is_invertible:
        raise ValueError(
            "precisions_cholesky_ is singular, which implies an infinite variance. "
            "Assign invertible factors."
        )
    covariances = layout.compute_gram_matrices(layout.invert_matrices(factors))
    return covariances, layout.compute_precision_cholesky(covariances)
