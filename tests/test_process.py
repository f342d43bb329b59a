"""Properties of a whole process that fits a mixture: imports, peak memory and interrupts."""

import os
import sys

import pytest

from tests.jit.helpers import run_script


def test_fit_with_warm_cache_compiles_nothing_and_imports_no_slow_module():
    script = """
        import sys, mixtura
        sys.stderr.isatty = lambda: True
        mixtura.fit([1.0, 2.0, 3.0, 7.0, 8.0, 9.0], 2, progress=False).mixture.predict([1.0])
        print(*sys.modules)
    """
    run_script(script)
    process = run_script(script)
    slow_modules = {
        "matplotlib",
        "narwhals",
        "numba",
        "pandas",
        "pyarrow",
        "scipy",
        "sklearn",
        "typer",
    }
    assert process.stderr == ""
    assert not slow_modules & set(process.stdout.split())


@pytest.mark.skipif(sys.platform != "linux", reason="Reads peak memory from /proc.")
def test_fit_of_two_million_rows_allocates_under_100_mib():
    script = """
        import pathlib, numpy, mixtura
        def read_kib(field):
            return int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0])
        X = numpy.random.default_rng(0).normal(size=(2_000_000, 8))
        mixtura.fit(X[:20_000], 32, starts=1, max_iter=1)
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        baseline_kib = read_kib("VmRSS:")
        mixtura.fit(X, 32, max_iter=1)
        print(read_kib("VmHWM:") - baseline_kib)
    """
    assert int(run_script(script).stdout) < 100 * 1024


@pytest.mark.skipif(os.name != "posix", reason="Requires an interval timer.")
def test_fit_interrupted_at_any_time_raises_keyboard_interrupt():
    script = """
        import signal, numpy, mixtura
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        X = numpy.random.default_rng(0).normal(size=(9000, 20))
        mixtura.select(X[:99], [1, 2], covariance="VVV").best.mixture.sample(1)
        for i in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02 + i / 1000)
                while True:
                    mixtura.fit(X[: 9000 if i % 2 else 900], 8, threads=1)
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert run_script(script).stdout.count("interrupted") == 40
