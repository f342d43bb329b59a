"""The interface that every backend implements."""

from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import Array
from mixtura.backends.packing import PackedMixture
from mixtura.model.statistics import Statistics


class Output(IntEnum):
    """The kind of a per-row result. In the shapes, m is k, or k + 1 with a noise component."""

    # For these outputs, the noise density is positive outside its box, to cover every outlier.
    LOG_JOINT = 0  # (n, m) ln(wⱼ p(x | j))
    RESPONSIBILITIES = 1  # (n, m) p(j | x)
    ASSIGNMENTS = 2  # (n,) argmaxⱼ p(j | x); k for the noise component.
    # For these outputs, the noise component has zero density outside its box.
    LOG_DENSITY = 3  # (n,) ln p(x)
    BOUNDED_RESPONSIBILITIES = 4  # (n, m) p(j | x)
    IMPUTED_VALUES = 5  # (n, d) E[x | observed values]. Required only for NumPy arrays.


def allocate_output(block: DataBlock, model: PackedMixture, output: Output) -> NDArray[Any]:
    """Return a NumPy array for `output` on `block`; a copy of the rows for imputed values."""
    n = len(block.rows)
    if output == Output.IMPUTED_VALUES:
        return np.array(block.rows, order="C")
    if output == Output.ASSIGNMENTS:
        return np.empty(n, np.intp)
    if output == Output.LOG_DENSITY:
        return np.empty(n, block.rows.dtype)
    return np.empty((n, len(model.log_normalizers)), block.rows.dtype)


class Backend(Protocol):
    """Computations over one `DataBlock`, whose rows have the dtype of `model.centers`.

    NaN marks a missing value only if `block.missing_per_row` is nonzero.
    """

    def accumulate_statistics(
        self, block: DataBlock, model: PackedMixture, hard: bool = False, pooled: bool = False
    ) -> Statistics:
        """Run the E-step on `block` under `model`, and return the sufficient statistics.

        A labeled row can belong only to the components of its class.

        Args:
            hard: Whether to assign each row entirely to its most probable component.
            pooled: Whether only the sum of the scatter matrices must be correct, as for tied
                covariances.
        """

    def evaluate_rows(self, block: DataBlock, model: PackedMixture, output: Output) -> Array:
        """Return `output` for each row of `block` under `model`, on the device of `block`.

        Labels are ignored. Responsibilities are multiplied by any `block.weights`. The result is
        unspecified for a row without any finite log-joint density.
        """
