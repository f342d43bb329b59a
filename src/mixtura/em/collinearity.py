"""The test of whether a column is a linear function of the preceding columns."""

import math

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit
from mixtura._jit.signatures import Bool1D, Float1D, Float2D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import compute_dot_product, fill_cholesky, invert_transpose

CORRELATION_JITTER = 1e-13  # Added to the diagonal, so that a singular matrix can be factorized.


def center_rows(rows: FloatArray) -> FloatArray:
    """Return a float64 copy of `rows` with zero mean, in which a constant column is exactly 0."""
    centered: FloatArray = np.subtract(rows, rows[0], dtype=np.float64, order="C")
    centered -= centered.sum(0) / len(centered)
    return centered


@jit
def _fill_collinear_mask(
    gram: Float2D, row_count: int, threshold: float, stds: Float1D, is_collinear: Bool1D
) -> None:
    """Write the results of `find_collinear_columns`, overwriting the centered rows' `gram`."""
    d = len(gram)
    for a in range(d):
        stds[a] = math.sqrt(gram[a, a] / row_count)
    for a in range(d):
        for b in range(d):
            gram[a, b] = gram[a, b] / row_count / (stds[b] or 1.0) / (stds[a] or 1.0)
        gram[a, a] += CORRELATION_JITTER
    factor = gram  # It becomes the precision Cholesky factor of the correlation matrix.
    fill_cholesky(gram, factor)
    invert_transpose(factor)
    for a in range(d):
        is_independent = compute_dot_product(factor[a], factor[a]) < 1 / threshold
        is_collinear[a] = not is_independent or factor[a, a] == 0


def find_collinear_columns(
    centered: FloatArray, threshold: float
) -> tuple[NDArray[np.bool_], FloatArray]:
    """Return the (d,) mask of the collinear columns of `centered`, and all standard deviations.

    A column is collinear if its residual variance, after regression on the preceding columns, is
    below `threshold` relative to the variances of the columns involved.
    """
    n, d = centered.shape
    stds = np.empty(d)
    is_collinear = np.empty(d, np.bool_)
    _fill_collinear_mask(centered.T @ centered, n, threshold, stds, is_collinear)
    return is_collinear, stds
