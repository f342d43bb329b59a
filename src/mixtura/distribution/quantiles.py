"""The CDF and the quantile function of a univariate mixture, over arrays.

The numerical methods are in `mixtura.model.univariate` for Gaussians, and in `t_quantiles`.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.data.dataset import apply_to_blocks
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.t_quantiles import UnivariateTMixture
from mixtura.model.univariate import MAX_Z_SCORE, UnivariateComponents, apply_cdf, apply_inverse_cdf

# The CDF is tabulated at these z-scores of each component, to bracket the quantiles.
KNOT_Z_SCORES = np.r_[-MAX_Z_SCORE, -20, -10, np.arange(-6, 6.1, 0.25), 10, 20, MAX_Z_SCORE]
MAX_KNOTS = 1024
FLOPS_PER_COMPONENT = 400  # The cost of one Gaussian tail probability, in multiply-adds.


class UnivariateMixture:
    """The CDF and quantiles of the univariate `mixture`, for the upper tail if `upper` is true.

    The upper tail is computed as the lower tail of −X, which avoids the cancellation in 1 − F(x).
    """

    def __init__(self, mixture: MixtureParameters, upper: bool) -> None:
        self._sign = -1 if upper else 1
        means = mixture.gaussians.means[:, 0]
        scales = np.sqrt(mixture.variances[:, 0])
        box = np.sort(self._sign * mixture.noise.box, axis=None)
        if mixture.has_noise:
            means = np.r_[means, mixture.noise.mean]
            scales = np.r_[scales, np.diff(box) / 2]
        self._components = UnivariateComponents(
            weights=mixture.weights_with_noise, means=self._sign * means, scales=scales, box=box
        )
        self._transform = mixture.get_transform(0)
        self._apply_cdf = self._apply_gaussian_cdf
        self._apply_inverse_cdf = self._apply_gaussian_inverse_cdf
        if mixture.degrees_of_freedom is not None:
            t_mixture = UnivariateTMixture(self._components, mixture.degrees_of_freedom)
            self._apply_cdf = t_mixture.apply_cdf
            self._apply_inverse_cdf = t_mixture.apply_inverse_cdf

    def _apply_gaussian_cdf(self, values: FloatArray) -> None:
        apply_cdf(values, self._components)

    def _apply_gaussian_inverse_cdf(self, values: FloatArray) -> None:
        apply_inverse_cdf(values, self._components, *self._cdf_table)

    @cached_property
    def _cdf_table(self) -> tuple[FloatArray, FloatArray]:
        """Ascending knots that cover every component, and the CDF at each knot."""
        components = self._components
        component_knots = components.means[:, None] + components.scales[:, None] * KNOT_Z_SCORES
        knots = np.sort(component_knots, axis=None)
        indices = np.linspace(0, len(knots) - 1, min(len(knots), MAX_KNOTS)).astype(np.intp)
        knots = knots[indices]
        knot_cdf = knots.copy()
        apply_cdf(knot_cdf, components)
        return knots, np.maximum.accumulate(knot_cdf)

    def _apply_in_parallel(
        self, transform: Callable[[FloatArray], None], values: FloatArray, threads: int | None
    ) -> None:
        """Apply the in-place `transform` to slices of the vector `values`, in parallel."""

        def transform_block(_: DataBlock, row_slice: slice) -> None:
            transform(values[row_slice])

        row_flops = FLOPS_PER_COMPONENT * len(self._components.weights)
        apply_to_blocks(transform_block, values[:, None], values.dtype, row_flops, threads)

    def compute_cdf(self, x: FloatArray, threads: int | None) -> FloatArray:
        """Return P(X ≤ `x`), or P(X > `x`) for the upper tail, with the shape of `x`."""
        values = x.ravel()
        if self._transform is not None:
            values = self._transform.transform_values(values.clip(*self._transform.domain))
        values = np.multiply(values, self._sign, dtype=np.float64)
        self._apply_in_parallel(self._apply_cdf, values, threads)
        return values.reshape(x.shape)

    def compute_quantiles(self, p: FloatArray, threads: int | None) -> FloatArray:
        """Return the inverse of `compute_cdf` at the probabilities `p`, with the shape of `p`."""
        values: FloatArray = np.array(p.ravel(), np.float64)
        is_invalid = (values < 0) | (values > 1)
        if is_invalid.any():
            raise ValueError(
                f"p must be from 0 to 1, not {values[is_invalid.argmax()]:g}. "
                "Divide a percentage by 100."
            )
        self._apply_in_parallel(self._apply_inverse_cdf, values, threads)
        values *= self._sign
        if self._transform is not None:
            values = self._transform.invert_values(values)
        return values.reshape(p.shape)
