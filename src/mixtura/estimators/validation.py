"""scikit-learn's conventions for `X`, feature names, `random_state` and fitted attributes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from mixtura._utils.devices import is_array_api
from mixtura._utils.messages import InputError, Option
from mixtura._utils.validation import check_integer
from mixtura.io.tables import (
    Table,
    convert_float_frame,
    convert_to_numeric,
    convert_to_table,
    has_mask,
    wrap_frame,
)

FLOAT_DTYPES = [np.float64, np.float32]  # scikit-learn converts any other dtype to the first.
OBJECT_LIKE_DTYPE_KINDS = "OMmV"  # object, datetime, timedelta and structured
SEED_UPPER_BOUND = 2**31
# The estimator parameter for each option of `mixtura.fit` that has another name.
PARAMETER_NAMES = {"transform": "column_transform", "covariance": "covariance_type"}

Estimator = TypeVar("Estimator")


def validate_rows(estimator: Any, X: Any, reset: bool, min_rows: int = 1) -> Table:
    """Return `X` as an (n, d) float table, which may contain NaN, infinite and censored values.

    If `reset`, record the number and the names of the features on `estimator`. Otherwise check
    them against the recorded values. `X` must have at least `min_rows` rows.
    """
    simple_rows = get_simple_input(estimator, X, reset, min_rows)
    if simple_rows is not None:
        return attach_feature_names(estimator, simple_rows)
    if _has_censored_text(X):
        return validate_frame(estimator, X, reset)
    # `validate_data` would ignore a mask, fail on pandas' NA, and convert NaT to a number.
    is_object_like = isinstance(X, np.ndarray) and X.dtype.kind in OBJECT_LIKE_DTYPE_KINDS
    if has_mask(X) or is_array_api(X) or is_object_like:
        X = convert_to_numeric(X, "X")
    elif _has_temporal_column(X):
        convert_to_table(X)  # Raises an error that names the column.
    rows: NDArray[Any] = validate_data(
        estimator,
        X,
        reset=reset,
        dtype=FLOAT_DTYPES,
        ensure_all_finite=False,
        ensure_min_samples=min_rows,
    )
    return attach_feature_names(estimator, rows)


def validate_frame(estimator: Any, X: Any, reset: bool) -> Table:
    """Return `validate_rows` of the data frame `X`, with scikit-learn checking only its names."""
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    table = convert_to_table(X)._replace(names=get_feature_names(estimator))
    return table if reset else table._replace(text_columns=())


def _has_censored_text(X: Any) -> bool:
    """Return whether `X` is a frame of numbers and censored values, such as "<0.5"."""
    frame = wrap_frame(X) if hasattr(X, "columns") else None
    if frame is None or all(dtype.is_numeric() for dtype in frame.schema.dtypes()):
        return False
    try:
        return convert_to_table(X).censoring is not None
    except TypeError:  # scikit-learn converts or rejects other columns.
        return False


def get_simple_input(estimator: Any, X: Any, reset: bool, min_rows: int = 1) -> NDArray[Any] | None:
    """Return the values of `validate_rows`, or None if `X` requires scikit-learn's validation.

    This fast path avoids `validate_data`, which takes as long as a small fit.
    """
    table = _wrap_float_input(X)
    if table is None:
        return None
    n, d = table.values.shape
    if d == 0 or n < min_rows:
        return None
    if reset:
        record_feature_names(estimator, table)
    if table.names != get_feature_names(estimator) or getattr(estimator, "n_features_in_", d) != d:
        return None
    return table.values


def _wrap_float_input(X: Any) -> Table | None:
    """Return `X` as a table if it is a 2-D float array or a frame of floats; otherwise None."""
    if type(X) is np.ndarray:
        return Table(X, None) if X.dtype in FLOAT_DTYPES and X.ndim == 2 else None
    table = convert_float_frame(X)
    if table is None:
        return None
    label_types = set(map(type, X.columns.tolist()))
    if label_types == {str}:
        return table
    if label_types == {int}:  # In scikit-learn, only strings are feature names.
        return Table(table.values, None)
    return None


def _has_temporal_column(X: Any) -> bool:
    frame = wrap_frame(X) if hasattr(X, "columns") else None
    return frame is not None and any(dtype.is_temporal() for dtype in frame.schema.dtypes())


def record_feature_names(estimator: Any, table: Table) -> None:
    """Set `n_features_in_` and `feature_names_in_` of `estimator` from the columns of `table`."""
    estimator.n_features_in_ = table.values.shape[1]
    if table.names != get_feature_names(estimator):
        vars(estimator).pop("feature_names_in_", None)
        if table.names:
            estimator.feature_names_in_ = np.array(table.names, object)


def get_feature_names(estimator: Any) -> tuple[str, ...] | None:
    """Return `estimator.feature_names_in_` as a tuple, or None if it is not set."""
    return tuple(getattr(estimator, "feature_names_in_", ())) or None


def attach_feature_names(estimator: Any, rows: NDArray[Any]) -> Table:
    """Return `rows` as a table with the feature names that are recorded on `estimator`."""
    return Table(rows, get_feature_names(estimator))


def names_error_columns(measurement_errors: Any) -> bool:
    """Return whether `measurement_errors` names columns of `X`, which are then not features."""
    return measurement_errors is not None and isinstance(measurement_errors, Mapping)


def omit_unset_arguments(**arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that are not None, for a method whose override may lack them."""
    return {name: value for name, value in arguments.items() if value is not None}


def resolve_seed(random_state: Any) -> int | np.random.Generator:
    """Return the Mixtura seed for `random_state`.

    An integer or a `Generator` is returned unchanged. Otherwise the seed is drawn from the
    `RandomState` or, for None, from NumPy's global state.
    """
    if isinstance(random_state, np.random.Generator):
        return random_state
    if isinstance(random_state, Integral):
        return check_integer("random_state", int(random_state), 0)
    return int(check_random_state(random_state).randint(SEED_UPPER_BOUND))


def resolve_random_state(random_state: Any) -> np.random.RandomState:
    """Return the `RandomState` that scikit-learn uses for `random_state`, or wrap a `Generator`."""
    if isinstance(random_state, np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    resolved: np.random.RandomState = check_random_state(random_state)
    return resolved


@contextmanager
def rename_transform_option() -> Iterator[None]:
    """Make any `InputError` of the block use the `PARAMETER_NAMES` of the estimators.

    scikit-learn treats an estimator that has the attribute `transform` as a transformer.
    """
    try:
        yield
    except InputError as error:
        parts = tuple(
            Option(PARAMETER_NAMES[part.name], part.value)
            if isinstance(part, Option) and part.name in PARAMETER_NAMES
            else part
            for part in error.message.parts
        )
        if parts == error.message.parts:
            raise
        raise InputError(*parts) from None


@contextmanager
def update_atomically(estimator: Estimator) -> Iterator[Estimator]:
    """Yield a shallow copy of `estimator`, and commit its attributes unless the block raises."""
    working_copy = object.__new__(type(estimator))
    vars(working_copy).update(vars(estimator))
    yield working_copy
    estimator.__dict__ = vars(working_copy)
