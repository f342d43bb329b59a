"""The division of the requested covariances between the grid and independent fits."""

import math
from collections.abc import Callable

from mixtura._utils.records import replace
from mixtura.fitting.low_rank import (
    is_wide,
    is_wide_shape,
    supports_factors,
)
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.model.structures import FACTOR_COVARIANCE, STRUCTURES, STRUCTURES_BY_NAME
from mixtura.selection.driver import select_best_model
from mixtura.selection.families import join_selections
from mixtura.selection.grid import ModelGrid
from mixtura.selection.result import ResultRow, Selection
from mixtura.selection.table import SelectionBuilder
from mixtura.selection.tuning import K_GROWTH_FACTOR, MAX_COMPLETE_K
from mixtura.selection.wide import IndependentFits
from mixtura.selection.wide_criterion import adjust_for_many_columns


def choose_covariance_for_k(covariance: str, shape: tuple[int, int]) -> str:
    """Return the `covariance` with which to select k for one model of data with `shape`.

    On wide data, one orientation costs more than any cluster gains, so all models choose k.
    """
    is_wide_data = is_wide_shape(*shape, MAX_COMPLETE_K)
    structure = STRUCTURES_BY_NAME.get(covariance)
    return "all" if is_wide_data and not (structure and structure.is_diagonal) else covariance


def _select_in_grid(
    prepared_fit: PreparedFit, grid: ModelGrid, on_k_fitted: Callable[[], None]
) -> Selection:
    grid_result = select_best_model(grid, on_k_fitted)
    return SelectionBuilder(prepared_fit, grid.config, grid_result).build_selection()


def _adjust_selection(selection: Selection, grid: ModelGrid) -> Selection:
    """Return the `selection` of `grid`, with its criterion adjusted for many columns."""
    rows = [
        adjust_for_many_columns(row, selection.criterion, grid.problem) for row in selection._rows
    ]
    converged_rows = [row for row in rows if row.is_fitted or row.fit is selection.best]
    best = min(converged_rows, key=lambda row: row.adjusted_criterion).fit
    assert best
    return replace(selection, best=best, _rows=tuple(rows))


def _choose_diagonal_k(
    prepared_fit: PreparedFit, grid: ModelGrid, factor_selection: Selection
) -> int:
    """Return the best k of `factor_selection`, or that of spherical models if they are better.

    With few rows, one component with q factors can be the best factor model of q + 1 spherical
    clusters, which would each need a factor that they do not use.
    """
    best = factor_selection.best
    if grid.problem.recordings:  # Spherical models would gain from the levels of those columns.
        return best.k
    max_k = round(K_GROWTH_FACTOR * (best.k + (best.n_factors or 0)))
    config = replace(grid.config, k_values=[k for k in grid.config.k_values if k <= max_k])
    fits = IndependentFits(
        prepared_fit, replace(grid, config=config), "VII", True, _ignore_progress
    )
    return join_selections([factor_selection, fits.build_selection()]).best.k


def _select_near_best(
    prepared_fit: PreparedFit, grid: ModelGrid, factor_selection: Selection
) -> Selection:
    """Return the selection among the 14 structures on wide data, given that among factor models.

    Only diagonal structures are fitted. A factor model gains what an orientation would, for far
    fewer parameters. If k is open, they are fitted at `_choose_diagonal_k`.
    """
    config = grid.config
    structures = {
        name: structure for name, structure in STRUCTURES.items() if structure.is_diagonal
    }
    k_values = (
        [_choose_diagonal_k(prepared_fit, grid, factor_selection)]
        if config.is_open_ended
        else config.k_values
    )
    config = replace(config, structures=structures, k_values=k_values, is_open_ended=False)
    selection = _select_in_grid(prepared_fit, replace(grid, config=config), _ignore_progress)
    skipped_rows = [
        ResultRow(
            name,
            k,
            grid.get_problem(structure).count_parameters(k),
            "skipped: too few rows for its covariances",
            None,
            math.nan,
            family=config.fit_config.family,
        )
        for name, structure in STRUCTURES.items()
        if name not in structures
        for k in k_values
    ]
    return _adjust_selection(replace(selection, _rows=(*selection._rows, *skipped_rows)), grid)


def run_selection(
    prepared_fit: PreparedFit, grid: ModelGrid, on_k_fitted: Callable[[], None]
) -> Selection:
    """Return the selection among the models of `grid`, which must have no candidates yet.

    `on_k_fitted` is called once for each k.
    """
    config = grid.config
    problem = grid.problem
    is_wide_data = (
        supports_factors(problem) and not problem.sgd and is_wide(problem, MAX_COMPLETE_K)
    )
    names = [FACTOR_COVARIANCE] if config.has_factors else []
    if is_wide_data and not config.has_all_structures:
        names += [
            name for name, structure in config.structures.items() if structure == STRUCTURES["VVV"]
        ]
    if not names:
        return _select_in_grid(prepared_fit, grid, on_k_fitted)

    selections = []
    for name in names:
        selections.append(
            IndependentFits(prepared_fit, grid, name, is_wide_data, on_k_fitted).build_selection()
        )
        on_k_fitted = _ignore_progress
    structures = {
        name: structure for name, structure in config.structures.items() if name not in names
    }
    if config.has_all_structures and config.has_factors and is_wide_data:
        selections.append(_select_near_best(prepared_fit, grid, selections[0]))
    elif structures:
        grid = replace(grid, config=replace(config, structures=structures))
        selection = _select_in_grid(prepared_fit, grid, on_k_fitted)
        selections.append(_adjust_selection(selection, grid) if is_wide_data else selection)
    return join_selections(selections)


def _ignore_progress() -> None:
    """Do nothing, because another covariance has reported the values of k."""
