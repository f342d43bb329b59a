"""The sample sizes and variances below which a component of a model is degenerate."""

import math

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.data.dataset import Dataset
from mixtura.em.column_statistics import ColumnStatistics
from mixtura.em.degeneracy import NO_ROUTINE_SHRINKAGE, Regularizer
from mixtura.em.spec import ModelSpec

# A covariance of d columns requires d + 2 rows, with a tolerance of 0.5 for fractional counts.
EXTRA_COVARIANCE_ROWS = 1.5
# Below this multiple of the minimum row count, near-singularity can be a sampling artifact.
SMALL_COMPONENT_FACTOR = 4
RELIABLE_ROWS_FACTOR = 2  # multiple of the minimum row count that gives usable estimates
MIN_RELIABLE_ROWS_IF_TIED = 3
# Of a t component's squared scale to a column's variance. Distant rows keep some weight in a t
# component, so a collapsing scale decays geometrically, and would overflow before it is zero.
MIN_SCALE_RATIO = 1e-60
RIDGE_EPSILON = 1e-20  # As `Regularizer.epsilon`, it accepts a ridge that retains two digits.


class DegeneracyLimits:
    """The minimum row counts and variances of a non-degenerate model `spec` on `dataset`.

    The arguments are the `Problem` fields of the same names.

    Attributes:
        requires_min_rows: Whether minimum row counts are enforced. They are not under a prior.
        duplication_factor: The typical multiplicity of a distinct row.
        observed_fraction: The information that a row gives on a covariance, relative to a complete
            row.
        weight_per_complete_row: The total weight that gives every entry of a covariance one
            observation.
        min_pooled_rows: The minimum row count to estimate all the factors of one covariance.
        min_covariance_rows: The minimum row count for the factors that vary by component, or for
            a tied covariance.
        min_component_rows: The minimum row count per component; 0 if the covariance is tied.
        min_reliable_rows: The row count below which the estimates of a component are imprecise.
        min_variances: (d,) The smallest non-degenerate variance of each column.
    """

    def __init__(
        self,
        dataset: Dataset,
        spec: ModelSpec,
        column_statistics: ColumnStatistics,
        weight_per_effective_sample: float,
        is_importance_sampled: bool,
    ) -> None:
        self._dataset = dataset
        self._is_importance_sampled = is_importance_sampled
        self._has_fixed_shrinkage = bool(spec.shrinkage)
        self._has_missing = column_statistics.observed_mask is not None
        structure = spec.structure
        d = dataset.shape[1]

        self.requires_min_rows = spec.auto_regularize and not spec.is_variational
        median_multiplicity = column_statistics.duplicates.median_multiplicity
        self.duplication_factor = max(median_multiplicity, weight_per_effective_sample)
        self.observed_fraction = 1.0
        self.weight_per_complete_row = self.duplication_factor
        if self._has_missing:
            exponent = 1 / 4 if structure.get_layout(d).is_diagonal else 1
            self.observed_fraction = float(
                column_statistics.four_values_observed_probability**exponent
            )
            min_fraction = min(self.observed_fraction, column_statistics.min_observed_fraction)
            self.weight_per_complete_row /= min_fraction

        self.min_pooled_rows = EXTRA_COVARIANCE_ROWS + structure.get_min_pooled_rank(d)
        if structure.is_tied:
            self.min_covariance_rows = self.min_pooled_rows
            self.min_component_rows = 0.0
            self.min_reliable_rows = MIN_RELIABLE_ROWS_IF_TIED
        else:
            self.min_covariance_rows = EXTRA_COVARIANCE_ROWS + structure.get_min_component_rank(d)
            self.min_component_rows = self.min_covariance_rows
            self.min_reliable_rows = round(RELIABLE_ROWS_FACTOR * self.min_covariance_rows)

        has_fixed_shared_factors = spec.has_fixed_shared_factors
        self._max_components = math.inf
        if not (structure.is_separable or has_fixed_shared_factors):
            complete_rows = dataset.total_weight / self.weight_per_complete_row
            self._max_components = complete_rows + 1 - self.min_pooled_rows

        self.min_variances: FloatArray = column_statistics.min_variances
        if has_fixed_shared_factors or not spec.auto_regularize:
            self.min_variances = np.zeros(d)
        elif structure.is_spherical:
            self.min_variances = np.full(d, self.min_variances.mean())

        if spec.is_student:
            floors = MIN_SCALE_RATIO * column_statistics.robust_variances
            self.min_variances = np.maximum(self.min_variances, floors)

        self._epsilon = float(np.finfo(dataset.dtype).eps)
        if spec.ridge and dataset.dtype == np.float64 and not dataset.missing_per_row:
            self._epsilon = RIDGE_EPSILON

    @property
    def weight_per_informative_row(self) -> float:
        """The total weight that is as informative on a covariance as one distinct, complete row."""
        return self.duplication_factor / self.observed_fraction

    @property
    def min_row_weight(self) -> float:
        """The smallest row weight that represents one observation."""
        dataset = self._dataset
        if dataset.has_sampling_weights or (self._is_importance_sampled and dataset.has_weights):
            return min(dataset.weight_range[0], 1.0)
        return 1.0

    def has_too_few_rows(self, k: int) -> bool:
        """Return whether the dataset has too few rows for the shared factors of `k` components."""
        return k > self._max_components

    def create_regularizer(self, k: int) -> Regularizer:
        """Return an inactive regularizer that holds the limits for `k` components."""
        d = len(self.min_variances)
        min_count = 0.0
        unconfirmed_mask = np.zeros((k, d), np.bool_)
        if self.requires_min_rows:
            min_count = self.min_component_rows * self.min_row_weight * self.weight_per_complete_row
            if self._has_missing:
                unconfirmed_mask[:] = True
        small_count = min(SMALL_COMPONENT_FACTOR * min_count, self._dataset.total_weight / 2)
        if self.requires_min_rows and self.has_too_few_rows(k):
            min_count = math.inf
        return Regularizer(
            min_count=min_count,
            small_count_threshold=small_count,
            epsilon=self._epsilon,
            min_variances=self.min_variances,
            unconfirmed_mask=unconfirmed_mask,
            diagonal_loading=np.zeros((k, d)),
            shrinkage_counts=np.zeros(k),
            shrinkage_target=np.zeros(d),
            degenerate_mask=np.zeros((k, d), np.bool_),
            workspace=np.zeros(d),
            routine_mask=np.ones(k, np.bool_)
            if self._has_fixed_shrinkage
            else NO_ROUTINE_SHRINKAGE,
        )
