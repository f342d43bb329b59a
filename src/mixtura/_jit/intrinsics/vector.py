"""A portable SIMD vector type for Numba, with arithmetic, reductions, loads and stores.

A vector spans several registers, so every expression on vectors is that many independent dependency
chains, which hides instruction latency without manual unrolling. Operators apply lane by lane, and
scalars are broadcast.

Loads and stores require C-contiguous arrays. With NUMBA_BOUNDSCHECK=1 they check their first and
last element.
"""

import operator
from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from mixtura._jit.numba_internals import (
    Code,
    declare_llvm_function,
    define_intrinsic,
    get_item_pointer,
    unpack_tuple,
)
from mixtura._jit.targets import get_target

REGISTER_BYTES = get_target().register_bytes
REGISTERS_PER_VECTOR = get_target().registers_per_vector
SHORT_LANES = get_target().short_lanes


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `lanes` elements of `dtype`; by default, as many as fill the registers."""

    def __init__(self, dtype: Code, lanes: int | None = None) -> None:
        self.dtype = dtype
        self.lanes = lanes or REGISTERS_PER_VECTOR * REGISTER_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Code, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lanes))


def _emit_shuffle(builder: Code, lanes: Iterable[int], first: Code, second: Code = None) -> Code:
    """Emit the selection of `lanes` from the concatenation of `first` and `second`."""
    indices = list(lanes)
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), indices)
    return builder.shuffle_vector(first, second or first, mask)


def emit_multiply_add(builder: Code, a: Code, b: Code, c: Code) -> Code:
    """Emit `a * b + c`, as a fused instruction if the CPU has one."""
    bits = 64 if isinstance(a.type.element, ir.DoubleType) else 32
    signature = ir.FunctionType(a.type, [a.type] * 3)
    name = f"llvm.fmuladd.v{a.type.count}f{bits}"
    return builder.call(declare_llvm_function(builder.module, signature, name), [a, b, c])


def _emit_maximum(builder: Code, a: Code, b: Code) -> Code:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_pairwise_sums(builder: Code, vector: Code, lanes: int) -> Code:
    """Emit sums of adjacent lanes of `vector` until `lanes` remain, and extend them to float64."""
    while vector.type.count > lanes:
        even = _emit_shuffle(builder, range(0, vector.type.count, 2), vector)
        odd = _emit_shuffle(builder, range(1, vector.type.count, 2), vector)
        vector = builder.fadd(even, odd)
    return builder.fpext(vector, ir.VectorType(ir.DoubleType(), lanes))


def _emit_broadcasts(
    context: Code, builder: Code, argument_types: Sequence[Code], values: Code
) -> list[Code]:
    """Return `values`, with each scalar broadcast to the last vector type in `argument_types`."""
    vector_type = [kind for kind in argument_types if isinstance(kind, VectorType)][-1]

    def broadcast_scalar(scalar_type: Code, value: Code) -> Code:
        zeros = ir.Constant(context.get_value_type(vector_type), None)
        scalar = context.cast(builder, value, scalar_type, vector_type.dtype)
        first_lane = builder.insert_element(zeros, scalar, ir.IntType(32)(0))
        return _emit_shuffle(builder, [0] * vector_type.lanes, first_lane)

    return [
        value if isinstance(value_type, VectorType) else broadcast_scalar(value_type, value)
        for value_type, value in zip(argument_types, values, strict=True)
    ]


def _make_lanewise_emitter(instruction: Callable[..., Code]) -> Callable[..., Code]:
    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        return instruction(builder, *_emit_broadcasts(context, builder, signature.args, values))

    return emit_code


def _register_operator(
    function: Code, instruction: Callable[..., Code], is_comparison: bool = False
) -> None:
    """Implement the binary operator `function` for two vectors, or a vector and a scalar."""

    def infer_type(a: Code, b: Code) -> Code:
        vector_type = a if isinstance(a, VectorType) else b
        if not isinstance(vector_type, VectorType):
            return None
        return VectorType(types.boolean, vector_type.lanes) if is_comparison else vector_type

    type_callable(function)(lambda _: infer_type)
    emitter = _make_lanewise_emitter(instruction)
    lower_builtin(function, VectorType, VectorType)(emitter)
    lower_builtin(function, VectorType, types.Number)(emitter)
    lower_builtin(function, types.Number, VectorType)(emitter)


def _register_comparison(function: Code, predicate: str) -> None:
    _register_operator(
        function, lambda builder, a, b: builder.fcmp_ordered(predicate, a, b), is_comparison=True
    )


_register_operator(operator.add, ir.IRBuilder.fadd)
_register_operator(operator.sub, ir.IRBuilder.fsub)
_register_operator(operator.mul, ir.IRBuilder.fmul)
_register_operator(operator.truediv, ir.IRBuilder.fdiv)
_register_comparison(operator.gt, ">")
_register_comparison(operator.eq, "==")


@define_intrinsic
def get_lane_count(_: Code, array: Code) -> Code:
    """Return the number of elements of `array` that one vector holds, a compile-time constant."""
    lanes = VectorType(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, lanes)


@define_intrinsic
def make_zero_vector(_: Code, array: Code) -> Code:
    """Return a vector of zeros with the dtype of `array`."""
    vector_type = VectorType(array.dtype)
    return vector_type(array), lambda context, *_: context.get_constant_null(vector_type)


@define_intrinsic
def make_zero_short_vector(_: Code, array: Code) -> Code:
    """Return a vector of `SHORT_LANES` zeros with the dtype of `array`."""
    vector_type = VectorType(array.dtype, SHORT_LANES)
    return vector_type(array), lambda context, *_: context.get_constant_null(vector_type)


@define_intrinsic
def multiply_add(_: Code, a: Code, b: Code, c: Code) -> Code:
    """Return `a * b + c`. At least `b` must be a vector."""
    return b(a, b, c), _make_lanewise_emitter(emit_multiply_add)


@define_intrinsic
def compute_vector_maximum(_: Code, a: Code, b: Code) -> Code:
    """Return the lanewise maximum of the vector `a` and of `b`; `b` where `a` is NaN."""
    return a(a, b), _make_lanewise_emitter(_emit_maximum)


@define_intrinsic
def select_lanes(_: Code, condition: Code, a: Code, b: Code) -> Code:
    """Return `a` where `condition` is true, and `b` elsewhere. One of them must be a vector."""
    vector_type = a if isinstance(a, VectorType) else b
    return vector_type(condition, a, b), _make_lanewise_emitter(ir.IRBuilder.select)


def _define_mask_test(condition: Code, predicate: str, bit_pattern: int) -> Code:
    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        bits = builder.bitcast(values[0], ir.IntType(condition.lanes))
        return builder.icmp_signed(predicate, bits, bits.type(bit_pattern))

    return types.boolean(condition), emit_code


@define_intrinsic
def is_any_lane_set(_: Code, condition: Code) -> Code:
    """Return whether `condition` is true in at least one lane."""
    return _define_mask_test(condition, "!=", 0)


@define_intrinsic
def are_all_lanes_set(_: Code, condition: Code) -> Code:
    """Return whether `condition` is true in every lane."""
    return _define_mask_test(condition, "==", -1)


@define_intrinsic
def sum_lanes(_: Code, vector: Code) -> Code:
    """Return the sum of the lanes of `vector`, as a float64."""

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        (sums,) = values
        while sums.type.count >= 4:
            half = sums.type.count // 2
            low = _emit_shuffle(builder, range(half), sums)
            high = _emit_shuffle(builder, range(half, 2 * half), sums)
            sums = builder.fadd(low, high)
        return builder.extract_element(_emit_pairwise_sums(builder, sums, 1), ir.IntType(32)(0))

    return types.float64(vector), emit_code


def _emit_pointer(
    context: Code, builder: Code, array_type: Code, arguments: Code, lanes: int
) -> Code:
    """Emit a pointer to `lanes` elements. `arguments` starts with the array and its indices."""
    array = context.make_array(array_type)(context, builder, arguments[0])
    *leading_indices, column = arguments[1 : 1 + array_type.ndim]

    def emit_element_pointer(offset: int) -> Code:
        indices = [*leading_indices, builder.add(column, column.type(offset))]
        return get_item_pointer(
            context, builder, array_type, array, indices, boundscheck=context.enable_boundscheck
        )

    emit_element_pointer(lanes - 1)  # Only for its bounds check.
    vector_type = ir.VectorType(context.get_value_type(array_type.dtype), lanes)
    return builder.bitcast(emit_element_pointer(0), vector_type.as_pointer())


def _define_load(array: Code, vector_type: VectorType) -> Code:
    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        pointer = _emit_pointer(context, builder, array, values, vector_type.lanes)
        return builder.load(pointer, align=4)

    return vector_type(array, types.intp, types.intp), emit_code


@define_intrinsic
def load_vector(_: Code, array: Code, row: Code, column: Code) -> Code:
    """Return the vector that starts at `array[row, column]`."""
    return _define_load(array, VectorType(array.dtype))


@define_intrinsic
def load_short_vector(_: Code, array: Code, row: Code, column: Code) -> Code:
    """Return the vector of `SHORT_LANES` lanes that starts at `array[row, column]`."""
    return _define_load(array, VectorType(array.dtype, SHORT_LANES))


@define_intrinsic
def store_vector(_: Code, array: Code, row: Code, column: Code, vector: Code) -> Code:
    """Write `vector` to the elements that start at `array[row, column]`."""

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> None:
        pointer = _emit_pointer(context, builder, array, values, vector.lanes)
        builder.store(values[-1], pointer, align=4)

    return types.void(array, types.intp, types.intp, vector), emit_code


@define_intrinsic
def load_registers(_: Code, array: Code, row: Code, column: Code, row_step: Code) -> Code:
    """Return the vector whose register i starts at `array[row + i * row_step, column]`."""
    vector_type = VectorType(array.dtype)
    register_lanes = vector_type.lanes // REGISTERS_PER_VECTOR

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        data, first_row, first_column, stride = values
        registers = []
        for i in range(REGISTERS_PER_VECTOR):
            source_row = builder.add(first_row, builder.mul(stride, stride.type(i)))
            arguments = data, source_row, first_column
            pointer = _emit_pointer(context, builder, array, arguments, register_lanes)
            registers.append(builder.load(pointer, align=4))
        while len(registers) > 1:
            pairs = zip(registers[::2], registers[1::2], strict=True)
            registers = [_emit_shuffle(builder, range(2 * a.type.count), a, b) for a, b in pairs]
        return registers[0]

    return vector_type(array, types.intp, types.intp, types.intp), emit_code


@define_intrinsic
def transpose_4x4(_: Code, out: Code, row: Code, column: Code, source: Code, offsets: Code) -> Code:
    """Set `out[row + a, column + i] = source[offsets[i] + row + a]`, for a and i from 0 to 3."""

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> None:
        out_data, first_row, first_column, source_data, source_offsets = values
        inputs = []
        for offset in unpack_tuple(builder, source_offsets):
            source_arguments = source_data, builder.add(offset, first_row)
            pointer = _emit_pointer(context, builder, source, source_arguments, 4)
            inputs.append(builder.load(pointer, align=4))
        for a in range(4):
            interleaved_lanes = [a % 2, 4 + a % 2, 2 + a % 2, 6 + a % 2]
            left = _emit_shuffle(builder, interleaved_lanes, inputs[0], inputs[1])
            right = _emit_shuffle(builder, interleaved_lanes, inputs[2], inputs[3])
            out_row = _emit_shuffle(builder, [0, 1, 4, 5] if a < 2 else [2, 3, 6, 7], left, right)
            out_arguments = out_data, builder.add(first_row, first_row.type(a)), first_column
            builder.store(out_row, _emit_pointer(context, builder, out, out_arguments, 4), align=4)

    return types.void(out, types.intp, types.intp, source, offsets), emit_code


@define_intrinsic
def add_register_sums(_: Code, array: Code, row: Code, column: Code, vector: Code) -> Code:
    """Add the sum of register i of `vector` to the float64 `array[row, column + i]`, for each i."""

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> None:
        pointer = _emit_pointer(context, builder, array, values, REGISTERS_PER_VECTOR)
        previous = builder.load(pointer, align=8)
        sums = _emit_pairwise_sums(builder, values[-1], REGISTERS_PER_VECTOR)
        builder.store(builder.fadd(previous, sums), pointer, align=8)

    return types.void(array, types.intp, types.intp, vector), emit_code
