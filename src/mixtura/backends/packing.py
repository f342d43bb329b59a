"""`PackedMixture`: the form of a mixture that backends evaluate."""

import math
from typing import Any, NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, optimize_for_size
from mixtura._jit.signatures import Float1D, Float2D, Float3D, Int1D, RowFloat2D, RowFloat3D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.factors import split_factors, sum_squares
from mixtura.model.layouts import (
    FACTOR,
    FULL,
    MatrixLayout,
    compute_precision_cholesky,
    get_layout_of_shape,
    get_matrix_layout,
    has_factor_layout,
)
from mixtura.model.linalg import get_diagonal_row, get_first_stored_column, sum_values
from mixtura.model.parameters import NO_BOX, NO_CLASSES, NO_DEGREES_OF_FREEDOM, Parameters
from mixtura.model.student import compute_log_constant


class PackedMixture(NamedTuple):
    """A mixture in the form that backends evaluate:

        ln(wⱼ p(x | j)) = log_normalizer − ½ |precision_cholesky (x − center) + bias|²

    `centers`, `precision_cholesky` and `biases` have the dtype of the rows. A center is the mean
    rounded to that dtype, and the bias corrects the rounding, so data far from the origin loses
    no precision. Any noise component is last, and has only a log-normalizer. For the t family,
    the last term is −½ (ν + d) ln(1 + |…|²/ν). In the factor layout, `precision_cholesky` is the
    whitening of `model.factors`, and the bias is D (center − mean).
    """

    centers: RowFloat2D  # (k, d)
    precision_cholesky: RowFloat3D  # (k, stored_rows, d) Lower triangular F with FᵀF = Σ⁻¹.
    biases: RowFloat2D  # (k, d) F (center − mean)
    # (k,) ln weight − ½ ln det 2πΣ, followed by ln weight − ln volume for any noise component.
    log_normalizers: Float1D
    # (2, d) The lower and upper bounds of the noise component. Two more rows may give an outer box,
    # whose volume sets the noise density of rows outside the first.
    noise_box: Float2D = NO_BOX
    # (k,) The class label of each component; by default, its index.
    component_classes: Int1D = NO_CLASSES
    # (k,) ν, or empty for Gaussians. It is the array of the parameters, not a copy.
    degrees_of_freedom: Float1D = NO_DEGREES_OF_FREEDOM

    @property
    def layout(self) -> MatrixLayout:
        """The layout of `precision_cholesky`."""
        return get_matrix_layout(self.precision_cholesky)

    @property
    def without_noise(self) -> "PackedMixture":
        """The Gaussian components alone, with unchanged weights."""
        log_normalizers = self.log_normalizers[: len(self.centers)]
        return self._replace(log_normalizers=log_normalizers, noise_box=NO_BOX)


def pack_parameters(
    parameters: Parameters, dtype: np.dtype[Any], noise_box: FloatArray = NO_BOX
) -> PackedMixture:
    """Return `parameters`, and any noise component on `noise_box`, packed for rows of `dtype`."""
    precision_cholesky = compute_precision_cholesky(parameters.covariances)
    return pack_factorized_parameters(
        parameters.weights,
        parameters.means,
        precision_cholesky,
        dtype,
        noise_box,
        degrees_of_freedom=parameters.degrees_of_freedom,
    )


def pack_factorized_parameters(
    weights: FloatArray,
    means: FloatArray,
    precision_cholesky: FloatArray,
    dtype: np.dtype[Any],
    noise_box: FloatArray = NO_BOX,
    component_classes: IntArray = NO_CLASSES,
    degrees_of_freedom: FloatArray = NO_DEGREES_OF_FREEDOM,
) -> PackedMixture:
    """Return `weights`, `means` and float64 `precision_cholesky`, packed for rows of `dtype`."""
    model = allocate_packed_mixture(
        precision_cholesky.shape, dtype, noise_box, component_classes, degrees_of_freedom
    )
    if has_factor_layout(precision_cholesky):
        _fill_packed_factors(weights, means, precision_cholesky, model)
    else:
        fill_packed_mixture(weights, means, precision_cholesky, model)
    return model


def _fill_packed_factors(
    weights: FloatArray, means: FloatArray, whitening: FloatArray, out: PackedMixture
) -> None:
    """Pack `weights`, `means` and the `whitening` of factor covariances into `out`."""
    k, _, d = whitening.shape
    diagonal_model = out._replace(precision_cholesky=np.empty((k, 1, d), out.centers.dtype))
    fill_packed_mixture(weights, means, whitening[:, :1].copy(), diagonal_model)
    out.precision_cholesky[:] = whitening
    out.log_normalizers[:k] -= np.log1p(sum_squares(split_factors(whitening)[1])).sum(1) / 2


def allocate_packed_mixture(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    noise_box: FloatArray = NO_BOX,
    component_classes: IntArray = NO_CLASSES,
    degrees_of_freedom: FloatArray = NO_DEGREES_OF_FREEDOM,
) -> PackedMixture:
    """Return an uninitialized mixture for covariances of `shape` and rows of `dtype`."""
    k, _, d = shape
    return PackedMixture(
        centers=np.empty((k, d), dtype),
        precision_cholesky=np.empty(shape, dtype),
        biases=np.empty((k, d), dtype),
        log_normalizers=np.empty(k + 1 if noise_box.size else k),
        noise_box=noise_box,
        component_classes=component_classes,
        degrees_of_freedom=degrees_of_freedom,
    )


@jit
@optimize_for_size
def fill_packed_mixture(
    weights: Float1D, means: Float2D, precision_cholesky: Float3D, out: PackedMixture
) -> None:
    """Pack `weights`, `means` and `precision_cholesky` into `out`.

    The weight of any noise component is 1 − Σ `weights`.
    """
    for j in range(out.log_normalizers.size):
        weight = weights[j] if j < weights.size else max(1 - sum_values(weights), 0.0)
        out.log_normalizers[j] = math.log(weight)
    fill_component_densities(means, precision_cholesky, out)


@jit
@optimize_for_size
def fill_component_densities(
    means: Float2D, precision_cholesky: Float3D, out: PackedMixture
) -> None:
    """Pack `means` and `precision_cholesky` into `out`.

    On entry, `out.log_normalizers` must hold the log weights. The log normalizing constant of each
    density is added to them.
    """
    k, stored_rows, d = precision_cholesky.shape
    box = out.noise_box
    for a in range(box.shape[1]):
        out.log_normalizers[k] -= math.log(box[1, a] - box[0, a])
    for j in range(k):
        out.log_normalizers[j] -= 0.5 * d * math.log(2 * math.pi)
        if out.degrees_of_freedom.size:
            out.log_normalizers[j] += compute_log_constant(out.degrees_of_freedom[j], d)
        for a in range(d):
            out.centers[j, a] = means[j, a]
            row = get_diagonal_row(precision_cholesky, a)
            bias = 0.0
            for b in range(get_first_stored_column(precision_cholesky, a), a + 1):
                out.precision_cholesky[j, row, b] = precision_cholesky[j, row, b]
                bias += precision_cholesky[j, row, b] * (out.centers[j, b] - means[j, b])
            for b in range(a + 1, stored_rows):
                out.precision_cholesky[j, row, b] = 0
            out.biases[j, a] = bias
            # The rounded factor is used, so that the density still integrates to one.
            out.log_normalizers[j] += math.log(np.float64(out.precision_cholesky[j, row, a]))


@jit
@optimize_for_size
def compute_outside_penalty(noise_box: Float2D) -> float:
    """Return ln(outer volume / inner volume) of `noise_box`, or 0 if it has no outer box."""
    penalty = 0.0
    if len(noise_box) > 2:
        for a in range(noise_box.shape[1]):
            inner_width = noise_box[1, a] - noise_box[0, a]
            outer_width = noise_box[3, a] - noise_box[2, a]
            penalty += math.log(outer_width) - math.log(inner_width)
    return penalty


def estimate_row_flops(shape: tuple[int, ...], missing_per_row: float = 0.0) -> int:
    """Return the approximate multiply-adds per row of an E-step, for covariances of `shape`."""
    k, stored_rows, d = shape
    flops = k * (stored_rows * d + 4 * d + 25) + 16 * d
    if missing_per_row:
        flops_per_missing_value = 30.0
        if get_layout_of_shape(shape) is FACTOR:
            flops_per_missing_value += 4 * stored_rows * stored_rows
        elif get_layout_of_shape(shape) is FULL:
            flops_per_missing_value += 4 * (d + missing_per_row * missing_per_row)
        flops += int(max(k, 4) * missing_per_row * flops_per_missing_value)
    return flops
