"""Sufficient statistics: the mergeable result of an E-step over a block of rows."""

from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, jit_internal
from mixtura._jit.signatures import Float1D, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.layouts import MatrixLayout, get_matrix_layout
from mixtura.model.linalg import add_outer_product
from mixtura.model.student import compute_prior_log_scale

NO_SCALES = np.empty(0)  # The scale statistics of Gaussian components.


class Statistics(NamedTuple):
    """Float64 sums over rows x with responsibilities γ. Unknown values contribute expectations.

    u is the latent scale of a row in the t family, and 1 for Gaussians.
    """

    counts: Float1D  # (k,) Σ γ
    means: Float2D  # (k, d) Σ γ u x / Σ γ u; an arbitrary finite point if the count is zero.
    scatter: Float3D  # (k, stored_rows, d) Σ γ u (x − mean)(x − mean)ᵀ
    log_likelihood: float  # With hard assignments, the complete-data log-likelihood.
    entropy: float  # −Σ γ ln γ
    noise_count: float = 0.0  # Σ γ of the noise component.
    scale_means: Float1D = NO_SCALES  # (k,) Σ γ u / count; empty for Gaussians.
    log_scale_means: Float1D = NO_SCALES  # (k,) Σ γ ln u / count; empty for Gaussians.

    @property
    def layout(self) -> MatrixLayout:
        """The layout of `scatter`."""
        return get_matrix_layout(self.scatter)

    def select_components(self, indices: IntArray) -> "Statistics":
        """Return a copy with the components at `indices`, and the same totals."""
        arrays = {
            name: values[indices]
            for name, values in self._asdict().items()
            if np.ndim(values) and values.size
        }
        return self._replace(**arrays)

    def with_degrees_of_freedom(self, degrees_of_freedom: FloatArray) -> "Statistics":
        """Return the statistics with scales for which the M-step yields `degrees_of_freedom`."""
        if not degrees_of_freedom.size:
            return self
        log_scale_means = np.array(list(map(compute_prior_log_scale, degrees_of_freedom.tolist())))
        return self._replace(scale_means=np.ones(len(self.counts)), log_scale_means=log_scale_means)


def create_empty_statistics(shape: tuple[int, ...], has_scales: bool = False) -> Statistics:
    """Return the statistics of zero rows, for covariances of `shape` (k, stored_rows, d).

    `has_scales` is true for the t family.
    """
    k, _, d = shape
    return Statistics(
        counts=np.zeros(k),
        means=np.zeros((k, d)),
        scatter=np.zeros(shape),
        log_likelihood=0.0,
        entropy=0.0,
        scale_means=np.ones(k) if has_scales else NO_SCALES,
        log_scale_means=np.zeros(k) if has_scales else NO_SCALES,
    )


@jit_internal
def get_scale_sum(statistics: Statistics, j: int) -> float:
    """Return Σ γ u for component `j` of `statistics`: the total weight of its mean."""
    scale_mean = statistics.scale_means[j] if statistics.scale_means.size else 1.0
    return float(statistics.counts[j] * scale_mean)


@jit_internal
def replace_totals(
    statistics: Statistics, log_likelihood: float, entropy: float, noise_count: float
) -> Statistics:
    """Return the arrays of `statistics` with the given scalars; `_replace` for compiled code."""
    return Statistics(
        statistics.counts,
        statistics.means,
        statistics.scatter,
        log_likelihood,
        entropy,
        noise_count,
        statistics.scale_means,
        statistics.log_scale_means,
    )


@jit
def _merge_moments(total: Statistics, addend: Statistics) -> None:
    """Merge the arrays of `addend` into those of `total`. Overwrites `addend.means`."""
    k, stored_rows, d = total.scatter.shape
    for j in range(k):
        if addend.counts[j] == 0:
            if total.counts[j] == 0 and total.scale_means.size:
                total.scale_means[j] = addend.scale_means[j]
                total.log_scale_means[j] = addend.log_scale_means[j]
            continue
        scale_sum = get_scale_sum(total, j)
        fraction = get_scale_sum(addend, j) / (scale_sum + get_scale_sum(addend, j))
        delta = addend.means[j]
        for a in range(d):
            difference = addend.means[j, a] - total.means[j, a]
            if fraction == 1:
                total.means[j, a] = addend.means[j, a]
            else:
                total.means[j, a] += fraction * difference
            delta[a] = difference
        for a in range(stored_rows):
            for b in range(d):
                total.scatter[j, a, b] += addend.scatter[j, a, b]
        add_outer_product(total.scatter[j], scale_sum * fraction, delta)
        total.counts[j] += addend.counts[j]
        if total.scale_means.size:
            fraction = addend.counts[j] / total.counts[j]
            total.scale_means[j] *= 1 - fraction
            total.scale_means[j] += fraction * addend.scale_means[j]
            total.log_scale_means[j] *= 1 - fraction
            total.log_scale_means[j] += fraction * addend.log_scale_means[j]


def merge_statistics(total: Statistics, addend: Statistics) -> Statistics:
    """Return the combined statistics of `total` and `addend` (Chan, Golub and LeVeque 1979).

    The result reuses the arrays of `total`, and those of `addend` are overwritten.
    """
    _merge_moments(total, addend)
    return total._replace(
        log_likelihood=total.log_likelihood + addend.log_likelihood,
        entropy=total.entropy + addend.entropy,
        noise_count=total.noise_count + addend.noise_count,
    )


def compute_total_count(statistics: Statistics) -> float:
    """Return the total weight of the rows in `statistics`, including the noise component's."""
    return float(statistics.counts.sum()) + statistics.noise_count


def scale_statistics(statistics: Statistics, factor: float) -> Statistics:
    """Return a copy of `statistics` in which every row weight is multiplied by `factor`."""
    return Statistics(
        counts=factor * statistics.counts,
        means=statistics.means.copy(),
        scatter=factor * statistics.scatter,
        log_likelihood=factor * statistics.log_likelihood,
        entropy=factor * statistics.entropy,
        noise_count=factor * statistics.noise_count,
        scale_means=statistics.scale_means.copy(),
        log_scale_means=statistics.log_scale_means.copy(),
    )
