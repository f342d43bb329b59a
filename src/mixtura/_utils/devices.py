"""Operations on arrays of any array API library, such as PyTorch or CuPy, on any device."""

from typing import Any

import numpy as np
from array_api_compat import (
    array_namespace,
    device,
    is_cupy_array,
    is_torch_array,
    to_device,
)
from numpy.typing import NDArray

Array = Any  # An array of NumPy, or of any library that follows the array API standard.

# The matrix that detects reduced-precision products. A smaller product may use full precision.
PROBE_MATRIX_SIZE = 256
PROBE_VALUE = 1 + 2**-13  # It rounds to 1 in TF32, float16 and bfloat16.


def is_array_api(data: Any) -> bool:
    """Return whether `data` is an array of an array API library other than NumPy."""
    if isinstance(data, np.ndarray) or not hasattr(data, "__dlpack__"):
        return False
    return hasattr(data, "__array_namespace__") or is_torch_array(data) or is_cupy_array(data)


def is_cpu_tensor(array: Array) -> bool:
    """Return whether `array` is a PyTorch CPU tensor, which compiled code can read in place."""
    return bool(is_torch_array(array) and array.device.type == "cpu")


def get_namespace(array: Array) -> Any:
    """Return the array API namespace of `array`."""
    return np if isinstance(array, np.ndarray) else array_namespace(array)


def detach_gradients(array: Array) -> Array:
    """Return `array`, detached from the autograd graph if it is a PyTorch tensor."""
    return array.detach() if is_torch_array(array) else array


def get_numpy_dtype(array: Array) -> np.dtype[Any]:
    """Return the NumPy dtype that represents the values of `array`: float32 for bfloat16."""
    dtype: np.dtype[Any] = to_numpy(array[:0, ...] if is_array_api(array) else array).dtype
    return dtype


def supports_float64(array: Array) -> bool:
    """Return whether the device of `array` supports float64. Apple GPUs do not."""
    info = get_namespace(array).__array_namespace_info__()
    return "float64" in info.dtypes(device=device(array), kind="real floating")


def upcast_for_matmul(array: Array) -> Array:
    """Return `array`, cast to float64 if matrix products in its dtype have reduced precision.

    TF32 and autocast reduce the precision for a process or a thread. Each library has different
    settings for them, so this function computes a test product instead of reading the settings.
    """
    xp = get_namespace(array)
    if array.dtype == xp.float64:
        return array
    shape = (PROBE_MATRIX_SIZE, PROBE_MATRIX_SIZE)
    probe = xp.full(shape, PROBE_VALUE, dtype=array.dtype, device=device(array))
    has_full_precision = float((probe @ probe)[0, 0]) > PROBE_MATRIX_SIZE
    return array if has_full_precision else xp.astype(array, xp.float64)


def to_numpy(array: Array) -> NDArray[Any]:
    """Return `array` as a NumPy array, which is a view if `array` is in host memory.

    An object that is not an array API array is returned unchanged.
    """
    if not is_array_api(array):
        return array  # type: ignore[no-any-return]
    if is_torch_array(array) and array.dtype == get_namespace(array).bfloat16:
        array = array.float()
    if is_torch_array(array) or is_cupy_array(array):
        array = to_device(detach_gradients(array), "cpu")
    return np.from_dlpack(array)


def to_device_of(array: Array, values: Array, dtype: Any = None) -> Array:
    """Return `values` as an array with the library and the device of `array`."""
    if isinstance(array, np.ndarray):
        return np.asarray(values, dtype)
    if isinstance(values, np.ndarray):
        needs_float32 = values.dtype == np.float64 and dtype is None and not supports_float64(array)
        # PyTorch warns if the array is read-only.
        values = np.require(values, np.float32 if needs_float32 else None, "W")
    return get_namespace(array).asarray(values, dtype=dtype, device=device(array))


def cast_array(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` as an aligned array of the NumPy float `dtype`, copying only if necessary."""
    if isinstance(array, np.ndarray):
        return array if array.dtype == dtype and array.flags.aligned else array.astype(dtype)
    xp = get_namespace(array)
    return xp.astype(array, getattr(xp, dtype.name), copy=False)


def take_indices(array: Array, indices: NDArray[Any], axis: int = 0) -> Array:
    """Return the elements of `array` at the NumPy `indices` along `axis`."""
    if isinstance(array, np.ndarray) and axis == 0:
        # `take` copies a strided array before it indexes.
        return array.take(indices, 0) if array.flags.c_contiguous else array[indices]
    return get_namespace(array).take(array, to_device_of(array, indices), axis=axis)


def is_outside_box(rows: Array, box: Array) -> Array:
    """Return an (n,) mask of the `rows` that have a value below `box[0]` or above `box[1]`."""
    bounds = to_device_of(rows, box)
    return get_namespace(rows).any((rows < bounds[0, :]) | (rows > bounds[1, :]), axis=1)
