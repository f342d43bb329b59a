"""Significance tests for whether a row contains the sums or the means of a range of other rows.

Evidence is -ln p, where the p-value is the probability that a data row matches at least as closely.

To bound memory, only checkpoints are tested: rows that are retained with their prefix sums. Every
row in the first `HEAD_VALUE_COUNT` values is a checkpoint. Each later batch adds its first and last
rows, its rows with extreme values, and rows at which the row label changes.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.io.fields import cast_to_string

HEAD_VALUE_COUNT = 2**15  # Every row is a checkpoint until this many values have been read.
MAX_COLUMNS = 32  # A wider table is tested on this many evenly spaced columns.
FOOTER_ROWS = 5  # The number of final rows that are tested as totals of all preceding rows.
MAX_LABEL_CHANGES = 16  # The maximum number of label changes that a batch adds as checkpoints.
MAX_LABEL_LENGTH = 60
MAX_BATCHES = 256  # The number of initial batches retained, besides the two most recent.

SAMPLE_ROWS = 2000  # The maximum sample size for estimating the correlations between columns.
SIGNIFICANT_DIGITS = 9  # The digits that a difference of prefix sums is assumed to retain.
ROUNDING_TOLERANCE = 0.6  # The error from rounding, in units of the last digit, with a margin.
MIN_TOTAL_TERMS = 5  # A total of fewer rows is not recognized by its magnitude.
# Limits the tested splits, because many splits of a centered column have equal sums on both sides.
MAX_SPLITS = 10
MAX_BLOCK_PROBABILITY = 1e-3  # The significance level for a block of subtotals.


class Checkpoints(NamedTuple):
    """The m retained rows and their prefix sums, in file order. Each has an observed value.

    Attributes:
        row_numbers: (m,) the row numbers in the file.
        values: (m, d) the values, with NaN for missing ones.
        prefix_sums: (m + 1, d) the sums of all rows before each checkpoint, then of all rows.
        prefix_counts: (m + 1, d) the cumulative counts of observed values.
        prefix_nonzero_counts: (m + 1, d) the cumulative counts of nonzero values.
        labels: (m,) the row labels, as an Arrow string array.
        is_label_change: (m,) whether the label differs from that of the previous row of the file.
    """

    row_numbers: IntArray
    values: FloatArray
    prefix_sums: FloatArray
    prefix_counts: FloatArray
    prefix_nonzero_counts: FloatArray
    labels: Any
    is_label_change: NDArray[np.bool_]


def _compute_prefix_sums(
    terms: NDArray[Any], indices: IntArray, previous_sums: FloatArray | None
) -> FloatArray:
    """Return the column sums of `terms` before each of `indices`, followed by the total.

    The last row of `previous_sums`, if given, is added to every sum. `indices` must begin with 0.
    The result has shape (len(indices) + 1, d).
    """
    offset = 0.0 if previous_sums is None else previous_sums[-1]
    segment_sums = np.add.reduceat(terms, indices, dtype=float)
    return np.cumsum(np.insert(segment_sums, 0, offset, axis=0), axis=0)


def _concatenate_prefix_sums(prefix_sums: list[FloatArray]) -> FloatArray:
    """Return the concatenated `prefix_sums` of batches, omitting each total except the last."""
    return np.concatenate([*(sums[:-1] for sums in prefix_sums), prefix_sums[-1][-1:]])


class CheckpointRecorder:
    """A collector of the `Checkpoints` of consecutive batches."""

    def __init__(self) -> None:
        self._batches: list[Checkpoints] = []
        self._value_count = 0
        self._previous_label: str | None = None

    @np.errstate(all="ignore")
    def add_batch(self, values: FloatArray, row_numbers: IntArray, labels: Any) -> None:
        """Record the checkpoints among the rows of `values`, which has shape (n, d).

        `row_numbers` has the n row numbers in the file. `labels` is an Arrow array of n row labels,
        or None.
        """
        if values.shape[1] > MAX_COLUMNS:
            values = values[:, np.linspace(0, values.shape[1] - 1, MAX_COLUMNS).astype(int)]
        labels = pa.repeat("", len(values)) if labels is None else cast_to_string(labels)
        is_observed = ~np.isnan(values)
        zero_filled = values
        if not is_observed.all():
            has_values = is_observed.any(axis=1)
            if not has_values.all():
                values = values[has_values]
                is_observed = is_observed[has_values]
                row_numbers = row_numbers[has_values]
                labels = labels.filter(has_values)
            zero_filled = np.where(is_observed, values, 0)
        if not len(values):
            return
        is_label_change = np.append(
            labels[0].as_py() != self._previous_label, pc.not_equal(labels[1:], labels[:-1])
        )
        self._previous_label = labels[-1].as_py()
        indices = self._select_indices(zero_filled, is_label_change)
        self._value_count += values.size
        previous = self._batches[-1] if self._batches else None
        trimmed_labels = pc.utf8_trim_whitespace(labels.take(indices))
        checkpoints = Checkpoints(
            row_numbers[indices],
            values[indices],
            _compute_prefix_sums(zero_filled, indices, previous.prefix_sums if previous else None),
            _compute_prefix_sums(
                is_observed, indices, previous.prefix_counts if previous else None
            ),
            _compute_prefix_sums(
                zero_filled != 0, indices, previous.prefix_nonzero_counts if previous else None
            ),
            pc.utf8_slice_codeunits(trimmed_labels, 0, MAX_LABEL_LENGTH),
            is_label_change[indices],
        )
        del self._batches[MAX_BATCHES:-1]
        self._batches.append(checkpoints)

    def _select_indices(self, values: FloatArray, is_label_change: NDArray[np.bool_]) -> IntArray:
        """Return the indices of the rows of the batch `values` that become checkpoints."""
        row_count, column_count = values.shape
        is_selected = np.zeros(row_count, bool)
        head_rows = (HEAD_VALUE_COUNT - self._value_count) // column_count
        is_selected[: max(head_rows, 1)] = True
        is_selected[-FOOTER_ROWS - 1 :] = True
        extreme_rows = abs(values).argmax(axis=0)
        change_rows = np.flatnonzero(is_label_change)
        if len(change_rows) < 2:  # Without labels, large values delimit the groups.
            magnitudes = abs(values[:, 0])
            change_rows = np.flatnonzero(magnitudes > 3 * magnitudes.mean())
        # A subtotal has extreme values, so the nearest label changes delimit its group.
        center = int(change_rows.searchsorted(int(np.median(extreme_rows))))
        start = max(center - MAX_LABEL_CHANGES // 2, 0)
        change_rows = change_rows[start : start + MAX_LABEL_CHANGES]
        neighbors = np.concatenate([extreme_rows, change_rows])[:, None] + [-1, 0, 1]
        is_selected[neighbors.clip(0, row_count - 1)] = True
        return np.flatnonzero(is_selected)

    def get_checkpoints(self) -> Checkpoints | None:
        """Return the checkpoints of all batches, or None if no row had a value."""
        batches = self._batches
        if not batches:
            return None
        return Checkpoints(
            np.concatenate([batch.row_numbers for batch in batches]),
            np.concatenate([batch.values for batch in batches]),
            _concatenate_prefix_sums([batch.prefix_sums for batch in batches]),
            _concatenate_prefix_sums([batch.prefix_counts for batch in batches]),
            _concatenate_prefix_sums([batch.prefix_nonzero_counts for batch in batches]),
            pa.concat_arrays([batch.labels for batch in batches]),
            np.concatenate([batch.is_label_change for batch in batches]),
        )


def _compute_resolutions(values: FloatArray) -> FloatArray:
    """Return the unit of the last nonzero digit of each x in `values`, up to max(1, |x| / 10⁴)."""
    magnitudes = np.where(abs(values) > 0, abs(values), 1)
    units = 10 ** np.floor(np.log10(magnitudes))
    mantissas = magnitudes / units
    for _ in range(SIGNIFICANT_DIGITS):
        factors = np.where(abs(mantissas - np.rint(mantissas)) > 1e-14 * mantissas, 10, 1)
        mantissas *= factors
        units /= factors
    return np.asarray(np.minimum(units, np.maximum(1, 1e-4 * magnitudes)))


def _compute_residual_scales(sample: FloatArray) -> FloatArray:
    """Return the ratio of conditional to marginal standard deviation for each column of `sample`.

    Each column is conditioned on the preceding columns.
    """
    means = np.nansum(sample, axis=0) / (~np.isnan(sample)).sum(axis=0)
    deviations = np.nan_to_num(sample - means)
    deviations = np.nan_to_num(deviations / abs(deviations).max(axis=0))
    deviations = np.nan_to_num(deviations / np.linalg.norm(deviations, axis=0))
    regularized = np.vstack([deviations, 1e-9 * np.eye(sample.shape[1])])
    return np.asarray(abs(np.linalg.qr(regularized).R.diagonal()))


class AggregateScorer:
    """Significance tests of `checkpoints` as sums or means of row ranges.

    All row arguments are indices into `checkpoints`.
    """

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._values = values = checkpoints.values
        self._prefix_sums = checkpoints.prefix_sums
        self._prefix_counts = checkpoints.prefix_counts
        self._prefix_nonzero_counts = checkpoints.prefix_nonzero_counts
        self._resolutions = _compute_resolutions(values)
        self._column_resolutions = np.zeros(values.shape[1])
        self._densities = np.full(values.shape, np.inf)
        self._min_probabilities = np.zeros(values.shape)
        stride = 1 + len(values) // SAMPLE_ROWS
        self._residual_scales = _compute_residual_scales(values[::stride])
        for column in range(values.shape[1]):
            is_nonzero = abs(values[:, column]) > 0
            if is_nonzero.any():
                resolution = np.median(self._resolutions[is_nonzero, column])
                self._column_resolutions[column] = resolution
                self._estimate_density(column)

    def _estimate_density(self, column: int) -> None:
        """Store the k-nearest-neighbor density estimate at each value of `column`.

        The estimate is the larger of the two one-sided estimates.
        """
        observed_count = np.count_nonzero(~np.isnan(self._values[:, column]))
        indices = np.argsort(self._values[:, column])[:observed_count]
        values = self._values[indices, column]
        if values[0] == values[-1]:
            return
        k = int(np.sqrt(len(values)))
        tie_starts = np.searchsorted(values, values, "left")
        tie_stops = np.searchsorted(values, values, "right")
        padded = np.pad(values, k, constant_values=(-np.inf, np.inf))
        radii = np.minimum(values - padded[tie_starts], padded[tie_stops + 2 * k - 1] - values)
        densities = k / len(values) / np.minimum(radii, np.ptp(values))
        tie_fractions = (tie_stops - tie_starts - 1) / len(values)
        tie_densities = tie_fractions / self._resolutions[indices, column]
        self._densities[indices, column] = np.maximum(densities, tie_densities)
        # Values on a lattice such as i / 7 coincide regardless of their number of digits.
        differences = np.diff(values)
        differences = differences[differences > 10.0**-SIGNIFICANT_DIGITS * np.ptp(values)]
        spacing = differences.min(initial=np.inf)
        if np.count_nonzero(differences < 1.02 * spacing) > 1:
            self._min_probabilities[indices, column] = spacing * densities

    def compute_evidence(self, rows: IntArray, starts: IntArray, stops: IntArray) -> FloatArray:
        """Return the evidence that each `rows[i]` aggregates the rows [`starts[i]`, `stops[i]`).

        The evidence is -inf for a row that does not match. A minority of the columns may mismatch,
        because a summary row can include other statistics, such as a ratio or a count.
        """
        values = self._values[rows]
        tolerances = ROUNDING_TOLERANCE * self._resolutions[rows]
        sums = self._prefix_sums[stops] - self._prefix_sums[starts]
        counts = self._prefix_counts[stops] - self._prefix_counts[starts]
        sum_errors = abs(values - sums)
        mean_errors = abs(values - sums / counts)
        # A spreadsheet sums digits that it does not display, so the rounding errors accumulate.
        accumulated_tolerances = self._column_resolutions * np.sqrt(counts)
        is_sum = sum_errors <= tolerances + accumulated_tolerances
        is_mean = mean_errors <= tolerances + accumulated_tolerances / counts
        match_counts = (is_sum | is_mean).sum(axis=1)
        mismatch_counts = (~np.isnan(values)).sum(axis=1) - match_counts
        is_accepted_tie = (mismatch_counts == match_counts) & is_sum.any(axis=1)
        is_match = (mismatch_counts < match_counts) | is_accepted_tie
        evidence = np.full(len(rows), -np.inf)
        if not is_match.any():
            return evidence
        probabilities = self._compute_match_probabilities(
            rows[is_match],
            starts[is_match],
            stops[is_match],
            sum_errors=np.where(is_sum, sum_errors, np.nan)[is_match],
            mean_errors=np.where(is_mean, mean_errors, np.nan)[is_match],
        )
        joint_probabilities = np.fmin(probabilities / self._residual_scales, 1).prod(axis=1)
        row_probabilities = np.minimum(joint_probabilities, probabilities.min(axis=1))
        # Correct for multiple comparisons, because any subset of the columns could have matched.
        d = values.shape[1]
        log_multiplicities = mismatch_counts[is_match] * np.log(4 * d) + np.log(d) / 2
        evidence[is_match] = -np.log(row_probabilities.clip(min=1e-300)) - log_multiplicities
        return evidence

    def _compute_match_probabilities(
        self,
        rows: IntArray,
        starts: IntArray,
        stops: IntArray,
        sum_errors: FloatArray,
        mean_errors: FloatArray,
    ) -> FloatArray:
        """Return the p-value of each value of `rows` as an aggregate of [`starts`, `stops`).

        The p-value is the width of the matching interval times the density at the value. The
        result, `sum_errors` and `mean_errors` have shape (len(rows), d). The errors are NaN where
        the value does not match.
        """
        values = self._values[rows]
        resolutions = self._resolutions[rows]
        counts = self._prefix_counts[stops] - self._prefix_counts[starts]
        nonzero_counts = self._prefix_nonzero_counts[stops] - self._prefix_nonzero_counts[starts]
        # Subtracting prefix sums loses precision if a range is much smaller than earlier values.
        cancellation_errors = np.finfo(np.float64).eps * abs(self._prefix_sums[stops])
        min_widths = resolutions + cancellation_errors

        def compute_widths(errors: FloatArray) -> FloatArray:
            is_exact = errors <= ROUNDING_TOLERANCE * resolutions
            return np.asarray(min_widths + np.where(is_exact, 0, 4 * errors))

        neighbors = self._values[np.where(starts > rows, starts, stops - 1)]
        # In a geometric series with ratio 2, each term is near the sum of the smaller ones.
        is_geometric = (counts >= MIN_TOTAL_TERMS) & (abs(neighbors / values - 0.5) < 0.05)
        is_sum = ~np.isnan(sum_errors) & ~is_geometric
        is_mean = ~np.isnan(mean_errors)
        # A sorted, smooth or cumulative column is denser near the adjacent row than overall.
        local_densities = 0.5 / abs(values - neighbors)
        sum_densities = np.fmax(self._densities[rows], local_densities / counts)
        mean_densities = np.fmax(self._densities[rows], local_densities)
        sum_probabilities = np.where(is_sum, compute_widths(sum_errors) * sum_densities, 1)
        mean_probabilities = np.where(is_mean, compute_widths(mean_errors) * mean_densities, 1)
        probabilities = np.fmin(sum_probabilities, mean_probabilities)
        probabilities = np.maximum(probabilities, self._min_probabilities[rows]).clip(max=1)
        probabilities[(nonzero_counts < 2) | (values == 0)] = 1
        return np.asarray(probabilities)

    def compute_max_evidence(self, row: int) -> float:
        """Return an upper bound on the evidence for `row`: -ln(duplicate count / row count).

        The bound prevents a repeated row, such as one of imputed means, from being significant.
        """
        is_equal = (self._values == self._values[row]) | np.isnan(self._values[row])
        duplicate_count = is_equal.all(axis=1).sum() - 1
        return float(-np.log(duplicate_count / len(self._values)))

    def find_subtotal_block(self) -> int | None:
        """Return the index that separates leading or trailing subtotals from the data, or None.

        A block of subtotals has the same column sums as the other rows, and larger values. The
        order of its rows is arbitrary.
        """
        sums = self._prefix_sums
        errors = abs(2 * sums - sums[-1])
        tolerances = self._column_resolutions * np.sqrt(self._prefix_nonzero_counts[-1])
        is_balanced = errors <= tolerances
        for split in np.flatnonzero(2 * is_balanced.sum(axis=1) > sums.shape[1])[:MAX_SPLITS]:
            block, other_rows = sorted(np.split(abs(self._values), [split]), key=len)
            block_minima = np.fmin.reduce(block, axis=0, initial=np.inf)
            is_larger = block_minima > 2 * np.fmax.reduce(other_rows, axis=0, initial=0)
            is_nonzero = abs(sums[split]) > block_minima  # Debits and credits cancel on both sides.
            is_significant = is_balanced[split] & is_larger & is_nonzero
            # The difference of the two sums changes by twice a row's value at each split.
            probabilities = (self._column_resolutions + errors[split]) / block_minima
            if len(block) > 1 and probabilities[is_significant].prod() < MAX_BLOCK_PROBABILITY:
                return int(split)
        return None

    def is_grand_total(self, row: int, start: int, stop: int, rtol: float = 0) -> bool:
        """Return whether `row` is the sum of rows [`start`, `stop`), up to rounding and `rtol`.

        At least one column must have `MIN_TOTAL_TERMS` nonzero terms, each less than half of the
        total in magnitude.
        """
        values = self._values[row]
        sums = self._prefix_sums[stop] - self._prefix_sums[start]
        nonzero_counts = self._prefix_nonzero_counts[stop] - self._prefix_nonzero_counts[start]
        rounding_errors = ROUNDING_TOLERANCE * self._resolutions[row]
        excess_errors = abs(values - sums) - rounding_errors - rtol * abs(sums)
        maxima = np.fmax.reduce(abs(self._values[start:stop]), axis=0, initial=0)
        is_significant = (nonzero_counts >= MIN_TOTAL_TERMS) & (abs(values) > 2 * maxima)
        return bool(is_significant.any() and not (excess_errors > 0).any())
