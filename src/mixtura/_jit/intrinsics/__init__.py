"""Functions that only compiled code can call, and that emit LLVM instructions directly.

Import them from this package, not from its modules. The result is a reference that Numba resolves
when it compiles a caller, so that importing a kernel does not import Numba.
"""

from functools import cached_property
from importlib import import_module
from typing import Any, TypeAlias

MODULE_NAMES = ("memory", "vector", "vector_math")

Vector: TypeAlias = Any  # A value of `vector.VectorType`, which exists only inside compiled code.


class _IntrinsicReference:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _numba_type_(self) -> Any:
        from mixtura._jit.numba_internals import get_numba_type

        for module_name in MODULE_NAMES:
            definitions = vars(import_module(f"{__name__}.{module_name}"))
            if self._name in definitions:
                return get_numba_type(definitions[self._name])
        raise ImportError(f"No module of {__name__} defines {self._name!r}.")


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name in MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _IntrinsicReference(name)
