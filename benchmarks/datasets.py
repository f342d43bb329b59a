"""Synthetic and public data."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

PATCH_SIDES = {"pixels": 1, "patches": 4}
MAX_COLUMNS = 20
MAX_COMPONENTS = 25
MAX_ITERATION_COST = 4e6  # n k (d + 8), which is about proportional to scikit-learn's time.


class Parameters(NamedTuple):
    """The parameters of a Gaussian mixture."""

    weights: np.ndarray  # (k,)
    means: np.ndarray  # (k, d)
    covariances: np.ndarray  # (k, d, d), or (k, d) variances for a diagonal structure.


def draw_anisotropic_mixture(
    d: int, k: int, mean_scale: float, seed: int, diagonal: bool = False
) -> Parameters:
    """Return a random mixture of `k` anisotropic Gaussians in `d` dimensions.

    The norm of each mean is about `mean_scale`. If `diagonal` is true, the covariances are (k, d)
    variances.
    """
    rng = np.random.default_rng(seed)
    factors = np.eye(d) + 0.4 * rng.normal(size=(k, d, d)) / np.sqrt(d)
    covariances = np.square(factors).sum(axis=2) if diagonal else factors @ factors.mT
    means = rng.normal(size=(k, d)) * mean_scale / np.sqrt(d)
    return Parameters(rng.dirichlet(np.full(k, 10.0)), means, covariances)


def draw_unbalanced_mixture(d: int, k: int, mean_scale: float, seed: int) -> Parameters:
    """Return a random mixture of `k` Gaussians in `d` dimensions, with unbalanced weights.

    Weights and covariances vary more than in `draw_anisotropic_mixture`. The means are about 1.4 ×
    `mean_scale` standard deviations apart.
    """
    rng = np.random.default_rng(seed)
    factors = np.eye(d) + 0.5 * rng.normal(size=(k, d, d)) / np.sqrt(d)
    covariances = factors @ factors.mT + 0.2 * np.eye(d)
    means = rng.normal(size=(k, d)) * mean_scale / np.sqrt(d)
    return Parameters(rng.dirichlet(np.full(k, 5.0)), means, covariances)


def sample_mixture(parameters: Parameters, n: int, seed: int) -> np.ndarray:
    """Return (n, d) draws from the mixture with `parameters`."""
    from mixtura import Mixture

    return Mixture(*parameters).sample(n, seed)


def sample_spherical_clusters(
    n: int, d: int, k: int, mean_std: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, d) rows of unit-variance clusters, and their (k, d) means ~ N(0, `mean_std`²)."""
    means = rng.normal(size=(k, d)) * mean_std
    return means[rng.integers(k, size=n)] + rng.normal(size=(n, d)), means


def sample_image_patches(n: int, side: int, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 3 × `side`²) RGB patches of scikit-learn's two sample images.

    Uniform noise dequantizes the values. Otherwise a peer's components would collapse.
    """
    from sklearn.datasets import load_sample_images

    images = np.array(load_sample_images().images)
    patches = np.lib.stride_tricks.sliding_window_view(images, (side, side), (1, 2))
    indices = rng.integers(patches.shape[:3], size=(n, 3))
    X = patches[tuple(indices.T)].reshape(n, -1)
    return X + rng.random(X.shape)


def add_missing_values(X: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a copy of `X`, in the same memory layout, with `fraction` of its values NaN."""
    X = X.copy("K")
    X[np.random.default_rng(seed).random(X.shape) < fraction] = np.nan
    return X


def read_csv(path: Path) -> np.ndarray:
    """Return the complete rows of the CSV file `path` as an (n, d) float64 array.

    The header row is omitted, and so is the last column if its name is "label".
    """
    header, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
    d = len(header) - 1 if header[-1] == "label" else len(header)
    return np.array([row[:d] for row in rows if row and all(row[:d])], dtype=np.float64)


@dataclass(frozen=True)
class MixtureFamily:
    """A distribution over mixtures, with controlled overlap, shape and balance."""

    separation: float = 5  # The minimum Mahalanobis distance of two means.
    max_axis_ratio: float = 1.5  # Between two axes of a component.
    max_radius_ratio: float = 1  # Between two components.
    max_unit_ratio: float = 1  # Between the scales of two columns.
    max_weight_ratio: float = 2
    has_rare_component: bool = False  # If True, one component has the minimum number of rows.
    row_range: tuple[int, int] = (200, 50_000)

    def draw_sizes(self, rng: np.random.Generator) -> tuple[int, int, int]:
        """Return (n, d, k) within `MAX_ITERATION_COST`. n and d are log-uniform, k is uniform."""
        min_rows, max_rows = self.row_range
        log_lower = np.log([min_rows, 1])
        log_upper = np.log([max_rows, MAX_COLUMNS + 1])
        while True:
            n, d = map(int, np.exp(rng.uniform(log_lower, log_upper)))
            k = int(rng.integers(2, MAX_COMPONENTS, endpoint=True))
            if n >= 2 * k * _compute_min_rows(d) and n * k * (d + 8) <= MAX_ITERATION_COST:
                return n, d, k

    def draw_dataset(
        self, n: int, d: int, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Parameters]:
        """Return (n, d) shuffled rows, and the parameters of the mixture that generated them."""
        weights = _draw_scales(self.max_weight_ratio, k, rng)
        if self.has_rare_component:
            weights[0] = 0
        min_rows = _compute_min_rows(d)
        counts = min_rows + rng.multinomial(n - k * min_rows, weights / weights.sum())

        radii = _draw_scales(self.max_radius_ratio, (k, 1, 1), rng)
        axis_lengths = radii * _draw_scales(self.max_axis_ratio, (k, 1, d), rng)
        factors = np.linalg.qr(rng.normal(size=(k, d, d))).Q * axis_lengths
        means = _draw_separated_means(factors @ factors.mT, self.separation, rng)
        column_scales = _draw_scales(self.max_unit_ratio, d, rng)
        means = means * column_scales
        factors = factors * column_scales[:, None]

        clusters = [means[j] + rng.normal(size=(counts[j], d)) @ factors[j].T for j in range(k)]
        X = np.concatenate(clusters)[rng.permutation(n)]
        return X, Parameters(counts / n, means, factors @ factors.mT)


def _compute_min_rows(d: int) -> int:
    return 5 * (d + 2)  # A component with fewer than d + 2 rows is classified as spurious.


def _draw_scales(
    max_ratio: float, size: int | tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return log-uniform factors with shape `size`, between 1/√`max_ratio` and √`max_ratio`."""
    return max_ratio ** rng.uniform(-0.5, 0.5, size)


def _draw_separated_means(
    covariances: np.ndarray, separation: float, rng: np.random.Generator
) -> np.ndarray:
    """Return (k, d) means with pairwise Mahalanobis distances of at least `separation`.

    Each distance uses the average of the pair's `covariances`. The rejection sampler increases its
    proposal variance gradually, so the distance between neighbors is close to `separation`.
    """
    k, d, _ = covariances.shape
    means = np.zeros((k, d))
    for j in range(1, k):
        precisions = np.linalg.inv((covariances[:j] + covariances[j]) / 2)
        proposal_std = 0.1
        min_squared_distance = 0.0
        while min_squared_distance < separation**2:
            means[j] = proposal_std * rng.normal(size=d)
            deltas = means[:j] - means[j]
            min_squared_distance = np.einsum("ia,iab,ib->i", deltas, precisions, deltas).min()
            proposal_std *= 1.05
    return means
