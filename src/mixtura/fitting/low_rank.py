"""The fit drivers that avoid d by d matrices: for factor models, and for wide data."""

from functools import partial

import numpy as np

from mixtura._utils.blas import limit_blas_threads
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import IntArray
from mixtura._utils.records import replace
from mixtura.backends.factor_distances import compute_distances
from mixtura.backends.packing import pack_parameters
from mixtura.backends.reference import compute_latent_scales
from mixtura.distribution.mixture import Mixture
from mixtura.em.e_step import assign_rows
from mixtura.em.factor_run import (
    COLUMNS_PER_ADDED_FACTOR,
    MIN_WIDE_COLUMNS,
    FactorState,
    adapt_model,
    create_diagonal_parameters,
    resize_factors,
    run_factor_em,
)
from mixtura.em.final_run import run_to_convergence
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.loop import evaluate_initialization
from mixtura.em.problem import Problem
from mixtura.em.row_span import StudentTails, run_row_span_em
from mixtura.fitting.config import FitConfig
from mixtura.model.factors import join_factors
from mixtura.model.layouts import compute_precision_cholesky, has_factor_layout, to_full_matrices
from mixtura.model.structures import STRUCTURES
from mixtura.search.factor_starts import (
    SEARCH_FACTOR_COUNT,
    assign_to_components,
    choose_search_rank,
    create_factor_problem,
    draw_search_sample,
    fix_partition,
    initialize_factors,
    read_labels,
    release_weights,
    search_single_component,
)
from mixtura.search.initialization import initialize_from_labels
from mixtura.search.low_rank import EMBEDDING_COUNT, search_factor_mixture
from mixtura.search.precision import run_in_float32
from mixtura.search.random_starts import RANDOM_INITIALIZERS

MAX_ROW_SPAN_VALUES = 2**24  # of the rows, which are copied, if they exceed the matrices
MAX_WIDE_ROWS_PER_COLUMN = 10  # in an average component


def is_wide_shape(row_count: float, d: int, k: int) -> bool:
    """Return whether `d` columns are many, and `row_count` rows are few for `k` components."""
    return d >= MIN_WIDE_COLUMNS and row_count < MAX_WIDE_ROWS_PER_COLUMN * k * d


def is_wide(problem: Problem, k: int) -> bool:
    """Return `is_wide_shape` for the distinct rows of `problem`, and `k` components."""
    row_count = problem.dataset.total_weight / problem.limits.duplication_factor
    return is_wide_shape(row_count, problem.dataset.shape[1], k)


def supports_factors(problem: Problem) -> bool:
    """Return whether a factor model can be fitted to the rows and constraints of `problem`."""
    spec = problem.spec
    return not (spec.is_variational or spec.constraints.fixed or problem.dataset.has_inexact_values)


def can_use_row_span(problem: Problem, k: int) -> bool:
    """Return whether `k` full covariances of `problem` are fitted by `run_row_span_em`."""
    n, d = problem.dataset.shape
    spec = problem.spec
    is_shrunk = spec.auto_regularize if spec.shrinkage is None else spec.shrinkage > 0
    is_full = problem.structure == STRUCTURES["VVV"] or (
        k == 1 and not problem.structure.is_diagonal
    )
    is_batch = problem.max_iter > 0 and not problem.sgd
    has_diagonal_addend = spec.ridge or problem.dataset.missing_per_row
    # With more rows the rank is full, but one eigendecomposition still gives both ν and Σ⁻¹.
    is_small = n <= k * d or (n * d <= MAX_ROW_SPAN_VALUES and not spec.is_student)
    return is_full and is_shrunk and is_batch and is_small and not has_diagonal_addend


def _get_given_labels(problem: Problem, config: FitConfig) -> IntArray | int | None:
    """Return the initial labels as for `fix_partition`. `_needs_search` must be False."""
    if isinstance(config.init, np.ndarray):
        return config.init
    return None if problem.constraints.is_fully_labeled else 0


def _needs_search(problem: Problem, config: FitConfig) -> bool:
    """Return whether neither `config.init` nor labels nor k = 1 determine the initialization."""
    is_single = config.k == 1 and not problem.spec.has_noise
    return isinstance(config.init, str) and not (is_single or problem.constraints.is_fully_labeled)


def _search_sample(
    problem: Problem, config: FitConfig, rng: np.random.Generator
) -> tuple[Problem, FactorState, IntArray]:
    """Return a sample of the factor `problem`, and the best state and partition on it."""
    sample = draw_search_sample(problem, config.k, rng)
    start_count = config.starts or (
        config.min_starts if config.min_starts > EMBEDDING_COUNT else None
    )
    search = partial(search_factor_mixture, k=config.k, start_count=start_count, rng=rng)
    return sample, *run_in_float32(search, sample)


# Factor models


def _initialize_from_mixture(
    problem: Problem, init: Mixture, rng: np.random.Generator
) -> FactorState:
    """Return `init` in the fitted columns of `problem`. Other covariances keep their variances."""
    columns = problem.dataset.column_indices
    if columns is not None:
        init = init.marginal(columns.tolist())
    factor_count = choose_search_rank(problem, len(init.weights))
    parameters = create_diagonal_parameters(
        problem, np.array(init.weights), np.array(init.means), init.variances, factor_count, rng
    )
    if problem.spec.is_student and init.degrees_of_freedom is not None:
        parameters = parameters._replace(degrees_of_freedom=np.array(init.degrees_of_freedom))
    if bool(init.noise_weight) != problem.spec.has_noise:
        parameters = release_weights(problem, parameters)
    if init.loadings is not None:
        assert init.specific_variances is not None
        factor_count = problem.spec.factor_count or init.loadings.shape[2]
        covariances = join_factors(init.specific_variances, init.loadings.mT)
        parameters = parameters._replace(covariances=covariances)
    return FactorState(resize_factors(parameters, factor_count, rng), factor_count)


def _choose_initial_rank(
    problem: Problem, labels: IntArray | int | None, state: FactorState, rng: np.random.Generator
) -> FactorState:
    """Return `state`, with its rank chosen on the fixed partition `labels` if that is necessary.

    In few columns, superfluous factors would absorb specific variances, and then appear necessary.
    With too few factors, EM would trade the clusters for slices along the others.
    """
    max_count = problem.dataset.shape[1] // COLUMNS_PER_ADDED_FACTOR
    if problem.spec.factor_count or state.factor_count <= min(max_count, SEARCH_FACTOR_COUNT - 1):
        return state
    factor_count = min(state.factor_count, max(max_count, 1))
    state = adapt_model(
        fix_partition(problem, labels), state._replace(factor_count=factor_count), rng
    )
    return state._replace(parameters=release_weights(problem, state.parameters))


def _initialize_factor_model(
    problem: Problem, config: FitConfig, rng: np.random.Generator
) -> FactorState:
    """Return the state that `config.init` specifies for the factor `problem`."""
    k = config.k
    if isinstance(config.init, Mixture):
        return _initialize_from_mixture(problem, config.init, rng)
    if k == 1 and problem.spec.factor_count and problem.max_iter and not problem.spec.has_noise:
        return search_single_component(draw_search_sample(problem, k, rng), config.starts, rng)
    if not _needs_search(problem, config):
        labels = _get_given_labels(problem, config)
    elif config.init == "search":
        problem, state, labels = _search_sample(problem, config, rng)
        return _choose_initial_rank(problem, labels, state, rng)
    else:
        assert isinstance(config.init, str)
        problem = draw_search_sample(problem, k, rng)
        initialization = RANDOM_INITIALIZERS[config.init](problem, k, rng)
        labels = assign_rows(problem.dataset, initialization.pack_model(problem))
    state = initialize_factors(problem, labels, k, choose_search_rank(problem, k), rng)
    return _choose_initial_rank(problem, labels, state, rng)


@limit_blas_threads()
def fit_factor_model(problem: Problem, config: FitConfig, rng: np.random.Generator) -> EMResult:
    """Return the converged mixture of factor analyzers for `problem`, as `config` specifies."""
    state = _initialize_factor_model(problem, config, rng)
    has_given_factors = isinstance(config.init, Mixture) and config.init.loadings is not None
    if problem.max_iter and not has_given_factors:
        state = run_in_float32(partial(adapt_model, state=state, rng=rng), problem)
    return run_factor_em(problem, state, config.tol)


# Other covariances of wide data


def is_wide_fit(problem: Problem, config: FitConfig) -> bool:
    """Return whether `fit_wide_model` solves `problem` under `config`."""
    k = config.k
    if problem.structure.is_diagonal or not (is_wide(problem, k) and supports_factors(problem)):
        return False
    if _needs_search(problem, config):
        return isinstance(config.init, str) and config.init == "search"
    return can_use_row_span(problem, k) and not isinstance(config.init, Mixture)


def _estimate_tails(
    problem: Problem, labels: IntArray, k: int, rng: np.random.Generator
) -> StudentTails:
    """Return the tails of t factor analyzers for the `k` groups of `problem` with `labels`."""
    problem = create_factor_problem(problem).to_float64()
    partitioned = fix_partition(problem, labels)
    state = initialize_factors(problem, labels, k, choose_search_rank(problem, k), rng)
    parameters = adapt_model(partitioned, state, rng).parameters
    packed_model = pack_parameters(parameters, problem.dataset.dtype)
    rows = np.ascontiguousarray(problem.dataset.read_block().rows)
    distances, _ = compute_distances(DataBlock(rows), packed_model)
    scales, _ = compute_latent_scales(rows, distances, packed_model)
    return StudentTails(parameters.degrees_of_freedom, scales[labels % k, np.arange(len(rows))])


def _fit_partition(
    problem: Problem, labels: IntArray, config: FitConfig, rng: np.random.Generator
) -> EMResult:
    """Return the converged run on the wide `problem` from the groups with `labels`."""
    k = config.k
    if can_use_row_span(problem, k):
        with limit_blas_threads():
            tails = _estimate_tails(problem, labels, k, rng) if problem.spec.is_student else None
            return run_row_span_em(problem, labels, k, config.tol, tails)
    initialization = initialize_from_labels(replace(problem, preserve_order=True), labels, k)
    return run_to_convergence(problem, initialization, config.tol)


def fit_wide_model(problem: Problem, config: FitConfig, rng: np.random.Generator) -> EMResult:
    """Return the converged run on the wide `problem`, from the partition of a factor model.

    Under its own covariance, a row is so overfitted that EM would never reassign it.
    """
    if _needs_search(problem, config):
        with limit_blas_threads():
            sample, state, labels = _search_sample(create_factor_problem(problem), config, rng)
            dataset = problem.dataset
            if sample.is_subsample or dataset.expanded_row_count != dataset.shape[0]:
                choose_rank = partial(_choose_initial_rank, labels=labels, state=state, rng=rng)
                state = run_in_float32(choose_rank, sample)
                labels = assign_to_components(problem, state.parameters)
    else:
        labels = read_labels(fix_partition(problem, _get_given_labels(problem, config)).dataset)
    return _fit_partition(problem, labels, config, rng)


def expand_row_span(problem: Problem, result: EMResult) -> EMResult:
    """Return `result` of `fit_wide_model` with matrices, from which ordinary EM can continue."""
    model = result.model
    if not has_factor_layout(model.covariances):
        return result
    covariances = to_full_matrices(model.covariances)
    model = model._replace(
        covariances=covariances, precision_cholesky=compute_precision_cholesky(covariances)
    )
    evaluated = evaluate_initialization(problem, Initialization(model, result.regularizer, 0))
    return replace(evaluated, history=result.history, converged=result.converged)
