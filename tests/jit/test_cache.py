"""The storage of machine code."""

import os
import sys

import pytest

from mixtura._jit import cache
from tests.jit.helpers import KERNEL_DEFINITION, run_script

CODE = cache.ObjectCode(["first-float64", "second-float32"], bytes(range(256)) * 8)
# It calls a small kernel of the package, and prints whether Numba was needed.
CALL_KERNEL = """
    import sys, numpy
    from mixtura.backends.packing import compute_outside_penalty
    assert compute_outside_penalty(numpy.array([[0.0], [1], [0], [2]])) == numpy.log(2)
    print("numba" in sys.modules)
"""

requires_posix = pytest.mark.skipif(os.name != "posix", reason="Requires mode bits and fork.")


def write_code():
    return cache.write_cached_code("symbol", "target", CODE)


def read_code():
    return cache.read_stored_code("symbol", "target")


def edit_modules(directory):
    paths = list(directory.rglob("*.py"))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes() + b"# Edited.\n")


def test_cache_is_invalidated_only_by_edits_to_compiled_packages(package_copy, tmp_path):
    environment = {
        "PYTHONPATH": package_copy.parent,
        "NUMBA_CACHE_DIR": tmp_path / "cache",
        "XDG_CACHE_HOME": tmp_path,
    }
    assert run_script(CALL_KERNEL, **environment).stdout == "True\n"
    for package in "cli", "plotting", "io", "report", "data", "fitting":
        edit_modules(package_copy / package)
    assert run_script(CALL_KERNEL, **environment).stdout == "False\n"
    edit_modules(package_copy / "model")
    assert run_script(CALL_KERNEL, **environment).stdout == "True\n"


@pytest.mark.parametrize("package", cache.COMPILED_PACKAGES)
def test_fingerprint_depends_on_each_compiled_package(package_copy, monkeypatch, package):
    monkeypatch.setattr(cache, "PACKAGE_DIRECTORY", package_copy)
    original_fingerprint = cache._compute_fingerprint()
    edit_modules(package_copy / package)
    assert cache._compute_fingerprint() != original_fingerprint


@requires_posix
def test_concurrent_processes_leave_a_valid_entry(tmp_path):
    script = """
    import multiprocessing, sys
    from mixtura._jit import kernel
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(3, timeout=200)
    write_cached_code = kernel.write_cached_code
    def write_simultaneously(symbol, *arguments):
        if "double_value" in symbol:
            barrier.wait()
        return write_cached_code(symbol, *arguments)
    kernel.write_cached_code = write_simultaneously
    processes = [context.Process(target=double_value, args=[value]) for value in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    assert double_value(21) == 42
    assert "numba" not in sys.modules
    """
    run_script(KERNEL_DEFINITION + script, NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda _: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:],
    ],
    ids=["empty", "truncated", "flipped_bit"],
)
def test_corrupt_entry_is_ignored_and_replaced(cache_directories, corrupt):
    assert write_code()
    assert read_code() == CODE
    (entry,) = cache_directories[0].iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert read_code() is None
    assert write_code()
    assert read_code() == CODE


def test_entry_of_another_symbol_or_version_is_ignored(cache_directories):
    assert write_code()
    directory = cache_directories[0]
    (directory / "other").write_bytes((directory / "symbol").read_bytes())
    assert cache.read_stored_code("other", "target") is None
    cache_directories[0] = directory.rename(directory.with_name("mixtura-000000000000"))
    assert read_code() is None


@pytest.mark.skipif(sys.platform != "linux", reason="Sets XDG_CACHE_HOME.")
@pytest.mark.parametrize("is_package_writable", [False, True])
def test_unwritable_configured_directory_falls_back(package_copy, tmp_path, is_package_writable):
    (tmp_path / "file").touch()  # Unlike permissions, a file also blocks root.
    if not is_package_writable:
        (package_copy / "__pycache__").touch()
    environment = {
        "PYTHONPATH": package_copy.parent,
        "NUMBA_CACHE_DIR": tmp_path / "file/cache",
        "XDG_CACHE_HOME": tmp_path / "home",
    }
    assert run_script(CALL_KERNEL, **environment).stderr == ""
    assert run_script(CALL_KERNEL, **environment).stdout == "False\n"
    (entry,) = tmp_path.rglob("*compute_outside_penalty*")
    assert entry.is_relative_to(package_copy if is_package_writable else tmp_path / "home")


@pytest.mark.skipif(sys.platform != "linux", reason="Sets XDG_CACHE_HOME.")
def test_process_without_usable_cache_compiles_and_says_so_once(package_copy):
    blocking_file = package_copy / "__pycache__"
    blocking_file.touch()
    environment = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME"], blocking_file)
    process = run_script(CALL_KERNEL, PYTHONPATH=package_copy.parent, **environment)
    assert process.stderr.count("NUMBA_CACHE_DIR") == 1


@requires_posix
def test_configured_directory_is_used_without_home(tmp_path, monkeypatch):
    def find_no_user(user_id):
        raise KeyError(user_id)

    monkeypatch.setattr("pwd.getpwuid", find_no_user)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    actual = [directory.parent for directory in cache.find_cache_directories.__wrapped__("target")]
    assert actual == [tmp_path.resolve(), cache.PACKAGE_DIRECTORY.resolve() / "__pycache__"]


def test_cache_reads_from_every_directory(cache_directories):
    assert write_code()
    cache_directories.reverse()
    assert read_code() == CODE


@requires_posix
@pytest.mark.parametrize("level", range(4), ids=["file", "directory", "root", "parent_of_root"])
def test_entry_that_other_users_can_replace_is_not_loaded(cache_directories, level):
    assert write_code()
    entry = cache_directories[0] / "symbol"
    [entry, *entry.parents][level].chmod(0o757)
    assert read_code() is None


@requires_posix
@pytest.mark.parametrize("is_private", [False, True])
def test_group_writable_directory_is_trusted_only_for_private_group(
    cache_directories, monkeypatch, is_private
):
    assert write_code()
    monkeypatch.setattr(cache, "_is_private_group", lambda _: is_private)
    cache_directories[0].parent.chmod(0o775)
    assert read_code() == (CODE if is_private else None)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="Only root can chown.")
@pytest.mark.parametrize("level", range(3), ids=["file", "directory", "root"])
def test_entry_of_another_user_is_not_loaded(cache_directories, level):
    assert write_code()
    entry = cache_directories[0] / "symbol"
    os.chown([entry, *entry.parents][level], 12345, 12345)
    assert read_code() is None


@requires_posix
def test_sticky_bit_protects_own_directory_but_not_its_entries(cache_directories):
    assert write_code()
    cache_directories[0].parent.chmod(0o1777)
    assert read_code() == CODE
    cache_directories[0].chmod(0o1777)
    assert read_code() is None


@requires_posix
def test_shared_directory_is_skipped_for_writing(cache_directories):
    shared_root = cache_directories[0].parent
    shared_root.mkdir()
    shared_root.chmod(0o777)
    assert write_code()
    assert read_code() == CODE
    assert not list(shared_root.iterdir())


@requires_posix
def test_entry_written_under_permissive_umask_is_trusted(cache_directories, request):
    original_umask = os.umask(0)
    request.addfinalizer(lambda: os.umask(original_umask))
    assert write_code()
    assert read_code() == CODE


def test_cache_evicts_oldest_versions(cache_directories):
    current_version = cache_directories[0]
    old_versions = [current_version.with_name(f"mixtura-{age:012x}") for age in range(20)]
    unrelated_directory = current_version.with_name("mixtura-notes")
    current_version.parent.mkdir(0o755)
    for age, directory in enumerate([*old_versions, unrelated_directory]):
        directory.mkdir()
        (directory / "entry").touch()
        os.utime(directory, (0, 1000 - age))
    assert write_code()
    retained_versions = old_versions[: cache.MAX_CACHED_VERSIONS - 1]
    expected = {current_version, unrelated_directory, *retained_versions}
    assert set(current_version.parent.iterdir()) == expected
