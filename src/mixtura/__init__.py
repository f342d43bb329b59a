"""Gaussian mixture models: density estimation, clustering, classification, selection."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mixtura._utils import released_classes

if TYPE_CHECKING:
    from mixtura.distribution.mixture import Mixture
    from mixtura.estimators.bayesian import BayesianGaussianMixture
    from mixtura.estimators.classifier import MixtureClassifier
    from mixtura.estimators.gaussian import GaussianMixture
    from mixtura.fitting.api import fit
    from mixtura.fitting.bootstrap.result import Bootstrap
    from mixtura.fitting.many.api import fit_many
    from mixtura.fitting.prior import Posterior, Prior
    from mixtura.fitting.result import ConvergenceWarning, Fit
    from mixtura.io.file import File
    from mixtura.selection.api import select
    from mixtura.selection.result import Selection

__version__ = "0.1.0"
__all__ = [
    "BayesianGaussianMixture",
    "Bootstrap",
    "ConvergenceWarning",
    "File",
    "Fit",
    "GaussianMixture",
    "Mixture",
    "MixtureClassifier",
    "Posterior",
    "Prior",
    "Selection",
    "fit",
    "fit_many",
    "select",
]

# The module of each public name, imported on first access. `mixtura --help` therefore does not
# import Numba, and `fit` does not import scikit-learn.
_MODULES = {
    "BayesianGaussianMixture": "estimators.bayesian",
    "Bootstrap": "fitting.bootstrap.result",
    "ConvergenceWarning": "fitting.result",
    "File": "io.file",
    "Fit": "fitting.result",
    "GaussianMixture": "estimators.gaussian",
    "Mixture": "distribution.mixture",
    "MixtureClassifier": "estimators.classifier",
    "Posterior": "fitting.prior",
    "Prior": "fitting.prior",
    "Selection": "selection.result",
    "fit": "fitting.api",
    "fit_many": "fitting.many.api",
    "select": "selection.api",
}


released_classes.install_import_hook()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A module `__getattr__` would make type checkers accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'mixtura' has no attribute {name!r}")
        value = getattr(import_module(f"mixtura.{_MODULES[name]}"), name)
        globals()[name] = value
        return value
