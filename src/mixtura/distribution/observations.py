"""Conversion of query rows to the form that the components model: censored, then transformed."""

from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import InputError, Option, RowIndex
from mixtura.data.censoring import censor_block
from mixtura.data.measurement_errors import to_error_covariances
from mixtura.distribution.parameters import CENSORED_T_MESSAGE, MixtureParameters
from mixtura.distribution.transforms import (
    MAX_FLOAT,
    compute_log_jacobians,
    iterate_transforms,
    transform_rows,
)
from mixtura.io.tables import Table, check_no_infinities, drop_empty_censoring
from mixtura.model.layouts import get_diagonals


class Observations(NamedTuple):
    """Consecutive rows of a query, before and after the transforms of `mixture`."""

    mixture: MixtureParameters
    original: Table  # In original units, with each censored value at its limit.
    first_row_index: int
    block: DataBlock  # In transformed units and float64, with NaN where `is_outside_domain`.
    is_outside_domain: Any  # (n, d) booleans, or None if every value is inside its domain.

    def compute_log_jacobians(self) -> FloatArray:
        """Return the (n,) log-Jacobians of the rows, with −∞ for a row outside the domain."""
        rows = self.original.values
        transforms = self.mixture.transforms or ()
        log_jacobians = compute_log_jacobians(rows, transforms, self.original.censoring)
        if self.is_outside_domain is not None:
            log_jacobians[self.is_outside_domain.any(1)] = -np.inf
        return log_jacobians

    def get_valid_block(self) -> DataBlock:
        """Return `block`. Raise an InputError if a value is outside the domain of its transform."""
        if self.is_outside_domain is None:
            return self.block
        row, column = np.argwhere(self.is_outside_domain)[0].tolist()
        names = self.mixture.names or self.original.names
        raise InputError(
            f"Column {format_column(names, column)} has the value "
            f"{self.original.values[row, column]:g} in row ",
            RowIndex(self.first_row_index + row),
            f", {self.mixture.describe_domain_violation(column)}. Its density is 0 under every "
            "component. Correct it, or use NaN to mark it as missing.",
        )


def read_observations(
    mixture: MixtureParameters,
    table: Table,
    row_slice: slice,
    error_covariances: FloatArray | None = None,
) -> Observations:
    """Return the rows of `table` in `row_slice`, censored and transformed as `mixture` specifies.

    `error_covariances` has an entry for each row of `table`. An infinite value is an InputError.
    """
    block = DataBlock(table.values, error_covariances=error_covariances, censoring=table.censoring)
    block = block.slice_rows(row_slice)
    check_no_infinities(Table(block.rows, table.names), range(len(table.values))[row_slice])
    if mixture.censoring is not None:
        block = censor_block(block, mixture.censoring)  # In the dtype of the input, as in a fit.
    flags = drop_empty_censoring(block.censoring)
    if flags is not None and mixture.degrees_of_freedom is not None:
        raise InputError(CENSORED_T_MESSAGE)
    original = Table(block.rows, table.names, flags)

    is_outside = None
    if mixture.transforms is None:
        rows = np.require(block.rows, np.float64, ["C", "A"])
    else:
        rows = transform_rows(block.rows, mixture.transforms)
        if not np.isfinite(rows).all():
            is_outside, flags = _mask_outside_domain(mixture, original, rows)
    block = block._replace(rows=rows, missing_per_row=float(np.isnan(rows).any()), censoring=flags)
    return Observations(mixture, original, row_slice.start or 0, block, is_outside)


def _mask_outside_domain(
    mixture: MixtureParameters, original: Table, rows: FloatArray
) -> tuple[Any, Any]:
    """Make the transformed `rows` finite or NaN in place, with NaN outside the domains.

    Returns:
        The mask of the values that have density 0, and the censoring flags of `rows`. Each is None
        if it is all zero. A censoring interval that contains the whole domain is a missing value.
    """
    is_outside = np.zeros(rows.shape, bool)
    for column, transform in iterate_transforms(mixture.transforms):
        is_outside[:, column] = transform.is_outside_domain(original.values[:, column])
    rows.clip(-MAX_FLOAT, MAX_FLOAT, out=rows)
    rows[is_outside] = np.nan
    flags = original.censoring
    if flags is not None:
        # Each domain with a bound has the lower bound 0.
        covers_domain = np.where(original.values <= 0, flags > 0, flags < 0)
        flags = drop_empty_censoring(flags * ~is_outside)
        is_outside &= ~covers_domain
    return is_outside if is_outside.any() else None, flags


def check_measurement_errors(mixture: MixtureParameters, errors: Any, table: Table) -> FloatArray:
    """Return the error array `errors` of `table` as `DataBlock.error_covariances`.

    Raise an InputError if `errors` is invalid, or if `mixture` has no density with such errors.
    """
    parameter = Option("measurement_errors")
    if mixture.degrees_of_freedom is not None:
        raise InputError(
            parameter,
            " cannot be combined with t components, because the sum of a t variable and a "
            "Gaussian error has no closed-form density. Use a Gaussian mixture.",
        )
    covariances = to_error_covariances(errors, table)
    for column, transform in iterate_transforms(mixture.transforms):
        if get_diagonals(covariances)[:, column].any():
            raise InputError(
                parameter,
                f" is not 0 for column {format_column(mixture.names, column)}, which has the "
                f"transform {transform!r}. An additive Gaussian error is not Gaussian after a "
                "transform. Use a mixture without that transform.",
            )
    return covariances
