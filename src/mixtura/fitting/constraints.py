"""Validation of labels and fixed parameters, and their conversion to `ModelConstraints`."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.formatting import format_column
from mixtura._utils.validation import check_choice
from mixtura.data.dataset import Dataset
from mixtura.data.labels import MAX_DISTINCT_LABELS, UNKNOWN_LABEL, factorize_labels
from mixtura.data.ranges import FLOAT64_RANGE
from mixtura.data.validated_data import ValidatedData
from mixtura.distribution.validation import PARAMETER_TOLERANCE, check_parameters
from mixtura.em.constraints import NO_CONSTRAINTS, FixedParameters, ModelConstraints
from mixtura.em.problem import Problem
from mixtura.em.regularization import VARIANCE_FLOOR_RATIO
from mixtura.fitting.column_reduction import ColumnReduction, compute_constant_column_bounds
from mixtura.fitting.config import FitConfig
from mixtura.io.tables import Table, convert_to_numeric, convert_to_table
from mixtura.model.layouts import DIAGONAL, get_diagonals, get_matrix_layout, to_full_matrices
from mixtura.model.parameters import Parameters
from mixtura.search.initialization import initialize_from_parameters

FIXED_KEYS = ("weights", "means", "covariances")
STRUCTURE_TOLERANCE = 1e-5  # The relative tolerance for a fixed covariance to match its structure.
WEIGHT_SUM_TOLERANCE = 1e-9  # Fixed weights whose sum is this close to 1 count as summing to 1.
WEIGHT_ROUNDING_ERROR = 1e-13  # Fixed weights whose sum is this close to 1 are not renormalized.
CENSORED_NOISE_MARGIN = 0.1  # The part of the noise box beyond a limit, relative to the rest.


# Validation of the arguments


def add_constraints(config: FitConfig, data: ValidatedData, fixed: Any, k: int | None) -> FitConfig:
    """Return `config` with the labels of `data` and with `fixed`, validated for `k` components.

    If `k` is None, the constraints are not validated against a number of components.
    """
    label_components = None
    if data.label_values is not None:
        components = _map_labels_to_components(data.label_values, k)
        if components.max() != UNKNOWN_LABEL:
            label_components = components
    fixed_parameters = check_fixed_parameters(fixed, data.schema, k)
    if label_components is None and fixed_parameters is None:
        return config
    return replace(config, label_components=label_components, fixed=fixed_parameters)


def _map_labels_to_components(labels: NDArray[Any], k: int | None) -> IntArray:
    """Return the component index of each of `labels`, for `k` components.

    A numeric label is its own index. Any other label is mapped to its rank in sorted order.
    """
    max_components = k or MAX_DISTINCT_LABELS
    is_integer = labels.dtype.kind in "iu"
    if is_integer and labels.min() >= UNKNOWN_LABEL and labels.max() < max_components:
        return np.require(labels, np.intp, ["C", "A", "W"])
    distinct_labels, ranks = factorize_labels(labels, "labels", UNKNOWN_LABEL)
    if distinct_labels.dtype.kind not in "biuf":
        if len(distinct_labels) > max_components:
            raise ValueError(
                f"labels has {len(distinct_labels)} different labels, but k is {k}. Increase k."
            )
        return ranks
    values = distinct_labels.astype(np.float64)
    is_invalid = (values < 0) | (values >= max_components) | (values != np.floor(values))
    if is_invalid.any():
        valid_range = f"from 0 to {k - 1}" if k else "from 0"
        raise ValueError(
            f"labels has {distinct_labels[is_invalid.argmax()]}, but a numeric label must be a "
            f"component index, {valid_range}, or -1 for unknown. Renumber the labels, convert them "
            "to strings, or increase k."
        )
    return np.append(values.astype(np.intp), UNKNOWN_LABEL)[ranks]


def check_fixed_parameters(fixed: Any, table: Table, k: int | None) -> FixedParameters | None:
    """Return the `fixed` argument validated for the columns of `table`; None if nothing is fixed.

    If `k` is None, the number of components is the length of the longest array.
    """
    if fixed is None:
        return None
    if not isinstance(fixed, Mapping):
        raise TypeError(f"fixed must be a dict with some of the keys {FIXED_KEYS}, not {fixed!r}.")
    keys = [check_choice("key of fixed", key, FIXED_KEYS) for key in fixed]
    arrays = {
        key: _convert_fixed_values(fixed[key], key, table) for key in keys if fixed[key] is not None
    }
    if k is None:
        if any(array.size == 0 or array.ndim == 0 for array in arrays.values()):
            raise ValueError(
                "In select, each value of fixed must be a list with one entry for each of the "
                "first components."
            )
        k = max(map(len, arrays.values()), default=1)
    d = table.values.shape[1]
    weights = _reshape_weights(arrays.get("weights", np.full(k, np.nan)), k)
    means = _reshape_means(arrays.get("means", np.full((k, d), np.nan)), k, d)
    covariances = _reshape_covariances(arrays.get("covariances", np.full(k, np.nan)), k, d)
    parameters = FixedParameters(
        weights=_check_weights(weights), means=means, covariances=_check_covariances(covariances)
    )
    return parameters if parameters.has_any_parameter.any() else None


def _convert_fixed_values(values: Any, key: str, table: Table) -> FloatArray:
    """Return `values`, the entry `key` of `fixed`, as a float64 array for the columns of `table`.

    In a list, a scalar NaN or None denotes a free component.
    """
    name = f"fixed[{key!r}]"
    if key == "means" and hasattr(values, "columns"):
        values = convert_to_table(values, table.names).values
    if isinstance(values, list | tuple) and values:
        entries = [convert_to_numeric(entry, name) for entry in values]
        entry_shape = max((entry.shape for entry in entries), key=len)
        values = [
            np.full(entry_shape, np.nan) if entry.ndim == 0 and np.isnan(entry) else entry
            for entry in entries
        ]
    array = np.array(convert_to_numeric(values, name), np.float64)
    max_magnitude = FLOAT64_RANGE[1] ** 2 if key == "covariances" else FLOAT64_RANGE[1]
    if (np.abs(array) > max_magnitude).any():
        raise ValueError(
            f"{name} has an infinite value, or one above {max_magnitude:.0e} in magnitude. "
            "Use NaN for a free component."
        )
    return array


def _check_shape(array: FloatArray, key: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if array.shape not in shapes:
        k = shapes[0][0]
        raise ValueError(
            f"fixed[{key!r}] must have an entry for each of the {k} components, with shape "
            f"{' or '.join(map(str, shapes))}, not {array.shape}. Use NaN for a free component."
        )


def _check_no_partial_nan(is_nan: NDArray[np.bool_], key: str) -> None:
    """Raise ValueError if `fixed[key]` is only partly NaN for a component (a row of `is_nan`)."""
    is_partial = is_nan.any(1) & ~is_nan.all(1)
    if is_partial.any():
        raise ValueError(
            f"fixed[{key!r}] has NaN in only some entries of component {is_partial.argmax()}. "
            "Specify all of its entries, or none."
        )


def _reshape_weights(weights: FloatArray, k: int) -> FloatArray:
    _check_shape(weights, "weights", [(k,)])
    return weights


def _reshape_means(means: FloatArray, k: int, d: int) -> FloatArray:
    _check_shape(means, "means", [(k, d), (k,)] if d == 1 else [(k, d)])
    means = means.reshape(k, d)
    _check_no_partial_nan(np.isnan(means), "means")
    return means


def _reshape_covariances(covariances: FloatArray, k: int, d: int) -> FloatArray:
    """Return a copy of `covariances` in the full layout if it is 3-D, else in the diagonal one."""
    if covariances.ndim > 0:
        _check_shape(covariances, "covariances", [(k, d, d), (k, d), (k,)])
    if covariances.ndim < 2:
        covariances = np.broadcast_to(covariances.reshape(-1, 1), (k, d))
    is_nan = np.isnan(covariances).reshape(k, -1)
    if covariances.ndim == 3:  # A NaN diagonal marks a free component, whatever the other entries.
        is_nan = is_nan | np.isnan(get_diagonals(covariances)).all(1, keepdims=True)
    _check_no_partial_nan(is_nan, "covariances")
    return np.array(covariances.reshape(k, -1, d))


def _check_weights(weights: FloatArray) -> FloatArray:
    """Return the fixed `weights`, renormalized if all are fixed and their sum is nearly 1."""
    tolerance = PARAMETER_TOLERANCE * len(weights)
    if (weights <= 0).any() or np.nansum(weights) > 1 + tolerance:
        raise ValueError(
            f"fixed['weights'] must be above zero and sum to at most 1, not {weights.tolist()}."
        )
    if not np.isnan(weights).any() and WEIGHT_ROUNDING_ERROR < abs(weights.sum() - 1) < tolerance:
        weights /= weights.sum()
    return weights


def _check_covariances(covariances: FloatArray) -> FloatArray:
    """Return the fixed `covariances` after validation, with NaN for the free components."""
    k, _, d = covariances.shape
    layout = get_matrix_layout(covariances)
    is_free = np.isnan(covariances[:, 0, 0])
    covariances[is_free] = layout.from_diagonals(np.ones(d))
    parameters = check_parameters(
        np.full(k, 1 / k), np.zeros((k, d)), layout.to_public_shape(covariances)
    )
    parameters.covariances[is_free] = np.nan
    return parameters.covariances


# Validation against a model


def find_constraint_conflict(problem: Problem, k: int) -> str | None:
    """Return the reason that the constraints of `problem` are infeasible for `k`, or None.

    `select` reports the reason in its `status` column, so the wording is public.
    """
    constraints = problem.constraints
    if k < constraints.min_components:
        return f"the labels or fixed values need {constraints.min_components} components"
    fixed = constraints.fixed
    if not fixed:
        return None
    weight_sum = np.nansum(fixed.weights)
    has_free_gaussian_weight = k > fixed.has_weight.sum()
    if has_free_gaussian_weight or problem.spec.has_noise:
        if weight_sum > 1 - WEIGHT_SUM_TOLERANCE:
            free_components = "other components" if has_free_gaussian_weight else "noise"
            return f"the fixed weights leave nothing for the {free_components}"
    elif weight_sum < 1 - WEIGHT_SUM_TOLERANCE:
        return f"the fixed weights sum to {weight_sum:.6g}, not 1"
    if fixed.has_covariance.any() and not _is_in_structure(problem, fixed):
        reason = "the fixed covariances are not of that structure"
        # With k = d, one d by d matrix has the shape of k rows of variances.
        if k > 1 and fixed.covariances.shape == DIAGONAL.get_shape(k, k):
            reason += ", read as a row of variances each"
        return reason
    return None


def _is_in_structure(problem: Problem, fixed: FixedParameters) -> bool:
    """Return whether the `fixed` covariances equal their projection onto `problem.structure`."""
    covariances = fixed.covariances[fixed.has_covariance]
    k, _, d = covariances.shape
    parameters = Parameters(
        weights=np.full(k, 1 / k),
        means=np.zeros((k, d)),
        covariances=problem.structure.get_layout(d).convert_matrices(covariances),
    )
    unconstrained_problem = problem.without_constraints().to_float64().with_exact_m_step()
    projected = initialize_from_parameters(unconstrained_problem, parameters).model.covariances
    if projected.shape != covariances.shape:
        projected = to_full_matrices(projected)
        covariances = to_full_matrices(covariances)
    stds = np.sqrt(get_diagonals(covariances))
    scales = get_matrix_layout(covariances).compute_outer_products(stds)
    return bool((np.abs(projected - covariances) <= STRUCTURE_TOLERANCE * scales).all())


def check_no_collinear_columns(
    column_reduction: ColumnReduction, column_names: Sequence[str] | None
) -> None:
    """Raise ValueError if `column_reduction` drops a collinear column, in a fit with noise.

    All Gaussians then lie in a hyperplane, so the uniform noise density is negligible relative to
    theirs. `column_names` identifies the column in the message.
    """
    is_collinear = column_reduction.slopes.any(1)
    if is_collinear.any():
        index = int(column_reduction.dropped_columns[is_collinear.argmax()])
        raise ValueError(
            f"Column {format_column(column_names, index)} is collinear with other columns, so even "
            "the outliers lie in a hyperplane, where a uniform noise component cannot absorb them. "
            "Exclude that column."
        )


# Conversion for a `Problem`


def build_problem_constraints(
    dataset: Dataset, config: FitConfig, noise_box: FloatArray
) -> ModelConstraints:
    """Return the constraints of `config` for the columns of `dataset`.

    `noise_box` has the format of `PackedMixture.noise_box`, and covers all input columns.
    """
    has_labels = config.label_components is not None
    if not (config.noise or config.fixed or has_labels):
        return NO_CONSTRAINTS
    fixed = config.fixed
    columns = dataset.column_indices
    if fixed and columns is not None:  # A fit that drops columns can have only fixed weights.
        fixed = FixedParameters(
            weights=fixed.weights,
            means=fixed.means[:, columns],
            covariances=DIAGONAL.convert_matrices(fixed.covariances)[..., columns],
        )
    if config.noise:
        if columns is not None:
            noise_box = noise_box[:, columns]
        noise_box = _pad_constant_columns(noise_box, config.ridge or VARIANCE_FLOOR_RATIO)
        if dataset.has_censoring:
            noise_box = _pad_censored_sides(noise_box, dataset)
    return ModelConstraints(
        noise_box=noise_box,
        component_classes=config.component_classes,
        labeled_dataset=dataset if has_labels else None,
        fixed=fixed,
        min_components=config.min_k,
        is_fully_labeled=config.is_fully_labeled,
    )


def _find_censored_sides(block: DataBlock, _: slice) -> NDArray[np.bool_]:
    assert block.censoring is not None
    return np.array([(block.censoring < 0).any(0), (block.censoring > 0).any(0)])


def _pad_censored_sides(noise_box: FloatArray, dataset: Dataset) -> FloatArray:
    """Return `noise_box` extended on each side on which a column of `dataset` is censored.

    The recorded values end at the limit. Without the extension, no censored row could be noise.
    """
    is_censored = dataset.map_reduce(_find_censored_sides, operator.or_, 10 * dataset.shape[1])
    margins = CENSORED_NOISE_MARGIN * (noise_box[1] - noise_box[0]) * is_censored * [[-1], [1]]
    padded_box: FloatArray = noise_box + np.tile(margins, (len(noise_box) // 2, 1))
    return padded_box


def _pad_constant_columns(noise_box: FloatArray, variance: float) -> FloatArray:
    """Return `noise_box` widened in constant columns, where the components have `variance`."""
    is_constant = noise_box[0] == noise_box[1]
    bounds = compute_constant_column_bounds(noise_box[0, is_constant], np.array(variance))
    box_count = len(noise_box) // 2  # 2 if there is an outer box.
    padded_box = noise_box.copy()
    padded_box[:, is_constant] = np.tile(bounds, (box_count, 1))
    return padded_box
