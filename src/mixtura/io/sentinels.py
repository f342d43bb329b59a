"""Detection of sentinels: codes such as -999 that a file stores for missing values."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import FileOption, InputError

TAIL_LENGTH = 10  # The number of non-sentinel values that are retained at each end of a column.
MIN_REPEAT_COUNT = 3  # From this count on, a code needs a smaller distance from the tail.
# A value with this count is unlikely to be a sample from a heavy tail.
MIN_HEAVY_TAIL_REPEAT_COUNT = 5
MAX_REPORTED_CODES = 5
# The number of initial rows that set the tail thresholds, which filter out most later values.
THRESHOLD_ROWS = 1000

_NINES = [10.0**digits - 1 for digits in range(1, 16)]
_FLOAT64_CODE_MAGNITUDES = np.unique(
    [
        *_NINES,
        *(round(nines + fraction, 3) for nines in _NINES[:6] for fraction in (0.9, 0.99, 0.999)),
        *(nines - offset for nines in _NINES[1:7] for offset in (1, 2)),  # Surveys: 998, 997
        *(nines // 9 * digit for nines in _NINES[2:7] for digit in (7, 8)),  # Surveys: 777, 888
        *(2.0**bits - offset for bits in (15, 16, 31, 32, 63, 64) for offset in (0, 1)),
        999.25,  # Well logs
        1,
    ]
)
_CODE_MAGNITUDES = np.union1d(
    _FLOAT64_CODE_MAGNITUDES,
    _FLOAT64_CODE_MAGNITUDES[_FLOAT64_CODE_MAGNITUDES < 1e4].astype(np.float32),
)
# The fill values of netCDF, SCPI instruments and Surfer, and the limit of float32.
_FILL_VALUES = np.array([9.96921e36, 9.9e37, 1.70141e38, 3.40282e38])
_MIN_FILL_MAGNITUDE = 0.999e20
_MIN_FLOAT64_LIMIT = 1e307  # The limit is printed as 1.7e308, 1.79e308 and so on.
_FLOAT32_OVERFLOW = 3.4028235677e38


def _is_exact_integer(code: float) -> bool:
    return abs(code) < 2**53 and code == int(code)


def expand_codes(codes: Iterable[float]) -> list[float]:
    """Return `codes` clipped to the float64 range, plus their values rounded to float32.

    Integers below 2⁵³ and codes that overflow float32 are not rounded.
    """
    expanded_codes = []
    for code in codes:
        expanded_codes.append(float(np.clip(code, -sys.float_info.max, sys.float_info.max)))
        if not _is_exact_integer(code) and abs(code) < _FLOAT32_OVERFLOW:
            expanded_codes.append(float(np.float32(code)))
    return expanded_codes


def _format_code(code: float) -> str:
    """Return the shortest text that `expand_codes` maps back to `code`."""
    if _is_exact_integer(code):
        return str(int(code))
    texts = (f"{code:.{digits}g}".replace("e+", "e") for digits in range(2, 18))
    shortest_text = next(text for text in texts if code in expand_codes([float(text)]))
    if abs(code) == sys.float_info.max:
        return f"{shortest_text} ({code!r})"
    return shortest_text


def _parse_allowed_codes(keep: Sequence[str | float]) -> list[float]:
    try:
        return expand_codes(float(str(value).replace(",", ".")) for value in keep)
    except ValueError:
        raise InputError(
            "Each ", FileOption("keep", ...), f" must be a number, but got {list(keep)!r}."
        ) from None


def _match_codes(values: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the `values` that are conventional missing-value codes."""
    magnitudes = abs(values)
    indices = np.searchsorted(_CODE_MAGNITUDES[:-1], magnitudes)
    is_code = (_CODE_MAGNITUDES[indices] == magnitudes) & ((values < 0) | (values > 10))
    is_large = np.isfinite(magnitudes) & (magnitudes >= _MIN_FILL_MAGNITUDE)
    # Programs print fill values to various precisions. Powers of ten include 9.999e35.
    exponents = np.log10(magnitudes[is_large])
    is_fill_value = (abs(exponents[:, None] - np.log10(_FILL_VALUES)) < 2e-3).any(axis=1)
    is_fill_value |= magnitudes[is_large] >= _MIN_FLOAT64_LIMIT
    is_power_of_ten = abs(exponents - exponents.round()) < 5e-4
    is_code[is_large] = is_fill_value | is_power_of_ten
    return np.asarray(is_code)


def _is_price_level(code: float, values: FloatArray) -> bool:
    """Return whether `code` and `values` are prices that end in 9, such as 199, 299 and 999."""
    ends_in_nine = all(f"{value:.6g}".endswith("9") for value in values)
    return bool(ends_in_nine and 0 < code < 10 * values.max() and np.ptp(values) > 0)


def _is_isolated(
    code: float, count: int, upper_tail: FloatArray, lower_tail: FloatArray, is_common_value: bool
) -> bool:
    """Return whether `code`, which occurs `count` times, is an upper outlier of its column.

    `upper_tail` and `lower_tail` are the largest and the smallest non-sentinel values, in ascending
    order. `is_common_value` requires a larger distance, for codes such as 99 or -1 that are also
    frequent measurements.
    """
    inner_tail = upper_tail[upper_tail < code]
    if 2 * len(inner_tail) <= len(upper_tail):
        return False
    distance = abs(upper_tail - code).min()
    tail_span = inner_tail[-1] - inner_tail[0]
    is_small_sample = len(upper_tail) < TAIL_LENGTH
    if is_common_value:
        span = inner_tail[-1] - lower_tail[0]
        return bool(not is_small_sample and span > 0 and distance > max(2 * span, 3 * tail_span))
    min_relative_distance = 0.9 if is_small_sample else 0.25
    if distance < abs(code) * min_relative_distance:
        return False
    # Using the third smallest value makes the span robust to outliers in the lower tail.
    lower_bound = lower_tail[0] if is_small_sample else lower_tail[2]
    span = inner_tail[-1] - lower_bound
    if not tail_span:  # Discrete levels, such as prices, can be far apart.
        return bool(distance > 2 * span)
    distinct_count = len(np.unique(inner_tail))
    if count >= MIN_HEAVY_TAIL_REPEAT_COUNT and distinct_count == TAIL_LENGTH:
        return True  # Samples from a heavy tail can be equally distant, but do not repeat.
    if count >= MIN_REPEAT_COUNT and 2 * distinct_count > TAIL_LENGTH:
        return bool(distance > min(span, 3 * tail_span))  # A point mass in a continuous column.
    return bool(distance > max(span, 3 * tail_span))


class _Candidate(NamedTuple):
    """A code in the upper tail (`sign` 1) or the lower tail (`sign` -1) of a column."""

    column: int
    code: float
    sign: int


@dataclass
class _Occurrences:
    first_row_number: int
    count: int = 0


class SentinelDetector:
    """A detector of missing-value codes that are isolated from the other values of their column.

    Call `add_batch` for each batch, then `check_no_sentinels`. Memory use is independent of the row
    count.

    Args:
        names: The column names, or None to report column indices.
        keep: The codes to accept as measurements.
    """

    def __init__(self, names: Sequence[str] | None, keep: Sequence[str | float] = ()) -> None:
        self._names = names
        self._allowed_codes = _parse_allowed_codes(keep)
        self._row_count = 0
        # By sign, the TAIL_LENGTH largest non-sentinel values of sign * column, padded with -inf.
        self._tails: dict[int, FloatArray] = {}
        self._occurrences: dict[_Candidate, _Occurrences] = {}

    def add_batch(self, values: FloatArray, row_numbers: IntArray | None = None) -> None:
        """Update the column tails and the code counts with `values`, which has shape (n, d).

        `row_numbers` has the n row numbers for messages. By default, rows are numbered from 0
        across batches.
        """
        if row_numbers is None:
            row_numbers = np.arange(self._row_count, self._row_count + len(values))
        self._row_count += len(values)
        if not self._tails:
            for sign in 1, -1:
                self._tails[sign] = np.full((TAIL_LENGTH, values.shape[1]), -np.inf)
            self._scan_tails(values[:THRESHOLD_ROWS], row_numbers[:THRESHOLD_ROWS])
            values = values[THRESHOLD_ROWS:]
            row_numbers = row_numbers[THRESHOLD_ROWS:]
        self._scan_tails(values, row_numbers)

    def _scan_tails(self, values: FloatArray, row_numbers: IntArray) -> None:
        for sign, tails in self._tails.items():
            is_in_tail = values > tails[0] if sign > 0 else values < -tails[0]
            if not is_in_tail.any():
                continue
            # Few values are in a tail, so this is faster than a reduction along each axis.
            row_indices, column_indices = np.divmod(np.flatnonzero(is_in_tail), values.shape[1])
            rows = np.flatnonzero(np.bincount(row_indices))
            columns = np.flatnonzero(np.bincount(column_indices))
            block = values[np.ix_(rows, columns)].astype(np.float64)
            is_code = sign * block > tails[0, columns]
            is_code[is_code] = _match_codes(block[is_code])
            self._count_codes(block, is_code, row_numbers[rows], columns, sign)
            non_sentinel_values = np.where(is_code | ~np.isfinite(block), -np.inf, sign * block)
            merged_tails = np.sort(np.vstack([tails[:, columns], non_sentinel_values]), axis=0)
            tails[:, columns] = merged_tails[-TAIL_LENGTH:]

    def _count_codes(
        self,
        block: FloatArray,
        is_code: NDArray[np.bool_],
        row_numbers: IntArray,
        columns: IntArray,
        sign: int,
    ) -> None:
        for j in np.flatnonzero(is_code.any(axis=0)):
            mask = is_code[:, j]
            code_row_numbers = row_numbers[mask]
            codes, first_indices, counts = np.unique(
                block[mask, j], return_index=True, return_counts=True
            )
            for code, first_index, count in zip(codes, first_indices, counts, strict=True):
                candidate = _Candidate(int(columns[j]), float(code), sign)
                if candidate not in self._occurrences:
                    self._occurrences[candidate] = _Occurrences(int(code_row_numbers[first_index]))
                self._occurrences[candidate].count += int(count)

    def _is_sentinel(self, candidate: _Candidate, count: int) -> bool:
        code = candidate.code
        sign = candidate.sign
        upper_tail = self._tails[sign][:, candidate.column]
        lower_tail = -self._tails[-sign][::-1, candidate.column]
        upper_tail = upper_tail[np.isfinite(upper_tail)]
        lower_tail = lower_tail[np.isfinite(lower_tail)]
        if not len(upper_tail):
            return code <= -999 or abs(code) >= _MIN_FILL_MAGNITUDE
        if sign < 0 and code < 0 and upper_tail[-1] <= 0 and len(upper_tail) == TAIL_LENGTH:
            # All other values are nonnegative. -1 or -9 is a code only if repeated and distant.
            min_distance = 3 * max(float(np.ptp(upper_tail)), 2)
            is_point_mass = count >= MIN_REPEAT_COUNT and -code - upper_tail[-1] > min_distance
            if code <= -99 or is_point_mass:
                return True
        if sign < 0 and code <= -999 and abs(upper_tail + code).min() > -code / 2:
            return bool(upper_tail[len(upper_tail) // 2] < -code)
        if sign > 0 and _is_price_level(code, np.concatenate([lower_tail, upper_tail])):
            return False
        return _is_isolated(
            sign * code, count, upper_tail, lower_tail, is_common_value=-99 < code < 100
        )

    @np.errstate(over="ignore")
    def check_no_sentinels(self) -> None:
        """Raise an InputError if any sentinel was detected, with its first row and column."""
        descriptions: dict[float, str] = {}
        candidates = sorted(
            self._occurrences, key=lambda candidate: self._occurrences[candidate].first_row_number
        )
        for candidate in candidates:
            if candidate.code in descriptions or candidate.code in self._allowed_codes:
                continue
            occurrences = self._occurrences[candidate]
            if self._is_sentinel(candidate, occurrences.count):
                descriptions[candidate.code] = (
                    f"{_format_code(candidate.code)} in row {occurrences.first_row_number} "
                    f"of column {format_column(self._names, candidate.column)}"
                )
        if descriptions:
            listing = "; ".join(list(descriptions.values())[:MAX_REPORTED_CODES])
            raise InputError(
                f"An isolated value looks like a missing-value code: {listing}. Pass each as ",
                FileOption("na", ...),
                " if it marks missing values, or as ",
                FileOption("keep", ...),
                " if it is a measurement.",
            )
