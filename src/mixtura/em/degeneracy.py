"""The test for degenerate covariances, and the penalties of the two regularizers.

A component is degenerate if it has too few rows for the covariance factors that it does not share,
or if its variance in some direction is below the resolution of the data: the quantization step or
the floating-point precision. With missing values, a hyperplane through a few complete rows has an
unbounded likelihood, regardless of the number of incomplete rows.

Each regularizer is constant during a run and corresponds to a penalty. Every iteration is therefore
an exact M-step, and the penalized objective never decreases.

- Diagonal loading adds variances R to the covariance. The penalty is ½ tr(Σ⁻¹R) for each row.
- Shrinkage adds ν pseudo-observations with variances Ψ to the scatter. The penalty is
  ν KL(N(0, Ψ) ‖ N(0, Σ)).
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit_internal, optimize_for_size
from mixtura._jit.signatures import Bool1D, Bool2D, Float1D, Float2D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.linalg import (
    compute_noise_variance_fraction,
    get_diagonal_row,
    get_first_stored_column,
    is_diagonal,
)

# A conditional variance below this fraction of the marginal one may overfit a few complete rows.
NEAR_SINGULAR_VARIANCE_RATIO = 1e-4
SINGLE_ROW_COUNT = 1.5  # A component with at most this count is taken to have one row.
NO_ROUTINE_SHRINKAGE = np.empty(0, np.bool_)


class Regularizer(NamedTuple):
    """The degeneracy limits of a run, and its current diagonal loading and shrinkage."""

    min_count: float  # of a component without shrinkage
    small_count_threshold: float  # below which near-singularity can be a sampling artifact
    epsilon: float  # of the dtype in which the rows are summed
    min_variances: Float1D  # (d,)
    # (k, d) where enough complete rows have not yet confirmed a near-singular residual
    unconfirmed_mask: Bool2D
    diagonal_loading: Float2D  # (k, d) R
    shrinkage_counts: Float1D  # (k,) ν
    shrinkage_target: Float1D  # (d,) Ψ
    degenerate_mask: Bool2D  # (k, d) the result of the last `check_covariances`
    workspace: Float1D  # (d,)
    # (k,) or empty; where ν is fixed by the user or estimated, but not required by a degeneracy
    routine_mask: Bool1D = NO_ROUTINE_SHRINKAGE

    @property
    def required_shrinkage_counts(self) -> FloatArray:
        """The (k,) `shrinkage_counts` of degenerate components, and 0 for the others."""
        if not self.routine_mask.size:
            return self.shrinkage_counts
        return np.where(self.routine_mask, 0.0, self.shrinkage_counts)

    @property
    def is_active(self) -> bool:
        """Whether a degeneracy requires diagonal loading or shrinkage in any component."""
        return bool(
            np.count_nonzero(self.diagonal_loading)
            or np.count_nonzero(self.required_shrinkage_counts)
        )

    def select_components(self, indices: list[int] | IntArray) -> "Regularizer":
        """Return the regularizer of the components at `indices`."""
        has_mask = self.routine_mask.size > 0
        return self._replace(
            routine_mask=self.routine_mask[indices] if has_mask else NO_ROUTINE_SHRINKAGE,
            unconfirmed_mask=self.unconfirmed_mask[indices],
            diagonal_loading=self.diagonal_loading[indices],
            shrinkage_counts=self.shrinkage_counts[indices],
            degenerate_mask=self.degenerate_mask[indices],
        )


@jit_internal
@optimize_for_size
def check_covariances(
    counts: FloatArray,
    means: FloatArray,
    covariances: FloatArray,
    precision_cholesky: FloatArray,
    regularizer: Regularizer,
) -> bool:
    """Fill `regularizer.degenerate_mask`, and return whether all `covariances` are non-degenerate.

    A component whose entry of `counts` is 0 is not checked.
    """
    k, d = means.shape
    cancellation_ratio = math.pow(regularizer.epsilon, 2 / 3)  # A third of the digits must remain.
    error_variances = regularizer.workspace
    is_valid = True
    for j in range(k):
        factor = precision_cholesky[j]
        is_shrunk = regularizer.shrinkage_counts[j] != 0
        has_too_few_rows = not is_shrunk and counts[j] < regularizer.min_count
        # In a large component, a linear dependency is significant even below the quantization step.
        quantization_factor = 0.5 if counts[j] < regularizer.small_count_threshold else 0.0
        # The mean of a single row has no rounding error, but that row alone gives no covariance.
        has_own_covariance = regularizer.min_count > 0 and not is_shrunk
        is_mean_exact = counts[j] <= SINGLE_ROW_COUNT and not has_own_covariance
        epsilon = 0.0 if is_mean_exact else regularizer.epsilon
        for a in range(d):
            row = get_diagonal_row(covariances, a)
            variance = covariances[j, row, a]
            min_variance = regularizer.min_variances[a]
            loading = regularizer.diagonal_loading[j, a]
            mean_error = epsilon * means[j, a]
            error_variances[a] = (
                cancellation_ratio * variance
                + mean_error * mean_error
                + quantization_factor * min_variance
            )
            pivot = factor[row, a]
            is_resolved = (
                pivot > 0 and compute_noise_variance_fraction(factor, a, error_variances) < 1
            )
            if regularizer.unconfirmed_mask[j, a] and not is_shrunk and loading == 0:
                scaled_ratio = NEAR_SINGULAR_VARIANCE_RATIO * variance * pivot * pivot
                is_resolved = is_resolved and scaled_ratio < 1
            is_collapsed = variance < min_variance and loading < min_variance
            is_degenerate = counts[j] > 0 and (has_too_few_rows or is_collapsed or not is_resolved)
            regularizer.degenerate_mask[j, a] = is_degenerate
            is_valid = is_valid and not is_degenerate
    return is_valid


@jit_internal
def _compute_divergence_term(factor: FloatArray, a: int, target: FloatArray) -> float:
    """Return the part of KL(N(0, Ψ) ‖ N(0, Σ)) from row `a` of the precision Cholesky `factor`.

    Its error is quadratic in the rounding error at Σ = Ψ, where the pseudo-count can be very large.
    """
    row = get_diagonal_row(factor, a)
    variance_ratio = factor[row, a] * (factor[row, a] * target[a])
    divergence = (variance_ratio - 1) - math.log(variance_ratio)
    for b in range(get_first_stored_column(factor, a), a):
        divergence += factor[row, b] * (factor[row, b] * target[b])
    return float(0.5 * divergence)


@jit_internal
@optimize_for_size
def apply_penalties(
    log_normalizers: FloatArray, precision_cholesky: FloatArray, regularizer: Regularizer
) -> float:
    """Subtract the loading penalty from `log_normalizers`, and return the shrinkage penalty.

    Both are the penalties of `regularizer` for the covariances with `precision_cholesky`, in nats.
    """
    k, _, d = precision_cholesky.shape
    target = regularizer.shrinkage_target
    penalty = 0.0
    for j in range(k):
        factor = precision_cholesky[j]
        shrinkage_count = regularizer.shrinkage_counts[j]
        for a in range(d):
            loading = regularizer.diagonal_loading[j, a]
            if loading > 0:
                stop = a + 1 if is_diagonal(factor) else d
                for b in range(a, stop):
                    entry = factor[get_diagonal_row(factor, b), a]
                    log_normalizers[j] -= 0.5 * entry * (entry * loading)
            if shrinkage_count > 0:
                penalty += shrinkage_count * _compute_divergence_term(factor, a, target)
    return penalty
