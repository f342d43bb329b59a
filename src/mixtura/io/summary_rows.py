"""Detection of summary rows: the totals, subtotals and averages that spreadsheets add to a table.

A row is detected by a significance test on its values. A label such as "Total" only reduces the
correction for multiple comparisons. All row indices in this module index `Checkpoints`.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.dtypes import IntArray
from mixtura.io.aggregates import FOOTER_ROWS, MIN_TOTAL_TERMS, AggregateScorer, Checkpoints

# The evidence, -ln p after correction for multiple comparisons, above which a row is rejected.
MIN_EVIDENCE = -np.log(1e-5)
MIN_LABELED_EVIDENCE = -np.log(1e-3)
MIN_LABELED_FOOTER_EVIDENCE = -np.log(0.02)

MIN_CHAIN_EVIDENCE = -3.0  # The test of a chain of groups stops below this evidence.
MAX_CHAIN_LENGTH = 30  # The number of consecutive groups that are tested.
MAX_NESTING_DEPTH = 3  # The number of outer totals that can precede the first subtotal.
MAX_CANDIDATES = 8  # The number of extreme rows, and of labeled rows, tested individually.
# The limit, per candidate, on the shortest ranges and on the ranges that end at a boundary.
MAX_RANGES = 500
MAX_RUN_CHANGE_RATE = 0.8  # Below this rate of label changes, each change is a group boundary.
MAX_SORTED_CHANGE_RATE = 0.5  # Below this rate of label changes, rows count as sorted by label.
MIN_UNIQUE_LABEL_FRACTION = 0.8  # Above this, the labels are row names rather than categories.
TOTAL_RTOL = 0.05  # Relative tolerance for a labeled total, which may include omitted rows.
MAX_AVERAGE_QUANTILE = 0.75  # A labeled average must be within the interquartile range.

# The evidence that a label adds if the matched range extends between two adjacent boundaries.
AVERAGE_WORD_EVIDENCE = np.log(1000)
MARKED_ROW_EVIDENCE = np.log(10)  # For a row of a chain, between runs of equal labels.

_AVERAGE_WORD = r"(?i)\b(average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|gemiddelde)\b"
_SUMMARY_WORD = _AVERAGE_WORD + r"|\b((sub)?totals?|sum|median)\b|^(over)?all$"
_TOTAL_LABEL = re.compile(r"(?i)((grand )?totals?|sum):?")
_AVERAGE_LABEL = re.compile(r"(?i)(average|mean|median):?")


class _Match(NamedTuple):
    """The result of a test: `row` aggregates the rows [`start`, `stop`), with `evidence` -ln p."""

    row: int
    start: int
    stop: int
    evidence: float = np.inf


def _classify_labels(checkpoints: Checkpoints) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the masks of the candidate summary rows and of the group boundaries in `checkpoints`.

    Both are derived from the row labels. For m checkpoints their shapes are (m,) and (m + 1,); the
    last boundary is the end of the file. A row in the first mask is called *marked*.
    """
    labels = checkpoints.labels
    is_change = checkpoints.is_label_change
    has_summary_word = np.asarray(pc.match_substring_regex(labels, _SUMMARY_WORD))
    is_marked = np.asarray(pc.equal(labels, "")) | has_summary_word
    is_boundary = np.zeros(len(labels) + 1, bool)
    if is_change.mean() < MAX_RUN_CHANGE_RATE:  # Any label outside a run is marked.
        is_marked[:] = True
        is_boundary[:-1] = is_change
    elif 2 * len(labels.unique()) <= len(labels):  # The labels repeat, so a unique one is marked.
        codes = np.asarray(labels.dictionary_encode().indices)
        is_marked |= np.bincount(codes)[codes] == 1
    is_marked &= ~np.asarray(pc.is_in(labels, labels.filter(~is_change)))
    is_boundary[:-1] |= is_marked
    is_boundary[1:] |= is_marked
    is_boundary[[0, -2, -1]] = True
    return is_marked, is_boundary


class _SummarySearch:
    """A search of `checkpoints` for a row that aggregates a range of other rows."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._row_count = len(checkpoints.values)
        self._scorer = AggregateScorer(checkpoints)
        self._is_marked, self._is_boundary = _classify_labels(checkpoints)
        self._boundary_counts = self._is_boundary.cumsum()
        labels = checkpoints.labels
        # Among unsorted categories, such as Poor, Average and Good, a label adds no evidence.
        self._has_runs = checkpoints.is_label_change.mean() < MAX_SORTED_CHANGE_RATE
        has_unique_labels = len(labels.unique()) > MIN_UNIQUE_LABEL_FRACTION * len(labels)
        self._is_informative_label = self._is_marked & (self._has_runs or has_unique_labels)
        self._has_average_word = np.asarray(pc.match_substring_regex(labels, _AVERAGE_WORD))

    def _is_group(self, starts: IntArray, stops: IntArray) -> NDArray[np.bool_]:
        """Return whether each range [`starts[i]`, `stops[i]`) is one group of at least two rows."""
        is_adjacent = self._boundary_counts[stops] - self._boundary_counts[starts] == 1
        is_bounded = self._is_boundary[starts] & self._is_boundary[stops]
        return np.asarray(is_adjacent & is_bounded & (stops - starts > 1))

    def _find_best_match(
        self,
        rows: IntArray | int,
        starts: IntArray | int,
        stops: IntArray | int,
        is_expected: NDArray[np.bool_],
        marked_row_evidence: float = 0,
    ) -> _Match | None:
        """Return the best match of a row in `rows` with its range [`starts`, `stops`), or None.

        The ranges must be in order of increasing length. The evidence of each is penalized by its
        rank, to correct for multiple comparisons. Ranges in the mask `is_expected` are ranked
        separately. `marked_row_evidence` is added for a marked row that matches an entire group.
        """
        rows, starts, stops = np.broadcast_arrays(rows, starts, stops)
        ranks = np.where(is_expected, is_expected.cumsum(), 2 + np.arange(len(rows)))
        ranks[stops - starts >= self._row_count - FOOTER_ROWS] = 1
        evidence = self._scorer.compute_evidence(rows, starts, stops)
        evidence -= np.log(ranks * (1 + np.log(ranks)))
        if not self._has_runs:  # The boundaries then derive only from the marked rows.
            marked_row_evidence = 0
        label_evidence = np.where(
            self._has_average_word[rows], AVERAGE_WORD_EVIDENCE, marked_row_evidence
        )
        label_evidence[~(self._is_informative_label[rows] & self._is_group(starts, stops))] = 0
        if evidence.max(initial=-np.inf) == -np.inf:
            return None
        best = (evidence + label_evidence).argmax()
        bounded_evidence = min(evidence[best], self._scorer.compute_max_evidence(rows[best]))
        total_evidence = bounded_evidence + label_evidence[best]
        return _Match(int(rows[best]), int(starts[best]), int(stops[best]), total_evidence)

    def _test_chain(self, start: int, is_summary_above: bool) -> _Match | None:
        """Return the best match in a chain of subtotaled groups that begins at `start`, or None.

        Each summary row precedes its group if `is_summary_above`, and otherwise follows it.
        Evidence is summed over the groups, which detects subtotals that are not individually
        significant.
        """
        matches: list[_Match] = []
        total_evidence = 0.0
        group_size = 0
        while len(matches) < MAX_CHAIN_LENGTH and total_evidence > MIN_CHAIN_EVIDENCE:
            ends = np.arange(start + 2, self._row_count + 1)
            is_marked_end = np.append(self._is_marked, True)[ends if is_summary_above else ends - 1]
            is_expected = (
                is_marked_end | (ends - start == group_size) | (ends >= self._row_count - 1)
            )
            if is_summary_above:
                match = self._find_best_match(
                    start, start + 1, ends, is_expected, MARKED_ROW_EVIDENCE
                )
            else:
                match = self._find_best_match(
                    ends - 1, start, ends - 1, is_expected, MARKED_ROW_EVIDENCE
                )
            if match is None:
                return None
            matches.append(match)
            total_evidence += match.evidence - np.log(2)  # Either a sum or a mean matches.
            group_size = match.stop - match.start + 1
            start += group_size
            # A false positive rarely consists of marked rows or extends to the end of the file.
            is_marked = all(self._is_marked[match.row] for match in matches)
            is_supported = len(matches) > 1 and (is_marked or start == self._row_count)
            if total_evidence > (MIN_LABELED_EVIDENCE if is_supported else MIN_EVIDENCE):
                return max(matches, key=lambda match: match.evidence)
        return None

    def _test_adjacent_ranges(self, row: int, min_evidence: float) -> _Match | None:
        """Return a match of `row` with an adjacent range that exceeds `min_evidence`, or None."""
        for edges in np.arange(row - 2, -1, -1), np.arange(row + 3, self._row_count + 1):
            is_boundary = self._is_boundary[edges]
            is_tested = is_boundary & (is_boundary.cumsum() <= MAX_RANGES)
            is_tested[:MAX_RANGES] = True
            is_tested[-2:] = True
            edges = edges[is_tested]
            starts = np.where(edges < row, edges, row + 1)
            stops = np.where(edges < row, row, edges)
            match = self._find_best_match(row, starts, stops, is_boundary[is_tested])
            if match and match.evidence > min_evidence:
                return match
        return None

    def _test_label_runs(self, row: int, min_evidence: float) -> _Match | None:
        """Return a match of `row` with a run of equal labels above `min_evidence`, or None."""
        if not (self._has_runs and self._is_marked[row]):
            return None
        boundaries = np.flatnonzero(self._is_boundary)
        is_run = np.diff(boundaries) > 1
        starts = boundaries[:-1][is_run][:MAX_RANGES]
        stops = boundaries[1:][is_run][:MAX_RANGES]
        match = self._find_best_match(row, starts, stops, np.ones(len(starts), bool))
        return match if match and match.evidence > min_evidence else None

    def _test_footer_row(self, row: int) -> _Match | None:
        """Return a match if `row` aggregates the rows [0, `row`), or None.

        A label such as "Total" allows the relative error `TOTAL_RTOL`. A row with a unique label
        such as "Average" matches if it is within the interquartile range of every column. Any
        marked row with a unique label matches above `MIN_LABELED_FOOTER_EVIDENCE`.
        """
        labels = self._checkpoints.labels
        values = self._checkpoints.values
        label = labels[row].as_py()
        is_unique = pc.sum(pc.equal(labels, label)).as_py() == 1
        rtol = TOTAL_RTOL if _TOTAL_LABEL.fullmatch(label) else 0
        if self._scorer.is_grand_total(row, 0, row, rtol):
            return _Match(row, 0, row)
        if is_unique and _AVERAGE_LABEL.fullmatch(label):
            counts = (~np.isnan(values[:row])).sum(axis=0)
            smaller_counts = (values[:row] < values[row]).sum(axis=0)
            larger_counts = (values[:row] > values[row]).sum(axis=0)
            if (np.maximum(smaller_counts, larger_counts) <= MAX_AVERAGE_QUANTILE * counts).all():
                return _Match(row, 0, row)
        if is_unique and self._is_marked[row]:
            match = self._find_best_match(np.array([row]), 0, row, np.array([True]))
            if match and match.evidence > MIN_LABELED_FOOTER_EVIDENCE:
                return match
        return None

    def _list_candidates(self) -> dict[int, float]:
        """Return the evidence threshold of each row to test individually, keyed by row index."""
        magnitudes = np.nan_to_num(abs(self._checkpoints.values))
        scores = np.nan_to_num(magnitudes / magnitudes.mean(axis=0)).sum(axis=1)
        order = np.argsort(-scores)
        file_row_count = self._checkpoints.prefix_counts[-1].max()
        candidates = dict.fromkeys(order[:MAX_CANDIDATES], MIN_EVIDENCE + np.log(file_row_count))
        end_rows = 0, *range(max(self._row_count - FOOTER_ROWS, 0), self._row_count)
        candidates |= dict.fromkeys(end_rows, MIN_EVIDENCE + np.log(len(end_rows)))
        marked_rows = order[self._is_marked[order]]
        for row in marked_rows[:MAX_CANDIDATES]:
            candidates[row] = MIN_LABELED_EVIDENCE + np.log(2 * len(marked_rows))
        return dict(sorted(candidates.items()))

    def find_summary(self) -> _Match | None:
        """Run the summary row tests in order, and return the first match, or None."""
        for row in range(max(self._row_count - FOOTER_ROWS, MIN_TOTAL_TERMS), self._row_count):
            if match := self._test_footer_row(row):
                return match
        if self._scorer.is_grand_total(0, 1, self._row_count):
            return _Match(0, 1, self._row_count)
        if split := self._scorer.find_subtotal_block():
            is_at_start = 2 * split < self._row_count
            return _Match(0, split, self._row_count) if is_at_start else _Match(split, 0, split)
        if match := self._test_chain(0, is_summary_above=False):
            return match
        for start in range(MAX_NESTING_DEPTH):
            if match := self._test_chain(start, is_summary_above=True):
                return match
        for row, min_evidence in self._list_candidates().items():
            for test_row in self._test_adjacent_ranges, self._test_label_runs:
                if match := test_row(int(row), min_evidence):
                    return match
        return None


@np.errstate(all="ignore")
def check_no_summary_rows(checkpoints: Checkpoints | None) -> None:
    """Raise a ValueError if a row of `checkpoints` is the sum or the mean of other rows."""
    if checkpoints is None:
        return
    match = _SummarySearch(checkpoints).find_summary()
    if match is None:
        return
    row_number = checkpoints.row_numbers[match.row]
    label = checkpoints.labels[match.row].as_py()
    side = "above" if match.start < match.row else "below"
    if re.search(_SUMMARY_WORD, label):
        cause = f"{label!r} in row {row_number} marks a summary of the rows {side}"
    else:
        cause = f"Row {row_number} is the total of the rows {side}, or their average"
    raise ValueError(
        f"{cause}. Remove it and any other subtotal or, if it is data, move it elsewhere."
    )
