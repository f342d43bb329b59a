"""Helpers that run a Python script in a subprocess."""

import subprocess
import sys
import textwrap

import pytest

TIMEOUT_SECONDS = 600

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="Requires Linux signals and resource limits."
)


def build_python_command(script):
    """Return the argument list that runs `script`, dedented, in the current interpreter."""
    return [sys.executable, "-c", textwrap.dedent(script)]


def run_script(script, working_directory, env=None):
    """Run `script` in `working_directory`, assert that it exits with 0, and return its stdout."""
    process = subprocess.run(
        build_python_command(script),
        cwd=working_directory,
        env=env,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
