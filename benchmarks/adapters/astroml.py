"""The adapter for astroML's extreme deconvolution."""

import numpy as np
from astroML.density_estimation import XDGMM

from benchmarks.datasets import Parameters
from benchmarks.problems import Problem


def fit_with_errors(problem: Problem, errors: np.ndarray) -> Parameters:
    model = XDGMM(problem.k, random_state=problem.seed).fit(problem.X, errors)
    return Parameters(model.alpha, model.mu, model.V)
