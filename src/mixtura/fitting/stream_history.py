"""The rows of a stream in bounded memory: sufficient statistics, and a window of recent rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.data.dataset import InMemoryDataset
from mixtura.distribution.mixture import Mixture
from mixtura.em.problem import Problem
from mixtura.model.layouts import get_diagonals, get_matrix_layout
from mixtura.model.statistics import Statistics
from mixtura.search.initialization import compute_partition_statistics

MIN_DECAY = 1e-3  # A row whose weight has decayed to a smaller fraction is not replayed.
CONSTANT_COLUMN_TOLERANCE = 1e-14  # The variation of a constant column, relative to its mean.

# Compression of the history into groups (micro-clusters)
MIN_GROUP_ROWS = 5  # The mean and scatter of one or two rows would determine those rows.
MIN_GROUP_COUNT = 32
GROUPS_PER_COMPONENT = 4
COMPRESSION_SYNTHETIC_ROWS = 2000  # The limit on the rows drawn from the previous summary.
POWER_ITERATIONS = 4  # The iterations that estimate the principal axis of a group.


class WeightedRows(NamedTuple):
    rows: FloatArray  # (n, d)
    weights: FloatArray  # (n,)


class ReplayedRows(NamedTuple):
    """A weighted sample of a stream: synthetic rows, followed by the rows of the window."""

    rows: FloatArray  # (n, d)
    weights: FloatArray  # (n,) after decay
    synthetic_count: int
    thinning_factor: float  # The effective rows of the summary per synthetic row; at least 1.

    @property
    def balanced_weights(self) -> FloatArray:
        """The (n,) `weights`, with those of the synthetic rows divided by `thinning_factor`."""
        weights = self.weights.copy()
        weights[: self.synthetic_count] /= self.thinning_factor
        return weights


@dataclass(frozen=True)
class StreamHistory:
    """A bounded-memory representation of all processed rows of a stream.

    Attributes:
        summary: The sufficient statistics of the rows that precede `batches`, in any number of
            groups. The weights include the decay up to the start of `batches`.
        unobserved_columns: The (d,) mask of the columns without an observed value in `summary`.
        batches: The stored rows of the window.
        row_count: The number of rows in the window, including those that were compressed.
    """

    summary: Statistics | None = None
    unobserved_columns: NDArray[np.bool_] | None = None
    batches: tuple[WeightedRows, ...] = ()
    row_count: int = 0

    def append_batch(self, rows: FloatArray, weights: FloatArray) -> Self:
        """Return the history with the batch of `rows` and `weights`, which are not copied."""
        batches = (*self.batches, WeightedRows(rows, weights))
        return replace(self, batches=batches, row_count=self.row_count + len(rows))

    def concatenate_batches(self) -> WeightedRows:
        """Return the concatenated rows and weights of `batches`, which must not be empty."""
        return _concatenate_rows(self.batches)

    def mask_constant_columns(self, rows: FloatArray) -> FloatArray:
        """Return `rows` with NaN in the columns that are constant in `summary`.

        A different value in such a column has a density near zero, which would dominate a score.
        `rows` is returned unchanged if all columns are constant.
        """
        summary = self.summary
        if summary is None:
            return rows
        counts = summary.counts
        within_std = np.sqrt(np.abs(get_diagonals(summary.scatter).sum(0)) / counts.sum())
        mean_ranges = np.ptp(summary.means[counts > 0], axis=0)
        magnitudes = np.abs(summary.means[counts.argmax()])
        is_constant = within_std + mean_ranges <= CONSTANT_COLUMN_TOLERANCE * magnitudes
        if is_constant.all() or not is_constant.any():
            return rows
        return np.where(is_constant, np.nan, rows)

    def replay_rows(
        self,
        half_life: float,
        observation_weight: float,
        max_synthetic_rows: float,
        rng: np.random.Generator,
    ) -> ReplayedRows:
        """Return synthetic rows with the moments of `summary`, followed by the window's rows.

        Args:
            half_life: The total weight of later rows after which a row's weight is halved.
            observation_weight: The weight of one effective observation.
            max_synthetic_rows: The approximate limit on the number of synthetic rows.
            rng: The random generator for the synthetic rows.
        """
        window_weights = np.concatenate([np.empty(0), *(batch.weights for batch in self.batches)])
        window_total = float(window_weights.sum())
        thinning_factor = 1.0
        synthetic_batches = []
        if self.summary is not None:
            decayed_counts = self.summary.counts * 0.5 ** (window_total / half_life)
            effective_count = float(decayed_counts.sum()) / observation_weight
            thinning_factor = max(effective_count / max_synthetic_rows, 1.0)
            for j in np.flatnonzero(decayed_counts >= MIN_DECAY * observation_weight):
                covariance = self.summary.scatter[j] / self.summary.counts[j]
                row_count = decayed_counts[j] / observation_weight / thinning_factor
                rows = draw_matching_rows(self.summary.means[j], covariance, row_count, rng)
                if self.unobserved_columns is not None:
                    rows[:, self.unobserved_columns] = np.nan
                weights = np.full(len(rows), decayed_counts[j] / len(rows))
                synthetic_batches.append(WeightedRows(rows, weights))
        synthetic_count = sum(len(batch.rows) for batch in synthetic_batches)
        combined = _concatenate_rows([*synthetic_batches, *self.batches])
        ages = window_total - window_weights.cumsum()
        decay_factors = np.r_[np.ones(synthetic_count), 0.5 ** (ages / half_life)]
        is_retained = decay_factors >= MIN_DECAY
        return ReplayedRows(
            rows=combined.rows[is_retained].astype(FLOAT64),
            weights=(combined.weights * decay_factors)[is_retained],
            synthetic_count=synthetic_count,
            thinning_factor=thinning_factor,
        )

    def compress_rows(
        self, problem: Problem, mixture: Mixture, half_life: float, observation_weight: float
    ) -> "StreamHistory":
        """Return the history with all its rows replaced by the statistics of small groups.

        There are several groups for each component of `mixture`, so that a later search can
        partition the rows differently.
        """
        rng = np.random.default_rng(self.row_count)
        replay = self.replay_rows(half_life, observation_weight, COMPRESSION_SYNTHETIC_ROWS, rng)
        rows = replay.rows
        is_missing = np.isnan(rows)
        log_responsibilities = mixture.log_responsibilities(rows, threads=1)
        if is_missing.any():
            rows = mixture.impute(rows, draw=True, seed=rng, threads=1)
        standardized_rows = rows / np.sqrt(problem.column_statistics.distance_scales)
        labels = _assign_groups(standardized_rows, log_responsibilities)
        group_count = int(labels.max()) + 1
        dataset = create_dataset(rows, replay.weights, ThreadPool(1))
        return StreamHistory(
            summary=compute_partition_statistics(
                problem.with_dataset(dataset), labels, group_count
            ),
            unobserved_columns=np.asarray(is_missing.all(0)),
            row_count=self.row_count,
        )


def create_dataset(
    rows: FloatArray, weights: FloatArray | None, pool: ThreadPool
) -> InMemoryDataset:
    """Return a float64 dataset of the already validated `rows`, which may have missing values."""
    missing_per_row = 1.0 if np.isnan(rows).any() else 0.0
    return InMemoryDataset(
        DataBlock(rows, weights=weights), dtype=FLOAT64, pool=pool, missing_per_row=missing_per_row
    )


def _concatenate_rows(batches: Sequence[WeightedRows]) -> WeightedRows:
    return WeightedRows(
        rows=np.concatenate([batch.rows for batch in batches]),
        weights=np.concatenate([batch.weights for batch in batches]),
    )


def draw_matching_rows(
    mean: FloatArray, covariance: FloatArray, row_count: float, rng: np.random.Generator
) -> FloatArray:
    """Return at least `row_count` Gaussian rows with the exact moments `mean` and `covariance`.

    The rows are antithetic pairs. `covariance` has shape (stored_rows, d), and may be singular.
    """
    d = len(mean)
    layout = get_matrix_layout(covariance)
    pair_count = max(math.ceil(row_count / 2), layout.count_stored_rows(d))
    z_scores = rng.normal(size=(pair_count, d))
    std = np.sqrt(np.abs(layout.get_diagonals(covariance)))
    if layout.is_diagonal:
        z_scores /= np.sqrt(np.square(z_scores).mean(0))
    else:
        divisors = np.where(std > 0, std, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / divisors / divisors[:, None])
        correlation_root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
        z_scores = np.linalg.qr(z_scores).Q * math.sqrt(pair_count) @ correlation_root
    rows: FloatArray = mean + np.r_[z_scores, -z_scores] * std
    return rows


class _Bisection(NamedTuple):
    gain: float  # The reduction in the sum of squares; 0 if the group cannot be split.
    left_indices: IntArray
    right_indices: IntArray


def _bisect_group(rows: FloatArray, indices: IntArray) -> _Bisection:
    """Return the best split of the `rows` at `indices` along their principal axis."""
    n = len(indices)
    if n < 2 * MIN_GROUP_ROWS:
        return _Bisection(gain=0.0, left_indices=indices, right_indices=indices[:0])
    centered = rows[indices] - rows[indices].mean(0)
    projections = centered @ centered[np.square(centered).sum(1).argmax()]
    for _ in range(POWER_ITERATIONS):  # Power iteration requires no (d, d) matrix.
        projections /= np.abs(projections).max() or 1.0
        axis = projections @ centered
        projections = centered @ (axis / (np.linalg.norm(axis) or 1.0))
    order = np.argsort(projections)
    left_sizes = np.arange(MIN_GROUP_ROWS, n - MIN_GROUP_ROWS + 1)
    left_sums = projections[order].cumsum()[left_sizes - 1]
    gains = np.square(left_sums) * n / (left_sizes * (n - left_sizes))
    left_indices, right_indices = np.split(indices[order], [left_sizes[gains.argmax()]])
    return _Bisection(float(gains.max()), left_indices, right_indices)


def _assign_groups(rows: FloatArray, log_responsibilities: FloatArray) -> IntArray:
    """Return the (n,) group indices of `rows`.

    The rows are partitioned by the argmax of the (n, k) `log_responsibilities`, and the groups are
    then bisected repeatedly.
    """
    k = log_responsibilities.shape[1]
    component_sizes = np.bincount(log_responsibilities.argmax(1), minlength=k)
    is_large = component_sizes >= MIN_GROUP_ROWS
    if is_large.any():
        labels: IntArray = log_responsibilities[:, is_large].argmax(1)
    else:
        labels = np.zeros(len(rows), np.intp)
    bisections = [_bisect_group(rows, np.flatnonzero(labels == j)) for j in range(labels.max() + 1)]
    while len(bisections) < max(MIN_GROUP_COUNT, GROUPS_PER_COMPONENT * k):
        best_index = max(range(len(bisections)), key=lambda index: bisections[index].gain)
        best = bisections[best_index]
        if not best.gain:
            break
        labels[best.right_indices] = len(bisections)
        bisections[best_index] = _bisect_group(rows, best.left_indices)
        bisections.append(_bisect_group(rows, best.right_indices))
    return labels
