"""Arrays in an `Arena`, and access to raw memory and C functions.

Kernels do not use Numba's runtime, because it is not loaded with their code, and because its
reference counting would take half the time of a small EM iteration. An arena is instead the head
of a linked list of memory blocks, each of which starts with the address of the next.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from mixtura._jit.numba_internals import (
    Code,
    declare_llvm_function,
    define_intrinsic,
    emit_array,
    unpack_tuple,
)

WORD = ir.IntType(64)
POINTER = ir.IntType(8).as_pointer()
ARENA_TYPE = types.CPointer(types.voidptr)
CACHE_LINE_BYTES = 64


def _emit_c_call(builder: Code, name: str, result_type: Code, arguments: Sequence[Code]) -> Code:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(declare_llvm_function(builder.module, function_type, name), arguments)


def _define_allocation(shape: Code, dtype: Code, allocate: Callable[[Code, Code], Code]) -> Code:
    array_type = types.Array(dtype.dtype, len(shape), "C")

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        arena, shape_tuple, _ = values
        lengths = unpack_tuple(builder, shape_tuple)
        size = WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
        for length in lengths:
            size = builder.mul(size, length)
        block = allocate(builder, builder.add(size, WORD(CACHE_LINE_BYTES)))
        with builder.if_then(builder.icmp_unsigned("==", block, POINTER(None)), likely=False):
            message = "A kernel could not allocate its workspace."
            context.call_conv.return_user_exc(builder, MemoryError, (message,))
        builder.store(builder.load(arena), builder.bitcast(block, POINTER.as_pointer()))
        builder.store(block, arena)
        # The block is aligned to a word, so the next cache line starts after the link.
        misalignment = builder.and_(builder.ptrtoint(block, WORD), WORD(CACHE_LINE_BYTES - 1))
        data = builder.gep(block, [builder.sub(WORD(CACHE_LINE_BYTES), misalignment)])
        return emit_array(context, builder, array_type, data, lengths)

    return array_type(ARENA_TYPE, types.UniTuple(types.intp, len(shape)), dtype), emit_code


@define_intrinsic
def allocate_array(_: Code, arena: Code, shape: Code, dtype: Code) -> Code:
    """Return an uninitialized array in `arena`, aligned to a cache line. `shape` is a tuple."""
    return _define_allocation(
        shape,
        dtype,
        lambda builder, size: _emit_c_call(builder, "PyMem_RawMalloc", POINTER, [size]),
    )


@define_intrinsic
def allocate_zeros(_: Code, arena: Code, shape: Code, dtype: Code) -> Code:
    """Return an array of zeros; see `allocate_array`."""
    return _define_allocation(
        shape,
        dtype,
        lambda builder, size: _emit_c_call(builder, "PyMem_RawCalloc", POINTER, [size, WORD(1)]),
    )


def emit_arena_release(builder: Code, arena: Code) -> None:
    """Emit a loop that frees the blocks of `arena`."""
    condition, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(condition)
    builder.position_at_end(condition)
    block = builder.load(arena)
    builder.cbranch(builder.icmp_unsigned("==", block, POINTER(None)), end, body)
    builder.position_at_end(body)
    builder.store(builder.load(builder.bitcast(block, POINTER.as_pointer())), arena)
    _emit_c_call(builder, "PyMem_RawFree", ir.VoidType(), [block])
    builder.branch(condition)
    builder.position_at_end(end)


def _define_load(value_type: Code) -> Code:
    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        pointer_type = context.get_value_type(value_type).as_pointer()
        return builder.load(builder.inttoptr(values[0], pointer_type))

    return value_type(types.intp), emit_code


@define_intrinsic
def load_word(_: Code, address: Code) -> Code:
    """Return the 64-bit integer or pointer at the integer `address`."""
    return _define_load(types.int64)


@define_intrinsic
def load_int(_: Code, address: Code) -> Code:
    """Return the C `int` at the integer `address`."""
    return _define_load(types.intc)


@define_intrinsic
def store_word(_: Code, address: Code, value: Code) -> Code:
    """Write `value` to the integer `address`, as a 64-bit float or integer."""

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> None:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()))

    word_type = types.float64 if isinstance(value, types.Float) else types.int64
    return types.void(types.intp, word_type), emit_code


def _define_c_caller(result_type: Code) -> Callable[..., Any]:
    """Return an intrinsic that calls the C function of a literal name, with integer arguments.

    Every supported platform passes an `int` or a pointer in the same register as a 64-bit integer.
    """

    def call_c_function(_: Code, name: Code, *arguments: Code) -> Code:
        def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
            words = unpack_tuple(builder, values[1]) if arguments else []
            return _emit_c_call(
                builder, name.literal_value, context.get_value_type(result_type), words
            )

        if not isinstance(name, types.StringLiteral):
            return None
        word_types = types.StarArgTuple.from_types([types.int64] * len(arguments))
        return result_type(name, word_types), emit_code

    return define_intrinsic(call_c_function)


call_word_function = _define_c_caller(types.int64)
call_int_function = _define_c_caller(types.intc)
call_float_function = _define_c_caller(types.float64)
