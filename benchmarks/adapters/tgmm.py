"""The adapter for tgmm, which uses PyTorch."""

import math
from functools import partial

import torch
from tgmm import GaussianMixture

from benchmarks.adapters.torch_utils import prepare_tensor
from benchmarks.problems import Problem
from benchmarks.timing import Timing, time_call

# tgmm allocates (rows, k, d) arrays, so on a CPU it is fastest with batches that fit in the cache.
CPU_BATCH_ELEMENTS = 2**19
GPU_BATCH_ELEMENTS = 2**28


def run_em(problem: Problem, iteration_count: int) -> Timing:
    X = prepare_tensor(problem)
    batch_elements = GPU_BATCH_ELEMENTS if problem.device else CPU_BATCH_ELEMENTS
    model = GaussianMixture(
        problem.k,
        covariance_type=problem.covariance,
        init_weights=torch.tensor(problem.initial.weights, device=X.device),
        init_means=torch.tensor(problem.initial.means, device=X.device),
        init_covariances=torch.tensor(problem.pack_covariances(), device=X.device),
        max_iter=iteration_count,
        tol=math.nan,  # tgmm rejects 0, and any comparison with NaN is false.
        reg_covar=0,
        batch_size=max(1, batch_elements // problem.initial.means.size),
        device=X.device,
    )
    timing = time_call(partial(model.fit, X))
    fitted = problem.unpack_parameters(model.weights_, model.means_, model.covariances_)
    return Timing(timing.seconds, fitted, model.n_iter_ + 1)  # `n_iter_` is zero-based.
