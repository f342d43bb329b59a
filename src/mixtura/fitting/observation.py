"""The observation model: the detector limits and transforms between recorded and fitted values.

EM sees censored, transformed rows. The likelihood of the recorded rows adds the log-Jacobian of the
transforms, which does not depend on the mixture.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import InputError, Option
from mixtura._utils.threads import ThreadPool
from mixtura.data.censoring import censor_data, resolve_censoring_limits
from mixtura.data.dataset import MAP_FLOPS_PER_VALUE, Dataset
from mixtura.data.validated_data import ValidatedData
from mixtura.data.value_mapping import map_data
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.transforms import (
    ColumnTransforms,
    Transform,
    compute_log_jacobians,
    iterate_transforms,
    parse_transform,
    transform_rows,
)
from mixtura.em.e_step import estimate_e_step_flops
from mixtura.io.columns import resolve_column_indices
from mixtura.io.tables import Table
from mixtura.model.layouts import get_matrix_layout

AUTOMATIC = "auto"


@dataclass(frozen=True, eq=False)
class ObservationModel:
    """The validated `transform` and `censoring` of a fit.

    Attributes:
        transforms: A transform or None for each column; None if no column has one. A power may
            still lack its exponent.
        automatic_columns: The indices of the columns whose transform is still to be chosen.
        parameter_count: The number of transform parameters that were estimated from the data.
        limits: (2, d) The lower and upper detector limits in original units, or None.
        has_automatic_limits: Whether `limits` are still to be found.
    """

    transforms: tuple[Transform | None, ...] | None = None
    automatic_columns: tuple[int, ...] = ()
    parameter_count: int = 0
    limits: FloatArray | None = None
    has_automatic_limits: bool = False

    @property
    def unresolved_columns(self) -> list[int]:
        """The indices of the columns whose transform, or its exponent, depends on the data."""
        pairs = iterate_transforms(self.transforms)
        return sorted([*self.automatic_columns, *(a for a, item in pairs if item.needs_fitting)])


DIRECT_OBSERVATION = ObservationModel()


def check_observation_model(schema: Table, transform: Any, censoring: Any) -> ObservationModel:
    """Return the arguments `transform` and `censoring`, validated for the columns of `schema`."""
    if transform is None and censoring is None:
        return DIRECT_OBSERVATION
    d = schema.values.shape[1]
    if isinstance(transform, Mapping):
        indices = (
            resolve_column_indices(list(transform), schema.names, d, "transform")
            if transform
            else []
        )
        names = dict(zip(indices, transform.values(), strict=True))
    elif isinstance(transform, list | tuple) and len(transform) == d:
        names = dict(enumerate(transform))
    elif transform is None or isinstance(transform, str):
        names = dict.fromkeys(range(d), transform)
    else:
        raise TypeError(
            f"transform must be 'auto', a name such as 'log', a dict {{column: name}} or a list of "
            f"{d} names, not {transform!r}."
        )
    transforms = tuple(
        None if names.get(a) in (None, AUTOMATIC) else parse_transform(names[a]) for a in range(d)
    )
    has_automatic_limits = isinstance(censoring, str) and censoring == AUTOMATIC
    limits = None
    if censoring is not None and not has_automatic_limits:
        limits = resolve_censoring_limits(censoring, schema.names, d)
    return ObservationModel(
        transforms=transforms if any(transforms) else None,
        automatic_columns=tuple(a for a in range(d) if names.get(a) == AUTOMATIC),
        limits=limits if limits is not None and np.isfinite(limits).any() else None,
        has_automatic_limits=has_automatic_limits,
    )


def _find_block_error_columns(block: DataBlock, _: slice) -> Any:
    assert block.error_covariances is not None
    return get_matrix_layout(block.error_covariances).get_diagonals(block.error_covariances).any(0)


def find_error_columns(dataset: Dataset) -> list[int]:
    """Return the indices of the columns of `dataset` with any nonzero measurement error."""
    if not dataset.has_errors:
        return []
    has_error = dataset.map_reduce(_find_block_error_columns, operator.or_, dataset.shape[1])
    return [int(index) for index in np.flatnonzero(has_error)]


def check_transformable(data: ValidatedData, transforms: ColumnTransforms) -> None:
    """Raise `InputError` unless `transforms` apply to all values of `data`, which have no error."""
    error_columns = find_error_columns(data.dataset)
    for a, transform in iterate_transforms(transforms):
        column = format_column(data.column_names, a)
        if a in error_columns:
            raise InputError(
                f"Column {column} has both ",
                Option("measurement_errors"),
                " and a ",
                Option("transform"),
                ", after which its errors would not be Gaussian. Transform the values and their "
                "errors before the fit, or omit one of the options.",
            )
        bounds = data.schema.values[:, a]
        is_outside = transform.is_outside_domain(bounds)
        if is_outside.any():
            lower, upper = transform.domain
            domain = f"above {lower:g}" + (f" and below {upper:g}" if upper < np.inf else "")
            raise InputError(
                f"Column {column} has the value {bounds[is_outside.argmax()]:g}, but the transform "
                f"{transform!r} requires values {domain}. Use ",
                Option("transform", "arcsinh"),
                ", which accepts any value, or set ",
                Option("censoring"),
                " to a detection limit within that range.",
            )


def _transform_block(transforms: ColumnTransforms, block: DataBlock) -> DataBlock:
    return block._replace(rows=transform_rows(block.rows, transforms))


def _sum_weighted(values: FloatArray, block: DataBlock) -> float:
    return float(values.sum() if block.weights is None else (values * block.weights).sum())


def _sum_log_jacobians(transforms: ColumnTransforms, block: DataBlock, _: slice) -> float:
    return _sum_weighted(compute_log_jacobians(block.rows, transforms, block.censoring), block)


def apply_observation_model(
    data: ValidatedData, model: ObservationModel, pool: ThreadPool
) -> tuple[ValidatedData, float]:
    """Return `data` censored and transformed by the resolved `model`, and its log-Jacobian."""
    if model.limits is not None:
        data = censor_data(data, model.limits)
    transforms = model.transforms
    if transforms is None:
        return data, 0.0
    check_transformable(data, transforms)
    bounds = transform_rows(data.schema.values, transforms)
    log_jacobian = data.create_dataset(pool, dtype=FLOAT64).map_reduce(
        partial(_sum_log_jacobians, transforms), operator.add, MAP_FLOPS_PER_VALUE * data.shape[1]
    )
    if not (np.isfinite(bounds).all() and np.isfinite(log_jacobian)):
        raise InputError(
            Option("transform"),
            " overflows, or has a derivative of zero or infinity, at a value of the data. For a "
            "column with zeros, use 'power' without an exponent, or 'arcsinh'.",
        )
    return map_data(data, partial(_transform_block, transforms), bounds, pool), log_jacobian


def _sum_log_densities(mixture: Mixture, block: DataBlock, _: slice) -> float:
    table = Table(block.rows, None, block.censoring)
    errors = get_public_errors(block)
    return _sum_weighted(mixture.logpdf(table, measurement_errors=errors, threads=1), block)


def get_public_errors(block: DataBlock) -> FloatArray | None:
    """Return the errors of `block` as a value of the argument `measurement_errors`."""
    errors = block.error_covariances
    if errors is None or not get_matrix_layout(errors).is_diagonal:
        return errors
    return np.sqrt(get_matrix_layout(errors).get_diagonals(errors))


def compute_log_likelihood(mixture: Mixture, dataset: Dataset) -> float:
    """Return the weighted sum of `mixture.logpdf` over `dataset`, which is in original units."""
    k, d = mixture.means.shape
    dataset = dataset.without_labels.with_dtype(FLOAT64)
    row_flops = estimate_e_step_flops(dataset, (k, d, d))
    return float(dataset.map_reduce(partial(_sum_log_densities, mixture), operator.add, row_flops))
