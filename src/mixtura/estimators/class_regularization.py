"""The choice of a classifier's regularization by leave-one-out classification (Friedman 1989).

The shrinkage that best estimates each density can be far from the one that best separates the
classes, in either direction. The candidates are values of `shrinkage`, whose target is the pooled
variances, and of `ridge`, which is the better prior if all columns have the same unit.
"""

from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.em.shrinkage import compute_fade

# Candidate ratios of the regularizer to the scatter. The first stands for maximum likelihood.
COUNT_RATIOS = np.r_[1e-9, 2.0 ** np.arange(-12, 4)]
# Posteriors in many columns are nearly 0 or 1, so their Brier score is as noisy as an error count.
# Each candidate is therefore scored at its best divisor of the log-probabilities.
TEMPERATURES = 2.0 ** np.arange(5)
MIN_STANDARD_ERRORS = 2.0  # by which a candidate must improve on maximum likelihood
MAX_SCORED_ROWS = 4000
MIN_GROUP_WEIGHT = 2.0  # In rows. A smaller group has no mean once a row is left out.
MIN_RESIDUAL_LEVERAGE = 1e-12  # The lower bound of 1 − leverage, which rounding can make negative.


class Regularization(NamedTuple):
    """The arguments of `mixtura.fit` that have these names."""

    shrinkage: float = 0.0
    ridge: float | None = None


class _GroupedRows(NamedTuple):
    """Complete, labeled rows, each of which belongs to one of k Gaussians."""

    rows: FloatArray  # (n, d)
    weights: FloatArray  # (n,) in rows
    left_out_weights: FloatArray  # (n,) the weight of one observation of each row
    groups: IntArray  # (n,)
    counts: FloatArray  # (k,)
    means: FloatArray  # (k, d)
    residuals: FloatArray  # (n, d) the offsets from the group means, times √weight


def choose_regularization(
    block: DataBlock,
    components: IntArray,
    component_classes: IntArray,
    is_tied: bool,
    has_sampling_weights: bool,
) -> Regularization:
    """Return the regularization of full covariances under which `block` is best classified.

    It is none if the rows are ample, or if no candidate is significantly better.

    Args:
        block: The rows and their weights. Rows with a missing value are not used.
        components: The (n,) component of each row, or a negative value for an unlabeled row.
        component_classes: The (k,) class of each component.
        is_tied: Whether the components share one covariance.
        has_sampling_weights: Whether a row is one observation, regardless of its weight.
    """
    k = len(component_classes)
    d = block.rows.shape[1]
    weights = np.ones(len(components)) if block.weights is None else block.weights
    counts = np.bincount(components[components >= 0], weights[components >= 0], k)
    fade = compute_fade(counts.sum() - k + 1 if is_tied else counts.min(), d)
    ratios = COUNT_RATIOS[fade * (1 + COUNT_RATIOS) >= COUNT_RATIOS]
    if len(ratios) < 2 or d == 1:
        return Regularization()

    is_used = (components >= 0) & ~np.isnan(block.rows).any(1)
    is_used &= np.bincount(components[is_used], weights[is_used], k)[components] >= MIN_GROUP_WEIGHT
    used_components, groups = np.unique(components[is_used], return_inverse=True)
    _, group_classes = np.unique(component_classes[used_components], return_inverse=True)
    if not group_classes.any():
        return Regularization()
    data = _group_rows(block.rows[is_used], weights[is_used], groups, has_sampling_weights)
    variances = np.square(data.residuals).sum(0) / data.counts.sum()
    if not (variances.any() and np.isfinite(variances).all()):
        return Regularization()

    scored = slice(None, None, len(groups) // MAX_SCORED_ROWS + 1)
    mean_variance = float(variances.mean())
    targets = np.where(variances > 0, variances, np.inf), np.full(d, mean_variance)
    log_joints = np.concatenate(
        [
            _compute_log_joints(data, scored, targets[0], ratios, 1 + ratios, is_tied),
            _compute_log_joints(
                data, scored, targets[1], ratios[1:], np.ones(len(ratios) - 1), is_tied
            ),
        ]
    )
    candidates = [Regularization(shrinkage=ratio / (1 + ratio)) for ratio in ratios.tolist()]
    candidates += [Regularization(ridge=ratio * mean_variance) for ratio in ratios[1:].tolist()]
    scored_weights = data.weights[scored]
    losses = np.array(
        [
            _compute_brier_scores(values, group_classes, groups[scored], scored_weights)
            for values in log_joints
        ]
    )
    best_index = int((losses @ scored_weights).argmin())
    gains = losses[0] - losses[best_index]
    squared_error = (scored_weights * data.left_out_weights[scored]) @ np.square(gains)
    is_significant = scored_weights @ gains > MIN_STANDARD_ERRORS * np.sqrt(squared_error)
    return candidates[best_index] if is_significant else Regularization()


def _group_rows(
    rows: FloatArray, weights: FloatArray, groups: IntArray, has_sampling_weights: bool
) -> _GroupedRows:
    rows = np.asarray(rows, np.float64)
    rows = rows - rows[0]  # The mean of a constant column is then exact.
    counts = np.bincount(groups, weights).astype(np.float64)
    sums = np.array([weights[groups == j] @ rows[groups == j] for j in range(len(counts))])
    means = sums / counts[:, None]
    left_out_weights = np.minimum(weights, counts[groups] / 2 if has_sampling_weights else 1.0)
    residuals = np.sqrt(weights)[:, None] * (rows - means[groups])
    return _GroupedRows(rows, weights, left_out_weights, groups, counts, means, residuals)


class _RegularizedScatter:
    """The matrices S + ν I for the scatter S of (n, d) `residuals` and the (m,) `pseudo_counts` ν.

    Attributes:
        log_dets: (m, 1) Their log-determinants.
    """

    def __init__(self, residuals: FloatArray, pseudo_counts: FloatArray) -> None:
        n, d = residuals.shape
        if n < d:
            self._axes, singular_values, _ = np.linalg.svd(residuals.T, full_matrices=False)
            eigenvalues = np.square(singular_values)
        else:
            eigenvalues, self._axes = np.linalg.eigh(residuals.T @ residuals)
        # The last eigenvalue, 0, is that of the complement of `_axes`.
        eigenvalues = np.append(np.maximum(eigenvalues, 0), 0) + pseudo_counts[:, None]
        self._inverse_eigenvalues = 1 / eigenvalues
        multiplicities = np.append(np.ones(min(n, d)), d - min(n, d))
        self.log_dets = np.log(eigenvalues) @ multiplicities[:, None]

    def compute_inner_products(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Return the (m, n) values aᵀ(S + ν I)⁻¹b for the rows a of `first` and b of `second`."""
        coordinates = first @ self._axes
        products = coordinates * (coordinates if second is first else second @ self._axes)
        remainders = np.einsum("ia,ia->i", first, second) - products.sum(1)
        inner_products: FloatArray = self._inverse_eigenvalues @ np.c_[products, remainders].T
        return inner_products


def _compute_log_joints(
    data: _GroupedRows,
    scored: slice,
    target: FloatArray,
    ratios: FloatArray,
    divisors: FloatArray,
    is_tied: bool,
) -> FloatArray:
    """Return ln p(row, group | the other rows), up to a constant, with shape (m, k, scored rows).

    The m candidate covariances are (S / N + ratio · diag(`target`)) / divisor, for `ratios` and
    `divisors`. The Sherman-Morrison formula removes a row from the scatter S that includes it.
    """
    scales = target**-0.5
    rows = data.rows[scored] * scales
    means = data.means * scales
    k, d = means.shape
    groups = data.groups[scored]
    left_out_weights = data.left_out_weights[scored]
    own_offsets = rows - means[groups]
    # Without a row, its offset from its group's mean grows by this factor.
    offset_factors = data.counts[groups] / (data.counts[groups] - left_out_weights)
    downdate_weights = left_out_weights * offset_factors

    log_joints = np.empty((len(ratios), k, len(rows)))
    for members in np.arange(k).reshape((1, k) if is_tied else (k, 1)):
        count = data.counts[members].sum()
        residuals = data.residuals[np.isin(data.groups, members)] * scales
        scatter = _RegularizedScatter(residuals, count * ratios)
        is_member = np.isin(groups, members)
        member_offsets = own_offsets[is_member]
        leverages = downdate_weights[is_member] * scatter.compute_inner_products(
            member_offsets, member_offsets
        )
        residual_leverages = np.maximum(1 - leverages, MIN_RESIDUAL_LEVERAGE)
        total_counts = count * divisors[:, None] - is_member * left_out_weights
        log_dets = scatter.log_dets - d * np.log(total_counts)
        log_dets[:, is_member] += np.log(residual_leverages)
        for j in members:
            offsets = (rows - means[j]) * np.where(groups == j, offset_factors, 1.0)[:, None]
            distances = scatter.compute_inner_products(offsets, offsets)
            cross_terms = scatter.compute_inner_products(offsets[is_member], member_offsets)
            distances[:, is_member] += (
                downdate_weights[is_member] * np.square(cross_terms) / residual_leverages
            )
            log_joints[:, j] = np.log(data.counts[j]) - 0.5 * (log_dets + total_counts * distances)
    return log_joints


def _compute_brier_scores(
    log_joints: FloatArray, group_classes: IntArray, groups: IntArray, weights: FloatArray
) -> FloatArray:
    """Return the (n,) Brier scores of the class posteriors from the (k, n) `log_joints`.

    They are those at the element of `TEMPERATURES` with the lowest sum under `weights`.
    """
    class_members = np.eye(group_classes.max() + 1)[:, group_classes]
    probabilities = class_members @ np.exp(
        (log_joints - log_joints.max(0)) / TEMPERATURES[:, None, None]
    )
    probabilities /= probabilities.sum(1, keepdims=True)
    scores: FloatArray = np.square(probabilities - class_members[:, groups]).sum(1)
    return scores[(scores @ weights).argmin(), :]
