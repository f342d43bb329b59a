"""Compilation on demand: its notice, and signals, forks and interpreter exit during it."""

import sys

import pytest

from tests.jit.helpers import KERNEL_DEFINITION, run_script


@pytest.mark.parametrize("is_terminal", [False, True])
def test_notice_is_printed_once_on_terminal_and_only_when_compiling(tmp_path, is_terminal):
    script = f"""{KERNEL_DEFINITION}
    import sys
    sys.stderr.isatty = lambda: {is_terminal}
    double_value(1)
    """
    assert run_script(script, NUMBA_CACHE_DIR=tmp_path).stderr.count("compiling") == is_terminal
    assert run_script(script, NUMBA_CACHE_DIR=tmp_path).stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="Requires fork.")
@pytest.mark.parametrize("stage", ["_jit.kernel.read_signature", "_jit.kernel.compile_symbol"])
def test_child_forked_while_another_thread_loads_can_load(tmp_path, stage):
    script = f"""
    import os, pkgutil, signal, threading, time
    from unittest import mock
    stage_reached = threading.Event()
    original = pkgutil.resolve_name("mixtura.{stage}")
    def run_stage_slowly(*arguments):
        if not stage_reached.is_set():
            stage_reached.set()
            time.sleep(0.1)
        return original(*arguments)
    mock.patch("mixtura.{stage}", run_stage_slowly).start()
    threading.Thread(target=double_value, args=[1]).start()
    stage_reached.wait()
    time.sleep(0.15 if "compile" in "{stage}" else 0)  # The thread is then importing Numba.
    if os.fork() == 0:
        signal.alarm(60)
        thread = threading.Thread(target=lambda: print(double_value(21), flush=True))
        thread.start()
        thread.join()
        os._exit(0)
    os.wait()
    """
    assert run_script(KERNEL_DEFINITION + script, NUMBA_CACHE_DIR=tmp_path).stdout == "42\n"


def test_interrupt_while_importing_numba_is_raised_and_leaves_kernel_usable(tmp_path):
    script = """
    import signal, sys, pytest
    class Interrupter:
        def find_spec(self, name, *_):
            if name == "numba.core.decorators":
                sys.meta_path.remove(self)
                signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.meta_path.insert(0, Interrupter())
    with pytest.raises(KeyboardInterrupt):
        double_value(1)
    assert double_value(21) == 42
    """
    run_script(KERNEL_DEFINITION + script, NUMBA_CACHE_DIR=tmp_path)


def test_interrupt_inside_llvm_is_raised_and_leaves_kernel_usable(tmp_path):
    script = """
    import gc, signal, pytest
    from llvmlite.binding import ExecutionEngine
    from mixtura._jit.decorators import jit
    @jit
    def get_magnitude(x: int) -> int:
        return max(x, -x)  # Numba compiles its own `max` to machine code.
    find_module = ExecutionEngine._find_module_ptr  # LLVM calls back into this method.
    def interrupt_and_find_module(*arguments):
        signal.raise_signal(signal.SIGINT)
        return find_module(*arguments)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ExecutionEngine._find_module_ptr = interrupt_and_find_module
    with pytest.raises(KeyboardInterrupt):
        get_magnitude(-3)
    ExecutionEngine._find_module_ptr = find_module
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert gc.isenabled()
    assert get_magnitude(-3) == 3
    """
    assert run_script(script, NUMBA_CACHE_DIR=tmp_path).stderr == ""


def test_exit_waits_until_worker_thread_leaves_compiler(tmp_path):
    script = """
    import threading, time
    import mixtura._jit.compiler
    from mixtura._jit.process import LOADER_LOCK
    lock_acquired = threading.Event()
    def compile_after_delay():
        with LOADER_LOCK:
            try:
                lock_acquired.set()
                time.sleep(0.3)
                double_value(21)
                print("compiled")
            finally:
                print("stopped", flush=True)
    threading.Thread(target=compile_after_delay, daemon=True).start()
    lock_acquired.wait()
    """
    process = run_script(KERNEL_DEFINITION + script, NUMBA_CACHE_DIR=tmp_path)
    assert process.stdout == "stopped\n"
    assert process.stderr == ""


def test_numba_disable_jit_affects_only_functions_of_other_packages(package_copy, tmp_path):
    script = """
    import numba, numpy, mixtura
    assert mixtura.Mixture([1], [0], [4]).cdf(numpy.zeros(1)) == 0.5
    function = lambda: 0
    assert numba.njit(function) is function
    """
    empty_caches = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME"], tmp_path)
    run_script(script, NUMBA_DISABLE_JIT=1, PYTHONPATH=package_copy.parent, **empty_caches)
