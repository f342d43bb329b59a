"""The d by d attributes that a mixture estimator computes on access, because they are expensive."""

from typing import Any

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.estimators.fitted_attributes import has_large_matrices, read_factors
from mixtura.model.layouts import FACTOR, FULL

MATRIX_ATTRIBUTES = ("covariances_", "precisions_", "precisions_cholesky_")


def derive_matrix_attribute(estimator: Any, name: str) -> FloatArray | None:
    """Return the unset attribute `name` of `estimator`, or None if no other attribute implies it.

    The matrices of a factor model are not stored, and are read-only, because an edit would be lost.
    A large `precisions_` is stored on first access.
    """
    attributes = vars(estimator)
    if attributes.get("loadings_") is not None and name in MATRIX_ATTRIBUTES:
        matrices = FACTOR.to_full_matrices(read_factors(estimator, *np.shape(estimator.means_)))
        if name != "covariances_":
            factors = FULL.compute_precision_cholesky(matrices)
            matrices = FULL.compute_gram_matrices(factors) if name == "precisions_" else factors.mT
        matrices = matrices.astype(np.result_type(np.asarray(estimator.loadings_), 1.0), copy=False)
        matrices.flags.writeable = False
        return matrices
    if name == "precisions_" and has_large_matrices(estimator):
        factors = np.asarray(estimator.precisions_cholesky_)
        attributes[name] = precisions = FULL.compute_gram_matrices(factors.mT)
        return precisions
    return None
