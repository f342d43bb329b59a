"""The adapter for Numba's private API. No other module imports `numba.core` or `numba.misc`.

A Numba upgrade can break only this module.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, TypeAlias

from llvmlite import binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core import callconv, cgutils, codegen, compiler, event, lowering, typed_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import register_pass
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

Code: TypeAlias = Any  # An LLVM value or builder, or a Numba type or context.

# The reentrant lock that Numba holds while it compiles.
COMPILER_LOCK = global_compiler_lock
RAW_COMPILER_LOCK = global_compiler_lock._lock  # The same lock, without Numba's timing events.
EXCEPTION_POINTER = callconv.excinfo_ptr_t

# LLVM code generation helpers, for intrinsics.
allocate_on_stack = cgutils.alloca_once
declare_llvm_function = cgutils.get_or_insert_function
get_item_pointer = cgutils.get_item_pointer
unpack_tuple = cgutils.unpack_tuple


def define_intrinsic(function: Callable[..., Code]) -> Callable[..., Any]:
    """Return the intrinsic for `function`, which maps argument types to (signature, emitter)."""
    compiled: Callable[..., Any] = intrinsic(function)
    return compiled


def get_numba_type(value: Any) -> Code:
    """Return the Numba type of `value`, which may be an intrinsic."""
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(value)


def emit_array(
    context: Code, builder: Code, array_type: Code, data: Code, shape: Sequence[Code]
) -> Code:
    """Emit a C-contiguous array of `array_type` and `shape`, whose elements start at `data`."""
    array = context.make_array(array_type)(context, builder)
    itemsize = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
    strides = [context.get_constant(types.intp, itemsize)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(data, array.data.type)
    context.populate_array(
        array, data=data, shape=list(shape), strides=strides, itemsize=itemsize, meminfo=None
    )
    return array._getvalue()


def emit_reraise(context: Code, builder: Code, exception: Code) -> None:
    """Emit a return from the current function with the `EXCEPTION_POINTER` value `exception`."""
    status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, exception)
    context.call_conv.return_status_propagate(builder, status)


class _AttributeLower(lowering.Lower):  # type: ignore[misc]
    """Lowering that adds the LLVM attributes in a Python function's `llvm_attributes`."""

    def setup_function(self, description: Any) -> None:
        super().setup_function(description)
        for attribute in getattr(self.func_ir.func_id.func, "llvm_attributes", ()):
            self.function.attributes.add(attribute)


class _UnlinkedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The unoptimized LLVM IR of one function, with references to the libraries of its callees.

    Numba would link, optimize and assemble a function again for every level of its callers.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        # Without machine code, there is no global variable to store an environment in.
        return SimpleNamespace(set_env=lambda *_: None)


class _LoweringPass(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "mixtura_lowering"
    lowering_class = _AttributeLower

    def run_pass(self, state: Any) -> Any:
        state.library = _UnlinkedLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().run_pass(state)


class _TypingPass(typed_passes.NopythonTypeInference):  # type: ignore[misc]
    """Type inference that lets a function return an array, without reference counting."""

    _name = "mixtura_typing"

    def run_pass(self, state: Any) -> Any:
        context = state.targetctx
        state.targetctx = context.subtarget(enable_nrt=True)
        try:
            return super().run_pass(state)
        finally:
            state.targetctx = context


_REPLACED_PASSES = {
    typed_passes.NopythonTypeInference: _TypingPass,
    typed_passes.NativeLowering: _LoweringPass,
}
for _pass_class in _REPLACED_PASSES.values():
    register_pass(mutates_CFG=True, analysis_only=False)(_pass_class)


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    """Numba's default pipeline, with the `_REPLACED_PASSES`."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (_REPLACED_PASSES.get(pass_class, pass_class), title)
            for pass_class, title in pipeline.passes
        ]
        return [pipeline]


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    """A dispatcher that does not compile its function again for each literal argument."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)


def create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Return a dispatcher that translates `function` to LLVM IR, with `numba.njit`'s `options`.

    Python cannot call the result, and the code cannot use Numba's runtime.
    """
    fixed_options = {
        "nopython": True,
        "_nrt": False,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return _Dispatcher(function, targetoptions=options | fixed_options, pipeline_class=_Compiler)


class TranslatedFunction:
    """The LLVM IR of the function of `dispatcher`, for the Numba `parameter_types`."""

    def __init__(self, dispatcher: Any, parameter_types: Sequence[Code]) -> None:
        dispatcher.compile(tuple(parameter_types))
        self._result = dispatcher.overloads[tuple(parameter_types)]
        self.context = self._result.target_context
        self.result_type = self._result.signature.return_type

    def emit_call(self, builder: Code, arguments: Sequence[Code]) -> tuple[Code, Code]:
        """Emit a call, and return (result, exception). The exception is null on success."""
        description = self._result.fndesc
        function = self.context.declare_function(builder.module, description)
        status, result = self.context.call_conv.call_function(
            builder, function, description.restype, description.argtypes, arguments
        )
        return result, builder.select(status.is_error, status.excinfoptr, EXCEPTION_POINTER(None))

    def link_with(self, caller: ir.Module) -> llvm.ModuleRef:
        """Return one module with `caller`, this function, and every function that it calls."""
        module = llvm.parse_assembly(str(caller))
        libraries = [self._result.library]
        for library in libraries:
            if isinstance(library, _UnlinkedLibrary):
                module.link_in(library._get_module_for_linking(), preserve=True)
                for callee in library._linking_libraries:
                    if callee not in libraries and callee is not rtsys.library:
                        libraries.append(callee)
            else:  # An implementation by Numba, such as that of `min`
                module.link_in(library._get_module_for_linking(), preserve=True)
        return module


@contextmanager
def enable_jit() -> Iterator[None]:
    """Ignore NUMBA_DISABLE_JIT within the context, as Numba compiles parts of itself on demand."""
    is_disabled = config.DISABLE_JIT
    config.DISABLE_JIT = 0
    try:
        yield
    finally:
        config.DISABLE_JIT = is_disabled


class _StartListener(event.Listener):  # type: ignore[misc]
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_start(self, numba_event: Any) -> None:
        self._callback()

    def on_end(self, numba_event: Any) -> None:
        pass


def install_pass_callback(callback: Callable[[], None]) -> AbstractContextManager[Any]:
    """Return a context manager within which `callback` is called before every compiler pass."""
    context: AbstractContextManager[Any] = event.install_listener(
        "numba:run_pass", _StartListener(callback)
    )
    return context
