"""The amount of covariance shrinkage, and the parameters that a shrunk covariance retains.

A component with N rows and the scatter S has the covariance Σ = (S + νΨ) / (N + ν), in which the
diagonal target Ψ has the weight s = ν / (N + ν). The functions here depend on S only through the
eigenvalues of Ψ^(−½) S Ψ^(−½), of which those that are zero may be omitted. "Shrinkage" in
docs/algorithms.md derives the formulas.
"""

import math

import numpy as np

from mixtura._utils.dtypes import FloatArray

SHRINKAGE_GRID = 2.0 ** np.arange(-20, 12.1, 0.5)  # candidate pseudo-counts, per row
MIN_CROSS_VALIDATION_ROWS = 1.5  # A component with at most this count has no row to leave out.
# If the target is the true covariance, the best candidate lowers the loss by less than this in
# about 19 of 20 samples, for any row and column count.
CHANCE_LOSS_DECREASE = 10.0


def count_ample_rows(d: int) -> int:
    """Return the row count from which a covariance of `d` columns is not shrunk.

    It is the d + 2 rows that the covariance requires, plus one for each parameter of a Gaussian.
    """
    return d + 2 + d * (d + 3) // 2


def compute_fade(row_count: float, d: int) -> float:
    """Return the factor on the target's weight for `row_count` rows in `d` columns.

    It falls from 1 without rows to exactly 0 at `count_ample_rows`. If the target is the true
    covariance, a new row loses (2d + (1 − fade)² (p − 2d)) / 2N nats under a Gaussian of p
    parameters. 1 − fade is the smallest concave function through the origin under which that loss
    never increases with N. Without concavity, splitting a component would save parameters.
    """
    ample_rows = count_ample_rows(d)
    if row_count >= ample_rows:
        return 0.0
    # At this count, the target alone predicts as well as the sample covariance of ample rows.
    break_even_rows = ample_rows * min(4 / (d + 3), 1 / 2)
    tangent_rows = max(row_count, 2 * break_even_rows)
    sample_weight = math.sqrt((tangent_rows - break_even_rows) / (ample_rows - break_even_rows))
    return 1 - sample_weight * row_count / tangent_rows


def list_candidate_counts(row_count: float) -> FloatArray:
    """Return the pseudo-counts to cross-validate for `row_count` rows, in descending order.

    With that order, `argmin` resolves a tie to the largest pseudo-count.
    """
    pseudo_counts = SHRINKAGE_GRID[::-1] * row_count
    candidates: FloatArray = pseudo_counts[pseudo_counts >= row_count**-2.0]
    return candidates


def compute_leave_one_out_losses(
    eigenvalues: FloatArray, row_count: float, pseudo_counts: FloatArray, d: int
) -> FloatArray:
    """Return Σ −2 ln p(row | the other rows), up to a constant, for each of `pseudo_counts`.

    The (blocks, at most `d`) `eigenvalues` are those of independent blocks of `d` columns. Every
    row is given the mean leverage, as in generalized cross-validation (Golub, Heath and Wahba
    1979). The losses are zero if there is no row to leave out.
    """
    if row_count <= MIN_CROSS_VALIDATION_ROWS:
        return np.zeros(len(pseudo_counts))
    eigenvalues = np.maximum(eigenvalues, 0)
    shrunk_eigenvalues = eigenvalues + pseudo_counts[:, None, None]
    leverage = np.minimum((eigenvalues / shrunk_eigenvalues).sum(2) / (row_count - 1), 1 - 1e-9)
    total_count = (row_count - 1 + pseudo_counts)[:, None]
    log_det = np.log(shrunk_eigenvalues / total_count[..., None]).sum(2) + np.log1p(-leverage)
    log_det += (d - eigenvalues.shape[1]) * np.log(pseudo_counts[:, None] / total_count)
    squared_distance = total_count * row_count / (row_count - 1) * leverage / (1 - leverage)
    losses: FloatArray = row_count * (log_det + squared_distance).sum(1)
    return losses


def select_candidate_count(pseudo_counts: FloatArray, losses: FloatArray) -> float:
    """Return the one of the descending `pseudo_counts` with the lowest of `losses`.

    It is the largest unless the decrease is significant, because a chance decrease would add
    several effective parameters for each column.
    """
    is_significant = losses[0] - losses.min() > CHANCE_LOSS_DECREASE
    return float(pseudo_counts[losses.argmin() if is_significant else 0])


def apply_fade(shrinkage_count: float, row_count: float, fade: float) -> float:
    """Return the pseudo-count at which the target has `fade` times its `shrinkage_count` weight."""
    return fade * shrinkage_count * row_count / (row_count + (1 - fade) * shrinkage_count)


def choose_shrinkage_count(eigenvalues: FloatArray, row_count: float, d: int) -> float:
    """Return ν for one covariance: the leave-one-out optimum with the fade, or 0 for ample rows.

    Args:
        eigenvalues: (at most d,) Those of the scatter, not divided by `row_count`, relative to Ψ.
        row_count: The number of rows, N. A smaller value than 1 counts as 1.
        d: The number of columns.
    """
    row_count = max(row_count, 1.0)
    fade = compute_fade(row_count, d)
    if not fade:
        return 0.0
    pseudo_counts = list_candidate_counts(row_count)
    losses = compute_leave_one_out_losses(eigenvalues[None], row_count, pseudo_counts, d)
    return apply_fade(select_candidate_count(pseudo_counts, losses), row_count, fade)


def count_effective_parameters(
    eigenvalues: FloatArray, row_count: float, shrinkage_count: float, d: int
) -> float:
    """Return the effective number of parameters of one covariance, without those of the target.

    It is the parameter count of a symmetric matrix with the effective rank Σ λ / (λ + ν), so it
    falls from d (d + 1) / 2 at a `shrinkage_count` ν of 0 to 0 as ν grows. A caller adds the `d`
    variances of the target once for all components. The other arguments are those of
    `choose_shrinkage_count`.
    """
    rank = float(d)
    if shrinkage_count:
        eigenvalues = np.maximum(eigenvalues, 0)
        rank = min(float((eigenvalues / (eigenvalues + shrinkage_count)).sum()), row_count)
    return rank * d - rank * (rank - 1) / 2
