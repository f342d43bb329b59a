"""The adapter for Armadillo: a C++ program, compiled for this CPU, that reports its run time."""

import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.datasets import Parameters
from benchmarks.problems import Problem
from benchmarks.timing import Timing

COMPILER_FLAGS = ("-O3", "-march=native", "-fopenmp", "-DARMA_NO_DEBUG")
BUILD_DIRECTORY = Path(__file__).parents[2] / "build"


def run_em(problem: Problem, iteration_count: int) -> Timing:
    n, d = problem.X.shape
    k = problem.k
    program = _compile_program(problem.X.dtype, problem.is_diagonal)
    # Armadillo partitions the rows with OpenMP, so it is fastest with one BLAS thread.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "arrays.bin")
        np.concatenate([problem.X, *problem.initial], axis=None).tofile(path)
        command = list(map(str, [program, path, n, d, k, iteration_count]))
        log = subprocess.check_output(command, env=environment, text=True)
        values = np.fromfile(path, problem.X.dtype)
    (seconds,), weights, means, covariances = np.split(values, np.cumsum([1, k, k * d]))
    covariances = covariances.reshape(problem.initial.covariances.shape)
    fitted = Parameters(weights, means.reshape(k, d), covariances)
    return Timing(float(seconds), fitted, log.count("EM: iteration"))


@cache
def _compile_program(dtype: np.dtype, diagonal: bool) -> Path:
    source_path = Path(__file__).with_suffix(".cpp")
    c_type = "float" if dtype == "float32" else "double"
    program = BUILD_DIRECTORY / f"armadillo-{c_type}-{diagonal:d}"
    if not program.exists() or program.stat().st_mtime < source_path.stat().st_mtime:
        BUILD_DIRECTORY.mkdir(exist_ok=True)
        flags = [*COMPILER_FLAGS, f"-DREAL={c_type}", f"-DDIAGONAL={diagonal:d}"]
        subprocess.run(["g++", *flags, source_path, "-o", program, "-larmadillo"], check=True)
    return program
