"""Error columns, which hold the standard deviation of each value of a feature column."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.messages import InputError, Option
from mixtura.io.columns import resolve_column_indices
from mixtura.io.tables import Table, convert_to_table

# The name of each error column, keyed by the name or the index of its feature.
ErrorColumns = Mapping[Any, str]

_ERROR_NAME_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in ("(.+)[_ .]err", "(.+)[_ .]error", "(.+)[_ .]se", "e_(.+)")
]


def _match_feature(stem: str, feature_names: Sequence[str]) -> str | None:
    """Return the feature named `stem`. Letter case matters only between names such as B and b."""
    if stem in feature_names:
        return stem
    matches = [name for name in feature_names if name.casefold() == stem.casefold()]
    return matches[0] if len(matches) == 1 else None


def detect_error_columns(names: Sequence[str], feature_names: Sequence[str]) -> dict[str, str]:
    """Return the feature of each of `names` that is named as the error of one, as `x_err` is."""
    feature_by_name: dict[str, str] = {}
    for pattern in _ERROR_NAME_PATTERNS:
        for match in filter(None, map(pattern.fullmatch, names)):
            if feature := _match_feature(match[1], feature_names):
                feature_by_name.setdefault(match[0], feature)
    return {
        name: feature for name, feature in feature_by_name.items() if feature not in feature_by_name
    }


def match_error_columns(
    error_columns: ErrorColumns, feature_names: Sequence[str]
) -> dict[int, str]:
    """Return `error_columns` keyed by index in `feature_names`.

    Raise an InputError if a key is not a feature, or if an error column is one.
    """
    for name in error_columns.values():
        if name in feature_names:
            raise InputError(
                f"Column {name!r} is an error column in ",
                Option("measurement_errors"),
                ", so it cannot also be in ",
                Option("columns"),
                ". Remove it from one of them.",
            )
    indices = resolve_column_indices(
        list(error_columns), feature_names, len(feature_names), "measurement_errors"
    )
    return dict(zip(indices, error_columns.values(), strict=True))


def arrange_errors(
    error_table: Table, error_columns: ErrorColumns, feature_names: Sequence[str]
) -> FloatArray:
    """Return the (n, d) standard deviations of `feature_names`, with 0 where there is no column.

    `error_table` has the columns that `error_columns` names.
    """
    assert error_table.names
    values = error_table.get_exact_values("measurement_errors")
    errors = np.zeros((len(values), len(feature_names)))
    for index, name in match_error_columns(error_columns, feature_names).items():
        errors[:, index] = values[:, error_table.names.index(name)]
    return errors


def read_error_columns(
    frame: Any, error_columns: ErrorColumns, feature_names: Sequence[str]
) -> FloatArray:
    """Return the (n, d) standard deviations of `feature_names` from `error_columns` of `frame`."""
    error_table = convert_to_table(frame, list(dict.fromkeys(error_columns.values())))
    return arrange_errors(error_table, error_columns, feature_names)
