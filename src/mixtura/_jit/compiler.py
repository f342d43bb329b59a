"""The compilation of one variant of a kernel to an object file.

Numba translates the kernel and its `jit_internal` callees to LLVM IR, which is optimized once. A
call of another kernel remains a reference to its symbol, so kernels compile independently. The C
signature of every symbol is `exception *kernel(int64_t *frame)`; see `signatures` for the frame.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types

from mixtura._jit.cache import CHECKS_BOUNDS, ObjectCode
from mixtura._jit.intrinsics.memory import ARENA_TYPE, POINTER, WORD, emit_arena_release
from mixtura._jit.numba_internals import (
    COMPILER_LOCK,
    EXCEPTION_POINTER,
    RAW_COMPILER_LOCK,
    Code,
    TranslatedFunction,
    allocate_on_stack,
    create_dispatcher,
    declare_llvm_function,
    define_intrinsic,
    emit_array,
    emit_reraise,
    enable_jit,
    get_numba_type,
    install_pass_callback,
    unpack_tuple,
)
from mixtura._jit.process import FORK_LOCKS, check_cancelled
from mixtura._jit.signatures import ArrayType, Signature, TupleType, ValueType, count_words
from mixtura._jit.targets import create_target_machine

FORK_LOCKS.append(RAW_COMPILER_LOCK)  # Another package may be compiling.

KERNEL_TYPE = ir.FunctionType(EXCEPTION_POINTER, [WORD.as_pointer()])
SCALAR_TYPES = {
    bool: types.boolean,
    int: types.int64,
    float: types.float64,
    range: types.range_state64_type,
}
RANGE_FIELDS = ("start", "stop", "step")
NUMBA_RUNTIME_PREFIXES = ("NRT_", "numba_", "_ZN5numba")


def _to_numba_type(value_type: ValueType) -> Code:
    if isinstance(value_type, TupleType):
        field_types = [_to_numba_type(field) for field in value_type.fields.values()]
        return types.BaseTuple.from_types(field_types, value_type.python_class)
    if isinstance(value_type, ArrayType):
        dtype = numba.from_dtype(value_type.dtype)
        return types.Array(dtype, value_type.ndim, "C", readonly=not value_type.is_writable)
    return SCALAR_TYPES[value_type]


class _Frame:
    """Emits consecutive loads or stores of values in the frame at `pointer`, from `word_index`."""

    def __init__(self, context: Code, builder: Code, pointer: Code, word_index: int = 0) -> None:
        self._context = context
        self._builder = builder
        self._pointer = pointer
        self._word_index = word_index

    def _emit_next_pointer(self, llvm_type: Code) -> Code:
        pointer = self._builder.gep(self._pointer, [WORD(self._word_index)], inbounds=True)
        self._word_index += 1
        return self._builder.bitcast(pointer, llvm_type.as_pointer())

    def _load_word(self, llvm_type: Code = WORD) -> Code:
        return self._builder.load(self._emit_next_pointer(llvm_type))

    def _store_word(self, value: Code) -> None:
        self._builder.store(value, self._emit_next_pointer(value.type))

    def load_value(self, value_type: ValueType) -> Code:
        """Emit the load of a value of `value_type`, and return it."""
        context, builder = self._context, self._builder
        numba_type = _to_numba_type(value_type)
        if isinstance(value_type, TupleType):
            items = [self.load_value(field) for field in value_type.fields.values()]
            return context.make_tuple(builder, numba_type, items)
        if isinstance(value_type, ArrayType):
            data = self._load_word(POINTER)
            shape = [self._load_word() for _ in range(value_type.ndim)]
            return emit_array(context, builder, numba_type, data, shape)
        if value_type is range:
            return context.make_tuple(
                builder, types.Tuple([types.int64] * 3), [self._load_word() for _ in RANGE_FIELDS]
            )
        if value_type is bool:
            return builder.icmp_unsigned("!=", self._load_word(), WORD(0))
        return self._load_word(context.get_value_type(numba_type))

    def store_value(self, value_type: ValueType, value: Code, actual_type: Code) -> None:
        """Emit the store of `value`, converted from the Numba `actual_type` to `value_type`."""
        context, builder = self._context, self._builder
        if isinstance(value_type, TupleType):
            for index, field in enumerate(value_type.fields.values()):
                self.store_value(field, builder.extract_value(value, index), actual_type[index])
            return
        numba_type = _to_numba_type(value_type)
        value = context.cast(builder, value, actual_type, numba_type)
        if isinstance(value_type, ArrayType):
            array = context.make_array(numba_type)(context, builder, value)
            words = [array.data, *unpack_tuple(builder, array.shape)]
        elif value_type is range:
            words = unpack_tuple(builder, value, len(RANGE_FIELDS))
        else:
            words = [builder.zext(value, WORD) if value_type is bool else value]
        for word in words:
            self._store_word(word)


def _is_convertible(typing_context: Code, actual_type: Code, value_type: ValueType) -> bool:
    """Return whether a value of the Numba `actual_type` converts to `value_type` safely."""
    if isinstance(value_type, TupleType):
        return getattr(actual_type, "instance_class", tuple) is value_type.python_class and all(
            _is_convertible(typing_context, item_type, field)
            for item_type, field in zip(actual_type, value_type.fields.values(), strict=True)
        )
    conversion = typing_context.can_convert(actual_type, _to_numba_type(value_type))
    return conversion is not None and conversion.name != "unsafe"


def create_call_type(select_variant: Callable[[Any], tuple[str, Signature]]) -> Code:
    """Return the Numba type of a kernel, whose (symbol, signature) `select_variant` returns."""

    def call_kernel(typing_context: Code, *argument_types: Code) -> Code:
        symbol, signature = select_variant(argument_types)
        parameters, result, _ = signature
        for (name, field), actual_type in zip(
            parameters.fields.items(), argument_types, strict=True
        ):
            if not _is_convertible(typing_context, actual_type, field):
                raise numba.TypingError(f"{symbol} takes {name} of {field}, not {actual_type}.")
        returns_none = not count_words(result)

        def emit_code(context: Code, builder: Code, _: Code, values: Code) -> Code:
            frame = allocate_on_stack(builder, WORD, count_words(result) + count_words(parameters))
            arguments = _Frame(context, builder, frame, count_words(result))
            arguments.store_value(parameters, values[0], argument_types)
            function = declare_llvm_function(builder.module, KERNEL_TYPE, symbol)
            exception = builder.call(function, [frame])
            has_failed = builder.icmp_unsigned("!=", exception, EXCEPTION_POINTER(None))
            with builder.if_then(has_failed, likely=False):
                emit_reraise(context, builder, exception)
            return None if returns_none else _Frame(context, builder, frame).load_value(result)

        result_type = types.none if returns_none else _to_numba_type(result)
        return result_type(types.StarArgTuple.from_types(argument_types)), emit_code

    return get_numba_type(define_intrinsic(call_kernel))


def create_function_dispatcher(function: Callable[..., Any]) -> Any:
    """Return a Numba dispatcher for `function`, with the options that its modifiers have set.

    Options are explicit, because Numba inherits unset options from the first caller. Full
    `fastmath` is not used, as it assumes that there is no NaN. `parallel` is not used, as its
    threading layers abort when called from several threads or after a fork.
    """
    return create_dispatcher(
        function,
        boundscheck=CHECKS_BOUNDS,
        debug=False,
        error_model="numpy",
        fastmath=getattr(function, "fastmath", False),
    )


def _translate_kernel(
    function: Callable[..., Any], symbol: str, signature: Signature
) -> llvm.ModuleRef:
    """Return a module in which `symbol` calls `function` with the arguments in a frame."""
    parameters, result, has_arena = signature
    parameter_types = [ARENA_TYPE] * has_arena + list(_to_numba_type(parameters))
    callee = TranslatedFunction(create_function_dispatcher(function), parameter_types)
    context = callee.context
    module = context.create_module(symbol)
    entry = ir.Function(module, KERNEL_TYPE, symbol)
    (frame,) = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    arena = builder.alloca(POINTER)
    builder.store(POINTER(None), arena)
    source = _Frame(context, builder, frame, count_words(result))
    arguments = [source.load_value(field) for field in parameters.fields.values()]
    value, exception = callee.emit_call(builder, [arena] * has_arena + arguments)
    _Frame(context, builder, frame).store_value(result, value, callee.result_type)
    emit_arena_release(builder, arena)
    builder.ret(exception)
    return callee.link_with(module)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector, which would repeatedly traverse Numba's IR."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compile_kernel(function: Callable[..., Any], symbol: str, signature: Signature) -> ObjectCode:
    """Return the machine code of `function` for `signature`, under the name `symbol`."""
    with (
        COMPILER_LOCK,
        install_pass_callback(check_cancelled),
        enable_jit(),
        _pause_garbage_collection(),
    ):
        module = _translate_kernel(function, symbol, signature)
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    machine = create_target_machine()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    options.slp_vectorization = False
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)

    references = [value.name for value in module.functions if value.is_declaration]
    if unavailable := [name for name in references if name.startswith(NUMBA_RUNTIME_PREFIXES)]:
        raise TypeError(f"{symbol} calls {unavailable} of Numba's runtime, which kernels lack.")
    return ObjectCode([name for name in references if "-" in name], machine.emit_object(module))
