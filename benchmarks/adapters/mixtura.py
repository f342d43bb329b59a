"""The adapter for Mixtura, which uses only the public API."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mixtura
from benchmarks.adapters import ModelGrid
from benchmarks.datasets import Parameters, add_missing_values
from benchmarks.problems import Problem
from benchmarks.timing import Timing, time_call, time_repeated_calls

MISSING_FRACTION = 0.1
LABELED_FRACTION = 0.1
CENSORED_FRACTION = 0.1
PLAIN_EM_OPTIONS = {"tol": 0, "accelerate": False, "ridge": 0}
STARTUP_SCRIPTS = {
    "fit": "import mixtura; mixtura.fit(X, k, covariance=covariance, threads=threads)",
    "estimator": "import mixtura; mixtura.GaussianMixture(k, random_state=0).fit(X)",
    "select": "import mixtura; mixtura.select(X, threads=threads)",
}


def run_em(problem: Problem, iteration_count: int) -> Timing:
    initial = mixtura.Mixture(*problem.initial)
    n = len(problem.X)
    rng = np.random.default_rng(0)
    options: dict[str, Any] = dict(PLAIN_EM_OPTIONS)
    match problem.option:
        case "hard" | "variational" | "sgd":
            options["method"] = problem.option
        case "weights":
            options["weights"] = rng.uniform(0.5, 3, n)
        case "labels":
            is_labeled = rng.random(n) < LABELED_FRACTION
            options["labels"] = np.where(is_labeled, initial.predict(problem.X), -1)
        case "noise":
            options["noise"] = True
        case "fixed":
            options["fixed"] = {"means": initial.means}
        case "missing":
            problem = _remove_values(problem)
        case "t":
            options["family"] = "t"
        case "errors":
            options["measurement_errors"] = rng.uniform(0.1, 1, problem.X.shape)
        case "censoring":
            limits = np.quantile(problem.X[:1000], CENSORED_FRACTION, axis=0)
            options["censoring"] = {a: (limit, None) for a, limit in enumerate(limits)}
    return _time_fit(problem, init=initial, max_iter=iteration_count, **options)


def fit_from_initial(problem: Problem, tol: float, max_iter: int) -> Timing:
    return _time_fit(problem, init=mixtura.Mixture(*problem.initial), tol=tol, max_iter=max_iter)


def fit_from_kmeans(problem: Problem, tol: float, max_iter: int) -> Timing:
    options = {"init": "kmeans", "starts": 1, "tol": tol, "max_iter": max_iter}
    return _time_fit(problem, seed=problem.seed, **options)


def fit_with_defaults(problem: Problem, start_count: int | None = None) -> Timing:
    return _time_fit(problem, starts=start_count, seed=problem.seed)


def fit_t_mixture(problem: Problem) -> tuple[Parameters, np.ndarray]:
    options = {"family": "t", "seed": problem.seed, "threads": problem.threads}
    mixture = mixtura.fit(problem.X, problem.k, **options).mixture
    parameters = Parameters(mixture.weights, mixture.means, mixture.covariances)
    return parameters, mixture.degrees_of_freedom


def fit_with_errors(problem: Problem, errors: np.ndarray) -> Parameters:
    return _time_fit(problem, measurement_errors=errors, seed=problem.seed).output


def prepare_logpdf(problem: Problem) -> Callable[[], Any]:
    return partial(mixtura.Mixture(*problem.initial).logpdf, problem.convert_input())


def prepare_predict(problem: Problem) -> Callable[[], Any]:
    return partial(mixtura.Mixture(*problem.initial).predict, problem.convert_input())


def prepare_sample(problem: Problem) -> Callable[[], Any]:
    return partial(mixtura.Mixture(*problem.initial).sample, len(problem.X))


def prepare_regress(problem: Problem) -> Callable[[], Any]:
    mixture = mixtura.Mixture(*problem.initial)
    d = problem.X.shape[1]
    input_count = d - problem.target_count
    inputs = problem.X[:, :input_count].copy()
    return lambda: mixture.regress(inputs, range(input_count, d))[0]


def prepare_impute(problem: Problem) -> Callable[[], Any]:
    data = _remove_values(problem).convert_input()
    return partial(mixtura.Mixture(*problem.initial).impute, data)


def prepare_cdf(problem: Problem) -> Callable[[], Any]:
    return partial(mixtura.Mixture(*problem.initial).cdf, problem.X[:, 0])


def prepare_quantile(problem: Problem) -> Callable[[], Any]:
    mixture = mixtura.Mixture(*problem.initial)
    return partial(mixture.quantile, mixture.cdf(problem.X[:, 0]))


def create_estimator(class_name: str, threads: int, **parameters: Any) -> Any:
    return getattr(mixtura, class_name)(threads=threads, **parameters)


def create_classifiers(problem: Problem) -> list[Any]:
    return [mixtura.MixtureClassifier(covariance_type=problem.covariance, threads=problem.threads)]


def select_model(problem: Problem, budget_seconds: float) -> Timing:
    select = partial(mixtura.select, problem.X, range(1, problem.k + 1), seed=problem.seed)
    timing = time_repeated_calls(select, budget_seconds)
    best = timing.output.best
    table = timing.output.table
    models = zip(table["covariance"], table["k"], strict=True)
    log_likelihoods = dict(zip(models, table["log_likelihood"], strict=True))
    return replace(timing, output=ModelGrid((best.covariance, best.k), best.bic, log_likelihoods))


def run_bootstrap(problem: Problem, replicate_count: int, budget_seconds: float) -> Timing:
    fit = mixtura.fit(problem.X, problem.k, covariance=problem.covariance)
    return time_repeated_calls(
        lambda: fit.bootstrap(problem.X, replicate_count).errors.means, budget_seconds
    )


def build_command(input_path: Path, k: int, output_path: Path) -> list[object]:
    return [sys.executable, "-m", "mixtura", "fit", input_path, "-k", k, "--output", output_path]


def _remove_values(problem: Problem) -> Problem:
    return replace(problem, X=add_missing_values(problem.X, MISSING_FRACTION, seed=0))


def _time_fit(problem: Problem, **options: Any) -> Timing:
    options |= {"covariance": problem.covariance, "threads": problem.threads}
    timing = time_call(partial(mixtura.fit, problem.convert_input(), problem.k, **options))
    mixture = timing.output.mixture
    covariances = mixture.variances if problem.is_diagonal else mixture.covariances
    parameters = Parameters(mixture.weights, mixture.means, covariances)
    return Timing(timing.seconds, parameters, timing.output.n_iter)
