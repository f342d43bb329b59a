"""Selection among several families: each has its own grid, and their tables are joined."""

from dataclasses import replace
from typing import Any

from mixtura._utils.validation import check_choice
from mixtura.fitting.config import FAMILIES
from mixtura.selection.result import Selection


def check_families(family: Any) -> list[str]:
    """Return the distinct names in `family`, which is a name or a list of names."""
    names = list(family) if isinstance(family, list | tuple) else [family]
    if not names:
        raise ValueError("family is empty. Pass 'gaussian', 't', or a list of both.")
    return list(dict.fromkeys(str(check_choice("family", name, FAMILIES)) for name in names))


def _get_adjusted_criterion(selection: Selection) -> float:
    return next(row.adjusted_criterion for row in selection._rows if row.fit is selection.best)


def join_selections(selections: list[Selection]) -> Selection:
    """Return the best of `selections`, with the rows of all of them."""
    best = min(selections, key=_get_adjusted_criterion)
    return replace(best, _rows=tuple(row for selection in selections for row in selection._rows))
