"""The parameters of a mixture, as named tuples of arrays that compiled code accepts."""

from typing import NamedTuple

import numpy as np

from mixtura._jit.signatures import Float1D, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.layouts import MatrixLayout, get_matrix_layout

MAX_NOISE_WEIGHT = 1 - 2**-53  # The largest float64 below 1.
NO_BOX = np.empty((0, 0))  # The box of a mixture without a noise component.
NO_CLASSES = np.empty(0, np.intp)  # The component classes if each component is its own class.
NO_DEGREES_OF_FREEDOM = np.empty(0)  # Those of Gaussian components.


class Parameters(NamedTuple):
    """The parameters of the components, as writable, C-contiguous float64 arrays."""

    weights: FloatArray  # (k,) They sum to 1 minus the weight of any noise component.
    means: FloatArray  # (k, d)
    covariances: FloatArray  # (k, stored_rows, d) For the t family, the scale matrices.
    degrees_of_freedom: FloatArray = NO_DEGREES_OF_FREEDOM  # (k,) for the t family, else empty.

    @property
    def layout(self) -> MatrixLayout:
        """The layout of `covariances`, which must not be the factor layout."""
        return get_matrix_layout(self.covariances)


class FactorizedParameters(NamedTuple):
    """`Parameters` with the Cholesky factors of the precisions, which cost O(d³) to compute."""

    weights: Float1D  # (k,)
    means: Float2D  # (k, d)
    covariances: Float3D  # (k, stored_rows, d)
    precision_cholesky: Float3D  # (k, stored_rows, d) Lower triangular F with FᵀF = Σ⁻¹.
    degrees_of_freedom: Float1D = NO_DEGREES_OF_FREEDOM

    @property
    def layout(self) -> MatrixLayout:
        """The layout of `covariances` and `precision_cholesky`."""
        return get_matrix_layout(self.covariances)

    @property
    def parameters(self) -> Parameters:
        """The fields of `Parameters`, without a copy."""
        return Parameters(self.weights, self.means, self.covariances, self.degrees_of_freedom)

    def select_components(self, indices: list[int] | IntArray) -> "FactorizedParameters":
        """Return a copy with the components at `indices`, whose weights are not renormalized."""
        return FactorizedParameters(*[values[indices] for values in self if values.size])


class NoiseComponent(NamedTuple):
    """A component that is uniform on an axis-aligned box."""

    weight: float
    box: FloatArray  # (2, d) The lower and upper bounds, or `NO_BOX` if there is no such component.
    has_tail: bool = False  # Whether it was fitted to data with rows outside `box`.

    @property
    def mean(self) -> FloatArray:
        """The center of `box`, with shape (d,)."""
        return (self.box / 2).sum(0)  # type: ignore[no-any-return]

    @property
    def variances(self) -> FloatArray:
        """The variance of each column, with shape (d,)."""
        return np.square(self.box[1] - self.box[0]) / 12  # type: ignore[no-any-return]

    @property
    def log_density(self) -> float:
        """ln(weight / volume), the weighted log-density inside `box`."""
        with np.errstate(divide="ignore"):
            return float(np.log(self.weight) - np.log(self.box[1] - self.box[0]).sum())
