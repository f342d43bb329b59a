"""Placeholder classes for loading pickles of version 0.1.0.

A pickle refers to each class by module and name. The internal classes of 0.1.0 no longer exist, so
an import hook supplies data-only classes under those names. Their instances are converted by the
`__setstate__` of the enclosing public class; see `fitting.migrations` and `estimators.migrations`.
"""

import sys
from collections import namedtuple
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By module and class: the fields of a named tuple in order, or None for any other class.
RELEASED_CLASSES: dict[str, dict[str, str | None]] = {
    "covariance": {},
    "covariance.structures": {"Structure": "volume shape orientation"},
    "estimators.openings": {"Given": None},
    "estimators.streaming": {"Course": None},
    "fitting.climbing": {},
    "fitting.climbing.climb": {"Start": None, "Run": None},
    "fitting.climbing.copies": {"Copies": "rows distinct usual fine others"},
    "fitting.climbing.fixed": {"Fixed": None},
    "fitting.climbing.givens": {"Givens": None},
    "fitting.climbing.soundness": {
        "Guard": "least_mass few_mass epsilon resolution doubted blur strengths target unsound work"
    },
    "fitting.climbing.stepwise": {"Stream": None},
    "fitting.climbing.survey": {"Survey": None},
    "fitting.climbing.task": {"Task": None, "unheeded": None},
    "fitting.climbing.update": {
        "Rule": "structure hard means_only ridge least_mass rounds noise fixed prior one_scatter"
    },
    "fitting.climbing.variational": {
        "Belief": "components process pooled concentration precision freedom height rows scale "
        "mean scatter"
    },
    "fitting.recipe": {"Recipe": None},
    "fitting.streaming": {"Learner": None, "Setting": None},
    "parameters": {"Factored": "weights means covariances factors"},
    "sources": {},
    "sources.memory": {"MemorySource": None},
    "sources.sheets": {},
    "sources.sheets.file": {},
    "sources.threads": {"Threads": "thread_count"},
    "statistics": {"Statistics": "mass means scatter log_likelihood entropy noise"},
}


class _ReleasedModuleImporter:
    """The finder and loader of the modules in `RELEASED_CLASSES`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _separator, module_name = name.partition(".")
        if package != "mixtura" or module_name not in RELEASED_CLASSES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module_name = module.__name__.removeprefix("mixtura.")
        for name, fields in RELEASED_CLASSES[module_name].items():
            placeholder = type(name, (), {}) if fields is None else namedtuple(name, fields)
            setattr(module, name, placeholder)
        if module_name == "sources.sheets.file":  # A public class, whose state is unchanged
            vars(module)["File"] = sys.modules["mixtura"].File


def install_import_hook() -> None:
    """Append to `sys.meta_path` an importer for the modules in `RELEASED_CLASSES`."""
    if not any(isinstance(finder, _ReleasedModuleImporter) for finder in sys.meta_path):
        sys.meta_path.append(_ReleasedModuleImporter())
