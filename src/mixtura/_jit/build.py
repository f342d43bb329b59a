"""Compile all kernels in advance, on all cores: into the cache, or into a directory for a wheel.

Run it as `python -m mixtura._jit.build`.
"""

import argparse
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import joblib

from mixtura._jit import cache
from mixtura._jit.kernel import KERNELS, NO_CACHE_NOTICE, compile_symbol
from mixtura._jit.targets import TARGETS, Target, get_target, set_build_target

MAX_WORKERS = 16  # The largest kernel takes about this fraction of the time.


def list_symbols() -> list[str]:
    """Import the compiled packages, and return the symbols of all variants of their kernels."""
    for package in cache.COMPILED_PACKAGES:
        if package == "_jit":  # `_jit.kernel` is imported, and other modules may import Numba.
            continue
        paths = [str(cache.PACKAGE_DIRECTORY / package)]
        for module in pkgutil.walk_packages(paths, f"mixtura.{package}."):
            import_module(module.name)
    return [
        kernel.get_variant(row_dtype).symbol
        for kernel in KERNELS.values()
        for row_dtype in kernel.row_dtypes
        if kernel.name.startswith("mixtura.")
    ]


def _initialize_worker(target: Target) -> None:
    set_build_target(target)
    list_symbols()


def compile_symbols(symbols: list[str], target: Target) -> dict[str, cache.ObjectCode]:
    """Return the code of `symbols` for `target`, which this CPU need not support."""
    # A forked worker would inherit the vector sizes of another target.
    context = multiprocessing.get_context("spawn")
    worker_count = min(joblib.cpu_count(), MAX_WORKERS)
    with ProcessPoolExecutor(worker_count, context, _initialize_worker, (target,)) as executor:
        return dict(zip(symbols, executor.map(compile_symbol, symbols), strict=True))


def fill_cache() -> None:
    """Compile the kernels that are neither shipped nor cached, and store them in the cache."""
    target = get_target()
    symbols = [name for name in list_symbols() if not cache.read_stored_code(name, target.name)]
    for symbol, code in compile_symbols(symbols, target).items():
        if not cache.write_cached_code(symbol, target.name, code):
            raise SystemExit(NO_CACHE_NOTICE)


def write_shipped_code(output_directory: Path, target: Target) -> None:
    """Compile all kernels for `target`, into an `output_directory` that becomes `SHIPPED_ROOT`."""
    directory = output_directory / cache.get_shipped_directory(target.name).name
    directory.mkdir(parents=True)
    for symbol, code in compile_symbols(list_symbols(), target).items():
        cache.write_code_file(directory / symbol, code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-directory", type=Path, help="write code for a wheel here")
    parser.add_argument("--all-targets", action="store_true", help="also for other CPUs")
    args = parser.parse_args()
    if args.output_directory is None:
        fill_cache()
        return
    for target in TARGETS if args.all_targets else [get_target()]:
        write_shipped_code(args.output_directory, target)


if __name__ == "__main__":
    main()
