from pathlib import Path

import pytest

from tests.cli.support import CSV


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """Run each test in a temporary working directory that contains data.csv."""
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(CSV)
