"""Cross-validation of a grid of models.

Each fold has its own grid, so that no warm start depends on the rows that the fold holds out.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mixtura._utils.messages import InputError, Option
from mixtura.data.dataset import InMemoryDataset
from mixtura.em.e_step import run_e_step
from mixtura.selection.grid import ModelGrid
from mixtura.selection.nesting import enforce_nesting
from mixtura.selection.scoring import ModelKey, ScoredRun
from mixtura.selection.tuning import FOLD_COUNT, MIN_ROWS_PER_FOLD


@dataclass(frozen=True)
class CrossValidation:
    """The folds of a dataset. A model's score is −2 ln L, summed over all validation sets.

    Attributes:
        grids: For each fold, the models on its training rows.
        validation_sets: For each fold, its held-out rows.
    """

    grids: list[ModelGrid]
    validation_sets: list[InMemoryDataset]
    _score_cache: dict[ScoredRun, float] = field(default_factory=dict)

    @classmethod
    def from_grid(cls, grid: ModelGrid) -> Self:
        """Return a random partition of the rows of `grid`, with an empty grid for each fold."""
        problem = grid.problem
        dataset = problem.dataset
        n = dataset.shape[0]
        min_rows = MIN_ROWS_PER_FOLD * FOLD_COUNT
        if n < min_rows:
            raise InputError(
                Option("criterion", "cv"),
                f" needs at least {min_rows} rows, not {n}. Use another criterion.",
            )
        fold_by_row = grid.rng.permutation(n) % FOLD_COUNT
        grids = []
        validation_sets = []
        for fold in range(FOLD_COUNT):
            training_set = dataset.select_rows(np.flatnonzero(fold_by_row != fold))
            grids.append(grid.create_empty_grid(problem.with_dataset(training_set)))
            validation_sets.append(dataset.select_rows(np.flatnonzero(fold_by_row == fold)))
        return cls(grids=grids, validation_sets=validation_sets)

    def compute_current_scores(self) -> dict[ModelKey, float]:
        """Return each model's cross-validation score from its best runs, converged or not."""
        return self._sum_scores([grid.get_best_runs() for grid in self.grids])

    def compute_final_scores(self) -> dict[ModelKey, float]:
        """Run every model of every fold to convergence, and return the score of each model."""
        return self._sum_scores(
            [enforce_nesting(grid, list(grid.candidates.values())) for grid in self.grids]
        )

    def _sum_scores(self, runs_by_fold: list[dict[ModelKey, ScoredRun]]) -> dict[ModelKey, float]:
        """Return the score of each model that has a run in every element of `runs_by_fold`."""
        return {
            key: sum(self._score_run(runs[key], fold) for fold, runs in enumerate(runs_by_fold))
            for key in runs_by_fold[0]
            if all(key in runs for runs in runs_by_fold)
        }

    def _score_run(self, run: ScoredRun, fold: int) -> float:
        """Return −2 ln L of `run` on the validation set of `fold`."""
        if run not in self._score_cache:
            statistics = run_e_step(self.validation_sets[fold], run.packed_mixture, hard=False)
            self._score_cache[run] = -2 * statistics.log_likelihood
        return self._score_cache[run]
