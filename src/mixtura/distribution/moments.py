"""Means and covariances in original units, for a mixture with t components or transforms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import InputError, Option
from mixtura.distribution.missing_values import MissingDistributions
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.quadrature import (
    Variables,
    compute_covariance_matrices,
    compute_means,
    compute_uniform_moments,
    get_growth_order,
)


class ComponentMixtures(NamedTuple):
    """n mixtures over t columns in transformed units, with p nodes for each of k components."""

    weights: FloatArray  # (n, k, p)
    noise_weights: FloatArray  # (n,) Zero without a noise component.
    locations: FloatArray  # (n, k, p, t)
    scale_matrices: FloatArray  # (n, k, 1, t, t)
    degrees_of_freedom: Any  # (k, 1), or None for Gaussians.

    @classmethod
    def from_parameters(cls, mixture: MixtureParameters) -> "ComponentMixtures":
        """Return `mixture` itself, with n = p = 1."""
        nu = mixture.degrees_of_freedom
        return cls(
            weights=mixture.gaussians.weights[None, :, None],
            noise_weights=np.array([mixture.noise.weight]),
            locations=mixture.gaussians.means[None, :, None],
            scale_matrices=mixture.full_covariances[None, :, None],
            degrees_of_freedom=None if nu is None else nu[:, None],
        )

    @classmethod
    def from_missing_values(
        cls, distributions: MissingDistributions, responsibilities: FloatArray, is_selected: Any
    ) -> "ComponentMixtures":
        """Return the mixtures of the missing values for which the (n, m) `is_selected` is true.

        Each row must select t values or none, and is omitted if it selects none. `responsibilities`
        has a row for each row of the block that `distributions` indexes.
        """
        rows = np.flatnonzero(is_selected.any(1))
        positions = np.nonzero(is_selected)[1].reshape(len(rows), 1, 1, -1)
        k = distributions.locations.shape[1]
        responsibilities = responsibilities[distributions.row_indices[rows]]
        selection = rows[:, None], slice(None), slice(None), positions[:, 0, 0]
        factors = np.moveaxis(distributions.loadings[selection], 1, 3)
        scale_matrices = factors @ factors.mT
        if distributions.specific_variances is not None:
            variances = np.moveaxis(distributions.specific_variances[selection], 1, 3)
            np.einsum("...aa->...a", scale_matrices)[...] += variances
        return cls(
            weights=responsibilities[:, :k, None] * distributions.node_weights[rows],
            noise_weights=responsibilities[:, k:].sum(1),
            locations=np.take_along_axis(distributions.locations[rows], positions, 3),
            scale_matrices=scale_matrices,
            degrees_of_freedom=distributions.degrees_of_freedom,
        )


def _find_infinite_moments(
    mixture: MixtureParameters, columns: Sequence[int], degrees_of_freedom: Any, order: int
) -> Any:
    """Return a (t,) mask of the `columns` whose absolute moment of `order` is infinite."""
    if degrees_of_freedom is None:
        return np.zeros(len(columns), bool)
    growth_orders = np.array([get_growth_order(mixture.get_transform(a)) for a in columns])
    return order * growth_orders >= degrees_of_freedom[mixture.gaussians.weights > 0].min()


def check_means_exist(
    mixture: MixtureParameters, columns: Sequence[int], degrees_of_freedom: Any
) -> None:
    """Raise ValueError if one of `columns` has no mean for the components' `degrees_of_freedom`."""
    if degrees_of_freedom is None:
        return
    has_no_mean = _find_infinite_moments(mixture, columns, degrees_of_freedom, order=1)
    if not has_no_mean.any():
        return
    column = columns[has_no_mean.argmax()]
    transform = mixture.get_transform(column)
    growth_order = get_growth_order(transform)
    subject = "a t component" + (f" with the transform {transform!r}" if transform else "")
    requirement = "has no finite moments"
    if growth_order < np.inf:
        requirement = f"has one only if its degrees of freedom exceed {growth_order:g}"
    raise InputError(
        f"The mean of column {format_column(mixture.names, column)} does not exist, because "
        f"{subject} {requirement}. Use quantile on a marginal or conditional distribution, or "
        "impute with ",
        Option("draw", True),
        ".",
    )


def _sum_components(weights: FloatArray, values: FloatArray) -> FloatArray:
    """Return the weighted sum over axes 1 and 2. A value of weight 0 may have overflowed."""
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    total: FloatArray = np.where(weights > 0, weights * values, 0).sum((1, 2))
    return total


@np.errstate(all="ignore")
def compute_moments(
    mixture: MixtureParameters,
    columns: Sequence[int],
    components: ComponentMixtures,
    with_covariances: bool,
) -> tuple[FloatArray, Any]:
    """Return the (n, t) means of `components`, and their (n, t, t) covariances or None.

    `components` is over these `columns` of `mixture`, which has the transforms and the noise box.
    An infinite variance is ∞, and the other covariances of that column are NaN.

    Raises:
        ValueError: If a mean does not exist.
    """
    nu = components.degrees_of_freedom
    check_means_exist(mixture, columns, nu)
    transforms = [mixture.get_transform(column) for column in columns]
    scales = np.sqrt(components.scale_matrices.diagonal(axis1=3, axis2=4))
    component_means = np.empty(components.locations.shape)
    noise_means, noise_variances = np.zeros((2, len(columns)))
    for a, transform in enumerate(transforms):
        variables = Variables(components.locations[..., a], scales[..., a], nu)
        component_means[..., a] = compute_means(variables, transform)
        if mixture.noise.weight:
            lower, upper = mixture.noise.box[:, columns[a]]
            noise_means[a], noise_variances[a] = compute_uniform_moments(lower, upper, transform)
    noise_weights = components.noise_weights[:, None]
    means = _sum_components(components.weights, component_means) + noise_weights * noise_means
    if not with_covariances:
        return means, None

    t = len(columns)
    has_infinite_variance = _find_infinite_moments(mixture, columns, nu, order=2)
    second_moments = compute_covariance_matrices(
        components.locations, components.scale_matrices, nu, transforms, component_means
    )
    deviations = component_means - means[:, None, None]
    second_moments += deviations[..., :, None] * deviations[..., None, :]
    covariances = _sum_components(components.weights, second_moments)
    if mixture.noise.weight:
        deviations = noise_means - means
        noise_moments = np.diag(noise_variances) + deviations[:, :, None] * deviations[:, None, :]
        covariances += noise_weights[:, :, None] * noise_moments
    covariances[:, has_infinite_variance[:, None] | has_infinite_variance] = np.nan
    covariances[:, has_infinite_variance & np.eye(t, dtype=bool)] = np.inf
    return means, covariances


def compute_mean(mixture: MixtureParameters) -> FloatArray:
    """Return the (d,) mean of `mixture` in original units. Raise ValueError if it has none."""
    columns = range(mixture.column_count)
    if mixture.transforms is None:
        check_means_exist(mixture, columns, mixture.degrees_of_freedom)
        return mixture.compute_mean()
    means = []
    for column in columns:  # One at a time, which avoids d × d matrices for a diagonal layout.
        marginal = ComponentMixtures.from_parameters(mixture.select_columns([column]))
        means.append(compute_moments(mixture, [column], marginal, with_covariances=False)[0].item())
    return np.array(means)


def compute_covariance(mixture: MixtureParameters) -> FloatArray:
    """Return the (d, d) covariance of `mixture` in original units, as in `compute_moments`."""
    if mixture.transforms is None and mixture.degrees_of_freedom is None:
        return mixture.compute_covariance()
    components = ComponentMixtures.from_parameters(mixture)
    columns = range(mixture.column_count)
    _, covariances = compute_moments(mixture, columns, components, with_covariances=True)
    return np.asarray(covariances[0])
