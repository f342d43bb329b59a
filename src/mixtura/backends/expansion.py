"""Log-joint densities as polynomials in a row, so that an E-step is two matrix products.

With z = (1, x − origin), a log-joint density is linear in z zᵀ, and the M-step needs only Σ γ z zᵀ.
These sums are subject to cancellation, so they are used only if the distance from each center to
the origin is moderate relative to the component's standard deviations.
"""

from dataclasses import dataclass

import numpy as np

from mixtura._utils.devices import Array, get_namespace, to_device_of, to_numpy, upcast_for_matmul
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture, compute_outside_penalty
from mixtura.backends.reference import sum_outer_products
from mixtura.model.layouts import MatrixLayout, get_matrix_layout
from mixtura.model.statistics import Statistics

# The largest acceptable cancellation factor, by the item sizes of the rows and of the sums.
MAX_CANCELLATION = {(4, 4): 1e3, (4, 8): 1e7, (8, 8): 3e4}
MIN_LOG_NORMALIZER = -1e300  # Replaces −∞, which a matrix product can turn into NaN.


def _stack_terms(*columns: Array) -> Array:
    """Return the (q, n) transpose of a column of ones followed by the (n, ·) `columns`."""
    xp = get_namespace(columns[0])
    return xp.concat([xp.ones_like(columns[0][:, :1]), *columns], axis=1).T


@dataclass(frozen=True)
class QuadraticExpansion:
    """An expansion whose q terms are the entries of z zᵀ; in the diagonal layout, 1, x and x²."""

    layout: MatrixLayout
    component_count: int  # Without any noise component.
    origin: FloatArray  # (d,)
    coefficients: FloatArray  # (k, q), with one more row for any noise component.
    device_origin: Array  # `origin`, on the device and in the dtype of the sums.
    device_matrix: Array  # The matrix that multiplies the terms, with the same device and dtype.

    @property
    def entries_per_row(self) -> int:
        """The number of entries in the temporary arrays, per data row."""
        return sum(self.coefficients.shape)

    def compute_terms(self, rows: Array) -> Array:
        """Return the terms of the (n, d) `rows`, with shape (q, n)."""
        centered = rows - self.device_origin
        if self.layout.is_diagonal:
            return _stack_terms(centered, centered * centered)
        z = _stack_terms(centered).T
        return get_namespace(z).reshape(z[:, :, None] * z[:, None, :], (z.shape[0], -1)).T

    def compute_log_joint(self, terms: Array) -> Array:
        """Return the (n, k) log-joint densities, from the (q, n) `terms` of `compute_terms`."""
        return (self.device_matrix @ terms).T

    def sum_moments(self, responsibilities: Array, terms: Array) -> Array:
        """Return Σ γ z zᵀ for each component, from the (n, k) `responsibilities` and `terms`.

        The result has as many entries as `coefficients`.
        """
        return sum_outer_products(responsibilities.T, terms)

    def to_statistics(self, moment_sums: Array, log_likelihood: float, hard: bool) -> Statistics:
        """Return the statistics for `moment_sums`, the total of `sum_moments` over all rows."""
        k = self.component_count
        d = len(self.origin)
        moments = to_numpy(moment_sums).reshape(self.coefficients.shape)
        counts = moments[:k, 0]
        first_moments = moments[:k, 1 : d + 1]
        if self.layout.is_diagonal:
            second_moments = moments[:k, None, d + 1 :]
        else:
            second_moments = moments[:k].reshape(k, d + 1, d + 1)[:, 1:, 1:]
            second_moments = (second_moments + second_moments.mT) / 2
        shifts = first_moments / np.where(counts > 0, counts, 1)[:, None]
        outer_products = self.layout.compute_outer_products(shifts)
        scatter = second_moments - counts[:, None, None] * outer_products
        expected_log_joint = float((self.coefficients * moments).sum())
        return Statistics(
            counts=counts.copy(),
            means=self.origin + shifts,
            scatter=np.ascontiguousarray(scatter),
            log_likelihood=log_likelihood,
            entropy=0.0 if hard else max(log_likelihood - expected_log_joint, 0.0),
            noise_count=float(moments[k:, 0].sum()),
        )


@dataclass(frozen=True)
class FactorizedExpansion(QuadraticExpansion):
    """An expansion for few components and many columns. Its terms are z; it never forms z zᵀ."""

    device_log_normalizers: Array  # (k, 1)

    @property
    def entries_per_row(self) -> int:
        return int(self.device_matrix.shape[0])

    def compute_terms(self, rows: Array) -> Array:
        return _stack_terms(rows - self.device_origin)

    def compute_log_joint(self, terms: Array) -> Array:
        xp = get_namespace(terms)
        shape = len(self.coefficients), -1, terms.shape[1]
        whitened = xp.reshape(self.device_matrix @ terms, shape)
        return (self.device_log_normalizers - 0.5 * xp.linalg.vector_norm(whitened, axis=1) ** 2).T

    def sum_moments(self, responsibilities: Array, terms: Array) -> Array:
        weighted = responsibilities[:, :, None] * terms.T[:, None, :]
        flattened = get_namespace(terms).reshape(weighted, (terms.shape[1], -1))
        return sum_outer_products(flattened.T, terms)


def _estimate_cancellation(precision_cholesky: FloatArray, deltas: FloatArray) -> float:
    """Return the largest factor by which the terms of a typical squared distance exceed their sum.

    `deltas` is center − origin for each component, with shape (k, d).
    """
    layout = get_matrix_layout(precision_cholesky)
    with np.errstate(all="ignore"):
        covariance_cholesky = layout.transpose_matrices(layout.invert_matrices(precision_cholesky))
        magnitudes = np.abs(deltas) + np.sqrt(np.square(covariance_cholesky).sum(1))
        whitened_magnitudes = layout.multiply_vectors(np.abs(precision_cholesky), magnitudes)
        return float(np.square(whitened_magnitudes).mean(1).max())


def _compute_coefficients(distance_coefficients: FloatArray, model: PackedMixture) -> FloatArray:
    """Return the coefficients of the log-joint densities of `model`, one row per component.

    `distance_coefficients` are the (k, q) coefficients of the squared Mahalanobis distances.
    """
    k, term_count = distance_coefficients.shape
    coefficients = np.zeros((len(model.log_normalizers), term_count))
    coefficients[:k] = -0.5 * distance_coefficients
    coefficients[:, 0] += np.maximum(model.log_normalizers, MIN_LOG_NORMALIZER)
    return coefficients


def build_expansion(model: PackedMixture, rows: Array) -> QuadraticExpansion | None:
    """Return the expansion of `model` on the device of `rows`.

    Returns None for the t family, if it would lose too much precision, or if the noise component
    has an outer box.
    """
    if model.degrees_of_freedom.size:
        return None
    layout = model.layout
    k, d = model.centers.shape
    item_size = model.centers.itemsize
    centers = np.asarray(model.centers, np.float64)
    factors = np.asarray(model.precision_cholesky, np.float64)
    origin = centers.mean(0).astype(model.centers.dtype).astype(np.float64)
    if not (layout.get_diagonals(factors) > 0).all() or compute_outside_penalty(model.noise_box):
        return None
    cancellation = _estimate_cancellation(factors, centers - origin)
    if not cancellation < MAX_CANCELLATION[item_size, 8]:
        return None

    intercepts = layout.multiply_vectors(factors, origin - centers) + model.biases  # F (origin − μ)
    if layout.is_diagonal:
        slopes = layout.get_diagonals(factors)
        constants = np.square(intercepts).sum(1, keepdims=True)
        distance_coefficients = np.hstack([constants, 2 * intercepts * slopes, np.square(slopes)])
    else:
        whitening = np.zeros((len(model.log_normalizers), d, d + 1))  # Maps z to F (x − μ).
        whitening[:k, :, 0] = intercepts
        whitening[:k, :, 1:] = factors
        distance_coefficients = (whitening.mT @ whitening)[:k].reshape(k, -1)
    coefficients = _compute_coefficients(distance_coefficients, model)

    if layout.is_diagonal or 3 * d < 4 * k:
        # Always float64: rounded coefficients would add noise to the likelihood's increments.
        return QuadraticExpansion(
            layout=layout,
            component_count=k,
            origin=origin,
            coefficients=coefficients,
            device_origin=to_device_of(rows, origin),
            device_matrix=to_device_of(rows, coefficients),
        )
    if cancellation < MAX_CANCELLATION[item_size, item_size]:
        dtype = upcast_for_matmul(rows[:0, :]).dtype
    else:
        dtype = get_namespace(rows).float64
    return FactorizedExpansion(
        layout=layout,
        component_count=k,
        origin=origin,
        coefficients=coefficients,
        device_origin=to_device_of(rows, origin, dtype),
        device_matrix=to_device_of(rows, whitening.reshape(-1, d + 1), dtype),
        device_log_normalizers=to_device_of(rows, model.log_normalizers[:, None], dtype),
    )
