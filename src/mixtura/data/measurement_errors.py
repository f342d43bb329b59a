"""Validation of measurement errors, and their conversion to the covariances of a `DataBlock`.

An *error array* is the input form: (n, d) standard deviations or (n, d, d) covariances in float64,
which may have NaN beside a missing value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import InputError, Option, RowIndex
from mixtura.io.error_columns import detect_error_columns
from mixtura.io.tables import Table, convert_to_numeric, convert_to_table, wrap_frame

PARAMETER = Option("measurement_errors")
MAX_STANDARD_DEVIATION = 1e140  # Its square, and sums of its square, do not overflow.
CORRELATION_TOLERANCE = 1e-5  # Allows for covariances that were computed or stored in float32.

RowIndices = Sequence[int] | NDArray[Any]


def convert_errors(errors: Any, names: Sequence[str] | None) -> FloatArray:
    """Return the array-like or frame `errors` as a float64 array, with a vector as one column.

    A frame is matched to the column `names` by name if it has each, or one such as `x_err` for each
    `x`. Any other frame is matched by position.
    """
    if isinstance(errors, Mapping):
        raise InputError(
            PARAMETER,
            " names error columns, but the data has no such columns. Pass a frame or a file as the "
            "data, or pass the errors as an array.",
        )
    frame = wrap_frame(errors)
    if frame is None:
        array = convert_to_numeric(errors, PARAMETER.name)
    else:
        frame_names = list(map(str, getattr(frame, "columns", ())))
        matches = detect_error_columns(frame_names, names or ())
        name_by_feature = {feature: name for name, feature in matches.items()}
        name_by_feature |= {name: name for name in frame_names}
        has_names = names and set(names) <= name_by_feature.keys()
        table = convert_to_table(
            errors, [name_by_feature[name] for name in names or ()] if has_names else None
        )
        array = table.get_exact_values(PARAMETER.name)
    return np.asarray(array[:, None] if array.ndim == 1 else array, np.float64)


def check_error_shape(shape: tuple[int, ...], n: int, d: int) -> None:
    """Raise an InputError unless an error array of `shape` matches `n` rows and `d` columns."""
    if shape not in ((n, d), (n, d, d)):
        raise InputError(
            PARAMETER,
            f" has shape {shape}. Pass standard deviations of shape {(n, d)}, or covariances of "
            f"shape {(n, d, d)}, for the {n} rows and {d} columns of the data.",
        )


def to_error_array(errors: Any, table: Table) -> FloatArray:
    """Return `errors` as an error array for the rows of `table`. Only its shape is validated."""
    array = convert_errors(errors, table.names)
    check_error_shape(array.shape, *table.values.shape)
    return array


def _check_marginal_errors(errors: FloatArray, table: Table, row_indices: RowIndices) -> None:
    """Validate the (n, d) standard deviations or variances `errors` of the values in `table`."""
    is_invalid = ~((errors >= 0) & (errors <= MAX_STANDARD_DEVIATION))
    if is_invalid.any():
        is_invalid &= ~(np.isnan(errors) & np.isnan(table.values))
    if not is_invalid.any():
        return
    i, j = np.argwhere(is_invalid)[0].tolist()
    if np.isnan(errors[i, j]):
        problem = "is missing"
        hint = "Supply the error, use 0 if the value is exact, or make the value missing too."
    else:
        problem = f"is {errors[i, j]:g}"
        hint = "It must be finite and not negative. Correct it, or make the value missing."
    raise InputError(
        "In ",
        PARAMETER,
        f", the error of column {format_column(table.names, j)} {problem} in row ",
        RowIndex(int(row_indices[i])),
        f". {hint}",
    )


def _check_each_matrix(is_valid: Any, row_indices: RowIndices, problem: str) -> None:
    if not is_valid.all():
        row = RowIndex(int(row_indices[int(is_valid.argmin())]))
        raise InputError("In ", PARAMETER, ", the covariance of row ", row, f" {problem}")


def _check_covariances(covariances: FloatArray, table: Table, row_indices: RowIndices) -> None:
    """Validate the (n, d, d) `covariances`, except the entries of the missing values of `table`."""
    variances = covariances.diagonal(axis1=1, axis2=2)
    _check_marginal_errors(variances, table, row_indices)
    is_observed = ~np.isnan(table.values)
    is_used = is_observed[:, :, None] & is_observed[:, None, :]
    is_finite = np.isfinite(covariances) | (np.isnan(covariances) & ~is_used)
    _check_each_matrix(
        is_finite.all(axis=(1, 2)),
        row_indices,
        "has an entry that is not finite. Use 0 for uncorrelated errors.",
    )
    # Correlations make the tolerance independent of the units of the columns.
    scales = np.sqrt(np.where(variances > 0, variances, 1))
    correlations = np.where(is_used, covariances, 0) / scales[:, :, None] / scales[:, None, :]
    asymmetry = abs(correlations - correlations.swapaxes(1, 2))
    _check_each_matrix(
        (asymmetry <= CORRELATION_TOLERANCE).all(axis=(1, 2)),
        row_indices,
        "is not symmetric. Pass covariance matrices, not their factors.",
    )
    try:  # A Cholesky factorization is several times faster than the eigenvalues.
        np.linalg.cholesky(correlations + CORRELATION_TOLERANCE * np.eye(covariances.shape[1]))
    except np.linalg.LinAlgError:
        _check_each_matrix(
            np.linalg.eigvalsh(correlations)[:, 0] >= -CORRELATION_TOLERANCE,
            row_indices,
            "is not positive semidefinite. Check the correlations of its errors.",
        )


def check_errors(errors: FloatArray, table: Table, row_indices: RowIndices) -> None:
    """Raise an InputError if the error array `errors` is invalid for the values of `table`.

    `row_indices` has the input index of each row, for the error message.
    """
    if errors.ndim == 2:
        _check_marginal_errors(errors, table, row_indices)
    else:
        _check_covariances(errors, table, row_indices)


def compute_error_covariances(errors: FloatArray, rows: NDArray[Any]) -> FloatArray:
    """Return the valid error array `errors` of `rows` as `DataBlock.error_covariances`.

    The entries of a missing value are 0.
    """
    is_missing = np.isnan(rows)
    if errors.ndim == 2:
        variances: FloatArray = np.square(errors, order="C")
        variances[is_missing] = 0
        return variances.reshape(len(rows), 1, rows.shape[1])
    covariances: FloatArray = np.add(errors, errors.swapaxes(1, 2), order="C")
    covariances /= 2
    covariances[is_missing] = 0
    covariances.swapaxes(1, 2)[is_missing] = 0
    return covariances


def to_error_covariances(errors: Any, table: Table, row_offset: int = 0) -> FloatArray:
    """Return the validated measurement `errors` of `table` as `DataBlock.error_covariances`.

    Args:
        errors: (n, d) standard deviations, which may be a frame, or a vector for one column; or
            (n, d, d) symmetric positive semidefinite covariances. An error may be 0, and it may be
            NaN if its value is missing.
        table: The values that were measured.
        row_offset: The input index of the first row of `table`, for error messages.
    """
    array = to_error_array(errors, table)
    check_errors(array, table, range(row_offset, row_offset + len(array)))
    return compute_error_covariances(array, table.values)
