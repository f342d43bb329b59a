"""Column transforms y = g(x), under which a mixture models skewed or bounded columns.

Each transform is an increasing bijection from its domain onto the real line, so the density
p(x) = q(g(x)) g'(x) integrates to 1 for every density q.

| Text form | Name | g(x) | Domain |
| --- | --- | --- | --- |
| log | log | ln x | x > 0 |
| logit | logit | ln(x / (1 − x)) | 0 < x < 1 |
| arcsinh:c | arcsinh | asinh(x / c), with c > 0 | all x |
| power:λ | power | (sign(x) abs(x)^λ − 1) / λ, with λ ≥ 0 | all x; x > 0 for λ = 0, the log |
| yeo-johnson:λ | power | ((1 + x)^λ − 1) / λ for x ≥ 0, with 0 ≤ λ ≤ 2 | all x |

For x < 0, the Yeo-Johnson transform is −g(−x) with the exponent 2 − λ.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray

MAX_FLOAT = float(np.finfo(np.float64).max)
# Within these magnitudes, ln(u + √(u² + 1)) has a relative error below 1e-13, and takes half the
# time of `np.arcsinh`.
FAST_ARCSINH_RANGE = (1e-2, 1e150)
COLUMNS_PER_LOGARITHM = 16  # A product of this many derivatives rarely leaves the float64 range.


def _compute_box_cox(log_values: FloatArray, exponent: Any) -> FloatArray:
    """Return (v^λ − 1) / λ for ln v = `log_values` and λ = `exponent`, or ln v where λ = 0."""
    powers = np.expm1(exponent * log_values) / exponent
    return powers if np.all(exponent) else np.where(exponent == 0, log_values, powers)


def _invert_box_cox(y: FloatArray, exponent: Any) -> FloatArray:
    """Return ln v, for `y` = (v^λ − 1) / λ and λ = `exponent`."""
    log_values = np.log1p(exponent * y) / exponent
    return log_values if np.all(exponent) else np.where(exponent == 0, y, log_values)


def _apply_signed_power(x: FloatArray, exponent: float) -> FloatArray:
    y = _compute_box_cox(np.log(np.abs(x)), exponent)
    is_negative = x < 0
    return np.where(is_negative, -2 / exponent - y, y) if is_negative.any() else y


def _invert_signed_power(y: FloatArray, exponent: float) -> FloatArray:
    is_negative = exponent * y < -1
    magnitudes = np.exp(_invert_box_cox(np.where(is_negative, -2 / exponent - y, y), exponent))
    return np.where(is_negative, -magnitudes, magnitudes)


def _compute_power_log_derivative(x: FloatArray, exponent: float) -> FloatArray:
    if exponent == 1:
        return x * 0
    # The derivative at 0 is 0 or infinite. A density of 0 at that point changes no probability.
    return np.where(x == 0, -np.inf, (exponent - 1) * np.log(np.abs(x)))


def _get_yeo_johnson_exponents(values: FloatArray, exponent: float) -> FloatArray:
    return np.where(values < 0, 2 - exponent, exponent)


def _apply_yeo_johnson(x: FloatArray, exponent: float) -> FloatArray:
    exponents = _get_yeo_johnson_exponents(x, exponent)
    return np.copysign(_compute_box_cox(np.log1p(np.abs(x)), exponents), x)


def _invert_yeo_johnson(y: FloatArray, exponent: float) -> FloatArray:
    exponents = _get_yeo_johnson_exponents(y, exponent)
    return np.copysign(np.expm1(_invert_box_cox(np.abs(y), exponents)), y)


def _apply_arcsinh(x: FloatArray, cofactor: float) -> FloatArray:
    magnitudes = np.abs(x, out=np.empty(x.shape))
    magnitudes /= cofactor
    y = np.square(magnitudes, out=np.empty(x.shape))
    y += 1
    np.sqrt(y, out=y)
    y += magnitudes
    np.log(y, out=y)
    is_extreme = (magnitudes < FAST_ARCSINH_RANGE[0]) | (magnitudes > FAST_ARCSINH_RANGE[1])
    np.arcsinh(magnitudes, out=y, where=is_extreme)
    return np.copysign(y, x, out=y)


def _compute_arcsinh_log_derivative(x: FloatArray, cofactor: float) -> FloatArray:
    log_derivatives: FloatArray = -0.5 * np.log(x * x + cofactor * cofactor)
    if np.isinf(log_derivatives).any():  # `hypot` cannot overflow, but is several times slower.
        log_derivatives = -np.log(np.hypot(x, cofactor))
    return log_derivatives


def _compute_power_inverse_log_derivative(y: FloatArray, exponent: float) -> FloatArray:
    log_magnitudes = _invert_box_cox(np.maximum(y, -2 / exponent - y), exponent)
    return y * 0 if exponent == 1 else (1 - exponent) * log_magnitudes


def _compute_yeo_johnson_inverse_log_derivative(y: FloatArray, exponent: float) -> FloatArray:
    exponents = _get_yeo_johnson_exponents(y, exponent)
    return (1 - exponents) * _invert_box_cox(np.abs(y), exponents)


class _Formulas(NamedTuple):
    """The functions of one kind of transform, of (values, parameter), and its open domain."""

    forward: Callable[[FloatArray, Any], FloatArray]
    inverse: Callable[[FloatArray, Any], FloatArray]
    log_derivative: Callable[[FloatArray, Any], FloatArray]
    # It is computed from y, because x can overflow or round to a bound of the domain.
    inverse_log_derivative: Callable[[FloatArray, Any], FloatArray]
    domain: tuple[float, float] = (-math.inf, math.inf)
    # 1 / g'(x) as a new array, if it needs no logarithm or power.
    reciprocal_derivative: Callable[[FloatArray, Any], FloatArray] | None = None


_FORMULAS = {
    "log": _Formulas(
        forward=lambda x, _: np.log(x),
        inverse=lambda y, _: np.exp(y),
        log_derivative=lambda x, _: -np.log(x),
        inverse_log_derivative=lambda y, _: y + 0,
        domain=(0, math.inf),
        reciprocal_derivative=lambda x, _: x.copy(),
    ),
    "logit": _Formulas(
        forward=lambda x, _: np.log(x / (1 - x)),
        inverse=lambda y, _: np.exp(np.minimum(y, 0)) / (1 + np.exp(-np.abs(y))),
        log_derivative=lambda x, _: -np.log(x * (1 - x)),
        inverse_log_derivative=lambda y, _: -2 * np.logaddexp(y / 2, -y / 2),
        domain=(0, 1),
        reciprocal_derivative=lambda x, _: x * (1 - x),
    ),
    "arcsinh": _Formulas(
        forward=_apply_arcsinh,
        inverse=lambda y, cofactor: cofactor * np.sinh(y),
        log_derivative=_compute_arcsinh_log_derivative,
        inverse_log_derivative=lambda y, cofactor: np.logaddexp(y, -y) + np.log(cofactor / 2),
        reciprocal_derivative=lambda x, cofactor: np.sqrt(x * x + np.square(cofactor)),
    ),
    "power": _Formulas(
        forward=_apply_signed_power,
        inverse=_invert_signed_power,
        log_derivative=_compute_power_log_derivative,
        inverse_log_derivative=_compute_power_inverse_log_derivative,
    ),
    "yeo-johnson": _Formulas(
        forward=_apply_yeo_johnson,
        inverse=_invert_yeo_johnson,
        log_derivative=lambda x, exponent: (exponent - 1) * np.copysign(np.log1p(np.abs(x)), x),
        inverse_log_derivative=_compute_yeo_johnson_inverse_log_derivative,
    ),
}


def _check_parameter(kind: str, parameter: float | None) -> float | None:
    """Return the validated `parameter` of a transform of `kind`, or its default."""
    if parameter is None:
        return 1.0 if kind == "arcsinh" else None
    value = float(parameter)
    if kind in ("log", "logit"):
        raise ValueError(f"The {kind} transform takes no parameter, but received {value:g}.")
    if kind == "arcsinh" and not 0 < value < math.inf:
        raise ValueError(f"The cofactor of arcsinh must be finite and above 0, not {value:g}.")
    if kind == "power" and not 0 <= value < math.inf:
        raise ValueError(f"The exponent of power must be finite and at least 0, not {value:g}.")
    if kind == "yeo-johnson" and not 0 <= value <= 2:
        raise ValueError(f"The exponent of yeo-johnson must be from 0 to 2, not {value:g}.")
    return value


class Transform(str):
    """An increasing bijection from a column's values onto the real line.

    As a string it is its name: "log", "logit", "arcsinh" or "power". Two transforms are equal only
    if their `kind` and `parameter` are equal too. The methods compute in float64, preserve NaN and
    emit no floating-point warning.

    Args:
        kind: "log", "logit", "arcsinh", "power" (signed Box-Cox) or "yeo-johnson". The name of the
            last two is "power".
        parameter: The cofactor of "arcsinh", 1 by default, or the exponent λ of a power. A power
            without an exponent is yet to be fitted, and cannot be applied.
    """

    _kind: str
    _parameter: float | None

    def __new__(cls, kind: str, parameter: float | None = None) -> Self:
        if kind not in _FORMULAS:
            choices = ", ".join(map(repr, _FORMULAS))
            raise ValueError(f"Unknown transform {kind!r}. Use one of {choices}.")
        transform = super().__new__(cls, "power" if kind == "yeo-johnson" else kind)
        transform._kind = str(kind)
        transform._parameter = _check_parameter(kind, parameter)
        return transform

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (self._kind, self._parameter)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Transform):
            return (self._kind, self._parameter) == (other._kind, other._parameter)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        return repr(self.to_text())

    @property
    def kind(self) -> str:
        """The name, except that a Yeo-Johnson power is "yeo-johnson"."""
        return self._kind

    @property
    def parameter(self) -> float | None:
        """The cofactor of "arcsinh", or the exponent λ of "power"; otherwise None."""
        return self._parameter

    @property
    def needs_fitting(self) -> bool:
        """Whether this is a power without an exponent."""
        return self == "power" and self._parameter is None

    @property
    def is_log(self) -> bool:
        """Whether this is the logarithm, which "power:0" is too."""
        return self._kind == "log" or (self._kind == "power" and self._parameter == 0)

    @property
    def is_linear(self) -> bool:
        """Whether the derivative is constant."""
        return self == "power" and self._parameter == 1

    @property
    def breakpoint(self) -> float:
        """The y at which the inverse is least smooth."""
        return -1 / self._parameter if self._kind == "power" and self._parameter else 0.0

    @property
    def inverse_growth_order(self) -> float:
        """The p for which the inverse grows as abs(y)^p: 0 if bounded, and ∞ if exponential."""
        if self == "logit":
            return 0.0
        exponent = self._parameter if self == "power" and self._parameter else 0.0
        if self._kind == "yeo-johnson":
            exponent = min(exponent, 2 - exponent)
        return 1 / exponent if exponent else math.inf

    @property
    def _formulas(self) -> _Formulas:
        return _FORMULAS["log" if self.is_log else self._kind]

    @property
    def domain(self) -> tuple[float, float]:
        """The bounds of the open interval on which the transform is defined."""
        return self._formulas.domain

    def to_text(self) -> str:
        """Return the text form, such as "arcsinh:150", which `parse_transform` reads exactly."""
        if self._parameter is None:
            return self._kind
        return f"{self._kind}:{repr(self._parameter).removesuffix('.0')}"

    def _evaluate_formula(
        self, formula: Callable[[FloatArray, Any], FloatArray], values: Any
    ) -> FloatArray:
        if self.needs_fitting:
            raise ValueError(f"The transform {self!r} has no exponent. Add one, as in 'power:0.5'.")
        with np.errstate(all="ignore"):
            return formula(np.asarray(values, np.float64), self._parameter)

    def transform_values(self, x: Any) -> FloatArray:
        """Return g(`x`). It is infinite on the boundary of the domain, and NaN beyond it."""
        return self._evaluate_formula(self._formulas.forward, x)

    def invert_values(self, y: Any) -> FloatArray:
        """Return the x for which g(x) = `y`."""
        return self._evaluate_formula(self._formulas.inverse, y)

    def compute_log_derivative(self, x: Any) -> FloatArray:
        """Return ln g'(`x`), for `x` in the domain."""
        return self._evaluate_formula(self._formulas.log_derivative, x)

    def compute_inverse_log_derivative(self, y: Any) -> FloatArray:
        """Return the logarithm of the derivative of the inverse at `y`."""
        return self._evaluate_formula(self._formulas.inverse_log_derivative, y)

    def is_outside_domain(self, x: Any) -> NDArray[np.bool_]:
        """Return whether each value of `x` is outside the domain. A NaN is not."""
        lower, upper = self.domain
        is_outside: NDArray[np.bool_] = np.less_equal(x, lower) | np.greater_equal(x, upper)
        return is_outside


ColumnTransforms = Sequence[Transform | None]  # One entry for each column


def parse_transform(text: object) -> Transform:
    """Return the transform with the text form `text`. A `Transform` is returned unchanged."""
    if isinstance(text, Transform):
        return text
    if not isinstance(text, str):
        raise TypeError(f"A transform must be a name such as 'log', not {text!r}.")
    kind, separator, parameter_text = text.partition(":")
    try:
        parameter = float(parameter_text) if separator else None
    except ValueError:
        raise ValueError(
            f"The transform {text!r} must have a number after the colon, as in 'arcsinh:150'."
        ) from None
    return Transform(kind, parameter)


def iterate_transforms(transforms: ColumnTransforms | None) -> Iterator[tuple[int, Transform]]:
    """Yield the index and the transform of each transformed column."""
    for column, transform in enumerate(transforms or ()):
        if transform is not None:
            yield column, transform


def _map_columns(
    method: Callable[[Transform, FloatArray], FloatArray],
    rows: FloatArray,
    transforms: ColumnTransforms,
) -> FloatArray:
    """Return a float64 copy of `rows` (..., d), with `method` applied to transformed columns."""
    first = transforms[0]
    if first is not None and all(transform == first for transform in transforms):
        return np.ascontiguousarray(method(first, rows))
    result = np.array(rows, np.float64, order="C")
    for column, transform in iterate_transforms(transforms):
        result[..., column] = method(transform, result[..., column])
    return result


def transform_rows(rows: FloatArray, transforms: ColumnTransforms) -> FloatArray:
    """Return the (n, d) `rows` in transformed units, as a new C-contiguous float64 array.

    The domains are not checked: a value outside one becomes NaN or infinite.
    """
    return _map_columns(Transform.transform_values, rows, transforms)


def _invert_into_domain(transform: Transform, y: FloatArray) -> FloatArray:
    lower, upper = transform.domain
    return transform.invert_values(y).clip(np.nextafter(lower, upper), np.nextafter(upper, lower))


def invert_rows(rows: FloatArray, transforms: ColumnTransforms) -> FloatArray:
    """Return the transformed (n, d) `rows` in original units, as a new float64 array.

    A value that overflows or rounds to a bound becomes the nearest number inside the domain.
    """
    return _map_columns(_invert_into_domain, rows, transforms)


def _fill_inexact_terms(terms: FloatArray, value: float, censoring: Any, column: int) -> FloatArray:
    """Set the `terms` of missing and censored values of `column` to `value`, and return them."""
    np.copyto(terms, value, where=np.isnan(terms))
    if censoring is not None:
        np.copyto(terms, value, where=censoring[:, column] != 0)
    return terms


@np.errstate(over="raise", under="raise", divide="ignore", invalid="ignore")
def _compute_log_of_product(
    rows: FloatArray, transforms: Sequence[tuple[int, Transform]], censoring: Any
) -> FloatArray:
    """Return Σ ln g'(x) over the (column, transform) pairs `transforms`, with one logarithm a row.

    Raise FloatingPointError if a product overflows or underflows.
    """
    products = np.ones(len(rows))
    for column, transform in transforms:
        formula = transform._formulas.reciprocal_derivative
        assert formula is not None
        terms = formula(np.asarray(rows[:, column], np.float64), transform.parameter)
        products *= _fill_inexact_terms(terms, 1, censoring, column)
    return -np.log(products, out=products)


@np.errstate(invalid="ignore")
def compute_log_jacobians(
    rows: FloatArray, transforms: ColumnTransforms, censoring: NDArray[np.int8] | None = None
) -> FloatArray:
    """Return Σ ln g'(x) for each of the (n, d) `rows` in original units, with shape (n,).

    A missing value adds 0, as does a value whose entry in the (n, d) flags `censoring` is nonzero.
    The result is unspecified for a row outside a domain.
    """
    log_jacobians = np.zeros(len(rows))
    pairs = list(iterate_transforms(transforms))
    product_pairs = [pair for pair in pairs if pair[1]._formulas.reciprocal_derivative]
    sum_pairs = [pair for pair in pairs if not pair[1]._formulas.reciprocal_derivative]
    for start in range(0, len(product_pairs), COLUMNS_PER_LOGARITHM):
        group = product_pairs[start : start + COLUMNS_PER_LOGARITHM]
        try:
            log_jacobians += _compute_log_of_product(rows, group, censoring)
        except FloatingPointError:
            sum_pairs += group
    for column, transform in sum_pairs:
        terms = transform.compute_log_derivative(rows[:, column])
        log_jacobians += _fill_inexact_terms(terms, 0, censoring, column)
    return log_jacobians
