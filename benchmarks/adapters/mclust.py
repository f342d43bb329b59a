"""The adapter for mclust: R scripts that read raw float64 files and report their run time."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.adapters import ModelGrid
from benchmarks.datasets import Parameters
from benchmarks.problems import Problem
from benchmarks.timing import Timing

MODEL_NAMES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}


def run_em(problem: Problem, iteration_count: int) -> Timing:
    d = problem.X.shape[1]
    k = problem.k
    initial = problem.initial
    if problem.is_diagonal:
        initial = initial._replace(covariances=initial.covariances[:, :, None] * np.eye(d))
    arguments = [k, _get_model_name(problem), iteration_count]
    values = np.array(
        _run_script("mclust_em.R", problem.X, list(initial), arguments).split(), float
    )
    header, weights, means, covariances = np.split(values, np.cumsum([2, k, k * d]))
    seconds, actual_count = header
    covariances = covariances.reshape(k, d, d)
    if problem.is_diagonal:
        covariances = covariances.diagonal(axis1=1, axis2=2)
    fitted = Parameters(weights, means.reshape(k, d), covariances)
    return Timing(float(seconds), fitted, int(actual_count))


def select_model(problem: Problem, budget_seconds: float) -> Timing:
    stdout = _run_script("mclust_select.R", problem.X, [], [problem.k, budget_seconds])
    seconds, *lines = stdout.splitlines()
    log_likelihoods = {}
    bics = {}
    for model_name, k, log_likelihood, bic in map(str.split, lines):
        model = (model_name.ljust(3, "I"), int(k))  # mclust's univariate models are E and V.
        log_likelihoods[model] = float(log_likelihood)
        bics[model] = float(bic)
    best_model = min(bics, key=bics.get)
    return Timing(float(seconds), ModelGrid(best_model, bics[best_model], log_likelihoods))


def run_bootstrap(problem: Problem, replicate_count: int, budget_seconds: float) -> Timing:
    import mixtura

    # Both libraries resample the same fit, so their components are in the same order.
    mixture = mixtura.fit(problem.X, problem.k, covariance=problem.covariance).mixture
    arguments = [_get_model_name(problem), replicate_count, budget_seconds]
    stdout = _run_script("mclust_bootstrap.R", problem.X, [mixture.predict(problem.X)], arguments)
    seconds, *standard_errors = map(float, stdout.split())
    return Timing(seconds, np.reshape(standard_errors, mixture.means.shape))


def _get_model_name(problem: Problem) -> str:
    name = MODEL_NAMES.get(problem.covariance, problem.covariance)
    return name[0] if problem.X.shape[1] == 1 else name  # A univariate model has only a volume.


def _run_script(
    script_name: str, X: np.ndarray, extra_arrays: list[np.ndarray], arguments: list[object]
) -> str:
    """Return the stdout of `Rscript script_name FILE n d *arguments`.

    FILE contains `X` and then `extra_arrays`, each in row-major order.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "arrays.bin")
        np.concatenate([X, *extra_arrays], axis=None).tofile(path)
        command = ["Rscript", Path(__file__).with_name(script_name), path, *X.shape, *arguments]
        process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(" ".join(process.stderr.split()))
    return process.stdout
