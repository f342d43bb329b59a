"""`Selection`, the result of `mixtura.select`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from mixtura._utils.formatting import SummaryMixin, TextTable, format_count
from mixtura.em.spec import Family
from mixtura.fitting.result import Fit
from mixtura.model.structures import COVARIANCE_NAMES, FACTOR_COVARIANCE, STRUCTURES_BY_NAME
from mixtura.selection.config import CRITERIA
from mixtura.selection.scoring import ModelKey

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SUMMARY_ROWS = 5
SCORE_COLUMNS = ("log_likelihood", "n_parameters", "bic", "aic", "icl")
ADJUSTMENT_COLUMNS = ("adjusted_criterion", "adjustment_reason")
# The attributes of a `Selection` that version 0.1.0 pickled under other names.
RENAMED_ATTRIBUTES = {"_lines": "_rows", "_columns": "_fitted_column_count"}


class ResultRow(NamedTuple):
    """One model in `Selection.table`. Pickles store the fields by position."""

    covariance: str
    k: int
    n_parameters: int
    status: str
    fit: Fit | None  # None if the model was skipped
    cv: float
    adjusted_criterion: float = math.nan
    adjustment_reason: str = ""
    is_passed_over: bool = False  # whether its unadjusted criterion is lower than the best model's
    family: str = Family.GAUSSIAN.value

    @property
    def is_fitted(self) -> bool:
        """Whether the model converged on all rows, unregularized and not excluded as degenerate."""
        return self.status == "fitted"

    def get_value(self, column: str) -> Any:
        """Return the value in `column`. The scores of a skipped model are NaN."""
        record = self if column in self._fields else self.fit
        return getattr(record, column, math.nan)


if not TYPE_CHECKING:  # A module `__getattr__` would make type checkers accept any name.

    def __getattr__(name: str) -> type:
        """Return `ResultRow` if `name` is "Line", the name under which version 0.1.0 pickled it."""
        if name == "Line":
            return ResultRow
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@dataclass(frozen=True, eq=False, repr=False)
class Selection(SummaryMixin):
    """The fits of all models that `select` compared, and the best fit. No data rows are stored.

    `selection[covariance, k]` returns the `Fit` of one model, for any name or alias of its
    structure. It raises `KeyError` if that model was skipped or not evaluated. Among several
    families it uses that of `best`, and `selection[covariance, k, family]` selects another.

    Attributes:
        best: The fit with the lowest criterion, after the adjustment for any degeneracy.
        criterion: The criterion that ranks the models: "bic", "aic", "icl" or "cv".
        elbow: The k after which the log-likelihood of the best covariance structure flattens.
    """

    best: Fit
    criterion: str
    elbow: int
    _rows: tuple[ResultRow, ...]
    _fitted_column_count: int  # determines which structures are equivalent

    __iter__ = None  # Otherwise `in` and `for` would call `__getitem__` with 0, 1, 2.

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            vars(self)[RENAMED_ATTRIBUTES.get(name, name)] = value
        # Pickle protocols 0 and 1 do not apply the defaults of the fields that 0.1.0 lacked.
        vars(self)["_rows"] = tuple(ResultRow(*row) for row in self._rows)

    def __getitem__(self, key: tuple[str, int] | tuple[str, int, str]) -> Fit:
        if not (isinstance(key, tuple) and len(key) in (2, 3) and key[0] in COVARIANCE_NAMES):
            raise KeyError(
                f"The key must be a covariance and a k, as in selection['VVV', 3], not {key!r}."
            )
        covariance, k = key[:2]
        family = key[2] if len(key) == 3 else self.best.family
        model_key = self._get_model_key(covariance, k)
        equivalent_rows = [
            row
            for row in self._rows
            if row.family == family and self._get_model_key(row.covariance, row.k) == model_key
        ]
        if not equivalent_rows:
            raise KeyError(
                f"{covariance} with k = {k} was not tried. Selection.table lists the models."
            )
        same_name_rows = (row for row in equivalent_rows if row.covariance == covariance)
        row = next(same_name_rows, equivalent_rows[0])
        if row.fit is None:
            raise KeyError(f"{covariance} with k = {k} was {row.status}.")
        return row.fit

    @property
    def table(self) -> dict[str, list[Any]]:
        """One row per model, as a dict of columns that pandas and polars accept.

        The columns are `covariance`, `k`, `log_likelihood`, `n_parameters`, `bic`, `aic`, `icl`,
        `cv` (only for that criterion), `status`, `adjusted_criterion` and `adjustment_reason`.
        A last column, `family`, is added if the t family was tried.
        """
        return self._build_table(self._rows)

    @property
    def _has_student_rows(self) -> bool:
        return any(row.family != Family.GAUSSIAN.value for row in self._rows)

    def _build_table(self, rows: Sequence[ResultRow]) -> dict[str, list[Any]]:
        columns = ["covariance", "k", *SCORE_COLUMNS]
        if self.criterion == "cv":
            columns.append("cv")
        columns += ["status", *ADJUSTMENT_COLUMNS]
        if self._has_student_rows:
            columns.append("family")
        return {column: [row.get_value(column) for row in rows] for column in columns}

    def plot(
        self, data: Any = None, kind: str | None = None, *, ax: "Axes | None" = None, **options: Any
    ) -> "Axes":
        """Plot a criterion against k for each structure of the best family, or the best fit.

        Args:
            data: The rows to draw, as for `Fit.plot`.
            kind: "bic", "aic", "icl" or "cv" for that criterion, "elbow" for the log-likelihood of
                the best structure, or any kind of `Fit.plot` for the best fit. None means
                `criterion` if `data` is None, and otherwise "clusters".
            ax: The Matplotlib axes to draw on. None creates a figure.
            **options: Further arguments of `Fit.plot`.

        Returns:
            The axes of the plot.
        """
        from mixtura import plotting  # Matplotlib is slow to import.

        kind = kind or (self.criterion if data is None else "clusters")
        plotting.check_plot_kind(data, kind, [*CRITERIA, "elbow", *plotting.FIT_PLOT_KINDS])
        table = self._build_table([row for row in self._rows if row.family == self.best.family])
        if kind == "elbow":
            return plotting.plot_elbow(table, self.best.covariance, self.elbow, ax)
        if kind in CRITERIA:
            best_model = (self.best.covariance, self.best.k)
            return plotting.plot_criterion(table, kind, self.criterion, best_model, ax)
        return self.best.plot(data, kind, ax=ax, **options)

    def _get_model_key(self, covariance: str, k: int) -> ModelKey | tuple[str, int]:
        if covariance == FACTOR_COVARIANCE:
            return covariance, k
        return ModelKey.from_structure(STRUCTURES_BY_NAME[covariance], k, self._fitted_column_count)

    def _get_notes(self) -> tuple[str, ...]:
        return self.best.notes

    def _find_top_rows(self, column: str) -> list[ResultRow]:
        """Return the rows with the lowest values in `column`, ascending. `best` wins a tie."""
        rows = [row for row in self._rows if not math.isnan(row.get_value(column))]
        rows.sort(key=lambda row: (row.get_value(column), row.fit is not self.best))
        return rows[:MAX_SUMMARY_ROWS]

    def _build_summary_blocks(self) -> list[str | TextTable]:
        """Return the summary: a heading, a table of the top models, and the blocks of `best`.

        The table includes the adjusted criterion if the adjustment changes the ranking.
        """
        criterion_name = self.criterion.upper()
        headers = {"covariance": "covariance", "k": "k", "log_likelihood": "log-likelihood"}
        if self._has_student_rows:
            headers = {"family": "family"} | headers
        headers[self.criterion] = criterion_name
        rows = self._find_top_rows(self.criterion)
        adjusted_rows = self._find_top_rows("adjusted_criterion")
        if adjusted_rows and adjusted_rows != rows:
            criterion_name = f"adjusted {criterion_name}"
            headers["adjusted_criterion"] = criterion_name
            headers["adjustment_reason"] = "adjusted for"
            lowest_row = rows[0]
            rows = adjusted_rows if lowest_row in adjusted_rows else [*adjusted_rows, lowest_row]
        headers["status"] = "status"
        body = [[_format_value(row.get_value(column)) for column in headers] for row in rows]
        k_values = [row.k for row in self._rows]
        return [
            f"The best by {criterion_name} of {format_count(len(self._rows), 'model')}, with k "
            f"from {min(k_values)} to {max(k_values)}. The elbow is at k = {self.elbow}.",
            [list(headers.values()), *body],
            *self.best._build_summary_blocks(),
        ]


def _format_value(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)
