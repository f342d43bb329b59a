"""Model selection: its run time and the selected models."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from benchmarks.adapters import ModelGrid
from benchmarks.datasets import read_csv
from benchmarks.libraries import MCLUST, MIXTURA, SCIKIT_LEARN, Library
from benchmarks.problems import Case, Problem, Shape
from benchmarks.random_cases import CaseSpace
from benchmarks.results import Result, Status
from benchmarks.runner import Options, Runner, Suite, compare_cases
from benchmarks.timing import Timing, repeat_timing, time_call

DEFAULT_SEED_COUNT = 5
DEFAULT_MAX_K = 9  # As in mclust.
GRID_BUDGET_FACTOR = 3  # The multiplier of `budget_seconds` for a selection, which is slow.
MCLUST_TIMEOUT = 40
LOG_LIKELIHOOD_TOLERANCE = 0.1  # In nats.
SMALL_SPACE = CaseSpace(2, n=(100, 2000), d=(2, 8), k=(2, 6), dtypes=["float64"], layouts=["C"])
UNIVARIATE_SPACE = replace(SMALL_SPACE, case_count=6, n=(100, 20_000), d=(1, 1))
BIC_LOOP_MAX_K = 20
QUICK_ROW_COUNT = 300
MAX_K_BY_FILE = {
    "faithful.csv": DEFAULT_MAX_K,
    "iris.csv": DEFAULT_MAX_K,
    "wine.csv": DEFAULT_MAX_K,
    "crabs.csv": DEFAULT_MAX_K,
    "acidity.csv": DEFAULT_MAX_K,
    "galaxies.csv": DEFAULT_MAX_K,
    "wreath.csv": 20,
    "wdbc.csv": DEFAULT_MAX_K,
}
TRUE_K_BY_FILE = {"wreath.csv": 14, "r15.csv": 15, "d31.csv": 31, "a3.csv": 50}
LARGE_SHAPE = Shape(1_000_000, 8, 10)
QUICK_SHAPE = Shape(2000, 2, 3)


def measure_grid(
    X: np.ndarray, max_k: int, seeds: range, library: Library, options: Options
) -> list[Result]:
    """Return the median duration over `seeds` of a selection on `X` with k from 1 to `max_k`.

    The metrics describe the selected model with the highest BIC. The result's `output` is the
    `ModelGrid` of each seed. A peer is deterministic, so it runs with only the first seed.
    """
    select_model = library.load_adapter().select_model
    budget_seconds = GRID_BUDGET_FACTOR * options.budget_seconds
    library_seeds = seeds if library == MIXTURA else seeds[:1]
    timings = [
        select_model(Problem(X, max_k, threads=options.threads, seed=seed), budget_seconds)
        for seed in library_seeds
    ]
    grids = [timing.output for timing in timings]
    worst_grid = max(grids, key=lambda grid: grid.best_bic)
    covariance, k = worst_grid.best_model
    metrics = {"Model": f"{covariance} {k}", "BIC": worst_grid.best_bic}
    return [Result(median(timing.seconds for timing in timings), metrics=metrics, output=grids)]


def measure_random_grid(case: Case, library: Library, options: Options) -> list[Result]:
    X = case.build_problem(options.threads).X
    return measure_grid(X, DEFAULT_MAX_K, range(1), library, options)


def compute_matched_fraction(actual: ModelGrid, expected: ModelGrid) -> float:
    """Return the fraction of the models in `expected` whose log-likelihood `actual` reaches.

    A skipped model has a NaN log-likelihood, and so does not match.
    """
    matches = [
        actual.log_likelihoods[model] >= log_likelihood - LOG_LIKELIHOOD_TOLERANCE
        for model, log_likelihood in expected.log_likelihoods.items()
    ]
    return float(np.mean(matches))


def run_public_grids(runner: Runner) -> Iterator[Result]:
    seeds = runner.options.list_seeds(DEFAULT_SEED_COUNT)
    for path in runner.options.find_data_files(MAX_K_BY_FILE):
        X = read_csv(path)
        max_k = MAX_K_BY_FILE[path.name]
        baseline, *peers = runner.compare_isolated(
            {"Data": path.stem, **Shape(*X.shape, max_k).format_labels()},
            partial(measure_grid, X, max_k, seeds),
            tune_peer_threads=True,
            peer_timeout=MCLUST_TIMEOUT,
        )
        yield baseline
        for peer in peers:
            if baseline.status == peer.status == Status.OK:
                [peer_grid] = peer.output
                fractions = [compute_matched_fraction(grid, peer_grid) for grid in baseline.output]
                model_count = len(peer_grid.log_likelihoods)
                summary = f"{min(fractions):.0%} to {max(fractions):.0%} of {model_count}"
                peer = replace(peer, metrics=peer.metrics | {"Models matched": summary})
            yield peer


def time_default_selections(X: np.ndarray, seeds: range) -> list[Timing]:
    """Return a timing of `select(X)` for each of `seeds`, after loading the compiled code."""
    import mixtura

    mixtura.select(X[:200], [2])
    return [time_call(partial(mixtura.select, X, seed=seed)) for seed in seeds]


def measure_component_count(
    X: np.ndarray, true_k: int, library: Library, options: Options
) -> list[Result]:
    """Return the median duration of `select(X)`, and the number of seeds that select `true_k`."""
    seeds = options.list_seeds(DEFAULT_SEED_COUNT)
    timings = time_default_selections(X, seeds)
    best_count = sum(timing.output.best.k == true_k for timing in timings)
    elbow_count = sum(timing.output.elbow == true_k for timing in timings)
    metrics = {"Best k": f"{best_count}/{len(seeds)}", "Elbow": f"{elbow_count}/{len(seeds)}"}
    return [Result(median(timing.seconds for timing in timings), metrics=metrics)]


def run_component_counts(runner: Runner) -> Iterator[Result]:
    for path in runner.options.find_data_files(TRUE_K_BY_FILE):
        X = read_csv(path)
        true_k = TRUE_K_BY_FILE[path.name]
        labels = {"Data": path.stem, **Shape(*X.shape, true_k).format_labels()}
        yield from runner.compare_isolated(labels, partial(measure_component_count, X, true_k))


def sample_skewed_values(n: int, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 5) independent lognormal values."""
    return rng.lognormal(sigma=0.9, size=(n, 5))


def sample_heavy_tailed_clusters(n: int, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 4) rows of five clusters with Student-t columns."""
    centers = 5 * rng.normal(size=(5, 4))
    return rng.choice(centers, n) + rng.standard_t(3, (n, 4))


def sample_spiral(n: int, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 2) rows around one and a half turns of a spiral."""
    angles = rng.uniform(1, 10, (n, 1))
    return angles * np.hstack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.3, (n, 2))


def sample_power_law_clusters(n: int, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 2) rows of 200 heavy-tailed clusters whose sizes follow a power law."""
    weights = np.arange(1, 201) ** -0.9
    centers = rng.uniform(0, 50, (200, 2))
    return rng.choice(centers, n, p=weights / weights.sum()) + 0.15 * rng.standard_t(4, (n, 2))


def sample_factor_clusters(n: int, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 70) rows of five clusters, which are overlaid by three stronger factors."""
    centers = rng.normal(0, 0.6, (5, 70))
    factors = rng.normal(size=(n, 3)) @ rng.normal(0, 1.5, (3, 70))
    return rng.choice(centers, n) + factors + rng.normal(size=(n, 70))


NON_GAUSSIAN_FAMILIES = {  # the generator and the row count
    "skewed": (sample_skewed_values, 4000),
    "heavy-tailed": (sample_heavy_tailed_clusters, 3000),
    "spiral": (sample_spiral, 2000),
    "power law": (sample_power_law_clusters, 16_000),
    "factors": (sample_factor_clusters, 1500),
}


def measure_open_ended_selection(X: np.ndarray, library: Library, options: Options) -> list[Result]:
    """Return the duration on `X` of Mixtura's `select(X)`, or of a peer's loop over k."""
    if library != MIXTURA:
        max_k = QUICK_SHAPE.k if options.quick else BIC_LOOP_MAX_K
        return measure_grid(X, max_k, range(1), library, options)
    [timing] = time_default_selections(X, range(1))
    best = timing.output.best
    metrics = {"Model": f"{best.covariance} {best.k}", "BIC": best.bic}
    return [Result(timing.seconds, metrics=metrics)]


def run_non_gaussian_selections(runner: Runner) -> Iterator[Result]:
    families = NON_GAUSSIAN_FAMILIES
    if runner.options.quick:
        families = {"skewed": (sample_skewed_values, QUICK_ROW_COUNT)}
    for name, (sample_rows, n) in families.items():
        X = sample_rows(n, np.random.default_rng(runner.options.seed))
        yield from runner.compare_isolated(
            {"Data": name, "n, d": f"{n}, {X.shape[1]}"},
            partial(measure_open_ended_selection, X),
            tune_peer_threads=True,
        )


def measure_large_selection(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the duration on `case` of Mixtura's `select`, or of a peer's fit at the true k."""
    problem = case.build_problem(options.threads)
    if library != MIXTURA:
        fit = partial(library.load_adapter().fit_with_defaults, problem)
        return [Result(repeat_timing(fit, options.budget_seconds).seconds)]
    [timing] = time_default_selections(problem.X, range(case.seed, case.seed + 1))
    return [Result(timing.seconds, metrics={"Best k": timing.output.best.k})]


SUITES = (
    Suite(
        "select",
        "Model selection on random data",
        f"Every covariance structure, for k from 1 to {DEFAULT_MAX_K}. mclust has the better of "
        "one thread and all threads.",
        partial(
            compare_cases,
            measure_random_grid,
            [SMALL_SPACE],
            interleave=False,
            tune_peer_threads=True,
        ),
        (MIXTURA, MCLUST),
    ),
    Suite(
        "select-univariate",
        "Model selection in one column",
        f"Equal and varying variances, for k from 1 to {DEFAULT_MAX_K}.",
        partial(compare_cases, measure_random_grid, [UNIVARIATE_SPACE], interleave=False),
        (MIXTURA, MCLUST),
    ),
    Suite(
        "select-non-gaussian",
        "Model selection on non-Gaussian data",
        "`select(X)`, and a scikit-learn loop over its four covariance types and k from 1 to "
        f"{BIC_LOOP_MAX_K}, with the better of one thread and all threads.",
        run_non_gaussian_selections,
        (MIXTURA, SCIKIT_LEARN),
    ),
    Suite(
        "select-public",
        "Model selection on public data",
        "Every covariance structure, for k from 1. Mixtura has its median time over the seeds, "
        "and the model of the seed with the highest BIC. mclust has the better of one thread and "
        "all threads. Matched models are those of mclust whose log-likelihood Mixtura reaches to "
        f"within {LOG_LIKELIHOOD_TOLERANCE} nats, for the worst seed and the best.",
        run_public_grids,
        (MIXTURA, MCLUST),
        data_files=tuple(MAX_K_BY_FILE),
    ),
    Suite(
        "select-components",
        "Selecting among many components",
        "The median time of `select(X)`, and the seeds whose best k and elbow are the true k.",
        run_component_counts,
        data_files=tuple(TRUE_K_BY_FILE),
    ),
    Suite(
        "select-large",
        "Model selection on large data",
        "`select(X)`, and for comparison one default scikit-learn fit at the true k.",
        partial(
            compare_cases,
            measure_large_selection,
            [],
            fixed_cases=[Case(LARGE_SHAPE, "distinct"), Case(LARGE_SHAPE, "overlapping")],
            quick_cases=[Case(QUICK_SHAPE, "distinct"), Case(QUICK_SHAPE, "overlapping")],
            interleave=False,
        ),
        (MIXTURA, SCIKIT_LEARN.create_variant("one fit")),
    ),
)
