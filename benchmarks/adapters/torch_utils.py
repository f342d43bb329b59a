"""Setup for the libraries that are built on PyTorch."""

import torch

from benchmarks.problems import Problem


def prepare_tensor(problem: Problem) -> torch.Tensor:
    """Return `problem.X` as a tensor, and set PyTorch's thread count and default dtype.

    The peers allocate their accumulators in the default dtype.
    """
    X = torch.from_numpy(problem.X).contiguous().to(problem.device)
    torch.set_default_dtype(X.dtype)
    torch.set_num_threads(problem.threads)
    return X
