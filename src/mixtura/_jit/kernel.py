"""`Kernel`: a function whose machine code is loaded on its first call, or else compiled."""

import sys
from collections.abc import Callable
from functools import cache, cached_property, update_wrapper
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding as llvm

from mixtura._jit.cache import ObjectCode, read_stored_code, write_cached_code
from mixtura._jit.frames import EntryPoint, call_with_copies, unpack_arguments
from mixtura._jit.process import LOADER_LOCK, defer_interrupts
from mixtura._jit.signatures import (
    ROW_DTYPES,
    ArrayType,
    Signature,
    find_row_dtype,
    iterate_leaves,
    read_signature,
)
from mixtura._jit.targets import create_target_machine, get_target, is_supported
from mixtura._utils.formatting import is_stderr_terminal

KERNELS: dict[str, "Kernel"] = {}  # Those of the imported modules, by qualified name.
COMPILATION_NOTICE = "Mixtura is compiling for this machine; later runs skip this."
NO_CACHE_NOTICE = (
    "Mixtura cannot store its compiled code, so every process compiles again. Set NUMBA_CACHE_DIR "
    "to a writable directory that no other user can modify."
)


class Variant(NamedTuple):
    """A kernel for one dtype of the rows."""

    symbol: str  # the kernel's qualified name, a hyphen, and the name of the dtype
    signature: Signature


class Kernel:
    """A separately compiled function, which Python code and other kernels call by position."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.function = function
        self.name = f"{function.__module__}.{function.__name__}"
        self._parameter_count = -1  # Unknown until a variant is loaded.
        self._entry_points: dict[str, EntryPoint] = {}
        KERNELS[self.name] = self

    def __reduce__(self) -> str:
        return self.function.__name__

    @cached_property
    def _generic_signature(self) -> Signature:
        return read_signature(self.function, None)

    @cached_property
    def row_dtypes(self) -> tuple[np.dtype[Any], ...]:
        """The dtypes of the rows for which there is a variant."""
        leaves = iterate_leaves(self._generic_signature.parameters)
        is_generic = any(isinstance(leaf, ArrayType) and leaf.dtype is None for leaf in leaves)
        has_float32 = is_generic and not hasattr(self.function, "is_float64_only")
        return ROW_DTYPES if has_float32 else ROW_DTYPES[:1]

    def get_variant(self, row_dtype: np.dtype[Any]) -> Variant:
        """Return the variant for `row_dtype`, which is one of `row_dtypes`."""
        return Variant(f"{self.name}-{row_dtype}", read_signature(self.function, row_dtype))

    def select_variant(self, arguments: Any) -> Variant:
        """Return the variant for `arguments`, which are Python values or Numba types."""
        parameters = self._generic_signature.parameters
        if len(arguments) != len(parameters.fields):
            raise TypeError(f"{self.name} takes the arguments {list(parameters.fields)}.")
        is_float32 = str(find_row_dtype(parameters, arguments)) == "float32"
        row_dtype = ROW_DTYPES[1 if is_float32 else 0]
        if row_dtype not in self.row_dtypes:
            raise TypeError(f"{self.name} has no variant for {row_dtype} rows.")
        return self.get_variant(row_dtype)

    @cached_property
    def _numba_type_(self) -> Any:
        from mixtura._jit.compiler import create_call_type

        return create_call_type(self.select_variant)

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == self._parameter_count:
            for entry_point in self._entry_points.values():
                result = entry_point(arguments)
                if result is not NotImplemented:
                    return result
        return self._load_and_call(arguments)

    def _load_and_call(self, arguments: tuple[Any, ...]) -> Any:
        with LOADER_LOCK:
            symbol, signature = self.select_variant(arguments)
            if symbol not in self._entry_points:
                unpacker_address = _link_symbol(_UNPACKER.get_variant(ROW_DTYPES[0]).symbol)
                entry_point = EntryPoint(signature, _link_symbol(symbol), unpacker_address)
                # A new dict, because other threads may be iterating over the present one.
                self._entry_points = self._entry_points | {symbol: entry_point}
                self._parameter_count = len(arguments)
        entry_point = self._entry_points[symbol]
        result = call_with_copies(entry_point, signature.parameters, arguments)
        if result is NotImplemented:
            raise TypeError(f"The arguments of {self.name} do not match {signature.parameters}.")
        return result


_UNPACKER = Kernel(unpack_arguments)


def compile_symbol(symbol: str) -> ObjectCode:
    """Compile the variant `symbol` of an imported kernel, for `get_target()`."""
    from mixtura._jit.compiler import compile_kernel

    name, _, dtype_name = symbol.rpartition("-")
    kernel = KERNELS[name]
    return compile_kernel(kernel.function, *kernel.get_variant(np.dtype(dtype_name)))


@cache
def _print_once(message: str) -> None:
    if sys.stderr:
        print(message, file=sys.stderr)


def _read_or_compile(symbol: str) -> ObjectCode:
    target_name = get_target().name
    if code := read_stored_code(symbol, target_name):
        return code
    if is_stderr_terminal():
        _print_once(COMPILATION_NOTICE)
    with defer_interrupts():
        code = compile_symbol(symbol)
    if not write_cached_code(symbol, target_name, code):
        _print_once(NO_CACHE_NOTICE)
    return code


@cache
def _get_linker() -> llvm.ExecutionEngine:
    if not is_supported(get_target()):
        raise RuntimeError(f"This CPU cannot run code for the build target {get_target().name}.")
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())


@cache
def _link_symbol(symbol: str) -> int:
    """Return the address of `symbol`, after loading its code and that of the kernels it calls."""
    code = _read_or_compile(symbol)
    for dependency in code.dependencies:
        _link_symbol(dependency)
    linker = _get_linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    linker.finalize_object()
    address: int = linker.get_function_address(symbol)
    return address
