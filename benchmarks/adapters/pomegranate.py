"""The adapter for pomegranate, which uses PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel

from benchmarks.adapters.torch_utils import prepare_tensor
from benchmarks.datasets import Parameters
from benchmarks.problems import Problem
from benchmarks.timing import Timing, time_call

COVARIANCE_TYPES = {"full": "full", "diag": "diag", "spherical": "sphere"}


def run_em(problem: Problem, iteration_count: int) -> Timing:
    X = prepare_tensor(problem)
    model = _create_model(problem, iteration_count)
    timing = time_call(partial(model.fit, X))
    means = np.stack([component.means.numpy() for component in model.distributions])
    covariances = np.stack([component.covs.numpy() for component in model.distributions])
    fitted = Parameters(model.priors.numpy(), means, covariances)
    return Timing(timing.seconds, fitted, iteration_count)


def prepare_logpdf(problem: Problem) -> Callable[[], Any]:
    X = prepare_tensor(problem)
    return partial(_create_model(problem, max_iter=0).log_probability, X)


def prepare_predict(problem: Problem) -> Callable[[], Any]:
    X = prepare_tensor(problem)
    return partial(_create_model(problem, max_iter=0).predict, X)


def _create_model(problem: Problem, max_iter: int) -> GeneralMixtureModel:
    weights, means, covariances = map(torch.tensor, problem.initial)
    components = [
        Normal(mean, covariance, COVARIANCE_TYPES[problem.covariance], check_data=False)
        for mean, covariance in zip(means, covariances, strict=True)
    ]
    # pomegranate reports no iteration count, and tol=0 stops when rounding lowers the likelihood.
    return GeneralMixtureModel(
        components, weights, max_iter=max_iter, tol=-math.inf, check_data=False
    )
