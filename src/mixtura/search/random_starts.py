"""Random initializations: k-means partitions under several feature scalings, or random rows.

With a noise component, k-means runs only on the rows in dense regions. Their density is estimated
from nearest-neighbor distances, after Byers and Raftery (1998).
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, cycle, islice

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import is_outside_box
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import PackedMixture, compute_outside_penalty
from mixtura.backends.protocol import Output
from mixtura.data.dataset import Dataset, InMemoryDataset
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.e_step import assign_rows
from mixtura.em.initialization import Initialization, initialize_from_statistics
from mixtura.em.loop import evaluate_initialization, run_em
from mixtura.em.problem import Problem
from mixtura.em.spec import ModelSpec
from mixtura.model.statistics import Statistics
from mixtura.model.structures import IDENTITY, STRUCTURES
from mixtura.search.initialization import (
    compute_partition_statistics,
    impute_rows,
    initialize_from_partition,
    initialize_single_gaussian,
)
from mixtura.search.kmeans import run_kmeans
from mixtura.search.projections import fill_whitened_columns, generate_least_kurtosis_projections
from mixtura.search.scoring import compute_penalized_score
from mixtura.search.tuning import (
    INITIAL_NOISE_FRACTION,
    INLIER_FRACTIONS,
    KURTOSIS_DIRECTION_ITERATIONS,
    LANDMARK_COUNT,
    MAX_TIED_FIT_COUNT,
    MIN_ROWS_PER_COLUMN,
    MIN_SCORE_GAIN,
    NEIGHBOR_RANK,
    SIGNIFICANT_GAIN,
    TIED_FIT_MAX_ITER,
    TIED_FIT_TOLERANCE_PER_ROW,
)

FEATURE_SCALE_COUNT = 2  # the number of scalings without whitening
MAX_SCALED_VALUE = 1e12  # Larger values are clipped, so that sums of squares are finite in float32.


def generate_initializations(
    problem: Problem, k: int, rng: np.random.Generator, first_scaling: int = 0
) -> Iterator[Initialization]:
    """Return an infinite iterator of initializations from k-means partitions into `k` clusters.

    The partitions cycle through the feature scalings, starting at index `first_scaling`. If
    `problem` has a noise component, the lowest-density rows are assigned to it, and the fraction of
    other rows cycles through `INLIER_FRACTIONS`.
    """
    if not problem.spec.has_noise:
        partitions = _generate_partitions(problem, k, rng, first_scaling)
        return (initialize_from_partition(problem, labels, k) for labels in partitions)
    density_order = argsort_by_knn_distance(problem, impute_rows(problem), rng)
    n = len(density_order)

    def generate_with_noise(inlier_fraction: float, scaling_index: int) -> Iterator[Initialization]:
        inlier_indices = density_order[: max(int(inlier_fraction * n), k)]
        inlier_problem = problem.with_dataset(problem.dataset.select_rows(inlier_indices))
        labels = np.full(n, k, np.intp)
        for inlier_labels in _generate_partitions(inlier_problem, k, rng, scaling_index):
            labels[inlier_indices] = inlier_labels
            yield initialize_from_partition(problem, labels, k)

    generators = [
        generate_with_noise(fraction, scaling_index)
        for scaling_index, fraction in enumerate(INLIER_FRACTIONS, first_scaling)
    ]
    return map(next, cycle(generators))


def initialize_from_kmeans(problem: Problem, k: int, rng: np.random.Generator) -> Initialization:
    """Return the best-scoring initialization from k-means with `k` clusters on `problem`.

    One partition is computed for each of the `FEATURE_SCALE_COUNT` feature scalings.
    """
    if problem.spec.has_noise:
        initializations = list(
            islice(generate_initializations(problem, k, rng), FEATURE_SCALE_COUNT)
        )
    else:
        initializations = [
            initialize_from_partition(problem, run_kmeans(dataset, k, rng), k)
            for dataset in _generate_scaled_datasets(problem, allow_whitening=False)
        ]
    results = [
        evaluate_initialization(problem, initialization) for initialization in initializations
    ]
    return max(results, key=partial(compute_penalized_score, problem))


def initialize_from_random_rows(
    problem: Problem, k: int, rng: np.random.Generator
) -> Initialization:
    """Return `k` components with distinct random rows as means, and the covariance of all rows."""
    rows = np.asarray(impute_rows(problem), np.float64)
    total_statistics = compute_partition_statistics(problem, 0, 1)
    indices_by_row: dict[bytes, int] = {}
    for i in rng.permutation(len(rows)):
        indices_by_row.setdefault(rows[i].tobytes(), i)
        if len(indices_by_row) == k:
            break
    mean_indices = np.resize(list(indices_by_row.values()), k)  # cycles if under k distinct rows
    counts = np.repeat(total_statistics.counts, k)
    statistics = Statistics(
        counts=counts,
        means=np.ascontiguousarray(rows[mean_indices]),
        scatter=np.repeat(total_statistics.scatter, k, axis=0),
        log_likelihood=0.0,
        entropy=0.0,
        noise_count=INITIAL_NOISE_FRACTION * counts.sum(),
    )
    return initialize_from_statistics(problem, statistics)


RANDOM_INITIALIZERS = {"kmeans": initialize_from_kmeans, "random": initialize_from_random_rows}


# Partitions under several feature scalings


def has_untestable_components(problem: Problem, k: int) -> bool:
    """Return whether the average of `k` components has too few rows to be split in two."""
    limits = problem.limits
    row_count = problem.dataset.total_weight / limits.duplication_factor
    return row_count < 2 * k * limits.min_component_rows or limits.has_too_few_rows(k)


def _generate_partitions(
    problem: Problem, k: int, rng: np.random.Generator, first_scaling: int
) -> Iterator[IntArray]:
    """Yield (n,) labels of `k` clusters indefinitely, cycling the scalings from `first_scaling`.

    Every second k-means partition is refined by EM with a tied covariance, which estimates a better
    distance metric and has few local optima. With few rows, EM with separate covariances cannot
    leave a partition, so the refined partition is the best of several.
    """
    n, d = problem.dataset.shape
    is_wide = n < MIN_ROWS_PER_COLUMN * d and not problem.structure.is_diagonal
    is_untestable = has_untestable_components(problem, k)
    fit_count = MAX_TIED_FIT_COUNT if is_wide or is_untestable else 1
    datasets = islice(cycle(_generate_scaled_datasets(problem)), first_scaling, None)
    partitions = (run_kmeans(dataset, k, rng) for dataset in datasets)
    for index in count(first_scaling):
        if index % 2 or is_untestable:
            tied_problem = _create_tied_problem(problem)
            yield _find_best_tied_partition(tied_problem, islice(partitions, fit_count), k)
        else:
            yield next(partitions)


def _find_best_tied_partition(
    tied_problem: Problem, partitions: Iterable[IntArray], k: int
) -> IntArray:
    """Return the (n,) labels of the best short run on `tied_problem` from `partitions`.

    The runs end once two of them reach the best score.
    """
    best = None
    best_score = -math.inf
    min_gain = TIED_FIT_TOLERANCE_PER_ROW * tied_problem.dataset.total_weight
    criteria = tied_problem.cap_iterations(StoppingCriteria(TIED_FIT_MAX_ITER, min_gain=min_gain))
    for labels in partitions:
        result = run_em(tied_problem, initialize_from_partition(tied_problem, labels, k), criteria)
        score = compute_penalized_score(tied_problem, result)
        if abs(score - best_score) < MIN_SCORE_GAIN:
            break
        if best is None or score > best_score:
            best = result
            best_score = score
    assert best is not None
    return assign_rows(tied_problem.dataset, best.pack_model(tied_problem))


def initialize_from_tied_fit(problem: Problem, initialization: Initialization) -> Initialization:
    """Return the partition of `initialization`, refined by EM with a tied covariance."""
    k = len(initialization.model.weights)
    labels = assign_rows(problem.dataset, initialization.pack_model(problem).without_noise)
    labels = _find_best_tied_partition(_create_tied_problem(problem), [labels], k)
    return initialize_from_partition(problem, labels, k)


def _create_tied_problem(problem: Problem) -> Problem:
    """Return `problem` unconstrained, with one covariance, which is diagonal for wide data."""
    n, d = problem.dataset.shape
    structure = problem.structure.to_simplest_equivalent(1, d)
    if n < MIN_ROWS_PER_COLUMN * d:
        structure = structure._replace(orientation=IDENTITY)
    spec = ModelSpec(structure, auto_regularize=problem.spec.auto_regularize)
    return problem.without_constraints().with_model(spec, pool_scatter=True)


def _generate_scaled_rows(problem: Problem, whiten: bool) -> Iterator[DataBlock]:
    """Yield the centered rows of `problem` under each feature scaling.

    The scalings are independent of the column units, and none is best for every dataset.
    Standardization shrinks the columns that separate the clusters, so the first scaling uses the
    within-cluster variance. If `whiten`, scalings are added for correlated columns: the
    projection onto the directions of low kurtosis, and whitening.
    """
    dataset = problem.dataset
    column_statistics = problem.column_statistics
    centered = dataset.read_block().rows - column_statistics.medians
    cluster_variances = column_statistics.distance_scales
    if problem.structure.is_spherical:
        cluster_variances = cluster_variances.mean()
    yield DataBlock(centered / np.sqrt(cluster_variances), missing_per_row=dataset.missing_per_row)

    if whiten:
        whitened = _whiten_rows(problem)
        if projections := list(_generate_multimodal_projections(whitened)):
            yield DataBlock(np.column_stack(projections))
        yield DataBlock(whitened.T)
    total_stds = np.sqrt(column_statistics.variances)
    yield DataBlock(centered / total_stds, missing_per_row=dataset.missing_per_row)


def _generate_multimodal_projections(whitened: FloatArray) -> Iterator[FloatArray]:
    """Yield the (n,) projections of the (d, n) `whitened` rows of significantly low kurtosis."""
    d, n = whitened.shape
    # The sample kurtosis has variance 24 / n, and the choice of a direction d degrees of freedom.
    max_kurtosis = 3 - math.sqrt(24 / n * (SIGNIFICANT_GAIN + 2 * d))
    for projections in generate_least_kurtosis_projections(whitened, KURTOSIS_DIRECTION_ITERATIONS):
        squares = np.square(projections)
        if not np.square(squares).mean() < max_kurtosis * squares.mean() ** 2:
            return
        yield projections


def has_multimodal_projection(problem: Problem) -> bool:
    """Return whether the rows of `problem` have a significantly low kurtosis in some direction."""
    if not _can_whiten(problem):
        return False
    return next(_generate_multimodal_projections(_whiten_rows(problem)), None) is not None


def _can_whiten(problem: Problem) -> bool:
    n, d = problem.dataset.shape
    return n > MIN_ROWS_PER_COLUMN * d and not problem.structure.get_layout(d).is_diagonal


def _whiten_rows(problem: Problem) -> FloatArray:
    """Return the (d, n) float32 rows of `problem`, whitened by their covariance and imputed."""
    gaussian_problem = problem.without_constraints().with_model(ModelSpec(STRUCTURES["VVV"]))
    gaussian = initialize_single_gaussian(gaussian_problem)
    rows = np.asarray(impute_rows(problem), np.float64)
    columns = np.empty(rows.shape[::-1], np.float32)
    model = gaussian.model
    fill_whitened_columns(rows, model.means[0], model.precision_cholesky[0], columns)
    return columns


def _generate_scaled_datasets(problem: Problem, allow_whitening: bool = True) -> Iterator[Dataset]:
    """Yield the float32 input of k-means under each feature scaling that suits `problem`."""
    dataset = problem.dataset.load_into_memory()
    for block in _generate_scaled_rows(problem, allow_whitening and _can_whiten(problem)):
        rows = np.empty(block.rows.shape, np.float32)
        np.clip(block.rows, -MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=rows)
        yield InMemoryDataset(
            DataBlock(rows, None, dataset.weights, block.missing_per_row),
            dtype=rows.dtype,
            pool=dataset.pool,
            missing_per_row=block.missing_per_row,
        )


# Nearest-neighbor density


def argsort_by_knn_distance(
    problem: Problem, rows: FloatArray, rng: np.random.Generator
) -> IntArray:
    """Return the indices of the imputed `rows` by ascending k-nearest-neighbor distance.

    Neighbors are searched among at most `LANDMARK_COUNT` random rows.
    """
    landmark_indices = rng.choice(len(rows), min(LANDMARK_COUNT, len(rows)), replace=False)
    rank = min(NEIGHBOR_RANK, len(landmark_indices) - 1)
    distances = _compute_landmark_distances(problem, rows, landmark_indices)
    knn_distances = np.partition(distances, rank)[:, rank]
    noise_box = problem.constraints.noise_box
    if compute_outside_penalty(noise_box):
        # Rows outside the noise box are a distant cluster, which may have no landmark.
        knn_distances[is_outside_box(problem.dataset.read_block().rows, noise_box)] = -np.inf
    return np.argsort(knn_distances, kind="stable")


def argsort_by_distance_to_mode(problem: Problem, rng: np.random.Generator) -> IntArray:
    """Return the row indices of `problem`, by ascending distance from its highest-density row."""
    rows = impute_rows(problem)
    mode_indices = argsort_by_knn_distance(problem, rows, rng)[:1]
    distances = _compute_landmark_distances(problem, rows, mode_indices)
    return np.argsort(distances[:, 0], kind="stable")


def _compute_landmark_distances(
    problem: Problem, rows: FloatArray, landmark_indices: IntArray
) -> FloatArray:
    """Return half the squared distances of `rows` from the rows at `landmark_indices`.

    The shape is (n, landmarks). Columns are scaled by their within-cluster standard deviations.
    """
    centers = np.ascontiguousarray(rows[landmark_indices])
    inverse_stds = problem.column_statistics.distance_scales**-0.5
    packed_model = PackedMixture(
        centers=centers,
        precision_cholesky=np.tile(inverse_stds, (len(centers), 1, 1)).astype(rows.dtype),
        biases=0 * centers,
        log_normalizers=np.zeros(len(centers)),
    )
    block = DataBlock(rows)
    log_joint: FloatArray = select_backend(block, packed_model).evaluate_rows(
        block, packed_model, Output.LOG_JOINT
    )
    return -log_joint
