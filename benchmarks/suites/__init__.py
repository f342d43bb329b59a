"""The registry of suites. Each module defines one group."""

from collections.abc import Iterable

from benchmarks.libraries import MIXTURA
from benchmarks.runner import Suite
from benchmarks.suites import (
    anomalies,
    em,
    fitting,
    observation,
    processes,
    queries,
    scale,
    search,
    selection,
    sklearn_api,
    uncertainty,
    wide,
)

GROUPS = {
    "em": em.SUITES,
    "queries": queries.SUITES,
    "anomalies": anomalies.SUITES,
    "fitting": fitting.SUITES,
    "observation": observation.SUITES,
    "many-columns": wide.SUITES,
    "search": search.SUITES,
    "selection": selection.SUITES,
    "uncertainty": uncertainty.SUITES,
    "sklearn-api": sklearn_api.SUITES,
    "scale": scale.SUITES,
    "processes": processes.SUITES,
}
SUITES = {suite.name: suite for suites in GROUPS.values() for suite in suites}


def select_suites(names: Iterable[str]) -> list[Suite]:
    """Return the suites that `names` select, once each. A name is a suite, a group or "all"."""
    groups = GROUPS | {"all": SUITES.values()}
    selected = {}
    for name in names:
        if name in SUITES:
            selected[name] = SUITES[name]
        elif name in groups:
            selected |= {suite.name: suite for suite in groups[name] if not suite.is_opt_in}
        else:
            raise ValueError(f"SUITE {name!r} is unknown. --list shows the names.")
    return list(selected.values())


def list_peer_names(suites: Iterable[Suite]) -> list[str]:
    """Return the distinct names of the libraries of `suites`, other than Mixtura."""
    names = dict.fromkeys(library.name for suite in suites for library in suite.libraries)
    return [name for name in names if name != MIXTURA.name]
