"""Resolution of column names and indices, for the features and the auxiliary columns."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.messages import InputError, Option


def resolve_column_indices(
    columns: Any, names: Sequence[str] | None, d: int, parameter: str
) -> list[int]:
    """Return the indices of `columns` in a table with `d` columns and these `names`.

    Args:
        columns: A column name or index, or a sequence of distinct ones.
        names: The names of the table's columns, or None if it has none.
        d: The number of columns in the table.
        parameter: The name of the caller's parameter, for error messages.
    """
    if isinstance(columns, set | frozenset):
        raise TypeError(f"{parameter} is a set, which has no order. Pass a list.")
    if isinstance(columns, np.ndarray):
        columns = columns.tolist()
    if isinstance(columns, str | bytes) or not isinstance(columns, Iterable):
        columns = [columns]
    index_by_name = {name: index for index, name in enumerate(names)} if names else {}

    def resolve_index(column: Any) -> int:
        # A frame can have integer column labels, which are strings in `names`.
        named_index = index_by_name.get(str(column))
        if not names and isinstance(column, str) and column.isdecimal():  # from the command line
            column = int(column)
        if not isinstance(column, bool) and isinstance(column, Integral) and -d <= int(column) < d:
            index = int(column) % d
            if names and named_index not in (None, index):
                raise InputError(
                    "In ",
                    Option(parameter),
                    f", {column} is the name of one column and the position of another. "
                    f"Pass the name as a string: '{column}' or {names[index]!r}.",
                )
            return index
        if named_index is None:
            alternative = f"one of {list(names)}" if names else "fit a frame to have names"
            raise InputError(
                "In ",
                Option(parameter),
                f", {column!r} is not a column. "
                f"Use a position from 0 to {d - 1}, or {alternative}.",
            )
        return named_index

    indices = [resolve_index(column) for column in columns]
    if not indices:
        raise InputError(Option(parameter), " is empty. Pass at least one column.")
    if len(set(indices)) < len(indices):
        raise InputError(Option(parameter), " has the same column twice. Remove the duplicate.")
    return indices


class _ModelColumns(tuple[str, ...]):
    """The column names of a model. Data without names is matched to them by position."""


def select_model_columns(names: Sequence[str] | None) -> Any:
    """Return the `ColumnSpec.columns` value for a model's column `names`, or None without names."""
    return _ModelColumns(names) if names else None


class ColumnIndices(NamedTuple):
    """The indices of the feature columns, and of any weight, label and error columns."""

    features: list[int]
    weights: int | None
    labels: int | None
    errors: Sequence[int] = ()

    @property
    def numeric(self) -> list[int]:
        """The indices of the features, then of any error columns, then of any weight column."""
        indices = [*self.features, *self.errors]
        return indices if self.weights is None else [*indices, self.weights]


class ColumnSpec(NamedTuple):
    """The arguments of a fit or a query that select columns or supply per-row arrays.

    `weights` and `labels` are each a column name, an array with one value per row, or None.
    `measurement_errors` is {feature: name of its error column}, an array, or None.
    """

    columns: Any = None
    weights: Any = None
    labels: Any = None
    weight_type: str | None = None
    measurement_errors: Any = None

    @property
    def error_columns(self) -> dict[Any, str]:
        """The name of each feature's error column. Empty unless `measurement_errors` has names."""
        if not isinstance(self.measurement_errors, Mapping):
            return {}
        for feature, name in self.measurement_errors.items():
            if not isinstance(name, str):
                raise InputError(
                    Option("measurement_errors"),
                    f" has a value of type {type(name).__name__} for {feature!r}. Pass the name of "
                    "its error column as a string, or pass one array for all columns.",
                )
        return dict(self.measurement_errors)

    @property
    def error_values(self) -> Any:
        """`measurement_errors` if it holds the errors themselves, and otherwise None."""
        return None if isinstance(self.measurement_errors, Mapping) else self.measurement_errors

    @property
    def auxiliary_columns(self) -> list[str]:
        """The names of the weight, label and error columns."""
        names = [name for name in (self.weights, self.labels) if isinstance(name, str)]
        return [*names, *self.error_columns.values()]

    @property
    def selectors(self) -> list[Any]:
        """The names or indices in `columns`, as a flat list. Empty if `columns` is None."""
        if self.columns is None:
            return []
        return list(np.ravel(np.array(self.columns, object)))

    def resolve_indices(
        self, names: Sequence[str] | None, d: int, ignored_columns: Sequence[str] = ()
    ) -> ColumnIndices:
        """Return the column indices in a table with `d` columns and these `names`.

        If `columns` is None, the features are all columns except `auxiliary_columns` and
        `ignored_columns`.
        """
        weight_index = _find_auxiliary_index(self.weights, names, "weights")
        label_index = _find_auxiliary_index(self.labels, names, "labels")
        error_indices = [
            _find_column_index(name, names, "measurement_errors")
            for name in dict.fromkeys(self.error_columns.values())
        ]
        is_matched_by_position = not names and isinstance(self.columns, _ModelColumns)
        if self.columns is None or is_matched_by_position:
            excluded_names = {*self.auxiliary_columns, *ignored_columns}
            features = [j for j in range(d) if not names or names[j] not in excluded_names]
            if d and not features:
                raise ValueError(
                    f"The data has no column to fit besides {list(names or ())}. "
                    "Add a feature column."
                )
        else:
            features = resolve_column_indices(self.columns, names, d, "columns")
            if not names and len(features) == d and features != sorted(features):
                raise InputError(
                    Option("columns"),
                    " only reorders data that has no names, so the mixture would not match that "
                    "data. Omit it, and reorder the mixture with marginal().",
                )
        return ColumnIndices(features, weight_index, label_index, error_indices)


def _find_auxiliary_index(argument: Any, names: Sequence[str] | None, parameter: str) -> int | None:
    """Return the index in `names` of `argument`, or None if `argument` is not a column name."""
    return _find_column_index(argument, names, parameter) if isinstance(argument, str) else None


def _find_column_index(name: str, names: Sequence[str] | None, parameter: str) -> int:
    if not names or name not in names:
        description = f"are {list(names)}" if names else "have no names"
        raise InputError(
            Option(parameter),
            f" is {name!r}, but the data's columns {description}. "
            "Pass a column name, or a value for each row.",
        )
    return list(names).index(name)
