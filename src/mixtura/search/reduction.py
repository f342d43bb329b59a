"""Low-dimensional coordinates of wide rows, in which k-means can find their clusters."""

import math

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.em.problem import Problem
from mixtura.model.factors import sum_squares
from mixtura.search.random_starts import MAX_SCALED_VALUE

# The number of principal components that are computed is base + per-component × k, up to a maximum.
BASE_DIMENSION = 16
DIMENSIONS_PER_COMPONENT = 6
MAX_DIMENSION = 128
POWER_ITERATIONS = 2  # of the randomized range finder (Halko, Martinsson and Tropp 2011)
MAX_ROW_NORM_RATIO = 10.0  # to the median norm. Farther rows would each take a principal axis.

MIN_NEIGHBOR_COUNT = 4
MAX_NEIGHBOR_COUNT = 10
ROWS_PER_NEIGHBOR = 4  # in an average component
DIFFUSION_STEPS = 10
DIFFUSION_DIMENSION = 24
MIN_LANDMARK_COUNT = 1000  # of the rows that can be a neighbor
LANDMARKS_PER_COMPONENT = 150
SIMILARITIES_PER_TASK = 2**18


def _standardize_rows(problem: Problem) -> FloatArray:
    """Return the centered float32 rows in units of the within-cluster standard deviations."""
    statistics = problem.column_statistics
    rows = problem.dataset.read_block().rows
    scales = (statistics.distance_scales**-0.5).astype(rows.dtype)
    scaled = rows - statistics.medians.astype(rows.dtype)
    scaled *= scales
    scaled = scaled.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled)
    scaled = scaled.astype(np.float32, copy=False)
    if problem.dataset.missing_per_row:
        is_missing = np.isnan(scaled)
        scaled[is_missing] = 0
        # Inner products between rows are then unbiased, however many values each lacks.
        scaled /= np.maximum(1 - is_missing.mean(1, np.float32, keepdims=True), 0.1)
    norms = np.sqrt(sum_squares(scaled))
    max_norm = MAX_ROW_NORM_RATIO * max(float(np.median(norms)), math.sqrt(rows.shape[1]))
    is_far = norms > max_norm
    scaled[is_far] *= (max_norm / norms[is_far])[:, None]
    scaled -= scaled.mean(0)
    return scaled


def _orthonormalize_columns(columns: FloatArray) -> FloatArray:
    """Return nearly orthonormal columns that span `columns`, by two matrix products."""
    precise = columns.astype(np.float64)
    gram = precise.T @ precise
    gram.flat[:: len(gram) + 1] += 1e-13 * gram.trace() + 1e-300
    return (precise @ np.linalg.inv(np.linalg.cholesky(gram)).T).astype(columns.dtype)


def compute_principal_coordinates(problem: Problem, k: int, rng: np.random.Generator) -> FloatArray:
    """Return the (n, r) float32 coordinates of the rows of `problem` on their principal axes.

    The axes are those above the spectrum of the noise, and at least `k` if there are as many.
    """
    rows = _standardize_rows(problem)
    n, d = rows.shape
    dimension = min(BASE_DIMENSION + DIMENSIONS_PER_COMPONENT * k, MAX_DIMENSION)
    coordinates = rows
    if dimension < d:
        basis = rng.standard_normal((d, min(dimension, n)), np.float32)
        for _ in range(POWER_ITERATIONS):
            basis = _orthonormalize_columns(rows.T @ _orthonormalize_columns(rows @ basis))
        coordinates = rows @ basis
    precise = coordinates.astype(np.float64)
    eigenvalues, axes = np.linalg.eigh(precise.T @ precise)
    eigenvalues, axes = eigenvalues[::-1], axes[:, ::-1]
    count = len(eigenvalues)
    if dimension < d:
        # The noise variance given the preceding axes, and the Marchenko-Pastur edge for it.
        ranks = np.arange(count)
        remainders = float(sum_squares(rows).sum(dtype=np.float64)) - eigenvalues.cumsum()
        variances = (remainders + eigenvalues) / np.maximum((n - 1 - ranks) * (d - ranks), 1)
        is_noise = eigenvalues < variances * (math.sqrt(n) + math.sqrt(d)) ** 2
        count = max(int(np.r_[is_noise, True].argmax()), min(k, count))
    return coordinates @ axes[:, :count].astype(np.float32)


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Return the float32 `vectors` with unit length, except those that are zero."""
    normalized: FloatArray = vectors / (np.sqrt(sum_squares(vectors))[:, None] + np.float32(1e-30))
    return normalized


def _find_neighbors(problem: Problem, directions: FloatArray, landmarks: IntArray) -> IntArray:
    """Return the (m, n) indices of each row's nearest landmark in each of m sets of `landmarks`.

    For random sets, these are nearly its m nearest neighbors, and much faster to find.
    """
    set_count, set_size = landmarks.shape
    columns = np.ascontiguousarray(directions[landmarks.ravel()].T)
    size = max(SIMILARITIES_PER_TASK // landmarks.size, 64)

    def search_rows(start: int) -> IntArray:
        similarities = directions[start : start + size] @ columns
        positions = similarities.reshape(-1, set_count, set_size).argmax(2)
        return np.take_along_axis(landmarks, positions.T, 1)

    starts = range(0, len(directions), size)
    return np.concatenate(problem.dataset.pool.map_items(search_rows, starts), axis=1)


def compute_diffusion_coordinates(
    problem: Problem, coordinates: FloatArray, k: int, rng: np.random.Generator
) -> FloatArray:
    """Return float32 unit vectors that are nearly equal within each of about `k` clusters.

    Random vectors are repeatedly averaged over each row's nearest neighbors, by the angle between
    their `coordinates` (power iteration clustering; Lin and Cohen 2010). This separates clusters
    that differ only in their factors, because a row's neighbors share its subspace.
    """
    n = len(coordinates)
    count = min(max(n // (ROWS_PER_NEIGHBOR * k), MIN_NEIGHBOR_COUNT), MAX_NEIGHBOR_COUNT, n)
    set_size = min(n, max(MIN_LANDMARK_COUNT, LANDMARKS_PER_COMPONENT * k)) // count
    landmarks = rng.permutation(n)[: count * set_size]
    neighbors = _find_neighbors(problem, normalize_rows(coordinates), landmarks.reshape(count, -1))
    landmark_neighbors = neighbors[:, landmarks]
    vectors = np.zeros((n, DIFFUSION_DIMENSION), np.float32)
    vectors[landmarks] = rng.standard_normal((len(landmarks), DIFFUSION_DIMENSION), np.float32)
    for _ in range(DIFFUSION_STEPS - 1):
        vectors[landmarks] = vectors.take(landmark_neighbors, 0).sum(0)
    vectors = vectors.take(neighbors, 0).sum(0)
    return normalize_rows(vectors - vectors.mean(0))
