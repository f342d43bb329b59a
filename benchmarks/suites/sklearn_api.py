"""Benchmarks of Mixtura's estimators and scikit-learn's equivalents, with identical calls."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.datasets import Parameters, sample_spherical_clusters
from benchmarks.libraries import MIXTURA, SCIKIT_LEARN, Library
from benchmarks.likelihood import compute_mean_log_likelihood
from benchmarks.problems import Case, Shape
from benchmarks.random_cases import CaseSpace
from benchmarks.results import Result
from benchmarks.runner import Options, Runner, Suite, compare_cases
from benchmarks.timing import Timing, time_call, time_interleaved, time_repeated_calls

FIXED_ITERATION_COUNT = 10
CLASSIFIER_SPACE = CaseSpace(
    6,
    n=(100, 1_000_000),
    d=(2, 128),
    k=(2, 16),
    structures=["full", "tied", "diag"],
    clusters=["separated"],
)
LARGE_SHAPES = (Shape(2_000_000, 2, 8), Shape(500_000, 8, 8), Shape(100_000, 32, 8))
SKLEARN_DEFAULTS = {"tol": 1e-3, "reg_covar": 1e-6, "max_iter": 100, "init_params": "kmeans"}
SCORED_SHAPES = (Shape(300, 2, 3), Shape(3000, 32, 16), Shape(3000, 64, 32), Shape(3000, 128, 64))
SCORED_ROW_COUNT = 50
VARIATIONAL_COMPONENTS = 10
MIN_ACTIVE_WEIGHT = 0.005
VARIATIONAL_SHAPES = (Shape(300, 2, 3), Shape(3000, 10, 5), Shape(50_000, 8, 5))


def draw_zero_inflated_column(rng: np.random.Generator, n: int) -> np.ndarray:
    """Return `n` log-normal values, each replaced by zero with probability 0.7."""
    values = rng.lognormal(size=n)
    return np.where(rng.random(n) < 0.3, values, 0)


COLUMN_GENERATORS = {
    "three modes": lambda rng, n: rng.normal(4 * rng.integers(3, size=n)),
    "normal": lambda rng, n: rng.normal(size=n),
    "uniform": lambda rng, n: rng.random(n),
    "prices": lambda rng, n: rng.lognormal(3, 0.6, n).round(2),
    "ages": lambda rng, n: np.round(17 + rng.gamma(6, 4, n)),
    "70% zeros": draw_zero_inflated_column,
}


def generate_blobs(shape: Shape, seed: int, mean_scale: float = 8.0) -> np.ndarray:
    """Return (n, d) rows of spherical clusters for `shape`, with mean norms near `mean_scale`."""
    mean_std = mean_scale / np.sqrt(shape.d)
    rng = np.random.default_rng(seed)
    X, _ = sample_spherical_clusters(shape.n, shape.d, shape.k, mean_std, rng)
    return X


def get_estimator_factory(
    library: Library, class_name: str, options: Options
) -> Callable[..., Any]:
    """Return a constructor of `library`'s estimator `class_name`, seeded with `options.seed`."""
    create_estimator = library.load_adapter().create_estimator
    return partial(create_estimator, class_name, options.threads, random_state=options.seed)


def time_without_warnings(function: Callable[[], Any], budget_seconds: float) -> Timing:
    """Return `time_repeated_calls(function, budget_seconds)`, with all warnings suppressed.

    Fits that stop at `max_iter` issue convergence warnings.
    """
    with warnings.catch_warnings(action="ignore"):
        return time_repeated_calls(function, budget_seconds)


def measure_fixed_iterations(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the durations of `library`'s estimator fits and predictions on `case`.

    Each fit runs exactly `FIXED_ITERATION_COUNT` iterations.
    """
    problem = case.build_problem(options.threads)
    data = problem.convert_input()
    create_estimator = partial(
        library.load_adapter().create_estimator,
        threads=options.threads,
        n_components=problem.k,
        covariance_type=problem.covariance,
        tol=0,
        max_iter=FIXED_ITERATION_COUNT,
        init_params="random_from_data",
        random_state=0,
    )
    model = create_estimator("GaussianMixture", **problem.build_init_arguments())
    bayesian_model = create_estimator("BayesianGaussianMixture", reg_covar=1e-2)
    operations = {
        "GaussianMixture.fit": partial(model.fit, data),
        "GaussianMixture.predict_proba": partial(model.predict_proba, data),
        "GaussianMixture.predict, one row": partial(model.predict, data[:1]),
        "BayesianGaussianMixture.fit": partial(bayesian_model.fit, data),
    }
    budget_seconds = options.budget_seconds / len(operations)
    return [
        Result(time_without_warnings(function, budget_seconds).seconds, labels={"Operation": name})
        for name, function in operations.items()
    ]


def measure_classifier(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the durations of a classifier's `fit` and `predict_proba` on `case`.

    Each duration is the minimum over the solvers of `library`.
    """
    problem = case.build_problem(options.threads)
    data = problem.convert_input()
    means = problem.initial.means
    nearest_mean = (problem.X @ means.T - np.square(means).sum(axis=1) / 2).argmax(axis=1)
    classifiers = library.load_adapter().create_classifiers(problem)
    operations = {
        "MixtureClassifier.fit": [partial(model.fit, data, nearest_mean) for model in classifiers],
        "MixtureClassifier.predict_proba": [
            partial(model.predict_proba, data) for model in classifiers
        ],
    }
    results = []
    for name, functions in operations.items():
        timings = [
            time_repeated_calls(function, options.budget_seconds / 4) for function in functions
        ]
        seconds = min(timing.seconds for timing in timings)
        results.append(Result(seconds, labels={"Operation": name}))
    return results


def measure_large_fits(shape: Shape, library: Library, options: Options) -> list[Result]:
    """Return the durations of `GaussianMixture.fit` on data of `shape`.

    One fit uses the estimator's defaults, and one passes `SKLEARN_DEFAULTS` explicitly. For
    Mixtura, a third result is the duration of `mixtura.fit`.
    """
    X = generate_blobs(shape, options.seed)
    create_model = get_estimator_factory(library, "GaussianMixture", options)
    default_fit = partial(create_model(n_components=shape.k).fit, X)
    default_labels = {"Parameters": "default"}
    explicit_labels = {"Parameters": "scikit-learn's defaults"}
    if library != MIXTURA:
        seconds = time_without_warnings(default_fit, options.budget_seconds).seconds
        return [Result(seconds, labels=default_labels), Result(seconds, labels=explicit_labels)]

    import mixtura

    fits = [
        default_fit,
        partial(create_model(n_components=shape.k, **SKLEARN_DEFAULTS).fit, X),
        partial(mixtura.fit, X, shape.k, seed=options.seed, threads=options.threads),
    ]
    # Interleaving cancels drift, which could exceed the estimator's overhead over `mixtura.fit`.
    round_count = 2 if options.quick else 12
    durations = time_interleaved([partial(time_call, fit) for fit in fits], round_count)
    default_seconds, explicit_seconds, function_seconds = map(min, durations)
    return [
        Result(default_seconds, labels=default_labels),
        Result(explicit_seconds, labels=explicit_labels),
        Result(function_seconds, labels=default_labels, variant="`mixtura.fit`"),
    ]


def run_large_fits(runner: Runner) -> Iterator[Result]:
    shapes = [Shape(3000, 2, 3)] if runner.options.quick else LARGE_SHAPES
    for shape in shapes:
        measure = partial(measure_large_fits, shape)
        yield from runner.compare_isolated(shape.format_labels(), measure)


def generate_small_calls(
    create_model: Callable[..., Any], options: Options
) -> Iterator[tuple[str, Callable[[], Any], int]]:
    """Yield (name, function, call count) for each operation on estimators from `create_model`.

    The call count is the number of operations that one call of the function performs.
    """
    rng = np.random.default_rng(options.seed)
    column_count = 3 if options.quick else 200
    columns = [
        np.concatenate([rng.normal(1, 0.3, size), rng.gamma(9, 0.4, 50 - size)])[:, None]
        for size in rng.integers(15, 35, column_count)
    ]

    def fit_columns(**parameters: Any) -> None:
        for x in columns:
            means = [x.min(axis=0), x.max(axis=0)]
            create_model(n_components=2, means_init=means, **parameters).fit(x)

    fit_initialized_model = partial(
        fit_columns, weights_init=[0.5, 0.5], precisions_init=np.ones((2, 1, 1))
    )
    fit_with_tolerance = partial(fit_initialized_model, tol=1e-3, reg_covar=1e-6)
    yield "fit of (50, 1, 2) from `means_init`", fit_columns, len(columns)
    yield "fit of (50, 1, 2) from all three `*_init`", fit_initialized_model, len(columns)
    yield "the latter with `tol` and `reg_covar`", fit_with_tolerance, len(columns)

    X_tiny = generate_blobs(Shape(50, 10, 3), options.seed, mean_scale=20)
    max_k = 2 if options.quick else 49

    def compute_bics() -> list[float]:
        return [create_model(n_components=k).fit(X_tiny).bic(X_tiny) for k in range(1, max_k + 1)]

    yield f"`bic` of 50 rows in 10 columns, for k from 1 to {max_k}", compute_bics, 1

    X_small = generate_blobs(Shape(1000, 4, 4), options.seed)
    model = create_model(n_components=4)
    yield "default fit of (1k, 4, 4)", partial(model.fit, X_small), 1
    yield "`sample(100_000)`, d = 4, k = 4", partial(model.fit(X_small).sample, 100_000), 1

    def score_rows(fitted_model: Any, X: np.ndarray) -> None:
        for row in X[:SCORED_ROW_COUNT]:
            fitted_model.score_samples(row[None])

    shapes = SCORED_SHAPES[:1] if options.quick else SCORED_SHAPES
    for shape in shapes:
        X = generate_blobs(shape, options.seed)
        model = create_model(n_components=shape.k, max_iter=0, init_params="random").fit(X)
        name = f"`score_samples` of one row, d = {shape.d}, k = {shape.k}"
        yield name, partial(score_rows, model, X), SCORED_ROW_COUNT


def measure_small_calls(library: Library, options: Options) -> list[Result]:
    create_model = get_estimator_factory(library, "GaussianMixture", options)
    results = []
    for name, function, call_count in generate_small_calls(create_model, options):
        timing = time_without_warnings(function, options.budget_seconds)
        results.append(Result(timing.seconds / call_count, labels={"Call": name}))
    return results


def run_small_calls(runner: Runner) -> Iterator[Result]:
    yield from runner.compare_isolated({}, measure_small_calls)


def measure_variational_fit(X: np.ndarray, library: Library, options: Options) -> list[Result]:
    """Return the duration of `library`'s default variational fit of `X`.

    The metrics are the mean log-likelihood and the number of weights above `MIN_ACTIVE_WEIGHT`.
    """
    create_model = get_estimator_factory(library, "BayesianGaussianMixture", options)
    model = create_model(n_components=VARIATIONAL_COMPONENTS)
    timing = time_without_warnings(partial(model.fit, X), options.budget_seconds)
    parameters = Parameters(model.weights_, model.means_, model.covariances_)
    metrics = {
        "Score": compute_mean_log_likelihood(X, parameters),
        "Components": int(np.count_nonzero(model.weights_ > MIN_ACTIVE_WEIGHT)),
    }
    return [Result(timing.seconds, metrics=metrics)]


def generate_variational_datasets(options: Options) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the (n, d) rows of each dataset, or only the first if `options.quick`."""
    rng = np.random.default_rng(options.seed)
    n = 300 if options.quick else 100_000
    for name, draw_column in COLUMN_GENERATORS.items():
        yield f"{n:,} rows, {name}", draw_column(rng, n)[:, None]
        if options.quick:
            return
    for shape in VARIATIONAL_SHAPES:
        yield f"blobs ({shape})", generate_blobs(shape, options.seed)


def run_variational(runner: Runner) -> Iterator[Result]:
    for name, X in generate_variational_datasets(runner.options):
        yield from runner.compare_isolated({"Data": name}, partial(measure_variational_fit, X))


LIBRARIES = (MIXTURA, SCIKIT_LEARN)
create_suite = partial(Suite, libraries=LIBRARIES, required_packages=("scikit-learn",))

SUITES = (
    create_suite(
        "estimators",
        "The estimators with a fixed iteration count",
        f"Each fit takes {FIXED_ITERATION_COUNT} iterations, with the same parameters.",
        partial(compare_cases, measure_fixed_iterations, [CaseSpace(3, max_flops=2e8)]),
    ),
    create_suite(
        "classifier",
        "The classifier",
        "One Gaussian per class. The peer is QDA (full), LDA (tied) or `GaussianNB` (diag), with "
        "its fastest solver for each operation.",
        partial(compare_cases, measure_classifier, [CLASSIFIER_SPACE]),
    ),
    create_suite(
        "estimator-large",
        "`GaussianMixture` on large data",
        "A complete fit. With scikit-learn's defaults passed explicitly, Mixtura computes the "
        "same fit as scikit-learn, from scikit-learn's k-means.",
        run_large_fits,
    ),
    create_suite(
        "estimator-small",
        "`GaussianMixture` on small data",
        "The time of one call.",
        run_small_calls,
    ),
    create_suite(
        "variational",
        "`BayesianGaussianMixture`",
        f"A default fit with {VARIATIONAL_COMPONENTS} components, its score (the mean "
        f"log-likelihood), and the components with a weight above {MIN_ACTIVE_WEIGHT}.",
        run_variational,
    ),
)
