"""The build hook that puts the machine code of the kernels into a wheel.

The code is for the CPU of this machine, or for every CPU of its architecture if the environment
variable MIXTURA_BUILD_PORTABLE is 1. An editable install has none, and compiles on demand.
"""

import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The dependencies that compilation imports. They are the runtime ones, with the same versions.
COMPILER_DEPENDENCIES = ("array-api-compat", "joblib", "numba")


def get_wheel_tag(is_portable: bool) -> str:
    """Return the tag of a wheel whose code suits this platform, and any supported Python."""
    if sys.platform == "darwin":  # A universal interpreter still compiles for one architecture.
        minimum_version = "11_0" if platform.machine() == "arm64" else "10_9"
        return f"py3-none-macosx_{minimum_version}_{platform.machine()}"
    platform_tag = re.sub(r"[-.]", "_", sysconfig.get_platform())
    if is_portable:  # The code refers to no versioned symbol of the C library.
        platform_tag = re.sub("^linux", "manylinux_2_17", platform_tag)
    return f"py3-none-{platform_tag}"


class MachineCodeHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        requirements = self.metadata.core.dependencies
        return [item for item in requirements if item.startswith(COMPILER_DEPENDENCIES)]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._output_directory = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        is_portable = os.environ.get("MIXTURA_BUILD_PORTABLE") == "1"
        command = [sys.executable, "-m", "mixtura._jit.build"]
        command += ["--output-directory", self._output_directory.name]
        if is_portable:
            command.append("--all-targets")
        # pip isolates the build through PYTHONPATH, so its entries must remain.
        import_paths = [str(Path(self.root, "src")), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, import_paths))}
        environment.pop("NUMBA_BOUNDSCHECK", None)
        subprocess.run(command, env=environment, check=True)
        build_data["force_include"][self._output_directory.name] = "mixtura/_machine_code"
        build_data["pure_python"] = False
        build_data["tag"] = get_wheel_tag(is_portable)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._output_directory.cleanup()
