"""The t family, measurement errors, censoring and transforms: whole fits, and their cost."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.libraries import ASTROML, MIXTURA, PYGMMIS, STUDENTTMIXTURE, Library
from benchmarks.likelihood import compute_deconvolved_log_likelihood, compute_t_log_likelihood
from benchmarks.problems import Case, Shape
from benchmarks.results import Result
from benchmarks.runner import Options, Runner, Suite, compare_cases
from benchmarks.suites.em import PLAIN_EM, measure_option
from benchmarks.timing import time_call, time_repeated_calls

DEGREES_OF_FREEDOM = 4
ERROR_RANGE = (0.1, 1.0)  # of the standard deviations, which are uniform
PEER_TIMEOUT = 300
FIT_CASES = tuple(
    Case(Shape(100_000, d, k), "anisotropic") for d, k in [(1, 2), (2, 3), (4, 5), (8, 4)]
)
QUICK_CASES = (Case(Shape(600, 2, 2), "anisotropic distinct"),)
STEP_CASES = tuple(
    Case(shape, clusters, option=option)
    for option in ("t", "errors", "censoring")
    for shape, clusters in [
        (Shape(300_000, 2, 4), "overlapping"),
        (Shape(100_000, 5, 6), "overlapping"),
        (Shape(100_000, 12, 10, "diag"), "overlapping"),
        (Shape(30_000, 24, 6), "overlapping"),
        (Shape(30_000, 24, 6), "separated"),
    ]
    if option == "t" or shape.d < 20
)
TRANSFORM_CASES = tuple(
    Case(shape, "anisotropic", option=option)
    for option in ("log", "auto")
    for shape in [Shape(2000, 3, 3), Shape(100_000, 5, 6), Shape(1_000_000, 4, 5)]
)
LOG_SCALE = 0.3  # The factor of a case's rows, before they are exponentiated.


def _add_heavy_tails(case: Case) -> np.ndarray:
    """Return rows of t components, with the parameters of the Gaussians of `case`."""
    weights, means, covariances = case.build_problem(1).initial
    rng = np.random.default_rng(case.seed)
    n, d, k, _ = case.shape
    labels = rng.choice(k, n, p=weights)
    factors = np.linalg.cholesky(covariances)[labels]
    residuals = np.einsum("nab,nb->na", factors, rng.normal(size=(n, d)))
    scales = rng.chisquare(DEGREES_OF_FREEDOM, (n, 1)) / DEGREES_OF_FREEDOM
    return means[labels] + residuals / np.sqrt(scales)


def measure_t_fit(case: Case, library: Library, options: Options) -> list[Result]:
    problem = replace(case.build_problem(options.threads), X=_add_heavy_tails(case))
    fit = partial(library.load_adapter().fit_t_mixture, problem)
    timing = time_repeated_calls(fit, options.budget_seconds)
    log_likelihood = compute_t_log_likelihood(problem.X, *timing.output)
    return [Result(timing.seconds, metrics={"Log-likelihood": round(log_likelihood, 1)})]


def measure_deconvolution(case: Case, library: Library, options: Options) -> list[Result]:
    problem = case.build_problem(options.threads)
    rng = np.random.default_rng([case.seed, 1])
    stds = rng.uniform(*ERROR_RANGE, problem.X.shape)
    problem = replace(problem, X=problem.X + stds * rng.normal(size=stds.shape))
    errors = np.square(stds)[:, None] * np.eye(case.shape.d)
    fit = partial(library.load_adapter().fit_with_errors, problem, errors)
    # A peer takes up to minutes, and its first call is no slower than its second.
    timing = (
        time_repeated_calls(fit, options.budget_seconds) if library == MIXTURA else time_call(fit)
    )
    log_likelihood = compute_deconvolved_log_likelihood(problem.X, errors, timing.output)
    return [Result(timing.seconds, metrics={"Log-likelihood": round(log_likelihood, 1)})]


def _compare_fits(measure: Callable[..., list[Result]], runner: Runner) -> Iterator[Result]:
    for case in runner.list_cases([], QUICK_CASES if runner.options.quick else FIT_CASES):
        yield from runner.compare_isolated(
            case.format_labels(),
            partial(measure, case),
            tune_peer_threads=True,
            peer_timeout=PEER_TIMEOUT,
        )


def measure_transform(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the duration of a fit with `case.option` as its transform, or of `PLAIN_EM`'s.

    That of `PLAIN_EM` is given the logarithms.
    """
    import mixtura

    problem = case.build_problem(options.threads)
    X = np.exp(LOG_SCALE * problem.X)
    data, transform = (np.log(X), None) if library == PLAIN_EM else (X, case.option)
    fit = partial(mixtura.fit, data, problem.k, transform=transform, threads=options.threads)
    return [Result(time_repeated_calls(fit, options.budget_seconds).seconds)]


FIT_METHOD = (
    "Default fits from each library's own initialization. A peer has the better of one thread and "
    "all threads. The log-likelihoods are computed independently of the libraries."
)
SUITES = (
    Suite(
        "t-fits",
        "Fits of t mixtures",
        f"{FIT_METHOD} The rows have {DEGREES_OF_FREEDOM} degrees of freedom, which are estimated.",
        partial(_compare_fits, measure_t_fit),
        (MIXTURA, STUDENTTMIXTURE),
    ),
    Suite(
        "deconvolution",
        "Fits with measurement errors",
        f"{FIT_METHOD} All libraries receive the errors as full matrices.",
        partial(_compare_fits, measure_deconvolution),
        (MIXTURA, PYGMMIS, ASTROML),
    ),
    Suite(
        "observation-steps",
        "An EM iteration with the t family, measurement errors or censoring",
        "The time of an iteration without and with the option. A tenth of each column is censored.",
        partial(
            compare_cases,
            measure_option,
            [],
            fixed_cases=STEP_CASES,
            quick_cases=[Case(Shape(2000, 2, 2), option="t")],
        ),
        (PLAIN_EM, MIXTURA),
    ),
    Suite(
        "transforms",
        "The cost of a transform",
        "A default fit to the logarithms of lognormal clusters, and to the rows with a transform.",
        partial(
            compare_cases,
            measure_transform,
            [],
            fixed_cases=TRANSFORM_CASES,
            quick_cases=[replace(QUICK_CASES[0], option="log")],
        ),
        (PLAIN_EM, MIXTURA),
    ),
)
