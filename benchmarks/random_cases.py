"""Cases that are drawn from a seed, so that no library can be tuned to them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.datasets import PATCH_SIDES
from benchmarks.problems import COMMON_STRUCTURES, Case, Shape, is_diagonal

MAX_ARRAY_SIZE = 4e7  # Elements in the data, and in the (n, k) arrays that the peers allocate.
DENSITY_OVERHEAD_FLOPS = 40  # Per row and component, dominated by the exponential.


@dataclass(frozen=True)
class CaseSpace:
    """A distribution over cases. n, d and k are log-uniform within their ranges."""

    case_count: int
    n: tuple[int, int] = (50, 10_000_000)
    d: tuple[int, int] = (1, 512)
    k: tuple[int, int] = (1, 1024)
    max_flops: float = 2e9  # The limit on multiply-adds per pass, so the slowest peer finishes.
    # The values of these three fields are balanced across the cases.
    structures: Sequence[str] = COMMON_STRUCTURES
    options: Sequence[str] = ("",)
    clusters: Sequence[str] = ("overlapping", "separated")
    # The values of these two fields are drawn independently.
    dtypes: Sequence[str] = ("float64", "float32")
    layouts: Sequence[str] = ("C", "Fortran", "frame")
    is_fitted: bool = True  # If True, each component has enough rows to estimate a covariance.
    includes_bounds: bool = False  # If True, the first six cases each take one bound of n, d or k.

    def draw_cases(self, rng: np.random.Generator) -> Iterator[Case]:
        """Yield `case_count` random cases."""
        structures, options, clusters = (
            rng.permutation(np.resize(values, self.case_count)).tolist()
            for values in (self.structures, self.options, self.clusters)
        )
        for index in range(self.case_count):
            yield Case(
                self._draw_shape(index, structures[index], clusters[index], rng),
                clusters[index],
                dtype=str(rng.choice(self.dtypes)),
                layout=str(rng.choice(self.layouts)),
                seed=int(rng.integers(1000)),
                option=options[index],
            )

    def reduce_size(self) -> "CaseSpace":
        """Return a space with fewer and smaller cases, for a quick run."""
        min_rows, max_rows = self.n
        return replace(
            self,
            case_count=math.ceil(self.case_count / 4),
            n=(min(min_rows, 2000), min(max_rows, 20_000)),
            max_flops=min(self.max_flops, 2e7),
            includes_bounds=False,
        )

    def _draw_shape(
        self, index: int, covariance: str, clusters: str, rng: np.random.Generator
    ) -> Shape:
        d_range = (3 * PATCH_SIDES[clusters] ** 2,) * 2 if clusters in PATCH_SIDES else self.d
        bounds = np.array([self.n, d_range, self.k])
        if self.includes_bounds and index < bounds.size:
            dimension, side = divmod(index, 2)
            bounds[dimension] = bounds[dimension, side]
        log_lower, log_upper = np.log(bounds).T
        while True:
            n, d, k = np.rint(np.exp(rng.uniform(log_lower, log_upper))).astype(int).tolist()
            stored_row_count = 1 if is_diagonal(covariance) else d
            has_enough_rows = not self.is_fitted or n >= k * (15 + 5 * stored_row_count)
            flops = n * k * (d * stored_row_count + DENSITY_OVERHEAD_FLOPS)
            if has_enough_rows and n * max(d, k) <= MAX_ARRAY_SIZE and flops <= self.max_flops:
                return Shape(n, d, k, covariance)
