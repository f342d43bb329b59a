"""The types of a kernel's parameters and results, read from its annotations.

A kernel is compiled for exactly these types, so all of its machine code can be built in advance.
An annotation is `bool`, `int`, `float`, `range`, an array type of this module, or a tuple or named
tuple of those. Arrays are C-contiguous.

A caller passes a frame: an array of 64-bit words, with the results followed by the arguments.
A scalar is one word, a range is three, and an array is its address followed by its shape.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

ROW_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


class ArrayType(NamedTuple):
    """The type of an array parameter, as the metadata of an `Annotated` type."""

    dtype: Any  # None for the dtype of the rows, for each of which a kernel has one variant
    ndim: int
    is_writable: bool = True


_Floats: TypeAlias = NDArray[np.floating[Any]]
_Integers: TypeAlias = NDArray[np.signedinteger[Any]]

Float1D: TypeAlias = Annotated[_Floats, ArrayType(np.float64, 1)]
Float2D: TypeAlias = Annotated[_Floats, ArrayType(np.float64, 2)]
Float3D: TypeAlias = Annotated[_Floats, ArrayType(np.float64, 3)]
Float4D: TypeAlias = Annotated[_Floats, ArrayType(np.float64, 4)]
RowFloat1D: TypeAlias = Annotated[_Floats, ArrayType(None, 1)]
RowFloat2D: TypeAlias = Annotated[_Floats, ArrayType(None, 2)]
RowFloat3D: TypeAlias = Annotated[_Floats, ArrayType(None, 3)]
ReadOnlyRowFloat1D: TypeAlias = Annotated[_Floats, ArrayType(None, 1, is_writable=False)]
ReadOnlyRowFloat2D: TypeAlias = Annotated[_Floats, ArrayType(None, 2, is_writable=False)]
Int1D: TypeAlias = Annotated[_Integers, ArrayType(np.int64, 1)]
Int2D: TypeAlias = Annotated[_Integers, ArrayType(np.int64, 2)]
Bool1D: TypeAlias = Annotated[NDArray[np.bool_], ArrayType(np.bool_, 1)]
Bool2D: TypeAlias = Annotated[NDArray[np.bool_], ArrayType(np.bool_, 2)]


class Arena:
    """The owner of a kernel's temporary arrays, which are freed when the kernel returns.

    A kernel receives one if its first parameter has this type. Callers omit that argument.
    """


class TupleType(NamedTuple):
    """The type of a tuple or a named tuple."""

    python_class: type
    fields: dict[str, "ValueType"]


ValueType: TypeAlias = type | ArrayType | TupleType  # A `type` is bool, int, float or range.


class Signature(NamedTuple):
    """The types of one variant of a kernel."""

    parameters: TupleType  # without any `Arena`
    result: ValueType  # a scalar, or a tuple of scalars, which is empty for None
    has_arena: bool


def _resolve_fields(python_class: type, annotations: dict[str, Any], row_dtype: Any) -> TupleType:
    fields = {name: _resolve_type(item, row_dtype) for name, item in annotations.items()}
    return TupleType(python_class, fields)


def _resolve_type(annotation: Any, row_dtype: Any) -> ValueType:
    """Return the type that `annotation` denotes, for rows of `row_dtype`."""
    if annotation in (bool, int, float, range):
        scalar_type: type = annotation
        return scalar_type
    if get_origin(annotation) is Annotated:
        array_type: ArrayType = annotation.__metadata__[0]
        dtype = row_dtype if array_type.dtype is None else np.dtype(array_type.dtype)
        return array_type._replace(dtype=dtype)
    if annotation is None or get_origin(annotation) is tuple:
        items = {str(index): item for index, item in enumerate(get_args(annotation))}
        return _resolve_fields(tuple, items, row_dtype)
    if hasattr(annotation, "_fields"):
        return _resolve_fields(annotation, annotation.__annotations__, row_dtype)
    raise TypeError(f"A kernel cannot take or return {annotation}. Use a type of {__name__}.")


def read_signature(function: Callable[..., Any], row_dtype: Any) -> Signature:
    """Return the signature of `function` for rows of `row_dtype`, which may be None."""
    annotations = dict(function.__annotations__)
    result = _resolve_type(annotations.pop("return"), row_dtype)
    parameters = {name: item for name, item in annotations.items() if item is not Arena}
    has_arena = len(parameters) < len(annotations)
    return Signature(_resolve_fields(tuple, parameters, row_dtype), result, has_arena)


def iterate_leaves(value_type: ValueType) -> Iterator[type | ArrayType]:
    """Yield the types within `value_type` that are not tuples, in the order of a frame."""
    if isinstance(value_type, TupleType):
        for field_type in value_type.fields.values():
            yield from iterate_leaves(field_type)
    else:
        yield value_type


def count_words(value_type: ValueType) -> int:
    """Return the number of words that a value of `value_type` occupies in a frame."""
    return sum(
        1 + leaf.ndim if isinstance(leaf, ArrayType) else 3 if leaf is range else 1
        for leaf in iterate_leaves(value_type)
    )


def find_row_dtype(value_type: ValueType, value: Any) -> Any:
    """Return the dtype of the first array in `value` whose dtype `value_type` leaves open.

    `value` is a Python value or a Numba type. The result is None if there is no such array.
    """
    if isinstance(value_type, TupleType):
        dtypes = map(find_row_dtype, value_type.fields.values(), value)
        return next((dtype for dtype in dtypes if dtype is not None), None)
    if isinstance(value_type, ArrayType) and value_type.dtype is None:
        return value.dtype
    return None
