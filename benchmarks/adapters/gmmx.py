"""The adapter for gmmx, which uses JAX."""

from collections.abc import Callable
from typing import Any

import jax
from gmmx import EMFitter, GaussianMixtureModelJax

from benchmarks.datasets import Parameters
from benchmarks.problems import Problem
from benchmarks.timing import Timing, time_call


def run_em(problem: Problem, iteration_count: int) -> Timing:
    fitter = EMFitter(max_iter=iteration_count, tol=0, reg_covar=0)
    arguments = jax.block_until_ready((fitter, jax.device_put(problem.X), _create_model(problem)))
    # JAX recompiles for each iteration count, so compile before the timed call.
    compiled_fit = EMFitter.fit.lower(*arguments).compile()
    timing = time_call(lambda: jax.block_until_ready(compiled_fit(*arguments)))
    model = timing.output.gmm
    fitted = Parameters(model.weights_numpy, model.means_numpy, model.covariances.values_numpy)
    return Timing(timing.seconds, fitted, int(timing.output.n_iter))


def prepare_logpdf(problem: Problem) -> Callable[[], Any]:
    X = jax.device_put(problem.X)
    model = _create_model(problem)
    return lambda: model.score_samples(X).block_until_ready()


def prepare_predict(problem: Problem) -> Callable[[], Any]:
    X = jax.device_put(problem.X)
    model = _create_model(problem)
    return lambda: model.predict(X).block_until_ready()


def _create_model(problem: Problem) -> GaussianMixtureModelJax:
    initial = problem.initial
    return GaussianMixtureModelJax.from_squeezed(
        initial.means, initial.covariances, initial.weights, problem.covariance
    )
