"""The initializations that an estimator's `*_init` parameters and `init_params` specify."""

import os
from dataclasses import dataclass
from functools import cache
from threading import Lock

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin
from threadpoolctl import ThreadpoolController

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.distribution.mixture import Mixture
from mixtura.em.initialization import Initialization, initialize_from_statistics
from mixtura.em.problem import Problem
from mixtura.fitting.prior import Prior
from mixtura.model.layouts import (
    compute_precision_cholesky,
    get_matrix_layout,
    to_covariance_arguments,
)
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics, create_empty_statistics
from mixtura.model.student import INITIAL_DEGREES_OF_FREEDOM
from mixtura.search.initialization import (
    compute_partition_statistics,
    initialize_from_labels,
    select_fitted_columns,
)

SKLEARN_INIT_METHODS = ("kmeans", "k-means++", "random", "random_from_data")
# Below this many multiply-adds per k-means iteration, thread startup is not amortized.
MIN_THREADED_FLOPS = 2**17

_KMEANS_LOCKS: dict[int, Lock] = {}  # Keyed by process ID, because a fork can copy a held lock.
_get_threadpool_controller = cache(ThreadpoolController)


@dataclass(frozen=True)
class InitialParameters:
    """Initial values over all input columns. A value that is not specified is None."""

    weights: FloatArray | None = None  # (k,)
    means: FloatArray | None = None  # (k, d)
    covariances: FloatArray | None = None  # (k, stored_rows, d)
    degrees_of_freedom: FloatArray | None = None  # (k,) Used only by the t family.
    prior: Prior | None = None  # The filled prior of the search that estimated the values.

    @property
    def is_empty(self) -> bool:
        return self.weights is None and self.means is None and self.covariances is None

    @property
    def has_units(self) -> bool:
        """Whether a value depends on the units of the columns."""
        return self.means is not None or self.covariances is not None

    @property
    def is_complete(self) -> bool:
        return not (self.weights is None or self.means is None or self.covariances is None)

    def build_mixture(self, problem: Problem) -> Mixture:
        """Return the values as the `init` of the factor model `problem`. `means` must be specified.

        The defaults are those of `build_initialization`.
        """
        assert self.means is not None
        k, d = self.means.shape
        covariances = self.covariances
        if covariances is None:
            covariances = np.ones((k, 1, d))
            columns = problem.dataset.column_indices
            covariances[..., slice(None) if columns is None else columns] = (
                problem.column_statistics.distance_scales
            )
        return Mixture(
            np.full(k, 1 / k) if self.weights is None else self.weights / self.weights.sum(),
            self.means,
            **to_covariance_arguments(covariances),
            degrees_of_freedom=self.degrees_of_freedom,
        )

    def build_initialization(
        self, problem: Problem, fallback: Initialization | None
    ) -> Initialization:
        """Return an initialization for `problem`, with unspecified values taken from `fallback`.

        `fallback` may be None if `means` is specified. The weights then default to 1/k, and the
        covariances to the robust variances of the columns.
        """
        if fallback and self.is_empty:
            return fallback
        weights, means, covariances = select_fitted_columns(
            problem, self.weights, self.means, self.covariances
        )
        k = len(fallback.model.means if fallback else means)
        if weights is None:
            weights = fallback.model.weights if fallback else np.full(k, 1 / k)
        if fallback and means is None:
            means = fallback.model.means
        if fallback and covariances is None:
            covariances = fallback.model.covariances
        elif covariances is None:
            covariances = _create_default_covariances(problem, k)
        model = FactorizedParameters(
            weights=weights,
            means=np.ascontiguousarray(means),
            covariances=covariances,
            precision_cholesky=compute_precision_cholesky(covariances),
        )
        if problem.spec.is_student:
            degrees_of_freedom = self.degrees_of_freedom
            if degrees_of_freedom is None:
                degrees_of_freedom = np.full(k, INITIAL_DEGREES_OF_FREEDOM)
            model = model._replace(degrees_of_freedom=np.array(degrees_of_freedom))
        return Initialization(model, problem.limits.create_regularizer(k), reinitialization_count=0)


def _create_default_covariances(problem: Problem, k: int) -> FloatArray:
    variances = problem.column_statistics.distance_scales
    if problem.structure.is_spherical:
        variances = np.full(len(variances), variances.mean())
    covariances = np.empty(problem.get_covariance_shape(k))
    covariances[:] = get_matrix_layout(covariances).from_diagonals(variances)
    return covariances


@dataclass(frozen=True)
class SklearnInitializer:
    """The `SKLEARN_INIT_METHODS`, which consume the same random numbers as in scikit-learn."""

    init_params: str
    rows: FloatArray  # (n, d) All input columns, without missing values.
    random_state: np.random.RandomState
    sklearn_compatible: bool  # Whether to reproduce scikit-learn's initial tied covariance.

    def draw_initialization(self, problem: Problem, k: int) -> Initialization:
        """Return the next random initialization of `k` components for `problem`."""
        if self.init_params == "random":
            responsibilities = self.random_state.uniform(size=(len(self.rows), k))
            return _initialize_from_responsibilities(problem, responsibilities)
        # With errors, a covariance of zero is a fixed point of EM.
        if self.init_params == "kmeans" or problem.dataset.has_errors:
            return initialize_from_labels(problem, self.draw_labels(problem, k), k)
        return self._initialize_from_centers(problem, self._draw_centers(problem, k))

    def draw_labels(self, problem: Problem, k: int) -> IntArray:
        """Return the next random partition of the rows of `problem` into `k` components."""
        if self.init_params == "random":
            return self.random_state.permutation(len(self.rows)) % k
        if self.init_params == "kmeans":
            weights = problem.dataset.load_into_memory().weights
            thread_count = problem.dataset.pool.thread_count
            return compute_kmeans_labels(self.rows, weights, k, self.random_state, thread_count)
        return np.asarray(pairwise_distances_argmin(self.rows, self._draw_centers(problem, k)))

    def _draw_centers(self, problem: Problem, k: int) -> FloatArray:
        """Return `k` of the rows, for "k-means++" or "random_from_data"."""
        rows = self.rows
        weights = problem.dataset.load_into_memory().weights
        random_state = self.random_state
        if self.init_params == "k-means++":
            centers, _ = kmeans_plusplus(rows, k, sample_weight=weights, random_state=random_state)
        else:
            probabilities = None if weights is None else weights / weights.sum()
            centers = rows[random_state.choice(len(rows), k, replace=False, p=probabilities)]
        return np.asarray(centers)

    def _initialize_from_centers(self, problem: Problem, centers: FloatArray) -> Initialization:
        """Return the initialization from an M-step with one row of `centers` per component."""
        k = len(centers)
        structure = problem.structure
        statistics = create_empty_statistics(problem.get_covariance_shape(k))
        statistics.counts[:] = 1
        statistics.means[:] = _project_rows(problem, centers)
        if self.sklearn_compatible and structure.is_tied and not structure.is_diagonal:
            # scikit-learn's tied scatter is XᵀX − Σ Nₖ μₖ μₖᵀ, where X includes unassigned rows.
            rows = _project_rows(problem, np.asarray(self.rows, np.float64))
            statistics.scatter[0] = rows.T @ rows - statistics.means.T @ statistics.means
        initialization = initialize_from_statistics(problem, statistics)
        initialization.model.weights[:] *= k / problem.dataset.total_weight
        return initialization


def _project_rows(problem: Problem, rows: FloatArray) -> FloatArray:
    """Return the columns of `rows` that `problem` fits."""
    column_indices = problem.dataset.column_indices
    return rows if column_indices is None else rows[:, column_indices]


def _initialize_from_responsibilities(
    problem: Problem, responsibilities: FloatArray
) -> Initialization:
    """Return the initialization from an M-step on the unnormalized (n, k) `responsibilities`."""
    dataset = problem.dataset.load_into_memory()
    row_weights = 1 if dataset.weights is None else dataset.weights
    row_scales = row_weights / responsibilities.sum(1)
    component_statistics = []
    for column in responsibilities.T:
        weighted = problem.with_dataset(dataset.replace_arrays(weights=column * row_scales))
        component_statistics.append(compute_partition_statistics(weighted, 0, 1))
    statistics = Statistics(
        counts=np.concatenate([component.counts for component in component_statistics]),
        means=np.concatenate([component.means for component in component_statistics]),
        scatter=np.concatenate([component.scatter for component in component_statistics]),
        log_likelihood=0.0,
        entropy=0.0,
    )
    return initialize_from_statistics(problem, statistics)


def compute_kmeans_labels(
    rows: FloatArray,
    weights: FloatArray | None,
    k: int,
    random_state: np.random.RandomState,
    thread_count: int,
) -> IntArray:
    """Return the (n,) labels from scikit-learn's `KMeans` with `k` clusters on the weighted `rows`.

    The function is thread-safe and fork-safe. Calls are serialized, because each call changes and
    then restores the BLAS thread limit. GNU OpenMP keeps a worker pool for each calling thread, so
    after a fork the main thread would deadlock on its parent's workers. Therefore k-means runs on
    the calling thread only if it is single-threaded.
    """
    if rows.size * k < MIN_THREADED_FLOPS:
        thread_count = 1

    def run_kmeans() -> IntArray:
        with _KMEANS_LOCKS.setdefault(os.getpid(), Lock()):
            openmp = _get_threadpool_controller().select(user_api="openmp")
            with openmp.limit(limits=thread_count):
                kmeans = KMeans(k, n_init=1, random_state=random_state)
                kmeans.fit(rows, sample_weight=weights)
        return np.asarray(kmeans.labels_, np.intp)

    with ThreadPool(1) as pool:
        return pool.run_interruptibly(run_kmeans, thread_count > 1)
