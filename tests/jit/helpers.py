"""Helpers for tests of compilation, in this process and in new ones."""

import os
import subprocess
import sys
import textwrap

from scripts.manual import REPOSITORY_ROOT

NUMBA_BLOCKER_DIRECTORY = REPOSITORY_ROOT / "tests/without_numba"

# A script prefix that defines the kernel `double_value`.
KERNEL_DEFINITION = """
    from mixtura._jit.decorators import jit
    @jit
    def double_value(x: int) -> int:
        return x + x
"""


def run_script(script, **environment):
    """Run the Python source `script` in a new process, with extra `environment` variables."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process
