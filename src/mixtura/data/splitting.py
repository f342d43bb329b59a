"""Division of rows into blocks for threads, and into shards for minibatches."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import IntArray

# A flop here is a multiply-add, and one core executes about 50 million per millisecond.
MIN_BLOCK_FLOPS = 2e7  # A smaller block does not amortize the thread dispatch overhead.
MAX_BLOCK_FLOPS = 2e9  # A larger block would delay the response to Ctrl-C.
# These minimums amortize the merge of each block's result, whose cost grows with the component
# count.
MIN_BLOCK_ROWS = 1024
PREFERRED_MIN_BLOCK_ROWS = 4096
MAX_BLOCK_VALUES = 2**20  # Bounds the copy of a block that has to be cast.
TARGET_BLOCK_COUNT = 64
# Shards consist of runs of rows, because each isolated row would load a full page of a file.
RUNS_PER_SHARD = 1024


def split_evenly(row_count: int, slice_count: int) -> list[slice]:
    """Return `slice_count` consecutive slices of nearly equal length over `row_count` rows."""
    return [
        slice(row_count * i // slice_count, row_count * (i + 1) // slice_count)
        for i in range(slice_count)
    ]


def concatenate_blocks(
    blocks: Sequence[DataBlock], destination_indices: IntArray | None = None
) -> DataBlock:
    """Return one block with the rows of all `blocks`, which must hold NumPy arrays.

    Row i of the concatenation is stored at `destination_indices[i]`, or at i by default.
    """
    stops = np.cumsum([len(block.rows) for block in blocks])
    row_count = stops[-1]
    if destination_indices is None:
        destination_indices = np.arange(row_count)
    result = blocks[0].map_arrays(
        lambda array: np.empty((row_count, *array.shape[1:]), array.dtype)
    )
    outputs = result.get_arrays()
    for block, indices in zip(blocks, np.split(destination_indices, stops[:-1]), strict=True):
        for name, array in block.get_arrays().items():
            outputs[name][indices] = array
    return result


class Sharding(NamedTuple):
    """A stratified division of rows into shards, each representative even if the rows are sorted.

    The rows are split into strata, and each stratum has one run of adjacent rows for each shard.
    """

    shard_count: int
    run_length: int
    rotations: IntArray  # Random for each stratum, so that periodic data cannot alias with a shard.
    row_count: int

    @classmethod
    def create_random(
        cls,
        row_count: int,
        shard_count: int,
        rng: np.random.Generator,
        runs_per_shard: int = RUNS_PER_SHARD,
    ) -> Self:
        """Return a random sharding of `row_count` rows into `shard_count` shards."""
        run_length = max(1, row_count // (shard_count * runs_per_shard))
        stratum_length = shard_count * run_length
        stratum_count = (row_count + stratum_length - 1) // stratum_length
        rotations = rng.integers(shard_count, size=stratum_count)
        return cls(shard_count, run_length, rotations, row_count)

    def get_shard_indices(self, shard_index: int) -> IntArray:
        """Return the ascending indices of the rows in shard `shard_index`."""
        first_runs = np.arange(len(self.rotations)) * self.shard_count
        run_indices = first_runs + (self.rotations + shard_index) % self.shard_count
        run_starts = run_indices * self.run_length
        indices = (run_starts[:, None] + np.arange(self.run_length)).ravel()
        return indices[: indices.searchsorted(self.row_count)]
