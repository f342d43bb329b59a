"""The adapter for pyGMMis, which fits mixtures to rows with measurement errors."""

import numpy as np
import pygmmis

from benchmarks.datasets import Parameters
from benchmarks.problems import Problem


def fit_with_errors(problem: Problem, errors: np.ndarray) -> Parameters:
    model = pygmmis.GMM(problem.k, problem.X.shape[1])
    rng = np.random.RandomState(problem.seed)
    pygmmis.fit(model, problem.X, errors, init_method="kmeans", rng=rng)
    return Parameters(model.amp, model.mean, model.covar)
