"""The validated parameters of a `Mixture`, and the quantities that depend only on them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.limits import MAX_INEXACT_COVARIANCE_ENTRIES
from mixtura.distribution.calibration import TailCalibration
from mixtura.distribution.factor_algebra import (
    compute_sequential_residuals,
    expand_factor_covariances,
)
from mixtura.distribution.transforms import Transform
from mixtura.io.columns import resolve_column_indices
from mixtura.io.tables import Table
from mixtura.model.factors import join_factors, split_factors
from mixtura.model.layouts import (
    compute_precision_cholesky,
    get_diagonals,
    has_factor_layout,
    select_columns,
    to_covariance_arguments,
    to_full_matrices,
)
from mixtura.model.parameters import NoiseComponent, Parameters

NOISE_LABEL = -1  # The label of the noise component in predictions and samples.
# A column is dependent if variance floors explain more than this fraction of its residual variance.
MIN_VARIANCE_FLOOR_FRACTION = 0.5
CENSORED_T_MESSAGE = (
    "Censored values cannot be combined with degrees_of_freedom, because the censored likelihood "
    "is implemented only for Gaussian components. Use a Gaussian mixture, with a transform if the "
    "tails are heavy."
)


def _sum_covariances(weights: FloatArray, covariances: FloatArray) -> FloatArray:
    """Return Σⱼ wⱼ Σⱼ for the (k,) `weights`, in the layout of `covariances`."""
    if not has_factor_layout(covariances):
        return np.tensordot(weights, covariances, 1)
    specific_variances, factors = split_factors(covariances)
    weighted_factors = factors * np.sqrt(weights)[:, None, None]
    return join_factors(weights @ specific_variances, np.concatenate(weighted_factors))


@dataclass(frozen=True, eq=False)
class MixtureParameters:
    """The k components, the optional noise component and the d column names of a mixture."""

    gaussians: Parameters
    noise: NoiseComponent
    names: tuple[str, ...] | None
    # (d,) Variance floors that the covariances contain for constant or collinear columns.
    placeholders: FloatArray | None
    # One entry for each column, or None if no column is transformed. All of the above are in
    # transformed units.
    transforms: tuple[Transform | None, ...] | None = None
    # (2, d) The lower and upper detector limits in original units, or None if all are infinite.
    censoring: FloatArray | None = None
    # (d,) Whether each column was fitted with measurement errors, or None if none was.
    deconvolved: NDArray[np.bool_] | None = None
    # How new rows differ from draws of the mixture, or None if it was not fitted.
    tail_calibration: TailCalibration | None = None

    @property
    def degrees_of_freedom(self) -> FloatArray | None:
        """The (k,) degrees of freedom of t components, or None for Gaussians."""
        degrees_of_freedom = self.gaussians.degrees_of_freedom
        return degrees_of_freedom if degrees_of_freedom.size else None

    @cached_property
    def maps_values(self) -> bool:
        """Whether the rows of a query must be censored or transformed before their evaluation."""
        return self.transforms is not None or self.censoring is not None

    def needs_conversion(self, table: Table) -> bool:
        """Return whether the components cannot evaluate the values of `table` as exact numbers."""
        return self.maps_values or table.censoring is not None

    @property
    def in_transformed_units(self) -> "MixtureParameters":
        """The distribution of the true values after their transforms."""
        return replace(self, transforms=None, censoring=None) if self.maps_values else self

    @cached_property
    def without_factors(self) -> "MixtureParameters":
        """A factor model with full covariances, which measurement errors and censoring require."""
        k, d = self.gaussians.means.shape
        if k * d * d > MAX_INEXACT_COVARIANCE_ENTRIES:
            raise ValueError(
                "With measurement errors or censored values, a factor model is evaluated with full "
                f"covariances. They would have {k * d * d:,} entries, above the limit of "
                f"{MAX_INEXACT_COVARIANCE_ENTRIES:,}. Use marginal to select fewer columns, or "
                "mark the inexact values as missing."
            )
        return self.expand_factors()

    def expand_factors(self) -> "MixtureParameters":
        """Return this factor model with full covariances, which are already factorized."""
        covariances, precision_cholesky = expand_factor_covariances(self.gaussians.covariances)
        expanded = replace(self, gaussians=self.gaussians._replace(covariances=covariances))
        expanded.cache_factorization(precision_cholesky)
        return expanded

    def get_transform(self, column: int) -> Transform | None:
        """Return the transform of the column index `column`, or None if it has none."""
        return None if self.transforms is None else self.transforms[column]

    def describe_domain_violation(self, column: int) -> str:
        """Return the part of an error message that names the domain of the transformed `column`."""
        transform = self.get_transform(column)
        assert transform is not None
        lower, upper = transform.domain
        return f"outside the domain ({lower:g}, {upper:g}) of its transform {transform!r}"

    @property
    def column_count(self) -> int:
        """The number of columns, d."""
        return len(self.gaussians.means[0])

    @property
    def has_noise(self) -> bool:
        """Whether there is a noise component. Its weight can be zero."""
        return self.noise.box.size > 0

    @property
    def has_factors(self) -> bool:
        """Whether the covariances are in the factor layout."""
        return has_factor_layout(self.gaussians.covariances)

    @cached_property
    def variances(self) -> FloatArray:
        """The diagonals of the covariances, with shape (k, d)."""
        return get_diagonals(self.gaussians.covariances)

    @property
    def full_covariances(self) -> FloatArray:
        """The covariances with shape (k, d, d). Other layouts are expanded on each access."""
        return to_full_matrices(self.gaussians.covariances)

    @cached_property
    def weights_with_noise(self) -> FloatArray:
        """The k weights of the Gaussians, followed by the weight of any noise component."""
        noise_weights = [self.noise.weight] if self.has_noise else []
        return np.append(self.gaussians.weights, noise_weights)

    @cached_property
    def precision_cholesky(self) -> FloatArray:
        """The lower triangular F with FᵀF = Σ⁻¹ for each component, or its factor whitening."""
        return compute_precision_cholesky(self.gaussians.covariances)

    def cache_factorization(self, precision_cholesky: FloatArray) -> None:
        """Store a `precision_cholesky` that is already known, which saves O(k d³) operations."""
        vars(self)["precision_cholesky"] = precision_cholesky

    @cached_property
    def covariance_cholesky(self) -> FloatArray:
        """The lower triangular L with Σ = LLᵀ for each component, if full or diagonal."""
        layout = self.gaussians.layout
        upper_cholesky = layout.compute_cholesky(self.gaussians.covariances)
        return np.ascontiguousarray(layout.transpose_matrices(upper_cholesky))

    @cached_property
    def variance_floor_residuals(self) -> FloatArray:
        """The (d,) residual variances of the dependent columns, and 0 for the other columns.

        The residual variance of a column is its variance given all preceding columns. The column
        is dependent if the variance floors in `placeholders` account for most of that variance.
        """
        if self.placeholders is None:
            return np.zeros(self.column_count)
        factors = self.precision_cholesky
        if self.has_factors:
            results = [
                compute_sequential_residuals(factor, self.placeholders) for factor in factors
            ]
            residual_variances, fractions = np.swapaxes(results, 0, 1)
        else:
            layout = self.gaussians.layout
            fractions = layout.sum_rows(np.square(factors * np.sqrt(self.placeholders)))
            residual_variances = layout.get_diagonals(factors) ** -2.0
        is_dependent = fractions.max(0) > MIN_VARIANCE_FLOOR_FRACTION
        return np.where(is_dependent, residual_variances.min(0), 0)

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that construct an equal `Mixture`."""
        calibration = self.tail_calibration
        return {
            "weights": self.gaussians.weights,
            "means": self.gaussians.means,
            **to_covariance_arguments(self.gaussians.covariances),
            "names": self.names,
            "noise_weight": self.noise.weight,
            "noise_box": self.noise.box if self.has_noise else None,
            "noise_tail": self.noise.has_tail,
            "placeholders": self.placeholders,
            "degrees_of_freedom": self.degrees_of_freedom,
            "transforms": self.transforms,
            "censoring": self.censoring,
            "deconvolved": self.deconvolved,
            "tail_calibration": None if calibration is None else calibration.to_dict(),
        }

    def compute_mean(self) -> FloatArray:
        """Return the (d,) mean μ = Σⱼ wⱼ μⱼ in transformed units, including any noise component."""
        noise_term = self.noise.weight * self.noise.mean if self.has_noise else 0
        mean: FloatArray = self.gaussians.weights @ self.gaussians.means + noise_term
        return mean

    def compute_covariance(self) -> FloatArray:
        """Return the (d, d) total covariance Σⱼ wⱼ (Σⱼ + (μⱼ − μ)(μⱼ − μ)ᵀ), including noise.

        It is in transformed units, and requires Gaussian components.
        """
        means = self.gaussians.means
        pooled_covariance = _sum_covariances(self.gaussians.weights, self.gaussians.covariances)
        within_covariance = to_full_matrices(pooled_covariance[None])[0]
        if self.has_noise:
            within_covariance += np.diag(self.noise.weight * self.noise.variances)
            means = np.vstack([means, self.noise.mean])
        deviations = (means - self.compute_mean()) * np.sqrt(self.weights_with_noise)[:, None]
        covariance: FloatArray = within_covariance + deviations.T @ deviations
        return covariance

    def select_columns(self, columns: list[int]) -> "MixtureParameters":
        """Return the marginal distribution of the column indices `columns`, in that order."""
        gaussians = self.gaussians._replace(
            means=self.gaussians.means.take(columns, 1),
            covariances=select_columns(self.gaussians.covariances, columns),
        )
        noise = self.noise
        if self.has_noise:
            noise = noise._replace(box=noise.box.take(columns, 1))
        names = None if self.names is None else tuple(self.names[index] for index in columns)
        placeholders = None if self.placeholders is None else self.placeholders[columns]
        transforms = None
        if self.transforms is not None and any(self.transforms[index] for index in columns):
            transforms = tuple(self.transforms[index] for index in columns)
        censoring = None
        if self.censoring is not None and np.isfinite(self.censoring[:, columns]).any():
            censoring = self.censoring.take(columns, 1)
        deconvolved = None if self.deconvolved is None else self.deconvolved[columns]
        calibration = self.tail_calibration
        if calibration is not None:
            calibration = calibration.select_columns(columns, self.column_count)
        return MixtureParameters(
            gaussians, noise, names, placeholders, transforms, censoring, deconvolved, calibration
        )

    def get_complement(self, columns: list[int]) -> list[int]:
        """Return the sorted column indices that are not in `columns`."""
        return sorted(set(range(self.column_count)) - set(columns))

    def resolve_columns(self, columns: Any, parameter: str) -> list[int]:
        """Return the indices of `columns`, which is a name, a position or a duplicate-free list.

        `parameter` is the name of the argument in error messages.
        """
        return resolve_column_indices(columns, self.names, self.column_count, parameter)
