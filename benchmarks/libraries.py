"""The benchmarked libraries. Each has a module in `benchmarks.adapters`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

from benchmarks.environment import find_armadillo_version, find_python_version, find_r_version
from benchmarks.problems import COMMON_STRUCTURES, STRUCTURES, Case


@dataclass(frozen=True)
class Library:
    """A library and the cases that it supports."""

    name: str  # The package name.
    dtypes: tuple[str, ...] = ("float64", "float32")
    structures: tuple[str, ...] = COMMON_STRUCTURES
    find_version: Callable[[str], str | None] = find_python_version
    variant: str = ""  # Names a configuration, for a suite that measures several.

    def supports_case(self, case: Case) -> bool:
        """Return whether the library handles the dtype and covariance structure of `case`."""
        return case.dtype in self.dtypes and case.shape.covariance in self.structures

    def create_variant(self, variant: str) -> "Library":
        """Return a copy whose results form a separate table column, labeled `variant`."""
        return replace(self, variant=variant)

    def load_adapter(self) -> ModuleType:
        """Import and return the library's adapter module."""
        return import_module(f"benchmarks.adapters.{self.name.replace('-', '_')}")


MIXTURA = Library("mixtura", structures=STRUCTURES)
SCIKIT_LEARN = Library("scikit-learn")
ARMADILLO = Library("armadillo", structures=("full", "diag"), find_version=find_armadillo_version)
TORCHGMM = Library("torchgmm")
POMEGRANATE = Library("pomegranate", structures=("full", "diag", "spherical"))
TGMM = Library("tgmm")
GMMX = Library("gmmx", dtypes=("float32",), structures=("full", "diag"))
MCLUST = Library("mclust", ("float64",), STRUCTURES, find_r_version)
GMR = Library("gmr")
STUDENTTMIXTURE = Library("studenttmixture")
PYGMMIS = Library("pygmmis")
ASTROML = Library("astroml")
SCIPY = Library("scipy")
SPARK = Library("pyspark")
