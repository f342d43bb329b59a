"""The adapter for gmr, a library for Gaussian mixture regression."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gmr import GMM

from benchmarks.problems import Problem


def prepare_regress(problem: Problem) -> Callable[[], Any]:
    input_count = problem.X.shape[1] - problem.target_count
    inputs = problem.X[:, :input_count].copy()
    return partial(GMM(problem.k, *problem.initial).predict, np.arange(input_count), inputs)
