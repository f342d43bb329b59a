"""Factories that store the same rows in every supported kind of input.

A factory takes `(X, directory, **row_arrays)`, where `row_arrays` may have `weights` and `labels`.
It returns the input, and the keyword arguments that pass these arrays to `fit`.
"""

from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise

import array_api_strict
import dask.array
import dask.dataframe
import numpy as np
import pandas as pd

from mixtura._utils import devices
from mixtura.backends import array_api
from mixtura.data import dask_collections, dataset, partitions
from mixtura.io import csv, disk, fields, npy, parquet

# The environments of `make oldest` and `make newest` have no PyTorch.
torch = import_module("torch") if find_spec("torch") else None
SIMULATED_DEVICE = array_api_strict.Device("device1")  # NumPy cannot read arrays on it.


def reduce_size_limits(monkeypatch):
    """Make a few thousand rows take the out-of-core code paths, and CPU tensors the GPU ones."""
    for module, name, value in [
        (disk, "MAX_IN_MEMORY_BYTES", 1000),
        (disk, "WINDOW_BYTES", 5000),
        (dask_collections, "MAX_LOCAL_BYTES", 20_000),
        (fields, "SAMPLE_FIELD_COUNT", 2000),
        (csv, "BLOCK_BYTES", 2**14),
        (parquet, "BATCH_VALUE_COUNT", 2000),
        (npy, "BATCH_VALUE_COUNT", 2000),
        (partitions, "MAX_BLOCK_VALUES", 2**13),
        (partitions, "MAX_FILE_PARTITIONS", 3),
        (partitions, "DEVICE_PARTITION_VALUES", 2**15),
        (array_api, "MAX_TEMPORARY_ENTRIES", 2**17),
        (dataset, "MAX_VALUES_IN_MEMORY", 2**15),
        (partitions, "is_cpu_tensor", lambda _: False),
    ]:
        monkeypatch.setattr(module, name, value)


def make_uneven_lengths(n):
    """Return partition lengths that sum to `n`, some of which are 0."""
    return 0, n // 7, 1, 0, n - n // 7 - 1 - n // 2, n // 2, 0


def make_frame(X, **extra_columns):
    """Return a data frame with columns x0, x1, ... from `X`, followed by `extra_columns`."""
    return pd.DataFrame({f"x{j}": column for j, column in enumerate(X.T)} | extra_columns)


def to_numpy(output):
    """Return `output`, which may be a Dask collection or on a device, as a NumPy array."""
    return np.asarray(output.compute() if hasattr(output, "compute") else devices.to_numpy(output))


def _split_frame(frame):
    offsets = np.cumsum([0, *make_uneven_lengths(len(frame))])
    return [frame[start:stop] for start, stop in pairwise(offsets)]


def _write_npy(X, directory, **row_arrays):
    path = directory / "rows.npy"
    np.save(path, X)
    return path, row_arrays


def _write_fortran_npy(X, directory, **row_arrays):
    return _write_npy(np.asfortranarray(X), directory, **row_arrays)


def _write_parquet(X, directory, **row_arrays):
    for i, partition in enumerate(_split_frame(make_frame(X, **row_arrays))):
        partition.to_parquet(directory / f"part.{3 * i}.parquet", row_group_size=700)
    return directory, {name: name for name in row_arrays}


def _write_csv(X, directory, **row_arrays):
    path = directory / "rows.csv"
    make_frame(X, **row_arrays).to_csv(path, index=False)
    return str(path), {name: name for name in row_arrays}


def _make_dask_array(X, _, **row_arrays):
    rows = dask.array.from_array(X, (make_uneven_lengths(len(X)), 2))
    arguments = {
        name: dask.array.from_array(array, len(X) // 3) for name, array in row_arrays.items()
    }
    return rows, arguments


def _make_dask_frame(X, _, **row_arrays):
    frames = _split_frame(make_frame(X, **row_arrays))
    return dask.dataframe.from_map(pd.DataFrame, frames), {name: name for name in row_arrays}


def _make_strict_array(X, _, **row_arrays):
    return array_api_strict.asarray(X, device=SIMULATED_DEVICE), row_arrays


def _make_cpu_tensor(X, _, **row_arrays):
    arguments = {name: torch.tensor(array) for name, array in row_arrays.items()}
    return torch.tensor(X, requires_grad=True), arguments


def _make_cuda_tensor(X, _, **row_arrays):
    return torch.tensor(X, device="cuda"), row_arrays


def _make_cupy_array(X, _, **row_arrays):
    return import_module("cupy").asarray(X), row_arrays


INPUT_FACTORIES = {
    "npy": _write_npy,
    "npy in Fortran order": _write_fortran_npy,
    "parquet": _write_parquet,
    "csv": _write_csv,
    "dask array": _make_dask_array,
    "dask frame": _make_dask_frame,
    "strict": _make_strict_array,
}
REPRESENTATIVE_INPUTS = ["parquet", "dask frame"]  # One for each executor and device.
if torch:
    INPUT_FACTORIES["torch"] = _make_cpu_tensor
    REPRESENTATIVE_INPUTS.append("torch")
if torch and torch.cuda.is_available():
    INPUT_FACTORIES["cuda"] = _make_cuda_tensor
    REPRESENTATIVE_INPUTS.append("cuda")
    if find_spec("cupy"):
        INPUT_FACTORIES["cupy"] = _make_cupy_array
        REPRESENTATIVE_INPUTS.append("cupy")
