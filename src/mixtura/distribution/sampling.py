"""Ancestral sampling from a mixture."""

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.backends.sampling import (
    assign_components,
    sample_standard_normal,
    transform_standard_normal,
)
from mixtura.distribution.factor_algebra import transform_with_factors
from mixtura.distribution.parameters import NOISE_LABEL, MixtureParameters
from mixtura.distribution.transforms import invert_rows
from mixtura.io.tables import make_row_slices

VALUES_PER_BLOCK = 2**16  # Seeded samples depend on this size, because each block has a generator.
MIN_T_PRECISION = 1e-300  # With far fewer than 1 degree of freedom, a draw can underflow to zero.


def sample_box(box: FloatArray, n: int, rng: np.random.Generator) -> FloatArray:
    """Return `n` uniform samples from the (2, d) bounds `box`, with shape (n, d)."""
    return rng.uniform(box[0], box[1], (n, box.shape[1]))


def sample_t_factors(degrees_of_freedom: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return draws of √(ν / χ²), which turn Gaussian deviations into those of a t distribution."""
    precisions = rng.chisquare(degrees_of_freedom) / degrees_of_freedom
    return 1 / np.sqrt(np.maximum(precisions, MIN_T_PRECISION))


def transform_standard_rows(
    mixture: MixtureParameters, rows: FloatArray, components: IntArray, means: FloatArray
) -> None:
    """Replace each row z of `rows` with `means[j]` + Sⱼ z, where SⱼSⱼᵀ = Σⱼ of `mixture`.

    j is from `components`. The result is unspecified for the noise index k.
    """
    if mixture.has_factors:
        transform_with_factors(rows, components, means, mixture.precision_cholesky)
    else:
        transform_standard_normal(rows, components, means, mixture.covariance_cholesky)


def sample_rows(
    mixture: MixtureParameters,
    n: int,
    rng: np.random.Generator,
    pool: ThreadPool,
    sort_by_component: bool = False,
) -> tuple[FloatArray, IntArray]:
    """Return `n` independent samples from `mixture`, with shape (n, d), and their (n,) labels.

    A label is a component index or `NOISE_LABEL`. If `sort_by_component` is true, the rows are in
    component order. The result does not depend on the size of `pool`.
    """
    means = mixture.gaussians.means
    k, d = means.shape
    if not mixture.has_factors:
        _ = mixture.covariance_cholesky  # Otherwise each thread would compute it.
    cumulative_weights = mixture.weights_with_noise.cumsum()
    rows = np.empty((n, d))
    if sort_by_component:
        counts = rng.multinomial(n, mixture.weights_with_noise / cumulative_weights[-1])
        labels = np.arange(len(counts)).repeat(counts)
    else:
        labels = np.empty(n, np.intp)

    def sample_block(row_slice: slice, block_rng: np.random.Generator) -> None:
        block_labels = labels[row_slice]
        row_count = len(block_labels)
        if not sort_by_component:
            assign_components(block_rng.random(row_count), cumulative_weights, block_labels)
        samples = sample_standard_normal(row_count, d, block_rng)
        if mixture.degrees_of_freedom is not None:
            degrees_of_freedom = mixture.degrees_of_freedom.take(block_labels, mode="clip")
            samples *= sample_t_factors(degrees_of_freedom, block_rng)[:, None]
        transform_standard_rows(mixture, samples, block_labels, means)
        if mixture.has_noise:
            noise_indices = np.flatnonzero(block_labels == k)
            samples[noise_indices] = sample_box(mixture.noise.box, len(noise_indices), block_rng)
            block_labels[noise_indices] = NOISE_LABEL
        rows[row_slice] = (
            invert_rows(samples, mixture.transforms) if mixture.transforms else samples
        )

    pool.map_with_rng(sample_block, make_row_slices(rows, VALUES_PER_BLOCK), rng)
    return rows, labels
