"""Families of mixtures on which EM from k-means usually ends at a poor local optimum.

Each function draws the sizes and the parameters of a new mixture, and returns its rows with their
true labels.
"""

from typing import NamedTuple

import numpy as np


class LabeledData(NamedTuple):
    rows: np.ndarray  # (n, d)
    labels: np.ndarray  # (n,) from 0 to k − 1


def _draw_integer(low: int, high: int, rng: np.random.Generator) -> int:
    """Return a log-uniform integer from `low` to `high`."""
    return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))


def _draw_directions(count: int, d: int, rng: np.random.Generator) -> np.ndarray:
    directions = rng.normal(size=(count, d))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _draw_rare_labels(
    n: int, common_count: int, rare_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n,) labels of `common_count` equal clusters, and `rare_count` more with 1% each."""
    common_weights = np.full(common_count, (1 - 0.01 * rare_count) / common_count)
    weights = np.r_[common_weights, np.full(rare_count, 0.01)]
    return rng.choice(len(weights), n, p=weights)


def draw_parallel_clusters(rng: np.random.Generator) -> LabeledData:
    """Return clusters that are separated only along their one narrow, oblique axis."""
    n, d, k = _draw_integer(5000, 20_000, rng), _draw_integer(15, 45, rng), rng.integers(2, 6)
    labels = rng.integers(k, size=n)
    rows = rng.normal(size=(n, d))
    rows[:, 1:] *= rng.uniform(10, 50)
    rows[:, 0] += rng.uniform(6, 9) * labels
    return LabeledData(rows @ np.linalg.qr(rng.normal(size=(d, d))).Q, labels)


def draw_common_factor_clusters(rng: np.random.Generator) -> LabeledData:
    """Return clusters 8 standard deviations apart, under a large factor in all columns."""
    n, d, k = _draw_integer(5000, 20_000, rng), _draw_integer(15, 60, rng), rng.integers(2, 7)
    labels = rng.integers(k, size=n)
    means = 8 / np.sqrt(2) * _draw_directions(k, d, rng)
    factor = rng.uniform(5, 20) * rng.normal(size=(n, 1))
    return LabeledData(means[labels] + factor + rng.normal(size=(n, d)), labels)


def draw_crossing_clusters(rng: np.random.Generator) -> LabeledData:
    """Return elongated clusters with one mean and random long axes."""
    n, d, k = _draw_integer(3000, 20_000, rng), _draw_integer(3, 30, rng), rng.integers(3, 11)
    labels = rng.integers(k, size=n)
    axial_offsets = 10 * _draw_directions(k, d, rng)[labels] * rng.normal(size=(n, 1))
    return LabeledData(axial_offsets + 0.3 * rng.normal(size=(n, d)), labels)


def draw_nested_clusters(rng: np.random.Generator) -> LabeledData:
    """Return tight clusters with 1% of the rows each, inside a broad cluster."""
    n, d = _draw_integer(5000, 100_000, rng), _draw_integer(2, 6, rng)
    tight_count = rng.integers(2, 7)
    labels = _draw_rare_labels(n, 1, tight_count, rng)
    means = np.r_[np.zeros((1, d)), rng.normal(size=(tight_count, d))]
    stds = np.where(labels == 0, 1, rng.uniform(0.03, 0.1))
    return LabeledData(means[labels] + stds[:, None] * rng.normal(size=(n, d)), labels)


def draw_rare_clusters(rng: np.random.Generator) -> LabeledData:
    """Return common clusters and clusters with 1% of the rows, all 10 standard deviations apart."""
    n, d = _draw_integer(15_000, 60_000, rng), _draw_integer(20, 40, rng)
    common_count, rare_count = rng.integers(2, 5), rng.integers(2, 6)
    labels = _draw_rare_labels(n, common_count, rare_count, rng)
    means = 10 / np.sqrt(2) * _draw_directions(common_count + rare_count, d, rng)
    return LabeledData(means[labels] + rng.normal(size=(n, d)), labels)


def draw_flat_clusters(rng: np.random.Generator) -> LabeledData:
    """Return 40 to 70 distant clusters of very unequal sizes, each near a 3-dimensional plane."""
    n, d, k = _draw_integer(20_000, 60_000, rng), _draw_integer(8, 14, rng), rng.integers(40, 71)
    min_rows = 40
    weights = rng.dirichlet(np.full(k, 0.7))
    labels = np.r_[np.repeat(range(k), min_rows), rng.choice(k, n - min_rows * k, p=weights)]
    labels = rng.permutation(labels)
    loadings = rng.normal(0, 0.15, (k, d, 3))
    offsets = np.einsum("iab,ib->ia", loadings[labels], rng.normal(size=(n, 3)))
    means = rng.normal(5, 2, (k, d))
    return LabeledData(means[labels] + offsets + rng.normal(0, 0.003, (n, d)), labels)


def draw_concentric_clusters(rng: np.random.Generator) -> LabeledData:
    """Return distant groups of 2 or 3 spherical clusters that differ only in their variance."""
    n, d = _draw_integer(4000, 20_000, rng), _draw_integer(3, 12, rng)
    group_sizes = rng.integers(2, 4, size=rng.integers(2, 5))
    stds = rng.uniform(3, 5) ** -np.concatenate([np.arange(size) for size in group_sizes])
    means = np.repeat(rng.normal(0, 4, (len(group_sizes), d)), group_sizes, axis=0)
    labels = rng.choice(len(stds), n, p=rng.dirichlet(np.full(len(stds), 5)))
    return LabeledData(means[labels] + stds[labels, None] * rng.normal(size=(n, d)), labels)


def draw_hierarchical_clusters(rng: np.random.Generator) -> LabeledData:
    """Return the leaves of a random tree whose scale decreases 5 to 15 times at each level."""
    n, d, k = _draw_integer(5000, 20_000, rng), _draw_integer(2, 8, rng), rng.integers(12, 31)
    scale_ratio, max_depth = rng.uniform(5, 15), 5
    means, depths = [np.zeros(d)], [0]
    while len(means) < k:
        parent = rng.choice(np.flatnonzero(np.array(depths) < max_depth))
        mean, depth = means.pop(parent), depths.pop(parent)
        offset = 4 * scale_ratio ** -float(depth + 1) * _draw_directions(1, d, rng)[0]
        means += [mean - offset, mean + offset]
        depths += [depth + 1, depth + 1]
    stds = scale_ratio ** -np.array(depths, dtype=float)
    labels = rng.choice(k, n, p=rng.dirichlet(np.full(k, 5)))
    rows = np.array(means)[labels] + stds[labels, None] * rng.normal(size=(n, d))
    return LabeledData(rows, labels)


def draw_regression_clusters(rng: np.random.Generator) -> LabeledData:
    """Return linear regressions of the last column on predictors with one common distribution."""
    n, d, k = _draw_integer(3000, 15_000, rng), _draw_integer(3, 15, rng), rng.integers(3, 7)
    labels = rng.choice(k, n, p=rng.dirichlet(np.full(k, 5)))
    predictors = rng.normal(size=(n, d - 1))
    responses = np.einsum("ia,ia->i", predictors, rng.normal(size=(k, d - 1))[labels])
    responses += rng.uniform(0.03, 0.15) * rng.normal(size=n)
    return LabeledData(np.c_[predictors, responses], labels)


def draw_lattice_clusters(rng: np.random.Generator) -> LabeledData:
    """Return clusters on an oblique square lattice, with 1 to 6 noise dimensions of equal scale."""
    n, noise_count = _draw_integer(6000, 20_000, rng), rng.integers(1, 7)
    side_length, spacing = rng.integers(3, 7), rng.uniform(6, 9)
    labels = rng.integers(side_length**2, size=n)
    signal = spacing * np.c_[np.divmod(labels, side_length)] + rng.normal(size=(n, 2))
    rows = np.c_[signal, signal[:, 0].std() * rng.normal(size=(n, noise_count))]
    d = rows.shape[1]
    return LabeledData(rows @ np.linalg.qr(rng.normal(size=(d, d))).Q, labels)


def draw_background_clusters(rng: np.random.Generator) -> LabeledData:
    """Return 4 to 10 thin segments of unequal lengths, over a broad cluster with most rows."""
    n, d = _draw_integer(5000, 20_000, rng), _draw_integer(2, 5, rng)
    segment_count, background_weight = rng.integers(4, 11), rng.uniform(0.5, 0.8)
    segment_weights = (1 - background_weight) * rng.dirichlet(np.full(segment_count, 8))
    labels = rng.choice(segment_count + 1, n, p=np.r_[background_weight, segment_weights])
    means = np.r_[np.zeros((1, d)), rng.normal(0, 0.6, (segment_count, d))]
    axes = rng.uniform(0.4, 1.2, (segment_count, 1)) * _draw_directions(segment_count, d, rng)
    axial_offsets = np.r_[np.zeros((1, d)), axes][labels] * rng.normal(size=(n, 1))
    stds = np.where(labels == 0, 1, rng.uniform(0.01, 0.03))
    rows = means[labels] + axial_offsets + stds[:, None] * rng.normal(size=(n, d))
    return LabeledData(rows, labels)


HARD_FAMILIES = {
    "parallel": draw_parallel_clusters,
    "common factor": draw_common_factor_clusters,
    "crossing": draw_crossing_clusters,
    "nested": draw_nested_clusters,
    "rare": draw_rare_clusters,
    "flat": draw_flat_clusters,
    "concentric": draw_concentric_clusters,
    "hierarchical": draw_hierarchical_clusters,
    "regression": draw_regression_clusters,
    "lattice": draw_lattice_clusters,
    "background": draw_background_clusters,
}
