"""The storage of machine code: one directory per source version and target, one file per symbol.

Code is read from the directory that a wheel ships, or else from a cache of code that was compiled
on demand. Numba's own cache is not used: it updates an index without a lock, fails on a corrupt
file or a full disk, and does not detect edits to the functions that a kernel calls.
"""

import hashlib
import os
import shutil
import stat
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numpy as np
from llvmlite.binding import get_process_triple

from mixtura._utils.files import open_atomic

PACKAGE_DIRECTORY = Path(__file__).parents[1]
SHIPPED_ROOT = PACKAGE_DIRECTORY / "_machine_code"
# Only these subpackages enter the fingerprint. Therefore every compiled function, and every
# function, constant and record type that one uses, must be defined in them.
COMPILED_PACKAGES = ("_jit", "model", "backends", "em", "search")
# That of the process. Under emulation, `platform.machine()` can be that of the hardware.
ARCHITECTURE = get_process_triple().partition("-")[0]
CHECKS_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"
MAX_CACHED_VERSIONS = 8  # Per cache root, which several installations may share.
FINGERPRINT_LENGTH = 12
CHECKSUM_BYTES = 32


class ObjectCode(NamedTuple):
    """The machine code of one variant of a kernel."""

    dependencies: list[str]  # the symbols of the kernels that it calls
    object_file: bytes


def _compute_fingerprint() -> str:
    """Return a hash of the source and the binary interfaces that machine code depends on.

    The code calls only the C library and CPython's C API, and reads NumPy's array
    structure. It is therefore valid with any version of Numba, and across minor versions of both.
    """
    numpy_abi = np.__version__.partition(".")[0]
    interfaces = sys.platform, ARCHITECTURE, object.__basicsize__, numpy_abi, CHECKS_BOUNDS
    digest = hashlib.sha256(repr(interfaces).encode())
    for package in COMPILED_PACKAGES:
        for path in sorted((PACKAGE_DIRECTORY / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:FINGERPRINT_LENGTH]


FINGERPRINT = _compute_fingerprint()


def get_shipped_directory(target_name: str) -> Path:
    """Return the directory in which a wheel has its code for `target_name`."""
    return SHIPPED_ROOT / f"{FINGERPRINT}-{target_name}"


@cache
def find_cache_directories(target_name: str) -> list[Path]:
    """Return the candidate cache directories for `target_name`, in order of preference."""
    from platformdirs import user_cache_path

    # Each version of llvmlite belongs to one minor version of Numba.
    key = hashlib.sha256(f"{FINGERPRINT} {target_name} {llvmlite.__version__}".encode())
    name = f"mixtura-{key.hexdigest()[:FINGERPRINT_LENGTH]}"
    roots = [PACKAGE_DIRECTORY / "__pycache__"]
    with suppress(RuntimeError):  # Without a home, platformdirs raises, or leaves `~` unexpanded.
        roots.append(user_cache_path("mixtura", appauthor=False))
    if configured_root := os.environ.get("NUMBA_CACHE_DIR"):
        roots.insert(0, Path(configured_root).absolute())
    return [Path(os.path.realpath(root), name) for root in roots if root.is_absolute()]


def _is_private_group(group_id: int) -> bool:
    """Return whether `group_id` is the group that some systems create for this user alone."""
    import grp
    import pwd

    with suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
        return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return False


def _is_protected(path: Path, allow_sticky: bool = False) -> bool:
    """Return whether only this user and root can modify the existing file or directory `path`.

    `allow_sticky` accepts a directory such as /tmp, in which others can add entries but not replace
    them. Windows has no such mode bits, and its default cache directories are private.
    """
    if sys.platform == "win32":
        return True
    status = path.lstat()
    is_shared = status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)
    )
    is_sticky = allow_sticky and status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and bool(is_sticky or not is_shared)


def _check_directory(directory: Path, create: bool) -> bool:
    """Return whether no other user can modify or replace `directory`, which is made if `create`."""
    for path in *reversed(directory.parents), directory:
        if create:
            path.mkdir(0o755, exist_ok=True)
        if not _is_protected(path, allow_sticky=path != directory):
            return False
    return True


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Return a hash that binds `content` to the symbol, version and target in `path`."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + content).digest()


def read_code_file(path: Path) -> ObjectCode | None:
    """Return the code in the file `path`, or None if it is absent, unreadable or corrupt."""
    with suppress(OSError):
        entry = path.read_bytes()
        content = entry[CHECKSUM_BYTES:]
        if entry[:CHECKSUM_BYTES] == _compute_checksum(path, content):
            dependencies, _, object_file = content.partition(b"\n")
            return ObjectCode(dependencies.decode().split(), object_file)
    return None


def write_code_file(path: Path, code: ObjectCode) -> None:
    """Write `code` to the file `path`, which only its owner can then modify."""
    content = " ".join(code.dependencies).encode() + b"\n" + code.object_file
    with open_atomic(path, mode=0o644) as stream:
        stream.write(_compute_checksum(path, content) + content)


def read_stored_code(symbol: str, target_name: str) -> ObjectCode | None:
    """Return the shipped or cached code of `symbol` for `target_name`, or None if there is none."""
    # Shipped code is as trustworthy as the source beside it.
    if code := read_code_file(get_shipped_directory(target_name) / symbol):
        return code
    for directory in find_cache_directories(target_name):
        path = directory / symbol
        with suppress(OSError):
            is_trusted = _check_directory(directory, create=False) and _is_protected(path)
            if is_trusted and (code := read_code_file(path)):
                return code
    return None


def _evict_old_versions(root: Path) -> None:
    """Delete all but the `MAX_CACHED_VERSIONS` newest cache directories in `root`."""
    with suppress(FileNotFoundError):  # A concurrent process has deleted a directory.
        directories = root.glob("mixtura-" + "[0-9a-f]" * FINGERPRINT_LENGTH)
        directories_by_mtime = sorted(directories, key=lambda directory: directory.stat().st_mtime)
        for directory in directories_by_mtime[:-MAX_CACHED_VERSIONS]:
            shutil.rmtree(directory, ignore_errors=True)


def write_cached_code(symbol: str, target_name: str, code: ObjectCode) -> bool:
    """Store `code` in the first cache directory that is writable and trusted, if there is one.

    Returns whether it was stored.
    """
    for directory in find_cache_directories(target_name):
        with suppress(OSError):
            if _check_directory(directory, create=True):
                write_code_file(directory / symbol, code)
                _evict_old_versions(directory.parent)
                return True
    return False
