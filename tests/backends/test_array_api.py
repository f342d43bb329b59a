"""The array API backend keeps its precision on each of its code paths."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import to_numpy
from mixtura.backends.dispatch import ARRAY_API_BACKEND, SIMD_BACKEND
from mixtura.backends.expansion import FactorizedExpansion, QuadraticExpansion, build_expansion
from mixtura.backends.protocol import Output
from tests.backends.problems import TOLERANCES, make_problem, to_strict_device
from tests.support import assert_all_close


@pytest.mark.parametrize(
    ("d", "k", "expansion_class"), [(2, 4, QuadraticExpansion), (8, 2, FactorizedExpansion)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distance", [0, 100, 1e5])
def test_scatter_is_accurate_for_distant_clusters(d, k, expansion_class, dtype, distance):
    n = 2000
    X, labels, _, model = make_problem(n, d, k, False, dtype)
    X += (distance * labels[:, None]).astype(dtype)
    model.centers[:] += distance * np.arange(k)[:, None]
    device_block = to_strict_device(DataBlock(X))
    if distance == 0:
        assert type(build_expansion(model, device_block.rows)) is expansion_class
    actual = ARRAY_API_BACKEND.accumulate_statistics(device_block, model)
    expected = SIMD_BACKEND.accumulate_statistics(DataBlock(X), model)
    assert_all_close([actual.scatter / n], [expected.scatter / n], TOLERANCES[dtype] / 10)


@contextmanager
def enable_tf32(device_type):
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("reduce_precision", [enable_tf32, torch.autocast])
@pytest.mark.parametrize("missing_fraction", [0, 0.01])
def test_results_are_accurate_with_reduced_matmul_precision(reduce_precision, missing_fraction):
    n = 5000
    X, _, _, model = make_problem(n, 16, 2, False, np.float32, missing_fraction)
    block = DataBlock(X, missing_per_row=16 * missing_fraction)
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    tensor_block = block._replace(rows=torch.tensor(X, device=device_type))
    with reduce_precision(device_type):
        actual = ARRAY_API_BACKEND.accumulate_statistics(tensor_block, model)
        log_density = ARRAY_API_BACKEND.evaluate_rows(tensor_block, model, Output.LOG_DENSITY)
    expected = SIMD_BACKEND.accumulate_statistics(block, model)
    expected_log_density = SIMD_BACKEND.evaluate_rows(block, model, Output.LOG_DENSITY)
    assert_all_close([actual.scatter / n], [expected.scatter / n], 1e-5)
    np.testing.assert_allclose(to_numpy(log_density), expected_log_density, rtol=1e-5)


def test_evaluate_rows_rejects_imputed_values():
    X, _, _, model = make_problem(5, 2, 2, diagonal=True)
    with pytest.raises(NotImplementedError, match="IMPUTED_VALUES"):
        ARRAY_API_BACKEND.evaluate_rows(
            to_strict_device(DataBlock(X)), model, Output.IMPUTED_VALUES
        )
