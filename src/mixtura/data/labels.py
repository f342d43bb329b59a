"""Encoding of labels of any type as integer codes."""

import re
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.devices import to_numpy
from mixtura._utils.dtypes import IntArray

UNKNOWN_LABEL = -1
MAX_DISTINCT_LABELS = 10**6
# The pattern rejects 1_1 and 1e1, which float() accepts.
_DECIMAL_PATTERN = re.compile(r"[-+]?\d+(\.\d*([eE][-+]\d+)?)?")


class FactorizedLabels(NamedTuple):
    """The distinct known labels, and the code of each row."""

    uniques: NDArray[Any]
    codes: IntArray  # (n,) Indices into `uniques`, or UNKNOWN_LABEL.


class LabelColumn(NamedTuple):
    """Dictionary-encoded labels, in which the unknown label has a category and a code."""

    categories: NDArray[Any]
    codes: Any  # (n,) Indices into `categories`, in memory or on disk.


def to_label_array(labels: Any) -> NDArray[Any]:
    """Return `labels` as a NumPy array, with None for masked and null entries."""
    # Arrow's own conversion assigns a category to some nulls.
    if hasattr(labels, "to_pylist") and labels.null_count:
        return np.array(labels.to_pylist(), object)
    array = np.asarray(to_numpy(labels))
    if array.dtype.kind in "US" and not isinstance(labels, np.ndarray):
        return np.asarray(labels, object)  # Otherwise a NaN among strings would become 'nan'.
    if np.ma.is_masked(labels):
        return np.where(np.ma.getmaskarray(labels), np.array(None), array.astype(object))
    return array


def _is_known(label: Any) -> bool:
    """Return whether `label` is not None, NaN or pandas' NA."""
    if label is None:
        return False
    equals_itself = label == label  # False for NaN, and not a boolean for NA.
    return isinstance(equals_itself, bool | np.bool_) and bool(equals_itself)


def factorize_labels(
    labels: NDArray[Any], parameter: str, unknown_value: Any = None
) -> FactorizedLabels:
    """Return the sorted distinct `labels`, and the index of each row's label among them.

    None, NaN, pandas' NA and `unknown_value` get the code `UNKNOWN_LABEL`. Errors name `parameter`.
    """
    if (
        labels.dtype.kind == "i"
        and unknown_value is None
        and 0 <= labels.min(initial=0) <= labels.max(initial=0) < len(labels)
    ):
        is_present = np.bincount(labels) > 0  # Several times as fast as sorting.
        uniques = np.flatnonzero(is_present).astype(labels.dtype)
        return FactorizedLabels(uniques, (is_present.cumsum() - 1)[labels])

    is_object = labels.dtype.kind == "O"
    if is_object:
        flags = (_is_known(label) and label != unknown_value for label in labels)
        is_known = np.fromiter(flags, bool, len(labels))
    else:
        is_known = labels == labels
        if unknown_value is not None:
            is_known &= labels != unknown_value
    try:
        uniques, known_codes = np.unique(labels[is_known], return_inverse=True)
    except TypeError as error:
        raise ValueError(
            f"{parameter} has labels of mixed types. Convert them to a single type."
        ) from error
    codes = np.full(len(labels), UNKNOWN_LABEL, np.intp)
    codes[is_known] = known_codes
    if is_object and all(isinstance(label, Real) for label in uniques):
        uniques = np.array(uniques.tolist())  # Only the unknown labels required the object dtype.
    return FactorizedLabels(uniques, codes)


def factorize_column(labels: Any) -> FactorizedLabels:
    """Return the possibly unsorted distinct values of `labels`, and the code of each row."""
    # The methods of Arrow and pandas are far faster than NumPy on strings.
    if hasattr(labels, "dictionary_encode"):
        column = labels.dictionary_encode()
        if hasattr(column, "chunks"):
            column = column.combine_chunks()
        codes = np.asarray(column.indices.fill_null(UNKNOWN_LABEL))
        return FactorizedLabels(to_label_array(column.dictionary), codes)
    if hasattr(labels, "factorize"):
        codes, uniques = labels.factorize()
        return FactorizedLabels(np.asarray(uniques), codes)
    return factorize_labels(to_label_array(labels), "labels")


class LabelEncoder:
    """An encoder whose label codes are consistent across batches. Unknown labels have code 0."""

    def __init__(self) -> None:
        self._code_by_label: dict[Any, int] = {None: 0}

    @property
    def categories(self) -> NDArray[Any]:
        """The label of each code assigned so far."""
        return np.fromiter(self._code_by_label, object, len(self._code_by_label))

    def register_labels(self, uniques: NDArray[Any]) -> IntArray:
        """Return the code of each of `uniques`, assigning new codes to new labels.

        A final 0 is appended, so that the index `UNKNOWN_LABEL` (-1) maps to code 0.
        """
        code_by_label = self._code_by_label
        codes = [
            code_by_label.setdefault(label, len(code_by_label)) if _is_known(label) else 0
            for label in uniques.tolist()
        ]
        if len(code_by_label) > MAX_DISTINCT_LABELS:
            raise ValueError(
                f"labels has over {MAX_DISTINCT_LABELS:,} distinct values. "
                "Pass the component of each row."
            )
        return np.array([*codes, 0], np.int32)

    def encode_labels(self, labels: Any) -> IntArray:
        """Return the code of each entry of `labels`, an array or a column of a data frame."""
        factorized = factorize_column(labels)
        return self.register_labels(factorized.uniques)[factorized.codes]


def encode_label_column(labels: Any) -> LabelColumn:
    """Return the dictionary encoding of `labels`, an array or a column of a data frame."""
    encoder = LabelEncoder()
    codes = encoder.encode_labels(labels)
    return LabelColumn(encoder.categories, codes)


def drop_unused_categories(
    categories: NDArray[Any], code_counts: IntArray
) -> tuple[NDArray[Any], IntArray]:
    """Return the `categories` whose `code_counts` are positive, and the new index of each code."""
    is_used = code_counts > 0
    return categories[is_used], np.maximum(is_used.cumsum() - 1, 0)


def parse_text_categories(categories: NDArray[Any]) -> NDArray[Any]:
    """Return the text `categories` as numbers if they can be component indices, else as text.

    They are converted only if all are integers and remain distinct, unlike `01` and `1`. The text
    `-1` denotes an unknown label and becomes None.
    """
    texts = [None if text in ("-1", "-1.0") else text for text in categories.tolist()]
    known_texts = [text for text in texts if text is not None]
    if all(_DECIMAL_PATTERN.fullmatch(text) and float(text).is_integer() for text in known_texts):
        distinct_texts = {text.removesuffix(".0") for text in known_texts}
        if len(distinct_texts) == len({float(text) for text in known_texts}):
            return np.array([None if text is None else float(text) for text in texts], object)
    return np.array(texts, object)
