"""The conversion of Python arguments to a kernel's frame, and of its results to Python values.

In Python, reading the 45 arrays of an EM iteration would take longer than a small iteration. So
`unpack_arguments` is itself a kernel, which follows a table that describes the parameters.
"""

import ctypes
import pickle
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np

from mixtura._jit.intrinsics import (
    call_float_function,
    call_int_function,
    call_word_function,
    load_int,
    load_word,
    store_word,
)
from mixtura._jit.signatures import (
    ArrayType,
    Signature,
    TupleType,
    ValueType,
    count_words,
    iterate_leaves,
)

WORD_BYTES = 8
# The byte offsets of fields of `PyArrayObject`, which NumPy's ABI fixes.
DATA_OFFSET = object.__basicsize__
NDIM_OFFSET = DATA_OFFSET + WORD_BYTES
SHAPE_OFFSET = DATA_OFFSET + 2 * WORD_BYTES
DTYPE_OFFSET = DATA_OFFSET + 5 * WORD_BYTES
FLAGS_OFFSET = DATA_OFFSET + 6 * WORD_BYTES
NPY_ARRAY_C_CONTIGUOUS = 0x1
NPY_ARRAY_ALIGNED = 0x100
NPY_ARRAY_WRITEABLE = 0x400
PY_EQ = 2
RESULT_FORMATS: dict[Any, str] = {bool: "?7x", int: "q", float: "d"}


class Kind(IntEnum):
    """The kind of value that a row of the parameter table describes."""

    END = 0
    BOOL = 1
    INT = 2
    FLOAT = 3
    ARRAY = 4
    TUPLE = 5


class Column(IntEnum):
    """The byte offsets of the words in a row of the parameter table."""

    KIND = 0
    PARENT = 8  # the offset in the frame of the address of the enclosing tuple
    INDEX = 16  # within that tuple
    DESTINATION = 24  # the offset in the frame; for a tuple, that of its address
    CLASS = 32  # the address of the class of a tuple or an array
    NDIM = 40  # the number of dimensions of an array
    DTYPE = 48  # the address of the dtype of an array
    FLAGS = 56  # the flags that an array must have


ROW_BYTES = len(Column) * WORD_BYTES
SCALAR_KINDS: dict[Any, Kind] = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT}


def unpack_arguments(row: int, frame: int) -> bool:
    """Copy Python values to the address `frame`, as the table at the address `row` describes.

    Returns False if a value has another type. The caller holds the GIL, and raises any exception
    that is set.
    """
    while load_word(row + Column.KIND) != Kind.END:
        kind = load_word(row + Column.KIND)
        parent = load_word(frame + load_word(row + Column.PARENT))
        value = call_word_function("PyTuple_GetItem", parent, load_word(row + Column.INDEX))
        if not value:
            return False
        destination = frame + load_word(row + Column.DESTINATION)
        ndim = load_word(row + Column.NDIM)
        if kind == Kind.BOOL:
            store_word(destination, call_int_function("PyObject_IsTrue", value))
        elif kind == Kind.INT:
            store_word(destination, call_word_function("PyLong_AsLongLong", value))
        elif kind == Kind.FLOAT:
            store_word(destination, call_float_function("PyFloat_AsDouble", value))
        elif call_int_function("PyObject_IsInstance", value, load_word(row + Column.CLASS)) != 1:
            return False
        elif kind == Kind.TUPLE:
            store_word(destination, value)
        else:
            dtype = load_word(value + DTYPE_OFFSET)
            expected_dtype = load_word(row + Column.DTYPE)
            flags = load_word(row + Column.FLAGS)
            if (
                load_int(value + NDIM_OFFSET) != ndim
                or load_int(value + FLAGS_OFFSET) & flags != flags
                or call_int_function("PyObject_RichCompareBool", dtype, expected_dtype, PY_EQ) != 1
            ):
                return False
            store_word(destination, load_word(value + DATA_OFFSET))
            shape = load_word(value + SHAPE_OFFSET)
            for offset in range(0, ndim * WORD_BYTES, WORD_BYTES):
                store_word(destination + WORD_BYTES + offset, load_word(shape + offset))
        if kind <= Kind.FLOAT and call_word_function("PyErr_Occurred"):
            return False
        row += ROW_BYTES
    return True


class _ExceptionInfo(ctypes.Structure):
    """The start of Numba's description of an exception: the pickle of its class and arguments."""

    _fields_ = (("pickle_address", ctypes.c_void_p), ("pickle_size", ctypes.c_int32))


def _rebuild_exception(address: int) -> BaseException:
    info = _ExceptionInfo.from_address(address)
    exception_class, arguments, _ = pickle.loads(
        ctypes.string_at(info.pickle_address, info.pickle_size)
    )
    exception: BaseException = exception_class(*(arguments or ()))
    return exception


class EntryPoint:
    """A callable for loaded machine code, which takes the tuple of the kernel's arguments.

    It returns `NotImplemented` if they do not have exactly the types of `signature`. The memory of
    a call holds the frame of `unpack_arguments`, the frame of the kernel, and tuple addresses.
    """

    HEADER_WORDS = 3  # the result and the two arguments of `unpack_arguments`

    def __init__(self, signature: Signature, address: int, unpacker_address: int) -> None:
        self._signature = signature  # It keeps alive the objects whose addresses are in the table.
        # Both take the address of a frame, and return that of any exception. Only the second
        # releases the GIL.
        self._unpack = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(unpacker_address)
        self._run = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
        result_formats = [RESULT_FORMATS[leaf] for leaf in iterate_leaves(signature.result)]
        self._result_struct = struct.Struct("=" + "".join(result_formats))
        self._returns_scalar = not isinstance(signature.result, TupleType)

        self._root_word = len(result_formats) + count_words(signature.parameters)
        self._word_count = self._root_word + 1
        self._rows: list[list[int]] = []
        self._describe_fields(signature.parameters, self._root_word, len(result_formats))
        self._table = np.array([*self._rows, [Kind.END] * len(Column)], np.int64)
        self._table_address = self._table.ctypes.data
        self._memory_type = ctypes.c_int64 * (self.HEADER_WORDS + self._word_count)

    def _describe_fields(self, tuple_type: TupleType, parent_word: int, word: int) -> None:
        """Add table rows for the fields of a tuple, which are stored from `word` of the frame."""
        for index, field in enumerate(tuple_type.fields.values()):
            source = [parent_word * WORD_BYTES, index]
            if isinstance(field, TupleType):
                address_word = self._word_count
                self._word_count += 1
                destination = address_word * WORD_BYTES
                self._rows.append(
                    [Kind.TUPLE, *source, destination, id(field.python_class), 0, 0, 0]
                )
                self._describe_fields(field, address_word, word)
            elif isinstance(field, ArrayType):
                flags = NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
                flags |= NPY_ARRAY_WRITEABLE if field.is_writable else 0
                checks = [id(np.ndarray), field.ndim, id(field.dtype), flags]
                self._rows.append([Kind.ARRAY, *source, word * WORD_BYTES, *checks])
            else:
                self._rows.append([SCALAR_KINDS[field], *source, word * WORD_BYTES, 0, 0, 0, 0])
            word += count_words(field)

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        memory = self._memory_type()
        header = ctypes.addressof(memory)
        frame = header + self.HEADER_WORDS * WORD_BYTES
        memory[1] = self._table_address
        memory[2] = frame
        memory[self.HEADER_WORDS + self._root_word] = id(arguments)
        self._unpack(header)
        if not memory[0]:
            return NotImplemented
        if exception_address := self._run(frame):
            raise _rebuild_exception(exception_address)
        results = self._result_struct.unpack_from(memory, frame - header)
        return results[0] if self._returns_scalar else results or None


def call_with_copies(
    function: Callable[[tuple[Any, ...]], Any], parameters: TupleType, arguments: tuple[Any, ...]
) -> Any:
    """Return `function(arguments)`, with copies of the arrays that do not match `parameters`.

    Such an array is read-only, as in a memory-mapped model, or has another memory order or a
    narrower dtype. Any change to a copy is written back to the original.
    """
    copies = []

    def convert_value(value_type: ValueType, value: Any) -> Any:
        if isinstance(value_type, TupleType) and isinstance(value, tuple):
            items = map(convert_value, value_type.fields.values(), value)
            return tuple.__new__(type(value), items)
        if isinstance(value_type, ArrayType) and isinstance(value, np.ndarray):
            flags = value.flags
            has_access = flags.writeable or not value_type.is_writable
            if not (
                value.dtype == value_type.dtype
                and flags.c_contiguous
                and flags.aligned
                and has_access
            ):
                copies.append((value, value.astype(value_type.dtype, order="C", casting="safe")))
                return copies[-1][1]
        return value

    result = function(convert_value(parameters, arguments))
    for original, copy in copies:
        if copy.tobytes() != original.astype(copy.dtype, copy=False).tobytes():
            np.copyto(original, copy, casting="safe")
    return result
