"""Per-row outputs of a mixture (log-densities, responsibilities, assignments) for any input type.

A noise component can have a tail outside its box, which keeps every log-density finite. In each
column the tail decays as (1 + distance from the box / box width)⁻². At the boundary its density is
e⁻⁷⁰⁰ times the density inside the box, so its probability is negligible in float64. Only the
log-density output includes the tail.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import (
    Array,
    cast_array,
    get_namespace,
    is_outside_box,
    supports_float64,
    to_numpy,
)
from mixtura._utils.dtypes import FLOAT32, FLOAT64, FloatArray
from mixtura._utils.formatting import format_count
from mixtura.backends.dispatch import select_backend, write_row_outputs
from mixtura.backends.packing import PackedMixture, estimate_row_flops, pack_factorized_parameters
from mixtura.backends.protocol import Output
from mixtura.data.adapters import get_block_thread_count, has_input_adapter
from mixtura.data.dataset import apply_to_blocks
from mixtura.data.partitions import is_device_array, to_device_matrix
from mixtura.distribution.inputs import (
    check_error_order,
    map_query_with_errors,
    split_error_columns,
)
from mixtura.distribution.observations import check_measurement_errors, read_observations
from mixtura.distribution.parameters import NOISE_LABEL, MixtureParameters
from mixtura.io.tables import Table, check_no_infinities, convert_to_table
from mixtura.model.parameters import NoiseComponent

LOG_TAIL_RATIO = -700.0  # ln(noise density just outside the box / noise density inside it)
NEGLIGIBLE_NATS = 40.0  # A term this far below a log-density leaves its float64 value unchanged.

# Parameters outside these limits are evaluated in float64, even for float32 rows.
MIN_FLOAT32_VARIANCE = 1e-40
MAX_FLOAT32_VARIANCE = 1e40
MAX_FLOAT32_MEAN = 1e30

CLIPPED_Z_SCORE = 1e100  # Rows whose squared distance overflows are moved to this distance.
PRECHECK_DIVISOR = 200  # The first 1/200 of a block is checked for non-finite values in advance.


def get_output_dtype(values: NDArray[Any]) -> np.dtype[Any]:
    """Return float32 if `values` is float32 in either byte order, and otherwise float64."""
    return FLOAT32 if values.dtype.kind == "f" and values.itemsize == 4 else FLOAT64


def _compute_tail_threshold(noise: NoiseComponent) -> float:
    """Return the log-density above which the tail of `noise` is negligible, in any marginal."""
    if not (noise.has_tail and noise.weight):
        return -np.inf
    log_widths = np.log(noise.box[1] - noise.box[0])
    return LOG_TAIL_RATIO + NEGLIGIBLE_NATS - float(np.minimum(log_widths, 0).sum())


def _add_noise_tail(noise: NoiseComponent, rows: FloatArray, log_densities: FloatArray) -> None:
    """Add the tail density of `noise` at the (n, d) `rows` to their `log_densities`, in place."""
    threshold = _compute_tail_threshold(noise)
    if threshold == -np.inf:
        return
    indices = np.flatnonzero(~(log_densities > threshold))
    lower, upper = noise.box
    widths = upper - lower
    values = rows[indices].astype(np.float64)
    half_distances = np.abs(values / 2 - values.clip(lower, upper) / 2)  # These cannot overflow.
    log_terms = np.log(widths) - 2 * (np.log(half_distances + widths / 2) + np.log(2))
    log_tails = np.log(noise.weight) + LOG_TAIL_RATIO + np.nansum(log_terms, axis=1)
    log_densities[indices] = np.logaddexp(np.fmax(log_densities[indices], -np.inf), log_tails)


def _add_outer_box(noise: NoiseComponent, means: FloatArray) -> FloatArray:
    """Return the (2, d) `noise.box`, or a (4, d) array that adds an outer box around `means`.

    The outer box is added only if `noise` has a tail and a mean is outside `noise.box`. The noise
    density is reduced inside the outer box, so that the rows of a small, distant cluster are not
    assigned to the noise.
    """
    if not (noise.has_tail and noise.box.size and is_outside_box(means, noise.box).any()):
        return noise.box
    points = np.r_[noise.box, means]
    return np.vstack([noise.box, points.min(0), points.max(0)])


class Evaluator:
    """An evaluator of per-row outputs of `mixture`, with packed parameters cached by dtype."""

    def __init__(self, mixture: MixtureParameters) -> None:
        self.mixture = mixture
        self._packed_models: dict[np.dtype[Any], PackedMixture] = {}

    def evaluate_data(
        self,
        data: Any,
        output: Output,
        threads: int | None,
        force_float64: bool = False,
        postprocess: Callable[[Array], Array] | None = None,
        errors: Any = None,
    ) -> Any:
        """Return `output` for each row of `data`, in the array library of `data`.

        Args:
            data: Any input that `mixtura.fit` accepts.
            output: The quantity to compute.
            threads: The number of threads, or None for all cores.
            force_float64: Whether to return float64 results even for float32 rows.
            postprocess: A function that is applied to each block of results, on its device.
            errors: The `measurement_errors` of `data`, or None.
        """
        result: Array = None
        if not has_input_adapter(data):
            result = self.evaluate_on_host(data, output, threads, force_float64, errors)
        elif errors is None and not self.mixture.maps_values:
            result = self._try_evaluate_on_device(data, output, force_float64)
        if result is not None:
            return postprocess(result) if postprocess else result
        evaluate_block = partial(
            self.evaluate_data,
            output=output,
            threads=get_block_thread_count(data, threads),
            force_float64=force_float64,
            postprocess=postprocess,
        )
        return map_query_with_errors(evaluate_block, data, self.mixture.names, errors)

    def _try_evaluate_on_device(
        self, data: Any, output: Output, force_float64: bool
    ) -> Array | None:
        """Return `output` computed on the device of `data`, or None to fall back to the host.

        The fallback handles other or invalid input, factor models, overflow and the noise tail.
        """
        if self.mixture.has_factors or not (is_device_array(data) and supports_float64(data)):
            return None
        xp = get_namespace(data)
        rows = to_device_matrix(data)
        if rows.shape[1] != self.mixture.column_count or not rows.shape[0]:
            return None
        dtype = FLOAT64 if force_float64 else get_output_dtype(to_numpy(rows[:0, :]))
        packed_model = self.get_packed(dtype)
        rows = cast_array(rows, packed_model.centers.dtype)
        with np.errstate(all="ignore"):
            may_have_missing = not math.isfinite(xp.sum(rows))
            if may_have_missing and xp.any(xp.isinf(rows)):
                return None
            block = DataBlock(rows, missing_per_row=float(may_have_missing))
            result = select_backend(block, packed_model).evaluate_rows(block, packed_model, output)

            if output == Output.ASSIGNMENTS:
                if xp.min(result) < 0:  # The backend marks a row that overflowed with −1.
                    return None
                return xp.where(result == len(packed_model.centers), NOISE_LABEL, result)
            tail_threshold = _compute_tail_threshold(self.mixture.noise)
            if output == Output.LOG_DENSITY and xp.min(result) < tail_threshold:
                return None
            checked_values = xp.max(result, axis=1) if output == Output.LOG_JOINT else result
            return cast_array(result, dtype) if math.isfinite(xp.sum(checked_values)) else None

    def evaluate_on_host(
        self,
        data: Any,
        output: Output,
        threads: int | None,
        force_float64: bool = False,
        errors: Any = None,
    ) -> NDArray[Any]:
        """Return `output` for each row of the in-memory table `data`, as a NumPy array."""
        if errors is not None and isinstance(errors, Mapping):
            data, errors = (
                split_error_columns(data, self.mixture.names, errors) if errors else (data, None)
            )
        elif errors is not None:
            check_error_order(data, self.mixture.names, errors)
        table = self.validate_table(data)
        if errors is not None:
            errors = check_measurement_errors(self.mixture, to_numpy(errors), table)
        needs_conversion = errors is not None or self.mixture.needs_conversion(table)
        n = len(table.values)
        dtype = FLOAT64 if force_float64 else get_output_dtype(table.values)
        packed_model = self.get_packed(FLOAT64 if needs_conversion else dtype)
        has_noise = self.mixture.has_noise
        result: NDArray[Any]
        if output == Output.ASSIGNMENTS:
            result = np.empty(n, np.intp)
        elif output == Output.LOG_DENSITY:
            result = np.empty(n, dtype)
        else:
            result = np.empty((n, len(packed_model.log_normalizers)), dtype)

        def evaluate_block(block: DataBlock, row_slice: slice) -> None:
            # `write_row_outputs` returns False on a non-finite value, unless a noise component
            # keeps the output finite. So all rows need a precheck only with noise. Otherwise, a
            # precheck of a few rows usually avoids a failed pass over a block with missing values.
            rows = block.rows
            out = result[row_slice]
            checked_rows = rows if has_noise else rows[: len(rows) // PRECHECK_DIVISOR]
            may_be_finite = not checked_rows.size or np.isfinite(checked_rows).all()
            if not (may_be_finite and write_row_outputs(block, packed_model, output, out)):
                row_indices = range(row_slice.start, row_slice.stop)
                check_no_infinities(Table(rows, table.names), row_indices)
                self.evaluate_block_in_float64(DataBlock(rows), output, out)
            if output == Output.LOG_DENSITY:
                _add_noise_tail(self.mixture.noise, rows, out)

        def convert_and_evaluate_block(_: DataBlock, row_slice: slice) -> None:
            observations = read_observations(self.mixture, table, row_slice, errors)
            if output != Output.LOG_DENSITY:
                block = observations.get_valid_block()
                self.evaluate_block_in_float64(block, output, result[row_slice])
                return
            log_densities = np.empty(len(observations.block.rows))
            self.evaluate_block_in_float64(observations.block, output, log_densities)
            _add_noise_tail(self.mixture.noise, observations.block.rows, log_densities)
            with np.errstate(over="ignore"):
                result[row_slice] = log_densities + observations.compute_log_jacobians()

        row_flops = estimate_row_flops(packed_model.precision_cholesky.shape)
        function = convert_and_evaluate_block if needs_conversion else evaluate_block
        apply_to_blocks(function, table.values, packed_model.centers.dtype, row_flops, threads)
        if has_noise and output == Output.ASSIGNMENTS:
            result[result == len(self.mixture.gaussians.weights)] = NOISE_LABEL
        return result

    def compute_bounded_responsibilities(self, block: DataBlock) -> FloatArray:
        """Return the responsibilities of `block`, with zero for the noise outside its box."""
        responsibilities = np.empty((len(block.rows), len(self.mixture.weights_with_noise)))
        self.evaluate_block_in_float64(block, Output.BOUNDED_RESPONSIBILITIES, responsibilities)
        return responsibilities

    def evaluate_block_in_float64(
        self, block: DataBlock, output: Output, out: NDArray[Any]
    ) -> None:
        """Write `output` to `out` for `block`, which may have missing or extremely large values.

        `block` is in transformed units. A log-density that overflows float64 is −∞. For other
        outputs, the row's offset from the first mean is rescaled to a z-score of `CLIPPED_Z_SCORE`.
        """
        rows = np.array(block.rows, FLOAT64)
        block = block._replace(rows=rows, missing_per_row=float(np.isnan(rows).any()))
        packed_model = self.get_packed_for_block(block)
        is_finite = write_row_outputs(block, packed_model, output, out)
        if is_finite or output == Output.LOG_DENSITY:
            return
        log_densities = select_backend(block, packed_model).evaluate_rows(
            block, packed_model, Output.LOG_DENSITY
        )
        has_overflow = np.isinf(log_densities)
        origin = self.mixture.gaussians.means[0]
        min_stds = np.sqrt(self.mixture.variances.min(0))
        directions = rows[has_overflow] - origin
        directions /= np.nanmax(np.abs(directions), 1, keepdims=True)
        z_scores = np.nanmax(np.abs(directions / min_stds), 1, keepdims=True)
        block.rows[has_overflow] = origin + directions * (CLIPPED_Z_SCORE / z_scores)
        write_row_outputs(block, packed_model, output, out)

    def validate_table(self, data: Any, subject: str = "The mixture") -> Table:
        """Return the mixture's d columns of `data` as a `Table`, or raise ValueError.

        `subject` is the name of the mixture in the error message.
        """
        d = self.mixture.column_count
        names = self.mixture.names
        table = convert_to_table(data, names)
        actual_count = table.values.shape[1]
        if actual_count == d:
            return table
        message = (
            f"{subject} has {format_count(d, 'column')}, but the data has {actual_count}. "
            "Pass exactly those columns."
        )
        if table.values.shape == (d, 1):
            order = f", in the order {list(names)}" if names else ""
            message += f" For a single row, pass [row]{order}."
        raise ValueError(message)

    def get_packed(self, dtype: np.dtype[Any]) -> PackedMixture:
        """Return the parameters packed in `dtype`, or in float64 if they exceed float32 limits."""
        if dtype not in self._packed_models:
            variances = self.mixture.variances
            is_float32_safe = (
                variances.min() > MIN_FLOAT32_VARIANCE
                and variances.max() < MAX_FLOAT32_VARIANCE
                and np.abs(self.mixture.gaussians.means).max() < MAX_FLOAT32_MEAN
            )
            packed_dtype = dtype if is_float32_safe else FLOAT64
            model = self._pack_parameters(packed_dtype)
            if packed_dtype == FLOAT64:  # The arrays are equal, so only one is kept.
                model = model._replace(precision_cholesky=self.mixture.precision_cholesky)
            self._packed_models[dtype] = model
        return self._packed_models[dtype]

    def get_packed_for_block(self, block: DataBlock) -> PackedMixture:
        """Return the parameters packed in float64, in a layout that can evaluate `block`."""
        needs_expansion = self.mixture.has_factors and block.has_inexact_values
        return (self._expanded_evaluator if needs_expansion else self).get_packed(FLOAT64)

    @cached_property
    def _expanded_evaluator(self) -> "Evaluator":
        return Evaluator(self.mixture.without_factors)

    def _pack_parameters(self, dtype: np.dtype[Any]) -> PackedMixture:
        gaussians = self.mixture.gaussians
        noise = self.mixture.noise
        packed_model = pack_factorized_parameters(
            gaussians.weights,
            gaussians.means,
            self.mixture.precision_cholesky,
            dtype,
            _add_outer_box(noise, gaussians.means),
            degrees_of_freedom=gaussians.degrees_of_freedom,
        )
        if self.mixture.has_noise:
            # Packing computes the noise weight as 1 − Σw, which is subject to cancellation.
            packed_model.log_normalizers[-1] = noise.log_density
        return packed_model
