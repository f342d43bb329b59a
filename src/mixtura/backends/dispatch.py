"""Backend selection."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura.backends.array_api import ArrayApiBackend
from mixtura.backends.factor import FactorBackend
from mixtura.backends.inexact import InexactBackend
from mixtura.backends.packing import PackedMixture
from mixtura.backends.protocol import Backend, Output
from mixtura.backends.simd.backend import SimdBackend
from mixtura.model.layouts import has_factor_layout

SIMD_BACKEND = SimdBackend()
INEXACT_BACKEND = InexactBackend(SIMD_BACKEND)
ARRAY_API_BACKEND = ArrayApiBackend()
FACTOR_BACKEND = FactorBackend()


def select_backend(block: DataBlock, model: PackedMixture) -> Backend:
    """Return the backend for the layout of `model`, and the array library that holds `block`."""
    if has_factor_layout(model.precision_cholesky):
        assert not block.has_inexact_values
        return FACTOR_BACKEND
    if block.has_inexact_values:
        return INEXACT_BACKEND
    return SIMD_BACKEND if isinstance(block.rows, np.ndarray) else ARRAY_API_BACKEND


def write_row_outputs(
    block: DataBlock, model: PackedMixture, output: Output, out: NDArray[Any]
) -> bool:
    """Write `output` for each row of the NumPy `block` under `model` to the C-contiguous `out`.

    `out` may have any float dtype; for `Output.ASSIGNMENTS` it must be `np.intp`. For
    `Output.IMPUTED_VALUES`, exact entries need not be written. Returns whether every row has a
    finite log-joint density under some component.
    """
    if has_factor_layout(model.precision_cholesky):
        assert not block.has_inexact_values
        return FACTOR_BACKEND.write_row_outputs(block, model, output, out)
    backend = INEXACT_BACKEND if block.has_inexact_values else SIMD_BACKEND
    return backend.write_row_outputs(block, model, output, out)
