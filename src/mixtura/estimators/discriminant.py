"""Mixture discriminant analysis (Hastie and Tibshirani 1996): one mixture over all classes."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import IntArray
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import Seed
from mixtura.data.labels import UNKNOWN_LABEL
from mixtura.data.validated_data import ValidatedData
from mixtura.data.weights import SAMPLING
from mixtura.em.initialization import EMResult, initialize_from_statistics
from mixtura.em.problem import Problem
from mixtura.em.spec import Family
from mixtura.estimators.class_regularization import choose_regularization
from mixtura.fitting.api import create_default_solver, fit, fit_dataset, warn_if_not_converged
from mixtura.fitting.config import FitConfig, check_fit_config
from mixtura.fitting.observation import apply_observation_model, get_public_errors
from mixtura.fitting.observation_search import resolve_observation_model
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.fitting.result import Fit
from mixtura.io.tables import Table
from mixtura.search.initialization import compute_partition_statistics
from mixtura.selection.api import select


def _solve_from_labels(prepared_fit: PreparedFit, problem: Problem) -> EMResult:
    """Return the result of one M-step on the partition that the labels of `problem` define.

    The result has no log-likelihood, which would require a second pass over the rows.
    """
    statistics = compute_partition_statistics(problem, None, prepared_fit.config.k)
    exact_problem = replace(problem.with_exact_m_step(), preserve_order=True)
    solution = initialize_from_statistics(exact_problem, statistics)
    return EMResult(
        model=solution.model,
        regularizer=solution.regularizer,
        reinitialization_count=solution.reinitialization_count,
        statistics=statistics,
        history=[],
        converged=True,
    )


def _get_stored_block(data: ValidatedData) -> DataBlock:
    return data.dataset.load_into_memory().arrays


@dataclass(frozen=True)
class DiscriminantFitter:
    """Fits a mixture in which each component belongs to one class."""

    component_counts: list[int | None]  # One count per class. None selects the count by BIC.
    covariance: str
    seed: Seed
    threads: int | None
    family: str
    factor_count: int | None
    shrinkage: float | None  # None is chosen by `choose_regularization`.

    def fit_classes(
        self, data: ValidatedData, labels: IntArray, transform: Any, censoring: Any
    ) -> tuple[Fit, IntArray]:
        """Return the fit to the in-memory `data`, and the (k,) sorted class indices of components.

        Each class is first clustered separately. One EM run then fits all classes jointly, so that
        they can share covariances and unlabeled rows.

        Args:
            data: The rows and their weights.
            labels: The (n,) class index of each row, or `UNKNOWN_LABEL`.
            transform: As for `mixtura.fit`. An automatic choice uses one component per class.
            censoring: As for `mixtura.fit`.
        """
        class_count = len(self.component_counts)
        # With the rows sorted by class, the E-step evaluates only the components of each class.
        # A narrow integer type lets NumPy use radix sort.
        order = np.argsort(labels.astype(np.min_scalar_type(-class_count)), kind="stable")
        data = data.reorder_rows(order)
        labels = labels[order]
        config = check_fit_config(
            data,
            class_count,
            self.covariance,
            family=self.family,
            transform=transform,
            censoring=censoring,
            n_factors=self.factor_count,
            shrinkage=self.shrinkage,
        )
        config = replace(config, label_components=labels)
        with ThreadPool(self.threads) as pool:
            data, config = resolve_observation_model(data, config, [class_count], pool)
            transformed_data, _ = apply_observation_model(data, config.observation, pool)
        classes = np.arange(class_count)
        if set(self.component_counts) == {1}:
            config = self._regularize_config(config, transformed_data, labels, classes)
            return self._fit_joint_mixture(data, config), classes

        imputed_labels = labels
        if labels[0] == UNKNOWN_LABEL:  # Unlabeled rows are sorted first.
            pilot_config = self._regularize_config(config, transformed_data, labels, classes)
            pilot_fit = self._fit_joint_mixture(data, pilot_config)
            predicted_labels = self._predict_components(pilot_fit, _get_stored_block(data))
            imputed_labels = np.where(labels == UNKNOWN_LABEL, predicted_labels, labels)

        block = _get_stored_block(transformed_data)
        initial_components = np.zeros(len(labels), np.intp)
        class_indices: list[int] = []
        for class_index, component_count in enumerate(self.component_counts):
            class_mask = imputed_labels == class_index
            class_block = block.map_arrays(itemgetter(class_mask))
            clusters = self._cluster_class(class_block, data.weight_type, component_count)
            initial_components[class_mask] = len(class_indices) + clusters
            cluster_count = clusters.max() + 1
            class_indices += [class_index] * cluster_count
        component_classes = np.array(class_indices, np.intp)
        k = len(component_classes)
        joint_config = replace(
            check_fit_config(
                data,
                k,
                self.covariance,
                init=initial_components,
                family=self.family,
                n_factors=self.factor_count,
                shrinkage=self.shrinkage,
            ),
            label_components=labels,
            component_classes=component_classes,
            observation=config.observation,
        )
        labeled_components = np.where(labels == UNKNOWN_LABEL, UNKNOWN_LABEL, initial_components)
        joint_config = self._regularize_config(
            joint_config, transformed_data, labeled_components, component_classes
        )
        return self._fit_joint_mixture(data, joint_config), component_classes

    def _regularize_config(
        self,
        config: FitConfig,
        data: ValidatedData,
        components: IntArray,
        component_classes: IntArray,
    ) -> FitConfig:
        """Return `config` with the regularization that best classifies `data`, unless it has one.

        The choice applies to full and tied covariances. The other structures are regularized only
        if they are degenerate. The last two arguments are those of `choose_regularization`.
        """
        if config.shrinkage is not None or config.has_factors:
            return config
        structure = config.structure
        if structure.is_diagonal or not (structure.is_separable or structure.is_tied):
            return replace(config, shrinkage=0.0)
        regularization = choose_regularization(
            _get_stored_block(data),
            components,
            component_classes,
            structure.is_tied,
            data.weight_type == SAMPLING,
        )
        return replace(config, shrinkage=regularization.shrinkage, ridge=regularization.ridge)

    def _predict_components(self, result: Fit, block: DataBlock) -> IntArray:
        components: IntArray = result.mixture.predict(
            Table(block.rows, None, block.censoring),
            measurement_errors=get_public_errors(block),
            threads=self.threads,
        )
        return components

    def _fit_joint_mixture(self, data: ValidatedData, config: FitConfig) -> Fit:
        """Return the fit of `config` to `data`.

        A row with a class in `config.label_components` is assigned only to the components of that
        class, which `config.component_classes` lists. If that array is empty, component j
        represents class j.
        """
        # Without latent assignments, values or scales, one M-step gives the optimum.
        is_fully_observed = (
            config.k == len(self.component_counts)
            and config.is_fully_labeled
            and not config.has_factors
            and config.family == Family.GAUSSIAN.value
            and config.observation.limits is None
            and not (data.missing_per_row or data.dataset.has_inexact_values)
        )
        if is_fully_observed:
            config = replace(config, max_iter=0)
        with ThreadPool(self.threads) as pool:
            solver = _solve_from_labels if is_fully_observed else create_default_solver(self.seed)
            result = fit_dataset(data, config, solver, pool, compute_scores=False)
        warn_if_not_converged(config, result)
        return result

    def _cluster_class(
        self, block: DataBlock, weight_type: str | None, max_clusters: int | None
    ) -> IntArray:
        """Return the (n,) consecutive cluster indices of `block`, the rows of one class.

        If `max_clusters` is None, BIC selects the number of clusters.
        """
        if max_clusters == 1:
            return np.zeros(len(block.rows), np.intp)
        block = block.select_columns(np.flatnonzero(~np.isnan(block.rows).all(0)))
        rows = block.rows
        # Sorting by a fixed projection makes the search independent of the order of the input.
        direction = np.sin(1 + np.arange(rows.shape[1]))
        projections = np.einsum("ia,a->i", np.nan_to_num(rows), direction)
        sorted_block = block.take_rows(np.argsort(projections))
        table = Table(sorted_block.rows, None, sorted_block.censoring)
        weights = sorted_block.weights
        if weights is not None:  # Frequency weights must total at least 1.
            weights = weights / min(weights.sum(), 1.0)
        options: dict[str, Any] = {
            "weights": weights,
            "weight_type": weight_type,
            "covariance": self.covariance,
            "family": self.family,
            "shrinkage": self.shrinkage,
            "measurement_errors": get_public_errors(sorted_block),
            "seed": self.seed,
            "threads": self.threads,
        }
        if max_clusters is None:
            class_fit = select(table, **options).best
        else:
            distinct_row_count = len(np.unique(projections))
            factor_count = self.factor_count and min(self.factor_count, rows.shape[1])
            class_fit = fit(
                table, min(max_clusters, distinct_row_count), n_factors=factor_count, **options
            )
        assignments = self._predict_components(class_fit, block)
        _, clusters = np.unique(assignments, return_inverse=True)
        return clusters
