"""The adapter for scikit-learn, which is the reference for correctness."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import config_context, mixture
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB

from benchmarks.adapters import ModelGrid
from benchmarks.problems import COMMON_STRUCTURES, Problem
from benchmarks.timing import Timing, time_call, time_repeated_calls

STARTUP_SCRIPTS = {
    "fit": (
        "from sklearn.mixture import GaussianMixture;"
        "GaussianMixture(k, covariance_type=covariance, random_state=0).fit(X)"
    )
}


def run_em(problem: Problem, iteration_count: int) -> Timing:
    return fit_from_initial(problem, tol=0, max_iter=iteration_count)


def fit_from_initial(problem: Problem, tol: float, max_iter: int) -> Timing:
    return _time_fit(
        problem,
        **problem.build_init_arguments(),
        init_params="random",  # Unused, but array API dispatch rejects the default.
        max_iter=max_iter,
        tol=tol,
        reg_covar=0,
    )


def fit_from_kmeans(problem: Problem, tol: float, max_iter: int) -> Timing:
    return _time_fit(problem, tol=tol, max_iter=max_iter, random_state=problem.seed)


def fit_with_defaults(problem: Problem, start_count: int | None = None) -> Timing:
    return _time_fit(problem, n_init=start_count or 1, random_state=problem.seed)


def select_model(problem: Problem, budget_seconds: float) -> Timing:
    def run_bic_loop() -> ModelGrid:
        bics = {}
        for covariance, k in product(COMMON_STRUCTURES, range(1, problem.k + 1)):
            model = GaussianMixture(k, covariance_type=covariance, random_state=problem.seed)
            bics[covariance, k] = float(model.fit(problem.X).bic(problem.X))
        best_model = min(bics, key=bics.get)
        return ModelGrid(best_model, bics[best_model], log_likelihoods={})

    return time_repeated_calls(run_bic_loop, budget_seconds)


def prepare_logpdf(problem: Problem) -> Callable[[], Any]:
    return partial(_create_fitted_model(problem).score_samples, problem.convert_input())


def prepare_predict(problem: Problem) -> Callable[[], Any]:
    return partial(_create_fitted_model(problem).predict, problem.convert_input())


def prepare_sample(problem: Problem) -> Callable[[], Any]:
    model = _create_fitted_model(problem)
    return lambda: model.sample(len(problem.X))[0]


def create_estimator(class_name: str, threads: int, **parameters: Any) -> Any:
    """Return the estimator `class_name`. The worker process already enforces `threads`."""
    return getattr(mixture, class_name)(**parameters)


def create_classifiers(problem: Problem) -> list[Any]:
    if problem.covariance == "diag":
        return [GaussianNB()]
    if problem.covariance == "tied":
        return [LinearDiscriminantAnalysis(), LinearDiscriminantAnalysis("lsqr")]
    classifiers = [QuadraticDiscriminantAnalysis()]
    if "solver" in classifiers[0].get_params():  # Older versions have only one solver.
        classifiers.append(QuadraticDiscriminantAnalysis(solver="eigen"))
    return classifiers


def build_command(input_path: Path, k: int, output_path: Path) -> list[object]:
    script_path = Path(__file__).with_name("scikit_learn_script.py")
    # -P keeps this directory off sys.path, where an adapter would shadow the package of its name.
    return [sys.executable, "-P", script_path, input_path, k, output_path]


def _create_fitted_model(problem: Problem) -> GaussianMixture:
    model = GaussianMixture(problem.k, covariance_type=problem.covariance)
    model.weights_ = problem.initial.weights
    model.means_ = problem.initial.means
    model.covariances_ = problem.pack_covariances()
    factorize = np.sqrt if problem.is_diagonal else np.linalg.cholesky
    model.precisions_cholesky_ = factorize(problem.compute_precisions())
    return model


def _time_fit(problem: Problem, **parameters: Any) -> Timing:
    model = GaussianMixture(problem.k, covariance_type=problem.covariance, **parameters)
    with config_context(array_api_dispatch=problem.device is not None):
        timing = time_call(partial(model.fit, problem.convert_input()))
    fitted = problem.unpack_parameters(model.weights_, model.means_, model.covariances_)
    return Timing(timing.seconds, fitted, model.n_iter_)
