"""The bootstrap: its time, and the coverage of its confidence intervals."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import mean

import numpy as np

from benchmarks.libraries import MCLUST, MIXTURA, Library
from benchmarks.problems import Case, Problem, Shape
from benchmarks.random_cases import CaseSpace
from benchmarks.results import Result, Status
from benchmarks.runner import Options, Runner, Suite, compare_cases
from benchmarks.timing import time_call

REPLICATE_COUNT = 200
BOOTSTRAP_BUDGET_FACTOR = 2  # The multiplier of `budget_seconds` for a bootstrap.
CONFIDENCE_LEVEL = 0.95
DISTINCT = "anisotropic distinct"
OVERLAPPING = "anisotropic overlapping"
SMALL_SPACE = CaseSpace(
    2, n=(200, 3000), d=(1, 8), k=(2, 6), clusters=["separated"], dtypes=["float64"], layouts=["C"]
)
IRIS_CASE = Case(Shape(150, 4, 3), "iris")
TIMING_CASES = (
    Case(Shape(300, 1, 2), DISTINCT),
    Case(Shape(300, 2, 2), DISTINCT),
    Case(Shape(1000, 2, 3, "tied"), OVERLAPPING),
    Case(Shape(5000, 4, 4), DISTINCT),
    Case(Shape(5000, 4, 4), OVERLAPPING),
    Case(Shape(5000, 20, 5, "diag"), DISTINCT),
    Case(Shape(50_000, 8, 8), DISTINCT),
)
COVERAGE_CASES = (
    Case(Shape(30, 2, 2), DISTINCT),
    Case(Shape(60, 2, 2), DISTINCT),
    Case(Shape(300, 1, 2), DISTINCT),
    Case(Shape(500, 3, 3), DISTINCT),
    Case(Shape(1000, 3, 3), OVERLAPPING),
    Case(Shape(1000, 8, 3, "diag"), OVERLAPPING),
)
QUICK_CASES = (Case(Shape(200, 2, 2), DISTINCT),)


def measure_bootstrap(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the duration of `library`'s bootstrap of `case`.

    The result's `output` is the standard errors of the means, with shape (k, d).
    """
    if case.clusters == IRIS_CASE.clusters:
        from sklearn.datasets import load_iris

        problem = Problem(load_iris().data, case.shape.k, threads=options.threads)
    else:
        problem = case.build_problem(options.threads)
    budget_seconds = BOOTSTRAP_BUDGET_FACTOR * options.budget_seconds
    timing = library.load_adapter().run_bootstrap(problem, REPLICATE_COUNT, budget_seconds)
    return [Result(timing.seconds, output=timing.output)]


def run_bootstrap(runner: Runner) -> Iterator[Result]:
    fixed_cases = QUICK_CASES if runner.options.quick else TIMING_CASES
    for case in runner.list_cases([SMALL_SPACE], [IRIS_CASE, *fixed_cases]):
        baseline, *peers = runner.compare_isolated(
            case.format_labels(), partial(measure_bootstrap, case), tune_peer_threads=True
        )
        yield baseline
        for peer in peers:
            if baseline.status == peer.status == Status.OK:
                error_ratio = float(np.median(baseline.output / peer.output))
                peer = replace(peer, metrics={"Standard error ratio": error_ratio})
            yield peer


def measure_coverage(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the mean duration of a bootstrap of `case`, and the coverage of its intervals.

    The coverage is the fraction of confidence intervals that contain the true parameter value.
    """
    import mixtura

    true_mixture = mixtura.Mixture(*case.build_problem(options.threads).initial)
    seeds = options.list_seeds(10 if options.quick else 500)
    durations = []
    coverages = {"weights": [], "means": [], "variances": []}
    for seed in seeds:
        X = true_mixture.sample(case.shape.n, seed)
        fit = mixtura.fit(X, case.shape.k, covariance=case.shape.covariance, init=true_mixture)
        timing = time_call(partial(fit.bootstrap, X, REPLICATE_COUNT, seed))
        durations.append(timing.seconds)
        intervals = timing.output.intervals(CONFIDENCE_LEVEL)
        for name, fractions in coverages.items():
            lower, upper = getattr(intervals, name)
            true_values = getattr(true_mixture, name)
            fractions.append(float(np.mean((lower <= true_values) & (true_values <= upper))))
    metrics = {name.capitalize(): mean(fractions) for name, fractions in coverages.items()}
    return [Result(mean(durations), metrics=metrics | {"Samples": len(seeds)})]


SUITES = (
    Suite(
        "bootstrap",
        "The bootstrap",
        f'{REPLICATE_COUNT} replicates from the same fit. mclust has its fastest `type = "bs"`, '
        "and the better of one thread and all threads. The standard error ratio is the median of "
        "Mixtura's standard errors of the means divided by mclust's.",
        run_bootstrap,
        (MIXTURA, MCLUST),
        required_packages=("scikit-learn",),
    ),
    Suite(
        "coverage",
        "Coverage of bootstrap intervals",
        f"The fraction of {CONFIDENCE_LEVEL:.0%} intervals that contain the true value, over "
        "samples of one mixture, and the mean time of a bootstrap. Each fit starts from the true "
        "parameters, which fixes the order of its components.",
        partial(
            compare_cases,
            measure_coverage,
            [],
            fixed_cases=COVERAGE_CASES,
            quick_cases=QUICK_CASES,
            interleave=False,
        ),
    ),
)
