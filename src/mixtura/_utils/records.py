"""Faster equivalents of two standard functions, for the records that every EM run creates."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property", "replace"]

if TYPE_CHECKING:  # mypy has special support for the originals.
    from dataclasses import replace
    from functools import cached_property
else:

    class cached_property:
        """`functools.cached_property` without the lock that all instances share in Python 3.11."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function = function
            self.__doc__ = function.__doc__

        def __get__(self, record: Any, owner: type | None = None) -> Any:
            if record is None:
                return self
            value = vars(record)[self._function.__name__] = self._function(record)
            return value

    def replace(record: Any, /, **changes: Any) -> Any:
        """Return `dataclasses.replace(record, **changes)`, in a third of the time.

        `__init__` is not called, so the class must have no `__post_init__`, slots, `ClassVar` or
        field with `init=False`. Cached properties are not copied.
        """
        values = vars(record) | changes
        for name in values.keys() - record.__dataclass_fields__.keys():
            if name in changes:
                raise TypeError(f"{type(record).__name__} has no field {name!r}.")
            del values[name]
        copy = object.__new__(type(record))
        object.__setattr__(copy, "__dict__", values)
        return copy
