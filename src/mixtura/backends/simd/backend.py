"""The SIMD backend's two passes over a block: sufficient statistics, and per-row outputs.

Both process one tile at a time, so their memory use does not grow with the number of rows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_zeros
from mixtura._jit.signatures import Arena, Int1D, RowFloat2D
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.protocol import Output, allocate_output
from mixtura.backends.simd.conditionals import add_conditional_scatter, allocate_conditionals
from mixtura.backends.simd.missing import (
    add_expected_moments,
    allocate_patterns,
    find_missing_patterns,
    score_observed_values,
    write_expected_values,
)
from mixtura.backends.simd.moments import (
    add_counts,
    add_moments,
    allocate_queues,
    drain_queues,
    enqueue_rows,
    finalize_moments,
    is_tile_sparse,
)
from mixtura.backends.simd.pruning import choose_initial_depth, score_pruned_tile
from mixtura.backends.simd.scoring import (
    UNDERFLOW_CUTOFF_FLOAT32,
    UNDERFLOW_CUTOFF_FLOAT64,
    are_best_scores_finite,
    compute_hard_assignments,
    compute_log_shift,
    compute_shift_correction,
    compute_soft_assignments,
    find_allowed_components,
    find_best_components,
    mask_scores_by_label,
    score_gaussians,
    score_noise,
    sum_log_densities,
)
from mixtura.backends.simd.student import (
    convert_to_student_scores,
    finalize_scales,
    reset_observed_counts,
    weight_by_scales,
)
from mixtura.backends.simd.tied import (
    add_pooled_moments,
    can_pool_scatter,
    finalize_pooled_moments,
    score_tied_components,
    whiten_mixture,
)
from mixtura.backends.simd.tiles import (
    NO_LABELS,
    StridedBlock,
    Tile,
    allocate_tile,
    load_tile,
    select_by_precision,
    to_strided_block,
)
from mixtura.model.statistics import Statistics, create_empty_statistics

# A score more than the cutoff below a row's maximum has a responsibility of zero. Beyond these
# cutoffs, the sum of 1,000 responsibilities is below the rounding error of the total.
NEGLIGIBLE_CUTOFF_FLOAT32 = 24.0
NEGLIGIBLE_CUTOFF_FLOAT64 = 45.0
ARGMAX_CUTOFF = 1.0  # For outputs that depend only on the most probable component.


@jit_internal
def _get_negligible_cutoff(values: FloatArray) -> float:
    return select_by_precision(values, NEGLIGIBLE_CUTOFF_FLOAT32, NEGLIGIBLE_CUTOFF_FLOAT64)


@jit_internal
def _get_output_cutoff(output: int, values: FloatArray) -> float:
    """Return the smallest cutoff that leaves `output` exact in the dtype of `values`."""
    if output == Output.ASSIGNMENTS:
        return ARGMAX_CUTOFF
    if output == Output.LOG_DENSITY:
        return _get_negligible_cutoff(values)
    return select_by_precision(values, UNDERFLOW_CUTOFF_FLOAT32, UNDERFLOW_CUTOFF_FLOAT64)


@jit_internal
def _score_complete_rows(
    tile: Tile,
    block: StridedBlock,
    start: int,
    row_count: int,
    model: PackedMixture,
    whitened_model: PackedMixture,
    log_shift: float,
    components: range,
    cutoff: float,
    pruning_depth: int,
) -> int:
    """Score `tile` with the fastest applicable kernel, and return the next tile's pruning depth."""
    if len(whitened_model.centers):
        score_tied_components(tile, row_count, model, whitened_model, log_shift, components)
    elif pruning_depth:
        return score_pruned_tile(
            tile, block, start, row_count, model, log_shift, cutoff, pruning_depth
        )
    else:
        score_gaussians(tile, row_count, model, log_shift, components)
    if model.degrees_of_freedom.size:
        reset_observed_counts(tile, row_count)
        convert_to_student_scores(tile, row_count, model, log_shift, components)
    return 0


@jit_internal
@optimize_for_size
def _clear_statistics(statistics: Statistics) -> None:
    k, stored_rows, d = statistics.scatter.shape
    for j in range(k):
        statistics.counts[j] = 0.0
        if statistics.scale_means.size:
            statistics.scale_means[j] = statistics.log_scale_means[j] = 0.0
        for a in range(d):
            statistics.means[j, a] = 0.0
        for a in range(stored_rows):
            for b in range(d):
                statistics.scatter[j, a, b] = 0.0


@jit
def accumulate_statistics_into(
    arena: Arena,
    block: StridedBlock,
    model: PackedMixture,
    hard: bool,
    pooled: bool,
    out: Statistics,
) -> tuple[float, float, float]:
    """Run `Backend.accumulate_statistics` on `block`, and overwrite the arrays of `out`.

    Returns the scalar statistics: (log_likelihood, entropy, noise_count).
    """
    centers = model.centers
    k, d = centers.shape
    n = block.row_count
    tile = allocate_tile(arena, block, model.log_normalizers.size, d)
    log_shift = compute_log_shift(model)
    if block.has_missing:
        patterns = allocate_patterns(arena, tile)
        conditionals = allocate_conditionals(arena, tile, model)
    # Until they are finalized, these arrays hold moments about the centers.
    first_moments = out.means
    second_moments = out.scatter
    is_student = model.degrees_of_freedom.size > 0
    moment_weights = out.scale_means if is_student else out.counts
    workspace = allocate_zeros(arena, (1, d), np.float64)
    whitened_model = whiten_mixture(arena, model, n)
    queues = allocate_queues(arena, tile, block, model.precision_cholesky)
    has_labels = block.labels.size > 0
    pooled = pooled and not (block.has_missing or has_labels) and can_pool_scatter(whitened_model)
    cutoff = ARGMAX_CUTOFF if hard else _get_negligible_cutoff(block.values)
    depth = 0 if has_labels else choose_initial_depth(tile, model)
    while True:  # Repeats once, without pooling, if pooling loses too much precision.
        _clear_statistics(out)
        log_likelihood = entropy = noise_count = 0.0
        for start in range(0, n, tile.capacity):
            valid_count = min(tile.capacity, n - start)
            row_count = load_tile(tile, block, start, valid_count, centers[0])
            labels = block.labels[start : start + valid_count]
            components = find_allowed_components(labels, model.component_classes, k)
            score_noise(tile, row_count, model, log_shift, False)
            if not block.has_missing:
                depth = _score_complete_rows(
                    tile,
                    block,
                    start,
                    row_count,
                    model,
                    whitened_model,
                    log_shift,
                    components,
                    cutoff,
                    depth,
                )
            else:
                find_missing_patterns(tile, valid_count, patterns)
                score_observed_values(tile, row_count, model, log_shift, patterns, conditionals)

            mask_scores_by_label(tile, labels, model.component_classes)
            find_best_components(tile, row_count)
            if hard:
                compute_hard_assignments(tile, row_count)
            else:
                entropy += compute_soft_assignments(tile, row_count, cutoff)
            log_likelihood += sum_log_densities(tile, row_count)

            noise_count += add_counts(tile, row_count, out.counts)
            if block.has_missing:
                add_expected_moments(tile, row_count, model, patterns, conditionals, out)
                continue
            if is_student:
                weight_by_scales(tile, row_count, components, out)
            if pooled:
                add_pooled_moments(
                    tile, row_count, centers, first_moments, second_moments, workspace
                )
            else:
                if is_tile_sparse(tile, row_count, queues):
                    enqueue_rows(tile, start, valid_count, queues)
                else:
                    add_moments(tile, row_count, centers, first_moments, second_moments, components)
                is_last_tile = start + valid_count == n
                drain_queues(
                    tile, block, queues, is_last_tile, centers, first_moments, second_moments
                )
        if block.has_missing:
            add_conditional_scatter(conditionals, second_moments)
        if not pooled:
            finalize_moments(centers, moment_weights, first_moments, second_moments)
            break
        if finalize_pooled_moments(
            centers, moment_weights, first_moments, second_moments, workspace
        ):
            break
        pooled = False
    finalize_scales(model.degrees_of_freedom, out)
    log_likelihood += compute_shift_correction(model, log_shift, out.counts, noise_count)
    return log_likelihood, entropy, noise_count


@jit
def evaluate_block_into(
    arena: Arena,
    block: StridedBlock,
    model: PackedMixture,
    output: int,
    values: RowFloat2D,
    assignments: Int1D,
) -> bool:
    """Compute the `Output` with the integer value `output` for each row of `block` under `model`.

    `Output.ASSIGNMENTS` is written to the (n,) `assignments`, and any other output to the 2-D
    `values`. Returns whether every row has a finite log-joint density under some component.
    """
    k, d = model.centers.shape
    tile = allocate_tile(arena, block, model.log_normalizers.size, d)
    log_shift = compute_log_shift(model)
    if block.has_missing:
        patterns = allocate_patterns(arena, tile)
        conditionals = allocate_conditionals(arena, tile, model)
    whitened_model = whiten_mixture(arena, model, block.row_count)
    cutoff = _get_output_cutoff(output, block.values)
    depth = 0 if output == Output.LOG_JOINT else choose_initial_depth(tile, model)
    is_noise_bounded = output >= Output.LOG_DENSITY.value
    all_finite = True
    for start in range(0, block.row_count, tile.capacity):
        valid_count = min(tile.capacity, block.row_count - start)
        row_count = load_tile(tile, block, start, valid_count, model.centers[0])
        score_noise(tile, row_count, model, log_shift, is_noise_bounded)
        if not block.has_missing:
            depth = _score_complete_rows(
                tile,
                block,
                start,
                row_count,
                model,
                whitened_model,
                log_shift,
                range(k),
                cutoff,
                depth,
            )
        else:
            find_missing_patterns(tile, valid_count, patterns)
            score_observed_values(tile, row_count, model, log_shift, patterns, conditionals)
        find_best_components(tile, row_count)
        all_finite &= are_best_scores_finite(tile, row_count)
        if output == Output.ASSIGNMENTS:
            tile_assignments = assignments[start:]
            for r in range(valid_count):
                tile_assignments[r] = tile.assignments[0, r]
            continue
        if output != Output.LOG_JOINT:
            compute_soft_assignments(tile, row_count, cutoff)
        tile_values = values[start:]
        if output == Output.IMPUTED_VALUES:
            if block.has_missing:
                write_expected_values(tile, model, patterns, conditionals, tile_values)
            continue
        result = tile.log_density if output == Output.LOG_DENSITY else tile.scores
        shift = log_shift if output == Output.LOG_JOINT or output == Output.LOG_DENSITY else 0.0
        for j in range(len(result)):
            for r in range(valid_count):
                tile_values[r, j] = result[j, r] + shift
    return all_finite


class SimdBackend:
    """The `Backend` for NumPy arrays."""

    def accumulate_statistics(
        self, block: DataBlock, model: PackedMixture, hard: bool = False, pooled: bool = False
    ) -> Statistics:
        """Return the sufficient statistics of `block` under `model`; see `Backend`."""
        strided_block = to_strided_block(block)
        out = create_empty_statistics(
            model.precision_cholesky.shape, model.degrees_of_freedom.size > 0
        )
        log_likelihood, entropy, noise_count = accumulate_statistics_into(
            strided_block, model, hard, pooled, out
        )
        return out._replace(log_likelihood=log_likelihood, entropy=entropy, noise_count=noise_count)

    def evaluate_rows(self, block: DataBlock, model: PackedMixture, output: Output) -> NDArray[Any]:
        """Return `output` for each row of `block` under `model`; see `Backend`."""
        out = allocate_output(block, model, output)
        if output == Output.IMPUTED_VALUES and not block.missing_per_row:
            return out
        self.write_row_outputs(block, model, output, out)
        return out

    def write_row_outputs(
        self, block: DataBlock, model: PackedMixture, output: Output, out: NDArray[Any]
    ) -> bool:
        """Write `output` for each row of `block` to `out`; see `dispatch.write_row_outputs`.

        Returns whether every row has a finite log-joint density under some component of `model`.
        """
        strided_block = to_strided_block(block)
        dtype = block.rows.dtype
        if output == Output.ASSIGNMENTS:
            no_values = np.empty((0, 0), dtype)
            return evaluate_block_into(strided_block, model, output.value, no_values, out)
        values = out if out.dtype == dtype else np.empty(out.shape, dtype)
        matrix = values if values.ndim == 2 else values.reshape(-1, 1)
        all_finite = evaluate_block_into(strided_block, model, output.value, matrix, NO_LABELS)
        if values is not out:
            with np.errstate(over="ignore"):
                out[:] = values
        return all_finite
