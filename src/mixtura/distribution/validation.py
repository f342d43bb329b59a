"""Validation of the arguments of `Mixture`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.validation import check_boolean, check_non_negative
from mixtura.data.censoring import resolve_censoring_limits
from mixtura.distribution.calibration import TailCalibration
from mixtura.distribution.parameters import CENSORED_T_MESSAGE, MixtureParameters
from mixtura.distribution.transforms import Transform, parse_transform
from mixtura.io.columns import resolve_column_indices
from mixtura.io.tables import convert_to_numeric
from mixtura.model.factors import join_factors, sum_squares
from mixtura.model.layouts import get_diagonals, get_matrix_layout
from mixtura.model.linalg import MAX_VARIANCE_INFLATION, find_singular_covariance
from mixtura.model.parameters import NO_BOX, NoiseComponent, Parameters

PARAMETER_TOLERANCE = 1e-6  # The relative error of a value in float32, or printed to six digits.
WEIGHT_SUM_ROUNDING = 1e-13  # Weights whose sum is this close to 1 are not renormalized.


def check_finite_array(values: Any, name: str) -> FloatArray:
    """Return a float64 copy of `values`, the argument `name`. Raise if a value is not finite."""
    array = np.array(convert_to_numeric(values, name), np.float64, order="C")
    if np.count_nonzero(np.isfinite(array)) < array.size:
        raise ValueError(f"{name} must be finite, but some values are missing or infinite.")
    return array


def _check_weights(values: Any, noise_weight: float) -> FloatArray:
    """Return the (k,) weights in `values`, scaled to sum to 1 − `noise_weight`."""
    weights = check_finite_array(values, "weights")
    if weights.ndim != 1 or weights.size == 0:
        raise ValueError(f"weights must have the shape (k,) with k ≥ 1, not {weights.shape}.")
    if weights.min() < 0:
        raise ValueError(f"weights must not be negative, but the minimum is {weights.min()}.")
    total = weights.sum()
    error_without_noise = abs(total - 1)
    error_with_noise = abs(total + noise_weight - 1)
    if not total or min(error_without_noise, error_with_noise) > PARAMETER_TOLERANCE * len(weights):
        alternative = f", or to 1 minus noise_weight={noise_weight:g}" if noise_weight else ""
        raise ValueError(
            f"weights must sum to 1{alternative}, not {total:.10g}. Divide them by their sum."
        )
    if error_with_noise < WEIGHT_SUM_ROUNDING:
        return weights
    normalized: FloatArray = weights / total * (1 - noise_weight)
    return normalized


def _check_means(values: Any, k: int) -> FloatArray:
    means = check_finite_array(values, "means")
    if means.ndim not in (1, 2) or len(means) != k or means.size == 0:
        raise ValueError(
            f"means must have one row for each weight, the shape ({k}, d), not {means.shape}."
        )
    return means.reshape(k, -1)


def _symmetrize_matrices(covariances: FloatArray) -> FloatArray:
    """Return (Σ + Σᵀ) / 2 for each Σ in `covariances`.

    Raise ValueError if the relative asymmetry of a matrix exceeds `PARAMETER_TOLERANCE`.
    """
    if (covariances == get_matrix_layout(covariances).transpose_matrices(covariances)).all():
        return covariances
    stds = np.sqrt(np.abs(get_diagonals(covariances)))
    tolerances = PARAMETER_TOLERANCE * stds[:, None] * stds[:, :, None]
    is_asymmetric = (np.abs(covariances - covariances.mT) > tolerances).any((1, 2))
    if is_asymmetric.any():
        raise ValueError(
            f"The covariance of component {is_asymmetric.argmax()} is not symmetric. "
            "Pass a matrix that equals its transpose."
        )
    return np.ascontiguousarray(covariances / 2 + covariances.mT / 2)


def _check_covariances(values: Any, k: int, d: int) -> tuple[FloatArray, FloatArray]:
    """Return the positive definite covariances in `values`, and their precision Cholesky factors.

    Both are in the full or the diagonal layout.
    """
    covariances = check_finite_array(values, "covariances")
    is_univariate = d == 1 and covariances.shape == (k,)
    if covariances.shape not in [(k, d, d), (k, d)] and not is_univariate:
        raise ValueError(
            f"covariances must have the shape {(k, d, d)}, or {(k, d)} for variances, "
            f"not {covariances.shape}."
        )
    covariances = covariances.reshape(k, -1, d)
    covariances = _symmetrize_matrices(covariances)
    precision_cholesky = np.empty(covariances.shape)
    singular_index = find_singular_covariance(covariances, precision_cholesky)
    if singular_index >= 0:
        raise ValueError(
            f"The covariance of component {singular_index} is not positive definite. Every "
            "variance must be positive, and no column may be a linear combination of the others."
        )
    return covariances, precision_cholesky


def check_factors(loadings: Any, specific_variances: Any, k: int, d: int) -> FloatArray:
    """Return the covariances of a factor model, in the factor layout."""
    loadings = check_finite_array(loadings, "loadings")
    if loadings.ndim != 3 or loadings.shape[:2] != (k, d) or loadings.size == 0:
        raise ValueError(
            f"loadings must have the shape ({k}, {d}, q) with q ≥ 1, not {loadings.shape}."
        )
    specific_variances = check_finite_array(specific_variances, "specific_variances")
    if specific_variances.shape != (k, d):
        raise ValueError(
            f"specific_variances must have the shape {(k, d)}, not {specific_variances.shape}."
        )
    with np.errstate(over="ignore"):
        variances = sum_squares(loadings) + specific_variances
    is_valid = specific_variances > np.maximum(variances / MAX_VARIANCE_INFLATION, 0)
    if not is_valid.all():
        j, column = np.argwhere(~is_valid)[0]
        raise ValueError(
            f"The specific variance of component {j} in column {column} is "
            f"{specific_variances[j, column]:g}. specific_variances must be positive, and above "
            f"{1 / MAX_VARIANCE_INFLATION:g} times the variance that the loadings add."
        )
    return join_factors(specific_variances, loadings.mT)


def _check_components(
    weights: Any,
    means: Any,
    covariances: Any,
    noise_weight: float,
    loadings: Any = None,
    specific_variances: Any = None,
) -> tuple[Parameters, FloatArray | None]:
    """Return validated float64 copies of the arguments, and any precision Cholesky factors."""
    weights = _check_weights(weights, noise_weight)
    means = _check_means(means, len(weights))
    k, d = means.shape
    if covariances is None:
        if loadings is None or specific_variances is None:
            raise TypeError(
                f"Pass either covariances, or both loadings with the shape ({k}, {d}, q) and "
                f"specific_variances with the shape {(k, d)}."
            )
        return Parameters(weights, means, check_factors(loadings, specific_variances, k, d)), None
    if loadings is not None or specific_variances is not None:
        raise TypeError(
            "covariances cannot be combined with loadings or specific_variances, which define "
            "the covariances of a factor model. Pass only one of the two forms."
        )
    covariances, precision_cholesky = _check_covariances(covariances, k, d)
    return Parameters(weights, means, covariances), precision_cholesky


def check_parameters(
    weights: Any, means: Any, covariances: Any, noise_weight: float = 0.0
) -> Parameters:
    """Return validated float64 copies of `weights`, `means` and `covariances`."""
    parameters, _ = _check_components(weights, means, covariances, noise_weight)
    return parameters


def _check_noise_weight(value: Any) -> float:
    noise_weight = check_non_negative("noise_weight", value)
    if noise_weight >= 1:
        raise ValueError(f"noise_weight must be below 1, not {noise_weight}.")
    return noise_weight


def _check_noise_box(values: Any, noise_weight: float, d: int) -> FloatArray:
    """Return a (2, d) copy of the bounds in `values`, or `NO_BOX` if `values` is None."""
    if values is None:
        if noise_weight:
            raise ValueError(
                f"noise_weight={noise_weight:g} needs a noise_box. Pass its lower and upper bounds."
            )
        return NO_BOX
    box = check_finite_array(values, "noise_box")
    is_univariate = d == 1 and box.shape == (2,)
    if box.shape != (2, d) and not is_univariate:
        raise ValueError(
            f"noise_box must have the shape {(2, d)}, with the lower bounds and then the upper "
            f"bounds, not {box.shape}."
        )
    box = box.reshape(2, d)
    lower, upper = box
    has_finite_width = upper / 2 - lower / 2 < np.finfo(np.float64).max / 2
    is_valid = (lower < upper) & has_finite_width
    if not is_valid.all():
        column = is_valid.argmin()
        raise ValueError(
            f"noise_box extends from {lower[column]:g} to {upper[column]:g} in column {column}. "
            "Pass the lower bounds first, with a finite, positive width in every column."
        )
    return box


def _check_names(values: Iterable[object] | None, d: int) -> tuple[str, ...] | None:
    if values is None:
        return None
    names = (values,) if isinstance(values, str) else tuple(map(str, values))
    if len(names) != d or len(set(names)) != d:
        raise ValueError(f"names must be {d} different names, one per column, not {list(names)}.")
    return names


def _check_placeholders(values: Any, gaussians: Parameters) -> FloatArray | None:
    """Return a (d,) copy of the variance floors `values`, or None if they are None or all zero."""
    if values is None:
        return None
    placeholders = check_finite_array(values, "placeholders")
    min_variances = get_diagonals(gaussians.covariances).min(0)
    if (
        placeholders.shape != min_variances.shape
        or (placeholders < 0).any()
        or (placeholders > 2 * min_variances).any()
    ):
        raise ValueError(
            f"placeholders must be {len(min_variances)} numbers, each between 0 and the smallest "
            "variance of its column."
        )
    return placeholders if placeholders.any() else None


def _check_degrees_of_freedom(values: Any, k: int) -> FloatArray:
    """Return the (k,) degrees of freedom in `values`, which may be one number for all."""
    degrees_of_freedom = check_finite_array(values, "degrees_of_freedom")
    if degrees_of_freedom.shape not in [(), (k,)]:
        raise ValueError(
            f"degrees_of_freedom must be one number or have the shape ({k},), "
            f"not {degrees_of_freedom.shape}."
        )
    if degrees_of_freedom.min() <= 0:
        raise ValueError(
            f"degrees_of_freedom must be above 0, but the minimum is {degrees_of_freedom.min():g}."
        )
    return np.full(k, degrees_of_freedom)


def _check_transforms(
    values: Any, names: tuple[str, ...] | None, d: int
) -> tuple[Transform | None, ...] | None:
    """Return a transform or None for each column, or None if `values` specifies no transform."""
    if values is None:
        return None
    if isinstance(values, str):
        values = [values] * d
    elif isinstance(values, Mapping):
        indices = resolve_column_indices(list(values), names, d, "transforms") if values else []
        values_by_index = dict(zip(indices, values.values(), strict=True))
        values = [values_by_index.get(index) for index in range(d)]
    elif not isinstance(values, Iterable):
        raise TypeError(
            f"transforms must be a name, a list or a dict {{column: name}}, not {values!r}."
        )
    transforms = tuple(None if value is None else parse_transform(value) for value in values)
    if len(transforms) != d:
        raise ValueError(
            f"transforms must have {d} entries, one per column, not {len(transforms)}. "
            "Use None for a column without a transform."
        )
    for index, transform in enumerate(transforms):
        if transform is not None and transform.needs_fitting:
            raise ValueError(
                f"The transform {transform!r} of column {format_column(names, index)} has no "
                f"exponent. Add one, as in '{transform.kind}:0.5'."
            )
    return transforms if any(transforms) else None


def _check_censoring(values: Any, names: tuple[str, ...] | None, d: int) -> FloatArray | None:
    """Return the (2, d) detector limits in `values`, or None if none is finite."""
    if values is None:
        return None
    if isinstance(values, Mapping):
        values = resolve_censoring_limits(values, names, d)
    limits = np.array(convert_to_numeric(values, "censoring"), np.float64, order="C")
    is_univariate = d == 1 and limits.shape == (2,)
    if limits.shape != (2, d) and not is_univariate:
        raise ValueError(
            f"censoring must have the shape {(2, d)}, with the lower limits and then the upper "
            f"limits, not {limits.shape}."
        )
    limits = limits.reshape(2, d)
    is_valid = limits[0] < limits[1]
    if not is_valid.all():
        column = int(is_valid.argmin())
        raise ValueError(
            f"censoring has the limits {limits[0, column]:g} and {limits[1, column]:g} in column "
            f"{format_column(names, column)}. The lower limit must be below the upper limit; "
            "use -inf or inf for no limit."
        )
    return limits if np.isfinite(limits).any() else None


def _check_deconvolved(values: Any, d: int) -> NDArray[np.bool_] | None:
    """Return a copy of the (d,) mask `values`, or None if no entry is true."""
    if values is None:
        return None
    mask = convert_to_numeric(values, "deconvolved")
    if mask.shape != (d,) or not np.isin(mask, (0, 1)).all():
        raise ValueError(f"deconvolved must have True or False for each of the {d} columns.")
    return mask.astype(np.bool_) if mask.any() else None


def check_mixture_arguments(
    weights: Any,
    means: Any,
    covariances: Any = None,
    *,
    loadings: Any = None,
    specific_variances: Any = None,
    names: Iterable[object] | None = None,
    noise_weight: float = 0.0,
    noise_box: Any = None,
    noise_tail: bool = False,
    placeholders: Any = None,
    degrees_of_freedom: Any = None,
    transforms: Any = None,
    censoring: Any = None,
    deconvolved: Any = None,
    tail_calibration: Any = None,
) -> MixtureParameters:
    """Return `MixtureParameters` with validated copies of the arguments, as in `Mixture`."""
    noise_weight = _check_noise_weight(noise_weight)
    gaussians, precision_cholesky = _check_components(
        weights, means, covariances, noise_weight, loadings, specific_variances
    )
    k, d = gaussians.means.shape
    column_names = _check_names(names, d)
    limits = _check_censoring(censoring, column_names, d)
    if degrees_of_freedom is not None:
        if limits is not None:
            raise ValueError(CENSORED_T_MESSAGE)
        gaussians = gaussians._replace(
            degrees_of_freedom=_check_degrees_of_freedom(degrees_of_freedom, k)
        )
    noise = NoiseComponent(
        weight=noise_weight,
        box=_check_noise_box(noise_box, noise_weight, d),
        has_tail=check_boolean("noise_tail", noise_tail),
    )
    if tail_calibration is not None:
        tail_calibration = TailCalibration.from_argument(tail_calibration, k, d)
    mixture = MixtureParameters(
        gaussians=gaussians,
        noise=noise,
        names=column_names,
        placeholders=_check_placeholders(placeholders, gaussians),
        transforms=_check_transforms(transforms, column_names, d),
        censoring=limits,
        deconvolved=_check_deconvolved(deconvolved, d),
        tail_calibration=tail_calibration,
    )
    if precision_cholesky is not None:
        mixture.cache_factorization(precision_cholesky)
    return mixture


def check_conditioning_values(
    column_values: Any, mixture: MixtureParameters
) -> tuple[list[int], FloatArray]:
    """Return the sorted column indices of the mapping `column_values`, and their values."""
    if not hasattr(column_values, "items"):
        raise TypeError(
            f"condition takes a dict {{column: value}}, not {type(column_values).__name__}."
        )
    items = list(column_values.items())
    columns = [column for column, _ in items]
    indices = mixture.resolve_columns(columns, "condition") if columns else []
    values_by_index = {}
    for index, (_, value) in zip(indices, items, strict=True):
        description = f"The value for column {format_column(mixture.names, index)}"
        number = convert_to_numeric(value, description)
        if number.size != 1:
            raise ValueError(f"{description} must be a scalar. For multiple rows, use regress.")
        if not np.isfinite(number):
            raise ValueError(
                f"{description} is missing or infinite. Pass a finite number, or omit the column."
            )
        transform = mixture.get_transform(index)
        if transform is not None and transform.is_outside_domain(number):
            raise ValueError(
                f"{description} is {number.item():g}, {mixture.describe_domain_violation(index)}. "
                "Pass a value inside the domain, or omit the column."
            )
        values_by_index[index] = number.item()
    if len(indices) == mixture.column_count:
        raise ValueError("condition received every column. Omit at least one, or use pdf.")
    indices = sorted(indices)
    return indices, np.array([values_by_index[index] for index in indices], np.float64)
