"""Expansion of a column of n-element lists, such as an embedding, into name[0] to name[n-1]."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.messages import InputError, Option
from mixtura.io.columns import ColumnSpec

ListLengths = Mapping[str, int]  # Keyed by the name of the list column.


class ListElement(NamedTuple):
    """The element at `position` of each list in the column named `column`."""

    column: str
    position: int


class ModalLength(NamedTuple):
    """The most frequent nonzero list length, and the fraction of non-null lists that have it."""

    length: int
    fraction: float


def is_numeric_type(data_type: Any) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def is_numeric_list(data_type: Any) -> bool:
    is_list = isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and is_numeric_type(data_type.value_type)


def parse_element_names(names: Iterable[str]) -> list[ListElement]:
    """Return the list elements that `names` such as "embedding[3]" refer to. Skip other names."""
    matches = (re.fullmatch(r"(.*)\[(0|[1-9][0-9]*)\]", name, re.DOTALL) for name in names)
    return [ListElement(match[1], int(match[2])) for match in matches if match]


def expand_names(names: Iterable[Any], lengths: ListLengths) -> list[Any]:
    """Return `names`, with each list column in `lengths` replaced by the names of its elements."""
    expanded_names = []
    for name in names:
        if isinstance(name, str) and name in lengths:
            expanded_names += [f"{name}[{index}]" for index in range(lengths[name])]
        else:
            expanded_names.append(name)
    return expanded_names


def find_requested_columns(names: Sequence[str], column_spec: ColumnSpec) -> list[str]:
    """Return the `names` that `column_spec` may select as features, entirely or by element."""
    selectors = column_spec.selectors
    has_indices = not all(isinstance(selector, str) for selector in selectors)
    if column_spec.columns is None or has_indices:
        return [name for name in names if name not in column_spec.auxiliary_columns]
    elements = parse_element_names(set(selectors) - set(names))
    requested_names = {*selectors, *(element.column for element in elements)}
    return [name for name in names if name in requested_names]


def check_element_names(names: Sequence[str], lengths: ListLengths) -> None:
    """Raise a ValueError if one of `names` is also the name of an element of a list column."""
    if duplicates := set(names).intersection(expand_names(lengths, lengths)):
        raise ValueError(
            f"{min(duplicates)!r} names both a column and an element of a list column. Rename one."
        )


def expand_column_spec(
    names: Sequence[str], column_spec: ColumnSpec, lengths: ListLengths
) -> ColumnSpec:
    """Return `column_spec` with each list column in `lengths` replaced by its element names.

    Raise a ValueError if an element name equals one of the table's column `names`.
    """
    check_element_names(names, lengths)
    if column_spec.columns is None or not lengths:
        return column_spec
    return column_spec._replace(columns=expand_names(column_spec.selectors, lengths))


def find_modal_length(column: Any) -> ModalLength | None:
    """Return the modal length of the Arrow list array `column`, or None if it has no elements."""
    lengths = pc.list_value_length(column)
    modes = pc.mode(lengths.filter(pc.greater(lengths, 0))).to_pylist()
    if not modes:
        return None
    valid_count = len(column) - column.null_count
    return ModalLength(modes[0]["mode"], modes[0]["count"] / valid_count)


def check_lengths(column: Any, name: str, length: int, first_row_number: int = 0) -> None:
    """Raise an InputError if a non-null list in `column` does not have `length` elements.

    The message includes the column's `name`, and numbers the rows from `first_row_number`.
    """
    lengths = pc.list_value_length(column)
    index = pc.index(pc.not_equal(lengths, length), True).as_py()
    if index >= 0:
        raise InputError(
            f"Column {name!r} has lists of unequal length: {lengths[index]} in row "
            f"{first_row_number + index}, but {length} in others. Make the lengths equal, or pass ",
            Option("columns", ...),
            " without it.",
        )


def convert_to_matrix(column: Any, length: int) -> NDArray[Any]:
    """Return the lists of `column` as an array of shape (n, length), with NaN for each null."""
    elements = pc.list_flatten(column).to_numpy(zero_copy_only=False)
    rows: NDArray[Any] = elements.reshape(len(column) - column.null_count, length)
    if not column.null_count:
        return rows
    dtype = rows.dtype if rows.dtype.kind == "f" else np.float64
    matrix = np.full((len(column), length), np.nan, dtype)
    matrix[np.asarray(column.is_valid())] = rows
    return matrix


def split_elements(column: Any, length: int) -> list[Any]:
    """Return one Arrow array for each of the `length` positions in the lists of `column`."""
    row_count = len(column)
    is_valid = np.asarray(column.is_valid())
    indices = np.arange(length)[:, None] + length * (is_valid.cumsum() - 1)
    masked_indices = pa.array(indices.ravel(), mask=np.tile(~is_valid, length))
    transposed = pc.list_flatten(column).take(masked_indices)
    return [transposed.slice(index * row_count, row_count) for index in range(length)]


def join_elements(elements: Sequence[Any], list_type: Any) -> Any:
    """Return an Arrow list array whose row i contains entry i of each array in `elements`.

    This is the inverse of `split_elements`. The result has the container type of `list_type` and
    the value type of `elements`. A row whose elements are all null becomes a null list.
    """
    length = len(elements)
    row_count = len(elements[0])
    transposed = pa.concat_arrays(elements)
    is_valid = np.asarray(transposed.is_valid()).reshape(length, row_count).any(axis=0)
    indices = np.flatnonzero(is_valid)[:, None] + row_count * np.arange(length)
    offsets = np.r_[0, length * is_valid.cumsum()]
    lists = pa.LargeListArray.from_arrays(
        offsets, transposed.take(indices.ravel()), mask=pa.array(~is_valid)
    )
    field = list_type.value_field.with_type(transposed.type)
    if pa.types.is_large_list(list_type):
        return lists.cast(pa.large_list(field))
    return lists.cast(pa.list_(field, getattr(list_type, "list_size", -1)))
