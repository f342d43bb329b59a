"""The CPU targets of machine code, and the choice of one for this process."""

import os
from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm

from mixtura._jit.cache import ARCHITECTURE, get_shipped_directory


class Target(NamedTuple):
    """An instruction set, and the size of the vectors that kernels use on it."""

    name: str  # LLVM's name for the CPU
    features: frozenset[str]  # LLVM's names for the CPU features that the code may use
    register_bytes: int
    # Kernels hold four accumulator vectors, which must not fill the registers of the CPU.
    registers_per_vector: int

    @property
    def short_lanes(self) -> int:
        """The number of lanes of a short vector, which is used across components."""
        return max(4, self.register_bytes // 8)


# The microarchitecture levels of the x86-64 psABI. Code for a level, unlike code for one CPU model,
# remains valid when an installation is copied to a similar machine, as in a container image.
_LEVEL_2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"})
_LEVEL_3 = _LEVEL_2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_LEVEL_4 = _LEVEL_3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
X86_TARGETS = (
    Target("x86-64-v4", _LEVEL_4, 64, 4),
    Target("x86-64-v3", _LEVEL_3, 32, 2),
    Target("x86-64", frozenset(), 16, 2),
)
ARM_TARGETS = (Target("generic", frozenset(), 16, 4),)  # Every 64-bit Arm CPU has NEON.
OTHER_TARGETS = (Target("generic", frozenset(), 16, 2),)
# The targets of this architecture, fastest first.
TARGETS = {
    "x86_64": X86_TARGETS,
    "aarch64": ARM_TARGETS,
    "arm64": ARM_TARGETS,
}.get(ARCHITECTURE, OTHER_TARGETS)

_build_target: Target | None = None


def is_supported(target: Target) -> bool:
    """Return whether this CPU, with its operating system, can run the code of `target`."""
    if not target.features:  # LLVM cannot detect the features of some architectures.
        return True
    host_features = llvm.get_host_cpu_features()
    return all(host_features.get(name) for name in target.features)


def _find_allowed_targets() -> list[Target]:
    """Return the targets whose code this CPU can run, fastest first.

    If NUMBA_CPU_NAME is the name of a target, or "generic" for the last, faster ones are omitted.
    """
    indices = {target.name: index for index, target in enumerate(TARGETS)} | {"generic": -1}
    start = indices.get(os.environ.get("NUMBA_CPU_NAME", ""), 0)
    return [target for target in TARGETS[start:] if is_supported(target)]


def set_build_target(target: Target) -> None:
    """Make this process compile for `target`. It must not have imported or called any kernel."""
    global _build_target
    _build_target = target


@cache
def get_target() -> Target:
    """Return the fastest supported target with shipped code, or else the fastest supported one."""
    if _build_target:
        return _build_target
    supported = _find_allowed_targets()
    shipped = [target for target in supported if get_shipped_directory(target.name).is_dir()]
    return (shipped or supported)[0]


def create_target_machine() -> llvm.TargetMachine:
    """Return LLVM's description of `get_target()`, for code that is linked in memory."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(llvm.get_process_triple())
    # The relocation models that LLVM's in-memory linker requires.
    relocation = {"x86": "static", "ppc": "pic"}.get(architecture.name[:3], "default")
    return architecture.create_target_machine(
        cpu=get_target().name, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
