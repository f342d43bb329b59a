"""Moments of x = g⁻¹(y) in original units, for a Gaussian or t variable y and a transform g.

The identity has closed forms, as do the log and arcsinh of a Gaussian. Other moments use double
exponential quadrature (Takahasi and Mori 1974), which converges quickly despite polynomial tails
and singularities at the ends of an interval. The real line is therefore split at the center of y,
and at the point where g⁻¹ is least smooth.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.distribution.transforms import ColumnTransforms, Transform

STEP = 1 / 16  # The spacing of the nodes before the double exponential substitution.
MIN_ARGUMENT = -3.0  # Before the substitution. Its node is about 1e-7 from the end of a half-line.
# A breakpoint with a larger z-score is ignored, because the density is negligible there.
MAX_GAUSSIAN_BREAKPOINT = 12.0
MAX_T_BREAKPOINT = 1e3
# The half-lines extend to z-scores of about 60 and 1e30.
MAX_GAUSSIAN_ARGUMENT = 1.7
MAX_T_ARGUMENT = 4.5
MIN_NODE_WEIGHT = 1e-200  # The integrand may overflow at a node of smaller weight.
VARIABLES_PER_CHUNK = 256  # The nodes of this many variables fit into the L2 cache.


class Variables(NamedTuple):
    """Univariate distributions y = location + scale · z, as arrays that broadcast together."""

    locations: FloatArray
    scales: FloatArray
    degrees_of_freedom: Any  # Those of z, or None if z is Gaussian.


def make_unit_interval_rule(step: float) -> tuple[FloatArray, FloatArray]:
    """Return the nodes and weights of the tanh-sinh rule on (0, 1), with the spacing `step`."""
    arguments = np.arange(MIN_ARGUMENT, step / 2 - MIN_ARGUMENT, step)
    logits = np.pi * np.sinh(arguments)
    weights = step * np.pi * np.cosh(arguments) / np.square(2 * np.cosh(logits / 2))
    return 1 / (1 + np.exp(-logits)), weights


def _make_half_line_rule(max_argument: float) -> tuple[FloatArray, FloatArray]:
    """Return the nodes and weights of the exp-sinh rule on (0, ∞)."""
    arguments = np.arange(MIN_ARGUMENT - 0.5, max_argument, STEP)
    nodes = np.exp(np.pi / 2 * np.sinh(arguments))
    return nodes, STEP * np.pi / 2 * np.cosh(arguments) * nodes


def _make_nodes(variables: Variables, transform: Transform) -> tuple[FloatArray, FloatArray]:
    """Return (n, m) z-scores and probabilities that integrate over the (n, 1) `variables`."""
    nu = variables.degrees_of_freedom
    breakpoints = (transform.breakpoint - variables.locations) / variables.scales
    max_breakpoint = MAX_GAUSSIAN_BREAKPOINT if nu is None else MAX_T_BREAKPOINT
    breakpoints = np.where(np.abs(breakpoints) < max_breakpoint, breakpoints, 0)
    distances, tail_weights = _make_half_line_rule(
        MAX_GAUSSIAN_ARGUMENT if nu is None else MAX_T_ARGUMENT
    )
    fractions, fraction_weights = make_unit_interval_rule(STEP)
    # Between the center and the breakpoint, the variable of integration is asinh z.
    lengths = np.arcsinh(breakpoints)
    middle = np.sinh(lengths * fractions)
    middle_weights = np.abs(lengths) * fraction_weights * np.sqrt(1 + middle * middle)
    z = np.hstack(
        [np.minimum(breakpoints, 0) - distances, middle, np.maximum(breakpoints, 0) + distances]
    )
    tail_weights = np.broadcast_to(tail_weights, (len(z), len(distances)))
    weights = np.hstack([tail_weights, middle_weights, tail_weights])
    weights *= np.exp(-0.5 * z * z if nu is None else -0.5 * (nu + 1) * np.log1p(z * z / nu))
    weights /= weights.sum(1, keepdims=True)
    return np.where(weights > MIN_NODE_WEIGHT, z, 0), weights


def _integrate_function(
    integrand: Callable[..., FloatArray], variables: Variables, transform: Transform, *arrays: Any
) -> FloatArray:
    """Return E[integrand(x, z, *arrays)] for each of `variables`, where x is in original units.

    `arrays` broadcast with `variables`. The integrand receives them as columns.
    """
    is_gaussian = variables.degrees_of_freedom is None
    inputs = np.broadcast_arrays(
        variables.locations,
        variables.scales,
        0 if is_gaussian else variables.degrees_of_freedom,
        *arrays,
    )
    columns = [array.reshape(-1, 1) for array in inputs]
    integrals = np.empty(inputs[0].size)
    for start in range(0, len(integrals), VARIABLES_PER_CHUNK):
        chunk = slice(start, start + VARIABLES_PER_CHUNK)
        locations, scales, nu, *arguments = (column[chunk] for column in columns)
        z, weights = _make_nodes(
            Variables(locations, scales, None if is_gaussian else nu), transform
        )
        x = transform.invert_values(locations + scales * z)
        integrals[chunk] = np.vecdot(integrand(x, z, *arguments), weights)
    return integrals.reshape(inputs[0].shape)


def _has_closed_form(transform: Transform | None) -> bool:
    """Return whether g⁻¹ is the identity or a sum of exponentials, which have no t moments."""
    return transform is None or transform.is_log or transform == "arcsinh"


def get_growth_order(transform: Transform | None) -> float:
    """Return the p for which moment r of a column is finite exactly if r · p < ν."""
    return 1.0 if transform is None else transform.inverse_growth_order


def compute_means(variables: Variables, transform: Transform | None) -> FloatArray:
    """Return E[g⁻¹(y)] for each of `variables`. The means must exist."""
    if transform is None:
        return variables.locations
    if transform.is_log:
        return np.exp(variables.locations + np.square(variables.scales) / 2)
    if transform == "arcsinh":
        factors: FloatArray = np.exp(np.square(variables.scales) / 2)
        return transform.invert_values(variables.locations) * factors
    return _integrate_function(lambda x, _: x, variables, transform)


def _compute_slopes(variables: Variables, transform: Transform | None) -> FloatArray:
    """Return the mean derivative of g⁻¹, for a `transform` with a closed form."""
    if transform is None:
        return np.ones(())
    log_derivatives = transform.compute_inverse_log_derivative(variables.locations)
    return np.exp(log_derivatives + np.square(variables.scales) / 2)


class _Column(NamedTuple):
    variables: Variables
    transform: Transform | None
    means: FloatArray  # In original units.


def _compute_closed_form_covariances(
    first: _Column, second: _Column, scale_products: FloatArray
) -> FloatArray:
    """Return Cov(x₁, x₂), where `scale_products` is entry (1, 2) of the scale matrix."""
    nu = first.variables.degrees_of_freedom
    if nu is not None:
        covariances: FloatArray = scale_products * (nu / (nu - 2))
        return covariances
    slopes = _compute_slopes(*first[:2]) * _compute_slopes(*second[:2])
    if first.transform is None or second.transform is None:
        return slopes * scale_products  # Stein's lemma
    # This is Mehler's expansion, in which all even and all odd derivatives of g⁻¹ are equal.
    even_terms = first.means * second.means * 2 * np.square(np.sinh(scale_products / 2))
    return slopes * np.sinh(scale_products) + even_terms


def _integrate_covariances(
    outer: _Column, inner: _Column, scale_products: FloatArray
) -> FloatArray:
    """Return Cov(x₁, x₂) of two different columns, as E[(x₁ − E x₁)(E[x₂ | x₁] − E x₂)]."""
    assert outer.transform is not None
    nu = outer.variables.degrees_of_freedom
    slopes = scale_products / outer.variables.scales
    residual_variances = np.maximum(np.square(inner.variables.scales) - np.square(slopes), 0)

    def compute_products(x: FloatArray, z: FloatArray, *arguments: FloatArray) -> FloatArray:
        outer_means, inner_means, locations, slopes, variances, outer_nu = arguments
        inner_nu = None
        if nu is not None:
            inner_nu = outer_nu + 1
            variances = variances * (outer_nu + z * z) / inner_nu
        conditionals = Variables(locations + slopes * z, np.sqrt(variances), inner_nu)
        return (x - outer_means) * (compute_means(conditionals, inner.transform) - inner_means)

    return _integrate_function(
        compute_products,
        outer.variables,
        outer.transform,
        outer.means,
        inner.means,
        inner.variables.locations,
        slopes,
        residual_variances,
        0 if nu is None else nu,
    )


def _compute_covariances(first: _Column, second: _Column, scale_products: FloatArray) -> FloatArray:
    """Return Cov(x₁, x₂), where `scale_products` is entry (1, 2) of the scale matrix."""
    if _has_closed_form(first.transform):
        if _has_closed_form(second.transform):
            return _compute_closed_form_covariances(first, second, scale_products)
        first, second = second, first
    if first is second:
        assert first.transform is not None
        return _integrate_function(
            lambda x, _, means: np.square(x - means), first.variables, first.transform, first.means
        )
    if first.variables.degrees_of_freedom is None and not scale_products.any():
        return scale_products  # Uncorrelated Gaussians are independent.
    return _integrate_covariances(first, second, scale_products)


def compute_covariance_matrices(
    locations: FloatArray,
    scale_matrices: FloatArray,
    degrees_of_freedom: Any,
    transforms: ColumnTransforms,
    means: FloatArray,
) -> FloatArray:
    """Return the (..., t, t) covariances of t columns in original units.

    An entry is unspecified if one of its columns has an infinite variance.

    Args:
        locations: (..., t) In transformed units.
        scale_matrices: (..., t, t) In transformed units.
        degrees_of_freedom: (...), or None for Gaussians.
        transforms: The t transforms.
        means: (..., t) The results of `compute_means`.
    """
    columns = [
        _Column(
            Variables(locations[..., a], np.sqrt(scale_matrices[..., a, a]), degrees_of_freedom),
            transform,
            means[..., a],
        )
        for a, transform in enumerate(transforms)
    ]
    covariances = np.empty((*means.shape, len(columns)))
    for a, first in enumerate(columns):
        for b, second in enumerate(columns[: a + 1]):
            covariances[..., a, b] = _compute_covariances(first, second, scale_matrices[..., a, b])
            covariances[..., b, a] = covariances[..., a, b]
    return covariances


def compute_uniform_moments(
    lower: float, upper: float, transform: Transform | None
) -> tuple[float, float]:
    """Return the mean and variance of g⁻¹(y), for y uniform between `lower` and `upper`."""
    if transform is None:
        return lower / 2 + upper / 2, math.pow(upper - lower, 2) / 12
    fractions, fraction_weights = make_unit_interval_rule(STEP)
    bounds = np.array([lower, np.clip(transform.breakpoint, lower, upper), upper])
    lengths = np.diff(bounds)[:, None]
    x = transform.invert_values(bounds[:2, None] + lengths * fractions)
    weights = lengths * fraction_weights
    mean = np.average(x, weights=weights)
    return float(mean), float(np.average(np.square(x - mean), weights=weights))
