import shutil

import pytest

from mixtura._jit import cache


@pytest.fixture
def package_copy(tmp_path):
    """Return the path of a copy of the package's source."""
    destination = tmp_path / "site" / "mixtura"
    ignored = shutil.ignore_patterns("__pycache__", cache.SHIPPED_ROOT.name)
    shutil.copytree(cache.PACKAGE_DIRECTORY, destination, ignore=ignored)
    return destination


@pytest.fixture
def cache_directories(tmp_path, monkeypatch):
    """Redirect the cache to two directories that do not exist yet, and return their paths."""
    directories = [tmp_path / root / f"mixtura-{cache.FINGERPRINT}" for root in ("first", "second")]
    monkeypatch.setattr(cache, "find_cache_directories", lambda _: directories)
    return directories
