"""The backend for array API libraries, such as PyTorch and CuPy. Rows stay on their device.

Complete rows use `expansion` where it is accurate, and all other rows use `reference`. Both process
chunks of rows, which bounds the temporary memory.
"""

from collections.abc import Iterator
from functools import reduce

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import (
    Array,
    get_namespace,
    to_device_of,
    upcast_for_matmul,
)
from mixtura.backends import reference
from mixtura.backends.expansion import QuadraticExpansion, build_expansion
from mixtura.backends.packing import PackedMixture
from mixtura.backends.protocol import Output
from mixtura.model.statistics import Statistics, create_empty_statistics, merge_statistics

MAX_TEMPORARY_ENTRIES = 2**27  # Per temporary array.


def _iter_chunks(
    block: DataBlock, model: PackedMixture, expansion: QuadraticExpansion | None
) -> Iterator[DataBlock]:
    """Yield consecutive slices of `block` whose temporaries fit in `MAX_TEMPORARY_ENTRIES`."""
    if expansion:
        entries_per_row = expansion.entries_per_row
    elif block.missing_per_row:
        entries_per_row = model.precision_cholesky.size
    else:
        entries_per_row = model.centers.size
    chunk_size = max(MAX_TEMPORARY_ENTRIES // entries_per_row, 1)
    if chunk_size > reference.MATMUL_BATCH_ROWS:
        chunk_size -= chunk_size % reference.MATMUL_BATCH_ROWS
    n = block.rows.shape[0]
    for start in range(0, n, chunk_size):
        yield block.slice_rows(slice(start, min(start + chunk_size, n)))


def _find_incomplete_rows(rows: Array) -> Array:
    xp = get_namespace(rows)
    return xp.any(xp.isnan(rows), axis=1)


def _filter_rows(block: DataBlock, mask: Array) -> DataBlock:
    return block.map_arrays(lambda array: array[mask])


def _accumulate_by_expansion(
    block: DataBlock, model: PackedMixture, hard: bool, expansion: QuadraticExpansion
) -> Statistics:
    xp = get_namespace(block.rows)
    moment_sums = log_likelihood = 0.0
    for chunk in _iter_chunks(block, model, expansion):
        terms = expansion.compute_terms(chunk.rows)
        log_joint = reference.mask_by_label(expansion.compute_log_joint(terms), chunk.labels, model)
        responsibilities, log_likelihoods = reference.compute_responsibilities(
            log_joint, hard, chunk.weights
        )
        moment_sums += expansion.sum_moments(responsibilities, terms)
        log_likelihood += xp.sum(log_likelihoods, dtype=xp.float64)
    return expansion.to_statistics(moment_sums, float(log_likelihood), hard)


def _evaluate_chunks(block: DataBlock, model: PackedMixture, output: Output) -> Array:
    expansion = None
    if not block.missing_per_row and output != Output.LOG_JOINT:
        expansion = build_expansion(model, block.rows)
    results = []
    for chunk in _iter_chunks(block, model, expansion):
        if expansion:
            log_joint = expansion.compute_log_joint(expansion.compute_terms(chunk.rows))
        else:
            log_joint = reference.compute_log_joint(upcast_for_matmul(chunk.rows), model)
        results.append(reference.convert_log_joint(chunk, log_joint, model, output))
    return results[0] if len(results) == 1 else get_namespace(block.rows).concat(results)


class ArrayApiBackend:
    """The `Backend` for arrays of any library that implements the array API standard."""

    def accumulate_statistics(
        self, block: DataBlock, model: PackedMixture, hard: bool = False, pooled: bool = False
    ) -> Statistics:
        """Return the sufficient statistics of `block` under `model`; see `Backend`."""
        partial_statistics = [
            create_empty_statistics(
                model.precision_cholesky.shape, model.degrees_of_freedom.size > 0
            )
        ]
        if block.missing_per_row:
            is_incomplete = _find_incomplete_rows(block.rows)
            complete_block = _filter_rows(block, ~is_incomplete)._replace(missing_per_row=0)
            partial_statistics.append(self.accumulate_statistics(complete_block, model, hard))
            block = _filter_rows(block, is_incomplete)
        elif block.rows.shape[0]:
            expansion = build_expansion(model, block.rows)
            if expansion:
                return _accumulate_by_expansion(block, model, hard, expansion)
        for chunk in _iter_chunks(block, model, None):
            upcast_chunk = chunk._replace(rows=upcast_for_matmul(chunk.rows))
            partial_statistics.append(reference.accumulate_statistics(upcast_chunk, model, hard))
        return reduce(merge_statistics, partial_statistics)

    def evaluate_rows(self, block: DataBlock, model: PackedMixture, output: Output) -> Array:
        """Return `output` for each row of the nonempty `block` under `model`; see `Backend`.

        For a row without any finite log-joint density, the result is NaN, or the assignment −1.
        """
        if output == Output.IMPUTED_VALUES:
            raise NotImplementedError("Output.IMPUTED_VALUES requires rows in a NumPy array.")
        if not block.missing_per_row:
            return _evaluate_chunks(block, model, output)
        xp = get_namespace(block.rows)
        is_incomplete = _find_incomplete_rows(block.rows)
        if not xp.any(is_incomplete):
            return _evaluate_chunks(block._replace(missing_per_row=0), model, output)
        # The first pass substitutes a center for each incomplete row. A second pass evaluates them.
        substitute_row = to_device_of(block.rows, model.centers[0], block.rows.dtype)
        complete_rows = xp.where(is_incomplete[:, None], substitute_row, block.rows)
        complete_block = block._replace(rows=complete_rows, missing_per_row=0)
        result = _evaluate_chunks(complete_block, model, output)
        result[is_incomplete] = _evaluate_chunks(_filter_rows(block, is_incomplete), model, output)
        return result
