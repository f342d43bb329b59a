"""The 14 covariance structures Σⱼ = λⱼ Dⱼ Aⱼ Dⱼᵀ, with volume λ, shape A and orientation D."""

# ruff: noqa: B019, because the cached methods keep at most 14 instances alive.

from functools import cache
from typing import NamedTuple

from mixtura.model.layouts import DIAGONAL, FULL, MatrixLayout

# The constraint on one factor across components, from the strictest to the weakest.
IDENTITY = 0
EQUAL = 1
VARYING = 2


class CovarianceStructure(NamedTuple):
    """The constraint on each factor of the covariances: `IDENTITY`, `EQUAL` or `VARYING`."""

    volume: int
    shape: int
    orientation: int

    @property
    def is_spherical(self) -> bool:
        """Whether each covariance is a multiple of the identity."""
        return self.shape == IDENTITY

    @property
    def is_diagonal(self) -> bool:
        """Whether each covariance is diagonal for any number of columns."""
        return self.orientation == IDENTITY

    @property
    def is_tied(self) -> bool:
        """Whether all components have the same covariance."""
        return VARYING not in self

    @property
    def is_separable(self) -> bool:
        """Whether each covariance is estimated from its own component's statistics alone."""
        return EQUAL not in self

    @property
    def has_iterative_m_step(self) -> bool:
        """Whether the M-step has no closed form."""
        if self.shape == EQUAL:
            return self.volume == VARYING
        return self.shape == VARYING and self.orientation == EQUAL

    @property
    def requires_rotation(self) -> bool:
        """Whether the M-step must estimate the orientation separately from the shape."""
        return self.orientation not in (IDENTITY, self.shape)

    def get_layout(self, d: int) -> MatrixLayout:
        """Return the layout of the covariances over `d` columns. With one column it is diagonal."""
        return DIAGONAL if self.is_diagonal or d == 1 else FULL

    @cache
    def get_covariance_shape(self, k: int, d: int) -> tuple[int, int, int]:
        """Return the array shape of the covariances of `k` components over `d` columns."""
        return self.get_layout(d).get_shape(k, d)

    @cache
    def count_stored_rows(self, d: int) -> int:
        """Return the number of stored rows per covariance over `d` columns: 1 or `d`."""
        return self.get_layout(d).count_stored_rows(d)

    @cache
    def get_min_pooled_rank(self, d: int) -> int:
        """Return the minimum rank of the pooled scatter over `d` columns for a finite estimate."""
        return 0 if self.is_spherical and d > 1 else self.count_stored_rows(d)

    @cache
    def get_min_component_rank(self, d: int) -> int:
        """Return the minimum rank of a component's scatter over `d` columns for a finite estimate.

        It applies to structures with a varying factor. If the shape varies, even shared axes can
        rotate into the null space of one component's scatter.
        """
        if VARYING in (self.shape, self.orientation):
            return self.get_min_pooled_rank(d)
        return 1 if d == 1 else 0

    @cache
    def get_component_blocks(self, d: int) -> tuple[int, int]:
        """Return (count, size) of the independent blocks of columns that one component estimates.

        A varying orientation is one block of `d` columns. Otherwise each varying parameter is a
        block of one column.
        """
        if self.orientation == VARYING:
            return 1, d
        per_component_count, _ = self.count_covariance_parameters(d)
        return per_component_count, 1

    def count_covariance_parameters(self, d: int) -> tuple[int, int]:
        """Return the numbers of (per-component, shared) covariance parameters over `d` columns."""
        counts = {IDENTITY: 0, EQUAL: 0, VARYING: 0}
        counts[self.volume] += 1
        counts[self.shape] += d - 1
        counts[self.orientation] += self.get_layout(d).count_parameters(d) - d
        return counts[VARYING], counts[EQUAL]

    @cache
    def count_parameters(self, k: int, d: int) -> int:
        """Return the number of free parameters of a mixture of `k` components over `d` columns."""
        per_component_count, shared_count = self.count_covariance_parameters(d)
        return k - 1 + k * d + k * per_component_count + shared_count

    def is_nested_in(self, other: "CovarianceStructure") -> bool:
        """Return whether every mixture with this structure also has the structure `other`."""
        return all(inner <= outer for inner, outer in zip(self, other, strict=True))

    def to_simplest_equivalent(self, k: int, d: int) -> "CovarianceStructure":
        """Return the most constrained equivalent structure for `k` components and `d` columns."""
        constraints = (self.volume, IDENTITY, IDENTITY) if d == 1 else self
        if k == 1:
            return CovarianceStructure(*(min(constraint, EQUAL) for constraint in constraints))
        return CovarianceStructure(*constraints)


# Each structure follows those that are nested in it.
STRUCTURES = {
    "EII": CovarianceStructure(volume=EQUAL, shape=IDENTITY, orientation=IDENTITY),
    "VII": CovarianceStructure(volume=VARYING, shape=IDENTITY, orientation=IDENTITY),
    "EEI": CovarianceStructure(volume=EQUAL, shape=EQUAL, orientation=IDENTITY),
    "VEI": CovarianceStructure(volume=VARYING, shape=EQUAL, orientation=IDENTITY),
    "EVI": CovarianceStructure(volume=EQUAL, shape=VARYING, orientation=IDENTITY),
    "VVI": CovarianceStructure(volume=VARYING, shape=VARYING, orientation=IDENTITY),
    "EEE": CovarianceStructure(volume=EQUAL, shape=EQUAL, orientation=EQUAL),
    "VEE": CovarianceStructure(volume=VARYING, shape=EQUAL, orientation=EQUAL),
    "EVE": CovarianceStructure(volume=EQUAL, shape=VARYING, orientation=EQUAL),
    "VVE": CovarianceStructure(volume=VARYING, shape=VARYING, orientation=EQUAL),
    "EEV": CovarianceStructure(volume=EQUAL, shape=EQUAL, orientation=VARYING),
    "VEV": CovarianceStructure(volume=VARYING, shape=EQUAL, orientation=VARYING),
    "EVV": CovarianceStructure(volume=EQUAL, shape=VARYING, orientation=VARYING),
    "VVV": CovarianceStructure(volume=VARYING, shape=VARYING, orientation=VARYING),
}
STRUCTURE_ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
# The name of low-rank plus diagonal covariances, whose diagonal part has the structure VVI.
FACTOR_COVARIANCE = "factor"
STRUCTURES_BY_NAME = {
    **{alias: STRUCTURES[name] for alias, name in STRUCTURE_ALIASES.items()},
    **STRUCTURES,
}
COVARIANCE_NAMES = (*STRUCTURE_ALIASES, FACTOR_COVARIANCE, *STRUCTURES)
