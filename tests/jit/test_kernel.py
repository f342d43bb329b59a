"""Calls of kernels from Python and from other kernels."""

import pickle
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from numba import TypingError

from mixtura._jit import cache
from mixtura._jit.decorators import allow_reassociation, jit, jit_internal, restrict_to_float64
from mixtura._jit.intrinsics import allocate_array, allocate_zeros
from mixtura._jit.signatures import Arena, Float1D, Float2D, Int1D, ReadOnlyRowFloat1D, RowFloat2D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import fill_precision_cholesky


@pytest.fixture(scope="module", autouse=True)
def isolate_cache(tmp_path_factory):
    """Keep these kernels out of the real cache, whose key does not cover this file."""
    directory = tmp_path_factory.mktemp("cache") / "kernels"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "find_cache_directories", lambda _: [directory])
        yield


class Affine(NamedTuple):
    coefficients: tuple[float, int]
    is_negated: bool
    columns: Int1D


@jit
def apply_affine(source: ReadOnlyRowFloat1D, affine: Affine, out: RowFloat2D) -> tuple[int, bool]:
    """Write the map of `source` to the chosen columns; return the item size and the sign."""
    scale, offset = affine.coefficients
    for i in range(len(out)):
        for a in affine.columns:
            out[i, a] = (-1 if affine.is_negated else 1) * (scale * source[i] + offset)
    return source.itemsize, affine.is_negated


@jit
def sum_range(values: Float1D, indices: range) -> float:
    total = 0.0
    for i in indices:
        if i >= len(values):
            raise IndexError("The range is too long.")
        total += values[i]
    return total


@jit
def sum_odd_entries(matrix: Float2D, stop: int) -> float:
    return sum_range(matrix[1], range(1, stop, 2))


@jit
def allocate_and_check(arena: Arena, size: int, should_fail: bool) -> int:
    """Return the misalignment of two new arrays plus the sum of the one that is zero."""
    zeros = allocate_zeros(arena, (size,), np.int64)
    matrix = allocate_array(arena, (3, size), np.float32)
    if should_fail:
        raise ValueError("Requested failure.")
    total = np.intp(zeros.ctypes.data) % 64 + np.intp(matrix.ctypes.data) % 64
    for value in zeros:
        total += value
    return total


def make_read_only(array):
    array.flags.writeable = False
    return array


def make_unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1)


AFFINE = Affine((0.5, 3), True, np.array([0, 2]))
EXPECTED = np.array([[-3.0, 0, -3], [-3.5, 0, -3.5], [-4, 0, -4], [-4.5, 0, -4.5]])


def test_kernel_selects_variant_by_dtype():
    for dtype in np.float32, np.float64, np.float32:
        out = np.zeros((4, 3), dtype)
        assert apply_affine(np.arange(4, dtype=dtype), AFFINE, out) == (out.itemsize, True)
        np.testing.assert_array_equal(out, EXPECTED)


@pytest.mark.parametrize(
    "convert",
    [
        make_read_only,
        make_unaligned,
        lambda array: array.repeat(2)[::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.astype(np.int32),
        lambda array: pickle.loads(pickle.dumps(array)),
    ],
    ids=["read_only", "unaligned", "strided", "reversed", "swapped", "int32", "unpickled"],
)
def test_kernel_accepts_any_representation_of_an_input(convert):
    out = np.zeros((4, 3))
    affine = AFFINE._replace(columns=convert(AFFINE.columns.copy()))
    apply_affine(convert(np.arange(4.0)), affine, out)
    np.testing.assert_array_equal(out, EXPECTED)


def test_kernel_accepts_numpy_scalars():
    out = np.zeros((4, 3))
    affine = Affine((np.float32(0.5), np.int32(3)), np.True_, AFFINE.columns)
    apply_affine(np.arange(4.0), affine, out)
    np.testing.assert_array_equal(out, EXPECTED)


def test_kernel_writes_to_noncontiguous_output():
    out = np.zeros((4, 3), order="F")
    apply_affine(np.arange(4.0), AFFINE, out)
    np.testing.assert_array_equal(out, EXPECTED)


def test_kernel_does_not_write_to_read_only_output():
    out = make_read_only(np.zeros((4, 3)))
    with pytest.raises(ValueError, match="read-only"):
        apply_affine(np.arange(4.0), AFFINE, out)
    assert not out.any()


@pytest.mark.parametrize(
    "arguments",
    [
        (np.zeros(4), AFFINE),
        (np.zeros(4), AFFINE, np.zeros((4, 3)), 1),
        (np.zeros(4), AFFINE, np.zeros(4)),
        (np.zeros(4), AFFINE, [[0.0]]),
        (np.zeros(4), tuple(AFFINE), np.zeros((4, 3))),
        (np.zeros(4, complex), AFFINE, np.zeros((4, 3))),
        (np.zeros(4), AFFINE._replace(coefficients=(0.5, 0.5)), np.zeros((4, 3))),
        (np.zeros(4), AFFINE._replace(coefficients=("0.5", 1)), np.zeros((4, 3))),
        (np.zeros(4), AFFINE._replace(columns=np.zeros(1)), np.zeros((4, 3))),
    ],
)
def test_kernel_rejects_arguments_of_another_type(arguments):
    apply_affine(np.zeros(4), AFFINE, np.zeros((4, 3)))
    with pytest.raises(TypeError):
        apply_affine(*arguments)


def test_kernel_calls_another_kernel_and_propagates_its_exception():
    matrix = np.arange(12.0).reshape(2, 6)
    assert sum_odd_entries(matrix, 6) == matrix[1, 1::2].sum()
    with pytest.raises(IndexError, match="too long"):
        sum_odd_entries(matrix, 8)


def test_call_with_noncontiguous_array_fails_to_compile():
    @jit
    def sum_column(matrix: Float2D) -> float:
        return sum_range(matrix[:, 0], range(1))

    with pytest.raises(TypingError, match="takes values of"):
        sum_column(np.zeros((2, 2)))


def test_kernel_without_exact_array_type_is_rejected():
    @jit
    def get_first_value(values: FloatArray) -> float:
        return values[0]

    with pytest.raises(TypeError, match="A kernel cannot take"):
        get_first_value(np.zeros(1))


def test_float64_only_kernel_rejects_float32_rows():
    @jit
    @restrict_to_float64
    def count_values(values: ReadOnlyRowFloat1D) -> int:
        return len(values)

    with pytest.raises(TypeError, match="no variant for float32"):
        count_values(np.zeros(1, np.float32))


def test_kernel_that_needs_numba_at_run_time_is_rejected():
    @jit
    def count_rows(values: Float1D) -> int:
        return len(values.reshape(-1, 2))

    with pytest.raises(TypeError, match="Numba's runtime"):
        count_rows(np.zeros(4))


def test_arena_is_aligned_and_freed_on_return_and_on_error(request):
    assert allocate_and_check(5, False) == 0
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    assert allocate_and_check(10**6, False) == 0
    with pytest.raises(ValueError, match="Requested failure"):
        allocate_and_check(10**6, True)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    assert retained_bytes < 10**6 < peak_bytes


def test_failed_allocation_raises_memory_error():
    with pytest.raises(MemoryError):
        allocate_and_check(2**56, False)


def test_callee_does_not_inherit_reassociation_from_its_caller():
    @jit_internal
    def sum_in_order(values):
        total = 0.0
        for i in range(len(values)):
            total += values[i]
        return total

    @jit
    @allow_reassociation
    def call_sum(values: Float1D) -> float:
        return sum_in_order(values)

    values = np.ones(99)
    values[0] = 2.0**53
    assert call_sum(values) == 2.0**53


def test_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(fill_precision_cholesky)) is fill_precision_cholesky
