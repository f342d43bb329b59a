"""The hardware, package versions and memory use of the current process."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

VECTOR_EXTENSIONS = {"avx512f": "AVX-512", "avx2": "AVX2"}  # By CPU flag, widest first.


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_machine() -> dict[str, str]:
    """Return descriptions of the hardware, the platform and the BLAS libraries."""
    import scipy.linalg  # noqa: F401  # threadpoolctl lists only the libraries that are loaded.

    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    blas_libraries = [
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'default')} kernels)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    return {
        "Hardware": f"{_describe_processor()}, {os.cpu_count()} cores, {memory_gib:.0f} GiB",
        "Platform": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "BLAS": ", ".join(blas_libraries),
    }


def _describe_processor() -> str:
    path = Path("/proc/cpuinfo")
    cpu_info = path.read_text() if path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpu_info)
    model = match[1] if match else platform.processor() or platform.machine()
    for flag, extension in VECTOR_EXTENSIONS.items():
        if flag in cpu_info:
            return f"{model} with {extension}"
    return model


def find_python_version(package: str) -> str | None:
    """Return the version of the Python distribution `package`, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def find_r_version(package: str) -> str | None:
    """Return the version of the R package `package`, or None if it is not installed."""
    if shutil.which("Rscript") is None:
        return None
    command = ["Rscript", "-e", f'cat(format(packageVersion("{package}")))']
    return subprocess.run(command, capture_output=True, text=True).stdout or None


def find_armadillo_version(_package: str) -> str | None:
    """Return the version in Armadillo's headers, or None if they or g++ are missing."""
    if shutil.which("g++") is None:
        return None
    source = "#include <armadillo_bits/arma_version.hpp>\nARMA_VERSION_MAJOR ARMA_VERSION_MINOR"
    command = ["g++", "-E", "-xc++", "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    return None if process.returncode else ".".join(process.stdout.split()[-2:])


def read_memory_mib(field: str) -> float:
    """Return `field` of /proc/self/status in MiB: "VmRSS" is resident memory, "VmHWM" its peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def reset_peak_memory() -> None:
    """Reset "VmHWM" to the current resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
