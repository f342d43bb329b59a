"""Constraints on a model: fixed parameters, labeled rows and the support of the noise."""

import math
import operator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit_internal, optimize_for_size
from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import to_numpy
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.data.dataset import Dataset, InMemoryDataset
from mixtura.model.parameters import NO_BOX, NO_CLASSES
from mixtura.model.structures import VARYING, CovarianceStructure

# The first row of each parameter of a component in the result of `FixedParameters.pack_values`.
WEIGHT_ROW = 0
MEAN_ROW = 1
COVARIANCE_ROW = 2
NO_FIXED_PARAMETERS = np.empty((0, 0, 0))

MAX_EXAMPLES_PER_LABEL = 500  # approximately
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # Its multiples modulo 1 are a low-discrepancy sequence.
LABEL_PASS_FLOPS = 100  # per row


@dataclass(frozen=True)
class FixedParameters:
    """Fixed parameters of the first m components; NaN where free. Later components are free."""

    weights: FloatArray  # (m,)
    means: FloatArray  # (m, d)
    covariances: FloatArray  # (m, d, d) or (m, 1, d)

    @property
    def has_weight(self) -> NDArray[np.bool_]:
        """The (m,) mask of the components whose weight is fixed."""
        return ~np.isnan(self.weights)

    @property
    def has_mean(self) -> NDArray[np.bool_]:
        """The (m,) mask of the components whose mean is fixed."""
        return ~np.isnan(self.means[:, 0])

    @property
    def has_covariance(self) -> NDArray[np.bool_]:
        """The (m,) mask of the components whose covariance is fixed."""
        return ~np.isnan(self.covariances[:, 0, 0])

    @property
    def has_any_parameter(self) -> NDArray[np.bool_]:
        """The (m,) mask of the components with a fixed weight, mean or covariance."""
        return self.has_weight | self.has_mean | self.has_covariance

    def pack_values(self, structure: CovarianceStructure) -> FloatArray:
        """Return the parameters as one (m, 2 + stored_rows, d) array for compiled code.

        The covariances are converted to the layout of `structure`.
        """
        m, d = self.means.shape
        weights = np.broadcast_to(self.weights[:, None, None], (m, 1, d))
        covariances = structure.get_layout(d).convert_matrices(self.covariances)
        packed = np.concatenate([weights, self.means[:, None], covariances], axis=1)
        return np.ascontiguousarray(packed)

    def count_free_parameters(self, structure: CovarianceStructure, k: int, has_noise: bool) -> int:
        """Return the number of free parameters of `k` components with `structure`.

        If `has_noise`, the count includes the noise weight.
        """
        d = self.means.shape[1]
        component_size, shared_size = structure.count_covariance_parameters(d)
        weight_count = k + 1 if has_noise else k
        fixed_covariance_count = np.count_nonzero(self.has_covariance)
        parameter_count = max(weight_count - np.count_nonzero(self.has_weight) - 1, 0)
        parameter_count += (k - np.count_nonzero(self.has_mean)) * d
        parameter_count += (k - fixed_covariance_count) * component_size
        if not fixed_covariance_count:  # One fixed covariance determines the shared factors.
            parameter_count += shared_size
        return int(parameter_count)


@jit_internal
def is_fixed(packed_values: FloatArray, j: int, row: int) -> bool:
    """Return whether `packed_values` fixes component `j`'s parameter at `row`, e.g. `MEAN_ROW`."""
    return j < len(packed_values) and not math.isnan(packed_values[j, row, 0])


@jit_internal
@optimize_for_size
def find_fixed_covariance_source(
    packed_values: FloatArray, structure: CovarianceStructure, j: int
) -> int:
    """Return the index in `packed_values` of the fixed covariance of component `j`, or −1.

    If `structure` is tied, a fixed covariance of any component applies to all components.
    """
    is_tied = max(structure.volume, structure.shape, structure.orientation) < VARYING
    source_index = -1
    for other in range(len(packed_values)):
        if (is_tied or other == j) and is_fixed(packed_values, other, COVARIANCE_ROW):
            source_index = other
    return source_index


def _count_labels(k: int, block: DataBlock, _: slice) -> IntArray:
    return np.bincount(to_numpy(block.labels) + 1, minlength=k + 1)[1:]


def _sample_by_label(probabilities: FloatArray, block: DataBlock, row_slice: slice) -> IntArray:
    """Return a quasi-random sample of the indices in `row_slice`, stratified by `block.labels`.

    The sampling rate of a row is `probabilities[label + 1]`.
    """
    indices: IntArray = np.arange(row_slice.start, row_slice.stop)
    multiples = indices * GOLDEN_RATIO_CONJUGATE
    quasi_random = multiples - np.floor(multiples)
    return indices.compress(quasi_random < probabilities[to_numpy(block.labels) + 1])


@dataclass(frozen=True, eq=False)
class ModelConstraints:
    """The labels, fixed parameters and noise support that constrain a mixture.

    Attributes:
        noise_box: The bounds of the noise component; see `PackedMixture.noise_box`.
        component_classes: The class of each component; see `PackedMixture.component_classes`.
        labeled_dataset: The complete dataset if any row has a label; otherwise None.
        fixed: The fixed parameters, if any.
        min_components: The number of components that the labels and `fixed` require.
        is_fully_labeled: Whether every row has a label.
    """

    noise_box: FloatArray = field(default_factory=lambda: NO_BOX)
    component_classes: IntArray = field(default_factory=lambda: NO_CLASSES)
    labeled_dataset: Dataset | None = None
    fixed: FixedParameters | None = None
    min_components: int = 1
    is_fully_labeled: bool = False

    @property
    def identifies_components(self) -> bool:
        """Whether the objective depends on the order of the components."""
        return bool(self.labeled_dataset or self.fixed)

    @cached_property
    def labeled_sample(self) -> InMemoryDataset:
        """A sample stratified by label, weighted to represent all the labeled rows."""
        assert self.labeled_dataset
        rates = MAX_EXAMPLES_PER_LABEL / np.maximum(self._label_counts, MAX_EXAMPLES_PER_LABEL)
        sample_block = partial(_sample_by_label, np.r_[0, rates])
        indices = self.labeled_dataset.map_reduce(
            sample_block, np.append, LABEL_PASS_FLOPS, on_device=True
        )
        sample = self.labeled_dataset.select_rows(indices)
        labels = sample.labels
        assert labels is not None
        weights = self._label_counts[labels] / np.bincount(labels)[labels]
        if sample.weights is not None:
            weights = weights * sample.weights
        return sample.replace_arrays(weights=weights)

    @cached_property
    def _label_counts(self) -> IntArray:
        assert self.labeled_dataset
        count_block = partial(_count_labels, self.min_components)
        return self.labeled_dataset.map_reduce(
            count_block, operator.add, LABEL_PASS_FLOPS, on_device=True
        )

    def get_pinned_mask(self, k: int) -> NDArray[np.bool_]:
        """Return the (`k`,) mask of pinned components, which have labeled rows or fixed values."""
        is_pinned = np.zeros(max(k, self.min_components), np.bool_)
        if self.labeled_dataset:
            is_pinned[: self.min_components] = self._label_counts > 0
        if self.fixed:
            is_pinned[: len(self.fixed.weights)] |= self.fixed.has_any_parameter
        return is_pinned[:k]

    def argsort_by_weight(self, weights: FloatArray) -> IntArray:
        """Return the indices that sort `weights` in descending order, except pinned components."""
        order = np.arange(len(weights))
        free_indices = order[~self.get_pinned_mask(len(order))]
        order[free_indices] = free_indices[np.argsort(-weights[free_indices], kind="stable")]
        return order


NO_CONSTRAINTS = ModelConstraints()
