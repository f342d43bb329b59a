"""Atomic file writes that preserve ownership and permissions."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

ACL_ATTRIBUTE = "system.posix_acl_access"


def _is_special_file(path: Path) -> bool:
    """Return whether `path` exists and is not a regular file, such as a pipe or a device."""
    return path.exists() and not path.is_file()


def check_writable(path: Path) -> None:
    """Raise the `OSError` that writing to `path` would raise, if it can be predicted."""
    target = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "The path is a directory. Add a file name", str(path))
    if _is_special_file(path):
        return
    if not target.parent.is_dir():
        message = "The parent directory does not exist. Create it first"
        raise FileNotFoundError(errno.ENOENT, message, str(path))
    existing_paths = filter(Path.exists, (target, target.parent))
    if not all(os.access(existing_path, os.W_OK) for existing_path in existing_paths):
        message = "The file or its directory is read-only. Use another path"
        raise PermissionError(errno.EACCES, message, str(path))


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the owner, group, ACL and mode of `source` to `destination`, where permitted.

    If the group cannot be copied, the mode is restricted so that no user gains access.
    """
    source_stat = source.stat()
    if hasattr(os, "chown"):
        # Separate calls, because a user who may not change the owner may still change the group.
        with suppress(OSError):
            os.chown(destination, -1, source_stat.st_gid)
        with suppress(OSError):
            os.chown(destination, source_stat.st_uid, -1)
    has_same_group = destination.stat().st_gid == source_stat.st_gid
    if hasattr(os, "setxattr"):
        with suppress(OSError):  # `destination` may have inherited the directory's default ACL.
            os.removexattr(destination, ACL_ATTRIBUTE)
        if has_same_group:
            with suppress(OSError):  # With an ACL, the group bits of the mode are only its mask.
                os.setxattr(destination, ACL_ATTRIBUTE, os.getxattr(source, ACL_ATTRIBUTE))
    mode = source_stat.st_mode & 0o777
    if not has_same_group:
        # A user's class may change between "group" and "others", so both use the intersection.
        common_bits = mode & (mode >> 3) & 0o7
        mode = (mode & 0o700) | (common_bits << 3) | common_bits
    destination.chmod(mode)


@contextmanager
def open_atomic(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` if the `with` block succeeds.

    The new file has the permission bits `mode`, subject to the umask, or by default the permissions
    of the replaced file. A pipe or a device is written directly.
    """
    check_writable(path)
    if _is_special_file(path):
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()  # Replace the target of a symbolic link, not the link.
    temporary_path = target.with_name(f".mixtura-{secrets.token_hex(8)}.tmp")
    # Start with private permissions: a descriptor opened before a `chmod` would keep its access.
    keeps_permissions = mode is None and target.exists()
    mode = mode or (0o600 if keeps_permissions else 0o666)
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as stream:
            if keeps_permissions:
                _copy_permissions(target, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
