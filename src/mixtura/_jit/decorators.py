"""The decorators that compile functions.

Apply `jit` or `jit_internal` outermost, and any modifiers below it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, overload

from mixtura._jit.kernel import Kernel
from mixtura._jit.signatures import Arena

Function = TypeVar("Function", bound=Callable[..., Any])
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def optimize_for_size(function: Function) -> Function:
    """Mark `function` to be optimized for size and never inlined, and return it.

    Use it for functions without a loop over rows. Unrolling and vectorizing all such functions
    would make compilation 20% longer.
    """
    function.__dict__["llvm_attributes"] = ("optsize", "noinline")
    return function


def force_inline(function: Function) -> Function:
    """Mark `function` to be always inlined by LLVM, and return it.

    Use it for a function that is called per row, if copying the arguments would dominate its cost.
    """
    function.__dict__["llvm_attributes"] = ("alwaysinline",)
    return function


def allow_reassociation(function: Function) -> Function:
    """Allow LLVM to reorder and fuse the sums in `function`, so that it can vectorize them."""
    function.__dict__["fastmath"] = {"reassoc", "contract"}
    return function


def restrict_to_float64(function: Function) -> Function:
    """Mark the kernel `function` as having no variant for float32 rows, and return it."""
    function.__dict__["is_float64_only"] = True
    return function


@overload
def jit(
    function: Callable[Concatenate[Arena, Parameters], Result],
) -> Callable[Parameters, Result]: ...
@overload
def jit(function: Function) -> Function: ...
def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a kernel, compiled once for the types in its annotations.

    Both Python and compiled code can call it. It returns only scalars, and writes arrays to output
    arguments. See `signatures` for the valid annotations.
    """
    return Kernel(function)


class _InternalFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _dispatcher(self) -> Any:
        from mixtura._jit.compiler import create_function_dispatcher

        return create_function_dispatcher(self._function)

    @property
    def _numba_type_(self) -> Any:
        return self._dispatcher._numba_type_


def jit_internal(function: Function) -> Function:
    """Compile `function` into each kernel that calls it, for the types of the arguments.

    LLVM can inline it, but also optimizes it again for each such kernel. Use `jit` for a large
    function with several callers. Python cannot call the result.
    """
    return cast(Function, _InternalFunction(function))
