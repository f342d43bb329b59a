"""Screening on large data: the grid is fitted to a sample, and only its best models to all rows.

A sample can exclude a model that underfits, but all rows may support a larger model than the sample
does. A local search over k and the structure therefore continues on all rows while the criterion
improves.
"""

from dataclasses import dataclass, field, replace

from mixtura.backends.packing import estimate_row_flops
from mixtura.data.dataset import Dataset
from mixtura.em.e_step import run_e_step
from mixtura.em.loop import evaluate_initialization
from mixtura.fitting.result import Scores
from mixtura.search.large_data import refine_on_full_data
from mixtura.search.merging import find_merge_targets
from mixtura.search.multistart import MultistartSearch
from mixtura.search.split_merge import apply_merges
from mixtura.search.subsampling import stratify_rows
from mixtura.search.tuning import SIGNIFICANT_GAIN
from mixtura.selection.grid import ModelGrid
from mixtura.selection.grid_search import extend_grid
from mixtura.selection.refinement import fit_trailing_models
from mixtura.selection.scoring import ModelKey, ScoredRun, compute_deduplicated_criterion
from mixtura.selection.tuning import (
    COMPONENT_ROWS_PER_STORED_ROW,
    CV_SAMPLE_FACTOR,
    EVALUATION_SAMPLE_FACTOR,
    EXTRAPOLATION_STEPS,
    FINISHED_STRUCTURE_COUNT,
    MAX_COMPLETE_K,
    MIN_SAMPLE_ROWS,
    MIN_SAMPLE_ROWS_PER_COMPONENT,
    MIN_SCREENING_FLOPS,
    MIN_SCREENING_RATIO,
    SCREENING_ROWS_PER_STORED_ROW,
    UNDERFIT_LOSS_PER_PARAMETER,
)


def get_screening_sample_size(grid: ModelGrid) -> int:
    """Return the sample size for screening `grid`, or its row count if a sample saves little."""
    config = grid.config
    n = grid.problem.dataset.expanded_row_count
    d = grid.problem.dataset.shape[1]
    stored_rows = max(
        (structure.count_stored_rows(d) for structure in config.structures.values()), default=1
    )
    sample_size = max(MIN_SAMPLE_ROWS, SCREENING_ROWS_PER_STORED_ROW * stored_rows)
    if not config.is_open_ended:
        rows_per_component = max(
            MIN_SAMPLE_ROWS_PER_COMPONENT, COMPONENT_ROWS_PER_STORED_ROW * stored_rows
        )
        sample_size = max(sample_size, config.max_k * rows_per_component)
    if config.criterion == "cv":
        sample_size *= CV_SAMPLE_FACTOR
    row_flops = estimate_row_flops((MAX_COMPLETE_K, stored_rows, d))
    max_unscreened_rows = max(MIN_SCREENING_RATIO * sample_size, MIN_SCREENING_FLOPS / row_flops)
    return sample_size if n > max_unscreened_rows else n


@dataclass
class Screening:
    """The state of screening. A model is promoted when its sample fit is refitted to all rows.

    Attributes:
        sample_grid: All models, fitted to a sample of the rows.
        full_grid: The top-ranked models, fitted to all rows.
    """

    sample_grid: ModelGrid
    full_grid: ModelGrid
    _evaluation_set: Dataset = field(init=False)  # all rows, or a stratified sample of them
    _score_cache: dict[ScoredRun, Scores] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        """Whether `estimate_scores` evaluates all rows."""
        return self._evaluation_set is self.full_grid.problem.dataset

    @property
    def best_run(self) -> ScoredRun:
        """The best run on all rows, among the candidates that have a finished run."""
        finished_candidates = [
            candidate for candidate in self.full_grid.candidates.values() if candidate.finished_run
        ]
        return self.full_grid.find_best_candidate(finished_candidates).best_run

    # Promotion

    def promote_best_sample_model(self, key: ModelKey) -> None:
        """Fit `key`, the best model on the sample, to all rows unless it is already promoted.

        The first call also draws the evaluation set. Later calls follow an extension of
        `sample_grid`, which can change the best model.
        """
        if not self.full_grid.candidates:
            sample_run = self.sample_grid.candidates[key].best_run
            self._evaluation_set = self._draw_evaluation_set(sample_run)
        if not self._is_promoted(key):
            self.promote_model(key)

    def promote_model(self, key: ModelKey) -> None:
        """Fit the model `key` to all rows, starting from its best run on the sample."""
        sample_candidate = self.sample_grid.candidates[key]
        sample_result = sample_candidate.best_run.result
        candidate = self.full_grid.get_or_add_candidate(key)
        candidate.is_searched = True
        tol = self.full_grid.config.fit_config.tol
        if key.k == 1:
            candidate.add_converged_run(sample_result, tol)
            return
        search = MultistartSearch(sample_candidate.problem, key.k, sample_candidate.rng)
        search.add_short_run(sample_result)
        candidate.add_run(refine_on_full_data(candidate.problem, search, tol), is_finished=True)

    def _is_promoted(self, key: ModelKey) -> bool:
        return key in self.full_grid.candidates and self.full_grid.candidates[key].is_searched

    # Estimates for all rows from a run on the sample

    def estimate_scores(self, sample_run: ScoredRun, best_run: ScoredRun) -> Scores:
        """Return the estimated scores of `sample_run` on all rows.

        `best_run`, whose log-likelihood on all rows is known, is a control variate: the two runs
        share most of the sampling error of the evaluation set.
        """
        scores = self._evaluate_run(sample_run)
        sampling_error = self._evaluate_run(best_run).log_likelihood - best_run.log_likelihood
        return replace(scores, log_likelihood=scores.log_likelihood - sampling_error)

    def estimate_adjusted_criterion(self, sample_run: ScoredRun, best_run: ScoredRun) -> float:
        """Return the estimated adjusted criterion of `sample_run` on all rows.

        The equation is that of `selection.scoring`. ln L is estimated with `best_run` as a control
        variate, and G + E is scaled to all rows. T and A are 0, because they correct in-sample
        overfitting.
        """
        problem = self.full_grid.problem
        scores = self.estimate_scores(sample_run, best_run)
        total_weight = problem.dataset.total_weight
        sample_weight = self.sample_grid.problem.dataset.total_weight
        excluded_log_likelihood = sample_run.excluded_log_likelihood * total_weight / sample_weight
        net_log_likelihood = scores.log_likelihood - excluded_log_likelihood
        log_likelihood = net_log_likelihood / problem.limits.duplication_factor
        return compute_deduplicated_criterion(
            replace(scores, log_likelihood=log_likelihood),
            problem,
            self.full_grid.config.search_criterion,
        )

    def _draw_evaluation_set(self, sample_run: ScoredRun) -> Dataset:
        """Return a sample stratified by the mixture of `sample_run`, or all rows if n is small."""
        problem = self.full_grid.problem
        sample = self.sample_grid.problem.dataset
        row_count = EVALUATION_SAMPLE_FACTOR * sample.shape[0]
        if problem.dataset.shape[0] <= MIN_SCREENING_RATIO * row_count:
            return problem.dataset
        strata = stratify_rows(problem, sample.load_into_memory(), sample_run.result)
        return strata.draw_sample(row_count, self.full_grid.rng)

    def _evaluate_run(self, run: ScoredRun) -> Scores:
        """Return the scores of `run` on the evaluation set, scaled to all rows."""
        if run not in self._score_cache:
            dataset = self._evaluation_set
            statistics = run_e_step(dataset.without_labels, run.packed_mixture, hard=False)
            total_weight = self.full_grid.problem.dataset.total_weight
            scale = total_weight / dataset.total_weight
            self._score_cache[run] = Scores(
                n_rows=total_weight,
                n_parameters=run.scores.n_parameters,
                log_likelihood=scale * statistics.log_likelihood,
                entropy=scale * statistics.entropy,
            )
        return self._score_cache[run]

    # Local search on all rows

    def run_local_search(self) -> None:
        """Vary the structure and k of the best model until no move improves the criterion."""
        initial_key = self.best_run.model_key
        previous_run = None
        while self.best_run is not previous_run:
            previous_run = self.best_run
            self._search_structures()
            has_changed_structure = self.best_run.model_key.structure != initial_key.structure
            if previous_run.model_key == initial_key and has_changed_structure:
                self._search_larger_k(initial_key)
            self._search_k()
            self._try_merge()
            for candidate in self.sample_grid.rank_candidates():
                key = candidate.model_key
                is_unevaluated = key not in self.full_grid.candidates
                if is_unevaluated and self._may_improve_criterion(candidate.best_run):
                    self.promote_model(key)

    def _search_structures(self) -> None:
        """Score all structures at the best k on all rows, and converge the top-ranked ones.

        Each is initialized from the partition of the most flexible structure. A structure is not
        converged if it would not rank first even with the likelihood of the most flexible one.
        """
        grid = self.full_grid
        best_run = self.best_run
        tol = grid.config.fit_config.tol
        keys = grid.list_model_keys(best_run.k)
        fit_trailing_models(self.sample_grid, keys)
        candidates = [
            grid.get_or_add_candidate(key) for key in keys if key in self.sample_grid.candidates
        ]
        source_candidate = candidates[-1]
        if not source_candidate.has_run:
            source_candidate.add_converged_run(source_candidate.initialize_from_run(best_run), tol)
        source_run = source_candidate.best_run
        for candidate in candidates:
            if not candidate.has_run:
                initialization = candidate.initialize_from_run(source_run)
                candidate.add_run(evaluate_initialization(candidate.problem, initialization))

        for candidate in grid.rank_candidates(candidates)[:FINISHED_STRUCTURE_COUNT]:
            if candidate.finished_run:
                continue
            run = candidate.best_run
            max_gain = max(source_run.log_likelihood - run.log_likelihood, 0)
            lower_bound = grid.compute_adjusted_criterion(run) - 2 * max_gain
            if lower_bound < grid.compute_adjusted_criterion(self.best_run):
                candidate.add_converged_run(run.result, tol)

    def _search_larger_k(self, key: ModelKey) -> None:
        """Fit the structure of `key`, which is simpler than the best, with increasing k.

        The search continues while the last improvement times `EXTRAPOLATION_STEPS` exceeds the
        criterion's difference from `best_run`. It is needed because a more flexible structure can
        model overlapping clusters with one component, and then does not improve at a larger k.
        """
        grid = self.full_grid
        larger_k_values = [k for k in grid.config.k_values if k > key.k]
        for k in larger_k_values:
            previous_run = grid.candidates[key].best_run
            key = self._resize_model(key, k)
            self._try_model(key)
            if key not in grid.candidates:
                return
            criterion = grid.compute_adjusted_criterion(grid.candidates[key].best_run)
            improvement = grid.compute_adjusted_criterion(previous_run) - criterion
            deficit = criterion - grid.compute_adjusted_criterion(self.best_run)
            if improvement * EXTRAPOLATION_STEPS <= deficit:
                return

    def _search_k(self) -> None:
        """Run a pattern search over k. The step doubles after a gain, and otherwise halves."""
        k_values = self.full_grid.config.k_values
        step = 1
        while step:
            key = self.best_run.model_key
            index = k_values.index(key.k)
            larger_k = k_values[min(index + step, len(k_values) - 1)]
            smaller_k = k_values[max(index - step, 0)]
            has_improved = any(
                self._try_model(self._resize_model(key, k))
                for k in (larger_k, smaller_k)
                if k != key.k
            )
            step = 2 * step if has_improved else step // 2

    def _try_merge(self) -> None:
        """Refit the model below the best in k, from the best run without its smallest component.

        A run from the sample can miss a cluster that a run with a spare component finds.
        """
        best_run = self.best_run
        key = self.full_grid.get_model_key(best_run.problem.structure, best_run.k - 1)
        if key.k < 2 or not self._is_promoted(key):
            return
        candidate = self.full_grid.candidates[key]
        model = best_run.result.model
        smallest = int(model.weights.argmin())
        pair = int(find_merge_targets(model)[smallest]), smallest
        merged = apply_merges(candidate.problem, best_run.result, [pair])
        result = evaluate_initialization(candidate.problem, merged)
        if result.statistics.log_likelihood > candidate.best_run.log_likelihood:
            candidate.add_converged_run(result, self.full_grid.config.fit_config.tol)

    def _resize_model(self, key: ModelKey, k: int) -> ModelKey:
        """Return the model with the structure of `key` and `k` components.

        With one component several structures are equivalent, and the most flexible one is used.
        """
        grid = self.full_grid
        for resized_key in reversed(grid.list_model_keys(k)):
            if grid.get_model_key(resized_key.structure, key.k) == key:
                return resized_key
        return grid.get_model_key(key.structure, k)

    def _try_model(self, key: ModelKey) -> bool:
        """Promote the model `key`, and return whether `best_run` changed.

        `sample_grid` is first extended to `key.k`. A model that is skipped, already promoted or
        underfit on the sample is not promoted.
        """
        previous_run = self.best_run
        sample_grid = self.sample_grid
        for k in sample_grid.config.k_values:
            if max(sample_grid.candidates_by_k) < k <= key.k:
                extend_grid(sample_grid, k)
        fit_trailing_models(sample_grid, [key])
        candidate = sample_grid.candidates.get(key)
        if candidate and not self._is_promoted(key) and not self._is_underfit(candidate.best_run):
            self.promote_model(key)
        return self.best_run is not previous_run

    def _is_underfit(self, sample_run: ScoredRun) -> bool:
        """Return whether `sample_run` underfits relative to the larger best model.

        Both are compared on the sample. The threshold on the loss of adjusted log-likelihood is
        `SIGNIFICANT_GAIN` plus `UNDERFIT_LOSS_PER_PARAMETER` per omitted parameter.
        """
        reference_run = self.sample_grid.candidates[self.best_run.model_key].best_run
        omitted_parameters = reference_run.scores.n_parameters - sample_run.scores.n_parameters
        loss = reference_run.adjusted_log_likelihood - sample_run.adjusted_log_likelihood
        max_loss = UNDERFIT_LOSS_PER_PARAMETER * omitted_parameters + SIGNIFICANT_GAIN
        return omitted_parameters > 0 and loss > max_loss

    def _may_improve_criterion(self, sample_run: ScoredRun) -> bool:
        """Return whether `sample_run` is estimated to rank above `best_run` on all rows."""
        best_run = self.best_run
        estimate = self.estimate_adjusted_criterion(sample_run, best_run)
        return estimate < self.full_grid.compute_adjusted_criterion(best_run)
