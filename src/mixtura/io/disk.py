"""File-backed arrays, of which only the block in use occupies memory."""

import math
import mmap
import tempfile
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import IntArray

MAX_IN_MEMORY_BYTES = 2**25  # A file whose parsed values exceed this size stays on disk.
WINDOW_BYTES = 2**23  # The size of the region that `DiskArray.take_rows` maps at one time.


class SharedFile:
    """An open file that is closed when the last array that references it is garbage-collected."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        weakref.finalize(self, stream.close)


@dataclass(frozen=True)
class DiskArray:
    """A strided array at `offset` bytes in `file`.

    Each read creates a new memory map, so its pages are released with the returned array.
    """

    file: SharedFile
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, key: tuple[slice, Any]) -> Self:
        """Return a lazy view of the rows that `key` selects, as in `array[start:stop, ...]`."""
        start, stop, _ = key[0].indices(len(self))
        shape = (stop - start, *self.shape[1:])
        return replace(self, offset=self.offset + start * self.strides[0], shape=shape)

    def read_array(self) -> NDArray[Any]:
        """Return the entire array as a read-only, memory-mapped view."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        page_offset = self.offset % mmap.ALLOCATIONGRANULARITY
        last_item_offset = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        mapping = mmap.mmap(
            self.file.stream.fileno(),
            page_offset + last_item_offset + self.dtype.itemsize,
            access=mmap.ACCESS_READ,
            offset=self.offset - page_offset,
        )
        return np.ndarray(self.shape, self.dtype, mapping, page_offset, self.strides)

    def take_rows(self, indices: IntArray) -> NDArray[Any]:
        """Return a copy of the rows at `indices`, which must be in ascending order."""
        output = np.empty((len(indices), *self.shape[1:]), self.dtype)
        window_rows = max(WINDOW_BYTES * len(indices) // max(output.nbytes, 1), 1)
        start = 0
        while start < len(indices):
            first_row = int(indices[start])
            stop = int(indices.searchsorted(first_row + window_rows))
            last_row = int(indices[stop - 1])
            window = self[first_row : last_row + 1, ...]
            output[start:stop] = window.read_array()[indices[start:stop] - first_row]
            start = stop
        return output


class ScratchFile:
    """An anonymous temporary file to which any thread can append arrays."""

    def __init__(self) -> None:
        self._file: SharedFile | None = None
        self._lock = threading.Lock()

    def append_array(self, rows: NDArray[Any]) -> DiskArray:
        """Write `rows`, of shape (n,) or (n, d), and return a `DiskArray` of the written data."""
        rows = np.ascontiguousarray(rows)
        try:
            with self._lock:
                if self._file is None:
                    self._file = SharedFile(tempfile.TemporaryFile())  # noqa: SIM115
                offset = self._file.stream.tell()
                self._file.stream.write(rows.data)
                self._file.stream.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write the parsed data to {tempfile.gettempdir()!r}: {error.strerror}. "
                "Set TMPDIR to a directory with 8 bytes of free space for each value.",
            ) from error
        row_stride = rows[:1].nbytes
        strides = (row_stride,) if rows.ndim == 1 else (row_stride, rows.itemsize)
        return DiskArray(self._file, offset, rows.shape, strides, rows.dtype)


class SpillingStore:
    """A store that keeps arrays in memory up to `capacity_bytes` in total, and then on disk."""

    def __init__(self, capacity_bytes: int) -> None:
        self._remaining_bytes = capacity_bytes
        self._scratch_file = ScratchFile()

    def store_array(self, rows: NDArray[Any]) -> NDArray[Any] | DiskArray:
        """Return `rows` if it fits in the remaining capacity, and otherwise a copy on disk."""
        self._remaining_bytes -= rows.nbytes
        if self._remaining_bytes >= 0 or not rows.size:
            return rows
        return self._scratch_file.append_array(rows)


class _SpooledArray:
    """An array that grows by batches, which stay in memory until they are spilled to disk."""

    def __init__(self) -> None:
        self.batches: list[NDArray[Any]] = []
        self._scratch_file = ScratchFile()
        self._disk_array: DiskArray | None = None

    def spill_batches(self) -> None:
        while self.batches:
            rows = self.batches.pop(0)
            if len(rows):
                row_count = len(rows) + len(self._disk_array or ())
                disk_array = self._scratch_file.append_array(rows)
                self._disk_array = replace(disk_array, offset=0, shape=(row_count, *rows.shape[1:]))

    def get_array(self) -> Any:
        return np.concatenate(self.batches) if self.batches else self._disk_array


class RowSpool:
    """A buffer of blocks that spills to disk above `MAX_IN_MEMORY_BYTES`."""

    def __init__(self) -> None:
        self._arrays: defaultdict[str, _SpooledArray] = defaultdict(_SpooledArray)
        self._total_bytes = 0
        self._exact_shapes: list[tuple[int, ...]] = []  # Of the blocks after the last censored one.

    def _append_exact_flags(self) -> None:
        for shape in self._exact_shapes:
            self._arrays["censoring"].batches.append(np.broadcast_to(np.int8(0), shape))
        self._exact_shapes.clear()

    def append_block(self, block: DataBlock) -> None:
        """Append the arrays of `block`. If it has no `censoring`, its values are exact."""
        if block.censoring is None:
            self._exact_shapes.append(block.rows.shape)
        if block.censoring is not None or "censoring" in self._arrays:
            self._append_exact_flags()
        for name, batch in block.get_arrays().items():
            self._arrays[name].batches.append(batch)
        self._total_bytes += block.rows.nbytes
        if self._total_bytes > MAX_IN_MEMORY_BYTES:
            for array in self._arrays.values():
                array.spill_batches()

    def get_block(self) -> DataBlock:
        """Return the concatenated blocks, whose arrays are all ndarrays or all `DiskArray`s."""
        return DataBlock(**{name: array.get_array() for name, array in self._arrays.items()})
