"""The adapter for SciPy's univariate `stats.Mixture`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.problems import Problem


def prepare_cdf(problem: Problem) -> Callable[[], Any]:
    return partial(_create_model(problem).cdf, problem.X[:, 0])


def prepare_quantile(problem: Problem) -> Callable[[], Any]:
    model = _create_model(problem)
    return partial(model.icdf, model.cdf(problem.X[:, 0]))


def _create_model(problem: Problem) -> Any:
    means = problem.initial.means.ravel()
    stds = np.sqrt(problem.initial.covariances.ravel())
    components = [stats.Normal(mu=mean, sigma=std) for mean, std in zip(means, stds, strict=True)]
    return stats.Mixture(components, weights=problem.initial.weights)
