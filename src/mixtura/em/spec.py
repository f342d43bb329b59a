"""The specification of a model: its structure, its constraints and the inference method."""

from dataclasses import dataclass
from enum import Enum, auto

from mixtura.em.constraints import NO_CONSTRAINTS, ModelConstraints
from mixtura.em.variational import NO_PRIOR, PriorParams
from mixtura.model.factors import count_loading_parameters
from mixtura.model.structures import CovarianceStructure


class Inference(Enum):
    """The objective that EM maximizes."""

    SOFT = auto()  # the log-likelihood
    HARD = auto()  # the complete-data log-likelihood (classification EM)
    VARIATIONAL = auto()  # the evidence lower bound


class Family(Enum):
    """The distribution of a component. The values are the public names."""

    GAUSSIAN = "gaussian"
    STUDENT = "t"


@dataclass(frozen=True)
class ModelSpec:
    """The specification of a model, except the number of components, which a search may vary.

    Attributes:
        structure: The constraints on the covariances, which determine their layout.
        inference: The inference method, which determines the objective.
        prior: The prior of variational inference; otherwise `NO_PRIOR`.
        has_noise: Whether there is a uniform noise component.
        constraints: Labels, fixed parameters and the support of the noise.
        ridge: A constant added to every variance in every M-step.
        auto_regularize: Whether to regularize statistically degenerate covariances. If False, only
            numerically singular covariances are regularized.
        family: The distribution of the components.
        shrinkage: The weight of the diagonal target in every covariance, from 0 to 1. None
            estimates it, if `auto_regularize`.
        has_factors: Whether each covariance has a low-rank part in addition to `structure`, which
            is then diagonal. Only `search.low_rank` solves such a problem.
        factor_count: The rank q of that part; None chooses it.
        shares_factors: Whether all components have the same loadings and specific variances.
    """

    structure: CovarianceStructure
    inference: Inference = Inference.SOFT
    prior: PriorParams = NO_PRIOR
    has_noise: bool = False
    constraints: ModelConstraints = NO_CONSTRAINTS
    ridge: float = 0.0
    auto_regularize: bool = True
    family: Family = Family.GAUSSIAN
    shrinkage: float | None = None
    has_factors: bool = False
    factor_count: int | None = None
    shares_factors: bool = False

    @property
    def is_student(self) -> bool:
        return self.family is Family.STUDENT

    @property
    def is_hard(self) -> bool:
        """Whether the E-step assigns each row to one component."""
        return self.inference is Inference.HARD

    @property
    def is_variational(self) -> bool:
        return self.inference is Inference.VARIATIONAL

    @property
    def has_fixed_shared_factors(self) -> bool:
        """Whether a fixed covariance determines the factors that all covariances share."""
        fixed = self.constraints.fixed
        if fixed is None or self.structure.is_separable:
            return False
        return bool(fixed.has_covariance.any())

    def count_parameters(self, k: int, d: int) -> int:
        """Return the number of free parameters for `k` components over `d` columns."""
        fixed = self.constraints.fixed
        tail_parameter_count = k if self.is_student else 0
        if fixed:
            return (
                fixed.count_free_parameters(self.structure, k, self.has_noise)
                + tail_parameter_count
            )
        noise_parameter_count = 1 if self.has_noise else 0
        count = self.structure.count_parameters(k, d) + noise_parameter_count + tail_parameter_count
        loading_count = count_loading_parameters(self.factor_count or 0, d)
        return count + (loading_count - (k - 1) * d if self.shares_factors else k * loading_count)
