"""The estimation problem that all EM runs of a fit share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.records import cached_property, replace
from mixtura.data.dataset import Dataset, InMemoryDataset
from mixtura.em.column_statistics import ColumnStatistics
from mixtura.em.constraints import NO_CONSTRAINTS, NO_FIXED_PARAMETERS, ModelConstraints
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.limits import DegeneracyLimits
from mixtura.em.m_step import (
    EMPTY_COUNT,
    EXACT_M_STEP_ITERATIONS,
    PARTIAL_M_STEP_ITERATIONS,
    StepParams,
)
from mixtura.em.recording import Recording
from mixtura.em.spec import Inference, ModelSpec
from mixtura.em.steps import estimate_step_flops
from mixtura.em.variational import PriorParams
from mixtura.model.factors import count_factor_rows
from mixtura.model.structures import CovarianceStructure

DEFAULT_MAX_ITER = 1000
# With fewer rows, most early quasi-Newton steps are rejected, and each costs an M-step.
MIN_ROWS_PER_PARAMETER_TO_ACCELERATE = 15


def ignore_progress(iteration_count: int) -> None:
    """Do nothing. This is the default of `Problem.report_progress`."""


class SGDConfig(NamedTuple):
    max_epochs: int
    seed: int  # of the order of the minibatches


@dataclass(frozen=True)
class Problem:
    """A model to estimate from a dataset, and the settings of the solver.

    Attributes:
        dataset: The rows, restricted to the columns that are fitted.
        spec: The model specification.
        column_statistics: The scales and quantization steps of those columns.
        weight_per_effective_sample: Kish's Σw²/Σw over the multiplicities w of the rows.
        is_subsample: Whether `dataset` is a sample of the user's data.
        is_importance_sampled: Whether that sample oversamples rare rows, with lower weights.
        accelerate: Whether to take quasi-Newton steps.
        max_iter: The maximum number of iterations of a run.
        sgd: The settings of the final run, if that uses stochastic EM.
        exact_m_step: Whether an iterative M-step runs to convergence.
        pool_scatter: Whether the E-step may return only the sum of the components' scatters.
        reinitialize_empty: Whether a component without rows is reinitialized.
        preserve_order: Whether an initialization keeps its order of components, even if another
            order matches the constraints better.
        report_progress: Called between iterations with the iteration count since the last call.
    """

    dataset: Dataset
    spec: ModelSpec
    column_statistics: ColumnStatistics
    weight_per_effective_sample: float = 1.0
    is_subsample: bool = False
    is_importance_sampled: bool = False
    accelerate: bool = True
    max_iter: int = DEFAULT_MAX_ITER
    sgd: SGDConfig | None = None
    exact_m_step: bool = False
    pool_scatter: bool = False
    reinitialize_empty: bool = True
    preserve_order: bool = False
    report_progress: Callable[[int], None] = ignore_progress

    def __getstate__(self) -> dict[str, Any]:
        """Return the dataclass fields, so that cached properties are not pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def step_params(self) -> StepParams:
        """The settings of one iteration, as the flat record that compiled code takes."""
        spec = self.spec
        fixed = spec.constraints.fixed
        return StepParams(
            structure=spec.structure,
            is_hard=spec.is_hard,
            ridge=spec.ridge,
            min_count=EMPTY_COUNT if self.reinitialize_empty else 0.0,
            m_step_iterations=(
                EXACT_M_STEP_ITERATIONS if self.exact_m_step else PARTIAL_M_STEP_ITERATIONS
            ),
            has_noise=spec.has_noise,
            fixed=fixed.pack_values(spec.structure) if fixed else NO_FIXED_PARAMETERS,
            prior=spec.prior,
            pool_scatter=self.pool_scatter,
        )

    @cached_property
    def limits(self) -> DegeneracyLimits:
        return DegeneracyLimits(
            self.dataset,
            self.spec,
            self.column_statistics,
            self.weight_per_effective_sample,
            self.is_importance_sampled,
        )

    @property
    def recordings(self) -> Mapping[int, Recording]:
        """The columns that are discrete or have piles within a population, by index."""
        return self.column_statistics.recordings

    @property
    def structure(self) -> CovarianceStructure:
        return self.spec.structure

    @property
    def constraints(self) -> ModelConstraints:
        return self.spec.constraints

    @property
    def labeled_sample(self) -> InMemoryDataset | None:
        """`ModelConstraints.labeled_sample` in the dtype of `dataset`; None without labels."""
        if not self.constraints.labeled_dataset:
            return None
        return self.constraints.labeled_sample.with_dtype(self.dataset.dtype)

    @property
    def has_latent_values(self) -> bool:
        """Whether even one component requires EM: for t scales, or missing or inexact values."""
        dataset = self.dataset
        return bool(dataset.missing_per_row) or dataset.has_inexact_values or self.spec.is_student

    @property
    def column_scales(self) -> FloatArray:
        """The (d,) variances that standardize the columns; ones for a spherical structure."""
        variances = self.column_statistics.variances
        return np.ones(len(variances)) if self.structure.is_spherical else variances

    def get_covariance_shape(self, k: int) -> tuple[int, int, int]:
        """Return the shape of the array that stores `k` covariances."""
        return self.structure.get_covariance_shape(k, self.dataset.shape[1])

    def count_parameters(self, k: int) -> int:
        """Return the number of free parameters for `k` components."""
        return self.spec.count_parameters(k, self.dataset.shape[1])

    def estimate_step_flops(self, k: int) -> float:
        """Return the approximate multiply-adds of one iteration with `k` components."""
        shape = self.get_covariance_shape(k)
        if self.spec.factor_count:
            shape = k, count_factor_rows(self.spec.factor_count, shape[2]), shape[2]
        return estimate_step_flops(self.dataset, shape, self.structure)

    def cap_iterations(self, criteria: StoppingCriteria) -> StoppingCriteria:
        """Return `criteria` with at most `max_iter` iterations."""
        return criteria._replace(max_iter=min(criteria.max_iter, self.max_iter))

    def get_tolerance(self, nats: float) -> float:
        """Return the convergence tolerance: `nats`, or about 1 / total weight for hard EM.

        The tolerance for hard EM is intended to be below the gain from reassigning one row.
        """
        return 1 / self.dataset.total_weight + 1e-7 if self.spec.is_hard else nats

    # The same model on other rows

    def with_dataset(self, dataset: Dataset) -> Self:
        """Return the problem with `dataset` as its data, and any prior's total weight updated."""
        spec = self.spec
        if spec.is_variational:
            total_weight = spec.prior.sample_expansion * dataset.total_weight
            spec = replace(spec, prior=spec.prior._replace(total_weight=total_weight))
        elif dataset is self.dataset:
            return self  # A copy would compute `limits` and `step_params` again.
        return replace(self, dataset=dataset, spec=spec)

    def with_subsample(self, sample: Dataset, is_importance_sampled: bool = False) -> Self:
        """Return a copy whose data is `sample`, a subsample that represents `dataset`."""
        spec = self.spec
        if spec.is_variational:
            expansion = spec.prior.total_weight / sample.total_weight
            spec = replace(spec, prior=spec.prior._replace(sample_expansion=expansion))
        has_fewer_rows = sample.expanded_row_count < self.dataset.expanded_row_count
        duplicate_count = self.weight_per_effective_sample - 1
        sampled_duplicate_count = duplicate_count * sample.total_weight / self.dataset.total_weight
        return replace(
            self,
            dataset=sample,
            spec=spec,
            weight_per_effective_sample=1 + sampled_duplicate_count,
            is_subsample=is_importance_sampled or has_fewer_rows,
            is_importance_sampled=is_importance_sampled,
        )

    def load_into_memory(self) -> Self:
        return self.with_dataset(self.dataset.load_into_memory())

    def to_float64(self) -> Self:
        return self.with_dataset(self.dataset.with_dtype(FLOAT64))

    # Another model on the same rows

    def with_model(self, spec: ModelSpec, pool_scatter: bool = False) -> Self:
        """Return the problem for the unrelated model `spec`, with the default M-step settings."""
        return replace(
            self, spec=spec, exact_m_step=False, pool_scatter=pool_scatter, reinitialize_empty=True
        )

    def with_structure(self, structure: CovarianceStructure) -> Self:
        """Return a copy with the covariance `structure`, and with `pool_scatter` disabled.

        Unpooled scatter matrices can initialize any other structure.
        """
        return replace(self, spec=replace(self.spec, structure=structure), pool_scatter=False)

    def with_prior(self, prior: PriorParams) -> Self:
        """Return the variational problem under `prior`, in which components may be empty."""
        spec = replace(self.spec, inference=Inference.VARIATIONAL, prior=prior)
        return replace(self, spec=spec, reinitialize_empty=False)

    def without_constraints(self, keep_noise: bool = False) -> Self:
        """Return the problem without labels, fixed parameters and, unless `keep_noise`, noise."""
        if self.constraints is NO_CONSTRAINTS:
            return self
        constraints = ModelConstraints(self.constraints.noise_box) if keep_noise else NO_CONSTRAINTS
        spec = replace(self.spec, has_noise=keep_noise, constraints=constraints)
        return replace(self, dataset=self.dataset.without_labels, spec=spec, exact_m_step=False)

    # Other settings of the solver

    def with_exact_m_step(self) -> Self:
        return replace(self, exact_m_step=True)

    def with_sgd_seed(self, rng: np.random.Generator) -> Self:
        """Return the problem with a minibatch seed from `rng`, if it uses stochastic EM."""
        if not self.sgd:
            return self
        return replace(self, sgd=self.sgd._replace(seed=int(rng.integers(2**63))))

    def configure_short_run(self, k: int) -> Self:
        """Return the problem for a short run with `k` components.

        Acceleration is disabled below `MIN_ROWS_PER_PARAMETER_TO_ACCELERATE` rows per parameter.
        """
        min_weight = MIN_ROWS_PER_PARAMETER_TO_ACCELERATE * self.count_parameters(k)
        if self.accelerate and self.dataset.total_weight < min_weight:
            return replace(self, accelerate=False)
        return self
