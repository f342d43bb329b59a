"""The ownership and permissions of an atomically replaced file."""

import os
import struct

import pytest

from mixtura._utils.files import ACL_ATTRIBUTE, open_atomic


@pytest.fixture
def shared_file(tmp_path):
    """A file whose group differs from the default group of new files."""
    path = tmp_path / "model.json"
    path.write_text("old")
    groups = {4242} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
    if not groups:
        pytest.skip("Requires membership in a second group, or root.")
    os.chown(path, 4242 if os.geteuid() == 0 else -1, groups.pop())
    return path


def replace_contents(path):
    with open_atomic(path) as stream:
        stream.write(b"new")
    assert path.read_text() == "new"
    return path.stat()


def test_open_atomic_preserves_owner_group_and_mode(shared_file):
    shared_file.chmod(0o640)
    expected = shared_file.stat()
    actual = replace_contents(shared_file)
    for field in "st_uid", "st_gid", "st_mode":
        assert getattr(actual, field) == getattr(expected, field)


@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_open_atomic_narrows_access_if_group_changes(mode, expected, shared_file, monkeypatch):
    def deny_chown(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", deny_chown)
    shared_file.chmod(mode)
    assert replace_contents(shared_file).st_mode & 0o777 == expected


def test_open_atomic_preserves_acl(shared_file):
    no_id = 2**32 - 1  # The entries are user::rw-, user:77:r--, group::---, mask::r--, other::---.
    entries = (1, 6, no_id), (2, 4, 77), (4, 0, no_id), (16, 4, no_id), (32, 0, no_id)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(shared_file, ACL_ATTRIBUTE, acl)
    except (AttributeError, OSError):
        pytest.skip("The file system has no POSIX ACLs.")
    replace_contents(shared_file)
    assert os.getxattr(shared_file, ACL_ATTRIBUTE) == acl
