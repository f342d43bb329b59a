"""The row weights, labels and measurement errors that a `Fit` retains for the bootstrap."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.messages import InputError, Option
from mixtura.data.dataset import Dataset
from mixtura.data.labels import UNKNOWN_LABEL
from mixtura.data.validated_data import ValidatedData
from mixtura.fitting.observation import get_public_errors

CHECKSUM_ROW_COUNT = 256


def compute_label_checksum(dataset: Dataset) -> int | None:
    """Return the CRC-32 of a strided sample of rows and labels of `dataset`; None if unlabeled.

    The checksum detects permuted labels, which leave the log-likelihood unchanged.
    """
    if not dataset.has_labels:
        return None
    stride = dataset.shape[0] // CHECKSUM_ROW_COUNT + 1
    block = dataset.read_block(slice(None, None, stride))
    values = np.c_[block.rows, block.labels].astype("<f8")
    return zlib.crc32(np.nan_to_num(values).tobytes())


@dataclass(frozen=True, eq=False)
class RetainedData:
    """The per-row arguments of a fit, which the bootstrap requires for a refit.

    Attributes:
        arrays: The "weights", "labels" and "measurement_errors" of the fit, if any, with one entry
            per input row. An array is None if the rows were not in memory, and after pickling,
            because it is user data.
        weight_type: "frequency" or "sampling"; None without weights.
        label_checksum: The result of `compute_label_checksum`.
    """

    arrays: dict[str, NDArray[Any] | None]
    weight_type: str | None = None
    label_checksum: int | None = None

    @classmethod
    def from_data(cls, data: ValidatedData, dataset: Dataset) -> Self:
        """Return the weights and errors of `data` and the labels of `dataset`, by input row."""
        arrays: dict[str, NDArray[Any] | None] = {}
        if data.has_weights:
            arrays["weights"] = None
            if data.is_in_memory:
                weights = 1.0 if data.weights is None else data.weights
                arrays["weights"] = data.scatter_to_input_rows(weights, 0.0)
        if dataset.has_labels:
            arrays["labels"] = None
            if data.is_in_memory:
                labels = dataset.load_into_memory().labels
                arrays["labels"] = data.scatter_to_input_rows(labels, np.int32(UNKNOWN_LABEL))
        if dataset.has_errors:
            arrays["measurement_errors"] = None
            if data.is_in_memory:
                errors = get_public_errors(dataset.load_into_memory().arrays)
                arrays["measurement_errors"] = data.scatter_to_input_rows(errors, 0.0)
        return cls(arrays, data.weight_type, compute_label_checksum(dataset))

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, arrays=dict.fromkeys(self.arrays)))

    def resolve_array(self, name: str, argument: Any) -> Any:
        """Return `argument` if it is not None, and otherwise the retained array `name`, if any.

        Raise `InputError` if the fit used that array but did not retain it.
        """
        if argument is not None:
            return argument
        if name in self.arrays and self.arrays[name] is None:
            raise InputError(
                f"The fit had {name}, which it does not keep in a pickle or a deep copy, or from "
                "a large file, a cluster or a device. Pass them again, as ",
                Option(name, ...),
                ".",
            )
        return self.arrays.get(name)
