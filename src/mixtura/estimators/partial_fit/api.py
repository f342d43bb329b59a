"""The entry point of `partial_fit`: validation of a batch, and scaling of its weights."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.limits import has_long_kernel_calls
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import check_choice, check_positive
from mixtura.data.dask_collections import is_dask_collection
from mixtura.data.dataset import InMemoryDataset
from mixtura.data.files import is_path
from mixtura.data.ranges import select_working_dtype
from mixtura.data.row_filter import FilteredRows, filter_rows, to_weight_array
from mixtura.data.weights import (
    FREQUENCY,
    SAMPLING,
    WEIGHT_TYPES,
    resolve_weights,
    summarize_weights,
)
from mixtura.estimators.base import MixtureEstimator
from mixtura.estimators.partial_fit.context import BatchContext
from mixtura.estimators.partial_fit.state import PartialFitState, compute_attribute_fingerprint
from mixtura.estimators.partial_fit.update import create_initial_state, process_batch
from mixtura.estimators.validation import validate_rows
from mixtura.io.tables import Table


def run_partial_fit(estimator: MixtureEstimator, X: Any, sample_weight: Any) -> None:
    """Update the fitted attributes and the stream state of `estimator` with the batch `X`."""
    if is_path(X) or is_dask_collection(X):
        raise TypeError("partial_fit requires X in memory. For a path or Dask data, use fit.")
    is_fitted = hasattr(estimator, "means_")
    table = validate_rows(estimator, X, reset=not is_fitted)
    _check_plain_gaussians(estimator, table)
    half_life = math.inf
    if estimator.half_life is not None:
        half_life = check_positive("half_life", estimator.half_life)
    filtered = _filter_batch(table, sample_weight, allow_empty=is_fitted)
    if not filtered.row_counts.kept_count:
        return

    state = estimator._partial_fit_state
    if state and state.attribute_fingerprint != compute_attribute_fingerprint(estimator):
        state = None
    rows = filtered.rows
    weights = filtered.weights
    if estimator.weight_type is None:
        weight_type = _infer_weight_type(rows, weights, state.weight_type if state else None)
    else:
        weight_type = check_choice("weight_type", estimator.weight_type, WEIGHT_TYPES)
    weight_unit = state.weight_unit if state else _choose_weight_unit(weights, weight_type)
    if weight_unit != 1:
        weights = (np.ones(len(rows)) if weights is None else weights) / weight_unit

    with ThreadPool(estimator.threads) as pool:
        batch = InMemoryDataset(
            DataBlock(rows, weights=weights),
            dtype=FLOAT64,
            pool=pool,
            missing_per_row=filtered.row_counts.missing_per_row,
        )
        if weight_type == SAMPLING:  # `half_life` then counts rows of the mean weight.
            half_life *= _compute_mean_weight(batch, state)
        context = BatchContext(estimator, batch, table, half_life, weight_type)
        state = pool.run_interruptibly(
            partial(process_batch, context, state or create_initial_state(context)),
            has_long_kernel_calls(*context.covariance_format.internal_shape),
        )
    call_count = state.call_count + 1
    estimator.n_iter_ = call_count
    vars(estimator).pop("_fit_record", None)
    estimator._partial_fit_state = replace(
        state,
        weight_type=weight_type,
        weight_unit=weight_unit,
        call_count=call_count,
        attribute_fingerprint=compute_attribute_fingerprint(estimator),
    )


def _check_plain_gaussians(estimator: MixtureEstimator, table: Table) -> None:
    """Raise ValueError unless `estimator` has a model for which it can stream `table`."""
    is_used_by_feature = {
        f"family={estimator.family!r}": estimator.family != "gaussian",
        "column_transform": estimator.column_transform is not None,
        "n_factors": estimator.n_factors is not None,
        "shrinkage": estimator.shrinkage is not None,
        "censoring": estimator.censoring is not None,
        "censored values in X": table.censoring is not None,
        "a previous fit with family='t', column_transform or censoring": bool(
            estimator._get_extension_arguments()
        ),
    }
    for feature, is_used in is_used_by_feature.items():
        if is_used:
            raise ValueError(
                f"partial_fit does not support {feature}. Use fit, which also accepts a file or "
                "Dask data that is larger than memory."
            )


def _filter_batch(table: Table, sample_weight: Any, allow_empty: bool) -> FilteredRows:
    """Return the rows of `table` that have a positive weight and an observed value.

    Raises:
        ValueError: A value or a weight is invalid, a variance would overflow or underflow, or
            no row remains and `allow_empty` is False.
    """
    weights = None
    if sample_weight is not None:
        weights = to_weight_array(sample_weight, len(table.values), "sample_weight")
    filtered = filter_rows(table, weights, "sample_weight")
    row_counts = filtered.row_counts
    # Both functions are called only for the errors that they raise.
    if row_counts.kept_count:
        select_working_dtype(Table(filtered.column_bounds, table.names))
    elif not allow_empty:
        row_counts.create_notes(table.names, "sample_weight")
    return filtered


def _infer_weight_type(
    rows: FloatArray, weights: FloatArray | None, previous_type: str | None
) -> str | None:
    """Return the weight type of the stream after a batch of `rows` with `weights`.

    The first batch with a weight other than 1 determines the type, which is `previous_type` in
    later calls. A later fractional weight changes frequency weights to sampling weights.
    """
    if weights is None or previous_type == SAMPLING or (weights == 1).all():
        return previous_type
    summary = summarize_weights(weights)
    if previous_type == FREQUENCY and summary.is_integral:
        return previous_type
    weighting = resolve_weights(summary, None, lambda indices: (rows[indices], weights[indices]))
    return weighting.weight_type


def _choose_weight_unit(weights: FloatArray | None, weight_type: str | None) -> float:
    """Return the divisor of all weights of a stream whose first batch has these `weights`.

    The divisor is the mean of `weights` if `weight_type` is "sampling", and otherwise 1.
    """
    if weight_type == SAMPLING and weights is not None:
        return float((weights / len(weights)).sum())  # Dividing first prevents overflow.
    return 1.0


def _compute_mean_weight(batch: InMemoryDataset, state: PartialFitState | None) -> float:
    """Return the mean weight over the rows of `batch` and the rows that `state` has fitted."""
    total_weight = batch.total_weight
    row_count: float = batch.shape[0]
    if state and state.online_em:
        total_weight += state.online_em.state.total_weight
        row_count += state.online_em.row_count
    return total_weight / row_count
