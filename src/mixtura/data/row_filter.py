"""Validation of rows and weights, and removal of rows with zero weight or only missing values."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import Array, get_namespace, is_outside_box, to_numpy
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.formatting import format_column, format_count
from mixtura._utils.messages import Diagnostic, DiagnosticKind, InputError, RowIndex
from mixtura.data.measurement_errors import check_errors
from mixtura.data.ranges import compute_column_bounds
from mixtura.io.tables import Table, check_no_infinities, convert_to_numeric, make_row_slices

MAX_REPORTED_COLUMNS = 8  # The number of columns whose counts a diagnostic lists.


def check_per_row_shape(shape: tuple[int, ...], row_count: int, parameter: str) -> None:
    """Raise a ValueError that names `parameter` unless `shape` equals `(row_count,)`."""
    if shape == (row_count,):
        return
    is_labels_parameter = parameter == "labels"
    element = "label" if is_labels_parameter else "number"
    hint = " Use -1 or None for an unknown label." if is_labels_parameter else ""
    raise ValueError(
        f"{parameter} must have one {element} for each of the {row_count} rows, but has shape "
        f"{shape}.{hint}"
    )


def to_weight_array(weights: Any, row_count: int, weights_name: str) -> FloatArray:
    """Return `weights` as a contiguous, writable float64 array of shape `(row_count,)`."""
    array = np.require(convert_to_numeric(weights, weights_name), np.float64, ["C", "A", "W"])
    check_per_row_shape(array.shape, row_count, weights_name)
    return array


def _check_weights(weights: FloatArray, weights_name: str, row_offset: int) -> None:
    if weights.min() >= 0 and weights.max() < np.inf:
        return
    is_valid = (weights >= 0) & (weights < np.inf)
    index = int(is_valid.argmin())
    raise InputError(
        f"{weights_name} must be finite and not negative, but row ",
        RowIndex(row_offset + index),
        f" has {weights[index]}. Correct it, or set it to 0 to exclude the row.",
    )


def _format_column_counts(counts: IntArray, column_names: Sequence[str] | None) -> str:
    """Return the largest nonzero entries of the (d,) `counts`, each with its column."""
    column_count = int(np.count_nonzero(counts))
    indices = np.argsort(-counts, kind="stable")[: min(column_count, MAX_REPORTED_COLUMNS)]
    entries = [
        f"{counts[index]:,} in column {format_column(column_names, index)}"
        for index in indices.tolist()
    ]
    if column_count > MAX_REPORTED_COLUMNS:
        entries.append("and more")
    return ", ".join(entries)


class RowCounts(NamedTuple):
    """The numbers of kept, dropped and incomplete rows. They are additive over blocks.

    Attributes:
        kept_count: Rows with a non-negligible weight and at least one observed value.
        zero_weight_count: Rows dropped for a zero or negligible weight.
        empty_count: Other rows, dropped because all their values are missing.
        incomplete_count: Kept rows with a missing value.
        sum_cubed_missing: The sum over kept rows of their number of missing values, cubed.
        missing_by_column: (d,) The count of missing values in the kept rows, or 0 if none.
        censored_by_column: (d,) The count of values in the kept rows that the input marks as
            censored, or 0 if it marks none.
    """

    kept_count: int
    zero_weight_count: int = 0
    empty_count: int = 0
    incomplete_count: int = 0
    sum_cubed_missing: float = 0.0
    missing_by_column: IntArray | int = 0
    censored_by_column: IntArray | int = 0

    def merge_counts(self, other: "RowCounts") -> "RowCounts":
        """Return the fieldwise sum of these counts and `other`."""
        return RowCounts._make(map(operator.add, self, other))

    @property
    def missing_per_row(self) -> float:
        """The cubic mean of the missing-value count per row. E-step cost is cubic in that count."""
        return float((self.sum_cubed_missing / self.kept_count) ** (1 / 3))

    @property
    def has_censoring(self) -> bool:
        """Whether the input marks a value of a kept row as censored."""
        return bool(np.count_nonzero(self.censored_by_column))

    def check_columns(self, column_names: Sequence[str] | None) -> None:
        """Raise a ValueError if a column has only missing values, naming it from `column_names`.

        Such data can be scored, but not fitted.
        """
        if self.incomplete_count and np.max(self.missing_by_column) == self.kept_count:
            column = format_column(column_names, int(np.argmax(self.missing_by_column)))
            scope = " in the rows with a positive weight" if self.zero_weight_count else ""
            raise ValueError(
                f"Column {column} has no values{scope}: all are missing. Exclude the column."
            )

    def check_text_columns(self, indices: Iterable[int], names: Sequence[str] | None) -> None:
        """Raise a TypeError unless each string column in `indices` has exact and censored values.

        Other strings that parse as numbers may be identifiers, or categories such as `<50`.
        """
        for index in sorted(indices):
            censored_count, missing_count = (
                np.take(counts, index, mode="clip")
                for counts in (self.censored_by_column, self.missing_by_column)
            )
            if not 0 < censored_count < self.kept_count - missing_count:
                raise TypeError(
                    f"Column {format_column(names, index)} holds text. Convert it to numbers, or "
                    "choose other columns. If it holds measurements, list it in columns."
                )

    def create_notes(
        self, column_names: Sequence[str] | None, weights_name: str
    ) -> list[Diagnostic]:
        """Return the diagnostics of empty rows, missing values and censored values.

        Raise a ValueError if no row is kept. Messages use `column_names` and `weights_name`.
        """
        if not self.kept_count and not self.empty_count:
            raise ValueError(
                f"{weights_name} is zero for every row. Give at least one row a positive weight."
            )
        if not self.kept_count:
            raise ValueError("The data has no values: all are missing. Pass at least one number.")
        diagnostics = []
        if self.empty_count:
            rows = format_count(self.empty_count, "row")
            message = f"Excluded {rows} in which every value is missing."
            diagnostics.append(Diagnostic(DiagnosticKind.EMPTY_ROWS, message))
        if self.incomplete_count:
            diagnostics.append(self._diagnose_missing_values(column_names))
        if self.has_censoring:
            diagnostics.append(self._diagnose_censored_values(column_names))
        return diagnostics

    def _diagnose_censored_values(self, column_names: Sequence[str] | None) -> Diagnostic:
        counts = np.asarray(self.censored_by_column)
        return Diagnostic(
            DiagnosticKind.CENSORED_VALUES,
            f"Read {format_count(int(counts.sum()), 'value')} with < or > as censored: "
            f"{_format_column_counts(counts, column_names)}. The fit uses the probability of "
            "being beyond the stated limit.",
        )

    def _diagnose_missing_values(self, column_names: Sequence[str] | None) -> Diagnostic:
        counts = np.asarray(self.missing_by_column)
        return Diagnostic(
            DiagnosticKind.MISSING_VALUES,
            f"There are missing values in {format_count(self.incomplete_count, 'row')}: "
            f"{_format_column_counts(counts, column_names)}. The fit uses the observed values of "
            "these rows, and assumes that the other values are missing at random.",
        )


def _count_missing_values(rows: NDArray[Any]) -> tuple[IntArray, IntArray]:
    """Return the (d + 1,) histogram of NaN counts per row of `rows`, and the (d,) column counts."""
    d = rows.shape[1]
    histogram = np.zeros(d + 1, np.intp)
    column_counts = np.zeros(d, np.intp)
    for row_slice in make_row_slices(rows):
        is_missing = np.isnan(rows[row_slice]).view(np.uint8)
        histogram += np.bincount(np.einsum("ia->i", is_missing, dtype=np.int32), minlength=d + 1)
        column_counts += np.einsum("ia->a", is_missing, dtype=np.int32)
    return histogram, column_counts


class FilteredRows(NamedTuple):
    """The result of `filter_rows`: the kept rows, their weights and indices, and summaries."""

    rows: Array
    weights: FloatArray | None
    kept_indices: IntArray | None  # None if every row is kept.
    row_counts: RowCounts
    column_bounds: NDArray[Any]  # (2, d) ∞ and −∞ for a column without an observed value.

    def read_weighted_rows(self, indices: IntArray) -> tuple[Array, FloatArray]:
        """Return the kept rows at `indices` and their weights, which must exist."""
        assert self.weights is not None
        return self.rows[indices], self.weights[indices]

    def select_kept_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the entries of `values` at the kept rows. `values` has one entry per input row."""
        return values if self.kept_indices is None else values[self.kept_indices]

    def select_kept_errors(
        self, errors: FloatArray, column_names: tuple[str, ...] | None, row_offset: int = 0
    ) -> FloatArray:
        """Return the kept rows of the error array `errors`, after validating them.

        Messages use `column_names`, and count rows from `row_offset`.
        """
        input_indices = self.select_kept_rows(np.arange(row_offset, row_offset + len(errors)))
        errors = self.select_kept_rows(errors)
        check_errors(errors, Table(self.rows, column_names), input_indices)
        return errors


def filter_rows(
    table: Table,
    weights: FloatArray | None,
    weights_name: str,
    row_offset: int = 0,
    negligible_weight: float = 0.0,
) -> FilteredRows:
    """Return the rows of `table` with an observed value and `weights` above `negligible_weight`.

    Rows on a device are copied to the host only if some are dropped or have missing values.

    Raises:
        ValueError: A value is infinite, or a weight is negative or not finite. The message counts
            rows from `row_offset`.
    """
    rows = table.values
    n, d = rows.shape
    kept_indices = None
    if weights is not None:
        _check_weights(weights, weights_name, row_offset)
        if weights.min() <= negligible_weight:
            kept_indices = np.flatnonzero(weights > negligible_weight)
            rows = to_numpy(rows)[kept_indices]
    row_counts = RowCounts(kept_count=rows.shape[0], zero_weight_count=n - rows.shape[0])

    if row_counts.kept_count:
        bounds = compute_column_bounds(rows, has_missing=False)
    else:
        bounds = np.tile([[np.inf], [-np.inf]], d)
    if row_counts.kept_count and np.count_nonzero(np.isfinite(bounds)) < bounds.size:
        rows = to_numpy(rows)
        input_indices = (
            range(row_offset, row_offset + n) if kept_indices is None else row_offset + kept_indices
        )
        check_no_infinities(Table(rows, table.names), input_indices)
        histogram, column_counts = _count_missing_values(rows)
        empty_count = int(histogram[d])
        if empty_count:
            indices = np.flatnonzero(~np.isnan(rows).all(axis=1))
            kept_indices = indices if kept_indices is None else kept_indices[indices]
            rows = rows[indices]
        bounds = compute_column_bounds(rows, has_missing=True)
        row_counts = row_counts._replace(
            kept_count=len(rows),
            empty_count=empty_count,
            incomplete_count=int(histogram[1:d].sum()),
            sum_cubed_missing=float(histogram[:d] @ np.arange(d) ** 3.0),
            missing_by_column=column_counts - empty_count,
        )

    if weights is not None and kept_indices is not None:
        weights = weights[kept_indices]
    filtered_rows = FilteredRows(rows, weights, kept_indices, row_counts, bounds)
    if table.censoring is None:
        return filtered_rows
    censored_counts = np.count_nonzero(filtered_rows.select_kept_rows(table.censoring), axis=0)
    row_counts = row_counts._replace(censored_by_column=censored_counts)
    return filtered_rows._replace(row_counts=row_counts)


class RowFilter(NamedTuple):
    """The conditions by which a partitioned dataset drops rows whenever it reads a block.

    Attributes:
        drops_empty_rows: Whether to drop the rows in which every value is missing.
        negligible_weight: If not None, drop the rows whose weight does not exceed it.
        limits: If not None, drop the rows with a value outside these (2, d) limits.
    """

    drops_empty_rows: bool = False
    negligible_weight: float | None = None
    limits: FloatArray | None = None

    @property
    def is_active(self) -> bool:
        """Whether any condition is set."""
        return (
            self.drops_empty_rows or self.negligible_weight is not None or self.limits is not None
        )

    def compute_mask(self, block: DataBlock) -> Array:
        """Return the (n,) mask of the kept rows of `block`. `is_active` must be true."""
        xp = get_namespace(block.rows)
        masks = []
        if self.drops_empty_rows:
            masks.append(~xp.all(xp.isnan(block.rows), axis=1))
        if self.negligible_weight is not None and block.weights is not None:
            masks.append(block.weights > self.negligible_weight)
        if self.limits is not None:
            masks.append(~is_outside_box(block.rows, self.limits))
        return reduce(operator.and_, masks)

    def filter_block(self, block: DataBlock) -> DataBlock:
        """Return the kept rows of `block`, on its device."""
        if not self.is_active:
            return block
        return block.map_arrays(operator.itemgetter(self.compute_mask(block)))
